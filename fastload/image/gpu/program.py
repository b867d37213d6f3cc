"""A batch's files and plans in the kernels' format. builder.py creates it, and the prefetcher runs it."""

import functools
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from fastload.device.deferred_field import DeviceInterface, LaunchGrid, LaunchResult, RowCorrection
from fastload.image import native
from fastload.image.cpu_backend import CpuBackend, WorkItem
from fastload.image.gpu import checks
from fastload.image.gpu.kernel_source import get_kernel_source
from fastload.image.jpeg.header import read_header
from fastload.image.ops.base import ImageOperation, ImageShape
from fastload.image.plan import ImagePlan, ImageSource
from fastload.image.tensor_plan import as_uint_array
from fastload.metrics.counters import CpuDecodeReason, FetchCounters
from fastload.verification.verifier import FastPathVerifier

_cpu_backend = CpuBackend()


class OutputFieldSpec(NamedTuple):
    """The shape and dtype of one output tensor of a `GpuProgram`."""

    shape: tuple[int, ...]  # rows, channels, height and width
    dtype: torch.dtype


class StructTable(NamedTuple):
    """An array of kernel structs in the program's data buffer."""

    offset: int
    struct_count: int


class LaunchGroup(NamedTuple):
    """A set of images that fit in the scratch memory together."""

    jpeg_table: StructTable
    row_tables: dict[int, StructTable]  # keyed by field index


# Field index, row index, operations, offset of the lookup tables, and each erased region's slices and offset.
FallbackRow = tuple[int, int, tuple[ImageOperation, ...], int, list[tuple[tuple[slice, ...], int]]]
FallbackJpeg = tuple[int, int, list[FallbackRow]]  # file offset, file length and rows
PrecomputedRow = tuple[int, int, int]  # field index, row index and data offset of a row computed on the CPU
_GetRowFn = Callable[[int, int], np.ndarray]  # returns the output array for a field index and a row index


