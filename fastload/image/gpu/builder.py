"""Builds a batch's `GpuProgram`. It runs in the process that fetches the batch, and never calls CUDA."""

import functools
import itertools
import math
import pickle
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastload.device.deferred_field import MAX_SCRATCH_BYTES, DeferredField
from fastload.fetch_context import AllocateFn
from fastload.image.cpu_backend import WorkItem
from fastload.image.gpu import checks
from fastload.image.gpu.kernel_source import OPCODES
from fastload.image.gpu.offload import GpuOffload
from fastload.image.gpu.program import (
    FallbackJpeg,
    FallbackRow,
    GpuProgram,
    LaunchGroup,
    OutputFieldSpec,
    StructTable,
)
from fastload.image.jpeg.header import JpegHeader
from fastload.image.ops.base import MAX_COORDINATE_PIXELS, ImageOperation, ImageShape
from fastload.image.ops.geometry import CropOp
from fastload.image.plan import ImageSource
from fastload.image.tensor_plan import BatchRow, TensorPlan, as_uint_array
from fastload.metrics.counters import CpuDecodeReason

_SCAN_PADDING_BYTES = 512  # the kernel reads the last block in full, even if the scan is truncated
_BLOCK_BYTES, _PIXEL_BYTES, _NUMBER_BYTES = 128, 4, 4
_WORKSPACE_NUMBERS_PER_LINE = 9  # per line of the longest side; enough for the bicubic filter's taps

_IndexedTensorPlan = tuple[int, int, TensorPlan]  # field index, row index and plan


def _align_size(nbytes: int) -> int:
    return (nbytes + 15) & ~15


class _DataBufferBuilder:
    """Assigns offsets in a `GpuProgram`'s data buffer before the buffer is allocated."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[tuple[int, bytes | memoryview]] = []
        self._table_offsets: dict[bytes, int] = {}

    def reserve_bytes(self, nbytes: int) -> int:
        offset = _align_size(self.size)
        self.size = offset + nbytes
        return offset

    def add_bytes(self, part: bytes | memoryview) -> int:
        self._parts.append((offset := self.reserve_bytes(len(part)), part))
        return offset

    def add_deduplicated_table(self, table: bytes) -> int:
        if (offset := self._table_offsets.get(table)) is None:
            offset = self._table_offsets[table] = self.add_bytes(table)
        return offset

    def build_tensor(self, allocate: AllocateFn) -> torch.Tensor:
        tensor = allocate((self.size,), torch.uint8)
        memory = as_uint_array(tensor).data
        for offset, part in self._parts:
            memory[offset : offset + len(part)] = part
        return tensor


class _GroupStructs(NamedTuple):
    """The structs of one launch group, in the kernels' layout."""

    jpeg_structs: list[Sequence[int]]
    row_structs: dict[int, list[Sequence[int]]]  # keyed by field index


class _EncodedOperations(NamedTuple):
    """The bytecode of one row's operations, and the scratch memory that they need."""

    bytecode: list[float]
    buffer_bytes: int  # the size of each of the row's two image buffers
    workspace_bytes: int


def _encode_operations(
    operations: Sequence[ImageOperation], shape: ImageShape, data: _DataBufferBuilder
) -> _EncodedOperations | None:
    """Encodes `operations` as bytecode for csrc/transform.h. Returns None if one is unsupported."""
    bytecode: list[float] = []
    max_area, max_side = 0, max(shape)
    for operation in operations:
        instruction = operation.get_gpu_instruction(shape)
        # The kernels share their arithmetic with the C extension, so its failures apply to them too.
        if instruction is None or operation.get_verifier(shape[0]).failure_reason:
            return None
        for item in instruction:
            if isinstance(item, str):
                item = OPCODES[item]
            bytecode.append(data.add_deduplicated_table(item) if isinstance(item, bytes) else item)
        input_shape, shape = shape, operation.get_output_shape(shape)
        if not operation.is_view:
            max_area, max_side = max(max_area, operation.get_max_area(input_shape)), max(max_side, *shape)
    if max_side > MAX_COORDINATE_PIXELS:
        return None
    return _EncodedOperations(
        bytecode, _PIXEL_BYTES * max_area, _NUMBER_BYTES * _WORKSPACE_NUMBERS_PER_LINE * max_side
    )


def _compute_mcu_bounds(crop: CropOp, header: JpegHeader) -> tuple[int, int, int, int]:
    """Returns the (top, left, rows, columns) of the MCUs that `crop` needs.

    Chroma upsampling reads one pixel beyond the crop.
    """
    height, width = header.mcu_size
    vertical_margin, horizontal_margin = height // 16, width // 16
    top, left = max(crop.top - vertical_margin, 0) // height, max(crop.left - horizontal_margin, 0) // width
    bottom = (min(crop.top + crop.height + vertical_margin, header.height) - 1) // height
    right = (min(crop.left + crop.width + horizontal_margin, header.width) - 1) // width
    return top, left, bottom + 1 - top, right + 1 - left


