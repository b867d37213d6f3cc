"""Each decoder matches Pillow or rejects the file, and no file on which Pillow raises is decoded lazily."""

import contextlib
import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.image import native
from fastload.image.jpeg import native_decoder, turbojpeg_decoder
from fastload.image.jpeg.header import read_header
from fastload.image.jpeg.rows import CropBox, JpegDecodeError
from fastload.image.jpeg.tiles import decode_region
from tests.helpers.oracle import limit_examples
from tests.helpers.sample_data import create_edge_case_files, create_image, encode_image
from tests.image.jpeg_reference import decode_with_pillow, needs_extension


def decode_with_turbojpeg(data, header, box):
    with contextlib.suppress(JpegDecodeError):
        return decode_region(data, header, box, turbojpeg_decoder.get_decoder())


parametrize_decoders = pytest.mark.parametrize(
    "decode", [pytest.param(native_decoder.decode_crop, marks=needs_extension), decode_with_turbojpeg]
)


@parametrize_decoders
@limit_examples(700)
@given(
    height=st.integers(1, 130),
    width=st.integers(1, 130),
    sampling=st.sampled_from([0, 1, 2, "gray"]),
    restart_interval=st.integers(0, 5),
    quality=st.integers(1, 100),
    optimize=st.booleans(),
    data=st.data(),
)
def test_any_crop_matches_pillow(decode, height, width, sampling, restart_interval, quality, optimize, data):
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    box = CropBox(top, left, data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left)))
    image = create_image(height, width).convert("L" if sampling == "gray" else "RGB")
    options = {
        "quality": quality,
        "optimize": optimize and quality < 95,
        "restart_marker_blocks": restart_interval,
    }
    file = encode_image(image, subsampling=0 if sampling == "gray" else sampling, **options)
    region = decode(file, read_header(file), box)
    if region is None:
        assert decode is native_decoder.decode_crop and width <= 4 and sampling in (1, 2)
    else:
        np.testing.assert_array_equal(region.pixels, box.crop_pixels(decode_with_pillow(file)))


@parametrize_decoders
@pytest.mark.parametrize("quality", [1, 50, 100])
def test_maximum_contrast_matches_pillow(decode, quality):
    levels = np.random.default_rng(0).integers(0, 2, (64, 64, 3), np.uint8) * 255
    file = encode_image(Image.fromarray(levels), quality=quality, subsampling=0)
    np.testing.assert_array_equal(
        decode(file, read_header(file), CropBox(0, 0, 64, 64)).pixels, decode_with_pillow(file)
    )


@parametrize_decoders
@pytest.mark.parametrize(("width", "sampling", "restart_interval"), [(320, 0, 4), (328, 0, 4), (320, 2, 2)])
def test_small_crop_of_a_tiled_file_decodes_few_pixels(decode, width, sampling, restart_interval):
    file = encode_image(
        create_image(300, width), subsampling=sampling, restart_marker_blocks=restart_interval
    )
    assert decode(file, read_header(file), CropBox(100, 100, 30, 30)).decoded_pixel_count < 0.06 * 300 * width


@parametrize_decoders
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("sampling", "restart_interval"), [(2, 0), (0, 0), (0, 2), (2, 3)])
def test_corrupt_file_is_rejected_or_matches_pillow(decode, sampling, restart_interval):
    rng, decoded_count = np.random.default_rng(0), 0
    original = encode_image(
        create_image(64, 96), subsampling=sampling, restart_marker_blocks=restart_interval
    )
    for _ in range(2500):
        data = bytearray(original)
        offset = rng.integers(rng.choice([read_header(original).scan_offset, len(data)]))
        data[offset : offset + rng.choice([0, 1, 1, 1, 2])] = [rng.choice([0, 0xFF, 0xD3, rng.integers(256)])]
        header = read_header(data := bytes(data))
        if header is None or header.has_metadata or header.height * header.width > 1e5:
            continue
        expected = decode_with_pillow(data)  # must not raise
        top, left = (int(rng.integers(side)) for side in (header.height, header.width))
        box = CropBox(top, left, min(30, header.height - top), min(30, header.width - left))
        if region := decode(data, header, box):
            decoded_count += 1
            np.testing.assert_array_equal(region.pixels, box.crop_pixels(expected))
    assert decoded_count > 400


