"""The hook on torch's `interpolate`, through which torchvision and others resize a tensor."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops.base import MAX_COORDINATE_PIXELS
from fastload.image.ops.geometry import BICUBIC, BILINEAR
from fastload.image.ops.tensor import TensorResizeOp
from fastload.image.pixels import make_test_pixels
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import BatchRow, TensorPlan, as_uint_array, get_identity_table
from fastload.system.compat.torch_private import is_profiling
from fastload.tracing import layouts
from fastload.tracing.hook import RUN_ORIGINAL, register_hook
from fastload.tracing.hooks.pillow import are_numbers_in_range
from fastload.tracing.lazy_tensor import (
    MIN_LAZY_ELEMENTS,
    LazyTensor,
    get_pending_tensor,
    get_rows,
    get_tensor_plans,
    is_plain_tensor,
    prepare_row_writes,
)
from fastload.tracing.trace import BatchTrace, call_without_tracing

_FILTERS_BY_MODE = {"bilinear": BILINEAR, "bicubic": BICUBIC}


def _run_interpolate_example(_: Image.Image) -> object:
    """Resizes a real tensor, then a crop of the lazy result in both a traced and an untraced mode."""
    tensor = torch.from_numpy(make_test_pixels(3, 9, 12))[None]
    enlarged = F.interpolate(tensor, [60, 90], mode="bicubic", antialias=True)
    crop = enlarged[..., 3:30, 5:41]
    return F.interpolate(crop, [7, 9], mode="bilinear", antialias=True), F.interpolate(crop, [7, 9]), enlarged


def _materialize_crop(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a real copy of a lazy crop, with the same strides. Only the cropped pixels are computed."""
    lazy, layout = get_pending_tensor(tensor), TensorLayout.from_tensor(tensor)
    if lazy is None or not (
        (window := lazy.find_window(layout)) and window.crop and (rows := get_rows(tensor))
    ):
        return None
    crop = torch.empty(lazy.layout.shape, dtype=tensor.dtype, device="cpu").as_strided(*layout)
    lazy.trace.compute_pixels(lazy, prepare_row_writes(lazy.trace, rows, crop))
    lazy.trace.cost_model.record_materialization()
    return crop


def _resize_rows(trace: BatchTrace, tensor: torch.Tensor, resize: TensorResizeOp) -> list[BatchRow] | None:
    if tensor_plans := get_tensor_plans(tensor):
        plans = [plan for tensor_plan in tensor_plans if (plan := tensor_plan.to_uint8_plan())]
        rows: list[BatchRow] = [
            TensorPlan(plan.append_operation(resize), get_identity_table(plan.shape[0])) for plan in plans
        ]
        return rows if len(rows) == len(tensor_plans) else None
    if not is_plain_tensor(tensor) or 3 * resize.height * resize.width < MIN_LAZY_ELEMENTS or is_profiling():
        return None
    if tensor.shape[1] != 3 or not call_without_tracing(resize.can_run_natively, tuple(tensor.shape[1:])):
        return None
    # The user may modify a real tensor, so it is resized now. Later transforms, such as Normalize, are
    # traced.
    trace.counters.native[resize.name] += len(tensor)
    results: list[np.ndarray] = [
        call_without_tracing(resize.run_native, pixels) for pixels in as_uint_array(tensor)
    ]
    return [
        TensorPlan(trace.register_source(ImagePlan.from_pixels(pixels)), get_identity_table(3))
        for pixels in results
    ]


@register_hook("torch.nn.functional:interpolate", _run_interpolate_example)
def trace_interpolate(
    trace: BatchTrace,
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if type(input) is not torch.Tensor or input.ndim != 4 or not input.numel():
        return RUN_ORIGINAL
    call = functools.partial(
        F.interpolate,
        scale_factor=scale_factor,
        mode=mode,
        align_corners=align_corners,
        recompute_scale_factor=recompute_scale_factor,
        antialias=antialias,
    )
    has_supported_options = (
        scale_factor is None and not (align_corners or recompute_scale_factor) and antialias is True
    )
    if (
        has_supported_options
        and input.dtype is torch.uint8
        and mode in _FILTERS_BY_MODE
        and are_numbers_in_range(size, 2, 2, MAX_COORDINATE_PIXELS, int)
    ):
        call_eagerly = functools.partial(call_without_tracing, call)
        layout = layouts.infer_result_layout(
            mode,
            lambda probe: call_eagerly(probe, layouts.PROBE_OUTPUT_SIZE),
            TensorLayout.from_tensor(input),
            input.dtype,
            size,
        )
        if layout and (
            rows := _resize_rows(trace, input, TensorResizeOp(size[0], size[1], _FILTERS_BY_MODE[mode]))
        ):
            return LazyTensor(trace, rows, layout).create_tensor()
    crop = _materialize_crop(input)
    return RUN_ORIGINAL if crop is None else call_without_tracing(call, crop, size)
