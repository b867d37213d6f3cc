"""Copies batches to a GPU on a side stream, and computes their deferred fields there.

A transfer has two steps. Starting it enqueues its copies and kernels. Finishing it waits for them, if the
host needs to, and corrects the rows that the kernels flagged. The next batch may be started between the two.

Ownership:
- A started batch holds the worker's blocks that its copies read, so it must be finished before it is dropped.
- Device memory is allocated on the copy stream. On delivery, the consumer's current stream waits for the
  batch's event and is recorded on every tensor, so the allocator does not reuse them while they are in use.
- Scratch memory is used only on the copy stream, by one batch at a time.
- A field that is copied back to the host is in pinned memory that torch allocated, and its copy is complete.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fastload.device.copy import is_movable, move_to_device, validate_keep_on_host
from fastload.device.cuda import CudaDevice
from fastload.device.deferred_field import MAX_SCRATCH_BYTES, DeferredField, DeviceWork, LaunchResult
from fastload.device.pinned_memory import FindSegmentFn, PinnedMemoryRegistry
from fastload.device.uploader import TensorUploader
from fastload.metrics.counters import FetchCounters
from fastload.metrics.loader_metrics import FastPathStatus
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree, FieldNames
from fastload.system.compat import torch_private

_OUT_OF_MEMORY_REASON = "the GPU, or pinned memory, ran out"

_FieldsByWork = dict[DeviceWork, list[torch.Tensor]]
_DeviceTensorIterator = Iterator[torch.Tensor]  # uploaded tensors, in the order of their host tensors
FinishTransferFn = Callable[[FetchCounters], BatchTree]  # returned by starting a transfer; returns the batch
StartTransferFn = Callable[[BatchTree], FinishTransferFn]


@dataclass
class _InFlightBatch:
    """One batch's work on the copy stream, which is complete once `event` is."""

    host_tensors: list[torch.Tensor]
    launch_results: dict[DeviceWork, LaunchResult] = field(default_factory=dict)
    event: torch.cuda.Event = field(init=False)
    uses_worker_memory: bool = False

    @property
    def fields(self) -> _FieldsByWork:
        return {work: launch_result.fields for work, launch_result in self.launch_results.items()}

    @property
    def error_flags(self) -> dict[DeviceWork, torch.Tensor]:
        return {work: flags for work, (_, flags) in self.launch_results.items() if flags is not None}


class PendingTransfer(NamedTuple):
    """A batch whose copies have been enqueued. Its data is valid once `event` is complete."""

    batch: BatchTree
    event: torch.cuda.Event
    device_tensors: list[torch.Tensor]  # one for each device allocation
    keep_on_host: FieldNames
    deferred_leaf_ids: set[int]  # the ids of leaves that must be moved on the consumer's own stream


