"""Plans the lazy tensors returned by a custom `collate_fn` or by a self-batching iterable dataset."""

import weakref
from typing import NamedTuple

import torch

from fastload.image.batch_plan import BatchPlan, StackedField, TensorLayout
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree, FieldNames
from fastload.tracing.lazy_tensor import LazyTensor, get_pending_tensor
from fastload.tracing.trace import LAZY_ATTRIBUTE, BatchTrace


class _CollateOutput(NamedTuple):
    lazy_ref: "weakref.ref[LazyTensor]"
    tensor_ref: "weakref.ref[torch.Tensor]"


def _can_replace_tensor(lazy: LazyTensor, tensor: torch.Tensor) -> bool:
    """Returns whether a new tensor with the same values would be indistinguishable from `tensor`."""
    is_plain = type(tensor) is torch.Tensor and vars(tensor).keys() == {LAZY_ATTRIBUTE, "__torch_dispatch__"}
    has_same_inference_mode = is_plain and tensor.is_inference() == torch.is_inference_mode_enabled()
    return (
        has_same_inference_mode and TensorLayout.from_tensor(tensor) == lazy.layout and bool(lazy.get_plans())
    )


def plan_collate_outputs(plan: BatchPlan, trace: BatchTrace, keep_on_host: FieldNames) -> None:
    """Replaces each lazy tensor in `plan.tree` that has no other reference with a StackedField.

    The caller must have released the samples. A tensor that is still referenced, such as by an iterable
    dataset's generator, is materialized when `trace` ends, and the batch contains that same tensor.
    """
    outputs: dict[StackedField, _CollateOutput] = {}
    fields_by_id: dict[int, StackedField] = {}  # a tensor returned twice remains one object

    def to_stacked_field(leaf: BatchTree) -> BatchTree:
        if (lazy := get_pending_tensor(leaf)) is None:
            return leaf
        lazy.is_output = True
        if id(leaf) not in fields_by_id and _can_replace_tensor(lazy, leaf) and id(lazy) not in fields_by_id:
            fields_by_id[id(leaf)] = fields_by_id[id(lazy)] = field = StackedField(lazy.rows, lazy.layout)
            outputs[field] = _CollateOutput(weakref.ref(lazy), weakref.ref(leaf))
        return fields_by_id.get(id(leaf), leaf)

    # This assignment releases the old tree, and its references to the lazy tensors.
    plan.tree = batch_tree.map_leaves(plan.tree, to_stacked_field, skipped_fields=keep_on_host)
    referenced_tensors = {}
    for field, output in outputs.items():
        if (lazy := output.lazy_ref()) is not None:
            referenced_tensors[field] = (
                lazy.create_tensor() if (tensor := output.tensor_ref()) is None else tensor
            )
    if referenced_tensors:
        plan.tree = batch_tree.map_leaves(
            plan.tree, lambda leaf: referenced_tensors.get(leaf, leaf) if type(leaf) is StackedField else leaf
        )
    plan.stacked_fields, plan.offload = (
        [field for field in outputs if field not in referenced_tensors],
        trace.offload,
    )
    trace.has_stacked_fields = bool(plan.stacked_fields)
