"""`add_restart_markers` preserves every pixel, or rejects the file."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastload.image.jpeg.header import read_header
from fastload.image.jpeg.restart_markers import add_restart_markers
from tests.helpers.oracle import limit_examples
from tests.helpers.sample_data import create_image, encode_image
from tests.image.jpeg_reference import decode_with_pillow, needs_extension

pytestmark = needs_extension


@limit_examples(300)
@given(
    size=st.tuples(st.integers(1, 130), st.integers(1, 130)),
    sampling=st.sampled_from([0, 1, 2, "gray"]),
    restart_intervals=st.tuples(st.integers(0, 5), st.integers(1, 9)),
    quality=st.integers(1, 100),
    optimize=st.booleans(),
)
def test_pixels_and_metadata_are_preserved(size, sampling, restart_intervals, quality, optimize):
    image = create_image(*size).convert("L" if sampling == "gray" else "RGB")
    options = {
        "quality": quality,
        "optimize": optimize and quality < 95,
        "restart_marker_blocks": restart_intervals[0],
    }
    file = encode_image(image, subsampling=0 if sampling == "gray" else sampling, comment="kept", **options)
    result = add_restart_markers(file, read_header(file), [restart_intervals[1]], 2 * len(file) + 4000)
    assert read_header(result).restart_interval == restart_intervals[1]
    assert Image.open(io.BytesIO(result)).info == Image.open(io.BytesIO(file)).info
    np.testing.assert_array_equal(decode_with_pillow(result), decode_with_pillow(file))


@limit_examples(600)
@given(sampling=st.sampled_from([0, 2]), restart_interval=st.integers(0, 2), data=st.data())
def test_corrupt_file_keeps_its_pixels_or_is_rejected(sampling, restart_interval, data):
    file = bytearray(
        encode_image(
            create_image(40, 56), quality=85, subsampling=sampling, restart_marker_blocks=restart_interval
        )
    )
    for _ in range(data.draw(st.integers(1, 3))):
        file[data.draw(st.integers(20, len(file) - 3))] = data.draw(st.integers(0, 255))
    header = read_header(file := bytes(file))
    if (
        header
        and header.height * header.width < 1 << 20
        and (result := add_restart_markers(file, header, [3], 20_000))
    ):
        np.testing.assert_array_equal(decode_with_pillow(result), decode_with_pillow(file))


def test_huffman_code_length_is_limited():
    """The symbol frequencies of a large image at quality 100 span six orders of magnitude."""
    file = encode_image(create_image(900, 900), quality=100, subsampling=0)
    np.testing.assert_array_equal(
        decode_with_pillow(add_restart_markers(file, read_header(file), [4], len(file))),
        decode_with_pillow(file),
    )


@pytest.mark.parametrize(("max_size_ratio", "interval"), [(2, 1), (1, 50), (0.1, None)])
def test_first_interval_that_fits_is_used(max_size_ratio, interval):
    file = encode_image(create_image(400, 400), quality=30, optimize=True, subsampling=0)
    result = add_restart_markers(file, read_header(file), [1, 50], int(max_size_ratio * len(file)) + 400)
    assert (result and read_header(result).restart_interval) == interval
