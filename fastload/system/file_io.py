"""Descriptor operations that also work without `fcntl` and `os.pread`, as on Windows."""

import contextlib
import ctypes
import errno
import functools
import importlib
import mmap
import os
import weakref
from typing import Any

fcntl: Any  # the module, or None where it is missing
try:
    fcntl = importlib.import_module("fcntl")
except ImportError:
    fcntl = None

READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # without O_BINARY, Windows translates line endings
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; the mmap module has no constant for it


class OwnedDescriptor:
    """A read-only descriptor that is closed when its last reference, possibly in another thread, is gone."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, READ_FLAGS)
        weakref.finalize(self, os.close, self.fd)


def has_posix_file_api() -> bool:
    """Returns whether this platform has file locks and positional I/O, which both caches need."""
    return fcntl is not None and all(hasattr(os, name) for name in ("pread", "preadv", "pwrite", "geteuid"))


def read_at_offset(descriptor: int, length: int, offset: int) -> bytes:
    """Returns up to `length` bytes at `offset`, as `os.pread` does. Concurrent calls are safe."""
    try:
        return os.pread(descriptor, length, offset)
    except AttributeError:
        pass
    # Unlike a seek and a read, a mapping needs no lock between the users of the descriptor.
    end = min(offset + length, os.fstat(descriptor).st_size)
    if end <= offset:
        return b""
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(descriptor, end - start, access=mmap.ACCESS_READ, offset=start) as mapping:
        return mapping[offset - start :]


def try_lock_file(descriptor: int) -> bool:
    """Acquires an exclusive lock, or returns False if it is held. Raises OSError if locks are unsupported."""
    if fcntl is None:
        raise OSError(errno.ENOLCK, "File locks need the fcntl module")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_file(descriptor: int) -> None:
    """Releases the lock that `try_lock_file` acquired."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


@functools.cache
def _load_mmap_function() -> Any:
    argument_types = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)(("mmap", ctypes.CDLL(None)))


def map_shared_file(descriptor: int, size: int) -> mmap.mmap:
    """Like `mmap.mmap(descriptor, size)`, which would hold a duplicate of `descriptor`. POSIX only."""
    # The file replaces the pages of an anonymous mapping, whose object then owns the address range.
    with contextlib.suppress(OSError):  # unlike a sparse file, it counts against the overcommit limit
        mapping = mmap.mmap(-1, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _load_mmap_function()(address, size, protection, flags, descriptor, 0) == address:
            return mapping
    return mmap.mmap(descriptor, size)
