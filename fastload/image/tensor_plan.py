"""Describes one image tensor: an `ImagePlan`, a lookup table for each channel, and any erased regions.

Dtype conversion, Normalize and all other elementwise arithmetic are folded into the tables. A table is
computed by running the same arithmetic on all 256 levels, so it is bit-exact in every dtype.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastload.device.deferred_field import DeviceInterface, LaunchResult, RowCorrection
from fastload.image import native
from fastload.image.ops.base import ImageShape
from fastload.image.ops.color import LookupOp
from fastload.image.plan import ImagePlan
from fastload.metrics.counters import FetchCounters
from fastload.system import fallback

_UINT_DTYPES_BY_ITEMSIZE = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_MAX_CACHED_TABLES = 256  # per process; a transform may scale each sample by a new random number
_derived_table_cache: "dict[tuple[LookupTable, Hashable], LookupTable | None]" = {}


def as_uint_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a view of the memory of `tensor` as unsigned integers.

    `Tensor.numpy()` does not support bfloat16, and would make the tensor's storage non-resizable.
    """
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory: Any = (ctypes.c_char * (tensor.nbytes and last_offset + tensor.itemsize)).from_address(
        tensor.data_ptr()
    )
    memory.owner = tensor
    return np.ndarray(tensor.shape, _UINT_DTYPES_BY_ITEMSIZE[tensor.itemsize], memory, 0, strides)


def create_level_ramp(channels: int) -> np.ndarray:
    """Returns (C, 2, 256) pixels with every level. The second row makes a tensor's layout observable."""
    return np.tile(np.arange(256, dtype=np.uint8), (channels, 2, 1))


class LookupTable:
    """A level ramp after transforms. An image with the same transforms has its values, dtype and layout."""

    def __init__(self, transformed_ramp: torch.Tensor) -> None:
        self.transformed_ramp = transformed_ramp
        self.dtype = transformed_ramp.dtype
        self.channel_values = transformed_ramp[:, 0].clone(memory_format=torch.contiguous_format)
        self.value_bytes = as_uint_array(self.channel_values).tobytes()
        self.is_identity = self.dtype is torch.uint8 and self.value_bytes == bytes(range(256)) * len(
            transformed_ramp
        )
        self._ramp_strides = transformed_ramp.stride()

    def apply_function(
        self, cache_key: Hashable, function: Callable[[torch.Tensor], torch.Tensor]
    ) -> "LookupTable | None":
        """Returns the table after `function`, or None if `function` must run on the real image.

        `cache_key` identifies `function` and its parameters.
        """
        if (table := _derived_table_cache.get((self, cache_key), self)) is not self:
            return table
        table = None
        with fallback.suppress_and_log("a lookup table; the transform will run on the real image"):
            levels = function(self.transformed_ramp.clone())
            has_supported_dtype = levels.itemsize in _UINT_DTYPES_BY_ITEMSIZE and not levels.is_complex()
            if has_supported_dtype and levels.shape == self.transformed_ramp.shape:
                table = LookupTable(levels)
        if len(_derived_table_cache) >= _MAX_CACHED_TABLES:
            _derived_table_cache.clear()
        _derived_table_cache[self, cache_key] = table
        return table

    def compute_strides(self, shape: ImageShape) -> tuple[int, ...]:
        channels, height, width = shape
        if self._ramp_strides[2] == 1:
            return (1 if self._ramp_strides[0] == 1 else height * width), width, 1
        return 1, width * channels, channels

    def write_pixels(self, pixels: np.ndarray, out: np.ndarray) -> None:
        if self.is_identity:
            native.copy_into(pixels, out)
        else:
            native.apply_lookup_tables(pixels, self.value_bytes, out)


@functools.cache
def get_identity_table(channels: int) -> LookupTable:
    return LookupTable(torch.from_numpy(create_level_ramp(channels)))


class ErasedRegion(NamedTuple):
    """Values assigned to a rectangle of a tensor, as by RandomErasing."""

    slices: tuple[slice, ...]
    values: torch.Tensor  # contiguous, with the region's shape and the image's dtype


class TensorPlan(NamedTuple):
    """Describes one image tensor that has not been computed yet."""

    plan: ImagePlan
    table: LookupTable
    erased_regions: tuple[ErasedRegion, ...] = ()

    @property
    def shape(self) -> ImageShape:
        return self.plan.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    def uses_only_table(self, table: LookupTable) -> bool:
        """Returns whether applying `table` to the result of `plan` is enough to produce this tensor."""
        is_equal = self.table is table or (self.dtype, self.table.value_bytes) == (
            table.dtype,
            table.value_bytes,
        )
        return is_equal and not self.erased_regions

    def to_uint8_plan(self) -> ImagePlan | None:
        """Returns a plan for this tensor's values, or None unless it is uint8 with no erased regions."""
        if self.dtype is not torch.uint8 or self.erased_regions:
            return None
        return (
            self.plan
            if self.table.is_identity
            else self.plan.append_operation(LookupOp(self.table.value_bytes))
        )

    def update_counters(self, counters: FetchCounters) -> None:
        """Adds the operations that `write_pixels` performs to `counters`."""
        operation_counts = counters.native if native.IS_COMPILED else counters.pillow
        operation_counts["to_tensor"] += 1
        if self.erased_regions:
            operation_counts["erase"] += len(self.erased_regions)

    def write_pixels(self, pixels: np.ndarray, out: np.ndarray) -> None:
        """Converts `pixels`, the result of `plan`, into `out`, an array from `as_uint_array`."""
        self.table.write_pixels(pixels, out)
        for slices, values in self.erased_regions:
            out[slices] = as_uint_array(values)


BatchRow = TensorPlan | torch.Tensor


def _apply_lookup_tables(out: torch.Tensor, pixels: torch.Tensor, tables: torch.Tensor) -> None:
    table_offsets = torch.arange(0, tables.numel(), 256, dtype=torch.int32, device=pixels.device)
    torch.index_select(tables.view(-1), 0, (pixels + table_offsets[:, None, None]).view(-1), out=out.view(-1))


@dataclass(eq=False)
class DeviceTableLookup:
    """Computes one field on the device. `inputs` are (N, C, H, W) uint8 pixels and (C, 256) tables."""

    inputs: tuple[torch.Tensor, torch.Tensor]
    scratch_bytes, failure_reason = 0, ""

    def run_on_device(
        self, device: DeviceInterface, inputs: list[torch.Tensor], scratch: torch.Tensor
    ) -> LaunchResult:
        out = device.empty(inputs[0].shape, inputs[1].dtype)
        device.run_function(_apply_lookup_tables, out, *inputs)
        return LaunchResult([out])

    def compute_corrections(self, flags: torch.Tensor, counters: FetchCounters) -> list[RowCorrection]:
        return []  # a table lookup cannot fail

    def run_on_cpu(self, counters: FetchCounters) -> list[torch.Tensor]:
        out = torch.empty(self.inputs[0].shape, dtype=self.inputs[1].dtype, device="cpu")
        _apply_lookup_tables(out, *self.inputs)
        return [out]
