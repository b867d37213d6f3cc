"""Vectorizes TensorDataset and torch's wrappers, and selects the VectorizedDataset for any dataset."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from fastload.fetch_context import AllocateFn
from fastload.inspection import patch_detection
from fastload.inspection.dataset_wrappers import can_unwrap_dataset
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private
from fastload.vectorize import arrow
from fastload.vectorize.base import (
    BatchIndices,
    VectorizedDataset,
    has_private_memory,
    is_contiguous_when_stacked,
)
from fastload.vectorize.traced_dataset import TracedDataset
from fastload.vectorize.values import VectorizationError

_MAX_TRACED_CHILDREN = 16
_CONCAT_OVERHEAD_ROWS = 4


def vectorize_dataset(dataset: Any, example_indices: BatchIndices) -> VectorizedDataset:
    """Returns the VectorizedDataset for `dataset`, tracing any user code at the first of `example_indices`.

    Raises:
        VectorizationError: `dataset` must be fetched row by row.
    """
    if vectorized_class := _VECTORIZED_CLASSES.get(type(dataset)):
        if not (patch_detection.is_unpatched_class(type(dataset)) and can_unwrap_dataset(dataset)):
            raise VectorizationError(f"torch's {type(dataset).__name__} has been patched")
        return vectorized_class(dataset, example_indices)
    return (
        arrow.VectorizedArrowDataset(dataset)
        if arrow.is_arrow_dataset(dataset)
        else TracedDataset(dataset, example_indices)
    )


def select_rows(column: Any, row_indices: torch.Tensor, allocate: AllocateFn) -> Any:
    """Returns the rows at `row_indices` of `column`, which is a tensor or an array of strings."""
    if type(column) is np.ndarray:
        return column[row_indices.numpy()]
    return torch.index_select(
        column, 0, row_indices, out=allocate((len(row_indices), *column.shape[1:]), column.dtype)
    )


def to_index_tensor(indices: BatchIndices) -> torch.Tensor:
    return torch.from_numpy(np.require(indices.array, requirements=["C", "W"]))


class _VectorizedTorchDataset(VectorizedDataset):
    """Base class for vectorizing torch's own dataset classes."""

    def __init__(self, dataset: Any, children: Sequence[VectorizedDataset]) -> None:
        self._dataset, self.children = dataset, tuple(children)
        self._initial_state = self._get_current_state()
        self.self_test_key = (
            f"{type(dataset).__name__}({', '.join(child.self_test_key for child in children)})"
        )
        self.sample_signature = " ".join(child.sample_signature for child in children)
        self.min_batch_size = max((child.min_batch_size for child in children), default=0)
        self.row_bytes = sum(child.row_bytes for child in children)
        self.has_user_code = any(child.has_user_code for child in children)

    def _get_guarded_objects(self) -> list[object]:
        raise NotImplementedError

    def _get_current_state(self) -> list[object]:
        cls = type(self._dataset)
        instance_getitems = vars(self._dataset).get("__getitems__")
        return [
            cls.__getitem__,
            getattr(cls, "__getitems__", None),
            instance_getitems,
            *self._get_guarded_objects(),
        ]

    def is_up_to_date(self) -> bool:
        current_state = self._get_current_state()
        is_same = len(current_state) == len(self._initial_state) and all(
            map(operator.is_, current_state, self._initial_state)
        )
        return is_same and super().is_up_to_date()


