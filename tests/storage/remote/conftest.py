import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest

import fastload
from benchmarks.proxy import FaultInjectingProxy
from benchmarks.seaweed import ENVIRONMENT
from fastload.storage.sources import clients, object_store
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.storage.remote.s3_responses import KEYS_PER_PAGE

_store_ids = itertools.count()


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    command = [sys.executable, Path(__file__).with_name("servers.py"), directory]
    environment = {**os.environ, **ENVIRONMENT, "MOTO_S3_DEFAULT_MAX_KEYS": str(KEYS_PER_PAGE)}
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    s3, ranges, plain = map(int, server.stdout.readline().split())
    yield SimpleNamespace(s3=s3, ranges=ranges, plain=plain, directory=directory)
    server.kill()
    server.communicate()


@pytest.fixture(autouse=True)
def disk_cache_directory(tmp_path, monkeypatch):
    for name, value in {**ENVIRONMENT, "FASTLOAD_CACHE_DIR": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(clients, "_shared_clients", [])  # a port number may be reused
    monkeypatch.setattr(object_store, "_INITIAL_BACKOFF_SECONDS", 0.002)
    # A request that times out is retried, which would change the request counts that tests assert.
    monkeypatch.setattr(object_store, "_INITIAL_READ_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
    monkeypatch.setattr(object_store, "_RETRY_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
    return tmp_path / "cache"


class RemoteTestStore:
    """A new bucket or directory behind a fault-injecting proxy. `put_object` bypasses the proxy."""

    def __init__(self, server_type, servers):
        self.server_type, self.name = server_type, f"store-{next(_store_ids)}"
        self.proxy = FaultInjectingProxy(getattr(servers, server_type))
        self.url, self.storage_options = f"{self.proxy.url}/{self.name}", None
        self._directory = servers.directory / self.name
        if server_type == "s3":
            self.url, self.storage_options = f"s3://{self.name}", {"endpoint_url": self.proxy.url}
            self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{servers.s3}")
            self.client.create_bucket(Bucket=self.name)

    def put_object(self, name, data):
        if self.server_type == "s3":
            self.client.put_object(Bucket=self.name, Key=name, Body=data)
        else:
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self._directory / name).write_bytes(data)

    def upload_directory(self, directory, name="data"):
        for path in directory.rglob("*"):
            if path.is_file():
                self.put_object(f"{name}/{path.relative_to(directory)}", path.read_bytes())
        return f"{self.url}/{name}"

    def list_keys(self):
        return sorted(
            entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        )

    def open_pack(self, *arguments, name="data"):
        return fastload.PackedImageFolder(
            f"{self.url}/{name}", *arguments, storage_options=self.storage_options
        )

    def open_image_folder(self, *arguments, **keywords):
        return fastload.ImageFolder(
            f"{self.url}/data", *arguments, **keywords, storage_options=self.storage_options
        )


@pytest.fixture
def store(request, servers, disk_cache_directory):
    """An S3 store, unless the test is parametrized with "ranges" or "plain"."""
    remote_store = RemoteTestStore(getattr(request, "param", "s3"), servers)
    with remote_store.proxy:
        yield remote_store


@pytest.fixture(scope="session")
def small_pack(photo_directory, tmp_path_factory):
    fastload.pack(photo_directory, path := tmp_path_factory.mktemp("packs") / "small")
    return path


@pytest.fixture(scope="session")
def large_pack(tmp_path_factory):
    """24 MB in 400 records that decode quickly: small images with trailing padding."""
    root = tmp_path_factory.mktemp("packs")
    files = [encode_image(create_image(40, 40, n)) + bytes([n % 251]) * (50_000 + 50 * n) for n in range(400)]
    fastload.pack(write_image_folder(root / "files", files), root / "large")
    return root / "large"
