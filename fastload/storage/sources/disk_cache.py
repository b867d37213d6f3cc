"""The disk cache: entries on a local disk, shared by all of one user's processes on the machine.

- An entry is a file that is renamed atomically when complete. Until then it is a `.part` file, and its writer
  holds a lock on it. Other writers wait for that lock, which the kernel releases if the writer dies.
- Space is reserved in the usage file before any byte is written, so `max_bytes` is never exceeded.
- Entries are evicted in order of modification time. An entry whose time is in the future is pinned.
- A failure loses only the entry. Fetched data is returned whether or not it could be stored.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from fastload.storage.sources import local_files
from fastload.storage.sources.cache_accounting import CacheUsageFile, acquire_file_lock, release_file_lock
from fastload.system import fallback, file_io, resources

PIN_SECONDS = 30.0  # pins expire, so that a killed process leaves none behind
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(-\d+)?(\.part)?")
_PARTIAL_SUFFIX = ".part"
_BYTE_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d*)?(?:e\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DIRECTORY_ENTRY_BYTES, _OVERHEAD_BYTES, _USABLE_FRACTION = 256, 16384, 0.95
_WRITER_TIMEOUT_SECONDS = 20.0  # how long to wait for another writer, which may be suspended
_FAILURE_BACKOFF_SECONDS, _RESCAN_INTERVAL_SECONDS = 2.0, 0.2
_MIN_EVICTION_CANDIDATES = 256
# The share of available memory for a cache on tmpfs. The model and the workers have not allocated theirs yet.
_TMPFS_MEMORY_FRACTION = 0.25
_HEADROOM_FRACTION = 0.75  # of the available disk space above an eviction threshold


def make_cache_key(*key_parts: object) -> str:
    return hashlib.blake2b(repr(key_parts).encode(), digest_size=16).hexdigest()


def _estimate_disk_bytes(size: int) -> int:
    return local_files.round_up_to_pages(size) + _DIRECTORY_ENTRY_BYTES


def _compute_default_limit(available_bytes: int, total_bytes: int) -> int:
    """Returns half of `available_bytes`, or less if that would take the disk near an eviction threshold."""
    headrooms = (available_bytes - fraction * total_bytes for fraction in resources.DISK_EVICTION_THRESHOLDS)
    return int(min([available_bytes / 2, *(_HEADROOM_FRACTION * size for size in headrooms if size >= 0)]))


class DiskCacheEntry(NamedTuple):
    """Describes a file in the cache. Entries sort in the order of their eviction."""

    mtime: float
    name: str
    disk_bytes: int


class EntryReservation:
    """The exclusive right to write one entry, with space reserved for it. Always call `release`."""

    def __init__(self, cache: "DiskCache", key: str, descriptor: int, size: int) -> None:
        self._cache, self._key, self._size = cache, key, size
        self._descriptor: int | None = descriptor

    def write_entry(self, data: bytes | memoryview, is_pinned: bool = False) -> None:
        path = self._cache.get_entry_path(self._key)
        try:
            if self._descriptor is not None and len(data) == self._size:
                view = memoryview(data)
                while view:
                    view = view[os.write(self._descriptor, view) :]
                if is_pinned:
                    os.utime(self._descriptor, (0, time.time() + PIN_SECONDS))
                # The cache directory may have been deleted and recreated.
                if _is_same_file(self._descriptor, path + _PARTIAL_SUFFIX):
                    os.rename(path + _PARTIAL_SUFFIX, path)
        except OSError as error:
            self._cache.record_failure(error)
        self.release()

    def release(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            if _is_same_file(descriptor, self._cache.get_entry_path(self._key) + _PARTIAL_SUFFIX):
                self._cache.delete_entry(self._key + _PARTIAL_SUFFIX)
            release_file_lock(descriptor)


def _is_same_file(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _preallocate_file(descriptor: int, size: int) -> None:
    """Allocates `size` bytes, so that a full disk is detected before the data is fetched."""
    try:
        os.posix_fallocate(descriptor, 0, size)
    except (OSError, AttributeError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise


class DiskCacheUnavailableError(Exception):
    """The cache is disabled, is not writable, or is full of pinned entries."""


class DiskCache:
    """Stores entries in `directory`, up to `max_bytes`. It is safe across threads, processes and forks."""

    def __init__(self, directory: str, max_bytes: int | None) -> None:
        self.directory, self._max_bytes = directory, max_bytes
        self._usage_file = CacheUsageFile(os.path.join(directory, "ledger"), self._count_used_bytes)
        self._eviction_candidates: list[DiskCacheEntry] = []  # the last one is evicted first
        self._backoff_until = self._next_scan_at = 0.0
        self._is_private = self._has_warned = False

    @property
    def max_bytes(self) -> int:
        """The size limit. The default is up to half of the disk space that is free or used by this cache."""
        if self._max_bytes is None:
            try:
                self._ensure_private_directory()
                with self._usage_file.lock_usage() as usage:
                    disk = shutil.disk_usage(self.directory)
                    max_bytes = _compute_default_limit(disk.free + usage.used_bytes, disk.total)
                if local_files.is_in_memory(self.directory):
                    max_bytes = min(max_bytes, int(_TMPFS_MEMORY_FRACTION * resources.get_available_memory()))
                self._max_bytes = max_bytes
            except OSError as error:
                self.record_failure(error)
                return 0
        return self._max_bytes

    @property
    def capacity_bytes(self) -> int:
        """The bytes available to entries. The remainder of `max_bytes` covers the directory's overhead."""
        return max(0, int(_USABLE_FRACTION * self.max_bytes) - _OVERHEAD_BYTES)

    def get_entry_path(self, key: str) -> str:
        return f"{self.directory}/{key}"

    def has_entry(self, key: str) -> bool:
        return self._can_read() and os.access(self.get_entry_path(key), os.F_OK)

    def read_entry(self, key: str, offset: int, length: int, update_mtime: bool = False) -> bytes | None:
        """Reads a range of entry `key`, or returns None. `update_mtime` marks it as most recently used."""
        with contextlib.suppress(OSError):
            if self._can_read():
                with local_files.open_descriptor(self.get_entry_path(key)) as descriptor:
                    if os.fstat(descriptor).st_uid != os.geteuid():
                        return None
                    if update_mtime:
                        os.utime(descriptor)
                    if len(data := os.pread(descriptor, length, offset)) == length:
                        return data
                self.delete_entry(key)  # truncated by a power failure
        return None

    def read_whole_entry(self, key: str) -> bytes | None:
        """Reads entry `key` and marks it as most recently used, or returns None."""
        return self.read_entry(key, 0, local_files.get_file_size(self.get_entry_path(key)), update_mtime=True)

    def replace_entry(self, key: str, data: bytes) -> None:
        """Stores `data` as entry `key`, unless there is no space or another process is writing it."""
        if self.has_entry(key):
            self.delete_entry(key)
        with contextlib.suppress(DiskCacheUnavailableError):
            if reservation := self.reserve_entry(key, len(data), blocking=False):
                try:
                    reservation.write_entry(data)
                finally:
                    reservation.release()

    def pin_entry(self, key: str) -> bool:
        """Protects entry `key` from eviction for `PIN_SECONDS`. Returns False if it does not exist."""
        return self._set_mtime(key, time.time() + PIN_SECONDS)

    def unpin_entry(self, key: str) -> None:
        self._set_mtime(key, time.time())

    def reserve_entry(self, key: str, size: int, blocking: bool) -> EntryReservation | None:
        """Reserves `size` bytes for entry `key`. If `blocking`, it waits for another writer of that entry.

        Returns None if the entry already exists or is still being written. Raises `DiskCacheUnavailableError`
        if no space can be reserved.
        """
        if (
            _estimate_disk_bytes(size) > self.capacity_bytes
            or not self._can_read()
            or time.monotonic() < self._backoff_until
        ):
            raise DiskCacheUnavailableError
        path, timeout_seconds = self.get_entry_path(key), _WRITER_TIMEOUT_SECONDS if blocking else 0.0
        if blocking:
            # count from the last write, so a suspended writer delays others once
            with contextlib.suppress(OSError):
                timeout_seconds -= max(0, time.time() - os.stat(path + _PARTIAL_SUFFIX).st_mtime)
        deadline = time.monotonic() + timeout_seconds
        try:
            while not self.has_entry(key):
                if (
                    descriptor := self._lock_partial_file(path + _PARTIAL_SUFFIX, deadline - time.monotonic())
                ) is None:
                    return None
                reservation = EntryReservation(self, key, descriptor, size)
                try:
                    if _is_same_file(descriptor, path + _PARTIAL_SUFFIX) and not os.path.exists(path):
                        self._allocate_space(descriptor, size)
                        return reservation
                except BaseException:
                    reservation.release()
                    raise
                reservation.release()
        except OSError as error:
            self.record_failure(error)
            raise DiskCacheUnavailableError from None
        return None

    def delete_entry(self, name: str) -> None:
        with contextlib.suppress(OSError), self._usage_file.lock_usage() as usage:
            size = os.stat(self.get_entry_path(name)).st_size
            os.unlink(self.get_entry_path(name))
            usage.used_bytes -= _estimate_disk_bytes(size) if size else 0

    def iter_entries(self) -> Iterator[DiskCacheEntry]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.directory) as listing:
            for dir_entry in listing:
                # A partial file may be renamed between `scandir` and `lstat`.
                for name in (
                    (dir_entry.name, dir_entry.name.removesuffix(_PARTIAL_SUFFIX))
                    if _ENTRY_NAME_PATTERN.fullmatch(dir_entry.name)
                    else ()
                ):
                    with contextlib.suppress(FileNotFoundError):
                        file_stat = os.lstat(self.get_entry_path(name))
                        yield DiskCacheEntry(
                            file_stat.st_mtime,
                            name,
                            file_stat.st_size and _estimate_disk_bytes(file_stat.st_size),
                        )
                        break

    def clear(self) -> None:
        """Deletes all entries that are not being written. Running processes fetch their data again."""
        for entry in list(self.iter_entries()):
            if not self._is_being_written(entry.name):
                self.delete_entry(entry.name)

    def record_failure(self, error: OSError) -> None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # lower the limit to below the current usage
            self._max_bytes = (
                min(self._max_bytes or 0, int(0.9 * self._count_used_bytes())) or self._max_bytes
            )
        self._backoff_until = (
            0.0 if error.errno == errno.ENOENT else time.monotonic() + _FAILURE_BACKOFF_SECONDS
        )
        if not self._has_warned and error.errno != errno.ENOENT:
            self._has_warned = True
            message = "The disk cache in %s cannot be written, so data is read without caching: %s"
            fallback.logger.warning(message, self.directory, error)

    def _count_used_bytes(self) -> int:
        return sum(entry.disk_bytes for entry in self.iter_entries())

    def _can_read(self) -> bool:
        if not self._is_private and self._max_bytes != 0 and time.monotonic() >= self._backoff_until:
            try:
                self._ensure_private_directory()
            except OSError as error:
                self.record_failure(error)
        return self._is_private

    def _ensure_private_directory(self) -> None:
        """Creates `directory`, and rejects one that another user owns, since its parent may be /tmp."""
        self._is_private = False
        os.makedirs(os.path.dirname(self.directory), 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.directory, 0o700)
        file_stat = os.lstat(self.directory)
        if not stat.S_ISDIR(file_stat.st_mode) or file_stat.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "Not a directory owned by the current user", self.directory)
        if file_stat.st_mode & 0o077:
            os.chmod(self.directory, 0o700)
        self._is_private = True

    def _set_mtime(self, key: str, mtime: float) -> bool:
        with contextlib.suppress(OSError):
            if self._can_read():
                os.utime(self.get_entry_path(key), (0, mtime))
                return True
        return False

    def _lock_partial_file(self, path: str, timeout_seconds: float) -> int | None:
        try:
            return acquire_file_lock(path, timeout_seconds)
        except FileNotFoundError:
            self._ensure_private_directory()
            return acquire_file_lock(path, timeout_seconds)

    def _is_being_written(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            if name.endswith(_PARTIAL_SUFFIX):
                if (descriptor := acquire_file_lock(self.get_entry_path(name), 0, create=False)) is None:
                    return True
                release_file_lock(descriptor)
        return False

    def _allocate_space(self, descriptor: int, size: int) -> None:
        for may_scan in (True, False):
            with self._usage_file.lock_usage() as usage:
                if stale_bytes := os.fstat(descriptor).st_size:  # left by a writer that died
                    os.ftruncate(descriptor, 0)
                    usage.used_bytes -= _estimate_disk_bytes(stale_bytes)
                while (
                    usage.used_bytes + _estimate_disk_bytes(size) > self.capacity_bytes
                    and self._eviction_candidates
                ):
                    usage.used_bytes -= self._evict_entry(self._eviction_candidates.pop())
                if usage.used_bytes + _estimate_disk_bytes(size) <= self.capacity_bytes:
                    usage.add_bytes(_estimate_disk_bytes(size))
                    os.ftruncate(descriptor, size)
                    _preallocate_file(descriptor, size)
                    return
            if may_scan:
                self._find_eviction_candidates()
        raise DiskCacheUnavailableError

    def _evict_entry(self, entry: DiskCacheEntry) -> int:
        with contextlib.suppress(FileNotFoundError):
            path = self.get_entry_path(entry.name)
            if os.stat(path).st_mtime == entry.mtime and not self._is_being_written(entry.name):
                os.unlink(path)
                return entry.disk_bytes
        return 0

    def _find_eviction_candidates(self) -> None:
        """Recounts the usage and selects the oldest entries. The scan is slow, so it holds no lock."""
        if (start := time.monotonic()) < self._next_scan_at:
            return
        with self._usage_file.lock_usage() as usage:
            added_before = usage.total_added_bytes
        entries = sorted(self.iter_entries())
        scanned_bytes = sum(entry.disk_bytes for entry in entries)
        with self._usage_file.lock_usage() as usage:
            # Include the bytes that were added during the scan, which may have missed them.
            if usage.total_added_bytes >= added_before:
                usage.used_bytes = scanned_bytes + usage.total_added_bytes - added_before
        now = time.time()
        # A pin that expires later than any valid one was set before the clock was moved back.
        unpinned = [entry for entry in entries if not now < entry.mtime <= now + 2 * PIN_SECONDS]
        self._eviction_candidates = unpinned[: max(_MIN_EVICTION_CANDIDATES, len(entries) // 8)][::-1]
        self._next_scan_at = 0.0 if unpinned else start + _RESCAN_INTERVAL_SECONDS


def _parse_max_bytes(text: str) -> int | None:
    if not text.strip():
        return None
    if not (match := _BYTE_SIZE_PATTERN.fullmatch(text.strip().replace("_", ""))):
        raise ValueError(f"FASTLOAD_CACHE_BYTES must be a size such as 50GB, or 0 (off), but got {text!r}")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _is_on_writable_disk(directory: str) -> bool:
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    return (
        os.access(directory, os.W_OK)
        and not local_files.is_on_network(directory)
        and not local_files.is_in_memory(directory)
    )


@functools.cache
def _get_or_create_cache(configured_directory: str, default_directory: str, max_bytes_text: str) -> DiskCache:
    # On a cluster the home directory is often a network mount, and on a diskless node it is in memory.
    candidates = (
        directory for directory in (default_directory, "/var/tmp") if _is_on_writable_disk(directory)
    )
    parent = configured_directory or next(candidates, None) or tempfile.gettempdir()
    return DiskCache(os.path.join(parent, f"fastload-{os.geteuid()}"), _parse_max_bytes(max_bytes_text))


def get_disk_cache() -> DiskCache:
    if not file_io.has_posix_file_api():
        return DiskCache(str(resources.get_cache_directory() / "disabled"), 0)
    directory, max_bytes_text = (os.environ.get(f"FASTLOAD_CACHE_{name}", "") for name in ("DIR", "BYTES"))
    directory = directory and os.path.abspath(os.path.expanduser(directory))
    return _get_or_create_cache(directory, os.path.abspath(resources.get_cache_directory()), max_bytes_text)
