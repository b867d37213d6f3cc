"""Describes the work for one image as plain data: a source, and operations with fixed parameters."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastload.cache.store import compute_key
from fastload.image.jpeg.header import JpegHeader
from fastload.image.ops.base import ImageOperation, ImageShape
from fastload.image.ops.color import GrayscaleOp, ToRgbOp, is_grayscale_position_independent
from fastload.image.ops.geometry import CropOp, TransposeOp
from fastload.image.pixels import copy_pixels
from fastload.image.png import ParsedPng
from fastload.metrics.call_site_profile import PLAN_REQUEST_RECORDER


@dataclass(eq=False, slots=True)
class ImageSource:
    """The input of a plan: a JPEG or PNG that Pillow decodes without error, or immutable (C, H, W) pixels.

    Plans with the same `ImageSource` object share one decode.
    """

    pixels: np.ndarray | None
    data: bytes = b""
    header: JpegHeader | None = None  # set for a JPEG
    png: ParsedPng | None = None  # `pixels` is also set if the PNG was decoded to validate it
    _cache_key: bytes = b""
    # Intermediate results, keyed by the operations that produced them.
    checkpoints: "dict[tuple[ImageOperation, ...], ImageSource] | None" = None
    # Weak references to the lazy values that use this source.
    lazy_value_refs: "list[Callable[[], Any]]" = field(default_factory=list)
    was_read: bool = False  # whether a call needed the pixels immediately
    is_new_to_cache: bool = False  # whether the decode cache first saw the file through this source

    @property
    def shape(self) -> ImageShape:
        if header := self.header:
            return header.component_count, header.height, header.width
        if png := self.png:
            return len(png.mode), png.height, png.width
        assert self.pixels is not None
        return self.pixels.shape

    @property
    def cache_key(self) -> bytes:
        """The decode cache key. It names no decoder, since all of fastload's give the same pixels."""
        self._cache_key = self._cache_key or compute_key(self.data, b"Plan")
        return self._cache_key


class ImagePlan(NamedTuple):
    """Describes an RGB or L image of `shape`. It holds no closure or RNG, so any process can run it."""

    source: ImageSource
    operations: tuple[ImageOperation, ...]
    shape: ImageShape

    @classmethod
    def from_jpeg(cls, data: bytes, header: JpegHeader) -> "ImagePlan":
        return cls(ImageSource(None, data, header), (), (header.component_count, header.height, header.width))

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "ImagePlan":
        return cls(ImageSource(pixels), (), pixels.shape)

    def append_operation(self, operation: ImageOperation) -> "ImagePlan":
        if PLAN_REQUEST_RECORDER.remaining_count:
            PLAN_REQUEST_RECORDER.record_request(operation.name, math.prod(self.shape))
        return ImagePlan(self.source, (*self.operations, operation), operation.get_output_shape(self.shape))

    def with_channels(self, channels: int) -> "ImagePlan":
        return (
            self
            if channels == self.shape[0]
            else self.append_operation(GrayscaleOp() if channels == 1 else ToRgbOp())
        )

    def find_common_prefix(self, other: "ImagePlan") -> tuple[ImageOperation, ...]:
        """Returns the leading operations that this plan and `other` have in common."""
        are_equal = [*map(operator.eq, self.operations, other.operations), False]
        return self.operations[: are_equal.index(False)]

    def save_checkpoint(self, pixels: np.ndarray) -> None:
        """Stores a copy of this plan's result, `pixels`, for plans that start with the same operations."""
        if self.source.checkpoints is None:
            self.source.checkpoints = {}
        self.source.checkpoints[self.operations] = ImageSource(copy_pixels(pixels))

    def resume_from_checkpoint(self) -> "ImagePlan":
        """Returns an equivalent plan that starts from the checkpoint of the longest prefix, if any."""
        if checkpoints := self.source.checkpoints:
            for prefix_length in range(len(self.operations), -1, -1):
                if checkpoint := checkpoints.get(self.operations[:prefix_length]):
                    return ImagePlan(checkpoint, self.operations[prefix_length:], self.shape)
        return self

    @property
    def is_computed(self) -> bool:
        source, operations, _ = self.resume_from_checkpoint()
        return source.pixels is not None and not operations

    def with_crop(self, top: int, left: int, height: int, width: int) -> "ImagePlan":
        """Returns a plan with a crop inserted as early as possible, to minimize decoding and other work."""
        channels, old_height, old_width = self.shape
        operations, index, crop = self.operations, len(self.operations), CropOp(top, left, height, width)
        if (height, width) == (old_height, old_width):
            return self
        while index:
            previous_operation = operations[index - 1]
            if type(previous_operation) is TransposeOp:
                crop, old_height, old_width = previous_operation.map_crop_to_input(
                    crop, old_height, old_width
                )
            elif type(previous_operation) is not ToRgbOp and not (
                type(previous_operation) is GrayscaleOp and is_grayscale_position_independent()
            ):
                break
            index -= 1
        prefix = operations[:index]
        if prefix and type(outer_crop := prefix[-1]) is CropOp:
            prefix, crop = (
                prefix[:-1],
                CropOp(outer_crop.top + crop.top, outer_crop.left + crop.left, crop.height, crop.width),
            )
        return ImagePlan(self.source, (*prefix, crop, *operations[index:]), (channels, height, width))
