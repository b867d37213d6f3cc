"""Read-ahead against a fake slow disk, and in one test against the real page cache."""

import os
import threading

import pytest
import torch
from torch.utils.data import Dataset, WeightedRandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.prefetch import watermark
from fastload.storage.sources import local_files
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS
from tests.helpers.fake_storage import COUNT, SIZE, FakeSlowDisk
from tests.helpers.oracle import assert_same_run, run_epochs, wait_until


class PathListDataset(Dataset):
    def __init__(self, paths, device=None):
        self.paths, self.device = paths, device

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if self.device and self.paths[index] not in self.device.cached_paths:
            self.device.misses.append(index)
            self.device.cached_paths.add(self.paths[index])
        return index


class ByteRangesDataset(PathListDataset):
    def byte_ranges(self, index):
        return [(self.paths[index], 0, None)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for number in range(COUNT):
        (root / str(number)).write_bytes(bytes(SIZE))
    return [str(root / str(number)) for number in range(COUNT)]


@pytest.fixture
def device(monkeypatch):
    return FakeSlowDisk(monkeypatch)


def is_reading():
    return any(thread.name.startswith("fastload-readahead") for thread in threading.enumerate())


@pytest.fixture
def wait_until_idle(monkeypatch):
    """A function that blocks until the read-ahead thread is idle or has exited."""
    idle_signals, wait_for_change = threading.Semaphore(0), watermark.ReadWatermark.wait_for_change
    monkeypatch.setattr(watermark, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(
        watermark.ReadWatermark,
        "wait_for_change",
        lambda self: idle_signals.release() or wait_for_change(self),
    )

    def wait_for_idle_signals():
        while idle_signals.acquire(blocking=False):
            pass
        for _ in range(2):  # the first signal may predate this call
            while is_reading() and not idle_signals.acquire(timeout=0.01):
                pass

    return wait_for_idle_signals


@pytest.mark.parametrize("dataset_cls", [PathListDataset, ByteRangesDataset])
def test_hdd_is_read_in_physical_order_after_first_batch(paths, device, dataset_cls):
    list(FastDataLoader(dataset_cls(paths, device), 10, True))
    assert len(device.misses) == 10
    assert device.requests == sorted(device.requests, key=device.get_position)


@pytest.mark.parametrize("block_shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("latency", [0.008, 0.0001], ids=["disk", "ssd"])
def test_readahead_stays_within_budget(paths, device, wait_until_idle, block_shuffle, workers, latency):
    device.latency_seconds, consumed_paths, budget = latency, set(), 100
    dataset = ByteRangesDataset(paths)
    loader = FastDataLoader(
        dataset, 4, True, num_workers=workers, block_shuffle=block_shuffle, readahead_bytes=budget * SIZE
    )
    for batch in loader:
        consumed_paths.update(paths[index] for index in batch)
        wait_until_idle()
        assert len(set(device.requests) - consumed_paths) <= budget
    assert len(consumed_paths) == COUNT and len(device.requests) > budget


@pytest.mark.parametrize("budget", [1, SIZE, 3 * SIZE])
def test_epoch_completes_with_budget_below_one_batch(paths, device, budget):
    assert (
        len(
            list(
                FastDataLoader(ByteRangesDataset(paths[:60]), 10, True, num_workers=1, readahead_bytes=budget)
            )
        )
        == 6
    )


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_match_torch(photo_directory, device, monkeypatch, network, workers):
    monkeypatch.setattr(local_files, "is_on_network", lambda _: network)
    dataset = ImageFolder(
        photo_directory, transforms.Compose([transforms.RandomCrop(30), transforms.ToTensor()])
    )
    sampler = WeightedRandomSampler(torch.ones(18), 40)
    assert_same_run(lambda Loader: run_epochs(Loader(dataset, 3, sampler=sampler, num_workers=workers)))


def test_unknown_sampler_is_read_ahead_only_for_yielded_indices(paths, device, monkeypatch):
    monkeypatch.setattr(local_files, "is_on_network", lambda _: True)
    batches = iter(FastDataLoader(PathListDataset(paths), 10, sampler=iter(range(COUNT)), num_workers=1))
    assert wait_until(lambda: set(device.requests) == set(paths[:20]))
    assert len(list(batches)) == COUNT // 10


@pytest.mark.parametrize("cached", [False, True])
def test_no_requests_when_disabled_or_fully_cached(paths, device, cached):
    device.cached_paths.update(paths if cached else ())
    list(FastDataLoader(PathListDataset(paths), 10, True, readahead_bytes=None if cached else 0))
    assert not device.requests


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_stops_with_the_iterator(paths, device, monkeypatch, workers):
    join = threading.Thread.join
    monkeypatch.setattr(
        threading.Thread, "join", lambda thread, timeout=None: join(thread, LONG_TIMEOUT_SECONDS)
    )
    batches = iter(
        FastDataLoader(ByteRangesDataset(paths), 10, True, num_workers=workers, readahead_bytes=50 * SIZE)
    )
    next(batches), next(batches)
    assert is_reading()
    del batches
    assert not is_reading()


def test_missing_files_and_byte_ranges_errors_are_ignored(paths, device):
    class FailingByteRangesDataset(PathListDataset):
        def byte_ranges(self, index):
            return [(self.paths[index] + "0" * (index % 3), 0, 1 // (index % 2))]

    assert len(list(FastDataLoader(FailingByteRangesDataset(paths), 10, True))) == COUNT // 10


def test_large_partially_read_files_are_not_read_ahead(tmp_path, device):
    paths = [str(tmp_path / str(number)) for number in range(20)]
    for path in paths:
        with open(path, "w") as file:
            file.truncate(8 << 20)
    list(FastDataLoader(PathListDataset(paths), 2, True))
    assert not device.requests


def test_page_cache_bytes_count_shared_pages_once():
    records = [[local_files.FileExtent("a", offset, 200)] for offset in (100, 300, 4000, 90_000)]
    assert local_files.compute_page_cache_bytes(records) == [SIZE, 0, SIZE, 2 * SIZE]


def test_stalled_reader_does_not_block_training(paths, device, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(watermark, "_STALL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(local_files, "prefetch_extent", lambda _: release.wait())
    assert len(list(FastDataLoader(ByteRangesDataset(paths), 10, True))) == COUNT // 10
    release.set()


def test_epoch_completes_without_fadvise(paths, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise")
    assert len(list(FastDataLoader(PathListDataset(paths), 10, True))) == COUNT // 10


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="os.RWF_NOWAIT is unavailable")
def test_the_real_page_cache_is_filled(paths):
    for path in paths:
        with open(path) as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if not local_files.measure_read_latency(paths[0], 0):
        pytest.skip("this file system keeps its pages")
    batches = iter(FastDataLoader(ByteRangesDataset(paths), 10))
    next(batches)
    assert wait_until(lambda: not is_reading())
    assert sum(local_files.measure_read_latency(path, 0) > 0 for path in paths[10:]) < COUNT // 10


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), ("1GB", TypeError), (True, TypeError)])
def test_invalid_readahead_bytes_raises(budget, error):
    with pytest.raises(error, match="readahead_bytes"):
        FastDataLoader([], readahead_bytes=budget)


@pytest.mark.parametrize("interrupt_location", ["the dataset", "the wait for the disk"])
def test_epoch_continues_after_keyboard_interrupt_in_uncached_batch(
    paths, device, monkeypatch, interrupt_location
):
    pending_interrupts = [KeyboardInterrupt]

    def wrap_with_interrupt(function, should_interrupt):
        def wrapper(self, position):
            if pending_interrupts and should_interrupt(position):
                raise pending_interrupts.pop()
            return function(self, position)

        return wrapper

    if interrupt_location == "the dataset":
        monkeypatch.setattr(
            PathListDataset, "__getitem__", wrap_with_interrupt(PathListDataset.__getitem__, lambda _: True)
        )
    else:
        monkeypatch.setattr(
            watermark.ReadWatermark,
            "wait_until_ready",
            wrap_with_interrupt(watermark.ReadWatermark.wait_until_ready, (4).__lt__),
        )
    batches, seen = iter(FastDataLoader(PathListDataset(paths), 4)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert torch.cat([*seen, *batches]).tolist() == list(
        range(4 if interrupt_location == "the dataset" else 0, COUNT)
    )


@pytest.mark.parametrize("persistent", [None, True])
def test_readahead_stops_after_break(paths, device, monkeypatch, wait_until_idle, persistent):
    device.latency_seconds, has_started, may_continue = 0.0005, threading.Event(), threading.Event()

    def request_extent(extent):
        has_started.set()
        may_continue.wait(LONG_TIMEOUT_SECONDS)
        device.record_request(extent)

    monkeypatch.setattr(local_files, "prefetch_extent", request_extent)
    loader = FastDataLoader(PathListDataset(paths), 4, num_workers=1, persistent_workers=persistent)
    for _ in loader:
        assert has_started.wait(LONG_TIMEOUT_SECONDS)
        break
    may_continue.set()
    wait_until_idle()
    assert len(device.requests) < COUNT // 10
    first_batch = next(batches := iter(loader))
    assert (
        wait_until(lambda: len(device.requests) > COUNT // 10) and len([first_batch, *batches]) == COUNT // 4
    )


@pytest.mark.parametrize("system", ["macOS", "Linux 5.10"])
def test_data_is_not_reported_cached_if_residency_is_unknown(paths, monkeypatch, system):
    if system == "macOS":
        monkeypatch.delattr(os, "posix_fadvise")
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    else:
        monkeypatch.setattr(os, "preadv", lambda *_: 0)
    batches = iter(loader := FastDataLoader(PathListDataset(paths), 10, True))
    next(batches)
    assert wait_until(lambda: not is_reading())
    list(batches)
    assert "cached" not in loader.report().to_dict()["fast_paths"]["Read-ahead"]


@pytest.mark.parametrize("max_cached_files", [COUNT // 3, 2 * COUNT])
def test_consumed_files_are_evicted_only_if_dataset_exceeds_memory(
    paths, device, monkeypatch, max_cached_files
):
    evicted, consumed_paths = [], set()
    monkeypatch.setattr("fastload.system.resources.get_available_memory", lambda: max_cached_files * SIZE)
    monkeypatch.setattr(
        local_files, "evict_from_page_cache", lambda path: evicted.append((path, path in consumed_paths))
    )

    class RecordingDataset(ByteRangesDataset):
        def __getitem__(self, index):
            consumed_paths.add(self.paths[index])
            return index

    list(FastDataLoader(RecordingDataset(paths), 10, True))
    assert all(was_consumed for _, was_consumed in evicted)
    assert len(evicted) > COUNT // 2 if max_cached_files < COUNT else not evicted
