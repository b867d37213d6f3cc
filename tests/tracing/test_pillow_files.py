"""A PNG or MPO file that Pillow has opened loads without Pillow's decoder, with no observable difference."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from fastload.image import png as png_module
from tests.helpers.image_files import (
    count_traced_decodes,
    create_filtered_rows,
    create_png,
    create_png_cases,
    flip_bit,
)
from tests.helpers.oracle import assert_same_batches, get_counters, get_materializing_calls
from tests.helpers.sample_data import create_image, encode_image, write_image_folder

pytestmark = pytest.mark.usefixtures("allow_small_pngs")

CROP = T.Compose([T.RandomResizedCrop(32), T.ToTensor()])


def load_and_describe(data):
    image = Image.open(file := io.BytesIO(data))
    image.load()
    state = (
        image.fp,
        image.tile,
        image.readonly,
        image.text,
        image.private_chunks,
        image.n_frames,
        file.tell(),
    )
    return state, image.getpalette(), image.convert("RGBA"), image


IMAGE_USAGES = [
    load_and_describe,
    lambda data: Image.open(io.BytesIO(data)).convert("RGB").crop((3, 4, 30, 20)),
    lambda data: Image.open(io.BytesIO(data)).rotate(10),
    lambda data: ImageOps.exif_transpose(Image.open(io.BytesIO(data))),
]


@pytest.mark.parametrize("loads_truncated", [False, True])
def test_every_png_variant_matches_pillow(monkeypatch, loads_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    natively_decoded = {
        name
        for name, data in create_png_cases().items()
        for use in IMAGE_USAGES
        if count_traced_decodes(lambda: use(data))  # noqa: B023
    }
    assert natively_decoded == set(list(create_png_cases())[: list(create_png_cases()).index("late tRNS")])


def test_corrupt_rows_with_a_valid_checksum_match_pillow():
    stream = zlib.compress(create_filtered_rows())
    for offset in [*range(40), *range(40, len(stream), 199), *range(len(stream) - 9, len(stream))]:
        count_traced_decodes(lambda: load_and_describe(create_png(flip_bit(stream, offset))))  # noqa: B023


def test_monkeypatched_png_reader_is_not_bypassed(monkeypatch):
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_read", lambda image, size: b"")
    assert not count_traced_decodes(lambda: load_and_describe(create_png()))


def test_pillow_decodes_png_where_the_libraries_are_missing(monkeypatch, allow_fallback):
    monkeypatch.setattr(png_module, "_import_libraries", lambda: None)
    assert not count_traced_decodes(lambda: load_and_describe(create_png()))


def create_mpo(second_size):
    return encode_image(
        create_image(50, 60), "MPO", save_all=True, append_images=[create_image(*second_size, 1)]
    )


@pytest.mark.parametrize("second_size", [(50, 60), (20, 30)])
def test_later_mpo_frames_match_pillow(tmp_path, second_size):
    (path := tmp_path / "phone.jpg").write_bytes(create_mpo(second_size))

    def read_frames():
        with Image.open(path) as image:
            observed = [image.n_frames, image.convert("RGB")]
            for frame in 1, 0, 1:
                image.seek(frame)
                observed += image.size, image.crop((1, 2, 9, 9)), np.array(image), dict(image.info)
        return observed

    assert count_traced_decodes(read_frames)


def test_image_folder_of_mpo_and_png_files_stays_lazy(tmp_path):
    directory = write_image_folder(
        tmp_path, [create_mpo((20, 30)), encode_image(create_image(50, 60), "PNG")] * 3
    )
    loader = assert_same_batches(ImageFolder(directory, CROP), 3)
    counters = get_counters(loader)
    assert counters["native"]["decode"] == counters["native"]["decode_png"] == 3
    assert counters["views_stacked"] == 6 and not get_materializing_calls(loader)