class GpuDecodeState:
    """Whether a GPU may decode: it is enabled from a passed self-test until the process's first failure."""

    def __init__(self) -> None:
        self.has_run_self_test = False
        self.failure_reason = ""

    @property
    def is_enabled(self) -> bool:
        return self.has_run_self_test and not self.failure_reason

    def get_status(self) -> FastPathStatus:
        return FastPathStatus(self.is_enabled, self.failure_reason)

    def disable(self, reason: str) -> None:
        if not self.failure_reason:
            self.failure_reason = reason
            message = f"gpu_decode is off, and the CPU computes the same batches instead: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class _TensorCollector(TorchFunctionMode):
    """Collects the tensors that an object's `to` method creates, wherever the object stores them."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        self.tensors += [tensor for tensor in outputs if isinstance(tensor, torch.Tensor)]
        return result


def _is_plain_cpu_tensor(value: BatchTree) -> bool:
    return type(value) is torch.Tensor and torch_private.is_dense_cpu_tensor(value) and value.numel() > 0


def _is_pinnable(value: BatchTree) -> bool:
    """Returns whether a pinned copy of `value` is equivalent to it."""
    return _is_plain_cpu_tensor(value) and value.is_contiguous() and not vars(value)


def _get_device_works(leaves: list[BatchTree]) -> list[DeviceWork]:
    return list(dict.fromkeys(leaf.work for leaf in leaves if type(leaf) is DeferredField))


def _get_work_inputs(works: list[DeviceWork]) -> list[torch.Tensor]:
    return [tensor for work in works for tensor in work.inputs]


def _fill_deferred_fields(batch: BatchTree, fields: _FieldsByWork) -> BatchTree:
    return batch_tree.map_leaves(
        batch, lambda leaf: fields[leaf.work][leaf.field_index] if type(leaf) is DeferredField else leaf
    )


class CudaPrefetcher:
    """Transfers batches to one GPU. Loaders that use the same device at the same time share it.

    Any thread may call `start_transfer`. `wait_for_transfer` then makes the batch safe to use.
    """

    def __init__(self, cuda: CudaDevice, decode_state: GpuDecodeState, find_segment: FindSegmentFn) -> None:
        self.cuda, self.decode_state = cuda, decode_state
        self._uploader = TensorUploader(cuda, PinnedMemoryRegistry(cuda, find_segment))
        self._scratch: torch.Tensor | None = None
        self._lock = threading.Lock()

    def start_transfer(
        self, batch: BatchTree, keep_on_host: FieldNames, pin_host_fields: bool
    ) -> Callable[[FetchCounters], PendingTransfer]:
        """Enqueues the copies and deferred fields of `batch`. Returns the function that finishes them."""
        validate_keep_on_host(batch, keep_on_host)
        leaves = batch_tree.get_leaves(batch, is_movable, keep_on_host)
        works = _get_device_works(leaves)
        # One copy for each occurrence, as calling `.cuda()` on each field would give.
        plain_tensors = list(filter(_is_plain_cpu_tensor, leaves))
        deferred_leaf_ids: set[int] = set()
        with self._enqueue_on_copy_stream([*plain_tensors, *_get_work_inputs(works)]) as in_flight:
            device_tensors, allocations = self._uploader.upload_tensors(in_flight.host_tensors)
            in_flight.launch_results = self._launch_works(works, iter(device_tensors[len(plain_tensors) :]))
            uploaded, tensors = (
                iter(device_tensors),
                list(
                    {id(allocation): allocation for allocation in allocations[: len(plain_tensors)]}.values()
                ),
            )
            fields = in_flight.fields
            tensors += [tensor for outputs in fields.values() for tensor in outputs]
            transferred_leaves = iter(
                [self._transfer_leaf(leaf, uploaded, fields, tensors, deferred_leaf_ids) for leaf in leaves]
            )
            pin_leaf = torch_private.pin_batch if pin_host_fields else None
            batch = batch_tree.map_leaves(
                batch, lambda _: next(transferred_leaves), is_movable, keep_on_host, pin_leaf
            )
        return functools.partial(
            self._finish_transfer,
            in_flight,
            PendingTransfer(batch, in_flight.event, tensors, keep_on_host, deferred_leaf_ids),
        )

    def _finish_transfer(
        self, in_flight: _InFlightBatch, transfer: PendingTransfer, counters: FetchCounters
    ) -> PendingTransfer:
        if in_flight.uses_worker_memory or in_flight.error_flags:
            self.cuda.wait_on_host(in_flight.event)
        if not (corrections := self._compute_corrections(in_flight, counters)):
            return transfer
        with self._enqueue_on_copy_stream([values for _, values in corrections]) as correction_upload:
            device_tensors, _ = self._uploader.upload_tensors(correction_upload.host_tensors)
            for (row, _), values in zip(corrections, device_tensors, strict=True):
                self.cuda.run_function(torch.Tensor.copy_, row, values)
        return transfer._replace(event=correction_upload.event)

    def _compute_corrections(
        self, in_flight: _InFlightBatch, counters: FetchCounters
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each row that the kernels flagged or got wrong, paired with its values from the CPU."""
        corrections = []
        for work, flags in in_flight.error_flags.items():
            fields = in_flight.launch_results[work].fields
            corrections += [
                (fields[field_index][row], values)
                for field_index, row, values in work.compute_corrections(flags, counters)
            ]
            # This bypasses `disable`, because the verifier has already warned.
            self.decode_state.failure_reason = self.decode_state.failure_reason or work.failure_reason
        return corrections

    def wait_for_transfer(self, transfer: PendingTransfer) -> BatchTree:
        """Returns the batch, safe to use. Call it on the consumer's thread, with its stream current."""
        stream = self.cuda.current_stream()
        self.cuda.wait_on_stream(stream, transfer.event)
        for tensor in transfer.device_tensors:
            self.cuda.record_stream(stream, tensor)
        if not transfer.deferred_leaf_ids:
            return transfer.batch

        def move_deferred_leaf(leaf: BatchTree) -> BatchTree:
            return (
                move_to_device(leaf, self.cuda.device, non_blocking=False)
                if id(leaf) in transfer.deferred_leaf_ids
                else leaf
            )

        return batch_tree.map_leaves(transfer.batch, move_deferred_leaf, is_movable, transfer.keep_on_host)

    def decode_and_copy_to_host(self, batch: BatchTree) -> FinishTransferFn:
        """Enqueues the deferred fields of `batch`. If it has any, the finished batch is in pinned memory."""
        if not (works := _get_device_works(batch_tree.get_leaves(batch))):
            return lambda _: batch
        with self._enqueue_on_copy_stream(_get_work_inputs(works)) as in_flight:
            device_tensors, _ = self._uploader.upload_tensors(in_flight.host_tensors)
            for work, (outputs, flags) in self._launch_works(works, iter(device_tensors)).items():
                in_flight.launch_results[work] = LaunchResult(
                    list(map(self.cuda.copy_to_host, outputs)), flags
                )
        return functools.partial(self._finish_copy_to_host, in_flight, batch)

    def _finish_copy_to_host(
        self, in_flight: _InFlightBatch, batch: BatchTree, counters: FetchCounters
    ) -> BatchTree:
        self.cuda.wait_on_host(in_flight.event)
        for row, values in self._compute_corrections(in_flight, counters):
            row.copy_(values)
        batch = batch_tree.map_leaves(
            batch, lambda leaf: self.cuda.copy_to_pinned(leaf) if _is_pinnable(leaf) else leaf
        )
        return _fill_deferred_fields(batch, in_flight.fields)

    def start_with_cpu_fallback(
        self, start: StartTransferFn, batch: BatchTree
    ) -> Callable[[], tuple[BatchTree, FetchCounters]]:
        """Calls `start(batch)`, and returns a function that finishes the transfer.

        The CPU computes the deferred fields if GPU decoding is disabled, or if either step runs out of
        memory.
        """
        finish_on_device = None
        if self.decode_state.is_enabled:
            with self._handle_out_of_memory(batch):
                finish_on_device = start(batch)

        def finish() -> tuple[BatchTree, FetchCounters]:
            if finish_on_device:
                with self._handle_out_of_memory(batch):
                    return finish_on_device(counters := FetchCounters()), counters
            counters = FetchCounters()
            fields = {
                work: work.run_on_cpu(counters) for work in _get_device_works(batch_tree.get_leaves(batch))
            }
            return start(_fill_deferred_fields(batch, fields))(counters), counters

        return finish

    @contextlib.contextmanager
    def _handle_out_of_memory(self, batch: BatchTree) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            if not _get_device_works(batch_tree.get_leaves(batch)):
                raise
            self.disable_gpu_decode(_OUT_OF_MEMORY_REASON)

    def disable_gpu_decode(self, reason: str) -> None:
        with self._lock:
            self._scratch = None
        self.decode_state.disable(reason)

    @contextlib.contextmanager
    def _enqueue_on_copy_stream(self, host_tensors: list[torch.Tensor]) -> Iterator[_InFlightBatch]:
        """Runs the block, which uploads `host_tensors`, on the copy stream, and then records an event."""
        in_flight, has_failed = _InFlightBatch(host_tensors), True
        with self._lock, self.cuda.use_copy_stream():
            try:
                yield in_flight
                has_failed = False
            finally:
                in_flight.event = self.cuda.record_event()
                in_flight.uses_worker_memory = self._uploader.finish_upload(in_flight.event)
                if has_failed:  # the transfer will never be finished
                    self.cuda.wait_on_host(in_flight.event)

    def _launch_works(
        self, works: list[DeviceWork], uploaded: _DeviceTensorIterator
    ) -> dict[DeviceWork, LaunchResult]:
        launch_results = {}
        for work in works:
            if self._scratch is None or len(self._scratch) < work.scratch_bytes:
                self._scratch = None  # free the old buffer first, to limit peak memory
                size = min(1 << work.scratch_bytes.bit_length(), MAX_SCRATCH_BYTES)
                self._scratch = self.cuda.empty([size], torch.uint8)
            launch_results[work] = work.run_on_device(
                self.cuda, [next(uploaded) for _ in work.inputs], self._scratch
            )
        return launch_results

    def _transfer_leaf(
        self,
        leaf: BatchTree,
        uploaded: _DeviceTensorIterator,
        fields: _FieldsByWork,
        tensors: list[torch.Tensor],
        deferred_leaf_ids: set[int],
    ) -> BatchTree:
        if type(leaf) is DeferredField:
            return fields[leaf.work][leaf.field_index]
        if _is_plain_cpu_tensor(leaf):
            return next(uploaded)
        if isinstance(leaf, torch.Tensor) and not torch_private.is_dense_cpu_tensor(leaf):
            deferred_leaf_ids.add(id(leaf))  # sparse, on a device already, or in an autograd graph
            return leaf
        if hasattr(leaf, "pin_memory") and not isinstance(leaf, torch.Tensor):
            pinned = leaf.pin_memory()
            leaf = leaf if pinned is None else pinned
        with _TensorCollector() as collector:
            result = move_to_device(leaf, self.cuda.device, non_blocking=True)
        if isinstance(result, torch.Tensor):
            collector.tensors.append(result)
        for tensor in filter(self.cuda.is_on_device, collector.tensors):
            tensors += torch_private.get_dense_components(tensor)
        return result
