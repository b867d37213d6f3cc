"""Operations that move pixels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fastload.image import native
from fastload.image.ops.base import GpuInstruction, ImageOperation, ImageShape
from fastload.image.pixels import make_test_pixels, to_image, to_pixels
from fastload.verification.verifier import cache_library_probe, get_verifier

RESAMPLE_FILTERS = NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = range(6)  # Pillow's enum values
AFFINE_FILTERS = NEAREST, BILINEAR, BICUBIC
FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM = 0, 1
# For each `Image.Transpose` value: whether the axes are swapped, then the row step and the column step.
_TRANSPOSE_PARAMETERS = [(0, 1, -1), (0, -1, 1), (1, -1, 1), (0, -1, -1), (1, 1, -1), (1, 1, 1), (1, -1, -1)]
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")  # gpu/csrc/operations.h has the same order


def _get_fill_color(fill: tuple[int, ...], image: Image.Image) -> int | tuple[int, ...]:
    return fill[0] if image.mode == "L" else fill


def _generate_random_fill(rng: np.random.Generator) -> tuple[int, int, int]:
    red, green, blue = rng.bytes(3)
    return red, green, blue


def _pack_fill_color(fill: tuple[int, ...], shape: ImageShape) -> int:
    """Packs `fill` into the GPU's pixel format, with red in the lowest byte."""
    return fill[0] * 0x010101 if shape[0] == 1 else fill[0] | fill[1] << 8 | fill[2] << 16


@dataclass(frozen=True, slots=True)
class CropOp(ImageOperation):
    """Crops to a rectangle that lies inside the image."""

    name = "crop"
    is_copy_only = is_view = True
    top: int
    left: int
    height: int
    width: int

    @staticmethod
    def compute_bounding_crop(crops: Sequence["CropOp"]) -> "CropOp":
        """Returns the smallest crop that contains all of `crops`."""
        if len(crops) == 1:
            return crops[0]
        top, left = min(crop.top for crop in crops), min(crop.left for crop in crops)
        bottom = max(crop.top + crop.height for crop in crops)
        return CropOp(top, left, bottom - top, max(crop.left + crop.width for crop in crops) - left)

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape[0], self.height, self.width

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.crop((self.left, self.top, self.left + self.width, self.top + self.height))

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[:, self.top : self.top + self.height, self.left : self.left + self.width]

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(1, 2, 3, 4)]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        top, left = rng.integers(shape[1:]).tolist()
        return CropOp(top, left, *rng.integers(1, [shape[1] - top + 1, shape[2] - left + 1]).tolist())


@cache_library_probe("PIL")
def is_info_preserved_by_expand() -> bool:
    """Whether `ImageOps.expand` copies `info` to its result, as it does since Pillow 13.1."""
    image = Image.new("L", (1, 1))
    image.info["comment"] = b"self-test"
    return "comment" in ImageOps.expand(image, 1).info


@dataclass(frozen=True, slots=True)
class PadOp(ImageOperation):
    """Pads each side of the image."""

    name = "pad"
    is_copy_only = True
    left: int
    top: int
    right: int
    bottom: int
    mode: Any = "constant"  # or numpy's "edge", "reflect" or "symmetric"
    fill: tuple[int, int, int] = (0, 0, 0)  # a gray image uses the first value

    @property
    def drops_info(self) -> bool:  # type: ignore[override]
        return self.mode != "constant" or not is_info_preserved_by_expand()

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape[0], self.top + shape[1] + self.bottom, self.left + shape[2] + self.right

    def run_pillow(self, image: Image.Image) -> Image.Image:
        if self.mode != "constant":  # Pillow lacks these modes, so torchvision also uses numpy
            return to_image(self.run_native(to_pixels(image)))
        margins = self.left, self.top, self.right, self.bottom
        return ImageOps.expand(image, margins, _get_fill_color(self.fill, image))

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        channels, height, width = pixels.shape
        if self.mode != "constant":
            return np.pad(pixels, ((0, 0), (self.top, self.bottom), (self.left, self.right)), self.mode)
        padded = np.zeros(self.get_output_shape((channels, height, width)), np.uint8)
        if any(self.fill):
            for plane, level in zip(padded, self.fill, strict=False):
                plane.fill(level)
        native.copy_into(pixels, padded[:, self.top : self.top + height, self.left : self.left + width])
        return padded

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction | None:
        exceeds_image = max(self.top, self.bottom) >= shape[1] or max(self.left, self.right) >= shape[2]
        # numpy versions differ on repeated reflection
        if exceeds_image and self.mode in ("reflect", "symmetric"):
            return None
        mode = PADDING_MODES.index(self.mode)
        return (
            self.name,
            self.left,
            self.top,
            self.right,
            self.bottom,
            mode,
            _pack_fill_color(self.fill, shape),
        )

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(1, 2, 3, 4, mode, (5, 6, 7)) for mode in PADDING_MODES]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        left, top, right, bottom = rng.integers(9, size=4).tolist()
        return PadOp(left, top, right, bottom, str(rng.choice(PADDING_MODES)), _generate_random_fill(rng))