class _VectorizedTensorDataset(_VectorizedTorchDataset):
    def __init__(self, dataset: Any, example_indices: BatchIndices) -> None:
        super().__init__(dataset, [])
        tensors = self._get_validated_tensors()
        self.sample_signature = f"{len(tensors)} tensors"
        self.row_bytes = sum(tensor.nbytes // max(1, len(tensor)) for tensor in tensors)

    def _get_guarded_objects(self) -> list[object]:
        return []

    def _get_validated_tensors(self) -> Sequence[torch.Tensor]:
        tensors: Sequence[torch.Tensor] = self._dataset.tensors
        for tensor in tensors:
            is_plain = type(tensor) is torch.Tensor and torch_private.is_dense_cpu_tensor(tensor)
            if not (
                is_plain
                and tensor.ndim
                and is_contiguous_when_stacked(tensor.shape[1:], tensor.is_contiguous())
            ):
                raise VectorizationError("a tensor is not a plain, dense CPU tensor")
        if not tensors:
            raise VectorizationError("the dataset has no tensors")
        return tensors

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        rows = to_index_tensor(indices)
        return [select_rows(tensor, rows, allocate) for tensor in self._get_validated_tensors()]

    def has_private_memory(self) -> bool:
        return all(map(has_private_memory, self._dataset.tensors))


class _VectorizedSubset(_VectorizedTorchDataset):
    def __init__(self, dataset: Any, example_indices: BatchIndices) -> None:
        self._dataset = dataset
        super().__init__(dataset, [vectorize_dataset(dataset.dataset, self._map_indices(example_indices))])

    def _get_guarded_objects(self) -> list[object]:
        return [self._dataset.dataset]

    def _map_indices(self, indices: BatchIndices) -> BatchIndices:
        subset_indices = self._dataset.indices
        if type(subset_indices) in (torch.Tensor, np.ndarray):
            return BatchIndices.from_sequence(subset_indices[np.array(indices.array)])
        if type(subset_indices) not in (list, tuple, range):  # a pandas Series is indexed by label
            raise VectorizationError(f"the Subset's indices are a {type(subset_indices).__name__}")
        return BatchIndices.from_sequence(list(map(subset_indices.__getitem__, indices.array.tolist())))

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        return self.children[0].fetch_batch(self._map_indices(indices), allocate)


class _VectorizedConcatDataset(_VectorizedTorchDataset):
    def __init__(self, dataset: Any, example_indices: BatchIndices) -> None:
        self._start_indices, children = [0, *dataset.cumulative_sizes], list[VectorizedDataset]()
        for child_index, child in enumerate(dataset.datasets):
            if (size := self._start_indices[child_index + 1] - self._start_indices[child_index]) > 0:
                children.append(
                    vectorize_dataset(child, BatchIndices(np.array([size // 2]), example_indices.index_type))
                )
            if sum(vectorized.has_user_code for vectorized in children) > _MAX_TRACED_CHILDREN:
                raise VectorizationError("a batch would come from too many datasets")
        self._start_indices = sorted(set(self._start_indices))
        super().__init__(dataset, children)
        if len({child.sample_signature for child in children}) != 1:
            raise VectorizationError("the ConcatDataset's samples differ in type or shape")
        self.sample_signature, self.row_bytes = (
            children[0].sample_signature,
            max(child.row_bytes for child in children),
        )
        self.min_batch_size = sum(
            child.min_batch_size + _CONCAT_OVERHEAD_ROWS for child in children if child.has_user_code
        )

    def _get_guarded_objects(self) -> list[object]:
        return [*self._dataset.datasets, *self._dataset.cumulative_sizes]

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        sort_order = indices.array.argsort()
        sorted_indices = indices.array[sort_order]
        boundaries = sorted_indices.searchsorted(self._start_indices).tolist()
        if boundaries[-1] != len(sorted_indices):
            raise VectorizationError("an index is out of range")
        child_ranges = zip(self.children, self._start_indices, boundaries, boundaries[1:], strict=False)
        child_batches = [
            child.fetch_batch(BatchIndices(sorted_indices[low:high] - start, indices.index_type), allocate)
            for child, start, low, high in child_ranges
            if low < high
        ]
        inverse_order = torch.from_numpy(sort_order.argsort())

        def concatenate(columns: Sequence[Any], _: bool) -> Any:
            if len({(column.dtype, column.shape[1:]) for column in columns}) > 1:
                raise VectorizationError("the ConcatDataset's samples differ in type or shape")
            joined = np.concatenate(columns) if type(columns[0]) is np.ndarray else torch.cat(list(columns))
            return select_rows(joined, inverse_order, allocate)

        return batch_tree.zip_leaves(child_batches, concatenate)


class _VectorizedStackDataset(_VectorizedTorchDataset):
    def __init__(self, dataset: Any, example_indices: BatchIndices) -> None:
        datasets = dataset.datasets
        self._field_names = list(datasets) if isinstance(datasets, dict) else None
        super().__init__(
            dataset,
            [
                vectorize_dataset(child, example_indices)
                for child in (datasets.values() if self._field_names else datasets)
            ],
        )
        self.sample_signature = f"{self._field_names}({self.sample_signature})"

    def _get_guarded_objects(self) -> list[object]:
        datasets = self._dataset.datasets
        return [*datasets, *datasets.values()] if isinstance(datasets, dict) else list(datasets)

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        fields = [child.fetch_batch(indices, allocate) for child in self.children]
        return dict(zip(self._field_names, fields, strict=True)) if self._field_names else fields


_VECTORIZED_CLASSES: dict[type, Callable[[Any, BatchIndices], VectorizedDataset]] = {
    TensorDataset: _VectorizedTensorDataset,
    Subset: _VectorizedSubset,
    ConcatDataset: _VectorizedConcatDataset,
    StackDataset: _VectorizedStackDataset,
}
