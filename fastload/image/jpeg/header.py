"""Parses a JPEG's header, and accepts only files that Pillow decodes without an error."""

import functools
import operator
import struct
from typing import NamedTuple

from fastload.image import native

_START_OF_IMAGE = b"\xff\xd8"
_FRAME_MARKERS = (0xC0, 0xC1)  # sequential Huffman; progressive and arithmetic files gain little
HUFFMAN_MARKER = 0xC4
_QUANTIZATION_MARKER = 0xDB
RESTART_INTERVAL_MARKER = 0xDD
SCAN_MARKER = 0xDA
_COMMENT_MARKER = 0xFE
APPLICATION_MARKERS = range(0xE0, 0xF0)
_JFIF_MARKER, _ADOBE_MARKER, _MIN_JFIF_BYTES = 0xE0, 0xEE, 14
_LUMA_SAMPLINGS = (0x11, 0x21, 0x22, 0x12)
_MAX_SIDE_PIXELS = 65500  # libjpeg's limit
_SEQUENTIAL_SCAN_SUFFIX = b"\x00\x3f\x00"  # a scan of every coefficient, at full precision
# How many of the 65,536 16-bit patterns a Huffman code of each length covers.
_CODE_SPACE_BY_LENGTH = [1 << shift for shift in reversed(range(16))]
SEGMENT_HEADER_STRUCT = struct.Struct(">BBH")