@dataclass(eq=False)
class GpuProgram:
    """Computes a batch's image fields on the GPU, bit-identical to the CPU backend's.

    Its Python overhead does not grow with the batch size. One tensor holds the files, the tables, the
    kernels' structs and the pickled plans, which are unpickled only for verification or a CPU fallback.
    """

    fields: list[OutputFieldSpec] = field(default_factory=list)
    groups: list[LaunchGroup] = field(default_factory=list)
    inputs: tuple[torch.Tensor, ...] = ()
    scratch_bytes: int = 0
    bytecode_offset: int = 0
    pickle_offset: int = 0
    operation_counts: dict[checks.OperationKey, int] = field(default_factory=dict)  # the uses to verify

    def run_on_device(
        self, device: DeviceInterface, inputs: list[torch.Tensor], scratch: torch.Tensor
    ) -> LaunchResult:
        """Enqueues the kernels. The result has one error flag per JPEG, which is set for corrupt data."""
        (data,), launch = inputs, functools.partial(device.launch_kernel, get_kernel_source())
        outputs = [device.empty(*spec) for spec in self.fields]
        jpeg_count = sum(group.jpeg_table.struct_count for group in self.groups)
        flags = device.empty([max(1, jpeg_count)], torch.int32)
        bytecode, first_jpeg_index = data[self.bytecode_offset :], 0
        with device.use_context():
            for (offset, struct_count), row_tables in self.groups:
                if struct_count:
                    jpeg_structs, group_flags = data[offset:], flags[first_jpeg_index:]
                    launch(
                        "entropy", LaunchGrid(struct_count, 1, 512), jpeg_structs, data, scratch, group_flags
                    )
                    launch("samples", LaunchGrid(struct_count, 8, 128), jpeg_structs, scratch, group_flags)
                    launch("colour", LaunchGrid(struct_count, 16, 256), jpeg_structs, scratch)
                    first_jpeg_index += struct_count
                for field_index, (offset, struct_count) in row_tables.items():
                    out = outputs[field_index]
                    launch(
                        "transform",
                        LaunchGrid(struct_count, 1, 512),
                        data[offset:],
                        bytecode,
                        data,
                        scratch,
                        out,
                    )
        if not jpeg_count:
            return LaunchResult(outputs)
        self._checked_rows = self._download_rows_to_check(device, outputs)
        return LaunchResult(outputs, device.copy_to_host(flags))

    @property
    def failure_reason(self) -> str:
        verifiers = map(checks.get_gpu_verifier, self.operation_counts)
        return next(
            (
                f"{verifier.name}: {verifier.failure_reason}"
                for verifier in verifiers
                if verifier.failure_reason
            ),
            "",
        )

    def _download_rows_to_check(
        self, device: DeviceInterface, outputs: list[torch.Tensor]
    ) -> dict[FastPathVerifier, list[checks.CheckedRow]]:
        """Selects every row with an operation on probation, and one row for each sampled check."""
        counts = self.operation_counts.items()
        due_keys = [key for key, count in counts if checks.get_gpu_verifier(key).is_check_due(0, count)]
        jpegs, _ = self._load_fallback_data() if due_keys else ([], [])

        @functools.cache
        def download_row(jpeg_index: int, plan_index: int) -> checks.CheckedRow:
            field_index, row_index, *_ = jpegs[jpeg_index][2][plan_index]
            compute_expected = functools.partial(self._compute_reference_row, jpegs[jpeg_index], plan_index)
            actual = device.copy_to_host(outputs[field_index][row_index])
            return checks.CheckedRow(jpeg_index, actual, functools.cache(compute_expected))

        rows_by_verifier = {}
        # Decoding is checked last, so that a mismatch is attributed to a specific operation.
        for key in sorted(due_keys, key=checks.DECODE_OPERATION_KEY.__eq__):
            verifier = checks.get_gpu_verifier(key)
            indices = [
                (jpeg_index, plan_index)
                for jpeg_index, (_, _, fallback_rows) in enumerate(jpegs)
                for plan_index, (_, _, operations, _, _) in enumerate(fallback_rows)
                if key == checks.DECODE_OPERATION_KEY or key in map(checks.get_operation_key, operations)
            ]
            selected = indices if verifier.is_on_probation() and not verifier.failure_reason else indices[:1]
            rows_by_verifier[verifier] = [download_row(*index_pair) for index_pair in selected]
        return rows_by_verifier

    def _compute_reference_row(self, jpeg: FallbackJpeg, plan_index: int) -> np.ndarray:
        offset, length, fallback_rows = jpeg
        field_index, _, operations, *_ = fallback_row = fallback_rows[plan_index]
        shape, dtype = self.fields[field_index]
        pixels = checks.compute_reference_pixels(
            as_uint_array(self.inputs[0])[offset : offset + length].tobytes(), operations
        )
        self._write_row(fallback_row, out := np.empty(shape[1:], f"u{dtype.itemsize}"), pixels)
        return out

    def compute_corrections(self, flags: torch.Tensor, counters: FetchCounters) -> list[RowCorrection]:
        corrections: list[RowCorrection] = []

        def allocate_row(field_index: int, row_index: int) -> np.ndarray:
            shape, dtype = self.fields[field_index]
            corrections.append(
                RowCorrection(field_index, row_index, torch.empty(shape[1:], dtype=dtype, device="cpu"))
            )
            return as_uint_array(corrections[-1].values)

        checked_rows, self._checked_rows = self._checked_rows, {}
        if not checks.verify_rows(checked_rows, as_uint_array(flags)) or self.failure_reason:
            self._run_jpegs_on_cpu(
                self._load_fallback_data()[0], allocate_row, CpuDecodeReason.MISMATCH, counters
            )
        elif corrupt_indices := np.flatnonzero(as_uint_array(flags)).tolist():
            jpegs, _ = self._load_fallback_data()
            self._run_jpegs_on_cpu(
                [jpegs[index] for index in corrupt_indices],
                allocate_row,
                CpuDecodeReason.CORRUPT_DATA,
                counters,
            )
        return corrections

    def run_on_cpu(self, counters: FetchCounters) -> list[torch.Tensor]:
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self.fields]
        output_arrays, (jpegs, precomputed_rows) = (
            list(map(as_uint_array, outputs)),
            self._load_fallback_data(),
        )
        for field_index, row_index, offset in precomputed_rows:
            self._copy_from_buffer(output_arrays[field_index][row_index], offset)
        self._run_jpegs_on_cpu(
            jpegs,
            lambda field_index, row_index: output_arrays[field_index][row_index],
            CpuDecodeReason.OUT_OF_MEMORY,
            counters,
        )
        return outputs

    def _load_fallback_data(self) -> tuple[list[FallbackJpeg], list[PrecomputedRow]]:
        return pickle.loads(as_uint_array(self.inputs[0])[self.pickle_offset :].data)  # type: ignore[no-any-return]

    def _copy_from_buffer(self, out: np.ndarray, offset: int) -> None:
        out[...] = (
            as_uint_array(self.inputs[0])[offset : offset + out.nbytes].view(out.dtype).reshape(out.shape)
        )

    def _write_row(self, fallback_row: FallbackRow, out: np.ndarray, pixels: np.ndarray) -> None:
        *_, tables_offset, erased_regions = fallback_row
        tables = as_uint_array(self.inputs[0])[tables_offset:][: 256 * len(out) * out.itemsize]
        native.apply_lookup_tables(pixels, tables.tobytes(), out)
        for slices, offset in erased_regions:
            self._copy_from_buffer(out[slices], offset)

    def _run_jpegs_on_cpu(
        self,
        jpegs: Iterable[FallbackJpeg],
        get_row: _GetRowFn,
        reason: CpuDecodeReason,
        counters: FetchCounters,
    ) -> None:
        data, work_items = as_uint_array(self.inputs[0]), []
        for offset, length, fallback_rows in jpegs:
            file_bytes = data[offset : offset + length].tobytes()
            source = ImageSource(None, file_bytes, read_header(file_bytes))
            for fallback_row in fallback_rows:
                field_index, row_index, operations, *_ = fallback_row
                shape: ImageShape = self.fields[field_index].shape[1:]  # type: ignore[assignment]
                sink = functools.partial(self._write_row, fallback_row, get_row(field_index, row_index))
                work_items.append(WorkItem(ImagePlan(source, operations, shape), sink))
            counters.images_on_gpu -= 1
            counters.images_on_host[reason] += 1
        _cpu_backend.run_work_items(work_items, counters)
