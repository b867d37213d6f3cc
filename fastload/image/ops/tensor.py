"""Operations on uint8 tensors, for which torch is the reference library."""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from fastload.image import native
from fastload.image.ops.base import MAX_COORDINATE_PIXELS, ImageOperation, ImageShape
from fastload.image.ops.geometry import BICUBIC, BILINEAR, PlannedResizeOp, ResampleOp, ResamplePass
from fastload.image.pixels import make_test_pixels, to_image, to_pixels
from fastload.verification.verifier import get_verifier

_INTERPOLATION_MODES_BY_FILTER = {BILINEAR: "bilinear", BICUBIC: "bicubic"}
_BLURS_BEFORE_SELF_TEST = 16  # a self-test costs as much as several torch blurs
_MAX_TRACKED_SETTINGS = 4096
_MAX_KERNEL_WEIGHTS = 25 * 25  # above this, so many sums are near a rounding tie that torch may be faster
_blur_counts: Counter[Hashable] = Counter()  # keyed by the settings that select torch's kernel


class TorchOperation(ImageOperation):
    """An operation whose subclasses define `run_reference` instead of `run_pillow`."""

    __slots__ = ()
    reference_library = "torch"

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return to_image(self.run_reference(to_pixels(image)))


def _copy_to_tensor(pixels: np.ndarray, is_interleaved: bool) -> torch.Tensor:
    """Copies `pixels`, because torch supports neither negative strides nor read-only memory."""
    channels, height, width = pixels.shape
    copy: np.ndarray
    if is_interleaved:
        copy = np.empty((height, width, channels), np.uint8).transpose(2, 0, 1)
    else:
        copy = np.empty(pixels.shape, np.uint8)
    native.copy_into(pixels, copy)
    return torch.from_numpy(copy)


@functools.lru_cache(maxsize=16)
def _create_int16_pass(input_size: int, output_size: int, filter: int) -> ResamplePass | None:
    """Returns a pass with torch's int16 weights, or None if the rounding of a weight is ambiguous."""
    if input_size == output_size:
        return ResamplePass(output_size)
    taps = native.taps(input_size, 0, input_size, output_size, filter, True)
    return ResamplePass(output_size, taps) if taps else None


