"""Finds a job's decode cache in this process or in another rank, or creates one, and frees it after use."""

import contextlib
import functools
import glob
import os
import shutil
import socket
import struct
import sys
import tempfile
import time
import weakref
from pathlib import Path

from fastload.cache.store import JOB_ID_BYTES, DecodeCache, DecodeCacheHeader, compute_key, reopen_cache
from fastload.storage.sources import local_files
from fastload.system import fallback, file_io, resources
from fastload.system.process_state import FORK_LOCK

# Of available memory. As the cache fills, its size is deducted from read-ahead's half of memory.
_FREE_MEMORY_FRACTION = 0.375
_FREE_DISK_FRACTION = 0.25  # of the available space above the reserve
_RESERVED_DISK_FRACTION = max(resources.DISK_EVICTION_THRESHOLDS) + 0.02  # of the whole disk
_EXPLICIT_CAPACITY_RESERVED_BYTES = 1 << 30  # replaces that reserve when `decode_cache_bytes` is given
_MIN_CAPACITY_BYTES = 32 << 20
_JOB_ENVIRONMENT_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_PEER_CREDENTIALS_STRUCT = struct.Struct("iII")  # pid, uid, gid
_CONNECT_RETRY_SECONDS = (0.01, 0.1, 0.0)


class DecodeCacheHandle:
    """The reference to a cache that this process's loaders share. Its finalizer frees the cache's space.

    Iterators, fetchers and forked processes can outlive a loader, so they refer to the cache directly.
    """

    def __init__(self, cache: DecodeCache, capacity_bytes: int | None) -> None:
        self.cache = cache
        cache.retain_file()
        weakref.finalize(self, _release_cache, cache, capacity_bytes, os.getpid())


# The keys of all three are values of `decode_cache_bytes`.
_caches_by_capacity = weakref.WeakValueDictionary[int | None, DecodeCache]()
_handles_by_capacity = weakref.WeakValueDictionary[int | None, DecodeCacheHandle]()
_final_headers: dict[int | None, DecodeCacheHeader] = {}  # of released caches, for the report


