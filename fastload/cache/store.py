"""The decode cache's file: a header, two hash tables, and append-only entries.

An entry's slot is written after its data, so a killed writer leaves only unused space.

The last rank to release the file truncates it, since forked processes may still have it open. That erases the
job ID, which is never rewritten, so a reader that finds the ID after its read has read valid data.

The file is never memory-mapped, so the kernel can evict its pages, and a full disk raises OSError instead of
sending SIGBUS.
"""

import contextlib
import errno
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from fastload.cache.hash_table import BUCKET_BYTES, FileHashTable
from fastload.system import fallback, resources
from fastload.system.file_io import fcntl
from fastload.system.process_state import ProcessLocal

Buffer = Any  # any contiguous object that supports the buffer protocol

JOB_ID_BYTES = 16
_HEADER_STRUCT = struct.Struct(f"<{JOB_ID_BYTES}sqqqq?")
_ENTRY_STRUCT = struct.Struct("<qqf20s")
_HEADER_BYTES = 4096
_CAPACITY_BYTES_PER_BUCKET = 32 << 10  # the two tables then take 1/32 of the file
_MIN_BUCKET_COUNT = 8
_MAX_ENTRY_BYTES = 1 << 30
_MAX_DEMAND_RATIO = 20  # of demand to capacity; above it, the hit rate is too low to justify lookups
_READ_OVERHEAD_SECONDS, _READ_SECONDS_PER_BYTE = 15e-6, 1 / 4e9
_LATENCY_WINDOW_READS, _LATENCY_DECAY = 16, 0.99


def compute_key(*parts: Buffer) -> bytes:
    """Returns a hash of `parts`: a file's bytes and whatever else determines its value, such as arguments."""
    return xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, parts)))


def estimate_read_seconds(nbytes: int) -> float:
    """Returns the estimated time to read `nbytes` from the page cache."""
    return _READ_OVERHEAD_SECONDS + nbytes * _READ_SECONDS_PER_BYTE


class DecodeCacheEntry(NamedTuple):
    """The location of one decoded value in the cache file."""

    offset: int
    nbytes: int
    decode_seconds: float  # how long the value took to decode
    metadata: bytes  # up to 20 bytes, defined by the caller


class DecodeCacheHeader(NamedTuple):
    """The state that all processes share. It is updated under a lock."""

    job_id: bytes
    capacity_bytes: int
    reserved_disk_bytes: int = 0  # no entry is stored if it would leave less disk space available
    used_bytes: int = 0
    demand_bytes: int = 0  # the total decoded size of all the files seen so far
    has_failed: bool = False  # usually because the disk is full

    @property
    def is_truncated(self) -> bool:
        return self.job_id == bytes(JOB_ID_BYTES)

    @property
    def has_stopped(self) -> bool:
        """Whether the cache accepts no more entries."""
        return self.has_failed or self.is_oversubscribed or self.is_truncated

    @property
    def is_oversubscribed(self) -> bool:
        return self.demand_bytes > _MAX_DEMAND_RATIO * self.capacity_bytes


