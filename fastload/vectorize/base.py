"""The VectorizedDataset interface, and functions that its implementations share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastload.fetch_context import AllocateFn
from fastload.system import resources
from fastload.system.batch_tree import BatchTree
from fastload.vectorize.program import INDEX_LIMIT
from fastload.vectorize.values import TORCH_DTYPES, NumpyArray, VectorizationError, view_as_array


class BatchIndices(NamedTuple):
    """A batch's indices, none of them negative."""

    array: NumpyArray  # of int64
    index_type: type  # the type of each index that `__getitem__` would receive

    @classmethod
    def from_sequence(cls, indices: Any) -> "BatchIndices":
        index_type = type(indices)
        if index_type is torch.Tensor and indices.dtype is torch.int64 and indices.is_cpu:
            array = view_as_array(indices)
        elif index_type is np.ndarray and indices.dtype in (np.int64, np.int32):
            array, index_type = indices.astype(np.int64, copy=False), indices.dtype.type
        elif index_type in (list, tuple, range) and len(index_types := set(map(type, indices))) == 1:
            index_type = index_types.pop()
            if index_type is torch.Tensor and all(
                index.dtype is torch.int64 and not index.ndim for index in indices
            ):
                indices = [index.item() for index in indices]
            elif index_type not in (int, np.int64, np.int32):
                raise VectorizationError("the indices are not integers")
            array = np.fromiter(indices, np.int64, len(indices))
        else:
            raise VectorizationError("the indices are not integers of one type")
        if array.ndim != 1 or np.bitwise_or.reduce(array) & -INDEX_LIMIT or not array.size:
            raise VectorizationError("an index is negative or too large")
        return cls(array, index_type)

    def get_first_index(self) -> Any:
        index = int(self.array[0])
        return (
            torch.tensor(index, device="cpu") if self.index_type is torch.Tensor else self.index_type(index)
        )


class VectorizedDataset:
    """Produces the result of `default_collate` for a batch, except that string columns are arrays."""

    sample_signature = ""  # a sample's structure and types: torch collates mixed ones differently
    self_test_key = ""  # identifies the computation, so that each distinct one is self-tested
    min_batch_size = 0.0  # smaller batches are faster to fetch row by row
    row_bytes = 0  # the bytes written per fetched row
    has_user_code = False  # if True, an index that is not vectorized may run arbitrary code
    children: tuple["VectorizedDataset", ...] = ()

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        """Returns the batch for `indices`. Raises if a sample might raise or differ when fetched eagerly."""
        raise NotImplementedError

    def is_up_to_date(self) -> bool:
        """Returns whether the dataset still behaves as it did when this object was created."""
        return all(child.is_up_to_date() for child in self.children)

    def has_private_memory(self) -> bool:
        """Returns whether a forked worker would get a copy of the data, and so not see later changes."""
        return all(child.has_private_memory() for child in self.children)

    def get_warning_categories(self) -> set[type[Warning]] | None:
        """Returns None if the samples never warn, and otherwise the categories that every sample emits."""
        category_sets = [
            categories
            for child in self.children
            if (categories := child.get_warning_categories()) is not None
        ]
        return set().union(*category_sets) if category_sets else None


def create_tensor_converter(dtype: np.dtype[Any]) -> Callable[[NumpyArray, AllocateFn], torch.Tensor]:
    """Returns a function that copies a column into a new tensor, with torch's layout and alignment."""
    torch_dtype = TORCH_DTYPES[dtype]

    def convert_column(column: NumpyArray, allocate: AllocateFn) -> torch.Tensor:
        tensor = allocate(column.shape, torch_dtype)
        tensor.numpy()[...] = column
        return tensor

    return convert_column


def is_contiguous_when_stacked(shape: tuple[int, ...], is_contiguous: bool) -> bool:
    """Returns False if torch may stack rows of `shape` in the channels-last memory format."""
    return len(shape) <= 3 or (is_contiguous and 1 not in shape)


def has_private_memory(data: Any) -> bool:
    """Returns whether the array or tensor `data` is in neither shared nor file-backed memory."""
    while isinstance(data, np.ndarray) and isinstance(data.base, np.ndarray | torch.Tensor):
        data = data.base
    if isinstance(data, np.ndarray):
        return bool(data.flags.owndata) or resources.is_private_memory(data.ctypes.data)
    is_borrowed = not data.untyped_storage().resizable()  # from numpy, and so possibly from a memmap
    return not data.is_shared() and (not is_borrowed or resources.is_private_memory(data.data_ptr()))