def _release_cache(cache: DecodeCache, capacity_bytes: int | None, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        if _caches_by_capacity.get(capacity_bytes) is cache:
            _caches_by_capacity.pop(capacity_bytes, None)
            with contextlib.suppress(OSError):
                _final_headers[capacity_bytes] = cache.read_header()
        cache.release_file()


def _is_on_rotational_disk(directory: str) -> bool:
    """Returns whether `directory` is on a rotational disk. The flag is unreliable in a VM, and ignored."""
    device = os.stat(directory).st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    # The flag of a partition is in its parent device.
    flag_paths = [path / "queue/rotational" for path in (block, block.resolve().parent)]
    is_rotational = any(path.is_file() and path.read_text().startswith("1") for path in flag_paths)
    return is_rotational and " hypervisor" not in Path("/proc/cpuinfo").read_text()


def _find_local_directory() -> str | None:
    """Returns a writable directory on a local, non-rotational disk, or None."""
    configured = os.environ.get("FASTLOAD_CACHE_DIR")
    defaults = [Path(tempfile.gettempdir()), resources.get_cache_directory(), Path("/var/tmp")]
    for directory in [Path(configured)] if configured else defaults:
        with fallback.suppress_and_log(f"{directory} for the decode cache"):
            path = str(
                next(ancestor for ancestor in (directory, *directory.absolute().parents) if ancestor.is_dir())
            )
            is_local = not (
                local_files.is_on_network(path)
                or local_files.is_in_memory(path)
                or _is_on_rotational_disk(path)
            )
            if is_local and os.access(path, os.W_OK):
                return path
    return None


def _create_cache(capacity_bytes: int | None, job_id: bytes) -> DecodeCache | str:
    if (directory := _find_local_directory()) is None:
        if capacity_bytes is None:
            return (
                "no local, non-rotational disk was found. "
                "Set FASTLOAD_CACHE_DIR to a directory on one, or give decode_cache_bytes to cache in memory"
            )
        header = DecodeCacheHeader(job_id, capacity_bytes)
        return DecodeCache.from_empty_file(resources.create_anonymous_file(), False, header)
    disk = shutil.disk_usage(directory)
    reserved_bytes = int(_RESERVED_DISK_FRACTION * disk.total)
    if capacity_bytes is None:
        limits = (
            _FREE_MEMORY_FRACTION * resources.get_available_memory(),
            _FREE_DISK_FRACTION * max(0, disk.free - reserved_bytes),
        )
        if (capacity_bytes := int(min(limits))) < _MIN_CAPACITY_BYTES:
            return (
                f"too little free memory, or free disk space in {directory}, where "
                f"{_RESERVED_DISK_FRACTION:.0%} of the disk is left available: the cache would hold "
                f"{capacity_bytes} bytes, and the minimum is {_MIN_CAPACITY_BYTES}. "
                "Set decode_cache_bytes to enable it"
            )
    else:
        reserved_bytes = min(reserved_bytes, _EXPLICIT_CAPACITY_RESERVED_BYTES)
    with tempfile.TemporaryFile(dir=directory) as file:
        header = DecodeCacheHeader(job_id, capacity_bytes, reserved_bytes)
        return DecodeCache.from_empty_file(os.dup(file.fileno()), True, header)


def _compute_job_id(capacity_bytes: int | None) -> bytes:
    """Returns an ID that is equal for all the ranks of one job on this machine."""
    settings = [os.environ.get(name) for name in _JOB_ENVIRONMENT_VARIABLES]
    return compute_key(
        repr([os.getuid(), sys.prefix, capacity_bytes, settings if any(settings) else os.getppid()]).encode()
    )


def _open_first_rank_cache(address: bytes, job_id: bytes) -> DecodeCache | None:
    """Opens the cache among the open files of the process listening on `address`, which need not accept."""
    for delay_seconds in _CONNECT_RETRY_SECONDS:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            if not connection.connect_ex(address):
                pid, uid, _ = _PEER_CREDENTIALS_STRUCT.unpack(
                    connection.getsockopt(
                        socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS_STRUCT.size
                    )
                )
                break
        time.sleep(delay_seconds)
    else:
        return None
    for path in glob.glob(f"/proc/{pid}/fd/*") if uid == os.getuid() else ():
        with fallback.suppress_and_log(f"another rank's open file {path}"):
            if (target := os.readlink(path)).endswith(" (deleted)") and os.path.isfile(path):
                with open(path, "rb") as file:
                    if file.read(JOB_ID_BYTES) == job_id:
                        return reopen_cache(path, is_on_disk=not target.startswith("/memfd:"))
    return None


def _share_across_ranks(local_cache: DecodeCache, job_id: bytes) -> DecodeCache:
    """Returns the cache of the first rank that binds the job's socket address.

    The address is in the abstract namespace, so it creates no file and is released with the cache.
    """
    address, listener = b"\0fastload-" + job_id.hex().encode(), socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        fallback.logger.debug("Looking for another rank's decode cache: %s", error)
        return _open_first_rank_cache(address, job_id) or local_cache
    listener.listen(socket.SOMAXCONN)
    local_cache.stop_sharing = weakref.finalize(local_cache, listener.close)
    return local_cache


@functools.lru_cache(maxsize=8)
def _get_disabled_reasons(directory: str | None) -> dict[int | None, str]:
    """Returns the reasons for having no cache, by capacity. Searching for a disk each epoch is too slow."""
    return {}


def get_decode_cache(capacity_bytes: int | None) -> DecodeCache | str:
    """Returns the cache for `capacity_bytes` (the `decode_cache_bytes` option), or why it is disabled."""
    if capacity_bytes == 0 or sys.platform != "linux" or not file_io.has_posix_file_api():
        return "decode_cache_bytes=0" if capacity_bytes == 0 else "it needs Linux"
    if (cache := _caches_by_capacity.get(capacity_bytes)) and cache.read_header().is_truncated:
        _caches_by_capacity.pop(capacity_bytes, None)  # another process freed it, such as this one's parent
    reasons = _get_disabled_reasons(os.environ.get("FASTLOAD_CACHE_DIR"))
    if (cache_or_reason := _caches_by_capacity.get(capacity_bytes) or reasons.get(capacity_bytes)) is None:
        try:
            cache_or_reason = _create_cache(capacity_bytes, job_id := _compute_job_id(capacity_bytes))
            if isinstance(cache_or_reason, DecodeCache) and resources.get_local_world_size() > 1:
                cache_or_reason = _share_across_ranks(cache_or_reason, job_id)
        except OSError as error:
            cache_or_reason = f"the cache file could not be created ({error})"
        if isinstance(cache_or_reason, str):
            fallback.logger.debug("The decode cache is disabled: %s", cache_or_reason)
            reasons[capacity_bytes] = cache_or_reason
            _final_headers.pop(capacity_bytes, None)
        else:
            cache_or_reason = _caches_by_capacity.setdefault(capacity_bytes, cache_or_reason)
    return cache_or_reason


def find_cache_handle(capacity_bytes: int | None) -> DecodeCacheHandle | None:
    """Returns the handle that other loaders hold for `capacity_bytes`, if any. It creates no cache."""
    return _handles_by_capacity.get(capacity_bytes)


def acquire_cache_handle(capacity_bytes: int | None) -> DecodeCacheHandle | None:
    """Returns the handle that keeps the cache for `capacity_bytes` filled, or None if it is disabled."""
    if isinstance(cache := get_decode_cache(capacity_bytes), str):
        return None
    with FORK_LOCK:  # a second handle would truncate the file when it is collected
        if (handle := find_cache_handle(capacity_bytes)) is None or handle.cache is not cache:
            handle = _handles_by_capacity[capacity_bytes] = DecodeCacheHandle(cache, capacity_bytes)
        return handle


def read_cache_header(capacity_bytes: int | None) -> DecodeCacheHeader | str:
    """Returns the header of the current or last cache for `capacity_bytes`, or why it is disabled."""
    if capacity_bytes not in _caches_by_capacity and (header := _final_headers.get(capacity_bytes)):
        return header
    return cache if isinstance(cache := get_decode_cache(capacity_bytes), str) else cache.read_header()


def get_cached_bytes() -> int:
    """Returns the bytes stored in this process's caches, which read-ahead deducts from its budget."""
    return sum(cache.read_header().used_bytes for cache in list(_caches_by_capacity.values()))
