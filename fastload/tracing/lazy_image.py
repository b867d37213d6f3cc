"""Lazy images: instances of the usual Pillow classes that lack only their pixel store.

Any access to the pixel store materializes the image, which is a regular image from then on.
"""

import functools
import io
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from fastload.image import native
from fastload.image.cpu_backend import WorkItem
from fastload.image.ops.base import ImageOperation
from fastload.image.pixels import MODES_BY_CHANNEL_COUNT, copy_pixels, get_image_shape, to_image, to_pixels
from fastload.image.plan import ImagePlan
from fastload.metrics.counters import CpuDecodeReason, MaterializationReason
from fastload.system import patch_registry
from fastload.system.compat import pillow_private
from fastload.system.compat.pillow_private import CORE_IMAGE_ATTRIBUTE, ImageInfo
from fastload.system.monkeypatch import AttributePatch
from fastload.tracing import image_files
from fastload.tracing.trace import LAZY_ATTRIBUTE, BatchTrace, LazyValue, call_without_tracing

_SMALL_IMAGE_PIXELS = 128 * 128  # copying such an image costs less than a call to Pillow


class LazyImage(LazyValue):
    """The LazyValue of one Pillow image, which holds its ImagePlan."""

    __slots__ = ("_image_ref", "_pixel_access_ref", "pixel_store", "plan")

    def __init__(self, trace: BatchTrace, plan: ImagePlan, image: Image.Image) -> None:
        super().__init__(trace, [plan])
        self.plan = plan
        self._image_ref = weakref.ref(image)
        self._pixel_access_ref: weakref.ref[LazyPixelAccess] | None = None
        self.pixel_store: Any = None
        vars(image)[LAZY_ATTRIBUTE] = self

    @property
    def is_pending(self) -> bool:
        image = self._image_ref()  # `close` or an in-place edit replaces the store without reading it
        is_needed = (
            image is None
            or CORE_IMAGE_ATTRIBUTE not in vars(image)
            or bool(self._pixel_access_ref and self._pixel_access_ref())
        )
        return self.pixel_store is None and is_needed

    def get_pixel_access(self) -> "LazyPixelAccess":
        """Returns an accessor for these pixels that stays valid if the image is closed or replaced."""
        access = (self._pixel_access_ref and self._pixel_access_ref()) or LazyPixelAccess(self)
        self._pixel_access_ref = weakref.ref(access)
        return access

    def get_plans(self) -> list[ImagePlan]:
        return [self.plan]

    def replace_plans(self, plans: Iterator[ImagePlan]) -> None:
        self.plan = next(plans)

    def get_field_key(self) -> Hashable:
        return bool(self.plan.operations)  # a sample may hold both the decoded image and a transformed one

    def to_bytes(self) -> bytes:
        """Returns the result of `tobytes` with a single write. The image stays lazy."""
        channels, height, width = self.plan.shape

        def as_pixels(memory: bytes | memoryview) -> np.ndarray:
            return np.frombuffer(memory, np.uint8).reshape(height, width, channels).transpose(2, 0, 1)

        file = io.BytesIO(bytes(channels * height * width))  # `getvalue` returns this buffer without a copy
        work_item = WorkItem(self.plan, lambda pixels: native.copy_into(pixels, as_pixels(file.getbuffer())))
        self.trace.compute_pixels(self, [work_item], is_last_use=True)
        self.trace.cost_model.record_materialization()
        (self.trace.counters.native if native.IS_COMPILED else self.trace.counters.pillow)["to_bytes"] += 1
        self.trace.patch_tensors()  # a pixel array is usually converted to a tensor next
        data = file.getvalue()
        if not self.plan.is_computed:
            # The source is a copy, because `torch.from_numpy` and `torch.frombuffer` can write to `data`.
            self.plan = ImagePlan.from_pixels(copy_pixels(as_pixels(data)))
        return data

    def create_work_items(self) -> list[WorkItem]:
        return [WorkItem(self.plan, self._set_pixels)]

    def _set_pixels(self, pixels: np.ndarray) -> None:
        self.pixel_store = to_image(pixels).im
        self.detach_from_trace()

    def detach_from_trace(self) -> None:
        if (image := self._image_ref()) is not None:
            vars(image).setdefault(CORE_IMAGE_ATTRIBUTE, self.pixel_store)
            vars(image).pop(LAZY_ATTRIBUTE, None)


class _PixelStoreDescriptor:
    """A non-data descriptor on `Image`, which materializes an image that has no pixel store attribute."""

    def __get__(self, image: Image.Image | None, owner: type | None = None) -> object:
        if image is None:
            return self
        if (lazy := vars(image).get(LAZY_ATTRIBUTE)) is not None:
            lazy.trace.materialize_value(
                lazy, _find_outermost_pillow_call(), MaterializationReason.UNKNOWN_CALL
            )
            vars(image).setdefault(CORE_IMAGE_ATTRIBUTE, lazy.pixel_store)
        try:
            return vars(image)[CORE_IMAGE_ATTRIBUTE]
        except KeyError:
            raise AttributeError(
                f"{type(image).__name__!r} object has no attribute {CORE_IMAGE_ATTRIBUTE!r}"
            ) from None


patch_registry.IMAGE_PATCHES.register_replacement(
    f"PIL.Image:Image.{CORE_IMAGE_ATTRIBUTE}", AttributePatch, lambda _: _PixelStoreDescriptor()
)


