import contextlib
import errno
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time

import pytest

from fastload.cli.main import main
from fastload.storage.sources.disk_cache import (
    DiskCache,
    DiskCacheUnavailableError,
    get_disk_cache,
    make_cache_key,
)
from fastload.storage.sources.listing import list_local_tree
from fastload.system import resources
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS
from tests.helpers.oracle import wait_until

ENTRY_BYTES = 100_000
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def cache(tmp_path):
    return DiskCache(str(tmp_path / "shared/cache"), 10 * ENTRY_BYTES)


def write_entry(cache, number, is_pinned=False):
    if reservation := cache.reserve_entry(make_cache_key(number), ENTRY_BYTES, blocking=True):
        reservation.write_entry(bytes([number % 256]) * ENTRY_BYTES, is_pinned)
    return bool(reservation)


def list_cached_numbers(cache):
    return [number for number in range(256) if cache.has_entry(make_cache_key(number))]


def wait_for_mtime_tick():
    """Waits for the next tick of the file system's clock, whose resolution is coarse."""
    with tempfile.TemporaryFile() as file:
        before = os.stat(file.fileno()).st_mtime_ns
        while os.stat(file.fileno()).st_mtime_ns == before:
            os.utime(file.fileno())


def start_processes(*targets):
    processes = [FORK.Process(target=target) for target in targets]
    for process in processes:
        process.start()
    return processes


def test_oldest_unpinned_entries_are_evicted_first(cache):
    write_entry(cache, 0, is_pinned=True)
    for number in range(1, 30):
        write_entry(cache, number)
        wait_for_mtime_tick()
    assert list_cached_numbers(cache) == [0, *range(22, 30)]


def test_fully_pinned_cache_is_unavailable_until_unpinned(cache):
    with pytest.raises(DiskCacheUnavailableError):
        for number in range(11):
            write_entry(cache, number, is_pinned=True)
    cache.unpin_entry(make_cache_key(3))
    assert wait_until(lambda: time.monotonic() >= cache._next_scan_at)
    assert write_entry(cache, 99) and 3 not in list_cached_numbers(cache)


