"""The system calls that read-ahead uses. Nearly all are advisory, so their errors are ignored."""

import contextlib
import errno
import mmap
import os
import re
import stat
import struct
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastload.system.file_io import READ_FLAGS, fcntl, read_at_offset

_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP_REQUEST = struct.Struct("=QQIIII56x")  # room for one extent
_FIEMAP_RESPONSE = struct.Struct("=20xI8xQQ")  # extent count; the first extent's logical and physical offsets
_MAX_FADVISE_BYTES = 128 * 1024  # the kernel truncates a longer hint to the device's read-ahead size
_RETRY_DELAYS_SECONDS = (0.05, 0.5, 0)
_CACHED_READ_SECONDS = 60e-6
_ROUND_TRIP_SECONDS = 250e-6  # a read that always takes this long does not come from memory
_MAX_TIMED_READS = 4
# A file system without a block device is a network file system unless it matches the first pattern. One with
# a block device is a network file system only if it matches the second.
_LOCAL_FS_PATTERN = re.compile(
    r"overlay|aufs|(dev)?tmpfs|ramfs|rootfs|zfs|btrfs|bcachefs|ecryptfs|proc|sysfs"
)
_NETWORK_FS_PATTERN = re.compile(r"lustre|gpfs")
_MEMORY_FS_TYPES = ("tmpfs", "devtmpfs", "ramfs", "rootfs")
# The mount points of kernel pseudo file systems.
_SYSTEM_DIRECTORY_PATTERN = re.compile(r"/(proc|sys|dev|run|var/lib/(lxcfs|nfs))(/|$)")


class FileExtent(NamedTuple):
    """A byte range of a file."""

    path: str
    offset: int
    length: int


class _MountInfo(NamedTuple):
    device: str
    path: str
    fs_type: str

    @property
    def is_on_network(self) -> bool:
        if self.device.startswith("0:"):
            return not _LOCAL_FS_PATTERN.fullmatch(self.fs_type)
        return bool(_NETWORK_FS_PATTERN.fullmatch(self.fs_type))


def round_up_to_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


@contextlib.contextmanager
def open_descriptor(path: str) -> Iterator[int]:
    """Yields a descriptor for reading, and closes it afterwards."""
    descriptor = os.open(path, READ_FLAGS | getattr(os, "O_NONBLOCK", 0))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def get_file_size(path: str) -> int:
    """Returns the size of `path`, or 0 if it is not an accessible regular file."""
    try:
        file_stat = os.stat(path)
    except (OSError, ValueError):
        return 0
    return file_stat.st_size if stat.S_ISREG(file_stat.st_mode) else 0


def get_file_size_with_retries(path: str) -> int:
    """Like `get_file_size`, but retries, falls back to `lseek`, and raises unless `path` is missing."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            file_stat = os.stat(path)
            return file_stat.st_size if stat.S_ISREG(file_stat.st_mode) else 0
        except ValueError:
            return 0
        except OSError as error:
            with contextlib.suppress(OSError), open_descriptor(path) as descriptor:
                return os.lseek(descriptor, 0, os.SEEK_END)
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return 0
            if not delay_seconds:
                raise
            time.sleep(delay_seconds)
    return 0


def _iter_mounts() -> Iterator[_MountInfo]:
    """Yields the mounts. They are not cached, since an automounter reuses device numbers."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for fields in map(str.split, mounts):
            yield _MountInfo(device=fields[2], path=fields[4], fs_type=fields[fields.index("-") + 1])


def _find_mounts(path: str) -> Iterator[_MountInfo]:
    try:
        device = os.stat(path).st_dev
    except (OSError, ValueError, TypeError):
        return
    yield from (mount for mount in _iter_mounts() if mount.device == f"{os.major(device)}:{os.minor(device)}")


def has_network_mount() -> bool:
    return any(
        mount.is_on_network and not _SYSTEM_DIRECTORY_PATTERN.match(mount.path) for mount in _iter_mounts()
    )


