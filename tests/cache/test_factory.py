"""The decode cache frees its disk space, and leaves a reserve on the disk."""

import gc
import os
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.cache import factory
from fastload.cache.store import compute_key
from tests.cache.cached_epochs import IMAGE_COUNT, TRAINING_TRANSFORM
from tests.helpers.oracle import assert_same_run, get_counters, run_epochs

pytestmark = pytest.mark.cached
DISK_BYTES = 10 << 30


@pytest.fixture
def dataset(image_directory):
    return ImageFolder(image_directory, TRAINING_TRANSFORM)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "cache").mkdir()
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(directory))
    return directory


def find_cache_files(directory):
    return [path for path in Path("/proc/self/fd").iterdir() if f"{directory}/" in os.path.realpath(path)]


@pytest.mark.parametrize("ending", ["close", "collect"])
@pytest.mark.parametrize("keywords", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_last_loader_frees_the_space(dataset, cache_directory, keywords, ending):
    run_epochs(loader := FastDataLoader(dataset, 3, **keywords), 2)
    (path,) = find_cache_files(cache_directory)
    with path.open("rb") as file:  # like the descriptor that an unrelated forked process inherits
        assert os.fstat(file.fileno()).st_size
        if ending == "close":
            loader.close()
        else:
            del loader
            gc.collect()
        assert os.fstat(file.fileno()).st_size == 0
    assert not find_cache_files(cache_directory)


def test_closing_one_loader_keeps_the_entries_for_another(dataset):
    first_loader, second_loader = FastDataLoader(dataset, 3), FastDataLoader(dataset, 3)
    list(first_loader), list(second_loader)
    first_loader.close()
    list(second_loader)
    assert get_counters(second_loader)["decode_cache_hits"] == IMAGE_COUNT


def test_iterator_keeps_the_entries_after_its_loader_is_collected(dataset):
    run_epochs(loader := FastDataLoader(dataset, 3), 2)
    iterator, cache = iter(loader), factory.get_decode_cache(None)
    del loader
    gc.collect()
    assert cache.read_header().used_bytes and len(list(iterator)) == 2


def test_loader_closed_in_mid_epoch_continues_and_fills_a_new_cache(dataset):
    loaders = []

    def script(Loader):
        loaders.append(loader := Loader(dataset, 3))
        epochs, iterator = run_epochs(loader, 2), iter(loader)
        first_batch = next(iterator)
        getattr(loader, "close", lambda: None)()
        return epochs, first_batch, list(iterator), run_epochs(loader, 3)

    assert_same_run(script, decode_cache_bytes=None)
    assert get_counters(loaders[0])["decode_cache_stores"] == 2 * IMAGE_COUNT
    assert loaders[0].report().to_dict()["decode_cache"]["hit_rate"] == 1


def set_available_fraction(monkeypatch, fraction):
    available_bytes = int(fraction * DISK_BYTES)
    status = os.statvfs_result((1, 1, DISK_BYTES, available_bytes, available_bytes, 0, 0, 0, 0, 255))
    for name in ("statvfs", "fstatvfs"):
        monkeypatch.setattr(os, name, lambda _: status)


@pytest.mark.disk_reserve
@pytest.mark.parametrize("fraction", [0.05, 0.11, 0.16])
def test_default_cache_is_off_near_the_eviction_threshold(monkeypatch, fraction):
    set_available_fraction(monkeypatch, fraction)
    assert "Set decode_cache_bytes" in factory.get_decode_cache(None)


@pytest.mark.disk_reserve
@pytest.mark.parametrize(("capacity_bytes", "is_stored"), [(None, False), (1 << 20, True)])
def test_default_cache_stops_when_other_files_fill_the_disk(monkeypatch, capacity_bytes, is_stored):
    set_available_fraction(monkeypatch, 0.25)
    cache = factory.get_decode_cache(capacity_bytes)
    assert cache.read_header().capacity_bytes <= 0.025 * DISK_BYTES
    assert cache.store_entry(compute_key(b"first"), [b"value"], 1.0)
    set_available_fraction(monkeypatch, 0.16)
    assert cache.store_entry(compute_key(b"second"), [b"value"], 1.0) == is_stored


def test_cache_is_off_without_fcntl(monkeypatch):
    monkeypatch.setattr("fastload.system.file_io.fcntl", None)
    assert factory.get_decode_cache(1 << 20) == "it needs Linux"
