"""The hooks on Pillow.

A handler's parameters mirror those of the hooked function, and its arguments are unvalidated user input.
"""

import contextlib
import functools
import io
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, JpegImagePlugin

from fastload.image.ops import color, geometry
from fastload.image.ops.base import MAX_COORDINATE_PIXELS, ImageOperation
from fastload.image.ops.geometry import AFFINE_FILTERS, BICUBIC, NEAREST
from fastload.metrics.counters import CpuDecodeReason, MaterializationReason, MaterializingCall
from fastload.system import fallback
from fastload.system.compat.pillow_private import CORE_IMAGE_ATTRIBUTE, copy_image_info
from fastload.tracing import lazy_image
from fastload.tracing.decoders import pillow_files
from fastload.tracing.hook import RUN_ORIGINAL, UNTRACEABLE, ExampleCall, register_hook
from fastload.tracing.lazy_image import create_lazy_image, get_channel_count, get_plan
from fastload.tracing.trace import LAZY_ATTRIBUTE, BatchTrace, call_without_tracing

_SMOOTH_FILTER_ARGS = ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1))
_DESATURATE_OPERATIONS = (color.GrayscaleOp(), color.ToRgbOp())
_INTEGER_TYPES, _NUMBER_TYPES = (int, np.integer), (int, float, np.integer, np.floating)


def are_numbers_in_range(
    values: object, count: int, min_value: float, max_value: float, number_types: Any = _NUMBER_TYPES
) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) == count
        and all(isinstance(value, number_types) and min_value <= value <= max_value for value in values)
    )


def apply_operation(
    trace: BatchTrace,
    image: Image.Image,
    operation: ImageOperation,
    *,
    keep_info: bool = True,
    allow_copy: bool = True,
) -> Any:
    """Returns the result of `operation` on `image` as a lazy image, or `UNTRACEABLE`.

    If `allow_copy` is true, a real RGB image is copied into a plan when that is faster. Real grayscale images
    are usually masks, and are never copied.
    """
    if not get_channel_count(image):
        return UNTRACEABLE
    if (plan := get_plan(trace, image)) is None:
        if not (allow_copy and image.mode == "RGB" and lazy_image.should_copy_image(operation, image)):
            return UNTRACEABLE
        if not lazy_image.can_copy_image(image):
            return UNTRACEABLE
        plan = lazy_image.create_plan_from_copy(trace, image)
    return create_lazy_image(
        trace, plan.append_operation(operation), copy_image_info(image) if keep_info else {}
    )


def _run_load_example(image: Image.Image) -> object:
    file = io.BytesIO()
    image.save(file, "JPEG")
    reopened = JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue()))
    reopened.load()
    return (
        reopened,
        reopened.fp,
        reopened.tile,
        sorted(vars(reopened).keys() - {CORE_IMAGE_ATTRIBUTE, LAZY_ATTRIBUTE}),
    )


@register_hook("PIL.ImageFile:ImageFile.load", _run_load_example, should_check_results=False)
def trace_file_load(trace: BatchTrace, image: ImageFile.ImageFile) -> Any:
    if getattr(image, "tile", None) and (reason := lazy_image.load_file_lazily(trace, image)):
        if image.mode == "RGB" or image.format == "JPEG":  # other images are usually masks
            trace.counters.forced[MaterializingCall("ImageFile.load", reason)] += 1
        if trace.offload:
            is_supported_file = reason in (MaterializationReason.FALLBACK, MaterializationReason.FILE_OBJECT)
            trace.counters.images_on_host[
                CpuDecodeReason.MATERIALIZED if is_supported_file else CpuDecodeReason.UNSUPPORTED_JPEG
            ] += 1
        call = pillow_files.create_load_call(trace, image, ImageFile.ImageFile.load)
        return trace.decode_with_cache(call) if call else RUN_ORIGINAL
    return trace_load(trace, image)