def _find_outermost_pillow_call() -> str:
    """Returns the name of the Pillow function that the user called, for the report."""
    # A descriptor is not told who reads it, so only the stack has the name. It is used only as a label.
    frame: FrameType | None = sys._getframe(2)
    name, internal_modules = "Image.im", ("fastload.tracing", "fastload.system.monkeypatch")
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(("PIL.", *internal_modules)):
        if module.startswith("PIL."):
            function = frame.f_code.co_qualname
            name = function if "." in function else f"{module.removeprefix('PIL.')}.{function}"
        frame = frame.f_back
    return name


class LazyPixelAccess:
    """The result of `load()` on a lazy image. Most callers discard it, so it materializes on first use."""

    def __init__(self, lazy: LazyImage) -> None:
        self._lazy = lazy

    @functools.cached_property
    def _real_access(self) -> Any:
        self._lazy.trace.materialize_value(self._lazy, "Image.load", MaterializationReason.UNKNOWN_CALL)
        return self._lazy.pixel_store.pixel_access(False)

    def __getitem__(self, xy: tuple[int, int]) -> object:
        return self._real_access[xy]

    def __setitem__(self, xy: tuple[int, int], color: object) -> None:
        self._real_access[xy] = color


def get_lazy_image(image: object) -> LazyImage | None:
    """Returns the LazyImage of `image`, or None if it is not a lazy image."""
    if not isinstance(image, Image.Image) or CORE_IMAGE_ATTRIBUTE in (attributes := vars(image)):
        return None
    return attributes.get(LAZY_ATTRIBUTE)


def create_lazy_image(trace: BatchTrace, plan: ImagePlan, info: ImageInfo) -> Image.Image:
    channels, height, width = plan.shape
    image = pillow_private.create_image_without_core(MODES_BY_CHANNEL_COUNT[channels], (width, height), info)
    LazyImage(trace, plan, image)
    return image


def get_plan(trace: BatchTrace, image: Image.Image) -> ImagePlan | None:
    """Returns the plan of `image`, or None for a real image. Like Pillow's methods, it loads a file first."""
    if image_files.can_read_image(image):
        image.load()
    lazy = get_lazy_image(image)
    return lazy.plan if lazy is not None and lazy.trace is trace else None


def can_copy_image(image: Image.Image) -> bool:
    """Returns whether a copy of the real `image` can be a plan's source. It loads a file to get its mode."""
    if not type(image).__module__.startswith("PIL.") or "load" in vars(image) or "tobytes" in vars(image):
        return False
    if type(image) is not Image.Image:
        image.load()
    return image.mode in ("RGB", "L") and 0 not in image.size


def create_plan_from_copy(
    trace: BatchTrace, image: Image.Image, operations: Sequence[ImageOperation] = ()
) -> ImagePlan:
    """Returns a plan that applies `operations` to a copy of the real `image`, which the user may modify
    later.

    Pillow runs the leading operations eagerly, until one is worth the copy. A small crop therefore copies
    only the cropped pixels.
    """
    remaining = list(operations)
    while (
        remaining
        and image.width * image.height > _SMALL_IMAGE_PIXELS
        and not should_copy_image(remaining[0], image)
    ):
        trace.counters.pillow[remaining[0].name] += 1
        image = call_without_tracing(remaining.pop(0).run_pillow, image)
    return functools.reduce(
        ImagePlan.append_operation, remaining, trace.register_source(ImagePlan.from_pixels(to_pixels(image)))
    )


def should_copy_image(operation: ImageOperation, image: Image.Image) -> bool:
    shape = get_image_shape(image)
    return operation.should_copy_input(shape) and call_without_tracing(operation.can_run_natively, shape)


def can_load_safely(trace: BatchTrace, image: Image.Image) -> bool:
    """Returns whether reading the pixels of `image` is guaranteed not to raise."""
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        return load_file_lazily(trace, image) is None
    return (
        get_lazy_image(image) is not None
        or type(vars(image).get(CORE_IMAGE_ATTRIBUTE)) is pillow_private.CORE_IMAGE_TYPE
    )


def load_file_lazily(trace: BatchTrace, image: ImageFile.ImageFile) -> MaterializationReason | None:
    """Loads the opened `image`, lazily if possible. Returns None, or the reason why Pillow must decode it."""
    if isinstance(
        pixels := call_without_tracing(image_files.read_image, image, trace.cpu_backend, trace.counters),
        MaterializationReason,
    ):
        return pixels
    if isinstance(pixels, ImagePlan):
        plan = trace.register_source(pixels)
        pillow_private.mark_as_loaded(image)
        LazyImage(trace, plan, image)
    else:
        pillow_private.mark_as_loaded(image, pixels.im)
        trace.has_sources = True  # so the next batch is traced too
    if image.format == "PNG":
        trace.cost_model.record_png_decode(len(image.mode) * image.height * image.width)
        if trace.offload:
            trace.counters.images_on_host[CpuDecodeReason.UNSUPPORTED_JPEG] += 1
    return None


def get_channel_count(image: object) -> int:
    """Returns 3 for an RGB image, 1 for an L image, and 0 for any value that no plan can represent."""
    return len(image.mode) if isinstance(image, Image.Image) and image.mode in ("RGB", "L") else 0
