"""Operations that change pixel values without moving pixels."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fastload.image import native, wide_examples
from fastload.image.ops.base import GpuInstruction, ImageOperation, ImageShape
from fastload.image.pixels import get_self_test_pixels, to_image
from fastload.verification.verifier import cache_library_probe, get_verifier

MAX_ENHANCE_FACTOR, MAX_BLUR_SIGMA = 1e6, 1e3  # larger values overflow the native arithmetic


@dataclass(frozen=True, slots=True)
class GrayscaleOp(ImageOperation):
    """Converts RGB to gray with Pillow's weights. The result differs from a JPEG's luma channel."""

    name, supported_channel_counts = "grey", (3,)

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return 1, shape[1], shape[2]

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.convert("L")

    def generate_wide_examples(self, channel_count: int) -> Iterator[tuple[ImageOperation, np.ndarray]]:
        yield from ImageOperation.generate_wide_examples(self, channel_count)
        yield from ((self, pixels) for pixels in wide_examples.generate_color_cube())

    def should_copy_input(self, shape: ImageShape) -> bool:
        return False


@cache_library_probe("PIL")
def is_grayscale_position_independent() -> bool:
    """Returns whether a crop commutes with `GrayscaleOp`. Pillow-SIMD rounds row ends differently."""
    square, column = to_image(get_self_test_pixels()), to_image(get_self_test_pixels().reshape(3, -1, 1))
    return GrayscaleOp().run_pillow(square).tobytes() == GrayscaleOp().run_pillow(column).tobytes()


@dataclass(frozen=True, slots=True)
class ToRgbOp(ImageOperation):
    """Converts gray to RGB."""

    name, supported_channel_counts = "to_rgb", (1,)
    is_copy_only = is_view = drops_info = True

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return 3, shape[1], shape[2]

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.convert("RGB")

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        return np.broadcast_to(pixels, (3, *pixels.shape[1:]))

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        return ()  # the GPU already stores gray in all three channels


@cache_library_probe("PIL")
def _detect_blend_bias() -> float:
    """Returns what `Image.blend` adds before it truncates: 0.5 since Pillow 13.1, and 0 before."""
    blended = Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75)
    return 0.5 if blended.getpixel((0, 0)) else 0.0


@dataclass(frozen=True, slots=True)
class EnhanceOp(ImageOperation):
    """Blends the image with a baseline image. A `factor` of 0 gives the baseline, and 1 the input."""

    enhancer_type: ClassVar[Any]
    factor: float

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(0.3), cls(1.7)]  # these put many products close to an integer

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        return type(self)(round(rng.uniform(0, 2.5), int(rng.choice([1, 15]))))

    def run_pillow(self, image: Image.Image) -> Image.Image:
        enhanced: Image.Image = self.enhancer_type(image).enhance(self.factor)
        return enhanced

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        return native.run_operation(self.name, pixels, pixels.shape, self.factor, _detect_blend_bias())

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        return self.name, self.factor, _detect_blend_bias()


class BrightnessOp(EnhanceOp):
    """Blends with black."""

    __slots__ = ()
    name, enhancer_type, drops_info = "brightness", ImageEnhance.Brightness, True


class ContrastOp(EnhanceOp):
    """Blends with the image's mean gray level."""

    __slots__ = ()
    name, enhancer_type, drops_info, dependencies = "contrast", ImageEnhance.Contrast, True, (GrayscaleOp(),)


class SaturationOp(EnhanceOp):
    """Blends with the grayscale image."""

    __slots__ = ()
    name, enhancer_type = "saturation", ImageEnhance.Color
    supported_channel_counts, dependencies = (3,), (GrayscaleOp(),)


class SharpnessOp(EnhanceOp):
    """Blends with the smoothed image."""

    __slots__ = ()
    name, enhancer_type = "sharpness", ImageEnhance.Sharpness


