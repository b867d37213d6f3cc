"""Where Pillow releases differ, fastload matches the installed release."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps, JpegImagePlugin
from torchvision import transforms as T

from fastload.image import native, png
from fastload.image.cpu_backend import CpuBackend
from fastload.image.ops import color
from fastload.image.plan import ImagePlan
from fastload.metrics.counters import FetchCounters, MaterializationReason, MaterializingCall
from fastload.system import fallback
from fastload.tracing import image_files, lazy_image
from fastload.tracing.compose.image_sequence import TransformSequence, passes_quick_test
from fastload.tracing.trace import BatchTrace
from tests.helpers.color_inputs import BLEND_FACTORS, generate_range_images
from tests.helpers.image_files import count_traced_decodes
from tests.helpers.sample_data import create_image, encode_image

needs_extension = pytest.mark.skipif(not native.IS_COMPILED, reason="needs the C extension")

JPEG = encode_image(create_image(50, 60), comment=b"a comment")
PNG = encode_image(create_image(120, 130), "PNG")


def open_image(data=JPEG):
    return Image.open(io.BytesIO(data))


def count_materializing_calls(call):
    with BatchTrace(counters := FetchCounters(), CpuBackend()):
        call()
    return dict(counters.forced)


@needs_extension
def test_autocontrast_matches_for_every_minimum_and_maximum():
    operation = color.AutocontrastOp()
    assert operation.can_run_natively((3, 1, 256))
    for pixels in generate_range_images():
        actual, expected = operation.run_native(pixels), operation.run_reference(pixels)
        assert np.array_equal(actual, expected), pixels[:, 0, [0, -1]]


def test_an_unknown_autocontrast_formula_falls_back(monkeypatch, allow_fallback):
    autocontrast = ImageOps.autocontrast

    def change_narrow_ranges(image):
        return autocontrast(image, cutoff=20 if image.width < 40 else 0)

    monkeypatch.setattr(ImageOps, "autocontrast", change_narrow_ranges)
    assert not color.AutocontrastOp().can_run_natively((3, 8, 8))
    assert color.AutocontrastOp().get_gpu_instruction((3, 8, 8)) is None


@needs_extension
@pytest.mark.parametrize("factor", BLEND_FACTORS)
def test_blending_matches_for_every_pair_of_levels(factor):
    """The contrast baseline is the image's mean level, which the constant rows set."""
    pixels = np.empty((1, 256, 256), np.uint8)
    pixels[0, 0] = np.arange(256)
    operation = color.ContrastOp(factor)
    assert operation.can_run_natively(pixels.shape)
    for mean in range(256):
        pixels[0, 1:] = mean
        assert np.array_equal(operation.run_native(pixels), operation.run_reference(pixels)), mean


@pytest.mark.parametrize("name", ["Brightness", "Contrast", "Color", "Sharpness"])
def test_enhancers_stay_lazy(name):
    def enhance_image():
        return getattr(ImageEnhance, name)(open_image()).enhance(0.75)

    count_traced_decodes(enhance_image)
    assert not count_materializing_calls(enhance_image)


@pytest.mark.parametrize("scalar_type", [float, np.float64, np.float32, np.int64, np.uint8])
def test_crop_rounds_or_rejects_coordinates_as_pillow_does(scalar_type):
    starts = [0.5, 1.5, 2.49, 0.49999999999999994, *([] if scalar_type is np.uint8 else [-0.5, -1.5, -2.5])]
    for start, end in itertools.product(starts, [20.5, 21.5, 22.51]):
        box = tuple(map(scalar_type, (start, start + 1, end, end + 3)))
        count_traced_decodes(lambda box=box: open_image().crop(box))


def test_a_fractional_crop_stays_lazy():
    assert not count_materializing_calls(lambda: open_image().crop((0.5, -1.5, 20.5, 21.5)))


@pytest.mark.parametrize("box", [(3, 3, 3, 9), (3, 3, 9, 3), (9, 3, 3, 9), (3.5, 3, 3.5, 9)])
def test_an_empty_crop_loads_a_truncated_file_only_if_pillow_does(box):
    count_traced_decodes(lambda: open_image(JPEG[:-200]).crop(box).size)


def test_expand_stays_lazy_and_matches_pillow_info():
    count_traced_decodes(lambda: ImageOps.expand(open_image(), 2).info)
    assert not count_materializing_calls(lambda: ImageOps.expand(open_image(), 2))


@pytest.mark.parametrize("padding_mode", ["constant", "edge"])
def test_compiled_compose_matches_pillow_info_after_padding(padding_mode):
    steps = [T.RandomResizedCrop(20), T.RandomCrop(16, padding=2, padding_mode=padding_mode)]
    assert passes_quick_test(TransformSequence(steps))


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "L"), ("JPEG", "RGB"), *(("PNG", m) for m in ("L", "P", "RGB", "RGBA"))],
)
def test_a_valid_file_is_accepted(image_format, mode):
    if image_format == "PNG" and not png.is_available():
        pytest.skip("needs deflate and pyspng")
    image = open_image(encode_image(create_image(200, 190).convert(mode), image_format))
    assert isinstance(image_files.read_image(image, CpuBackend(), FetchCounters()), ImagePlan | Image.Image)


def open_draft():
    (image := open_image()).draft("RGB", (20, 20))
    return image


def open_with_edited_tile():
    image = open_image()
    tile = image.tile[0]
    fields = (*tile[:3], ("RGB", "RGB"))
    image.tile = [tile._make(fields) if hasattr(tile, "_make") else fields]
    return image


class CustomFile(io.BytesIO):
    pass


UNSUPPORTED_FILES = {
    "progressive": (
        lambda: open_image(encode_image(create_image(50, 60), progressive=True)),
        MaterializationReason.UNSUPPORTED_JPEG,
    ),
    "CMYK": (
        lambda: open_image(encode_image(create_image(50, 60).convert("CMYK"))),
        MaterializationReason.UNSUPPORTED_JPEG,
    ),
    "draft": (open_draft, MaterializationReason.DECODER_STATE),
    "edited tile": (open_with_edited_tile, MaterializationReason.DECODER_STATE),
    "custom file object": (lambda: Image.open(CustomFile(JPEG)), MaterializationReason.FILE_OBJECT),
    "small PNG": (
        lambda: open_image(encode_image(create_image(9, 9), "PNG")),
        MaterializationReason.UNSUPPORTED_PNG,
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_file_reports_its_reason(name):
    open_file, reason = UNSUPPORTED_FILES[name]
    assert count_materializing_calls(lambda: open_file().load()) == {
        MaterializingCall("ImageFile.load", reason): 1
    }


def test_missing_png_libraries_are_the_reported_reason(monkeypatch, allow_fallback):
    monkeypatch.setattr(png, "_import_libraries", lambda: None)
    assert (
        image_files.read_image(open_image(PNG), CpuBackend(), FetchCounters())
        is MaterializationReason.MISSING_PNG_LIBRARIES
    )


def test_rejecting_a_valid_jpeg_fails_the_self_test(monkeypatch, allow_fallback):
    monkeypatch.setattr(image_files, "_get_default_tile", lambda *arguments: None)
    with BatchTrace(FetchCounters(), CpuBackend()) as trace:
        reason = lazy_image.load_file_lazily(trace, JpegImagePlugin.JpegImageFile(io.BytesIO(JPEG)))
    assert reason is MaterializationReason.FALLBACK
    assert "a valid JPEG file was declined" in fallback.drain_unreported()["reading JPEG files"]
