"""Each native operation equals its library's result, over the whole range of its parameters."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torchvision import transforms
from torchvision.transforms import v2

from fastload.image import native
from fastload.image.ops import color, geometry, tensor
from fastload.image.optimizer import optimize_operations
from fastload.image.pixels import to_image, to_pixels
from fastload.image.plan import ImagePlan
from fastload.tracing.hooks import gaussian_blur
from tests.helpers.operation_strategies import (
    IS_PILLOW_SIMD,
    OPERATION_STRATEGIES,
    PIXEL_VALUES,
    SIDE_LENGTHS,
)
from tests.helpers.oracle import limit_examples

pytestmark = pytest.mark.skipif(not native.IS_COMPILED, reason="needs the C extension")


@st.composite
def generate_pixels(draw, channels=(1, 3)):
    """Generates pixels of any size, range of levels and memory layout."""
    channel_count, height, width = draw(st.sampled_from(channels)), draw(SIDE_LENGTHS), draw(SIDE_LENGTHS)
    low, high = sorted(draw(st.just((0, 255)) | st.tuples(PIXEL_VALUES, PIXEL_VALUES)))
    rows = np.random.default_rng(height).integers(
        low, high + 1, (height + 2, width + 2, channel_count), np.uint8
    )
    pixels = rows.transpose(2, 0, 1).copy(draw(st.sampled_from("CKF")))[:, 1:-1, 1:-1]
    return pixels[:, :: draw(st.sampled_from([1, -1])), :: draw(st.sampled_from([1, 1, -1]))]


@st.composite
def generate_crop(draw, shape):
    top, left = draw(st.integers(0, shape[1] - 1)), draw(st.integers(0, shape[2] - 1))
    return top, left, draw(st.integers(1, shape[1] - top)), draw(st.integers(1, shape[2] - left))


@st.composite
def generate_box_resize(draw, shape):
    edges = [st.integers(0, side) | st.floats(0, side) for side in shape[1:]]
    (top, bottom), (left, right) = (sorted(draw(st.sets(edge, min_size=2, max_size=2))) for edge in edges)
    return dataclasses.replace(draw(OPERATION_STRATEGIES["resize"]), box=(left, top, right, bottom))


def assert_matches_reference(operation, pixels):
    """Compares the native result with the reference. Only Pillow-SIMD may fail the self-test."""
    if operation.can_run_natively(pixels.shape):
        np.testing.assert_array_equal(operation.run_native(pixels), operation.run_reference(pixels))
    else:
        assert IS_PILLOW_SIMD or (operation.name == "tensor_resize" and operation.filter == geometry.BICUBIC)


@pytest.mark.parametrize("name", OPERATION_STRATEGIES)
@limit_examples(250)
@given(data=st.data())
def test_native_operation_matches_its_library(name, data):
    pixels = data.draw(generate_pixels((3,) if name in ("hue", "saturation") else (1, 3)))
    # Pillow-SIMD's blur is undefined on an image with a side of 1.
    assume(not (IS_PILLOW_SIMD and name == "gaussian_blur" and 1 in pixels.shape[1:]))
    assert_matches_reference(data.draw(OPERATION_STRATEGIES[name]), pixels)


@limit_examples(100)
@given(generate_pixels(), st.data())
def test_resize_with_a_box_matches_pillow(pixels, data):
    assert_matches_reference(data.draw(generate_box_resize(pixels.shape)), pixels)


@limit_examples(120)
@given(generate_pixels(), st.data())
def test_crop_reordering_preserves_pixels(pixels, data):
    plan, expected = ImagePlan.from_pixels(pixels), pixels
    for name in data.draw(st.lists(st.sampled_from(["resize", "tensor_resize", "box", "flip"]), max_size=4)):
        operation = data.draw(
            generate_box_resize(plan.shape) if name == "box" else OPERATION_STRATEGIES[name]
        )
        assume(operation.can_run_natively(plan.shape))
        plan, expected = plan.append_operation(operation), operation.run_reference(expected)
        if data.draw(st.integers(0, 2)):
            crop = data.draw(generate_crop(plan.shape))
            plan, expected = plan.with_crop(*crop), geometry.CropOp(*crop).run_native(expected)
    for operation in optimize_operations(plan.operations, pixels.shape):
        pixels = operation.run_native(pixels)
    np.testing.assert_array_equal(pixels, expected)


@limit_examples(40)
@given(
    generate_pixels((3,)),
    st.sampled_from([gaussian_blur.V1_BLUR_MODULE, gaussian_blur.V2_BLUR_MODULE]),
    st.booleans(),
    st.data(),
)
def test_tensor_blur_matches_torchvision(pixels, version, is_interleaved, data):
    assume(min(pixels.shape) > 1)
    size = pixels.shape[:0:-1]
    kernel_sizes = [2 * data.draw(st.integers(1, min(side - 1, 12))) + 1 for side in size]
    sigmas = [data.draw(st.floats(0.05, 5)) for _ in size]
    input_tensor = torch.from_numpy(pixels.transpose(1, 2, 0).copy()).permute(2, 0, 1)
    functional = (transforms if version == gaussian_blur.V1_BLUR_MODULE else v2).functional
    expected = functional.gaussian_blur(
        input_tensor if is_interleaved else input_tensor.contiguous(), kernel_sizes, sigmas
    )
    blur = gaussian_blur.create_blur_operation(version, size, kernel_sizes, sigmas, is_interleaved)
    np.testing.assert_array_equal(blur.run_reference(pixels), expected)
    with mock.patch.object(tensor, "_BLURS_BEFORE_SELF_TEST", 0):
        assert blur.can_run_natively(pixels.shape)
    np.testing.assert_array_equal(blur.run_native(pixels), expected)


def test_blur_self_test_detects_a_different_summation_order(monkeypatch, allow_fallback):
    convolve = torch.nn.functional.conv2d

    def convolve_transposed(image, weights, groups):
        return convolve(image.mT, weights.mT, groups=groups).mT

    monkeypatch.setattr(tensor, "_BLURS_BEFORE_SELF_TEST", 0)
    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve_transposed)
    assert not tensor.TensorBlurOp.create_examples(3)[0].can_run_natively((3, 8, 8))


@pytest.mark.parametrize("weights", [(), (0.5, 0.5), (1, 1, 1), (-1, 3, -1), (np.nan,), (0,) * 8 + (1,)])
def test_extension_rejects_invalid_blur_weights(weights):
    pixels = np.zeros((3, 4, 4), np.uint8)
    with pytest.raises(ValueError, match="do not fit"):
        native.convolve(pixels, pixels.copy(), np.float32([1]), np.float32(weights))


def test_ambiguous_weight_rounding_falls_back_to_torch():
    resize = tensor.TensorResizeOp(9, 96, geometry.BICUBIC)
    assert resize.can_run_natively((3, 9, 151)) and not resize.can_run_natively((3, 9, 307))


@pytest.mark.parametrize(
    "operation", [color.GrayscaleOp(), color.HueOp(0), color.HueOp(85), color.HueOp(213)], ids=repr
)
def test_every_color_matches_pillow(operation):
    colors = (
        np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].transpose(2, 0, 1)
    )
    if operation.can_run_natively(colors.shape):
        assert (
            operation.run_native(colors).tobytes()
            == to_pixels(operation.run_pillow(to_image(colors))).tobytes()
        )
    else:
        assert IS_PILLOW_SIMD


def test_every_hue_at_every_saturation_and_value():
    """One color per saturation and value, with every hue shift, covers all of 8-bit HSV."""
    max_levels, min_levels = np.mgrid[:256, :256].astype(np.uint8)
    for shift in range(256):
        assert_matches_reference(color.HueOp(shift), np.stack([max_levels, min_levels, min_levels]))


@limit_examples(50)
@given(generate_pixels(), st.sampled_from(["u1", "u2", "u4", "u8"]), st.sampled_from("CF"))
def test_lookup_tables_support_any_strides(pixels, dtype, order):
    tables = np.random.default_rng(0).integers(0, 250, (len(pixels), 256)).astype(dtype)
    out = np.empty(pixels.shape, dtype, order)
    native.apply_lookup_tables(pixels, tables.tobytes(), out)
    np.testing.assert_array_equal(out, tables[np.arange(len(pixels))[:, None, None], pixels])


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("grey", (3, 4, 4), ()),
        ("hue", (3, 4, 5), (1,)),
        ("affine", (3, 4, 4), (1e5, 0, 0, 0, 1, 0)),
        ("gaussian_blur", (3, 4, 4), (-1, 1)),
        ("brightness", (3, 4, 4), (float("nan"),)),
        ("unknown", (3, 4, 4), ()),
    ],
)
def test_extension_rejects_invalid_arguments(name, shape, arguments):
    with pytest.raises(ValueError, match="do not fit"):
        native.run_operation(name, np.zeros((3, 4, 4), np.uint8), shape, *arguments)


@pytest.mark.parametrize("taps", [(-1, 1, 0), (4, 0, 0), (3, 2, 0, 0), (0, 2, 0), (0, -1, 0), (0, 0)])
def test_extension_rejects_taps_outside_the_image(taps):
    with pytest.raises(ValueError, match="do not fit"):
        native.resize(
            np.zeros((3, 4, 4), np.uint8), np.zeros((3, 1, 4), np.uint8), np.int32(taps), b"", False
        )
