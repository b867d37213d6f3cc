"""A simulated storage device with a page cache."""

import os

from fastload.prefetch import watermark
from fastload.storage.sources import local_files
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS

COUNT, SIZE = 600, 4096


class FakeSlowDisk:
    """Nothing is cached until it has been requested or read."""

    def __init__(self, monkeypatch):
        self.cached_paths, self.requests, self.misses, self.latency_seconds = set(), [], [], 0.008
        monkeypatch.setattr(watermark, "_STALL_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
        monkeypatch.setattr(
            local_files,
            "measure_read_latency",
            lambda path, _: 0 if path in self.cached_paths else self.latency_seconds,
        )
        monkeypatch.setattr(local_files, "prefetch_extent", self.record_request)
        monkeypatch.setattr(local_files, "read_into_page_cache", self.record_request)
        monkeypatch.setattr(local_files, "get_disk_position", lambda extent: self.get_position(extent.path))

    def get_position(self, path):
        return int(os.path.basename(path).split(".")[0]) * 7 % COUNT

    def record_request(self, extent):
        self.requests.append(extent.path)
        self.cached_paths.add(extent.path)