def is_on_network(path: str) -> bool:
    return any(mount.is_on_network for mount in _find_mounts(path))


def _lacks_disk_extents(directory: str) -> bool:
    """Returns whether the file system rejects FIEMAP for a new file in `directory`, as tmpfs and ramfs do."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            fcntl.ioctl(file, _FS_IOC_FIEMAP, _FIEMAP_REQUEST.pack(0, 1, 0, 0, 1, 0))
    except OSError as error:
        return error.errno in (errno.EOPNOTSUPP, errno.ENOTTY)
    return False


def is_in_memory(directory: str) -> bool:
    """Returns whether new files in `directory` are in RAM, and count against the writer's memory limit.

    An overlay is probed, because the path of its upper directory does not exist inside a container.
    """
    return any(
        mount.fs_type in _MEMORY_FS_TYPES or (mount.fs_type == "overlay" and _lacks_disk_extents(directory))
        for mount in _find_mounts(directory)
    )


def _time_read(descriptor: int, offset: int) -> float:
    start = time.perf_counter()
    read_at_offset(descriptor, 1, offset)
    return time.perf_counter() - start


def _disable_kernel_readahead(descriptor: int) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def _is_in_page_cache(descriptor: int, offset: int) -> bool | None:
    """Returns whether the byte at `offset` is in the page cache, or None if the system cannot report it."""
    try:
        # Linux 5.9 and 5.10 return 0 instead of failing with EAGAIN.
        return bool(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)) or None
    except BlockingIOError:
        return False
    except (OSError, AttributeError):
        return None


def measure_read_latency(path: str, offset: int) -> float | None:
    """Returns the seconds taken to read the byte at `offset`, or 0 if it is in the page cache.

    Returns None if the read fails, or is fast on a system that cannot report page cache residency.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError), open_descriptor(path) as descriptor:
        _disable_kernel_readahead(descriptor)
        start = time.perf_counter()
        if is_cached := _is_in_page_cache(descriptor, offset):
            return 0.0
        read_at_offset(descriptor, 1, offset)
        first_read_seconds = time.perf_counter() - start
        if is_cached is False:
            return first_read_seconds
        reread_seconds = _measure_min_read_seconds(descriptor, offset)
        if (
            reread_seconds > _ROUND_TRIP_SECONDS
            or first_read_seconds > _CACHED_READ_SECONDS + 2 * reread_seconds
        ):
            return first_read_seconds
    return None


def _measure_min_read_seconds(descriptor: int, offset: int) -> float:
    """Returns the minimum time of a few reads, since waiting for a core or the GIL can delay any one."""
    times = [_time_read(descriptor, offset)]
    while times[-1] > _ROUND_TRIP_SECONDS and len(times) < _MAX_TIMED_READS:
        times.append(_time_read(descriptor, offset))
    return min(times)


def has_persistent_page_cache(path: str, offset: int) -> bool:
    """Returns whether pages of `path` stay cached from one open to the next. Most FUSE mounts drop them."""
    try:
        for _ in range(1 + _MAX_TIMED_READS):
            with open_descriptor(path) as descriptor:
                _disable_kernel_readahead(descriptor)
                if (
                    _is_in_page_cache(descriptor, offset)
                    or _time_read(descriptor, offset) < _ROUND_TRIP_SECONDS
                ):
                    return True
    except (OSError, ValueError):
        return True
    return False


def get_disk_position(extent: FileExtent) -> tuple[int, int, int]:
    """Returns a sort key for `extent`: its physical offset on disk, or its inode if FIEMAP is unavailable."""
    with contextlib.suppress(OSError, ValueError), open_descriptor(extent.path) as descriptor:
        file_stat = os.fstat(descriptor)
        if sys.platform == "linux" and fcntl:
            with contextlib.suppress(OSError):
                response = fcntl.ioctl(
                    descriptor, _FS_IOC_FIEMAP, _FIEMAP_REQUEST.pack(extent.offset, 1, 0, 0, 1, 0)
                )
                extent_count, logical, physical = _FIEMAP_RESPONSE.unpack_from(response)
                if extent_count and physical:
                    return file_stat.st_dev, 0, physical + extent.offset - logical
        return file_stat.st_dev, file_stat.st_ino, extent.offset
    return 0, 0, 0


