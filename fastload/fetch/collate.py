"""Collates samples into a BatchPlan: torch's batch, with the pixels of lazy tensors not yet computed."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from fastload.fetch.config import FetchConfig
from fastload.fetch.shared_memory_collate import SharedMemoryCollateMode
from fastload.fetch_context import NO_ROW, AllocateFn, FetchContext, allocate_unshared_tensor
from fastload.image.batch_backend import BatchBackend
from fastload.image.batch_plan import BatchPlan, StackedField
from fastload.image.cpu_backend import CpuBackend
from fastload.image.pixels import make_test_pixels
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import get_identity_table
from fastload.inspection import patch_detection
from fastload.inspection.object_graph import find_raw_memory_reader, traverse_object_graph
from fastload.metrics.counters import FetchCounters, MaterializationReason
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree, FieldNames
from fastload.system.compat import torch_private
from fastload.tracing.lazy_tensor import LazyTensor
from fastload.tracing.stack_ops import create_stacked_field
from fastload.tracing.trace import BatchTrace
from fastload.verification.verifier import are_results_equal, get_verifier

Column = Sequence[Any]  # one field of every sample

CollateColumnFn = Callable[[Column, bool], BatchTree]  # as `batch_tree.zip_leaves` calls it

_NUMPY_TO_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
}
_FAST_PATH_TYPES = (torch.Tensor, np.ndarray, np.generic, int, float, str, bytes, tuple, list, dict)


def uses_default_collate(config: FetchConfig) -> bool:
    """Returns whether `config` collates with an unpatched `default_collate`."""
    is_default = config.is_batched and config.collate_fn is default_collate
    return (
        is_default and patch_detection.has_unpatched_collate(*_FAST_PATH_TYPES) and is_fast_collate_verified()
    )


def is_fast_collate_verified() -> bool:
    return get_verifier("fast collation", ("torch", "numpy")).passes_self_test(_run_collate_self_test)


class BatchCollator:
    """Collates a batch's samples, given their trace, into a BatchPlan."""

    def __init__(self, config: FetchConfig, context: FetchContext) -> None:
        self._config, self._current_row, self._allocate = config, context.current_row, context.allocate
        self._shared_memory_mode = (
            SharedMemoryCollateMode(context.allocate)
            if config.can_stack_in_arena and get_worker_info()
            else None
        )
        self._select_collation()

    def _select_collation(self) -> None:
        collate, collate_map, tensor_functions = torch_private.get_collate_functions()
        self._collate_functions = collate, dict(collate_map), tensor_functions
        self._collate_column = (
            _create_column_collator(self._allocate) if uses_default_collate(self._config) else None
        )

    def is_default_collate(self) -> bool:
        """Returns whether the collation is torch's own. A script may register a function at any time."""
        if self._collate_functions != torch_private.get_collate_functions():
            self._select_collation()
        return self._collate_column is not None

    def __call__(self, samples: Any, trace: BatchTrace | None) -> BatchPlan:
        config = self._config
        self._current_row[0] = NO_ROW  # later errors are not specific to one sample
        if not config.is_batched:
            return (
                self._run_custom_collate(samples[0], trace)
                if trace
                else BatchPlan(config.collate_fn(samples[0]))
            )
        if self.is_default_collate() and self._collate_column and type(samples) is list:
            if trace and trace.lazy_value_refs:
                return _plan_stacked_fields(samples, trace, self._collate_column, config.keep_on_host or ())
            return BatchPlan(batch_tree.zip_leaves(samples, self._collate_column))
        return self._run_custom_collate(samples, trace)

    def _run_custom_collate(self, samples: Any, trace: BatchTrace | None) -> BatchPlan:
        """Calls `collate_fn` on possibly lazy samples. `plan_collate_outputs` handles its lazy outputs."""
        if trace:
            trace.is_collating, trace.allocate = True, self._allocate
            if trace.lazy_value_refs and self._needs_raw_memory:
                trace.materialize_all("collate_fn", MaterializationReason.COLLATE_FN)
        if self._shared_memory_mode is None:
            return BatchPlan(self._config.collate_fn(samples))
        return BatchPlan(self._shared_memory_mode.run_collate_fn(self._config.collate_fn, samples))

    @functools.cached_property
    def _needs_raw_memory(self) -> bool:
        return find_raw_memory_reader(traverse_object_graph(self._config.collate_fn)) is not None


def _plan_stacked_fields(
    samples: list[BatchTree], trace: BatchTrace, collate_column: CollateColumnFn, keep_on_host: FieldNames
) -> BatchPlan:
    stacked_fields: list[StackedField] = []

    def plan_column(column: Column, stays_on_host: bool) -> BatchTree:
        stacked_field, value_types = create_stacked_field(column), set(map(type, column))
        subclasses = value_types - {LazyTensor, torch.Tensor}
        if stacked_field and all(
            _is_stack_result_plain_tensor(cls, patch_detection.get_tv_return_type()) for cls in subclasses
        ):
            stacked_field.stays_on_host = stays_on_host
            stacked_fields.append(stacked_field)
            return stacked_field
        if LazyTensor in value_types:
            column = [value.create_tensor() if type(value) is LazyTensor else value for value in column]
        return collate_column(column, stays_on_host)

    trace.has_stacked_fields = True
    return BatchPlan(batch_tree.zip_leaves(samples, plan_column, keep_on_host), stacked_fields, trace.offload)


