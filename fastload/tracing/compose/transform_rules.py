"""Rules that apply torchvision's image transforms to an ImagePlan, for a compiled Compose.

A rule samples its random parameters with torchvision's own method, if there is one. A builder returns None
for settings that it does not support.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastload.image.ops import color, geometry
from fastload.image.ops.base import MAX_COORDINATE_PIXELS, ImageShape
from fastload.image.ops.geometry import FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM, PADDING_MODES, PadOp, ResizeOp
from fastload.image.plan import ImagePlan

TorchvisionTransform = Any  # a torchvision transform; fastload never imports torchvision
# Returns the next plan or, for an unsupported input, the function to call eagerly on the image.
TransformRule = Callable[[ImagePlan], ImagePlan | Callable[[Any], Any]]

_PILLOW_FILTERS_BY_NAME = {
    "nearest": 0,
    "lanczos": 1,
    "bilinear": 2,
    "bicubic": 3,
    "box": 4,
    "hamming": 5,
}
_JITTER_PARAMETERS = ("brightness", "contrast", "saturation", "hue")
_ALWAYS_TRACEABLE_TRANSFORMS = (
    "ColorJitter",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
)


@functools.lru_cache(maxsize=1024)
def _create_shape_proxy(shape: ImageShape) -> torch.Tensor:
    """Returns a dummy tensor of `shape`. torchvision reads only the size to sample parameters."""
    return torch.empty((), dtype=torch.uint8, device="cpu").expand(shape)


def _parse_int_tuple(
    value: Any, lengths: Sequence[int], min_value: int = 2, max_value: int = MAX_COORDINATE_PIXELS
) -> tuple[int, ...] | None:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    is_valid = len(values) in lengths and all(
        type(item) is int and min_value <= item <= max_value for item in values
    )
    return values if is_valid else None


def get_resample_filter(transform: TorchvisionTransform, is_v2: bool) -> int | None:
    if transform.antialias is False or (not is_v2 and isinstance(transform.interpolation, str)):
        return None  # torchvision warns about the first case and rejects the second
    name = getattr(transform.interpolation, "value", transform.interpolation)
    return _PILLOW_FILTERS_BY_NAME.get(name) if isinstance(name, str) else None


def _append_resize(plan: ImagePlan, height: int, width: int, resample: int) -> ImagePlan:
    return (
        plan
        if plan.shape[1:] == (height, width)
        else plan.append_operation(ResizeOp(height, width, resample))
    )


def _build_random_resized_crop_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    resample, size = get_resample_filter(transform, is_v2), _parse_int_tuple(transform.size, (2,))
    if resample is None or size is None:
        return None
    functional = sys.modules[f"torchvision.transforms{'.v2' if is_v2 else ''}.functional"]
    sample_params = transform.make_params if is_v2 else transform.get_params

    def apply_rule(plan: ImagePlan) -> ImagePlan | TorchvisionTransform:
        if is_v2:
            params = sample_params([_create_shape_proxy(plan.shape)])
            box = params["top"], params["left"], params["height"], params["width"]
        else:
            box = sample_params(_create_shape_proxy(plan.shape), transform.scale, transform.ratio)
        if 0 < box[2] <= plan.shape[1] and 0 < box[3] <= plan.shape[2]:
            return _append_resize(plan.with_crop(*box), size[0], size[1], resample)
        return lambda image: functional.resized_crop(
            image, *box, size, transform.interpolation, antialias=transform.antialias
        )

    return apply_rule


def _build_resize_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    resample, size, max_size = (
        get_resample_filter(transform, is_v2),
        _parse_int_tuple(transform.size, (1, 2)),
        transform.max_size,
    )
    if resample is None or size is None:
        return None
    if max_size is not None and (type(max_size) is not int or len(size) == 2 or max_size <= size[0]):
        return None

    def apply_rule(plan: ImagePlan) -> ImagePlan | TorchvisionTransform:
        _, height, width = plan.shape
        if len(size) == 2:
            return _append_resize(plan, size[0], size[1], resample)
        short_side, long_side = size[0], int(size[0] * max(height, width) / min(height, width))
        if max_size is not None and long_side > max_size:
            short_side, long_side = int(max_size * short_side / long_side), max_size
        if short_side == 0 or long_side > MAX_COORDINATE_PIXELS:
            return transform
        new_height, new_width = (long_side, short_side) if width <= height else (short_side, long_side)
        return _append_resize(plan, new_height, new_width, resample)

    return apply_rule


def _build_center_crop_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    if (size := _parse_int_tuple(transform.size, (2,))) is None:
        return None

    def apply_rule(plan: ImagePlan) -> ImagePlan | TorchvisionTransform:
        extra_height, extra_width = plan.shape[1] - size[0], plan.shape[2] - size[1]
        if extra_height < 0 or extra_width < 0:
            return transform
        return plan.with_crop(round(extra_height / 2), round(extra_width / 2), size[0], size[1])

    return apply_rule


def _build_random_crop_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    size, fill = _parse_int_tuple(transform.size, (2,)), _parse_int_tuple(transform.fill, (1, 3), 0, 255)
    margins = () if transform.padding is None else _parse_int_tuple(transform.padding, (1, 2, 4), min_value=0)
    if size is None or margins is None or fill is None or transform.padding_mode not in PADDING_MODES:
        return None
    if is_v2 and not (hasattr(transform, "make_params") and _is_fill_unchanged(transform)):
        return None
    pad = functools.partial(PadOp, mode=transform.padding_mode, fill=(fill * 3)[:3])  # type: ignore[arg-type]
    border = pad(*(margins * 4)[:4]) if margins else None

    def apply_v1(plan: ImagePlan) -> ImagePlan | TorchvisionTransform:
        if len(fill) > plan.shape[0]:
            return transform
        plan = plan.append_operation(border) if border else plan
        _, height, width = plan.shape
        if transform.pad_if_needed and width < size[1]:
            plan = plan.append_operation(pad(size[1] - width, 0, size[1] - width, 0))
        if transform.pad_if_needed and height < size[0]:
            plan = plan.append_operation(pad(0, size[0] - height, 0, size[0] - height))
        return plan.with_crop(*transform.get_params(_create_shape_proxy(plan.shape), size))

    def apply_v2(plan: ImagePlan) -> ImagePlan | TorchvisionTransform:
        if len(fill) > plan.shape[0]:
            return transform
        params = transform.make_params([_create_shape_proxy(plan.shape)])
        plan = plan.append_operation(pad(*params["padding"])) if params["needs_pad"] else plan
        return plan.with_crop(params["top"], params["left"], size[0], size[1])

    return apply_v2 if is_v2 else apply_v1


def _is_fill_unchanged(transform: TorchvisionTransform) -> bool:
    """Returns whether `transform.fill` still equals `_fill`, the copy that v2 pads with."""
    copies = getattr(transform, "_fill", {})
    return list(copies) == ["others"] and np.array_equal(copies["others"], transform.fill)


def _build_probabilistic_rule(
    transform: TorchvisionTransform, rule: TransformRule, is_threshold_inclusive: bool = False
) -> TransformRule | None:
    if type(transform.p) not in (int, float) or not 0 <= transform.p <= 1:
        return None
    threshold = torch.tensor(float(transform.p), device="cpu").item()  # torch compares in the default dtype
    if is_threshold_inclusive:
        threshold = math.nextafter(threshold, math.inf)
    return lambda plan: rule(plan) if torch.rand(1).item() < threshold else plan


def _build_flip_rule(method: int, transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    flip = geometry.TransposeOp(method)
    return _build_probabilistic_rule(transform, lambda plan: plan.append_operation(flip))


def _build_random_grayscale_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    return _build_probabilistic_rule(
        transform, lambda plan: plan.with_channels(1).with_channels(plan.shape[0])
    )


def _is_valid_range(bounds: Any, min_value: float, max_value: float) -> bool:
    return bounds is None or (
        type(bounds) in (tuple, list)
        and len(bounds) == 2
        and all(type(bound) in (int, float) and min_value <= bound <= max_value for bound in bounds)
    )


def _build_color_jitter_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    if not all(_is_valid_range(bounds, 0, color.MAX_ENHANCE_FACTOR) for bounds in ranges[:3]):
        return None
    if not _is_valid_range(transform.hue, -0.5, 0.5):
        return None
    operation_factories = (
        color.BrightnessOp,
        color.ContrastOp,
        color.SaturationOp,
        color.HueOp.from_hue_factor,
    )
    unpack_params = operator.itemgetter("fn_idx", *(f"{name}_factor" for name in _JITTER_PARAMETERS))
    sample_params = transform.make_params if is_v2 else transform.get_params

    def apply_rule(plan: ImagePlan) -> ImagePlan:
        order, *factors = unpack_params(sample_params([])) if is_v2 else sample_params(*ranges)
        count = len(operation_factories) if plan.shape[0] == 3 else 2  # grayscale has no saturation or hue
        operations = [
            operation_factories[index](factors[index])
            for index in order.tolist()
            if index < count and factors[index] is not None
        ]
        return ImagePlan(plan.source, (*plan.operations, *operations), plan.shape)

    return apply_rule


def _build_random_apply_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    if not all(type(inner).__name__ in _ALWAYS_TRACEABLE_TRANSFORMS for inner in transform.transforms):
        return None
    inner_rules: list[Any] = list(map(build_rule, transform.transforms))
    if not inner_rules or None in inner_rules:
        return None
    return _build_probabilistic_rule(
        transform,
        lambda plan: functools.reduce(_apply_rule, inner_rules, plan),
        is_threshold_inclusive=not is_v2,
    )


def _apply_rule(plan: Any, rule: TransformRule) -> Any:
    return rule(plan)


def _build_grayscale_rule(transform: TorchvisionTransform, is_v2: bool) -> TransformRule | None:
    channels = transform.num_output_channels
    if type(channels) is not int or channels not in (1, 3):
        return None
    return lambda plan: plan.with_channels(1).with_channels(channels)


_RULE_BUILDERS: dict[str, Callable[[Any, bool], TransformRule | None]] = {
    "RandomResizedCrop": _build_random_resized_crop_rule,
    "Resize": _build_resize_rule,
    "CenterCrop": _build_center_crop_rule,
    "RandomCrop": _build_random_crop_rule,
    "RandomHorizontalFlip": functools.partial(_build_flip_rule, FLIP_LEFT_RIGHT),
    "RandomVerticalFlip": functools.partial(_build_flip_rule, FLIP_TOP_BOTTOM),
    "Grayscale": _build_grayscale_rule,
    "RandomGrayscale": _build_random_grayscale_rule,
    "ColorJitter": _build_color_jitter_rule,
    "RandomApply": _build_random_apply_rule,
}


_CONVERSION_TRANSFORMS = ("ToTensor", "PILToTensor", "ToImage")
_POINTWISE_TRANSFORMS = ("ConvertImageDtype", "ToDtype", "Normalize", "ToPureTensor")
SUPPORTED_TRANSFORMS = frozenset(
    {"Compose", *_RULE_BUILDERS, *_CONVERSION_TRANSFORMS, *_POINTWISE_TRANSFORMS}
)


def build_rule(transform: TorchvisionTransform) -> TransformRule | None:
    """Returns the rule for `transform`, or None if it is not an image transform with supported settings."""
    cls, default_types = type(transform), (torch.Tensor, Image.Image)
    if (
        cls.__name__ not in _RULE_BUILDERS
        or getattr(transform, "_transformed_types", default_types) != default_types
    ):
        return None  # v2 passes other input types through unchanged
    return _RULE_BUILDERS[cls.__name__](transform, cls.__module__.startswith("torchvision.transforms.v2"))


def _is_per_channel(values: object) -> bool:
    if isinstance(values, list | tuple):
        return all(getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple) for value in values)
    return isinstance(values, int | float) or getattr(values, "ndim", None) in (0, 1)


def get_transform_role(transform: TorchvisionTransform) -> str:
    """Returns one letter that classifies `transform`.

    R is RandomResizedCrop, F a flip, I any other image transform, C a conversion to a tensor, P pointwise
    arithmetic on a tensor, and ? a transform that must run eagerly.
    """
    name = type(transform).__name__
    if name in _CONVERSION_TRANSFORMS:
        return "C"
    if name in _POINTWISE_TRANSFORMS:
        is_pointwise = name != "Normalize" or (
            _is_per_channel(transform.mean) and _is_per_channel(transform.std)
        )
        return "P" if is_pointwise else "?"
    if build_rule(transform) is None:
        return "?"
    return "R" if name == "RandomResizedCrop" else "F" if name.endswith("Flip") else "I"


def get_transform_settings(transform: TorchvisionTransform) -> dict[str, object]:
    return {
        name: value for name, value in vars(transform).items() if not name.startswith(("_", "transforms"))
    }
