"""A real S3 server for the benchmarks: SeaweedFS, on loopback, with its telemetry off."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import s3fs

BUCKET = "bench"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
ENVIRONMENT = {**CREDENTIALS, "AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server_socket.getsockname()[1] for server_socket in sockets]


@contextlib.contextmanager
def run_server(weed):
    """Starts the executable `weed`, and yields the port and a client once the bucket accepts writes."""
    os.environ.update(ENVIRONMENT)
    names = [
        f"{component}.port{suffix}"
        for component in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as directory:
        keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
        user = {"name": "bench", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        Path(directory, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *(
                weed,
                "server",
                "-s3",
                f"-dir={directory}",
                f"-s3.config={directory}/s3.json",
                "-s3.port.iceberg=0",
            ),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=64"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        server = subprocess.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            client = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{ports['s3.port']}")
            for remaining_attempts in reversed(range(30)):
                try:
                    client.mkdirs(BUCKET, exist_ok=True)
                    client.pipe_file(f"{BUCKET}/ready", bytes(100_000))
                    break
                except Exception:
                    if not remaining_attempts or server.poll() is not None:
                        raise
                    time.sleep(1)
            yield ports["s3.port"], client
        finally:
            server.kill()
            server.wait()