@needs_extension
def test_native_decoder_validates_its_arguments():
    rng, file = np.random.default_rng(0), encode_image(create_image(40, 40), restart_marker_blocks=1)
    header, out, rejected_count = read_header(file), np.empty((3, 20, 20), np.uint8), 0
    for _ in range(3000):
        frame = [40, 40, 3, 2, 2, 1, 9, 9, header.scan_offset, *header.table_offsets]
        frame[rng.integers(len(frame))] = int(rng.choice([-1, 0, 3, len(file) - 9, 65535, rng.integers(999)]))
        data = file[: rng.choice([len(file), rng.integers(len(file))])]
        rejected_count += not native.decode(data, out, *frame[:9], tuple(frame[9:]))
    assert 1500 < rejected_count < 3000


def test_portable_idct_matches_the_selected_idct(tmp_path):
    """The other tests compare only the implementation that this CPU selects with Pillow."""
    header = Path(native.__file__).parent / "csrc/blocks.h"
    source = f"""#include "{header}"
    int chosen(void *blocks, int count, void *steps, void *out) {{
        return to_levels(blocks, 64, count, steps, out, 64, 8);
    }}
    int portable(int16_t *blocks, int count, void *steps, Level *out) {{
        int is_plausible = 1;
        while (count--) is_plausible &= to_levels_portably(blocks + 64 * count, steps, out + 64 * count, 8);
        return is_plausible;
    }}"""
    command = ["gcc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "blocks.so"]
    subprocess.run(command, input=source, text=True, check=True)
    library, rng, accepted_count = ctypes.CDLL(tmp_path / "blocks.so"), np.random.default_rng(0), 0

    def run_idct(transform, block, steps):
        out = np.zeros(block.size, np.uint8)
        is_plausible = transform(block.ctypes, len(block), steps.ctypes, out.ctypes)
        assert not block.any()
        return out.tolist() if is_plausible else None

    for iteration in range(20_000):
        values, steps = (
            rng.integers(-max_value, max_value, 64, np.int16) for max_value in 2 ** rng.integers(1, 16, 2)
        )
        block, steps = values * (rng.random(64) < rng.random() ** 4), steps & rng.choice([1, 7, 255])
        # A pair of blocks takes a separate code path.
        block = np.stack([block] if iteration % 2 else [block, block // 2][:: iteration % 4 - 1])
        actual = run_idct(library.chosen, block.copy(), steps.astype(np.int16))
        assert actual == run_idct(library.portable, block.copy(), steps.astype(np.int16))
        accepted_count += actual is not None
    assert 5000 < accepted_count < 15_000


def test_read_header_accepts_only_complete_baseline_files():
    files = {**create_edge_case_files(), "truncated": encode_image(create_image(50, 50))[:-2], "empty": b""}
    rejected_names = {name for name, data in files.items() if read_header(data) is None}
    assert rejected_names == {"cmyk", "progressive", "png", "png with alpha", "palette", "truncated", "empty"}


def test_pillow_decompression_bomb_limit_is_enforced(photo_directory, monkeypatch):
    loader = FastDataLoader(ImageFolder(photo_directory, transforms.ToTensor()))
    next(iter(loader))  # run the self-tests first, since the limit would reject their image too
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        list(loader)


def test_unknown_jpeg_library_raises(monkeypatch):
    monkeypatch.setenv("FASTLOAD_JPEG", "opencv")
    with pytest.raises(ValueError, match="simplejpeg, pyturbojpeg or pillow, but got 'opencv'"):
        turbojpeg_decoder.get_decoder()
