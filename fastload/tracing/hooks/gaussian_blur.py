"""The hooks on torchvision's GaussianBlur, for Pillow images and lazy uint8 tensors."""

import functools
import sys
from typing import Any

import torch
from PIL import Image

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops.tensor import TensorBlurOp
from fastload.image.tensor_plan import TensorPlan, get_identity_table
from fastload.tracing import layouts
from fastload.tracing.hook import RUN_ORIGINAL, UNTRACEABLE, register_hook
from fastload.tracing.hooks.pillow import apply_operation, are_numbers_in_range
from fastload.tracing.lazy_image import get_channel_count
from fastload.tracing.lazy_tensor import get_tensor_plans
from fastload.tracing.tensor_ops import create_lazy_result
from fastload.tracing.trace import BatchTrace, call_without_tracing

# The modules that compute the kernel weights, which differ between v1 and v2 in their low bits.
V1_BLUR_MODULE, V2_BLUR_MODULE = (
    "torchvision.transforms._functional_tensor",
    "torchvision.transforms.v2.functional._misc",
)
_V1_BLUR_TARGET, _V2_BLUR_TARGET = (
    "torchvision.transforms.functional:gaussian_blur",
    f"{V2_BLUR_MODULE}:_gaussian_blur_image_pil",
)
_V2_TENSOR_BLUR_TARGET = f"{V2_BLUR_MODULE}:gaussian_blur_image"


@functools.lru_cache(maxsize=16)
def _compute_kernel_weights(module_name: str, kernel_size: int, sigma: float) -> bytes:
    weights = sys.modules[module_name]._get_gaussian_kernel1d(
        kernel_size, sigma, torch.float32, torch.device("cpu")
    )
    return bytes(weights.numpy().data)


def create_blur_operation(
    module_name: str, image_size: tuple[int, int], kernel_sizes: Any, sigmas: Any, is_interleaved: bool
) -> TensorBlurOp | None:
    """Returns the blur for an `image_size` of (width, height), or None if torchvision must run the call.

    `kernel_sizes` and `sigmas` are the user's unvalidated `kernel_size` and `sigma` arguments.
    """
    kernel_sizes = (kernel_sizes, kernel_sizes) if type(kernel_sizes) is int else kernel_sizes
    if not are_numbers_in_range(kernel_sizes, 2, 1, 1 << 10, int) or torch.is_autocast_enabled("cpu"):
        return None
    if sigmas is None:
        sigmas = [kernel_size * 0.15 + 0.35 for kernel_size in kernel_sizes]
    elif type(sigmas) in (int, float):
        sigmas = sigmas, sigmas
    elif type(sigmas) in (list, tuple) and len(sigmas) == 1:
        sigmas = sigmas * 2
    is_valid_kernel = all(
        type(kernel_size) is int and kernel_size % 2 and kernel_size // 2 < side
        for kernel_size, side in zip(kernel_sizes, image_size, strict=True)
    )
    if not (is_valid_kernel and are_numbers_in_range(sigmas, 2, 1e-6, 1e6, (int, float))):
        return None
    x_weights, y_weights = (
        _compute_kernel_weights(module_name, kernel_size, sigma)
        for kernel_size, sigma in zip(kernel_sizes, sigmas, strict=True)
    )
    return TensorBlurOp(x_weights, y_weights, is_interleaved)


def _blur_image(module_name: str, trace: BatchTrace, image: Image.Image, kernel_size: Any, sigma: Any) -> Any:
    if get_channel_count(image) != 3:  # a grayscale result is read-only, which a lazy image cannot be
        return RUN_ORIGINAL
    blur = create_blur_operation(module_name, image.size, kernel_size, sigma, is_interleaved=True)
    return apply_operation(trace, image, blur, keep_info=False) if blur else UNTRACEABLE


def _resolve_target(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(sys.modules[module], name)


def _probe_convolution_layout(layout: TensorLayout) -> TensorLayout | None:
    """Returns a probe's layout at torch's convolution kernel, whose summation order depends on it."""

    def pad_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(tensor[None].float(), [layouts.PROBE_PADDING] * 4, "reflect")

    return layouts.probe_result_layout(
        _probe_convolution_layout, pad_tensor, [layouts.create_probe_layout(layout)], torch.uint8
    )


def _blur_tensor(module_name: str, target: str, tensor: torch.Tensor, kernel_size: Any, sigma: Any) -> Any:
    tensor_plans = (
        get_tensor_plans(tensor) if type(tensor) is torch.Tensor and tensor.shape[:-2] == (3,) else None
    )
    if not (tensor_plans and (plan := tensor_plans[0].to_uint8_plan())):
        return RUN_ORIGINAL
    _, height, width = plan.shape
    is_interleaved = tensor.stride(0) == 1
    dense_layout = (
        TensorLayout(plan.shape, (1, 3 * width, 3))
        if is_interleaved
        else TensorLayout.create_contiguous(plan.shape)
    )
    blur = create_blur_operation(module_name, (width, height), kernel_size, sigma, is_interleaved)
    if blur is None or _probe_convolution_layout(
        TensorLayout.from_tensor(tensor)
    ) != _probe_convolution_layout(dense_layout):
        return RUN_ORIGINAL
    rows = [TensorPlan(plan.append_operation(blur), get_identity_table(3))]
    result = create_lazy_result(
        tensor, rows, target, lambda probe: call_without_tracing(_resolve_target(target), probe, [3, 3])
    )
    return RUN_ORIGINAL if result is None else result


def _run_blur_example(target: str, image: Image.Image) -> object:
    function = _resolve_target(target)
    tensor = _resolve_target("torchvision.transforms.functional:pil_to_tensor")(image)
    inputs = {_V1_BLUR_TARGET: [image, tensor], _V2_BLUR_TARGET: [image], _V2_TENSOR_BLUR_TARGET: [tensor]}
    return [(function(value, [5, 3], [1.3, 0.6]), function(value, 7)) for value in inputs[target]]


@register_hook(_V1_BLUR_TARGET, functools.partial(_run_blur_example, _V1_BLUR_TARGET))
def trace_blur_v1(trace: BatchTrace, img: Any, kernel_size: Any, sigma: Any = None) -> Any:
    if isinstance(img, torch.Tensor):
        return _blur_tensor(V1_BLUR_MODULE, _V1_BLUR_TARGET, img, kernel_size, sigma)
    return _blur_image(V1_BLUR_MODULE, trace, img, kernel_size, sigma)


@register_hook(_V2_BLUR_TARGET, functools.partial(_run_blur_example, _V2_BLUR_TARGET))
def trace_blur_v2(trace: BatchTrace, image: Image.Image, kernel_size: Any, sigma: Any = None) -> Any:
    return _blur_image(V2_BLUR_MODULE, trace, image, kernel_size, sigma)


@register_hook(_V2_TENSOR_BLUR_TARGET, functools.partial(_run_blur_example, _V2_TENSOR_BLUR_TARGET))
def trace_tensor_blur_v2(trace: BatchTrace, image: torch.Tensor, kernel_size: Any, sigma: Any = None) -> Any:
    return _blur_tensor(V2_BLUR_MODULE, _V2_TENSOR_BLUR_TARGET, image, kernel_size, sigma)
