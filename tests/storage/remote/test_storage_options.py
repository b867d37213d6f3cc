"""Storage options reach the store, and S3 uses direct reads and multipart uploads."""

import os
import re

import fsspec
import pytest

from fastload.storage.sources import object_store, s3
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import resolve_location
from tests.helpers.fake_clock import FakeClock
from tests.storage.remote.s3_responses import build_s3_error


@pytest.mark.parametrize("chain", ["", "simplecache::"])
@pytest.mark.parametrize(
    ("store", "protocol", "settings"),
    [
        ("s3", "s3a", {"config_kwargs": {"user_agent_extra": "lab-mark"}}),
        ("ranges", "http", {"headers": {"X-Token": "lab-mark"}}),
    ],
    indirect=["store"],
)
def test_fsspec_configuration_is_applied(store, monkeypatch, protocol, settings, chain):
    store.put_object("file", b"data")
    monkeypatch.setitem(fsspec.config.conf, protocol, settings)
    heads = []
    store.proxy.override_response = heads.append
    assert (
        ObjectStore(resolve_location(chain + store.url, {"s3": store.storage_options or {}})).read_range(
            "file", 0, 4
        )
        == b"data"
    )
    assert heads and all("lab-mark" in head for head in heads)


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("s3a://b/x", {"s3": {"a": 1}, "gs": {"a": 2}}, {"a": 1}),
        ("s3a://b/x", {"s3": {"a": 1}, "s3a": {"b": 2}}, {"b": 2}),
        ("s3a://b/x", {"s3": {"a": 1}, "config_kwargs": {"b": 2}}, {"a": 1, "config_kwargs": {"b": 2}}),
        ("gcs://b/x", {"gs": {"a": 1}}, {"a": 1}),
        ("abfss://b/x", {"az": {"a": 1}}, {"a": 1}),
        ("https://host/x", {"http": {"a": 1}}, {"a": 1}),
        ("https://host/x", {"s3": {"a": 1}}, {}),
        ("zip://x::s3a://b/x.zip", {"s3": {"a": 1}, "b": 2}, {"zip": {"b": 2}, "s3a": {"a": 1}}),
    ],
)
def test_options_apply_to_protocol_aliases(url, options, expected):
    assert resolve_location(url, options).options == expected


def record_direct_reads(store, build_error, count):
    """Reads a file `count` times, and returns whether each successful request was a direct one."""
    store.put_object("file", b"data")
    bucket, is_direct = ObjectStore(resolve_location(store.url, store.storage_options)), []
    store.proxy.override_response = lambda head: (
        build_error(head) or is_direct.append("User-Agent" not in head)
    )
    assert [bucket.read_range("file", 0, 4) for _ in range(count)] == [b"data"] * count
    return is_direct


def test_direct_reads_use_bucket_region(store):
    def reject_wrong_region(head):
        return "/eu-west-1/s3/" not in head and build_s3_error(
            head, 400, "AuthorizationHeaderMalformed", "eu-west-1"
        )

    assert record_direct_reads(store, reject_wrong_region, 3) == [False, True, True]


def test_direct_reads_back_off_and_resume(store, monkeypatch):
    clock, failed_direct_reads, s3fs_reads = FakeClock(monkeypatch, s3), [], []

    def fail_early_direct_reads(head):
        if "User-Agent" in head:
            s3fs_reads.append(head)
            clock.now += 1 if len(s3fs_reads) == 5 else 0
        elif len(s3fs_reads) < 5:
            failed_direct_reads.append(head)
            return build_s3_error(head, 400, "RequestTimeout")

    assert record_direct_reads(store, fail_early_direct_reads, 7) == [False] * 5 + [True] * 2
    assert len(failed_direct_reads) == 2


def test_upload_uses_small_parts(store, tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(2 * object_store._UPLOAD_PART_BYTES))
    heads, bucket = [], ObjectStore(resolve_location(store.url, store.storage_options))
    store.proxy.override_response = heads.append
    bucket.upload_file(str(tmp_path / "file"), "file")
    sizes = [
        int(re.search(r"(?i)content-length: (\d+)", head)[1]) for head in heads if head.startswith("PUT")
    ]
    assert sizes == [8 << 20] * 2
    assert bucket.read_range("file", len(data) - 9, len(data)) == data[-9:]
