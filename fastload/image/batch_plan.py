"""Describes a batch whose pixels have not been computed yet."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastload.fetch_context import AllocateFn
from fastload.image.cpu_backend import WorkItem
from fastload.image.gpu.offload import GpuOffload
from fastload.image.tensor_plan import BatchRow, TensorPlan, as_uint_array
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private


class TensorLayout(NamedTuple):
    """The shape, strides and storage offset of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "TensorLayout":
        with torch_private.disable_torch_function():
            return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def create_contiguous(cls, shape: tuple[int, ...]) -> "TensorLayout":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def allocate_tensor(self, dtype: torch.dtype, allocate: AllocateFn) -> torch.Tensor:
        """Returns an uninitialized tensor with this layout, which must be dense."""
        return allocate(self.shape, dtype).as_strided_(self.shape, self.strides)


def create_row_work_items(rows: Sequence[BatchRow], out: torch.Tensor) -> list[WorkItem]:
    """Copies the tensors in `rows` into `out`, and returns a work item for each `TensorPlan` in `rows`.

    `out` has the shape (..., C, H, W).
    """
    work_items, out_array = [], as_uint_array(out)
    for index, row in zip(itertools.product(*map(range, out_array.shape[:-3])), rows, strict=True):
        if isinstance(row, TensorPlan):
            work_items.append(WorkItem(row.plan, functools.partial(row.write_pixels, out=out_array[index])))
        else:
            out[index] = row
    return work_items


class StackedField:
    """A placeholder for a tensor of images. Its `rows` all have the same shape and dtype.

    By default the rows are stacked along one new axis. `layout` may have any number of leading axes.
    """

    def __init__(self, rows: Sequence[BatchRow], layout: TensorLayout | None = None) -> None:
        self.rows = rows
        self.row_shape, self.dtype = tuple(rows[0].shape), rows[0].dtype
        contiguous_layout = TensorLayout.create_contiguous((len(rows), *self.row_shape))
        self.layout = layout or contiguous_layout
        self.is_contiguous = self.layout == contiguous_layout  # the GPU produces only contiguous fields
        self.stays_on_host = False  # whether `keep_on_host` names this field

    @property
    def tensor_plans(self) -> list[TensorPlan]:
        """The rows that have not been computed yet."""
        return [row for row in self.rows if isinstance(row, TensorPlan)]


@dataclass(slots=True)
class BatchPlan:
    """A batch in which each leaf of `tree` is either a final value or one of `stacked_fields`."""

    tree: BatchTree
    stacked_fields: Sequence[StackedField] = ()
    offload: GpuOffload | None = None  # with `gpu_decode`, the images that the GPU will decode

    @property
    def host_bytes(self) -> int:
        """The host memory that `stacked_fields` will need, in bytes."""
        sizes = (
            len(field.rows) * math.prod(field.row_shape) * field.dtype.itemsize
            for field in self.stacked_fields
        )
        return 0 if self.offload else sum(sizes)
