"""Converts between Pillow's RGB and L images and (C, H, W) uint8 arrays."""

import functools
import io

import numpy as np
from PIL import Image, JpegImagePlugin

from fastload.image import native

MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}


def get_image_shape(image: Image.Image) -> tuple[int, int, int]:
    return len(image.mode), image.height, image.width


def to_pixels(image: Image.Image) -> np.ndarray:
    """Returns a read-only (C, H, W) copy of `image`."""
    width, height = image.size
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1).transpose(2, 0, 1)


def to_image(pixels: np.ndarray) -> Image.Image:
    channels, height, width = pixels.shape
    rows = pixels.transpose(1, 2, 0)
    if not rows.flags.c_contiguous:
        rows = np.empty(rows.shape, np.uint8)
        native.copy_into(pixels, rows.transpose(2, 0, 1))
    return Image.frombytes(MODES_BY_CHANNEL_COUNT[channels], (width, height), rows.data)


def copy_pixels(pixels: np.ndarray) -> np.ndarray:
    """Returns a copy of `pixels`, with interleaved channels if the input has them."""
    channels, height, width = pixels.shape
    is_interleaved = channels > 1 and pixels.strides[0] == 1 and pixels.strides[2] == channels
    if is_interleaved:
        return pixels.transpose(1, 2, 0).copy().transpose(2, 0, 1)
    out = np.empty((channels, height, width), np.uint8)
    native.copy_into(pixels, out)
    return out


def encode_jpeg(image: Image.Image, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def open_jpeg(data: bytes) -> Image.Image:
    """Opens `data` with Pillow's JPEG plugin, bypassing any patch of `Image.open`."""
    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))


def make_test_pixels(channels: int, height: int, width: int) -> np.ndarray:
    """Returns deterministic noise for self-tests, without using the global RNGs."""
    hashes = np.arange(1, channels * height * width + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    hashes = (hashes ^ hashes >> 15) * np.uint32(0x85EBCA77)
    return (hashes >> 24).astype(np.uint8).reshape(channels, height, width)


@functools.cache
def get_self_test_pixels() -> np.ndarray:
    """Returns 48 x 48 RGB noise that omits the extreme levels, so that autocontrast changes it.

    Slightly different grayscale weights change only one color in a thousand, so the top rows get the blue
    values that are closest to a rounding tie.
    """
    pixels: np.ndarray = (make_test_pixels(3, 48, 48) * 0.9 + 9).astype(np.uint8)
    red, green, blues = pixels[0, :4, :, None], pixels[1, :4, :, None], np.arange(9, 239)
    pixels[2, :4] = blues[np.abs((0.299 * red + 0.587 * green + 0.114 * blues) % 1 - 0.5).argmin(-1)]
    return pixels
