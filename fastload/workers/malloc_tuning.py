"""Makes glibc's malloc retain the memory that a busy worker frees.

By default it returns large blocks to the kernel, so the next sample's arrays cause a fault for every page.
"""

import ctypes
import functools
import os
import platform
import queue
from typing import TypeVar

MessageT = TypeVar("MessageT")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLD_BYTES = 32 << 20  # the maximum that glibc allows
_TRIM_THRESHOLD_BYTES = 256 << 20  # free memory retained at the top of the heap
_IDLE_TRIM_SECONDS = 1.0


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    """Returns glibc, or None if it is absent or the user tuned malloc. Ignores preloaded allocators."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_tuned = "glibc.malloc." in tunables or any(name.startswith("MALLOC_") for name in os.environ)
    return None if is_tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL("libc.so.6")


def retain_freed_memory() -> None:
    # Setting either threshold disables glibc's dynamic adjustment of both, so setting only M_TRIM_THRESHOLD
    # would be slower than the default.
    if (glibc := _load_glibc()) and glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES):
        glibc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def wait_for_message(message_queue: "queue.SimpleQueue[MessageT]") -> MessageT:
    """Returns the next message. If the worker is idle, as between epochs, releases retained memory."""
    try:
        return message_queue.get(timeout=_IDLE_TRIM_SECONDS)
    except queue.Empty:
        if glibc := _load_glibc():
            glibc.malloc_trim(ctypes.c_size_t(0))
    return message_queue.get()
