"""The cache file is shared between processes, and tolerates process and disk failures."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.cache import factory, store
from fastload.cache.store import compute_key
from tests.cache.cached_epochs import (
    IMAGE_COUNT,
    TRAINING_TRANSFORM,
    run_cached_epochs,
)
from tests.helpers.oracle import get_counters, run_epochs

pytestmark = [pytest.mark.cached, pytest.mark.timeout(120)]
FORK = multiprocessing.get_context("fork")


def read_value(cache, key):
    entry = cache.find_entry(key)
    return entry and cache.read_entry(entry, 0, [data := bytearray(entry.nbytes)]) and bytes(data)


def run_in_forks(*functions):
    processes = [FORK.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_forkserver_workers_share_the_cache(image_directory):
    list(first_loader := FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3))
    loader = FastDataLoader(
        ImageFolder(image_directory, TRAINING_TRANSFORM),
        3,
        num_workers=1,
        multiprocessing_context="forkserver",
    )
    run_epochs(loader, 2)
    assert (get_counters(first_loader)["decode_cache_stores"], get_counters(loader)["decode_cache_hits"]) == (
        0,
        IMAGE_COUNT,
    )
    loader.close()


def test_two_ranks_share_the_cache_until_both_close(image_directory, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", str(image_directory))
    cache_filled, cache_read, first_rank_closed = FORK.Event(), FORK.Event(), FORK.Event()

    def run_first_rank():
        run_epochs(loader := FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3), 2)
        cache_filled.set()
        assert cache_read.wait(60)
        loader.close()
        first_rank_closed.set()

    def run_second_rank():
        assert cache_filled.wait(60)
        list(loader := FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3))
        cache_read.set()
        assert first_rank_closed.wait(60)
        list(loader)
        assert get_counters(loader)["decode_cache_hits"] == 2 * IMAGE_COUNT
        cache = factory.get_decode_cache(None)
        loader.close()
        assert cache.read_header().is_truncated

    assert run_in_forks(run_first_rank, run_second_rank) == [0, 0]


def test_concurrent_writers_do_not_corrupt_entries():
    cache, values = factory.get_decode_cache(1 << 24), [os.urandom(size) for size in range(1, 3000, 7)]

    def store_entries():
        for value in values:
            cache.store_entry(compute_key(value), [value[:9], value[9:]], 1.0)

    assert run_in_forks(store_entries, store_entries, store_entries) == [0] * 3
    stored_values = [read_value(cache, compute_key(value)) for value in values]
    assert all(stored in (None, value) for stored, value in zip(stored_values, values, strict=True))
    assert stored_values.count(None) < 9


@pytest.mark.parametrize("write_count", range(4))
def test_killed_writer_leaves_no_partial_entry(write_count):
    """Kills the writer at each write: the header (under the lock), each part of the value, and the slot."""
    cache, key, pwrite = factory.get_decode_cache(1 << 20), compute_key(b"file"), os.pwrite

    def store_entries():
        remaining_writes = iter(range(write_count, -1, -1))
        os.pwrite = lambda *arguments: (
            pwrite(*arguments) if next(remaining_writes) else os.kill(os.getpid(), signal.SIGKILL)
        )
        cache.store_entry(key, [b"one", b"two"], 1.0)

    assert run_in_forks(store_entries) == [-signal.SIGKILL] and cache.find_entry(key) is None
    assert cache.store_entry(key, [b"one", b"two"], 1.0) and read_value(cache, key) == b"onetwo"


def test_full_disk_only_disables_writes(image_directory):
    def train():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        report = run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM), cache_bytes=1 << 20)
        assert (
            report["counters"]["decode_cache_hits"] == 2 * 2
            and "full" in report["fast_paths"]["Decode cache"]
        )

    assert run_in_forks(train) == [0]


def test_read_error_is_a_cache_miss(image_directory, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(store.os, "preadv", raise_io_error)
    assert (
        run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM))["counters"]["decode_cache_hits"]
        == 0
    )


@pytest.mark.disk_latency
@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="this Python has no os.RWF_NOWAIT")
def test_disk_read_slower_than_decoding_is_skipped(monkeypatch):
    cache, clock = factory.get_decode_cache(1 << 20), iter(range(10**6))
    monkeypatch.setattr(cache, "_read_from_page_cache", lambda *_: -1)
    monkeypatch.setattr(store.time, "perf_counter", lambda: next(clock) * 0.1)  # each read takes 0.1 seconds
    for key, seconds in (compute_key(b"fast"), 1e-3), (compute_key(b"slow"), 1.0):
        cache.store_entry(key, [b"value"], seconds)
    assert all(read_value(cache, compute_key(b"slow")) for _ in range(9))
    assert not read_value(cache, compute_key(b"fast"))


@pytest.mark.disk_latency
@pytest.mark.parametrize("is_resident", [True, False])
def test_without_rwf_nowait_only_reads_from_the_disk_count_as_slow(monkeypatch, is_resident):
    def preadv_without_nowait(descriptor, buffers, offset, flags=0, preadv=os.preadv):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return preadv(descriptor, buffers, offset)

    cache, key, clock = factory.get_decode_cache(1 << 20), compute_key(b"file"), itertools.count()
    read_counts = itertools.count(step=0 if is_resident else 8)
    monkeypatch.setattr(os, "preadv", preadv_without_nowait)
    monkeypatch.setattr(store.resources, "get_thread_disk_read_count", lambda: next(read_counts))
    monkeypatch.setattr(store.time, "perf_counter", lambda: next(clock) * 0.1)
    cache.store_entry(key, [b"value"], 1e-3)
    assert all(read_value(cache, key) for _ in range(9)) == is_resident


def test_entry_of_a_released_cache_is_a_miss_after_a_late_write():
    handle, key = factory.acquire_cache_handle(1 << 20), compute_key(b"file")
    (cache := handle.cache).store_entry(key, [b"value"], 1.0)
    entry = cache.find_entry(key)
    del handle
    os.pwrite(cache._descriptor, b"late", entry.offset + entry.nbytes)  # leaves zeros where the entry was
    assert not cache.read_entry(entry, 0, [bytearray(entry.nbytes)])
    assert not cache.store_entry(key, [b"value"], 1.0)


def test_forked_process_does_not_release_the_cache():
    handles = [factory.acquire_cache_handle(1 << 20)]
    assert run_in_forks(handles.clear) == [0] and not handles[0].cache.read_header().is_truncated


def test_value_faster_to_decode_than_to_read_is_not_stored():
    assert not factory.get_decode_cache(1 << 24).store_entry(compute_key(b"raw"), [bytes(1 << 20)], 1e-4)


def test_no_file_remains_after_sigkill(image_directory, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(scratch))

    def train():
        run_epochs(loader := FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3), 2)
        assert get_counters(loader)["decode_cache_stores"]
        (link,) = (path for path in Path("/proc/self/fd").iterdir() if str(scratch) in os.path.realpath(path))
        assert link.stat().st_mode & 0o077 == 0 and link.stat().st_nlink == 0
        os.kill(os.getpid(), signal.SIGKILL)

    assert run_in_forks(train) == [-signal.SIGKILL] and not list(scratch.iterdir())


@pytest.fixture
def cgroup():
    """Yields the directory of a new memory cgroup and the path of its limit file."""
    current_cgroups = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    is_v1 = "memory" in current_cgroups
    parent = (
        f"/sys/fs/cgroup/memory{current_cgroups['memory']}"
        if is_v1
        else f"/sys/fs/cgroup{current_cgroups.get('')}"
    )
    group = Path(parent if os.path.isdir(parent) else "/sys/fs/cgroup/memory", f"fastload-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot create a cgroup: {error}")
    try:
        if not (limit := group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).exists():
            pytest.skip("a new cgroup has no memory controller")
        yield group, limit
    finally:
        group.rmdir()


def test_allocation_after_the_cache_fills_is_not_oom_killed(cgroup):
    group, limit = cgroup
    limit.write_text(str(256 << 20))

    def train():
        (group / "cgroup.procs").write_text("0")
        cache, entry_count = factory.get_decode_cache(None), 0
        while cache.store_entry(compute_key(b"%d" % entry_count), [bytes([entry_count]) * (1 << 20)], 60):
            entry_count += 1
        assert 64 <= entry_count <= 128
        torch.set_num_threads(1)
        allocation = torch.ones(200 << 20, dtype=torch.uint8)
        assert read_value(cache, compute_key(b"7")) == bytes([7]) * (1 << 20) and allocation[-1]

    assert run_in_forks(train) == [0]
