"""Lazy tensors, which have their usual type, shape, strides and dtype, but no storage until it is needed.

Every operator on one goes to `_dispatch_operator`. If `OPERATOR_HANDLERS` cannot trace the call, the tensor
is materialized and the operator runs eagerly.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeGuard

import torch

from fastload.fetch_context import allocate_unshared_tensor
from fastload.image.batch_plan import TensorLayout, create_row_work_items
from fastload.image.cpu_backend import WorkItem
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import BatchRow, LookupTable, TensorPlan
from fastload.metrics.call_site_profile import PLAN_REQUEST_RECORDER
from fastload.metrics.call_sites import BATCH_WRITE_LABEL
from fastload.metrics.counters import MaterializationReason
from fastload.system import batch_tree
from fastload.system.compat import torch_private
from fastload.system.compat.torch_private import AtenOperator
from fastload.tracing import layouts
from fastload.tracing.layouts import ImageWindow
from fastload.tracing.trace import LAZY_ATTRIBUTE, BatchTrace, LazyValue, get_trace_lock, tracing_state

OperatorArguments = Sequence[Any]
OperatorKeywords = dict[str, Any]
# Returns the operator's result, or None if it cannot trace the call.
OperatorHandler = Callable[[AtenOperator, OperatorArguments, OperatorKeywords], Any]

# A smaller real tensor is not made lazy, because torch converts it just as fast.
MIN_LAZY_ELEMENTS = 16_000
OPERATOR_HANDLERS: dict[AtenOperator, OperatorHandler] = {}


class LazyTensor(LazyValue):
    """The lazy storage of one or more images, called rows. Views share it, so they all see in-place edits."""

    __slots__ = ("_is_materialized", "_real_tensor", "_tensor_refs", "is_output", "layout", "rows")
    is_tensor = True

    def __init__(self, trace: BatchTrace, rows: list[BatchRow], layout: TensorLayout) -> None:
        self.rows, self.layout = rows, layout
        self._tensor_refs: list[weakref.ref[torch.Tensor]] = []
        self._is_materialized = self.is_output = False
        LazyValue.__init__(self, trace, self.get_plans())

    @classmethod
    def from_image_plan(cls, trace: BatchTrace, plan: ImagePlan, table: LookupTable) -> "LazyTensor":
        """Returns a LazyTensor of one row, which applies `table` to `plan` and has the table's layout."""
        if PLAN_REQUEST_RECORDER.remaining_count:
            PLAN_REQUEST_RECORDER.record_request(BATCH_WRITE_LABEL, plan.shape[1] * plan.shape[2])
        return cls(
            trace, [TensorPlan(plan, table)], TensorLayout(plan.shape, table.compute_strides(plan.shape))
        )

    def create_tensor(
        self, tensor_type: type[torch.Tensor] = torch.Tensor, layout: TensorLayout | None = None
    ) -> torch.Tensor:
        """Returns a new `tensor_type` that views this storage with `layout`, or all of it by default."""
        # the profiler reads every operand's storage
        if torch_private.is_profiling() and not self._tensor_refs:
            self.trace.materialize_value(self, "torch.profiler", MaterializationReason.RAW_MEMORY)
            return (
                self._real_tensor
                if tensor_type is torch.Tensor
                else self._real_tensor.as_subclass(tensor_type)
            )
        self.trace.patch_tensors()
        self.trace.cost_model.record_tensor_call()
        tensor = torch_private.create_unallocated_tensor(
            tensor_type, _dispatch_operator, layout or self.layout, self.rows[0].dtype
        )
        tensor.__dict__[LAZY_ATTRIBUTE] = self
        self._tensor_refs.append(weakref.ref(tensor))
        return tensor

    def find_window(self, layout: TensorLayout) -> ImageWindow | None:
        is_whole = layout == self.layout
        return (
            ImageWindow(range(len(self.rows)), None)
            if is_whole
            else layouts.find_image_window(layout, self.layout)
        )

    @property
    def is_pending(self) -> bool:
        return not self._is_materialized

    def get_plans(self) -> list[ImagePlan]:
        return [row.plan for row in self.rows if type(row) is TensorPlan]

    def replace_plans(self, plans: Iterator[ImagePlan]) -> None:
        self.rows = [row._replace(plan=next(plans)) if type(row) is TensorPlan else row for row in self.rows]

    def get_field_key(self) -> Hashable:
        first_row = self.rows[0]
        return len(self.rows), first_row.table.value_bytes if type(first_row) is TensorPlan else None

    def create_work_items(self) -> list[WorkItem]:
        allocate = self.trace.allocate if self.is_output else allocate_unshared_tensor
        self._real_tensor = self.layout.allocate_tensor(self.rows[0].dtype, allocate)
        self.trace.counters.views_stacked += len(self.get_plans()) * self.is_output
        return prepare_row_writes(self.trace, self.rows, self._real_tensor)

    def finish_materialization(self) -> None:
        for tensor in self._get_live_tensors():
            torch_private.attach_storage(tensor, self._real_tensor)
        self._is_materialized = True

    def detach_from_trace(self) -> None:
        with self.trace.lock:
            for tensor in self._get_live_tensors():
                if LAZY_ATTRIBUTE in vars(tensor):
                    torch_private.remove_python_dispatch(tensor)
                    # Removed last, since other threads treat a tensor without it as a regular one.
                    del vars(tensor)[LAZY_ATTRIBUTE]
            self._tensor_refs.clear()

    def _get_live_tensors(self) -> list[torch.Tensor]:
        return [tensor for reference in self._tensor_refs if (tensor := reference()) is not None]


