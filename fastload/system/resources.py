"""Queries the memory and CPUs available to this process, given its cgroup and the other local ranks."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import distributed

if sys.platform != "win32":
    import resource

# By default, Kubernetes evicts pods when less than these fractions of a node's disks are available.
DISK_EVICTION_THRESHOLDS = (0.15, 0.10)
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_DEVICE_DIRECTORY = Path("/dev")
_LOCAL_WORLD_SIZE_ENV_VARS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_LOCAL_RANK_ENV_VARS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_SLURM_TASK_COUNT_ENV_VARS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_MAX_LIBRARY_BYTES = 256 << 20  # mapped file bytes beyond this are assumed to be data, not libraries
_MFD_CLOEXEC = 1
_LOOPBACK_ADDRESSES = ("127.0.0.1", "localhost", "::1")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _parse_int(text: str, label: str = "") -> int | None:
    match = re.search(rf"^{label}\s*(\d+)\b", text, re.MULTILINE)
    return int(match[1]) if match else None


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and its ancestors, for cgroup v1 or v2."""
    for line in _read_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_path = Path(name.lstrip("/"))
            yield from (
                _CGROUP_ROOT / controllers / directory for directory in (cgroup_path, *cgroup_path.parents)
            )


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastload")


def write_cache_file(path: Path, data: bytes) -> None:
    """Writes `data` to `path` atomically, since ranks may write concurrently. Ignores OSError."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            Path(temporary_directory, "new").write_bytes(data)
            Path(temporary_directory, "new").replace(path)


def _get_env_int(*names: str) -> int:
    """Returns the first nonzero integer among the environment variables `names`, or 0."""
    return next(filter(None, (_parse_int(os.environ.get(name, "")) for name in names)), 0)


def get_local_world_size() -> int:
    """Returns the number of ranks on this machine.

    Lightning's launcher and `mp.spawn` do not export that number, so the result is then an upper bound.
    """
    if env_world_size := _get_env_int(*_LOCAL_WORLD_SIZE_ENV_VARS):
        return env_world_size
    has_process_group = distributed.is_available() and distributed.is_initialized()
    world_size = distributed.get_world_size() if has_process_group else _get_env_int("WORLD_SIZE")
    if node_count := _get_env_int("SLURM_STEP_NUM_NODES", "SLURM_NNODES"):
        world_size = -(-world_size // node_count)
    elif os.environ.get("MASTER_ADDR") not in _LOOPBACK_ADDRESSES and world_size > 1:
        world_size = min(
            world_size,
            _get_env_int(*_SLURM_TASK_COUNT_ENV_VARS)
            or len(list(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")))
            or world_size,
        )
    return max(1, world_size, _get_env_int(*_SLURM_TASK_COUNT_ENV_VARS))


def get_local_rank() -> int:
    """Returns this process's rank on this machine, estimated if the launcher does not export it."""
    for name in _LOCAL_RANK_ENV_VARS:
        if (env_rank := _parse_int(os.environ.get(name, ""))) is not None:
            return env_rank
    has_process_group = distributed.is_available() and distributed.is_initialized()
    # `mp.spawn` sets no environment variable, so the process group is the only source.
    rank = distributed.get_rank() if has_process_group else _get_env_int("SLURM_LOCALID")
    return rank % get_local_world_size()


def get_available_memory() -> int:
    """Returns the number of bytes that the page cache can use without evicting process memory."""
    available_bytes = 1024 * (_parse_int(_read_text(Path("/proc/meminfo")), "MemAvailable:") or 0)
    if not available_bytes:
        available_bytes = 2 << 30
        with contextlib.suppress(AttributeError, ValueError, OSError):
            available_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for directory in _iter_cgroup_directories("memory"):
        limits = (
            _parse_int(_read_text(directory / f"memory.{name}")) for name in ("max", "high", "limit_in_bytes")
        )
        if limit := min(filter(None, limits), default=0):
            memory_stats = _read_text(directory / "memory.stat")
            # In cgroup v1, only the total_* fields include descendant cgroups.
            names = ("total_rss", "total_shmem") if "total_rss" in memory_stats else ("anon", "shmem")
            used_bytes = sum(_parse_int(memory_stats, f"{name} ") or 0 for name in names)
            # Mapped libraries are accounted as page cache, but their pages are in use.
            mapped_bytes = _parse_int(memory_stats, "(?:file_mapped|total_mapped_file) ") or 0
            available_bytes = min(
                available_bytes, max(0, limit - used_bytes - min(mapped_bytes, _MAX_LIBRARY_BYTES))
            )
    return available_bytes


def get_thread_read_bytes() -> int:
    """Returns the bytes read by this thread's system calls, or 0 if the OS does not count them."""
    return _parse_int(_read_text(Path("/proc/thread-self/io")), "rchar:") or 0


def get_disk_read_bytes() -> int:
    """Returns the bytes that this process has read from storage, excluding page cache hits."""
    return 0 if sys.platform == "win32" else 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def get_thread_disk_read_count() -> int:
    """Returns the blocks that this thread has read from storage, or 0 if the OS does not count them."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if sys.platform == "linux" else 0


def has_address_limit() -> bool:
    """Returns whether `ulimit -v` is set. That limit counts memory as soon as it is mapped."""
    return sys.platform != "win32" and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def is_private_memory(address: int) -> bool:
    """Returns whether `address` is in a private anonymous mapping, which a forked child would copy."""
    for line in filter(None, _read_text(Path("/proc/self/maps")).split("\n")):
        start, _, end = line.partition(" ")[0].partition("-")
        if int(start, 16) <= address < int(end, 16):
            _, permissions, _, _, inode, *_ = line.split()
            return permissions.endswith("p") and inode == "0"
    return False


def get_rank_cpu_count() -> int:
    """Returns this rank's share of the CPUs. SLURM allocates CPUs per task, which may run several ranks."""
    rank_count = get_local_world_size()
    if _get_env_int("SLURM_CPUS_PER_TASK"):
        task_count = -(
            -_get_env_int("SLURM_NTASKS") // (_get_env_int("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1)
        )
        rank_count //= _get_env_int(*_SLURM_TASK_COUNT_ENV_VARS) or task_count or 1
    return max(1, get_usable_cpu_count() // max(1, rank_count))


def get_usable_cpu_count() -> int:
    """Returns the CPU count allowed by the affinity mask, the cgroup quota and the SLURM allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits.append(_parse_int(os.environ.get("SLURM_CPUS_PER_TASK", "")))
    for directory in _iter_cgroup_directories("cpu"):
        v1_quota = _read_text(directory / "cpu.cfs_quota_us") + _read_text(directory / "cpu.cfs_period_us")
        quota = _read_text(directory / "cpu.max") or v1_quota
        if match := re.match(r"(\d+)\s+(\d+)", quota):
            limits.append(-(-int(match[1]) // int(match[2])))
    return min(filter(None, limits), default=1)


def _create_memfd() -> int:
    """Returns a memfd descriptor, or -1. Calls libc, since conda's Python lacks `os.memfd_create`."""
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return memfd_create(b"fastload", _MFD_CLOEXEC) if memfd_create else -1


def create_anonymous_file() -> int:
    """Returns the descriptor of a new unnamed file, which is memory-backed if the OS supports that."""
    if (descriptor := _create_memfd()) >= 0:
        return descriptor
    with tempfile.TemporaryFile(prefix="fastload") as file:
        return os.dup(file.fileno())
