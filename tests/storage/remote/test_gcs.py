"""Tests gs:// with a fake gcsfs, since the real client contacts a metadata address on construction."""

import importlib

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fastload import PackedImageFolder
from fastload.storage.sources import filesystems
from tests.helpers.oracle import assert_same
from tests.storage.remote.loading import CROP_TRANSFORM, load_epochs

pytestmark = pytest.mark.fork
URL = "gs://bucket/train"


class HttpError(Exception):
    def __init__(self, code):
        self.code = code


@pytest.fixture
def gcs(monkeypatch, small_pack):
    """The class that fsspec resolves for gs://. As in gcsfs, it adds gRPC to an HTTP-only base class."""

    class FakeHttpGcs(MemoryFileSystem):
        __module__, protocol, store, pseudo_dirs = "gcsfs.core", ("gs", "gcs"), {}, [""]
        errors = []  # noqa: RUF012

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def info(self, path, **keywords):
            if self.errors:
                raise self.errors.pop()
            return super().info(path, **keywords)

    class FakeGrpcGcs(FakeHttpGcs):
        __module__, channel_count = "gcsfs.extended_gcsfs", 0

        def __init__(self, **options):
            super().__init__(**options)
            FakeGrpcGcs.channel_count += 1

    for path in small_pack.iterdir():
        FakeHttpGcs(skip_instance_cache=True).pipe_file(f"{URL}/{path.name}", path.read_bytes())
    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "gs", FakeGrpcGcs)
    monkeypatch.setattr(filesystems, "_grpc_pids", set())
    monkeypatch.delenv(filesystems._GRPC_ENV_VAR, raising=False)
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "0")
    return FakeGrpcGcs


def test_grpc_is_unused_by_default_so_workers_can_fork(gcs, small_pack):
    remote, local = PackedImageFolder(URL, CROP_TRANSFORM), PackedImageFolder(small_pack, CROP_TRANSFORM)
    assert_same(load_epochs(remote, num_workers=1), load_epochs(local, num_workers=1))
    assert gcs.channel_count == 0


def test_requested_grpc_raises_after_fork(gcs, small_pack, monkeypatch):
    monkeypatch.setenv(filesystems._GRPC_ENV_VAR, "true")
    dataset = PackedImageFolder(URL, CROP_TRANSFORM)
    assert_same(load_epochs(dataset), load_epochs(PackedImageFolder(small_pack, CROP_TRANSFORM)))
    assert gcs.channel_count > 0
    with pytest.raises(ValueError, match=r'does not survive a fork.*multiprocessing_context="spawn"'):
        load_epochs(dataset, num_workers=1)


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o\nNo access"), HttpError(401)], ids=repr)
def test_permission_error_is_not_retried(gcs, error):
    gcs.errors.append(error)
    with pytest.raises(PermissionError, match=URL):
        PackedImageFolder(URL)


def test_errors_are_classified_by_status_not_class_name(gcs):
    gcs.errors.extend([HttpError(429), HttpError(503), type("CredentialCacheBusy", (OSError,), {})()])
    assert len(PackedImageFolder(URL)) == 18 and not gcs.errors
