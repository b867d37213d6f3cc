"""Memory limits for packing, in bytes. A single sample is always allowed, whatever its size."""

import ctypes
import sys

MAX_INFLIGHT_RECORD_BYTES = 48 << 20  # total size of the files or records in progress
_MIN_PIXEL_BUDGET_BYTES, _PIXEL_BYTES_PER_WORKER = 256 << 20, 32 << 20
_MIN_TRIM_BYTES = 8 << 20


def get_pixel_budget_bytes(worker_count: int) -> int:
    """Returns the budget for decoded images. It scales so that large photos do not leave workers idle."""
    return max(_MIN_PIXEL_BUDGET_BYTES, worker_count * _PIXEL_BYTES_PER_WORKER)


def estimate_decode_bytes(image_size: tuple[int, int]) -> int:
    """Estimates the memory for an image and one copy of it. Pillow uses four bytes per pixel."""
    return 8 * image_size[0] * image_size[1]


def trim_heap(freed_bytes: int) -> None:
    """Returns freed memory to the OS after a large sample. Otherwise each worker's heap would retain it."""
    should_trim = freed_bytes >= _MIN_TRIM_BYTES and sys.platform == "linux"
    if should_trim and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc only
        malloc_trim(ctypes.c_size_t(0))