@register_hook("PIL.Image:Image.load", lambda image: image.load()[1, 2], should_check_results=False)  # type: ignore[index]
def trace_load(trace: BatchTrace, image: Image.Image) -> Any:
    if (lazy := lazy_image.get_lazy_image(image)) is None:
        return RUN_ORIGINAL
    return lazy.get_pixel_access() if image.palette is None else UNTRACEABLE  # loading installs a palette


@register_hook("PIL.Image:Image.copy", lambda image: image.copy())
def trace_copy(trace: BatchTrace, image: Image.Image) -> Any:
    plan = get_plan(trace, image)
    return UNTRACEABLE if plan is None else create_lazy_image(trace, plan, copy_image_info(image))


@register_hook(
    "PIL.Image:Image.tobytes", lambda image: [np.array(image), np.asarray(image).flags.writeable, image]
)
def trace_tobytes(trace: BatchTrace, image: Image.Image, encoder_name: str = "raw") -> Any:
    """Traces `Image.tobytes`, which numpy also calls to convert an image to an array."""
    if encoder_name != "raw":
        return UNTRACEABLE
    lazy = lazy_image.get_lazy_image(image) if get_plan(trace, image) and image.palette is None else None
    return lazy.to_bytes() if lazy else UNTRACEABLE


@register_hook(
    "PIL.Image:Image.convert", lambda image: [image.convert("L").convert("RGB"), image.convert("RGB")]
)
def trace_convert(trace: BatchTrace, image: Image.Image, mode: str | None = None) -> Any:
    if mode not in ("RGB", "L", None) or "transparency" in image.info or not (plan := get_plan(trace, image)):
        return UNTRACEABLE
    return create_lazy_image(trace, plan.with_channels(len(mode or image.mode)), copy_image_info(image))


def _round_crop_box(box: Sequence[Any]) -> list[int] | None:
    """Returns the coordinates of `box` as Pillow rounds them, or None if Pillow rejects one.

    Releases differ on halves, and on numpy's scalar types. So each coordinate is passed to a small crop whose
    opposite edge is an integer, and the size of the result gives its rounded value.
    """
    probe, rounded = Image.new("L", (1, 1)), []
    with fallback.suppress_and_log(f"rounding the crop box {box}, which Pillow will reject"):
        for index, coordinate in enumerate(box):
            axis, direction = index % 2, -1 if index < 2 else 1
            opposite_edge = math.floor(coordinate) - 2 * direction
            probe_box: list[Any] = [0, 0, 1, 1]
            probe_box[index], probe_box[(index + 2) % 4] = coordinate, opposite_edge
            rounded.append(opposite_edge + direction * probe.crop(tuple(probe_box)).size[axis])
        return rounded
    return None


@register_hook(
    "PIL.Image:Image.crop", lambda image: [image.crop((-2, 1, 9, 14)), image.crop((-1.5, 0.5, 8.5, 9.7))]
)
def trace_crop(trace: BatchTrace, image: Image.Image, box: Sequence[float] | None = None) -> Any:
    if box is None:
        return RUN_ORIGINAL
    if not are_numbers_in_range(box, 4, -(1 << 20), 1 << 20) or box[2] <= box[0] or box[3] <= box[1]:
        return UNTRACEABLE  # Pillow may return or raise for an empty box without loading the file
    if (plan := get_plan(trace, image)) is None:
        return UNTRACEABLE
    edges: Any = box if set(map(type, box)) == {int} else call_without_tracing(_round_crop_box, box)
    if edges is None:
        return UNTRACEABLE
    left, top, right, bottom = edges
    _, height, width = plan.shape
    margins = max(0, -left), max(0, -top), max(0, right - width), max(0, bottom - height)
    inner_size = bottom - top - margins[1] - margins[3], right - left - margins[0] - margins[2]
    if min(inner_size) <= 0 or (bottom - top) * (right - left) > (Image.MAX_IMAGE_PIXELS or math.inf):
        return UNTRACEABLE
    plan = plan.with_crop(top + margins[1], left + margins[0], *inner_size)
    if any(margins):
        plan = plan.append_operation(geometry.PadOp(*margins))
    return create_lazy_image(trace, plan, copy_image_info(image))


