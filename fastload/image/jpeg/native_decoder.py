"""Wraps fastload's JPEG decoder (csrc/decode.h), which runs the inverse DCT only on a crop's blocks."""

from collections.abc import Iterable

import numpy as np

from fastload.image import native
from fastload.image.jpeg.header import JpegHeader, read_header
from fastload.image.jpeg.rows import CropBox, DecodedRegion, get_scratch_pixels
from fastload.image.pixels import encode_jpeg, make_test_pixels, open_jpeg, to_image
from fastload.image.wide_examples import generate_images
from fastload.verification.verifier import get_verifier


def decode_crop(data: bytes, header: JpegHeader, box: CropBox) -> DecodedRegion | None:
    """Decodes `box`, or returns None.

    None means corrupt data, an unsupported sampling or color space, or a failed self-test.
    """
    if not native.IS_COMPILED or header.may_be_rgb:
        return None
    mcu_size = header.mcu_size
    is_verified = get_verifier("the native JPEG decoder", ("PIL",), mcu_size).passes_self_test(
        lambda: _compare_with_pillow(mcu_size, [make_test_pixels(3, 21, 27)]),
        lambda: _compare_with_pillow(mcu_size, generate_images(3)),
    )
    return _decode_box(data, header, box) if is_verified else None


def _decode_box(data: bytes, header: JpegHeader, box: CropBox) -> DecodedRegion | None:
    out = get_scratch_pixels(header.component_count, box.height, box.width)
    decoded_pixel_count = native.decode(
        data, out, *header.frame_parameters, box.top, box.left, header.scan_offset, header.table_offsets
    )
    return DecodedRegion(out.transpose(1, 2, 0), decoded_pixel_count) if decoded_pixel_count else None


def _compare_with_pillow(mcu_size: tuple[int, int], images: Iterable[np.ndarray]) -> bool:
    """Returns whether both decoders agree on `images`. IJG's libjpeg upsamples chroma differently."""
    subsampling = {(8, 16): 1, (16, 16): 2}.get(mcu_size, 0)
    for index, pixels in enumerate(images):
        data = encode_jpeg(to_image(pixels), subsampling=subsampling, quality=(75 + 7 * index) % 100 + 1)
        header = read_header(data)
        actual = header and _decode_box(data, header, CropBox(0, 0, header.height, header.width))
        if actual is None and index > 0:
            continue  # the decoder may reject an unusual file, but not the first
        if actual is None or not np.array_equal(actual.pixels, np.asarray(open_jpeg(data))):
            return False
    return True