class GpuProgramBuilder:
    """Adds a batch's image fields to a `GpuProgram`. The CPU computes the rows that the GPU cannot."""

    def __init__(self, offload: GpuOffload, allocate: AllocateFn, should_check_results: bool = True) -> None:
        """`should_check_results` is False in a self-test, whose rows must not count as real uses."""
        self._offload, self._allocate, self._should_check_results = offload, allocate, should_check_results
        self._program, self._data = GpuProgram(), _DataBufferBuilder()
        self._tensor_plans_by_source: dict[ImageSource, list[_IndexedTensorPlan]] = {}
        self._cpu_rows: list[tuple[int, int, BatchRow]] = []
        self._bytecode: list[float] = []
        self._groups, self._group_scratch_bytes = [_GroupStructs([], {})], 0
        self._fallback_jpegs: list[FallbackJpeg] = []

    def add_field(self, rows: Sequence[BatchRow], shape: Sequence[int], dtype: torch.dtype) -> DeferredField:
        field_index = len(self._program.fields)
        self._program.fields.append(OutputFieldSpec((len(rows), *shape), dtype))
        for row_index, row in enumerate(rows):
            if isinstance(row, TensorPlan):
                self._tensor_plans_by_source.setdefault(row.plan.source, []).append(
                    (field_index, row_index, row)
                )
            else:
                self._cpu_rows.append((field_index, row_index, row))
        return DeferredField(self._program, field_index)

    def finalize_program(self) -> list[WorkItem]:
        """Writes the program's data buffer, and returns the CPU work items that complete it."""
        program, data = self._program, self._data
        if not program.fields:
            return []
        for source, indexed_plans in self._tensor_plans_by_source.items():
            if source in self._offload.sources and (reason := self._add_jpeg(source, indexed_plans)):
                self._offload.fall_back_to_cpu([source], reason)
            if source in self._offload.sources:
                self._offload.mark_sent(source)
            else:
                self._cpu_rows += indexed_plans
        precomputed_rows = [
            (field_index, row_index, self._add_precomputed_row(field_index, row_index))
            for field_index, row_index, _ in self._cpu_rows
        ]
        for jpeg_structs, row_structs in self._groups:
            tables = {
                field_index: self._add_struct_table(structs) for field_index, structs in row_structs.items()
            }
            program.groups.append(LaunchGroup(self._add_struct_table(jpeg_structs), tables))
        program.bytecode_offset = data.add_bytes(array("d", self._bytecode).tobytes())
        program.pickle_offset = data.add_bytes(pickle.dumps((self._fallback_jpegs, precomputed_rows)))
        program.inputs = (memory := data.build_tensor(self._allocate),)
        work_items = []
        for (field_index, _, offset), (_, _, row) in zip(precomputed_rows, self._cpu_rows, strict=True):
            (_, *shape), dtype = program.fields[field_index]
            out = memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            if isinstance(row, TensorPlan):
                work_items.append(
                    WorkItem(row.plan, functools.partial(row.write_pixels, out=as_uint_array(out)))
                )
            else:
                out.copy_(row)
        return work_items

    def _add_struct_table(self, structs: list[Sequence[int]]) -> StructTable:
        numbers = array("q", itertools.chain.from_iterable(structs))
        return StructTable(self._data.add_bytes(numbers.tobytes()), len(structs))

    def _add_jpeg(
        self, source: ImageSource, tensor_plans: list[_IndexedTensorPlan]
    ) -> CpuDecodeReason | None:
        """Adds `source` and its `tensor_plans`. Returns None, or the reason why the CPU must decode it."""
        header = source.header
        assert header, "GpuOffload accepts only JPEG sources"
        crops, encoded_plans = [], []
        for _, _, (plan, _, _) in tensor_plans:
            operations = plan.operations
            if operations and type(crop := operations[0]) is CropOp:
                operations = operations[1:]
            else:
                crop = CropOp(0, 0, header.height, header.width)
            instructions = _encode_operations(
                operations, (header.component_count, crop.height, crop.width), self._data
            )
            if instructions is None:
                return CpuDecodeReason.UNSUPPORTED_OPERATION
            crops.append(crop)
            encoded_plans.append(instructions)
        region = CropOp.compute_bounding_crop(crops)
        mcu_bounds = _compute_mcu_bounds(region, header)
        interval_count = (
            math.prod(header.mcu_counts) // header.restart_interval + 1 if header.restart_interval else 1
        )
        sizes = [
            len(source.data) - header.scan_offset + _SCAN_PADDING_BYTES,
            4 * interval_count,
            _BLOCK_BYTES * mcu_bounds[2] * mcu_bounds[3] * header.blocks_per_mcu,
            _PIXEL_BYTES * region.height * region.width,
        ]
        for _, buffer_bytes, workspace_bytes in encoded_plans:
            sizes += buffer_bytes, buffer_bytes, workspace_bytes
        if (offsets := self._reserve_scratch(sizes)) is None:
            return CpuDecodeReason.TOO_LARGE
        file_offset = self._data.add_bytes(source.data)
        file_parameters = (
            file_offset,
            len(source.data),
            header.scan_offset,
            *header.frame_parameters,
            *header.table_offsets,
        )
        box = region.top, region.left, region.height, region.width
        self._groups[-1].jpeg_structs.append((*file_parameters, *box, *mcu_bounds, *offsets[:4]))
        fallback_rows = []
        for index, (indexed_plan, crop, instructions) in enumerate(
            zip(tensor_plans, crops, encoded_plans, strict=True)
        ):
            pixel_offset = (crop.top - region.top) * region.width + crop.left - region.left
            image_layout = offsets[3] + _PIXEL_BYTES * pixel_offset, crop.height, crop.width, region.width
            fallback_rows.append(
                self._add_tensor_plan(
                    indexed_plan, instructions, (*image_layout, *offsets[4 + 3 * index :][:3])
                )
            )
        self._fallback_jpegs.append((file_offset, len(source.data), fallback_rows))
        return None

    def _reserve_scratch(self, sizes: list[int]) -> list[int] | None:
        """Returns a scratch offset for each of `sizes`, starting a new group if the current one is full.

        Returns None if their sum exceeds `MAX_SCRATCH_BYTES`.
        """
        sizes = list(map(_align_size, sizes))
        if (total_bytes := sum(sizes)) > MAX_SCRATCH_BYTES:
            return None
        if self._group_scratch_bytes + total_bytes > MAX_SCRATCH_BYTES:
            self._groups.append(_GroupStructs([], {}))
            self._group_scratch_bytes = 0
        *offsets, self._group_scratch_bytes = itertools.accumulate(sizes, initial=self._group_scratch_bytes)
        self._program.scratch_bytes = max(self._program.scratch_bytes, self._group_scratch_bytes)
        return offsets

    def _add_tensor_plan(
        self, indexed_plan: _IndexedTensorPlan, instructions: _EncodedOperations, buffer_layout: Sequence[int]
    ) -> FallbackRow:
        field_index, row_index, (plan, table, erased_regions) = indexed_plan
        self._add_row_struct(field_index, row_index, buffer_layout)
        counts = self._program.operation_counts
        for key in (
            (checks.DECODE_OPERATION_KEY, *map(checks.get_operation_key, plan.operations))
            if self._should_check_results
            else ()
        ):
            counts[key] = counts.get(key, 0) + 1
        tables_offset = self._data.add_deduplicated_table(table.value_bytes)
        self._bytecode += (*instructions.bytecode, OPCODES["store"], tables_offset)
        stored_regions = [
            (slices, self._data.add_bytes(as_uint_array(values).data.cast("B")))
            for slices, values in erased_regions
        ]
        for slices, offset in stored_regions:
            starts, lengths = (
                [axis_slice.start for axis_slice in slices],
                [axis_slice.stop - axis_slice.start for axis_slice in slices],
            )
            self._bytecode += (OPCODES["erase"], offset, *starts, *lengths)
        self._bytecode.append(OPCODES["end"])
        return field_index, row_index, plan.operations, tables_offset, stored_regions

    def _add_precomputed_row(self, field_index: int, row_index: int) -> int:
        """Adds a row that the CPU computes, encoded as one erased region. Returns its data offset."""
        (_, *shape), dtype = self._program.fields[field_index]
        offset = self._data.reserve_bytes(math.prod(shape) * dtype.itemsize)
        self._add_row_struct(field_index, row_index, [0] * 7)
        self._bytecode += (OPCODES["erase"], offset, 0, 0, 0, *shape, OPCODES["end"])
        return offset

    def _add_row_struct(self, field_index: int, row_index: int, buffer_layout: Sequence[int]) -> None:
        """Adds the struct of the row whose bytecode will be appended next."""
        shape, dtype = self._program.fields[field_index]
        struct = (row_index, len(self._bytecode), *shape[1:], dtype.itemsize, *buffer_layout)
        self._groups[-1].row_structs.setdefault(field_index, []).append(struct)