@dataclass(frozen=True, slots=True)
class TransposeOp(ImageOperation):
    """Flips the image, or rotates it by a multiple of 90 degrees. `method` is an `Image.Transpose`."""

    name = "flip"
    is_copy_only = is_view = True
    method: int

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return (shape[0], shape[2], shape[1]) if _TRANSPOSE_PARAMETERS[self.method][0] else shape

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.transpose(Image.Transpose(self.method))

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        swaps_axes, row_step, column_step = _TRANSPOSE_PARAMETERS[self.method]
        return (pixels.swapaxes(1, 2) if swaps_axes else pixels)[:, ::row_step, ::column_step]

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        return self.name, *_TRANSPOSE_PARAMETERS[self.method]

    def map_crop_to_input(self, crop: CropOp, height: int, width: int) -> tuple[CropOp, int, int]:
        """Maps `crop` of a `height` x `width` output to the input. Returns the crop and the input's size."""
        swaps_axes, row_step, column_step = _TRANSPOSE_PARAMETERS[self.method]
        top = crop.top if row_step == 1 else height - crop.top - crop.height
        left = crop.left if column_step == 1 else width - crop.left - crop.width
        if swaps_axes:
            return CropOp(left, top, crop.width, crop.height), width, height
        return CropOp(top, left, crop.height, crop.width), height, width

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(method) for method in range(len(_TRANSPOSE_PARAMETERS))]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        return TransposeOp(int(rng.integers(len(_TRANSPOSE_PARAMETERS))))


# Each rule takes (height, width, new height, new width), and returns whether the vertical pass is first.
_PASS_ORDER_RULES: tuple[Callable[[int, int, int, int], bool], ...] = (
    lambda h, w, new_h, new_w: h > new_h and h - new_h > 2 * (w - new_w),  # Pillow 13
    lambda h, w, new_h, new_w: h > new_h and h > 100 * w,  # Pillow 12.2
    lambda h, w, new_h, new_w: False,  # earlier versions, and Pillow-SIMD
)
# Sizes on both sides of each rule's thresholds.
_PASS_ORDER_PROBE_SIZES = [(30, 25, 20, 20), (31, 25, 20, 20), (21, 9, 20, 20), (9, 5, 20, 20)]  # Pillow 13's
_PASS_ORDER_PROBE_SIZES += [(400, 4, 390, 9), (401, 4, 390, 9)]  # Pillow 12.2's


@cache_library_probe("PIL")
def _detect_pass_order() -> int | None:
    """Returns the index of the installed Pillow's rule in `_PASS_ORDER_RULES`, or None if none matches.

    Each pass clips its output, so the order affects the result.
    """
    observed = []
    for height, width, new_height, new_width in _PASS_ORDER_PROBE_SIZES:
        image, size = to_image(make_test_pixels(1, height, width)), (new_width, new_height)
        horizontal_first = image.resize((new_width, height), BICUBIC).resize(size, BICUBIC)
        observed.append(image.resize(size, BICUBIC).tobytes() != horizontal_first.tobytes())
    predicted = [[rule(*sizes) for sizes in _PASS_ORDER_PROBE_SIZES] for rule in _PASS_ORDER_RULES]
    return predicted.index(observed) if observed in predicted else None


