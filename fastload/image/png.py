"""Decodes valid 8-bit PNGs with libdeflate and libspng, and rejects all others.

Decompression is most of the work, and libdeflate is the fastest at it. libspng therefore receives the
decompressed rows, in a file with no ancillary chunks, and only reverses the row filters.
"""

import functools
import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastload.image.pixels import make_test_pixels
from fastload.metrics.counters import FetchCounters
from fastload.system import fallback

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER_STRUCT = struct.Struct(">I4s")
_UINT32_STRUCT = struct.Struct(">I")
_IHDR_STRUCT = struct.Struct(">IIBBBBB")
_FILE_PREFIX = SIGNATURE + _CHUNK_HEADER_STRUCT.pack(_IHDR_STRUCT.size, b"IHDR")
_IEND_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_MODES_BY_COLOR_TYPE = {0: "L", 2: "RGB", 3: "P", 6: "RGBA"}  # Pillow's mode names
_COLOR_TYPES_BY_CHANNEL_COUNT = {1: 0, 3: 2, 4: 6}  # palette indices are decoded as gray levels
_UNSUPPORTED_CHUNK_TYPES = (b"IHDR", b"IEND", b"acTL", b"fcTL", b"fdAT")  # the last three are APNG's
MIN_DECODED_BYTES = 1 << 15  # below this, the Python overhead exceeds the saving
_MAX_DECODED_BYTES = 128 << 20  # two copies of the rows are in memory at once
_MAX_SIDE_PIXELS = 65535


class ParsedPng(NamedTuple):
    """The structure of a PNG whose chunks are all complete and have correct checksums."""

    height: int
    width: int
    mode: str
    idat_chunks: list[memoryview]  # the compressed rows
    idat_offset: int
    idat_end_offset: int
    other_chunks: list[tuple[bytes, memoryview]]  # (type, body) of each chunk except IHDR, IDAT and IEND
    has_trailing_chunks: bool  # whether any of `other_chunks` follows the IDAT chunks


@functools.cache
def _import_libraries() -> tuple[Any, Any] | None:
    try:
        import deflate
        import pyspng
    except ImportError as error:  # there is no wheel for this platform
        fallback.logger.debug("Fast PNG decoding is disabled: %s", error)
        return None
    return deflate, pyspng


def is_available() -> bool:
    return _import_libraries() is not None


def should_decode(mode: str, height: int, width: int) -> bool:
    is_known = mode in _MODES_BY_COLOR_TYPE.values() and max(height, width) <= _MAX_SIDE_PIXELS
    return is_known and MIN_DECODED_BYTES <= len(mode) * height * width <= _MAX_DECODED_BYTES


def parse_file(data: bytes) -> ParsedPng | None:
    """Parses `data`. Returns None if it is corrupt, animated, interlaced or of an unsupported format.

    The bit depth must be 8, and `should_decode` must accept the mode and the size.
    """
    end = len(data) - len(_IEND_CHUNK)
    offset = len(_FILE_PREFIX) + _IHDR_STRUCT.size + _UINT32_STRUCT.size
    if not (data.startswith(_FILE_PREFIX) and data.endswith(_IEND_CHUNK) and offset < end):
        return None
    width, height, bit_depth, color_type, *methods = _IHDR_STRUCT.unpack_from(data, len(_FILE_PREFIX))
    mode = _MODES_BY_COLOR_TYPE.get(color_type, "")
    if bit_depth != 8 or any(methods) or not should_decode(mode, height, width):
        return None
    if (libraries := _import_libraries()) is None:
        return None
    crc32, view, offset = libraries[0].crc32, memoryview(data), len(SIGNATURE)
    idat_chunks: list[memoryview] = []
    other_chunks: list[tuple[bytes, memoryview]] = []
    idat_offset = idat_end_offset = 0
    while offset < end:
        length, chunk_type = _CHUNK_HEADER_STRUCT.unpack_from(data, offset)
        start, stop = offset + 8, offset + 8 + length
        if stop + 4 > end or crc32(view[offset + 4 : stop]) != _UINT32_STRUCT.unpack_from(data, stop)[0]:
            return None
        if chunk_type == b"IDAT":
            if idat_chunks and offset != idat_end_offset + 4:
                return None
            idat_chunks.append(view[start:stop])
            idat_offset, idat_end_offset = idat_offset or start, stop
        elif offset > len(SIGNATURE):
            if chunk_type in _UNSUPPORTED_CHUNK_TYPES or not chunk_type.isalpha():
                return None
            other_chunks.append((chunk_type, view[start:stop]))
        offset = stop + 4
    if not idat_chunks:
        return None
    return ParsedPng(
        height,
        width,
        mode,
        idat_chunks,
        idat_offset,
        idat_end_offset,
        other_chunks,
        idat_end_offset + 4 < end,
    )


def decode_pixels(png: ParsedPng, counters: FetchCounters) -> np.ndarray | None:
    """Returns a new (C, H, W) array of the samples as stored, or None if the compressed data is invalid."""
    libraries = _import_libraries()
    assert libraries, "parse_file returns None if the libraries are missing"
    deflate, pyspng = libraries
    with fallback.suppress_and_log("a PNG, which the default decoder will handle"):
        rows = pyspng.load(_rewrite_uncompressed(png, deflate))
        counters.native["decode_png"] += 1
        pixels: np.ndarray = rows.reshape(png.height, png.width, len(png.mode)).transpose(2, 0, 1)
        return pixels
    return None


def _rewrite_uncompressed(png: ParsedPng, deflate: Any) -> bytes:
    """Returns a PNG file with the same samples in uncompressed deflate blocks."""
    channels, compressed_rows = len(png.mode), b"".join(png.idat_chunks)
    expected_size = png.height * (1 + png.width * channels)
    rows = deflate.zlib_decompress(compressed_rows, expected_size)
    # Decoders disagree on a zlib window that is too small for the rows, and on data after the checksum.
    window_size = 256 << (compressed_rows[0] >> 4)
    if (
        len(rows) != expected_size
        or window_size < min(expected_size, 1 << 15)
        or _UINT32_STRUCT.pack(deflate.adler32(rows)) != compressed_rows[-4:]
    ):
        raise ValueError("The IDAT data has an unexpected length, window size or checksum")
    del compressed_rows
    rows = deflate.zlib_compress(rows, 0)
    parts = [SIGNATURE]
    header = _IHDR_STRUCT.pack(png.width, png.height, 8, _COLOR_TYPES_BY_CHANNEL_COUNT[channels], 0, 0, 0)
    for chunk_type, body in (b"IHDR", header), (b"IDAT", rows):
        parts += (
            _CHUNK_HEADER_STRUCT.pack(len(body), chunk_type),
            body,
            _UINT32_STRUCT.pack(deflate.crc32(body, deflate.crc32(chunk_type))),
        )
    return b"".join([*parts, _IEND_CHUNK])


def create_example_file(mode: str, **options: Any) -> bytes:
    """Returns a PNG for self-tests that is just large enough for `should_decode`."""
    side = math.isqrt(MIN_DECODED_BYTES // len(mode)) + 1
    image = Image.frombytes(mode, (side + 2, side), make_test_pixels(len(mode), side + 2, side).tobytes())
    if mode == "P":
        image.putpalette(make_test_pixels(3, 16, 16).tobytes())
    image.save(file := io.BytesIO(), "PNG", compress_level=1, **options)
    return file.getvalue()