def prepare_row_writes(trace: BatchTrace, rows: Sequence[BatchRow], out: torch.Tensor) -> list[WorkItem]:
    """Returns the work items that write `rows` into the real tensor `out`, and updates the counters."""
    for row in rows:
        if type(row) is TensorPlan:
            row.update_counters(trace.counters)
    return create_row_work_items(rows, out)


def _get_lazy_tensor(value: object) -> LazyTensor | None:
    return vars(value).get(LAZY_ATTRIBUTE) if isinstance(value, torch.Tensor) else None


def get_pending_tensor(value: Any) -> LazyTensor | None:
    """Returns the LazyTensor of `value`, or None unless it is pending and belongs to this thread's trace."""
    lazy = _get_lazy_tensor(value)
    return lazy if lazy and lazy.is_pending and lazy.trace is tracing_state.trace else None


def _crop_row(row: BatchRow, window: ImageWindow) -> BatchRow | None:
    if (crop := window.crop) is None:
        return row
    if isinstance(row, torch.Tensor):
        return row[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    plan = row.plan.with_crop(crop.top, crop.left, crop.height, crop.width)
    return None if row.erased_regions else row._replace(plan=plan)


def get_rows(value: Any) -> list[BatchRow] | None:
    """Returns the rows that the lazy tensor `value` currently views, or None for any other value."""
    if (lazy := get_pending_tensor(value)) is None or (
        window := lazy.find_window(TensorLayout.from_tensor(value))
    ) is None:
        return None
    rows = [row for index in window.row_indices if (row := _crop_row(lazy.rows[index], window)) is not None]
    return rows if len(rows) == len(window.row_indices) else None


def get_tensor_plans(value: object) -> list[TensorPlan] | None:
    """Returns the rows of the lazy tensor `value` if all are TensorPlans, and None otherwise."""
    rows = get_rows(value) or []
    tensor_plans = [row for row in rows if type(row) is TensorPlan]
    return tensor_plans if tensor_plans and len(tensor_plans) == len(rows) else None


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Returns whether `value` is a real, dense CPU tensor with no subclass and no neg or conj bit."""
    if type(value) is not torch.Tensor or not torch_private.is_dense_cpu_tensor(value):
        return False
    return LAZY_ATTRIBUTE not in vars(value) and not (value.is_neg() or value.is_conj())


def is_image_type(tensor_type: object) -> bool:
    return (
        tensor_type is torch.Tensor
        or getattr(tensor_type, "__module__", "") == "torchvision.tv_tensors._image"
    )


def materialize_tensor(
    value: object, call_name: str, reason: MaterializationReason = MaterializationReason.UNKNOWN_CALL
) -> None:
    """Turns `value` into a regular tensor if it is lazy, and does nothing otherwise."""
    if lazy := _get_lazy_tensor(value):
        lazy.trace.materialize_value(lazy, call_name, reason)
        lazy.detach_from_trace()


def register_operator_handler(*operators: AtenOperator) -> Callable[[OperatorHandler], OperatorHandler]:
    """Returns a decorator that registers a function as the handler of `operators`."""

    def register(function: OperatorHandler) -> OperatorHandler:
        OPERATOR_HANDLERS.update(dict.fromkeys(operators, function))
        return function

    return register


def run_operator_eagerly(
    operator: AtenOperator, arguments: OperatorArguments, keywords: OperatorKeywords
) -> Any:
    """Calls torch's kernel for `operator`. Any lazy tensor that it reads must be materialized first."""
    with torch_private.disable_python_dispatch(), torch_private.disable_torch_function():
        return operator(*arguments, **keywords)


def _dispatch_operator(
    operator: AtenOperator, types: object, arguments: OperatorArguments = (), keywords: Any = None
) -> Any:
    keywords = keywords or {}
    if handler := OPERATOR_HANDLERS.get(operator):
        with get_trace_lock():
            if (result := handler(operator, arguments, keywords)) is not None:
                return result
    reason = MaterializationReason.UNSUPPORTED_ARGUMENTS if handler else MaterializationReason.UNKNOWN_CALL
    for lazy in filter(None, map(_get_lazy_tensor, batch_tree.get_leaves([*arguments, *keywords.values()]))):
        lazy.trace.materialize_value(lazy, str(operator.overloadpacket), reason)
    return run_operator_eagerly(operator, arguments, keywords)
