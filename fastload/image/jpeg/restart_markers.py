"""Adds restart markers to a JPEG without decoding it to pixels, using csrc/recode.h."""

import struct
from collections.abc import Iterable

import numpy as np

from fastload.image import native
from fastload.image.jpeg.header import (
    HUFFMAN_MARKER,
    RESTART_INTERVAL_MARKER,
    SCAN_MARKER,
    SEGMENT_HEADER_STRUCT,
    JpegHeader,
    read_header,
)
from fastload.image.jpeg.rows import get_scratch_buffer

_MAX_RETAINED_BYTES = 16 << 20


def _tokenize_scan(data: bytes, header: JpegHeader, buffer_name: str) -> np.ndarray:
    """Returns the coefficients as tokens, valid until `buffer_name` is reused. Empty for a corrupt file."""
    mcu_rows, mcu_columns = header.mcu_counts
    max_tokens = (
        min(8 * len(data), 64 * header.blocks_per_mcu * mcu_rows * mcu_columns) + 64 * header.blocks_per_mcu
    )
    tokens = get_scratch_buffer(buffer_name, 4 * max_tokens, _MAX_RETAINED_BYTES).view(np.uint32)
    return tokens[
        : native.tokenise(data, tokens, *header.frame_parameters, header.scan_offset, header.table_offsets)
    ]


def _split_header(data: bytes) -> tuple[bytes, bytes]:
    """Returns the segments that are copied unchanged, and the scan header with the new table selectors."""
    retained_segments, offset = [data[:2]], 2
    while True:
        _, marker, length = SEGMENT_HEADER_STRUCT.unpack_from(data, offset)
        segment, offset = data[offset : offset + 2 + length], offset + 2 + length
        if marker == SCAN_MARKER:
            scan_header = bytearray(segment)
            scan_header[6:-3:2] = b"\x00\x11\x11"[: scan_header[4]]
            return b"".join(retained_segments), bytes(scan_header)
        if marker not in (HUFFMAN_MARKER, RESTART_INTERVAL_MARKER):
            retained_segments.append(segment)


def add_restart_markers(
    data: bytes, header: JpegHeader, intervals: Iterable[int], max_bytes: int
) -> bytes | None:
    """Re-encodes `data` with the first of `intervals` whose result fits in `max_bytes`.

    Returns None if none fits, if `data` is corrupt, or if the result's coefficients differ.
    """
    if not (tokens := _tokenize_scan(data, header, "original")).size:
        return None
    prefix, scan_header = _split_header(data)
    out = np.empty(max(0, max_bytes - len(prefix)), np.uint8)
    for interval in intervals:
        scan_prefix = struct.pack(">BBHH", 0xFF, RESTART_INTERVAL_MARKER, 4, interval) + scan_header
        if length := native.write_scan(tokens, interval * header.blocks_per_mcu, scan_prefix, out):
            result = b"".join([prefix, out[:length].data])
            new_header = read_header(result)
            return (
                result
                if new_header and np.array_equal(_tokenize_scan(result, new_header, "result"), tokens)
                else None
            )
    return None