@register_hook(
    "PIL.Image:Image.transpose", lambda image: [image.transpose(method) for method in Image.Transpose]
)
def trace_transpose(trace: BatchTrace, image: Image.Image, method: int) -> Any:
    is_known = isinstance(method, int) and 0 <= method <= 6
    return apply_operation(trace, image, geometry.TransposeOp(int(method))) if is_known else UNTRACEABLE


@register_hook("PIL.Image:Image.resize", lambda image: image.resize((7, 9)))
def trace_resize(
    trace: BatchTrace,
    image: Image.Image,
    size: Sequence[int],
    resample: int | None = None,
    box: tuple[float, float, float, float] | None = None,
    reducing_gap: float | None = None,
) -> Any:
    resample = BICUBIC if resample is None else resample
    is_known_filter = isinstance(resample, int) and 0 <= resample <= 5
    if not (are_numbers_in_range(size, 2, 1, MAX_COORDINATE_PIXELS, _INTEGER_TYPES) and is_known_filter):
        return UNTRACEABLE
    if reducing_gap is not None and not are_numbers_in_range([reducing_gap], 1, 1, math.inf):
        return UNTRACEABLE
    if box is None and tuple(size) == image.size:
        return RUN_ORIGINAL
    if box is not None:
        if not (type(box) is tuple and are_numbers_in_range(box, 4, 0, math.inf)):
            return UNTRACEABLE
        if not (box[0] < box[2] <= image.width and box[1] < box[3] <= image.height):
            return UNTRACEABLE
    if reducing_gap is not None and resample != NEAREST:
        left, top, right, bottom = box or (0, 0, *image.size)
        if max((right - left) / size[0], (bottom - top) / size[1]) / reducing_gap >= 2:
            return UNTRACEABLE  # Pillow first reduces the image by an integer factor
    return apply_operation(trace, image, geometry.ResizeOp(int(size[1]), int(size[0]), int(resample), box))


def _resolve_fill_color(mode: str, fill: object) -> tuple[int, int, int] | None:
    """Returns the RGB value that Pillow gives `fill`, which may be a name, a tuple or a packed integer."""
    is_plain = fill is None or type(fill) in (int, str) or are_numbers_in_range(fill, len(mode), 0, 255, int)
    return (
        _probe_fill_color(mode, 0 if fill is None else fill) if is_plain and type(fill) is not list else None
    )


@functools.lru_cache(maxsize=256)
def _probe_fill_color(mode: str, fill: Any) -> tuple[int, int, int] | None:
    with fallback.suppress_and_log(f"the fill color {fill!r}, which Pillow will reject"):
        red, green, blue, *_ = Image.new(mode, (1, 1), fill).tobytes() * 3
        return red, green, blue
    return None


def _run_transform_example(image: Image.Image) -> Image.Image:
    return image.transform((7, 9), Image.Transform.AFFINE, (1, 0.3, -2, 0, 1, 0))


