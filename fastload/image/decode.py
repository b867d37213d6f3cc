"""Decodes the pixels of an `ImageSource` that a crop covers."""

import contextlib
import io
import time

import numpy as np
from PIL import JpegImagePlugin

from fastload.image import png
from fastload.image.jpeg import turbojpeg_decoder
from fastload.image.jpeg.native_decoder import decode_crop
from fastload.image.jpeg.rows import CropBox, DecodedRegion, JpegDecodeError
from fastload.image.jpeg.tiles import decode_region
from fastload.image.ops.geometry import CropOp
from fastload.image.pixels import to_pixels
from fastload.image.plan import ImageSource
from fastload.metrics.counters import FetchCounters


def decode_source(source: ImageSource, crop: CropOp | None, counters: FetchCounters) -> np.ndarray:
    """Returns the (C, H, W) pixels in `crop`, which are valid until this thread's next decode."""
    if source.png is None:
        return _decode_jpeg(source, crop, counters)
    if (pixels := png.decode_pixels(source.png, counters)) is None:
        raise MemoryError("Failed to decode a PNG that was decoded successfully before")
    return (
        pixels[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width] if crop else pixels
    )


def _decode_jpeg(source: ImageSource, crop: CropOp | None, counters: FetchCounters) -> np.ndarray:
    """Tries the native decoder, then TurboJPEG, then Pillow."""
    header, start_time = source.header, time.thread_time()
    assert header, "source.header must be set for a JPEG"
    height, width = header.height, header.width
    box = CropBox(crop.top, crop.left, crop.height, crop.width) if crop else CropBox(0, 0, height, width)
    region = decode_crop(source.data, header, box) if turbojpeg_decoder.can_use_native_decoder() else None
    if region is None and (decoder := turbojpeg_decoder.get_decoder()):
        with contextlib.suppress(JpegDecodeError):
            region = decode_region(source.data, header, box, decoder)
    (counters.native if region else counters.pillow)["decode"] += 1
    if region is None:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(source.data))
        region = DecodedRegion(
            to_pixels(crop.run_pillow(image) if crop else image).transpose(1, 2, 0), height * width
        )
    counters.pixels_decoded += region.decoded_pixel_count
    counters.pixels_needed += box.height * box.width
    counters.decode_seconds += time.thread_time() - start_time
    return region.pixels.transpose(2, 0, 1)