def merge_extents(extents: Iterable[FileExtent], max_bytes: int) -> list[FileExtent]:
    """Merges adjacent `extents`, and splits the result into pieces of at most `max_bytes`."""
    runs: list[FileExtent] = []
    for extent in sorted(extents):
        path, offset, length = runs[-1] if runs else ("", 0, 0)
        if extent.path == path and extent.offset <= round_up_to_pages(offset + length):
            runs[-1] = FileExtent(path, offset, max(length, extent.offset + extent.length - offset))
        else:
            runs.append(extent)
    return [
        FileExtent(path, offset + piece_offset, min(max_bytes, length - piece_offset))
        for path, offset, length in runs
        for piece_offset in range(0, length, max_bytes)
    ]


def compute_page_cache_bytes(extents_by_sample: Iterable[Iterable[FileExtent]]) -> list[int]:
    """Returns the bytes of page cache that each sample adds to those before it."""
    boundary_pages: set[tuple[str, int]] = set()
    costs = []
    for extents in extents_by_sample:
        page_count = 0
        for path, offset, length in extents:
            first_page, last_page = offset // mmap.PAGESIZE, (offset + length - 1) // mmap.PAGESIZE
            extent_boundaries = {(path, first_page), (path, last_page)}
            page_count += last_page - first_page + 1 - len(extent_boundaries & boundary_pages)
            boundary_pages |= extent_boundaries
        costs.append(page_count * mmap.PAGESIZE)
    return costs


def prefetch_extent(extent: FileExtent) -> None:
    """Loads `extent` into the page cache, asynchronously if the system has `posix_fadvise`."""
    if not hasattr(os, "posix_fadvise"):
        read_into_page_cache(extent)
        return
    end = extent.offset + extent.length
    with contextlib.suppress(OSError, ValueError, AttributeError), open_descriptor(extent.path) as descriptor:
        for offset in range(extent.offset, end, _MAX_FADVISE_BYTES):
            os.posix_fadvise(
                descriptor, offset, min(_MAX_FADVISE_BYTES, end - offset), os.POSIX_FADV_WILLNEED
            )


def read_into_page_cache(extent: FileExtent) -> None:
    """Caches an extent by reading it, which also works where hints are ignored, as on Lustre."""
    with contextlib.suppress(OSError, ValueError, AttributeError), open_descriptor(extent.path) as descriptor:
        read_at_offset(descriptor, extent.length, extent.offset)


def wait_for_extent(extent: FileExtent) -> None:
    measure_read_latency(extent.path, extent.offset + extent.length - 1)


def evict_from_page_cache(path: str) -> None:
    """Drops only this file from the page cache, which needs no privileges."""
    with contextlib.suppress(OSError, ValueError, AttributeError), open_descriptor(path) as descriptor:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def get_stat_signature(file_stat: os.stat_result) -> tuple[int, ...]:
    """Returns a value that changes when the file does."""
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def read_whole_file(path: str, max_bytes: int) -> tuple[bytes, tuple[int, ...]] | None:
    """Returns a regular file's contents and stat signature, with as few round trips as possible.

    Returns None on any error, or if the file is empty or larger than `max_bytes`.
    """
    with contextlib.suppress(OSError, ValueError), open_descriptor(path) as descriptor:
        file_stat = os.fstat(descriptor)
        is_eligible = stat.S_ISREG(file_stat.st_mode) and 0 < file_stat.st_size <= max_bytes
        if is_eligible and len(data := os.read(descriptor, file_stat.st_size)) == file_stat.st_size:
            return data, get_stat_signature(file_stat)
    return None