@register_hook("PIL.Image:Image.transform", _run_transform_example)
def trace_transform(
    trace: BatchTrace,
    image: Image.Image,
    size: Sequence[int],
    method: int,
    data: Sequence[float] = (),
    resample: int = NEAREST,
    fill: int = 1,
    fillcolor: object = None,
) -> Any:
    if not (
        get_channel_count(image)
        and isinstance(method, int)
        and method == Image.Transform.AFFINE
        and isinstance(resample, int)
        and resample in AFFINE_FILTERS
        and are_numbers_in_range(size, 2, 1, MAX_COORDINATE_PIXELS, _INTEGER_TYPES)
        and are_numbers_in_range(data, 6, -MAX_COORDINATE_PIXELS, MAX_COORDINATE_PIXELS)
    ):
        return UNTRACEABLE
    if image.format == "PNG" and getattr(image, "tile", None):
        return RUN_ORIGINAL  # `transform` copies `info` before loading, and loading may add keys
    (width, height), matrix = map(int, size), tuple(map(float, data))
    max_coordinate = max(abs(a) * width + abs(b) * height + abs(c) for a, b, c in (matrix[:3], matrix[3:]))
    if (
        max_coordinate > MAX_COORDINATE_PIXELS
        or (fill_color := _resolve_fill_color(image.mode, fillcolor)) is None
    ):
        return UNTRACEABLE
    return apply_operation(trace, image, geometry.AffineOp(height, width, matrix, int(resample), fill_color))


def parse_margins(border: object) -> tuple[int, int, int, int] | None:
    """Returns (left, top, right, bottom) for a `border` of 1, 2 or 4 integers, or else None."""
    values: Sequence[Any] = border if type(border) is tuple and len(border) in (2, 4) else (border,)
    if not are_numbers_in_range(values, len(values), 0, MAX_COORDINATE_PIXELS, _INTEGER_TYPES):
        return None
    left, top, right, bottom = (list(map(int, values)) * 4)[:4]
    return left, top, right, bottom


@register_hook("PIL.ImageOps:expand", lambda image: ImageOps.expand(image, (1, 2), 300))
def trace_expand(trace: BatchTrace, image: Image.Image, border: object = 0, fill: object = 0) -> Any:
    if not get_channel_count(image) or "transparency" in image.info or image.palette is not None:
        return UNTRACEABLE
    if (margins := parse_margins(border)) is None:
        return UNTRACEABLE
    if (fill_color := _resolve_fill_color(image.mode, fill)) is None:
        return UNTRACEABLE
    keeps_info = call_without_tracing(geometry.is_info_preserved_by_expand)
    return apply_operation(trace, image, geometry.PadOp(*margins, fill=fill_color), keep_info=keeps_info)


@register_hook("PIL.Image:Image.point", lambda image: image.point(lambda level: level * 1.5 - 9))
def trace_point(trace: BatchTrace, image: Image.Image, lut: Any, mode: str | None = None) -> Any:
    if mode is not None or isinstance(lut, Image.ImagePointHandler) or get_plan(trace, image) is None:
        return UNTRACEABLE
    if callable(lut):
        return image.point([lut(level) for level in range(256)] * get_channel_count(image))
    if type(lut) not in (list, tuple, bytes, range, np.ndarray) or getattr(lut, "ndim", 1) != 1:
        return UNTRACEABLE
    levels = lut.tolist() if type(lut) is np.ndarray else lut
    if len(levels) != 256 * get_channel_count(image):
        return UNTRACEABLE
    with contextlib.suppress(TypeError, ValueError):  # raised if `levels` need rounding or clipping
        return apply_operation(trace, image, color.LookupOp(bytes(levels)))
    if not are_numbers_in_range(levels, len(levels), -(1 << 30), 1 << 30):
        return UNTRACEABLE
    return apply_operation(
        trace, image, color.LookupOp(bytes(min(255, max(0, round(level))) for level in levels))
    )


@register_hook("PIL.Image:Image.filter", lambda image: image.filter(ImageFilter.GaussianBlur(1)))
def trace_filter(trace: BatchTrace, image: Image.Image, filter: Any) -> Any:
    if ImageFilter.SMOOTH in (filter, type(filter)) and filter.filterargs == _SMOOTH_FILTER_ARGS:
        return apply_operation(trace, image, color.SharpnessOp(0.0), allow_copy=False)
    if type(filter) is not ImageFilter.GaussianBlur or vars(filter).keys() != {"radius"}:
        return UNTRACEABLE
    radii: Any = filter.radius if type(filter.radius) is tuple else (filter.radius, filter.radius)
    if not are_numbers_in_range(radii, 2, 0, color.MAX_BLUR_SIGMA, (int, float)):
        return UNTRACEABLE
    return apply_operation(trace, image, color.GaussianBlurOp(*map(float, radii)))