@dataclass(frozen=True, slots=True)
class TensorResizeOp(ResampleOp, TorchOperation):
    """Resizes as `interpolate(antialias=True)` does, with the bilinear or the bicubic filter."""

    name = "tensor_resize"

    def run_reference(self, pixels: np.ndarray) -> np.ndarray:
        hwc_pixels = _copy_to_tensor(pixels, is_interleaved=True).permute(1, 2, 0)  # torch's fastest layout
        size, mode = (self.height, self.width), _INTERPOLATION_MODES_BY_FILTER[self.filter]
        resized = functional.interpolate(
            hwc_pixels[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True
        )
        return resized[0].numpy()

    def plan_passes(self, shape: ImageShape) -> PlannedResizeOp:
        vertical_pass, horizontal_pass = self._create_passes(shape)
        assert vertical_pass and horizontal_pass, "plan_passes requires can_run_natively(shape)"
        return PlannedResizeOp(self.name, vertical_pass, horizontal_pass, is_vertical_first=False)

    def _create_passes(self, shape: ImageShape) -> tuple[ResamplePass | None, ResamplePass | None]:
        return _create_int16_pass(shape[1], self.height, self.filter), _create_int16_pass(
            shape[2], self.width, self.filter
        )

    def is_supported(self, shape: ImageShape) -> bool:
        return all(self._create_passes(shape))

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        height, width = rng.integers(2, 160, 2).tolist()
        return TensorResizeOp(height, width, self.filter)

    def get_variant_key(self) -> Hashable:
        return self.name, self.filter

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [
            cls(*size, resample_filter)
            for size in ((37, 19), (13, 61), (59, 5))
            for resample_filter in _INTERPOLATION_MODES_BY_FILTER
        ]


@dataclass(frozen=True, slots=True)
class TensorBlurOp(TorchOperation):
    """Blurs as torchvision does: it pads by reflection, convolves in float32, and rounds.

    `horizontal_weights` and `vertical_weights` each hold an odd number of float32 values that sum to one,
    with a radius smaller than the image's side. `is_interleaved` is whether the input tensor was
    channels-last, which affects torch's choice of kernel.
    """

    name, drops_info = "tensor_blur", True
    horizontal_weights: bytes
    vertical_weights: bytes
    is_interleaved: bool

    def run_reference(self, pixels: np.ndarray) -> np.ndarray:
        horizontal, vertical = (
            torch.from_numpy(np.frombuffer(weight_bytes, np.float32).copy())
            for weight_bytes in (self.horizontal_weights, self.vertical_weights)
        )
        weights = (vertical[:, None] * horizontal).expand(len(pixels), 1, -1, -1)
        padding = 2 * [len(horizontal) // 2] + 2 * [len(vertical) // 2]
        padded = functional.pad(
            _copy_to_tensor(pixels, self.is_interleaved)[None].float(), padding, "reflect"
        )
        with torch.autocast("cpu", enabled=False):
            return functional.conv2d(padded, weights, groups=len(pixels))[0].round_().byte().numpy()

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        out = np.empty(pixels.shape, np.uint8)
        native.convolve(pixels, out, self.vertical_weights, self.horizontal_weights)
        return out

    def get_gpu_instruction(self, shape: ImageShape) -> None:
        return None

    def can_run_natively(self, shape: ImageShape) -> bool:
        """Runs one self-test for each frequent combination of the settings that select torch's kernel."""
        kernel_sizes = len(self.horizontal_weights) // 4, len(self.vertical_weights) // 4
        if (
            not native.IS_COMPILED
            or max(shape) > MAX_COORDINATE_PIXELS
            or kernel_sizes[0] * kernel_sizes[1] > _MAX_KERNEL_WEIGHTS
        ):
            return False
        if shape[0] == 1 or 1 in kernel_sizes:  # torch may use a matrix product, with another summation order
            return False
        settings = (
            shape,
            kernel_sizes,
            self.is_interleaved,
            torch.get_num_threads(),
            torch.backends.mkldnn.enabled,
        )
        if len(_blur_counts) >= _MAX_TRACKED_SETTINGS:
            _blur_counts.clear()
        _blur_counts[settings] += 1
        if _blur_counts[settings] <= _BLURS_BEFORE_SELF_TEST:
            return False
        if self.get_verifier(shape[0]).failure_reason:
            return False
        verifier = get_verifier(f"native {self.name}", (self.reference_library,), settings)
        return verifier.passes_self_test(
            lambda: _has_torch_summation_order(shape, kernel_sizes, self.is_interleaved)
        )

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(_create_balanced_weights(5), _create_balanced_weights(3), is_interleaved=True)]


def _create_balanced_weights(kernel_size: int) -> bytes:
    """Returns non-uniform weights whose even-indexed and odd-indexed halves each sum to 0.5."""
    weights: np.ndarray = make_test_pixels(1, 1, kernel_size).ravel() + 50.0
    for half in (weights[::2], weights[1::2]):
        half /= 2 * half.sum()
    return weights.astype(np.float32).tobytes()


def _has_torch_summation_order(
    shape: ImageShape, kernel_sizes: tuple[int, int], is_interleaved: bool
) -> bool:
    """Returns whether the native blur matches torch's on noise and on an image of rounding ties.

    In the second image every exact sum is 127.5, so only the summation order decides the result. Its noise
    alternates in sign along a row or a column, and the balanced weights cancel it.
    """
    channels, height, width = shape
    rows, columns = np.ogrid[:height, :width]
    row_noise, column_noise = (
        make_test_pixels(channels, height, 1) // 4,
        make_test_pixels(channels, 1, width) // 4,
    )
    ties = 127 + columns % 2 + row_noise * (-1) ** columns + column_noise * (-1) ** rows
    blur = TensorBlurOp(
        _create_balanced_weights(kernel_sizes[0]), _create_balanced_weights(kernel_sizes[1]), is_interleaved
    )
    return all(
        np.array_equal(blur.run_native(pixels), blur.run_reference(pixels))
        for pixels in (ties.astype(np.uint8), make_test_pixels(*shape))
    )
