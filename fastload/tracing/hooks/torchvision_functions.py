"""The hooks on Compose, and on the torchvision functions that would otherwise read an image's pixels."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageOps

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops import color, geometry
from fastload.image.pixels import make_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import LookupTable, TensorPlan, create_level_ramp, get_identity_table
from fastload.system.compat.torch_private import is_profiling
from fastload.tracing import lazy_image
from fastload.tracing.compose import compiler
from fastload.tracing.hook import RUN_ORIGINAL, UNTRACEABLE, ExampleCall, register_hook
from fastload.tracing.hooks.pillow import apply_operation, are_numbers_in_range, parse_margins
from fastload.tracing.layouts import is_dense_image_layout
from fastload.tracing.lazy_image import get_channel_count
from fastload.tracing.lazy_tensor import MIN_LAZY_ELEMENTS, LazyTensor, get_pending_tensor, is_plain_tensor
from fastload.tracing.trace import BatchTrace, call_without_tracing
from fastload.verification.isolation import isolate_calls

_V1_MODULE, _V2_MODULE = "torchvision.transforms", "torchvision.transforms.v2"


def _resolve_target(target: str) -> Callable[..., Any]:
    """Looks up `target` at call time, because fastload never imports torchvision."""
    module, _, name = target.partition(":")
    return getattr(sys.modules[module], name)  # type: ignore[no-any-return]


def _create_target_and_example(
    function_name: str, *example_arguments: tuple[object, ...]
) -> tuple[str, ExampleCall]:
    target = f"{_V1_MODULE}._functional_pil:{function_name}"
    return target, lambda image: [
        _resolve_target(target)(image, *arguments) for arguments in example_arguments
    ]


@register_hook(*_create_target_and_example("adjust_hue", (-0.13,), (0.31,)))
def trace_adjust_hue(trace: BatchTrace, img: Image.Image, hue_factor: float) -> Any:
    if get_channel_count(img) != 3:
        return RUN_ORIGINAL
    if not are_numbers_in_range([hue_factor], 1, -0.5, 0.5):
        return UNTRACEABLE
    return apply_operation(trace, img, color.HueOp.from_hue_factor(hue_factor), keep_info=False)


@register_hook(*_create_target_and_example("to_grayscale", (3,)))
def trace_to_grayscale(trace: BatchTrace, img: Image.Image, num_output_channels: int) -> Any:
    if (
        num_output_channels != 3
        or not get_channel_count(img)
        or (plan := lazy_image.get_plan(trace, img)) is None
    ):
        return RUN_ORIGINAL
    return lazy_image.create_lazy_image(trace, plan.with_channels(1).with_channels(3), {})


@register_hook(*_create_target_and_example("pad", *(([1, 2], 0, mode) for mode in geometry.PADDING_MODES)))
def trace_pad(
    trace: BatchTrace, img: Image.Image, padding: Any, fill: Any = 0, padding_mode: str = "constant"
) -> Any:
    if padding_mode not in ("edge", "reflect", "symmetric"):
        return RUN_ORIGINAL
    sides = tuple(padding) if type(padding) in (list, tuple) else (padding,)
    margins = (
        parse_margins(sides[0] if len(sides) == 1 else sides) if set(map(type, sides)) == {int} else None
    )
    if margins is None or type(fill) not in (int, float, tuple, list, type(None)):
        return UNTRACEABLE
    return apply_operation(trace, img, geometry.PadOp(*margins, padding_mode), keep_info=False)


_TO_TENSOR_TARGET, _PIL_TO_TENSOR_TARGET = (
    f"{_V1_MODULE}.functional:to_tensor",
    f"{_V1_MODULE}.functional:pil_to_tensor",
)


@functools.cache
def _get_conversion_table(target: str, channels: int, default_dtype: torch.dtype) -> LookupTable:
    with isolate_calls():
        return LookupTable(
            call_without_tracing(_resolve_target(target), to_image(create_level_ramp(channels)))
        )


def _convert_to_lazy_tensor(target: str, trace: BatchTrace, image: Image.Image, allow_copy: bool) -> Any:
    # torch uses other stride rules if the height or the width is 1.
    if not get_channel_count(image) or min(image.size) < 2:
        return UNTRACEABLE
    if (plan := lazy_image.get_plan(trace, image)) is None:
        if not (allow_copy and lazy_image.can_copy_image(image)):
            return UNTRACEABLE
        plan = lazy_image.create_plan_from_copy(trace, image)
    table = _get_conversion_table(target, plan.shape[0], torch.get_default_dtype())
    return LazyTensor.from_image_plan(trace, plan, table).create_tensor()


def _run_conversion_example(target: str, image: Image.Image) -> object:
    """Converts `image` to a tensor, then exercises each torch feature that lazy tensors rely on."""
    tensor = _resolve_target(target)(image)
    erased = tensor.to(torch.float32).sub(torch.ones(len(tensor), 1, 1, device="cpu")).div_(3)
    erased[:, 1:3, 2:5] = 7
    flipped, crop, canvas = tensor.flip(-1), tensor[None][..., 1:9, 2:], tensor.new_zeros(2, *tensor.shape)
    canvas[:1, :, :8, 2:].copy_(crop)
    joined = torch.stack([erased, erased]).half(), torch.nn.functional.pad(crop, (1, 2)), crop, canvas
    return (
        tensor.as_subclass(torch.Tensor),
        erased,
        erased.clone()[-1],
        flipped,
        flipped.data_ptr() > 0,
        joined,
    )


@register_hook(_TO_TENSOR_TARGET, functools.partial(_run_conversion_example, _TO_TENSOR_TARGET))
def trace_to_tensor(trace: BatchTrace, pic: Image.Image) -> Any:
    return _convert_to_lazy_tensor(_TO_TENSOR_TARGET, trace, pic, allow_copy=True)


@register_hook(_PIL_TO_TENSOR_TARGET, functools.partial(_run_conversion_example, _PIL_TO_TENSOR_TARGET))
def trace_pil_to_tensor(trace: BatchTrace, pic: Image.Image) -> Any:
    allow_copy = get_channel_count(pic) == 3  # a real grayscale image is usually a mask
    return _convert_to_lazy_tensor(_PIL_TO_TENSOR_TARGET, trace, pic, allow_copy)


_TO_DTYPE_TARGET = f"{_V2_MODULE}.functional:to_dtype_image"


@register_hook(
    _TO_DTYPE_TARGET,
    lambda _: _resolve_target(_TO_DTYPE_TARGET)(
        torch.from_numpy(make_test_pixels(3, 80, 80)), torch.float32, True
    ),
)
def trace_to_dtype(
    trace: BatchTrace, image: torch.Tensor, dtype: torch.dtype = torch.float, scale: bool = False
) -> Any:
    """Resumes tracing on a real uint8 tensor, such as one that was cropped or resized eagerly."""
    if not (
        is_plain_tensor(image) and image.dtype is torch.uint8 and getattr(dtype, "is_floating_point", False)
    ):
        return RUN_ORIGINAL
    if not trace.should_copy_tensors or is_profiling():  # it would not stay lazy under torch.profiler
        return RUN_ORIGINAL
    if image.ndim != 3 or len(image) != 3 or min(image.shape) < 2 or image.numel() < MIN_LAZY_ELEMENTS:
        return RUN_ORIGINAL
    if not is_dense_image_layout(layout := TensorLayout.from_tensor(copy := image.clone())):
        return RUN_ORIGINAL
    tensor_plan = TensorPlan(
        trace.register_source(ImagePlan.from_pixels(copy.numpy())), get_identity_table(3)
    )
    return _resolve_target(_TO_DTYPE_TARGET)(
        LazyTensor(trace, [tensor_plan], layout).create_tensor(), dtype, scale
    )


def _run_compose_example(module_name: str, image: Image.Image) -> object:
    module = sys.modules[module_name]
    compose = module.Compose([ImageOps.flip, ImageOps.invert, module.PILToTensor()])
    return compose(image), compose(image)  # the second call uses the compiled Compose


@register_hook(
    f"{_V1_MODULE}:Compose.__call__",
    functools.partial(_run_compose_example, _V1_MODULE),
    should_check_results=False,
)
@register_hook(
    f"{_V2_MODULE}:Compose.forward",
    functools.partial(_run_compose_example, _V2_MODULE),
    should_check_results=False,
)
def trace_compose(trace: BatchTrace, transform: Any, *inputs: Any) -> Any:
    if len(inputs) != 1 or not (get_channel_count(value := inputs[0]) or get_pending_tensor(value)):
        return RUN_ORIGINAL
    if not (compiled_by_index := compiler.get_compiled_composes(trace, transform)):
        return RUN_ORIGINAL
    if any(compiled.verifier.failure_reason for compiled in compiled_by_index.values()):
        return RUN_ORIGINAL  # the mismatch may come from Compose itself
    index = 0
    while index < len(transform.transforms):  # as in torchvision's loop, a transform may modify the list
        if (compiled := compiled_by_index.get(index)) and compiled.can_apply(trace, value):
            value = compiled.apply_transforms(trace, value)
            index += compiled.transform_count
        elif compiled and index == 0 and compiled.verifier.failure_reason:
            return RUN_ORIGINAL
        else:
            value = transform.transforms[index](value)
            index += 1
    return value
