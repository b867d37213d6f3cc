"""Tests hf:// with the real client, against a mock Hub server that has the dataset me/data."""

import http.server
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

import fastload

pytest.importorskip("huggingface_hub")
URL = "hf://datasets/me/data/train"


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0].replace("%2F", "/")
        file, status, body = hub.root / path.partition("/main/")[2], 200, b'{"id": "me/data"}'
        if hub.denied_path in path:
            status = 401
        elif "/tree/" in path:
            body = json.dumps([self._describe_entry(child) for child in file.iterdir()]).encode()
        elif "/resolve/" in path:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, file.read_bytes()[start : end + 1]
        hub.responses.append((status, len(body)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _describe_entry(self, path):
        return {
            "type": "directory" if path.is_dir() else "file",
            "path": str(path.relative_to(self.server.hub.root)),
            "size": path.stat().st_size,
            "oid": str(path.stat().st_mtime_ns),
        }


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        server.hub = SimpleNamespace(
            root=tmp_path / "hub", options=options, responses=[], denied_path="nothing"
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()


def test_only_requested_bytes_are_fetched(hub, small_pack, monkeypatch):
    shutil.copytree(small_pack, hub.root / "train")
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "0")
    dataset = fastload.PackedImageFolder(URL, storage_options=hub.options)
    hub.responses.clear()
    dataset[0]
    assert [size for status, size in hub.responses if status == 206] == [dataset.byte_ranges(0)[0][2]]


@pytest.mark.parametrize("denied_path", ["/me/data", "/resolve/"], ids=["private", "gated"])
def test_permission_error_is_not_retried(hub, small_pack, denied_path):
    shutil.copytree(small_pack, hub.root / "train")
    hub.denied_path = denied_path
    with pytest.raises(PermissionError, match=URL):
        fastload.PackedImageFolder(URL, storage_options=hub.options)
    assert sum(status == 401 for status, _ in hub.responses) <= 2


def test_reopening_refreshes_listing(hub):
    for gray_level, classes in enumerate([["cat"], ["cat", "owl"]]):
        for name in classes:
            (hub.root / "train" / name).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), gray_level).save(path := hub.root / "train" / name / "1.bmp")
            os.utime(path, (gray_level, gray_level))
        dataset = fastload.ImageFolder(URL, storage_options=hub.options)
        assert (dataset.classes, dataset[0][0].getpixel((0, 0))) == (classes, (gray_level,) * 3)


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_that_overflows_poll_is_clamped(hub, small_pack, monkeypatch, name):
    shutil.copytree(small_pack, hub.root / "train")
    monkeypatch.setattr(f"huggingface_hub.constants.{name}", 1_500_000_000)
    dataset = fastload.PackedImageFolder(URL, storage_options=hub.options)
    assert dataset[0] == fastload.PackedImageFolder(small_pack)[0]