class DecodeCache:
    """A key-value store shared by all processes that have its file open. An I/O error only causes a miss.

    A key gets a marker on its first access and is stored on its second, so a single epoch stores nothing.
    """

    def __init__(self, descriptor: int, is_on_disk: bool) -> None:
        self._descriptor, self._is_on_disk = descriptor, is_on_disk
        self._error_guard = _CacheErrorGuard(descriptor)
        self._thread_lock = ProcessLocal(threading.Lock)
        self._disk_seconds_per_byte = 0.0
        self._supports_nowait = hasattr(os, "RWF_NOWAIT")  # conda's Python lacks the flag
        self.stop_sharing: Callable[[], object] = lambda: None  # stops other ranks from finding this file
        self.is_inactive = False  # True once it can never store anything, so callers can skip hashing
        self._job_id = (header := self.read_header()).job_id
        bucket_count = max(_MIN_BUCKET_COUNT, header.capacity_bytes // _CAPACITY_BYTES_PER_BUCKET)
        self._markers = FileHashTable(descriptor, _HEADER_BYTES, bucket_count)
        self._entries = FileHashTable(descriptor, _HEADER_BYTES + bucket_count * BUCKET_BYTES, bucket_count)
        self._data_offset = _HEADER_BYTES + 2 * bucket_count * BUCKET_BYTES
        if is_on_disk:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    @classmethod
    def from_empty_file(cls, descriptor: int, is_on_disk: bool, header: DecodeCacheHeader) -> "DecodeCache":
        os.pwrite(descriptor, _HEADER_STRUCT.pack(*header), 0)
        return cls(descriptor, is_on_disk)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen_cache, (f"/proc/{os.getpid()}/fd/{self._descriptor}", self._is_on_disk)

    def __del__(self, close: Any = os.close) -> None:  # module globals are cleared at interpreter exit
        close(self._descriptor)

    def retain_file(self) -> None:
        """Prevents other ranks from truncating the file, until this one calls `release_file` or exits."""
        with self._error_guard:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def release_file(self) -> None:
        """Frees the file's space unless another rank retains it. It waits for no lock, so GC may call it."""
        self.stop_sharing()
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.ftruncate(self._descriptor, 0)
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def read_header(self) -> DecodeCacheHeader:
        data = os.pread(self._descriptor, _HEADER_STRUCT.size, 0).ljust(_HEADER_STRUCT.size, b"\0")
        header = DecodeCacheHeader(*_HEADER_STRUCT.unpack(data))
        self.is_inactive = header.has_stopped and not header.used_bytes
        return header

    def mark_seen(self, key: bytes, nbytes: int, marker: bytes = b"") -> bytes | None:
        """Returns the existing marker of `key`. On the first access, stores `marker` and returns None.

        `marker` has up to 40 bytes. `nbytes` is the approximate size of the key's value.
        """
        with self._error_guard:
            if (existing_marker := self._markers.get(key)) is not None:
                return existing_marker
            if self._markers.put(key, marker):
                with self._lock_header() as header:
                    self._write_header(header._replace(demand_bytes=header.demand_bytes + nbytes))
        return None

    def get_marker(self, key: bytes) -> bytes | None:
        """Returns the marker of `key`, or None if `key` has not been seen."""
        with self._error_guard:
            return self._markers.get(key)
        return None

    def set_marker(self, key: bytes, marker: bytes) -> None:
        """Replaces the marker of a `key` that has been seen."""
        with self._error_guard:
            self._markers.put(key, marker)

    def find_entry(self, key: bytes) -> DecodeCacheEntry | None:
        with self._error_guard:
            if (value := self._entries.get(key)) is not None:
                return DecodeCacheEntry(*_ENTRY_STRUCT.unpack(value))
        return None

    def has_space(self, nbytes: int) -> bool:
        with self._error_guard:
            return self._can_store(self.read_header(), nbytes)
        return False

    def store_entry(
        self, key: bytes, parts: Sequence[Buffer], decode_seconds: float, metadata: bytes = b""
    ) -> bool:
        """Stores the concatenated `parts` if reading them beats `decode_seconds`. Returns whether it did."""
        views = [view.cast("B") for part in parts if (view := memoryview(part)).nbytes]
        nbytes = sum(map(len, views))
        if decode_seconds < estimate_read_seconds(nbytes):
            return False
        with self._error_guard:
            with self._lock_header() as header:
                if not self._can_store(header, nbytes):
                    return False
                self._check_disk_space(nbytes + header.reserved_disk_bytes)
                self._write_header(header._replace(used_bytes=header.used_bytes + nbytes))
            offset = position = self._data_offset + header.used_bytes
            for view in views:
                if os.pwrite(self._descriptor, view, position) < len(view):
                    raise OSError(errno.ENOSPC, f"short write of {len(view)} bytes at offset {position}")
                position += len(view)
            return self._entries.put(key, _ENTRY_STRUCT.pack(offset, nbytes, decode_seconds, metadata))
        return False

    def read_entry(self, entry: DecodeCacheEntry, offset: int, buffers: Sequence[Buffer]) -> bool:
        """Fills `buffers` from `offset` in `entry`. Returns False on failure, or if decoding is faster."""
        position, nbytes = entry.offset + offset, sum(memoryview(buffer).nbytes for buffer in buffers)
        with self._error_guard:
            is_read = (
                self._read_from_disk(entry, buffers, position, nbytes)
                if self._is_on_disk
                else os.preadv(self._descriptor, buffers, position) == nbytes
            )
            return is_read and os.pread(self._descriptor, JOB_ID_BYTES, 0) == self._job_id
        return False

    def _read_from_disk(
        self, entry: DecodeCacheEntry, buffers: Sequence[Buffer], position: int, nbytes: int
    ) -> bool:
        if self._supports_nowait and self._read_from_page_cache(buffers, position) == nbytes:
            return True
        if entry.nbytes * self._disk_seconds_per_byte > entry.decode_seconds:
            self._disk_seconds_per_byte *= _LATENCY_DECAY  # so that the disk is eventually retried
            return False
        read_count, start_time = resources.get_thread_disk_read_count(), time.perf_counter()
        is_complete = os.preadv(self._descriptor, buffers, position) == nbytes
        # Without RWF_NOWAIT, page cache hits also arrive here, and they cost no disk time.
        has_used_disk = self._supports_nowait or resources.get_thread_disk_read_count() > read_count
        # Dividing by `nbytes` would extrapolate the latency of a small read to the whole entry.
        seconds_per_byte = (time.perf_counter() - start_time) / max(1, entry.nbytes) if has_used_disk else 0.0
        self._disk_seconds_per_byte += (
            seconds_per_byte - self._disk_seconds_per_byte
        ) / _LATENCY_WINDOW_READS
        return is_complete

    def _read_from_page_cache(self, buffers: Sequence[Buffer], offset: int) -> int:
        """Returns the number of bytes read without waiting for the disk."""
        try:
            return os.preadv(self._descriptor, buffers, offset, os.RWF_NOWAIT)
        except BlockingIOError:
            return 0
        except (
            OSError,
            NotImplementedError,
        ):  # as on overlayfs; a real I/O error recurs in the blocking read
            self._supports_nowait = False
            return 0

    def _can_store(self, header: DecodeCacheHeader, nbytes: int) -> bool:
        return not header.has_stopped and nbytes <= min(
            _MAX_ENTRY_BYTES, header.capacity_bytes - self._data_offset - header.used_bytes
        )

    def _check_disk_space(self, required_bytes: int) -> None:
        disk = os.fstatvfs(self._descriptor)
        if self._is_on_disk and disk.f_bavail * disk.f_frsize < required_bytes:
            raise OSError(errno.ENOSPC, f"the disk has less than {required_bytes} bytes free")

    def _write_header(self, header: DecodeCacheHeader) -> None:
        os.pwrite(self._descriptor, _HEADER_STRUCT.pack(*header)[JOB_ID_BYTES:], JOB_ID_BYTES)

    @contextlib.contextmanager
    def _lock_header(self) -> Iterator[DecodeCacheHeader]:
        """Locks the header against other threads and processes, and yields it.

        The file lock is released if its process dies. The thread lock is per process, because a fork can copy
        it while it is held.
        """
        with self._thread_lock.get():
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield self.read_header()
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


class _CacheErrorGuard(contextlib.AbstractContextManager[Any]):
    """Suppresses an OSError from the cache file, and disables further writes in every process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, OSError) or error.errno is None:
            return False
        fallback.logger.info("Writes to the decode cache are disabled after an error: %s", error)
        with fallback.suppress_and_log("setting has_failed in the decode cache's header"):
            os.pwrite(self._descriptor, b"\1", _HEADER_STRUCT.size - 1)
        return True


def reopen_cache(path: str, is_on_disk: bool) -> DecodeCache | None:
    """Opens the cache at `path`, which another process of this user has open. Returns None on failure."""
    with fallback.suppress_and_log(f"the decode cache at {path}"):
        cache = DecodeCache(os.open(path, os.O_RDWR), is_on_disk)
        return None if cache.read_header().is_truncated else cache
    return None