@dataclass(frozen=True, slots=True)
class HueOp(ImageOperation):
    """Rotates the hue by `shift` in 8-bit HSV, where 256 is a full rotation."""

    name, supported_channel_counts, drops_info = "hue", (3,), True
    shift: int

    @classmethod
    def from_hue_factor(cls, hue_factor: float) -> "HueOp":
        """Converts `hue_factor` to a shift, with torchvision's rounding."""
        return cls(int(hue_factor * 255) % 256)

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(85), cls(223)]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        return HueOp(int(rng.integers(256)))

    def generate_wide_examples(self, channel_count: int) -> Iterator[tuple[ImageOperation, np.ndarray]]:
        yield from ImageOperation.generate_wide_examples(self, channel_count)
        for index, pixels in enumerate(wide_examples.generate_color_cube()):
            yield HueOp(37 * index % 256), pixels

    def run_pillow(self, image: Image.Image) -> Image.Image:
        levels = list(range(256))
        shifted_levels = levels[self.shift :] + levels[: self.shift]
        return image.convert("HSV").point(shifted_levels + 2 * levels).convert("RGB")


@dataclass(frozen=True, slots=True)
class LookupOp(ImageOperation):
    """Maps each level through `tables`, which has 256 levels per channel. Solarize and posterize use it."""

    name = "look_up"
    tables: bytes

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(bytes(reversed(range(256))) * channel_count)]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        return LookupOp(rng.bytes(256 * shape[0]))

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.point(list(self.tables))

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        out = np.empty(pixels.shape, np.uint8)
        native.apply_lookup_tables(pixels, self.tables, out)
        return out

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction:
        return self.name, (self.tables * 3)[: 3 * 256]


# Each is a channel's (minimum, maximum). The two known formulas give different tables for all of them.
_AUTOCONTRAST_RANGES = ((0, 25), (1, 251), (7, 202), (33, 128), (90, 161), (201, 214))


@cache_library_probe("PIL")
def _detect_integer_autocontrast() -> bool | None:
    """Returns whether `ImageOps.autocontrast` divides integers, as since Pillow 13.1, or scales by a float.

    Returns None if its tables match neither formula.
    """
    matches_integer = matches_float = True
    for low, high in _AUTOCONTRAST_RANGES:
        levels, scale = np.arange(low, high + 1), 255 / (high - low)
        image = Image.frombytes("L", (len(levels), 1), bytes(range(low, high + 1)))
        table = np.frombuffer(ImageOps.autocontrast(image).tobytes(), np.uint8)
        matches_integer &= np.array_equal(table, (levels - low) * 255 // (high - low))
        matches_float &= np.array_equal(table, (levels * scale - low * scale).astype(int))
    return None if matches_integer == matches_float else matches_integer


@dataclass(frozen=True, slots=True)
class AutocontrastOp(ImageOperation):
    """Stretches each channel to the full range."""

    name = "autocontrast"

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return ImageOps.autocontrast(image)

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        return native.run_operation(self.name, pixels, pixels.shape, bool(_detect_integer_autocontrast()))

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction | None:
        return None if self.get_variant_key() is None else (self.name, bool(_detect_integer_autocontrast()))

    def get_variant_key(self) -> Hashable | None:
        verifier = get_verifier("native autocontrast", ("PIL",))
        is_known = verifier.passes_self_test(lambda: _detect_integer_autocontrast() is not None)
        return self.name if is_known else None

    def generate_wide_examples(self, channel_count: int) -> Iterator[tuple[ImageOperation, np.ndarray]]:
        yield from ImageOperation.generate_wide_examples(self, channel_count)
        yield from ((self, pixels) for pixels in wide_examples.generate_level_ranges(channel_count))


@dataclass(frozen=True, slots=True)
class EqualizeOp(ImageOperation):
    """Flattens each channel's histogram."""

    name = "equalize"

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return ImageOps.equalize(image)


@dataclass(frozen=True, slots=True)
class GaussianBlurOp(ImageOperation):
    """Blurs as Pillow does, with three box filter passes along each axis."""

    name = "gaussian_blur"
    sigma_x: float
    sigma_y: float

    @classmethod
    def create_examples(cls, channel_count: int) -> list[ImageOperation]:
        return [cls(0.3, 1.9), cls(4.1, 0.77)]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> ImageOperation:
        return GaussianBlurOp(*(2 ** rng.uniform(-4, 4, 2)).tolist())

    def run_pillow(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur((self.sigma_x, self.sigma_y)))

    def get_variant_key(self) -> Hashable | None:
        # Pillow-SIMD differs when exactly one sigma is zero.
        return self.name if bool(self.sigma_x) == bool(self.sigma_y) else None
