"""Traces the operators that assemble a batch: `stack`, `cat`, and `copy_` into a slice of a real tensor.

Whole images joined along the first axis stay lazy. Otherwise each is computed directly into the output.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fastload.image.batch_plan import StackedField, TensorLayout
from fastload.image.tensor_plan import BatchRow, TensorPlan
from fastload.system.compat.torch_private import AtenOperator
from fastload.tracing import layouts
from fastload.tracing.lazy_tensor import (
    LazyTensor,
    OperatorArguments,
    OperatorKeywords,
    get_pending_tensor,
    get_rows,
    is_plain_tensor,
    prepare_row_writes,
    register_operator_handler,
)
from fastload.tracing.trace import tracing_state

_STACK_OPERATOR, _CAT_OPERATOR = torch.ops.aten.stack.default, torch.ops.aten.cat.default


def _infer_joined_layout(
    operator: AtenOperator, tensors: Sequence[torch.Tensor], axis: int
) -> TensorLayout | None:
    """Returns the result's layout, or None if it is not contiguous or the call would raise or cast."""
    input_layouts = dict.fromkeys(map(TensorLayout.from_tensor, tensors))
    first_shape = next(iter(input_layouts)).shape
    rank = len(first_shape) + (operator is _STACK_OPERATOR)
    if len({tensor.dtype for tensor in tensors}) > 1 or len(first_shape) < 3 or not -rank <= axis < rank:
        return None
    if any(len(layout.shape) != len(first_shape) or 0 in layout.shape for layout in input_layouts):
        return None
    axis %= rank
    suffix_start = axis + (operator is _CAT_OPERATOR)
    if len({(*layout.shape[:axis], *layout.shape[suffix_start:]) for layout in input_layouts}) > 1:
        return None
    probe_layouts = list(dict.fromkeys(map(layouts.create_probe_layout, input_layouts))) * min(
        2, len(tensors)
    )
    probe_result = layouts.probe_result_layout(
        (operator, axis), lambda *probes: operator(probes, axis), probe_layouts, torch.uint8
    )
    if probe_result is None or probe_result != TensorLayout.create_contiguous(probe_result.shape):
        return None
    length = len(tensors) if operator is _STACK_OPERATOR else sum(tensor.shape[axis] for tensor in tensors)
    return TensorLayout.create_contiguous((*first_shape[:axis], length, *first_shape[suffix_start:]))


def _collect_rows(values: Sequence[Any]) -> list[BatchRow] | None:
    """Returns the rows of all `values`, or None if one is unsupported or none is lazy."""
    rows: list[BatchRow] = []
    for value in values:
        if value_rows := value.rows if type(value) is LazyTensor else get_rows(value):
            rows += value_rows
        elif is_plain_tensor(value) and value.ndim >= 3:
            rows += value.flatten(0, -4) if value.ndim > 3 else [value]
        else:
            return None
    return rows if TensorPlan in map(type, rows) else None


def create_stacked_field(values: Sequence[Any]) -> StackedField | None:
    """Returns a deferred `torch.stack(values)`, or None unless some are lazy and shapes and dtypes match."""
    if (rows := _collect_rows(values)) is None or len({(row.shape, row.dtype) for row in rows}) > 1:
        return None
    if all(type(value) is LazyTensor or value.ndim == 3 for value in values):
        return StackedField(rows)
    layout = None if LazyTensor in map(type, values) else _infer_joined_layout(_STACK_OPERATOR, values, 0)
    return layout and StackedField(rows, layout)


def _compute_into(tensor: torch.Tensor, out: torch.Tensor) -> bool:
    """Computes the lazy `tensor` into `out`, of the same shape and dtype. Returns False if it is not lazy."""
    if (lazy := get_pending_tensor(tensor)) is None or (rows := get_rows(tensor)) is None:
        return False
    lazy.trace.compute_pixels(lazy, prepare_row_writes(lazy.trace, rows, out))
    lazy.trace.cost_model.record_materialization()
    lazy.trace.counters.views_stacked += len(rows)
    return True


@register_operator_handler(_STACK_OPERATOR, _CAT_OPERATOR)
def _trace_stack_or_cat(
    operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords
) -> Any:
    tensors, axis = arguments[0], arguments[1] if len(arguments) > 1 else 0
    if (trace := tracing_state.trace) is None or keywords or (rows := _collect_rows(tensors)) is None:
        return None
    if (layout := _infer_joined_layout(operator, tensors, axis)) is None:
        return None
    is_mostly_lazy = 2 * sum(type(row) is TensorPlan for row in rows) >= len(rows)
    if axis % len(layout.shape) == 0 and 3 < len(layout.shape) <= layouts.MAX_NDIM and is_mostly_lazy:
        rows = [row.clone() if isinstance(row, torch.Tensor) else row for row in rows]
        return LazyTensor(trace, rows, layout).create_tensor()
    out = trace.allocate(layout.shape, rows[0].dtype)
    parts = (
        out.unbind(axis)
        if operator is _STACK_OPERATOR
        else out.split([tensor.shape[axis] for tensor in tensors], axis)
    )
    for tensor, part in zip(tensors, parts, strict=True):
        if not _compute_into(tensor, part):
            part.copy_(tensor)
    return out


@register_operator_handler(torch.ops.aten.copy_.default)
def _trace_copy(operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords) -> Any:
    out, tensor, *_ = arguments
    if not (is_plain_tensor(out) and get_pending_tensor(tensor) and out.numel() == tensor.numel()):
        return None
    if (
        out.shape[-tensor.ndim :] != tensor.shape
        or layouts.create_probe_layout(TensorLayout.from_tensor(out)) is None
    ):
        return None  # the copy broadcasts, or the elements of `out` overlap
    return out if _compute_into(tensor if tensor.dtype is out.dtype else tensor.to(out.dtype), out) else None
