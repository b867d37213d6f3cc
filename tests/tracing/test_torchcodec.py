"""Tracing preserves the results of torchcodec's image decoders, and decodes supported files natively."""

import functools
import zlib

import pytest
import torch

from fastload.image import native
from tests.helpers.image_files import (
    count_traced_decodes,
    create_exif,
    create_jpeg_cases,
    create_png,
    create_png_cases,
    encode_png_chunk,
)
from tests.helpers.oracle import assert_same_batches, get_counters
from tests.helpers.sample_data import create_image, encode_image

decoders = pytest.importorskip("torchcodec.decoders")
pytestmark = pytest.mark.usefixtures("allow_small_pngs")
ROTATING_EXIF = create_exif(6)
RAW_PROFILE = b"\nexif\n%8d\n%s\n" % (len(ROTATING_EXIF), ROTATING_EXIF.hex().encode())
PROFILE_CHUNKS = {
    "tEXt": encode_png_chunk(b"tEXt", b"Raw profile type exif\0" + RAW_PROFILE),
    "zTXt": encode_png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_PROFILE)),
    "iTXt": encode_png_chunk(b"iTXt", b"Raw profile type exif\0\0\0\0\0" + RAW_PROFILE),
}


def decode_with_strides(function_name, source, **options):
    image = getattr(decoders, function_name)(source, **options)
    return image, image.stride()


def count_native_decodes(function_name, source, **options):
    """Returns how many files fastload decoded, after comparing the result with torchcodec's own."""
    return count_traced_decodes(functools.partial(decode_with_strides, function_name, source, **options))


@pytest.mark.parametrize("options", [{}, {"mode": "UNCHANGED"}, {"output_dtype": "auto"}], ids=str)
@pytest.mark.parametrize("file_format", ["jpeg", "png"])
def test_each_source_type_is_decoded_natively(tmp_path, file_format, options):
    data = create_jpeg_cases()["420"] if file_format == "jpeg" else create_png_cases()["rgb"]
    (path := tmp_path / "image").write_bytes(data)
    for source in data, path, str(path), torch.frombuffer(bytearray(data), dtype=torch.uint8):
        for function_name in "decode_image", f"decode_{file_format}":
            assert count_native_decodes(function_name, source, **options) == 1


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("chunk_type", PROFILE_CHUNKS)
def test_png_with_orientation_in_text_chunk_falls_back_to_torchcodec(chunk_type, position):
    assert not count_native_decodes("decode_png", create_png(**{position: PROFILE_CHUNKS[chunk_type]}))


def test_jpeg_with_repeated_exif_prefix_falls_back_to_torchcodec():
    assert not count_native_decodes(
        "decode_jpeg", encode_image(create_image(90, 80), exif=b"Exif\0\0" + ROTATING_EXIF)
    )


class EncodedImageDataset:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return decoders.decode_image(create_jpeg_cases()["upright"])[:, index : index + 99].flip(-1) / 255


@pytest.mark.skipif(not native.IS_COMPILED, reason="needs the C extension")
def test_a_loader_keeps_decoded_images_lazy():
    counters = get_counters(assert_same_batches(EncodedImageDataset(), 2))
    assert counters["native"]["decode"] == counters["views_stacked"] == 6 and not counters["forced"]
