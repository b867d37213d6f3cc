"""Usage accounting for the disk cache, and the file locks that protect it.

A process may be killed at any point. Bytes are therefore added to the usage before they are written and
subtracted after they are deleted, so the usage can only be overestimated.
"""

import contextlib
import errno
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fastload.system.file_io import fcntl
from fastload.system.process_state import ProcessLocal

_USAGE_STRUCT = struct.Struct("<qq")
_LOCK_TIMEOUT_SECONDS = 5.0  # the process that holds the lock may be suspended


def acquire_file_lock(path: str, timeout_seconds: float, create: bool = True) -> int | None:
    """Returns a descriptor that holds an exclusive lock on `path`, or None after `timeout_seconds`."""
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o600)
    deadline, delay_seconds = time.monotonic() + timeout_seconds, 2e-4
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            delay_seconds = min(2 * delay_seconds, 0.01)
            time.sleep(delay_seconds)
    except BaseException:
        os.close(descriptor)
        raise


def release_file_lock(descriptor: int) -> None:
    """Unlocks and closes `descriptor`. Closing alone would keep the lock if a forked child shares it."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@dataclass
class DiskCacheUsage:
    """The cache's byte counts. They are valid only while the usage file is locked."""

    descriptor: int
    used_bytes: int
    total_added_bytes: int  # cumulative; eviction does not decrease it

    def add_bytes(self, nbytes: int) -> None:
        self.used_bytes += nbytes
        self.total_added_bytes += nbytes
        self.write_to_file()

    def write_to_file(self) -> None:
        os.pwrite(self.descriptor, _USAGE_STRUCT.pack(max(0, self.used_bytes), self.total_added_bytes), 0)


class CacheUsageFile:
    """Stores the `DiskCacheUsage` in a file that one thread of one process locks at a time."""

    def __init__(self, path: str, count_used_bytes: Callable[[], int]) -> None:
        """`count_used_bytes` recomputes the usage if the file at `path` is missing or corrupt."""
        self._path, self._count_used_bytes = path, count_used_bytes
        self._thread_lock = ProcessLocal(threading.Lock)

    @contextlib.contextmanager
    def lock_usage(self) -> Iterator[DiskCacheUsage]:
        # Threads block on this lock, so that only one per process polls the file lock.
        with self._thread_lock.get():
            if (descriptor := acquire_file_lock(self._path, _LOCK_TIMEOUT_SECONDS)) is None:
                raise TimeoutError(errno.ETIMEDOUT, "Another process holds the usage file's lock", self._path)
            try:
                data = os.pread(descriptor, _USAGE_STRUCT.size, 0)
                used_bytes, added_bytes = (
                    _USAGE_STRUCT.unpack(data) if len(data) == _USAGE_STRUCT.size else (-1, 0)
                )
                is_valid = 0 <= used_bytes < 1 << 60 and 0 <= added_bytes < 1 << 62
                usage = (
                    DiskCacheUsage(descriptor, used_bytes, added_bytes)
                    if is_valid
                    else DiskCacheUsage(descriptor, self._count_used_bytes(), 0)
                )
                yield usage
                if usage.used_bytes != used_bytes:
                    usage.write_to_file()
            finally:
                release_file_lock(descriptor)
