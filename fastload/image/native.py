"""Wraps the optional C extension, with numpy fallbacks. FASTLOAD_KERNEL=0 disables the extension.

Pixels are (C, H, W) uint8 arrays with any strides.
"""

import os
from array import array

import numpy as np

try:
    from fastload.image import _kernel

    # These functions have no fallback. The headers in csrc/ document them.
    from fastload.image._kernel import convolve as convolve
    from fastload.image._kernel import decode as decode
    from fastload.image._kernel import resize as resize
    from fastload.image._kernel import taps as taps
    from fastload.image._kernel import tokenise as tokenise
    from fastload.image._kernel import write_scan as write_scan

    IS_COMPILED, IS_MISSING = os.environ.get("FASTLOAD_KERNEL") != "0", False
except ImportError:
    IS_COMPILED, IS_MISSING = False, os.environ.get("FASTLOAD_KERNEL") != "0"

_FIRST_RESTART_MARKER = 0xD0  # the first of eight markers that are used cyclically
_END_OF_IMAGE_MARKER = 0xD9


def run_operation(
    operation_name: str, pixels: np.ndarray, shape: tuple[int, int, int], *arguments: float
) -> np.ndarray:
    """Runs one of the operations listed in csrc/module.c. Requires the extension."""
    out = np.empty(shape, np.uint8)
    _kernel.run(operation_name, pixels, out, *arguments)
    return out


def copy_into(pixels: np.ndarray, out: np.ndarray) -> None:
    if IS_COMPILED:
        _kernel.write(pixels, out)
    else:
        out[...] = pixels


def apply_lookup_tables(pixels: np.ndarray, tables: bytes, out: np.ndarray) -> None:
    """Maps `pixels` through `tables` into `out`. `tables` has 256 items of `out.dtype` per channel."""
    if IS_COMPILED:
        _kernel.write(pixels, out, tables)
        return
    channel_tables = np.frombuffer(tables, out.dtype).reshape(-1, 256)
    for levels, table, plane in zip(pixels, channel_tables, out, strict=True):
        table.take(levels, out=plane, mode="wrap")


def _find_scan_markers(data: bytes, scan_offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the codes of the markers after `scan_offset`."""
    values = np.frombuffer(data, np.uint8)
    prefix_offsets = np.flatnonzero(values[scan_offset:-1] == 0xFF) + scan_offset
    offsets = prefix_offsets[values[prefix_offsets + 1] != 0] + 1
    return offsets, values[offsets]


def count_restart_markers(data: bytes, scan_offset: int) -> int:
    """Returns the number of restart markers before a JPEG's end-of-image marker.

    Returns -1 if that marker is missing, or if any unexpected marker precedes it.
    """
    if IS_COMPILED:
        return _kernel.count_restarts(data, scan_offset)
    _, codes = _find_scan_markers(data, scan_offset)
    unexpected_indices = np.flatnonzero(codes != _FIRST_RESTART_MARKER + np.arange(len(codes)) % 8)
    return (
        int(unexpected_indices[0])
        if unexpected_indices.size and codes[unexpected_indices[0]] == _END_OF_IMAGE_MARKER
        else -1
    )


def splice_restart_intervals(
    data: bytes, scan_offset: int, first_intervals: list[int], interval_count: int
) -> bytearray:
    """Joins a JPEG's header and `interval_count` restart intervals from each of `first_intervals`.

    The restart markers in `data` must be in sequence.
    """
    if IS_COMPILED:
        out = bytearray(len(data))
        del out[_kernel.splice(data, scan_offset, array("q", first_intervals), interval_count, out) :]
        return out
    marker_offsets, _ = _find_scan_markers(data, scan_offset)
    ends = np.concatenate([[scan_offset], marker_offsets + 1])[
        np.add.outer(first_intervals, np.arange(interval_count + 1))
    ]
    out = bytearray().join(
        [data[:scan_offset], *[data[start:end] for start, end in ends[:, ::interval_count].tolist()]]
    )
    offsets = scan_offset - 1 + np.diff(ends).cumsum()
    np.frombuffer(out, np.uint8)[offsets] = _FIRST_RESTART_MARKER + np.arange(len(offsets)) % 8
    out[-1] = _END_OF_IMAGE_MARKER
    return out