class JpegHeader(NamedTuple):
    """A JPEG's parameters, and the offsets of its parts in the file."""

    height: int
    width: int
    component_count: int
    luma_sampling: int  # horizontal factor in the high four bits, vertical in the low
    size_offset: int  # where the height and the width are stored
    restart_interval: int
    scan_offset: int  # where the entropy-coded data begins
    table_offsets: tuple[int, ...]  # of the quantization, DC and AC tables, for each of three components
    may_be_rgb: bool  # the color space may be RGB instead of YCbCr
    has_metadata: bool  # `Image.open` parses metadata, and may warn or raise
    info_segments: bytes  # the segments that define `Image.info`, if `has_metadata` is False

    @property
    def mcu_size(self) -> tuple[int, int]:
        """The height and width of a minimum coded unit (MCU), in pixels."""
        return 8 * (self.luma_sampling & 15), 8 * (self.luma_sampling >> 4)

    @property
    def blocks_per_mcu(self) -> int:
        return (self.luma_sampling >> 4) * (self.luma_sampling & 15) + self.component_count - 1

    @property
    def frame_parameters(self) -> tuple[int, ...]:
        """The frame parameters, in the order that the C extension and the GPU kernels expect."""
        horizontal, vertical = self.luma_sampling >> 4, self.luma_sampling & 15
        return self.height, self.width, self.component_count, horizontal, vertical, self.restart_interval

    @property
    def mcu_counts(self) -> tuple[int, int]:
        """The numbers of MCU rows and MCU columns."""
        height, width = self.mcu_size
        return -(-self.height // height), -(-self.width // width)


# Images of the same size often have identical headers.
_last_parsed_header: tuple[bytes, JpegHeader | None] = b"", None


class _UnsupportedJpegError(Exception):
    """The file must be decoded by Pillow."""


def _require_supported(condition: object) -> None:
    if not condition:
        raise _UnsupportedJpegError


@functools.lru_cache(maxsize=64)  # most files have the standard tables
def _parse_huffman_tables(segment: bytes) -> dict[int, int]:
    """Returns each table's offset in `segment`, keyed by its class (the high four bits) and ID."""
    table_offsets, offset = {}, 0
    while offset < len(segment):
        table_id, counts = segment[offset], segment[offset + 1 : offset + 17]
        table_offsets[table_id] = offset + 1
        symbols_offset, offset = offset + 17, offset + 17 + sum(counts)
        symbols = segment[symbols_offset:offset]
        _require_supported(offset <= len(segment) and 0 < len(symbols) <= 256 and not table_id & ~0x13)
        _require_supported(
            sum(map(operator.mul, counts, _CODE_SPACE_BY_LENGTH)) < 1 << 16
            and (table_id >> 4 or max(symbols) <= 15)
        )
    return table_offsets


def _parse_quantization_tables(segment: bytes, segment_offset: int) -> dict[int, int]:
    """Returns each table's offset in the file, keyed by its ID. 16-bit tables are rare, and unsupported."""
    _require_supported(segment and len(segment) % 65 == 0 and max(segment[::65]) <= 3)
    return {segment[offset]: segment_offset + offset + 1 for offset in range(0, len(segment), 65)}


def _parse_header(data: bytes) -> JpegHeader:
    _require_supported(data.startswith(_START_OF_IMAGE))
    offset, frame, size_offset, restart_interval, has_metadata = 2, b"", 0, 0, False
    huffman_offsets: dict[int, int] = {}
    quantization_offsets: dict[int, int] = {}
    may_be_rgb, info_segments = False, b""
    while True:
        prefix, marker, length = SEGMENT_HEADER_STRUCT.unpack_from(data, offset)
        start, offset = offset + 4, offset + 2 + length
        if prefix != 0xFF or not start <= offset <= len(data):
            raise _UnsupportedJpegError
        if marker == SCAN_MARKER:
            break
        if marker == HUFFMAN_MARKER:
            for table_id, table_offset in _parse_huffman_tables(data[start:offset]).items():
                huffman_offsets[table_id] = start + table_offset
        elif marker == _QUANTIZATION_MARKER:
            quantization_offsets.update(_parse_quantization_tables(data[start:offset], start))
        elif marker in _FRAME_MARKERS and not size_offset:
            frame, size_offset = data[start:offset], start + 1
        elif marker == RESTART_INTERVAL_MARKER:
            (restart_interval,) = struct.unpack(">H", data[start:offset])
        else:
            _require_supported(marker in APPLICATION_MARKERS or marker == _COMMENT_MARKER)
            may_be_rgb |= marker == _ADOBE_MARKER and data[start + 11 : start + 12] != b"\x01"
            has_metadata |= marker != _COMMENT_MARKER and (
                marker != _JFIF_MARKER or offset - start < _MIN_JFIF_BYTES
            )
            info_segments += b"" if has_metadata else data[start - 3 : offset]
    scan = data[start:offset]
    bit_depth, height, width, component_count = struct.unpack_from(">BHHB", frame)
    component_ids, (luma, *chroma), table_selectors = frame[6::3], frame[7::3] or b"\0", scan[2:-3:2]
    _require_supported(
        (bit_depth, len(frame), len(scan)) == (8, 6 + 3 * component_count, 4 + 2 * component_count)
        and 0 < height <= _MAX_SIDE_PIXELS
        and 0 < width <= _MAX_SIDE_PIXELS
        and luma in _LUMA_SAMPLINGS
        and chroma in ([], [0x11, 0x11])
        and scan[0] == len(set(component_ids)) == component_count
        and scan[1:-3:2] == component_ids
        and scan.endswith(_SEQUENTIAL_SCAN_SUFFIX)
    )
    table_offsets: list[int] = []
    for quantization_id, selector in zip(frame[8::3], table_selectors, strict=True):
        table_offsets += (
            quantization_offsets[quantization_id],
            huffman_offsets[selector >> 4],
            huffman_offsets[0x10 | selector & 15],
        )
    return JpegHeader(
        height=height,
        width=width,
        component_count=component_count,
        luma_sampling=0x11 if component_count == 1 else luma,  # a single component has one block per MCU
        size_offset=size_offset,
        restart_interval=restart_interval,
        scan_offset=offset,
        table_offsets=tuple(table_offsets * 3)[:9],
        may_be_rgb=component_count == 3 and (may_be_rgb or component_ids == b"RGB"),
        has_metadata=has_metadata,
        info_segments=info_segments,
    )


def read_header(data: bytes) -> JpegHeader | None:
    """Returns the header of `data`, or None if the file is unsupported.

    A supported JPEG is complete and 8-bit, with one or three components, one scan, and no unexpected marker.
    """
    global _last_parsed_header
    header_bytes, header = _last_parsed_header
    if header is None or not data.startswith(header_bytes):
        try:
            header = _parse_header(data)
        except (_UnsupportedJpegError, struct.error, KeyError):
            return None
        _last_parsed_header = data[: header.scan_offset], header
    restart_count = 0
    if header.restart_interval:
        mcu_rows, mcu_columns = header.mcu_counts
        restart_count = (mcu_rows * mcu_columns - 1) // header.restart_interval
    return header if native.count_restart_markers(data, header.scan_offset) == restart_count else None
