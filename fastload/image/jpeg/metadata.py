"""Inspects and removes the metadata segments of a JPEG."""

import struct
from collections.abc import Iterator

from fastload.image.jpeg.header import APPLICATION_MARKERS, SEGMENT_HEADER_STRUCT, JpegHeader

_EXIF_MARKER, _ORIENTATION_TAG = 0xE1, 0x0112
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}


def _iter_segments(data: bytes, header: JpegHeader) -> Iterator[tuple[int, memoryview]]:
    """Yields each marker, with its whole segment."""
    view, offset = memoryview(data), 2
    while offset < header.scan_offset:
        _, marker, length = SEGMENT_HEADER_STRUCT.unpack_from(data, offset)
        yield marker, view[offset : offset + 2 + length]
        offset += 2 + length


def _is_segment_upright(body: memoryview) -> bool:
    identifier, tiff = bytes(body[:6]), body[6:]
    if identifier.startswith(b"http:"):  # XMP, which has the same marker
        return True
    if identifier != b"Exif\0\0" or not (byte_order := _BYTE_ORDERS.get(bytes(tiff[:4]))):
        return False
    try:
        (offset,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, offset)
        entries = struct.unpack_from(byte_order + "H6xH2x" * entry_count, tiff, offset + 2)
    except struct.error:
        return False
    return all(
        value <= 1 for tag, value in zip(entries[::2], entries[1::2], strict=True) if tag == _ORIENTATION_TAG
    )


def is_upright(data: bytes, header: JpegHeader) -> bool:
    """Returns whether no EXIF reader would rotate or flip the image.

    Readers disagree on corrupt EXIF data, so that returns False.
    """
    segments = _iter_segments(data, header) if header.has_metadata else ()
    return all(_is_segment_upright(segment[4:]) for marker, segment in segments if marker == _EXIF_MARKER)


def strip_metadata(data: bytes, header: JpegHeader) -> bytes:
    """Returns a gray or YCbCr file without its application segments, so that Pillow cannot warn or raise."""
    retained_segments = (
        segment for marker, segment in _iter_segments(data, header) if marker not in APPLICATION_MARKERS
    )
    return b"".join([data[:2], *retained_segments, memoryview(data)[header.scan_offset :]])
