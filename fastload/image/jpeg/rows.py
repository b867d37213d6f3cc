"""Decodes a JPEG only down to the last row of a crop."""

import struct
import threading
from typing import NamedTuple

import numpy as np

from fastload.image.jpeg.header import JpegHeader
from fastload.image.jpeg.turbojpeg_decoder import JpegDecodeFn

_MAX_RETAINED_SCRATCH_BYTES = 64 << 20
_scratch_buffers = threading.local()


class JpegDecodeError(Exception):
    """The fast decoder reported an error or a warning, so Pillow must decode the file."""


class CropBox(NamedTuple):
    """A rectangle of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the view of (H, W, C) `pixels` that this box covers."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


class DecodedRegion(NamedTuple):
    """The decoded pixels of a `CropBox`."""

    pixels: np.ndarray  # (H, W, 1 or 3), valid until this thread's next decode
    decoded_pixel_count: int  # including any pixels decoded outside the box


def get_scratch_buffer(buffer_name: str, byte_count: int, max_retained_bytes: int) -> np.ndarray:
    """Returns a thread-local buffer that is valid until the next call with the same `buffer_name`.

    Buffers of up to `max_retained_bytes` are reused, because new memory is slow to write for the first time.
    """
    buffer: np.ndarray | None = getattr(_scratch_buffers, buffer_name, None)
    if buffer is None or buffer.size < byte_count:
        buffer = np.empty(byte_count, np.uint8)
        if byte_count <= max_retained_bytes:
            setattr(_scratch_buffers, buffer_name, buffer)
    return buffer[:byte_count]


def get_scratch_pixels(height: int, width: int, component_count: int) -> np.ndarray:
    return get_scratch_buffer(
        "pixels", height * width * component_count, _MAX_RETAINED_SCRATCH_BYTES
    ).reshape(height, width, component_count)


def decode_rows(
    data: bytes | bytearray, header: JpegHeader, box: CropBox, decode: JpegDecodeFn
) -> DecodedRegion:
    row_count = box.top + box.height + 2  # chroma upsampling reads one chroma row ahead
    # Unread restart markers would be reported as corruption.
    stops_early = row_count < header.height and not header.restart_interval
    if stops_early:
        data = bytearray(data)
        struct.pack_into(">H", data, header.size_offset, row_count)
    out = get_scratch_pixels(
        row_count if stops_early else header.height, header.width, header.component_count
    )
    message = decode(data, out)
    # The unread rows cause this warning, after all the requested rows have been written.
    if message and not (stops_early and message.endswith("extraneous bytes before marker 0xd9")):
        raise JpegDecodeError(message)
    return DecodedRegion(box.crop_pixels(out), len(out) * header.width)