@register_hook("PIL.ImageOps:autocontrast", ImageOps.autocontrast)
def trace_autocontrast(trace: BatchTrace, image: Image.Image, cutoff: object = 0) -> Any:
    return (
        apply_operation(trace, image, color.AutocontrastOp())
        if type(cutoff) is int and not cutoff
        else UNTRACEABLE
    )


@register_hook("PIL.ImageOps:equalize", ImageOps.equalize)
def trace_equalize(trace: BatchTrace, image: Image.Image, mask: object = None) -> Any:
    return apply_operation(trace, image, color.EqualizeOp()) if mask is None else UNTRACEABLE


# An enhancer creates a degenerate image, and `enhance` blends the original with it. Color and Sharpness need
# no hook, because they create it through calls that are already traced.


def _create_enhancer_example(*enhancer_types: Any) -> ExampleCall:
    return lambda image: [enhancer_type(image).enhance(1.5) for enhancer_type in enhancer_types]


def _init_enhancer(
    trace: BatchTrace, enhancer: Any, image: Image.Image, degenerate_operation: color.EnhanceOp
) -> Any:
    # A corrupt file must not raise earlier than it would in Pillow.
    if not (get_channel_count(image) and lazy_image.can_load_safely(trace, image)):
        return RUN_ORIGINAL
    if (
        degenerate := apply_operation(trace, image, degenerate_operation, keep_info=False, allow_copy=False)
    ) is UNTRACEABLE:
        return UNTRACEABLE
    enhancer.image, enhancer.degenerate = image, degenerate
    return None


@register_hook("PIL.ImageEnhance:Brightness.__init__", _create_enhancer_example(ImageEnhance.Brightness))
def trace_brightness_init(trace: BatchTrace, enhancer: ImageEnhance.Brightness, image: Image.Image) -> Any:
    return _init_enhancer(trace, enhancer, image, color.BrightnessOp(0.0))


@register_hook("PIL.ImageEnhance:Contrast.__init__", _create_enhancer_example(ImageEnhance.Contrast))
def trace_contrast_init(trace: BatchTrace, enhancer: ImageEnhance.Contrast, image: Image.Image) -> Any:
    return _init_enhancer(trace, enhancer, image, color.ContrastOp(0.0))


@register_hook("PIL.Image:blend", _create_enhancer_example(ImageEnhance.Color, ImageEnhance.Sharpness))
def trace_blend(trace: BatchTrace, im1: Image.Image, im2: Image.Image, alpha: float) -> Any:
    is_in_range = are_numbers_in_range([alpha], 1, -color.MAX_ENHANCE_FACTOR, color.MAX_ENHANCE_FACTOR)
    if not (is_in_range and lazy_image.get_lazy_image(im1) and lazy_image.get_lazy_image(im2)):
        return UNTRACEABLE
    degenerate, plan = get_plan(trace, im1), get_plan(trace, im2)
    if degenerate is None or plan is None or degenerate.source is not plan.source:
        return UNTRACEABLE
    prefix, suffix = (
        degenerate.operations[: len(plan.operations)],
        degenerate.operations[len(plan.operations) :],
    )
    if len(prefix) != len(plan.operations) or not all(map(operator.is_, prefix, plan.operations)):
        return UNTRACEABLE
    if suffix == _DESATURATE_OPERATIONS:
        plan = plan.append_operation(color.SaturationOp(float(alpha)))
    elif len(suffix) == 1 and isinstance(suffix[0], color.EnhanceOp) and suffix[0].factor == 0:
        plan = plan.append_operation(type(suffix[0])(float(alpha)))
    elif suffix:
        return UNTRACEABLE
    return create_lazy_image(trace, plan, copy_image_info(im1))