@functools.lru_cache(maxsize=16)
def _is_stack_result_plain_tensor(tensor_type: type[torch.Tensor], tv_return_type: object) -> bool:
    return type(torch.stack([torch.zeros(1, 1, 1, device="cpu").as_subclass(tensor_type)])) is torch.Tensor


def _collate_arrays(
    allocate: AllocateFn, default_collate_fn: Callable[..., BatchTree], column: Column, **kwargs: Any
) -> BatchTree:
    first = column[0]
    # With more than 3 dimensions, torch may use the channels-last memory format for the batch.
    if (
        set(map(type, column)) == {np.ndarray}
        and first.dtype in _NUMPY_TO_TORCH_DTYPES
        and 0 < first.ndim <= 3
    ):
        strides = set().union(*set(map(operator.attrgetter("strides"), column)))
        is_viewable = all(stride >= 0 and stride % first.itemsize == 0 for stride in strides)  # as a tensor
        if is_viewable and first.size:
            with contextlib.suppress(TypeError, ValueError):  # numpy checks the dtypes and the other axes
                if len(set(map(len, column))) == 1:
                    out = allocate((len(column), *first.shape), _NUMPY_TO_TORCH_DTYPES[first.dtype])
                    np.concatenate(column, out=out.numpy().reshape(-1, *first.shape[1:]), casting="no")
                    return out
    return default_collate_fn(column, **kwargs)


def _collate_scalars(column: Column, **kwargs: Any) -> torch.Tensor:
    if len(set(map(type, column))) != 1:
        return torch.as_tensor(column)
    out = torch.empty(len(column), dtype=_NUMPY_TO_TORCH_DTYPES[column[0].dtype], device="cpu")
    out.numpy()[:] = np.fromiter(column, column[0].dtype, len(column))
    return out


_SCALAR_COLLATORS = {dtype.type: _collate_scalars for dtype in _NUMPY_TO_TORCH_DTYPES}


def _create_column_collator(allocate: AllocateFn) -> CollateColumnFn:
    """Returns an equivalent of `default_collate` that converts a column of numpy values in one call.

    Irregular columns are passed to torch's own function.
    """
    # The fast paths come last, so that they match only exact types and subclasses match torch's entries.
    collate, collate_map, _ = torch_private.get_collate_functions()
    functions: dict[Any, Callable[..., BatchTree]] = {**collate_map, **_SCALAR_COLLATORS}
    functions[np.ndarray] = functools.partial(_collate_arrays, allocate, functions[np.ndarray])

    directly_stacked_type = None if get_worker_info() else torch.Tensor  # workers stack into shared memory

    def collate_column(column: Column, _: bool) -> BatchTree:
        first = column[0]
        if type(first) is directly_stacked_type and first.layout is torch.strided and not first.is_nested:
            return torch.stack(column)  # type: ignore[arg-type]
        return functions.get(type(first), collate)(column, collate_fn_map=functions)

    return collate_column


def _run_collate_self_test() -> bool:
    pair = collections.namedtuple("pair", "left right")
    pixels = [make_test_pixels(3, 4, 4 + row)[:, :, row:] for row in range(2)]

    def create_sample(row: int, image: object) -> BatchTree:
        # torch 2.6 cannot collate numpy booleans.
        numbers = [dtype.type(row) for dtype in _NUMPY_TO_TORCH_DTYPES if dtype.kind != "b"]
        images = [pixels[row].T, torch.from_numpy(pixels[row])[None].mT]
        return image, {"b": [*images, str(row)], "c": str(row), "a": pair(numbers, (row, 0.5))}

    def run_fast_path() -> BatchTree:
        table, cpu_backend = get_identity_table(3), CpuBackend()
        with BatchTrace(FetchCounters(), cpu_backend) as trace:
            lazy_tensors = (
                LazyTensor.from_image_plan(trace, ImagePlan.from_pixels(image_pixels), table)
                for image_pixels in pixels
            )
            samples = [create_sample(row, image) for row, image in enumerate(lazy_tensors)]
            plan = _plan_stacked_fields(samples, trace, _create_column_collator(allocate_unshared_tensor), ())
            del samples
        return BatchBackend(cpu_backend, FetchContext(), stays_on_gpu=False).build_batch(plan)

    reference_samples = [
        create_sample(row, torch.from_numpy(image_pixels)) for row, image_pixels in enumerate(pixels)
    ]
    return are_results_equal(run_fast_path, lambda: default_collate(reference_samples))