class ResamplePass(NamedTuple):
    """A resize along one axis. `taps` has the format of csrc/taps.h, or is empty for an identity pass."""

    output_size: int
    taps: bytes = b""

    def slice_output(self, start: int, line_count: int) -> tuple[int, int, "ResamplePass"]:
        """Restricts the pass to `line_count` output lines from `start`.

        Returns the first input line that they need, the number of input lines, and the pass for that input.
        """
        if not self.taps:
            return start, line_count, ResamplePass(line_count)
        taps = (
            np.frombuffer(self.taps, np.int32)
            .reshape(self.output_size, -1)[start : start + line_count]
            .copy()
        )
        first_line = int(taps[0, 0])
        taps[:, 0] -= first_line
        return (
            first_line,
            int((taps[:, 0] + np.maximum(taps[:, 1], 1)).max()),
            ResamplePass(line_count, taps.tobytes()),
        )


@dataclass(frozen=True)
class PlannedResizeOp(ImageOperation):
    """A resize with precomputed taps for one input size. It has only a native implementation."""

    name: str  # type: ignore[misc]  # the resize's name; this class is not in `OPERATIONS_BY_NAME`
    vertical_pass: ResamplePass
    horizontal_pass: ResamplePass
    is_vertical_first: bool

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape[0], self.vertical_pass.output_size, self.horizontal_pass.output_size

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        out = np.empty(
            (len(pixels), self.vertical_pass.output_size, self.horizontal_pass.output_size), np.uint8
        )
        native.resize(pixels, out, self.vertical_pass.taps, self.horizontal_pass.taps, self.is_vertical_first)
        return out

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        instruction: GpuInstruction = ()
        for is_vertical in (self.is_vertical_first, not self.is_vertical_first):
            line_count, taps = self.vertical_pass if is_vertical else self.horizontal_pass
            instruction += (
                ("blend", is_vertical, line_count, len(taps) // line_count // 4, taps) if taps else ()
            )
        return instruction

    def can_run_natively(self, shape: ImageShape) -> bool:
        return True

    def crop_output(self, crop: CropOp) -> tuple[CropOp, "PlannedResizeOp"]:
        """Returns the input region that `crop` of the output needs, and the resize from that region to
        `crop`.
        """
        top, height, vertical_pass = self.vertical_pass.slice_output(crop.top, crop.height)
        left, width, horizontal_pass = self.horizontal_pass.slice_output(crop.left, crop.width)
        return CropOp(top, left, height, width), PlannedResizeOp(
            self.name, vertical_pass, horizontal_pass, self.is_vertical_first
        )


@dataclass(frozen=True, slots=True)
class ResampleOp(ImageOperation):
    """Resizes with a horizontal and a vertical pass. Subclasses compute each library's weights."""

    height: int
    width: int
    filter: int

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape[0], self.height, self.width

    def plan_passes(self, shape: ImageShape) -> PlannedResizeOp:
        """Computes the taps for an input of `shape`, for which `can_run_natively` must be true."""
        raise NotImplementedError

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        return self.plan_passes(pixels.shape).run_native(pixels)

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction | None:
        return self.plan_passes(shape).get_gpu_instruction(shape) if self.can_run_natively(shape) else None

    def get_max_area(self, shape: ImageShape) -> int:
        return max(self.height * max(self.width, shape[2]), shape[1] * self.width)  # either pass may be first


@dataclass(frozen=True, slots=True)
class ResizeOp(ResampleOp):
    """Resizes as Pillow does."""

    name = "resize"
    box: tuple[float, float, float, float] | None = None  # the input region; None for the whole image

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.resize((self.width, self.height), self.filter, self.box)

    def plan_passes(self, shape: ImageShape) -> PlannedResizeOp:
        _, height, width = shape
        left, top, right, bottom = self.box or (0, 0, width, height)
        vertical_pass, horizontal_pass = (
            self._create_pass(height, top, bottom, self.height),
            self._create_pass(width, left, right, self.width),
        )
        return PlannedResizeOp(
            self.name, vertical_pass, horizontal_pass, self._is_vertical_first(height, width)
        )

    def _create_pass(self, input_size: int, start: float, end: float, output_size: int) -> ResamplePass:
        if start == 0 and end == input_size == output_size:
            return ResamplePass(output_size)
        return ResamplePass(output_size, native.taps(input_size, start, end, output_size, self.filter, False))

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction | None:
        _, height, width = shape
        # The CPU computes these taps, because the GPU's sine differs from libm's.
        if self.box or self.filter not in AFFINE_FILTERS:
            return ResampleOp.get_gpu_instruction(self, shape)
        if self.get_variant_key() is None:
            return None
        if self.filter == NEAREST:
            matrix = width / self.width, 0, 0, 0, height / self.height, 0
            return AffineOp.name, self.height, self.width, NEAREST, 0, *matrix
        return self.name, self.height, self.width, self.filter, self._is_vertical_first(height, width)

    def _is_vertical_first(self, height: int, width: int) -> bool:
        if self.filter == NEAREST:  # both orders give the same result, and the horizontal pass is slower
            return self.height < height
        return _PASS_ORDER_RULES[_detect_pass_order() or 0](height, width, self.height, self.width)

    def get_variant_key(self) -> Hashable | None:
        is_known = get_verifier("native resize", ("PIL",)).passes_self_test(
            lambda: _detect_pass_order() is not None
        )
        return (self.name, self.filter, self.box is None) if is_known else None

    def can_run_natively(self, shape: ImageShape) -> bool:
        # The box filter's equal weights rarely reveal a Pillow build with lower precision, but bilinear
        # weights do.
        has_full_precision = self.filter != BOX or ResizeOp(1, 1, BILINEAR).can_run_natively(shape)
        return has_full_precision and ImageOperation.can_run_natively(self, shape)

    def should_copy_input(self, shape: ImageShape) -> bool:
        return self.filter != NEAREST and self.box is None

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        sizes, boxes = ((37, 19), (13, 61)), (None, (20.3, 1.1, 45.7, 47), (0.5, 25, 48, 41.9))
        return [
            cls(*size, resample_filter, box)
            for size in sizes
            for resample_filter in RESAMPLE_FILTERS
            for box in boxes
        ]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        height, width = (2 ** rng.uniform(0, 8, 2)).astype(int).tolist()
        left, top, right, bottom = (
            (rng.uniform(0, 0.4, 4) + 0.6 * (np.arange(4) > 1)) * (2 * shape[:0:-1])
        ).tolist()
        return ResizeOp(height, width, self.filter, self.box and (left, top, right, bottom))


@dataclass(frozen=True, slots=True)
class AffineOp(ImageOperation):
    """Applies an affine transform.

    `matrix` maps output coordinates to input coordinates, which must all be within `MAX_COORDINATE_PIXELS`.
    """

    name = "affine"
    height: int
    width: int
    matrix: tuple[float, ...]
    filter: int
    fill: tuple[int, int, int]

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape[0], self.height, self.width

    def run_pillow(self, image: Image.Image) -> Image.Image:
        size, fill = (self.width, self.height), _get_fill_color(self.fill, image)
        return image.transform(size, Image.Transform.AFFINE, self.matrix, self.filter, fillcolor=fill)

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        shape = (len(pixels), self.height, self.width)
        return native.run_operation("affine", pixels, shape, *self.matrix, self.filter, *self.fill)

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        return (
            self.name,
            self.height,
            self.width,
            self.filter,
            _pack_fill_color(self.fill, shape),
            *self.matrix,
        )

    def get_variant_key(self) -> Hashable:
        return self.name, self.filter

    def should_copy_input(self, shape: ImageShape) -> bool:
        return self.filter != NEAREST and 2 * self.height * self.width >= shape[1] * shape[2]

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        matrices = (1, 0.2, 0, 0, 1, 0), (0.8, 0.6, -9.1, -0.6, 0.8, 14.3), (0.7, 0, 0.15, 0, 1.1, -3.3)
        return [
            cls(40, 50, matrix, resample_filter, (1, 2, 3))
            for matrix in matrices
            for resample_filter in AFFINE_FILTERS
        ]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        # Pillow has separate code for a matrix with no shear, so some terms keep their identity values.
        deviations = rng.uniform(-1, 1, 6) * (0.5, 0.7, shape[2] / 3, 0.7, 0.5, shape[1] / 3)
        matrix = deviations * (rng.random(6) < 0.5) + (1, 0, 0, 0, 1, 0)
        return AffineOp(shape[1], shape[2], tuple(matrix.tolist()), self.filter, _generate_random_fill(rng))
