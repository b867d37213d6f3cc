"""Traces the operators on one lazy tensor: views, pointwise arithmetic, flips, padding and erasing."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops.base import MAX_COORDINATE_PIXELS
from fastload.image.ops.geometry import FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM, PadOp, TransposeOp
from fastload.image.tensor_plan import BatchRow, ErasedRegion, LookupTable, TensorPlan, as_uint_array
from fastload.system import fallback
from fastload.system.compat.torch_private import AtenOperator
from fastload.tracing import layouts
from fastload.tracing.lazy_tensor import (
    LazyTensor,
    OperatorArguments,
    OperatorKeywords,
    get_pending_tensor,
    get_rows,
    get_tensor_plans,
    is_plain_tensor,
    register_operator_handler,
    run_operator_eagerly,
)

TensorFunction = Callable[[torch.Tensor], torch.Tensor]

_aten = torch.ops.aten
# These are correctly rounded, so a result does not depend on the element's position. Functions such as `exp`
# give different results in the scalar tail of a SIMD loop.
_ARITHMETIC_OPERATOR_NAMES = ("add", "sub", "mul", "div")
_INPLACE_OPERATORS = frozenset(
    {*(getattr(_aten, f"{name}_").Tensor for name in _ARITHMETIC_OPERATOR_NAMES), _aten.clamp_.default}
)
_FLIPS_BY_AXIS = {-2: TransposeOp(FLIP_TOP_BOTTOM), -1: TransposeOp(FLIP_LEFT_RIGHT)}
_PADDING_MODES = {_aten.reflection_pad2d.default: "reflect", _aten.replication_pad2d.default: "edge"}
_SCALAR_TYPES = (int, float, bool, type(None))
_DEFAULT_KEYWORD_VALUES = {
    "layout": torch.strided,
    "device": torch.device("cpu"),
    "pin_memory": False,
    "alpha": 1,
}


def _get_default_overloads(names: str) -> list[AtenOperator]:
    return [getattr(_aten, name).default for name in names.split()]


def create_lazy_result(
    tensor: torch.Tensor, rows: Sequence[BatchRow], cache_key: Hashable, function: TensorFunction
) -> torch.Tensor | None:
    """Returns a lazy tensor of `rows`, with the strides that `function(tensor)` would have.

    Returns None if `tensor` is not lazy, or if those strides are unsupported.
    """
    lazy = get_pending_tensor(tensor)
    layout = layouts.infer_result_layout(
        cache_key, function, TensorLayout.from_tensor(tensor), tensor.dtype, rows[0].shape[1:]
    )
    return LazyTensor(lazy.trace, list(rows), layout).create_tensor() if lazy and layout else None


@register_operator_handler(
    _aten.to.dtype,
    _aten.to.dtype_layout,
    _aten.to.device,
    *_get_default_overloads("contiguous reshape narrow pad"),
)
def _decompose_operator(
    operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords
) -> Any:
    """Decomposes a composite operator. torch does that before dispatch, except in inference mode."""
    return operator.decompose(*arguments, **keywords) if get_pending_tensor(arguments[0]) else None


@register_operator_handler(
    *_get_default_overloads("new_empty new_zeros new_ones new_full empty_like zeros_like ones_like full_like")
)
def _run_factory_operator(
    operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords
) -> Any:
    """Runs a factory operator without materializing its input, since it reads no pixels."""
    return run_operator_eagerly(operator, arguments, keywords)


@register_operator_handler(
    _aten.select.int, _aten.slice.Tensor, _aten.unbind.int, _aten.split.Tensor, _aten.squeeze.dim
)
@register_operator_handler(
    *_get_default_overloads("unsqueeze squeeze view _reshape_alias as_strided alias expand split_with_sizes")
)
def _trace_view(operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords) -> Any:
    lazy = get_pending_tensor(arguments[0])
    if lazy is None or arguments[0].is_inference() != torch.is_inference_mode_enabled():
        return None
    with fallback.suppress_and_log("a view operator, so that it can raise on the real tensor"):
        # has the result's layout, but no storage
        result = run_operator_eagerly(operator, arguments, keywords)
        view_layouts = [
            TensorLayout.from_tensor(view) for view in (result if isinstance(result, list) else [result])
        ]
        if all(map(lazy.find_window, view_layouts)):
            tensor_plans = [lazy.create_tensor(layout=layout) for layout in view_layouts]
            return tensor_plans if isinstance(result, list) else tensor_plans[0]
    return None


def _get_constant_key(value: Any, shape: Sequence[int]) -> Hashable:
    """Returns a cache key if `value` is a scalar or a per-channel tensor, and None otherwise."""
    if type(value) in _SCALAR_TYPES:
        return repr(value)
    if is_plain_tensor(value) and value.ndim <= len(shape) and value.shape[-2:].numel() == 1:
        is_per_channel = value.numel() == 1 or value.numel() == value.shape[-3] == shape[-3]
        return (value.dtype, repr(value.tolist())) if is_per_channel else None
    return None


def _map_row(row: BatchRow, cache_key: Hashable, function: TensorFunction) -> BatchRow | None:
    """Returns `row` after a pointwise `function`, which may work in place, or None if unsupported."""
    if isinstance(row, torch.Tensor):
        return function(row.clone())
    if (table := row.table.apply_function(cache_key, function)) is None:
        return None
    if any(len(values) < row.shape[0] for _, values in row.erased_regions):
        return row if table.value_bytes == row.table.value_bytes and table.dtype is row.dtype else None
    erased_regions = tuple(
        ErasedRegion(slices, function(values.clone())) for slices, values in row.erased_regions
    )
    return TensorPlan(row.plan, table, erased_regions)


@register_operator_handler(
    *_INPLACE_OPERATORS, *(getattr(_aten, name).Tensor for name in _ARITHMETIC_OPERATOR_NAMES)
)
@register_operator_handler(_aten.rsub.Scalar, *_get_default_overloads("clamp neg _to_copy clone"))
def _trace_pointwise(operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords) -> Any:
    image_index = int(
        get_pending_tensor(arguments[0]) is None and operator not in _INPLACE_OPERATORS and len(arguments) > 1
    )
    if (lazy := get_pending_tensor(image := arguments[image_index])) is None or (
        rows := get_rows(image)
    ) is None:
        return None
    operands, layout = (
        [*arguments[:image_index], *arguments[image_index + 1 :]],
        TensorLayout.from_tensor(image),
    )
    constant_keys = [_get_constant_key(value, layout.shape) for value in operands]
    if None in constant_keys or any(
        _DEFAULT_KEYWORD_VALUES.get(name, value) != value for name, value in keywords.items()
    ):
        return None
    value_keywords = {name: value for name, value in keywords.items() if name != "memory_format"}

    def apply_to_tensor(tensor: torch.Tensor) -> Any:
        return operator(*operands[:image_index], tensor, *operands[image_index:], **keywords)

    def apply_to_row(tensor: torch.Tensor) -> Any:
        row_operands = [
            operand.reshape(operand.shape[-3:]) if isinstance(operand, torch.Tensor) else operand
            for operand in operands
        ]
        return operator(*row_operands[:image_index], tensor, *row_operands[image_index:], **value_keywords)

    key = (operator, image_index, torch.get_default_dtype(), *constant_keys, *value_keywords.items())
    if not any(type(row) is TensorPlan and row.table.apply_function(key, apply_to_row) for row in rows):
        return None  # the operator raises, or no row is lazy
    results = [result for row in rows if (result := _map_row(row, key, apply_to_row)) is not None]
    if len(results) < len(rows):
        return None
    if operator not in _INPLACE_OPERATORS:
        operand_layouts = [
            (operand.shape, operand.stride()) if isinstance(operand, torch.Tensor) else None
            for operand in operands
        ]
        return create_lazy_result(
            image, results, (operator, image_index, *operand_layouts, *keywords.items()), apply_to_tensor
        )
    if (window := lazy.find_window(layout)) is None or window.crop:
        return None
    for row_index, row in zip(window.row_indices, results, strict=True):
        lazy.rows[row_index] = row
    lazy.trace.cost_model.record_tensor_call()
    return image


@register_operator_handler(_aten.flip.default)
def _trace_flip(operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords) -> Any:
    image, dims = arguments
    axes = [axis - image.ndim if axis >= 0 else axis for axis in dims]
    if (
        not (tensor_plans := get_tensor_plans(image))
        or any(tensor_plan.erased_regions for tensor_plan in tensor_plans)
        or set(axes) - _FLIPS_BY_AXIS.keys()
    ):
        return None
    for axis in axes:
        tensor_plans = [
            tensor_plan._replace(plan=tensor_plan.plan.append_operation(_FLIPS_BY_AXIS[axis]))
            for tensor_plan in tensor_plans
        ]
    return create_lazy_result(image, tensor_plans, (operator, *dims), lambda tensor: operator(tensor, dims))


@functools.lru_cache(maxsize=64)
def _find_input_levels(table: LookupTable, value: bytes) -> tuple[int, ...] | None:
    """Returns the input level of each channel that `table` maps to `value`, or None if one has none."""
    items = [[item.tobytes() for item in row] for row in as_uint_array(table.channel_values)]
    return tuple(row.index(value) for row in items) if all(value in row for row in items) else None


def _pad_with_constant(tensor_plan: TensorPlan, pad: PadOp, value: float) -> TensorPlan:
    """Pads with `value`. If no input level maps to it, as for 0 after Normalize, the margins are erased."""
    item = torch.full((1,), value, dtype=tensor_plan.dtype, device="cpu")
    if levels := _find_input_levels(tensor_plan.table, as_uint_array(item).tobytes()):
        fill: Any = (levels * 3)[:3]
        return tensor_plan._replace(
            plan=tensor_plan.plan.append_operation(PadOp(pad.left, pad.top, pad.right, pad.bottom, fill=fill))
        )
    channels, height, width = (plan := tensor_plan.plan.append_operation(pad)).shape
    bottom, right = height - pad.bottom, width - pad.right
    margins = (
        (0, pad.top, 0, width),
        (bottom, height, 0, width),
        (0, height, 0, pad.left),
        (0, height, right, width),
    )
    erased_regions = tuple(
        ErasedRegion(
            (slice(0, channels), slice(y0, y1), slice(x0, x1)), item.repeat(channels, y1 - y0, x1 - x0)
        )
        for y0, y1, x0, x1 in margins
        if y0 < y1 and x0 < x1
    )
    return TensorPlan(plan, tensor_plan.table, erased_regions)


@register_operator_handler(_aten.constant_pad_nd.default, *_PADDING_MODES)
def _trace_pad(operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords) -> Any:
    image, sides, *value = arguments
    if (
        not (tensor_plans := get_tensor_plans(image))
        or any(tensor_plan.erased_regions for tensor_plan in tensor_plans)
        or keywords
    ):
        return None
    if any(sides[4:]) or not any(sides) or not all(0 <= side <= MAX_COORDINATE_PIXELS for side in sides):
        return None
    left, right, top, bottom = [*sides, 0, 0, 0][:4]
    pad = PadOp(left, top, right, bottom, _PADDING_MODES.get(operator, "constant"))
    if pad.mode == "reflect" and (max(top, bottom) >= image.shape[-2] or max(left, right) >= image.shape[-1]):
        return None
    key = operator, len(sides), repr(value)

    def pad_probe(tensor: torch.Tensor) -> Any:
        return operator(tensor, [layouts.PROBE_PADDING * (index < 4) for index in range(len(sides))], *value)

    if not layouts.infer_result_layout(key, pad_probe, TensorLayout.from_tensor(image), image.dtype):
        return None  # the operator may raise
    if pad.mode == "constant":
        return create_lazy_result(
            image,
            [_pad_with_constant(tensor_plan, pad, *value or [0]) for tensor_plan in tensor_plans],
            key,
            pad_probe,
        )
    return create_lazy_result(
        image,
        [tensor_plan._replace(plan=tensor_plan.plan.append_operation(pad)) for tensor_plan in tensor_plans],
        key,
        pad_probe,
    )


def _normalize_slices(index: Any, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    parts: list[Any] = list(index) if type(index) is tuple else [index]
    ellipsis_index = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:ellipsis_index], parts[ellipsis_index + 1 :]
    parts = [*before, *[slice(None)] * (3 - len(before) - len(after)), *after]
    if len(parts) != 3 or not all(type(part) is slice and part.step is None for part in parts):
        return None
    slices = tuple(slice(*part.indices(length)[:2]) for part, length in zip(parts, shape, strict=True))
    return slices if all(part.start < part.stop for part in slices) else None


def trace_assignment(tensor: torch.Tensor, index: object, value: Any) -> bool:
    """Traces `tensor[index] = value` if it sets a rectangle of one whole image. Returns whether it did."""
    if (lazy := get_pending_tensor(tensor)) is None or not (
        type(value) in (int, float) or is_plain_tensor(value)
    ):
        return False
    if (
        tensor.ndim != 3
        or (window := lazy.find_window(TensorLayout.from_tensor(tensor))) is None
        or window.crop
    ):
        return False
    if type(tensor_plan := lazy.rows[window.row_indices[0]]) is not TensorPlan:
        return False
    with fallback.suppress_and_log("an assignment, so that it can raise on the real tensor"):
        if slices := _normalize_slices(index, tensor_plan.shape):
            values = torch.empty(
                [part.stop - part.start for part in slices], dtype=tensor_plan.dtype, device="cpu"
            )
            values[:, :, :] = value
            lazy.rows[window.row_indices[0]] = tensor_plan._replace(
                erased_regions=(*tensor_plan.erased_regions, ErasedRegion(slices, values))
            )
            return True
    return False
