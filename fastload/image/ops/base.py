"""The base class and the registry of image operations."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from fastload.image import native, wide_examples
from fastload.image.pixels import get_self_test_pixels, to_image, to_pixels
from fastload.verification.verifier import FastPathVerifier, get_verifier

ImageShape = tuple[int, int, int]  # channels, height and width
GpuInstruction = tuple[str | float | bytes, ...]  # opcode names, each followed by its numbers and tables

MAX_COORDINATE_PIXELS = 32_000  # beyond this, Pillow's affine transforms use different arithmetic
OPERATIONS_BY_NAME: dict[str, type["ImageOperation"]] = {}


class ImageOperation:
    """One step of an `ImagePlan`. It is immutable and its parameters are validated, so it cannot fail.

    A subclass defines `name` and `run_pillow`, or `run_reference` if `reference_library` is not Pillow. By
    default, the C extension and the GPU run their function called `name`, with the dataclass fields as
    arguments.
    """

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]  # a dataclass lists its fields here
    name: ClassVar[str]
    reference_library: ClassVar[str] = "PIL"  # the module that defines its result
    supported_channel_counts: ClassVar[tuple[int, ...]] = (1, 3)  # of the input
    is_copy_only: ClassVar[bool] = False  # it has no arithmetic, so it cannot round differently from Pillow
    is_view: ClassVar[bool] = False  # the result needs no new memory
    drops_info: ClassVar[bool] = False  # torchvision's result has an empty `Image.info`
    dependencies: ClassVar[tuple["ImageOperation", ...]] = ()  # operations whose arithmetic it uses on RGB

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPERATIONS_BY_NAME[cls.name] = cls

    def __reduce__(self) -> tuple[type["ImageOperation"], tuple[float, ...]]:
        return type(self), self._get_field_values()  # several times faster than default dataclass pickling

    def _get_field_values(self) -> tuple[float, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    @classmethod
    def create_examples(cls, channel_count: int) -> Sequence["ImageOperation"]:
        """Returns instances of every variant for the self-tests, which run them on a 48 x 48 image."""
        return [cls()]

    def randomize_parameters(self, shape: ImageShape, rng: np.random.Generator) -> "ImageOperation":
        """Returns an instance of the same variant with random parameters, valid for an image of `shape`."""
        return self

    def generate_wide_examples(self, channel_count: int) -> Iterator[tuple["ImageOperation", np.ndarray]]:
        """Yields the operations and images of this variant's wide self-test."""
        rng = np.random.default_rng(0)
        for pixels in wide_examples.generate_images(channel_count):
            yield self.randomize_parameters(pixels.shape, rng), pixels

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        return shape

    def run_pillow(self, image: Image.Image) -> Image.Image:
        """Returns the result of `reference_library` for `image`."""
        raise NotImplementedError

    def run_reference(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the result of `reference_library` for (C, H, W) `pixels`, which defines the operation."""
        return to_pixels(self.run_pillow(to_image(pixels)))

    def run_native(self, pixels: np.ndarray) -> np.ndarray:
        """Runs the native implementation. It does not modify `pixels`, and may return a view of it."""
        return native.run_operation(
            self.name, pixels, self.get_output_shape(pixels.shape), *self._get_field_values()
        )

    def get_gpu_instruction(self, shape: ImageShape) -> GpuInstruction | None:
        """Returns the GPU instruction for an input of `shape`, or None if the CPU must process the image."""
        return self.name, *self._get_field_values()

    def get_variant_key(self) -> Hashable | None:
        """Returns a key shared by operations with the same native arithmetic, or None if there is none."""
        return self.name

    def get_max_area(self, shape: ImageShape) -> int:
        """Returns the pixel count of the largest intermediate or final image for an input of `shape`."""
        _, height, width = self.get_output_shape(shape)
        return height * width

    def should_copy_input(self, shape: ImageShape) -> bool:
        """Returns whether running natively saves more time than copying the input out of Pillow costs."""
        return not self.is_copy_only

    def can_run_natively(self, shape: ImageShape) -> bool:
        """Returns whether a native implementation supports `shape` and matches the installed library.

        It may not match Pillow-SIMD, for example.
        """
        if not native.IS_COMPILED or max(shape) > MAX_COORDINATE_PIXELS or self.get_variant_key() is None:
            return False
        if not self.is_supported(shape):
            return False
        if (
            self.dependencies
            and shape[0] == 3
            and not all(dependency.can_run_natively(shape) for dependency in self.dependencies)
        ):
            return False
        verifier = self.get_verifier(shape[0])
        return verifier.is_verified or verifier.passes_self_test(
            functools.partial(self._passes_quick_test, shape[0]),
            functools.partial(self._passes_wide_test, shape[0]),
        )

    def get_verifier(self, channel_count: int) -> FastPathVerifier:
        """Returns the verifier of this variant's native implementation for `channel_count` channels."""
        return get_verifier(
            f"native {self.name}", (self.reference_library,), (self.get_variant_key(), channel_count)
        )

    def _passes_quick_test(self, channel_count: int) -> bool:
        pixels = get_self_test_pixels()[:channel_count]
        examples = [
            example
            for example in self.create_examples(channel_count)
            if example.get_variant_key() == self.get_variant_key()
        ]
        assert examples, "every variant needs an example"
        return all(
            np.array_equal(example.run_native(pixels), example.run_reference(pixels)) for example in examples
        )

    def _passes_wide_test(self, channel_count: int) -> bool:
        return all(
            np.array_equal(operation.run_native(pixels), operation.run_reference(pixels))
            for operation, pixels in self.generate_wide_examples(channel_count)
            if operation.is_supported(pixels.shape)
        )

    def is_supported(self, shape: ImageShape) -> bool:
        """Returns whether the native implementation supports these parameters on an input of `shape`."""
        return True