def test_each_entry_is_written_once_among_processes(tmp_path, monkeypatch):
    monkeypatch.setattr("fastload.storage.sources.disk_cache._WRITER_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
    monkeypatch.setattr(
        "fastload.storage.sources.cache_accounting._LOCK_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS
    )
    cache, writes = DiskCache(str(tmp_path / "cache"), 1000 * ENTRY_BYTES), FORK.Value("i")

    def fill_cache():
        count = sum(write_entry(cache, number) for number in range(200))
        with writes.get_lock():
            writes.value += count

    for process in start_processes(*[fill_cache] * 4):
        process.join()
    assert writes.value == len(list_cached_numbers(cache)) == 200


def test_killed_writers_neither_exceed_limit_nor_leak_space(cache):
    rounds = FORK.RawValue("i")  # with no lock, which a killed writer might hold

    def write_entries_forever():
        random.seed(os.getpid())
        while True:
            rounds.value += 1
            try:
                write_entry(cache, number := random.randrange(256))
            except DiskCacheUnavailableError:
                continue
            if cache.read_entry(make_cache_key(number), 0, ENTRY_BYTES) not in (
                None,
                bytes([number]) * ENTRY_BYTES,
            ):
                os._exit(1)

    for _ in range(15):
        rounds.value = 0
        processes = start_processes(*[write_entries_forever] * 3)
        assert wait_until(lambda: rounds.value > 50, LONG_TIMEOUT_SECONDS)
        for process in processes:
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
        assert sum(entry.stat().st_size for entry in os.scandir(cache.directory)) <= cache.max_bytes
    for number in range(30):
        write_entry(cache, number)
    assert len(list_cached_numbers(cache)) >= 8


def test_dead_writer_entry_can_be_reserved(cache):
    (process,) = start_processes(
        lambda: (
            cache.reserve_entry(make_cache_key(1), ENTRY_BYTES, False)
            and os.kill(os.getpid(), signal.SIGKILL)
        )
    )
    process.join()
    cache.reserve_entry(make_cache_key(1), ENTRY_BYTES, blocking=False).write_entry(bytes(ENTRY_BYTES))
    assert [entry.name for entry in cache.iter_entries()] == [make_cache_key(1)]


@pytest.mark.parametrize("deleted_name", ["", "ledger"])
def test_cache_recovers_from_deleted_directory_or_usage_file(cache, deleted_name):
    for number in range(8):
        write_entry(cache, number)
    if deleted_name:
        os.unlink(cache.get_entry_path(deleted_name))
    else:
        shutil.rmtree(cache.directory)
    for number in range(8, 20):
        write_entry(cache, number)
        wait_for_mtime_tick()
    assert list_cached_numbers(cache) == list(range(11, 20))


def test_stale_writer_does_not_block_reservation(cache, monkeypatch):
    stale_reservation = cache.reserve_entry(make_cache_key(1), ENTRY_BYTES, blocking=False)
    os.utime(cache.get_entry_path(make_cache_key(1)) + ".part", (0, time.time() - 60))
    monkeypatch.delattr(time, "sleep")
    assert cache.reserve_entry(make_cache_key(1), ENTRY_BYTES, blocking=True) is None
    stale_reservation.release()


@pytest.mark.parametrize("function_name", ["write", "posix_fallocate"])
def test_full_disk_loses_only_the_new_entry(cache, monkeypatch, caplog, function_name):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for number in range(5):
        write_entry(cache, number)
    monkeypatch.setattr(os, function_name, raise_disk_full)
    # Preallocation fails in `reserve_entry`, before anything is fetched.
    with contextlib.nullcontext() if function_name == "write" else pytest.raises(DiskCacheUnavailableError):
        write_entry(cache, 5)
    monkeypatch.undo()
    assert (
        len(list(cache.iter_entries())) == 5
        and cache.max_bytes < 6 * ENTRY_BYTES
        and "No space left" in caplog.text
    )


def test_files_are_accessible_only_to_owner(cache):
    write_entry(cache, 1)
    paths = [
        cache.directory,
        *(entry.path for entry in os.scandir(cache.directory)),
    ]
    assert not any(os.stat(path).st_mode & 0o077 for path in paths)


def test_symlinked_cache_directory_is_rejected(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "cache").symlink_to(tmp_path / "target")
    with pytest.raises(DiskCacheUnavailableError):
        write_entry(DiskCache(str(tmp_path / "cache"), 10 * ENTRY_BYTES), 1)
    assert not os.listdir(tmp_path / "target")


def test_clear_keeps_unrelated_files(cache):
    write_entry(cache, 1)
    open(cache.get_entry_path("notes"), "w").close()
    cache.clear()
    assert sorted(os.listdir(cache.directory)) == ["ledger", "notes"]


@pytest.mark.parametrize(
    ("text", "expected_bytes"),
    [("0", 0), ("1234", 1234), ("1e9", 10**9), ("50GB", 50 * 10**9), ("1.5 MiB", 3 << 19)],
)
def test_cache_bytes_accepts_units(monkeypatch, text, expected_bytes):
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", text)
    assert get_disk_cache().max_bytes == expected_bytes


@pytest.mark.parametrize("text", ["-1", "lots", "10%"])
def test_invalid_cache_bytes_raises(monkeypatch, text):
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", text)
    with pytest.raises(ValueError, match="FASTLOAD_CACHE_BYTES"):
        get_disk_cache()


@pytest.mark.parametrize(("available_percent", "expected_percent"), [(80, 40), (19, 3), (14, 3), (8, 4)])
def test_default_limit_crosses_no_eviction_threshold(
    tmp_path, monkeypatch, available_percent, expected_percent
):
    usage = shutil.disk_usage(tmp_path)._replace(total=100 << 20, free=available_percent << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert DiskCache(str(tmp_path / "cache"), None).max_bytes == expected_percent << 20


@pytest.fixture
def directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(tmp_path / "cache"))
    for index in range(12):
        (tmp_path / f"data/{index}").mkdir(parents=True)
    return [str(path) for path in (tmp_path / "data").iterdir()]


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(0, 0), (40_000, 4), (10**6, 12)])
def test_listings_obey_the_limit_and_are_cleared(
    directories, tmp_path, monkeypatch, max_bytes, expected_count
):
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", str(max_bytes))
    for directory in directories:
        list_local_tree(directory, [""])
    entries = list(get_disk_cache().iter_entries())
    assert bool(entries) == bool(expected_count) and len(entries) <= expected_count
    assert not (tmp_path / "home").exists()
    resources.write_cache_file(old_listing := resources.get_cache_directory() / "listing-1-0a", b"listing")
    assert main(["cache", "--clear"]) == 0
    assert not list(get_disk_cache().iter_entries()) and not old_listing.exists()


@pytest.mark.parametrize("missing_name", ["fcntl", "pread", "geteuid"])
def test_cache_is_off_without_the_posix_file_api(directories, monkeypatch, capsys, missing_name):
    if missing_name == "fcntl":
        monkeypatch.setattr("fastload.system.file_io.fcntl", None)
    else:
        monkeypatch.delattr(os, missing_name)
    assert list_local_tree(directories[0], [""])[""].files == []
    assert (
        main(["cache", "--clear"]) == 0 and "entries: 0\nused: 0.0 MB\nlimit: 0.0" in capsys.readouterr().out
    )


def test_cache_avoids_tmpfs_or_limits_its_size(monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 8_000_000)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        monkeypatch.setenv("XDG_CACHE_HOME", directory)
        assert not get_disk_cache().directory.startswith(directory)
        monkeypatch.setenv("FASTLOAD_CACHE_DIR", directory)
        assert get_disk_cache().max_bytes == 2_000_000
        monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "9MB")
        assert get_disk_cache().max_bytes == 9_000_000
