"""Builds a batch from a `BatchPlan`: each image is computed on the CPU or deferred to a `GpuProgram`."""

import functools
import time

import torch

from fastload.device.deferred_field import DeferredField
from fastload.fetch_context import FetchContext
from fastload.image import native
from fastload.image.batch_plan import BatchPlan, StackedField, create_row_work_items
from fastload.image.cpu_backend import CpuBackend, WorkItem
from fastload.image.gpu.builder import GpuProgramBuilder
from fastload.image.tensor_plan import DeviceTableLookup, TensorPlan, as_uint_array
from fastload.metrics.counters import CpuDecodeReason
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree


class BatchBackend:
    """Builds batches from `BatchPlan` objects.

    If `stays_on_gpu` is true, image fields are transferred as uint8 where possible, and converted on the GPU.
    """

    def __init__(self, cpu_backend: CpuBackend, context: FetchContext, stays_on_gpu: bool) -> None:
        self._cpu_backend, self._context, self._stays_on_gpu = cpu_backend, context, stays_on_gpu

    def build_batch(self, batch_plan: BatchPlan) -> BatchTree:
        """Returns the batch. Each field that the GPU will finish is a `DeferredField`."""
        if not batch_plan.stacked_fields:
            return batch_plan.tree
        counters, offload, start_time = self._context.counters, batch_plan.offload, time.process_time()
        builder = GpuProgramBuilder(offload, self._context.allocate) if offload else None
        fields: dict[StackedField, torch.Tensor | DeferredField] = {}
        work_items: list[WorkItem] = []
        for stacked_field in batch_plan.stacked_fields:
            tensor_plans = stacked_field.tensor_plans
            counters.views_stacked += len(tensor_plans)
            is_for_gpu = offload and any(
                tensor_plan.plan.source in offload.sources for tensor_plan in tensor_plans
            )
            if builder and is_for_gpu and stacked_field.is_contiguous and not stacked_field.stays_on_host:
                fields[stacked_field] = builder.add_field(
                    stacked_field.rows, stacked_field.row_shape, stacked_field.dtype
                )
            else:
                fields[stacked_field] = self._allocate_host_field(stacked_field, tensor_plans, work_items)
        if builder and offload:
            offload.fall_back_to_cpu(
                (work_item.plan.source for work_item in work_items), CpuDecodeReason.NOT_STACKED
            )
            work_items += builder.finalize_program()
        self._cpu_backend.run_work_items(work_items, counters)
        counters.fetch_seconds += time.process_time() - start_time
        return batch_tree.map_leaves(
            batch_plan.tree, lambda leaf: fields[leaf] if type(leaf) is StackedField else leaf
        )

    def precompute_uint8(self, batch_plan: BatchPlan) -> None:
        """Runs the operations of `batch_plan` and keeps the uint8 results, without allocating the batch."""
        counters, start_time = self._context.counters, time.process_time()
        tensor_plans = [
            tensor_plan
            for stacked_field in batch_plan.stacked_fields
            for tensor_plan in stacked_field.tensor_plans
        ]
        computed_plans = iter(
            self._cpu_backend.precompute_uint8([tensor_plan.plan for tensor_plan in tensor_plans], counters)
        )
        for stacked_field in batch_plan.stacked_fields:
            stacked_field.rows = [
                row._replace(plan=next(computed_plans)) if isinstance(row, TensorPlan) else row
                for row in stacked_field.rows
            ]
        counters.fetch_seconds += time.process_time() - start_time

    def _allocate_host_field(
        self, stacked_field: StackedField, tensor_plans: list[TensorPlan], work_items: list[WorkItem]
    ) -> torch.Tensor | DeferredField:
        """Allocates a field in host memory, and appends the items that will fill it to `work_items`."""
        for tensor_plan in tensor_plans:
            tensor_plan.update_counters(self._context.counters)
        table = tensor_plans[0].table
        is_for_gpu = self._stays_on_gpu and stacked_field.is_contiguous and not stacked_field.stays_on_host
        can_transfer_uint8 = is_for_gpu and len(tensor_plans) == len(stacked_field.rows)
        if (
            not can_transfer_uint8
            or table.dtype.itemsize == 1
            or not all(tensor_plan.uses_only_table(table) for tensor_plan in tensor_plans)
        ):
            field = stacked_field.layout.allocate_tensor(stacked_field.dtype, self._context.allocate)
            work_items += create_row_work_items(stacked_field.rows, field)
            return field
        uint8_field = self._context.allocate(stacked_field.layout.shape, torch.uint8)
        for tensor_plan, row_array in zip(tensor_plans, as_uint_array(uint8_field), strict=True):
            work_items.append(WorkItem(tensor_plan.plan, functools.partial(native.copy_into, out=row_array)))
        return DeferredField(DeviceTableLookup((uint8_field, table.channel_values)))
