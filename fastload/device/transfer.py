"""Selects the steps that pin each batch or move it to a device, according to the loader's options."""

import functools
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastload.device.copy import move_batch
from fastload.device.cuda import CudaDevice
from fastload.device.driver import relax_capture_mode
from fastload.device.pinned_memory import FindSegmentFn
from fastload.device.prefetcher import CudaPrefetcher, FinishTransferFn, GpuDecodeState, PendingTransfer
from fastload.metrics.counters import FetchCounters
from fastload.options import LoaderOptions
from fastload.system import fallback, resources
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private

_RETAINED_BATCH_COUNT = 2

# Takes a function that computes a batch on the GPU and copies it back. Returns the name of a mismatch, or
# None.
GpuSelfTestFn = Callable[[Callable[[BatchTree, FetchCounters], BatchTree]], str | None]

# Keyed by (pid, device index). Streams are never freed, since torch's allocator caches memory per stream.
_device_states: dict[tuple[int, int], tuple[CudaDevice, GpuDecodeState]] = {}
_prefetchers: "weakref.WeakValueDictionary[tuple[int, int], CudaPrefetcher]" = weakref.WeakValueDictionary()


class TransferConfig(NamedTuple):
    """The settings that select a `TransferSteps` class."""

    options: LoaderOptions
    pin_memory: bool  # pin_memory=True, and torch would honor it
    is_patched: bool  # the script was written for batches on the host
    counters: FetchCounters


class TransferSteps:
    """Moves each batch from its executor to the script, through `start`, `finish` and `deliver`.

    This base class only copies to `options.device`. Callers skip `start`, `finish` or `deliver` if
    `has_start`, `has_finish` or `has_deliver`, respectively, is False.
    """

    has_start = has_finish = False
    decode_state: GpuDecodeState | None = None  # set with `gpu_decode`

    def __init__(self, request: TransferConfig) -> None:
        self._request = request
        self.has_deliver = request.options.device is not None or request.options.uses_gpu

    def initialize_thread(self) -> None:
        """Runs once on the background thread, if there is one, before the first `start`."""

    def start(self, batch: BatchTree) -> BatchTree:
        """Starts the transfer of `batch`. It may run on a background thread."""
        return batch

    def finish(self, prepared: BatchTree) -> BatchTree:
        """Completes the result of `start`, on the same thread. The next `start` may run before it."""
        return prepared

    def deliver(self, batch: BatchTree) -> BatchTree:
        """Returns the batch that the script receives. It runs on the script's thread."""
        options = self._request.options
        return batch if options.device is None else move_batch(batch, options.device, options.keep_on_host)


class _PinningTransfer(TransferSteps):
    """Copies each batch to pinned memory, as torch's pin-memory thread does."""

    has_start = True

    def __init__(self, request: TransferConfig) -> None:
        super().__init__(request)
        self._device_index = torch.accelerator.current_device_index()

    def initialize_thread(self) -> None:
        torch.set_num_threads(1)  # as in torch; otherwise each copy would use every core
        torch.accelerator.set_device_index(self._device_index)
        with fallback.suppress_and_log("relaxing the CUDA graph capture mode"):
            relax_capture_mode()

    def start(self, batch: BatchTree) -> BatchTree:
        return torch_private.pin_batch(batch)


class _CudaTransfer(TransferSteps):
    """Copies each batch to the GPU on the side stream of `prefetcher`."""

    has_start = has_finish = True

    def __init__(self, request: TransferConfig, prefetcher: CudaPrefetcher) -> None:
        super().__init__(request)
        # only decoding updates counters
        self._prefetcher, self._unused_counters = prefetcher, FetchCounters()
        self._retained_tensors: deque[list[torch.Tensor]] = deque(
            maxlen=_RETAINED_BATCH_COUNT if request.is_patched else 0
        )

    def initialize_thread(self) -> None:
        self._prefetcher.cuda.bind_current_thread()

    def start(self, batch: BatchTree) -> FinishTransferFn:
        finish = self._prefetcher.start_transfer(
            batch, self._request.options.keep_on_host, self._request.pin_memory
        )
        return functools.partial(self._finish_and_wait, finish) if self._request.is_patched else finish

    def _finish_and_wait(self, finish: FinishTransferFn, counters: FetchCounters) -> BatchTree:
        transfer = finish(counters)
        # The script's own prefetcher may use a stream that fastload cannot synchronize with.
        self._prefetcher.cuda.wait_on_host(transfer.event)
        return transfer

    def finish(self, prepared: FinishTransferFn) -> BatchTree:
        return prepared(self._unused_counters)

    def deliver(self, batch: PendingTransfer) -> BatchTree:
        # A script's own prefetcher drops a batch immediately, but makes the current stream wait for its
        # stream before it requests the next one. The device memory is retained until then.
        self._retained_tensors.append(batch.device_tensors)
        return self._prefetcher.wait_for_transfer(batch)


class _GpuDecodeTransfer(_CudaTransfer):
    """Also decodes images on the GPU, and copies them back unless `options.device` is that GPU."""

    def __init__(self, request: TransferConfig, prefetcher: CudaPrefetcher) -> None:
        super().__init__(request, prefetcher)
        self.decode_state, self._stays_on_gpu = prefetcher.decode_state, request.options.has_cuda_device

    def initialize_thread(self) -> None:
        torch.set_num_threads(1)  # as in a pin-memory thread
        super().initialize_thread()

    def start(self, batch: BatchTree) -> BatchTree:
        start = super().start if self._stays_on_gpu else self._start_round_trip
        return self._prefetcher.start_with_cpu_fallback(start, batch)

    def _start_round_trip(self, batch: BatchTree) -> FinishTransferFn:
        finish = self._prefetcher.decode_and_copy_to_host(batch)
        return (
            (lambda counters: torch_private.pin_batch(finish(counters)))
            if self._request.pin_memory
            else finish
        )

    def finish(self, prepared: BatchTree) -> BatchTree:
        return prepared()

    def deliver(self, batch: BatchTree) -> BatchTree:
        batch, counters = batch
        self._request.counters.merge_from(counters)
        return super().deliver(batch) if self._stays_on_gpu else TransferSteps.deliver(self, batch)


def _get_prefetcher(device_index: int, find_segment: FindSegmentFn) -> CudaPrefetcher:
    key = os.getpid(), device_index
    if key not in _device_states:
        _device_states[key] = CudaDevice(torch.device("cuda", device_index)), GpuDecodeState()
    return _prefetchers.get(key) or _prefetchers.setdefault(
        key, CudaPrefetcher(*_device_states[key], find_segment)
    )


def _run_self_test_once(prefetcher: CudaPrefetcher, self_test: GpuSelfTestFn) -> None:
    if prefetcher.decode_state.has_run_self_test:
        return
    try:
        mismatch = self_test(lambda batch, counters: prefetcher.decode_and_copy_to_host(batch)(counters))
        failure = mismatch and f"the kernels' {mismatch} differs from this Pillow's (Pillow-SIMD's does)"
    except Exception as error:
        failure = f"the kernels could not be run ({type(error).__name__}: {error})"
    try:
        if failure:
            prefetcher.disable_gpu_decode(failure)
    finally:
        prefetcher.decode_state.has_run_self_test = True


def _get_current_device_index() -> int:
    """Returns the current CUDA device's index, and warns if this rank seems not to have set it."""
    index, device_count, rank = (
        torch.cuda.current_device(),
        torch.cuda.device_count(),
        resources.get_local_rank(),
    )
    if index == 0 and rank % device_count:
        warnings.warn(
            f"Local rank {rank} sees {device_count} GPUs and is about to load onto cuda:0, which local "
            "rank 0 probably uses too. Call torch.cuda.set_device before the loop, or give `device` an "
            "index.",
            RuntimeWarning,
            stacklevel=2,
        )
    return index


def create_transfer(
    request: TransferConfig,
    prefetchers: dict[int, CudaPrefetcher],
    find_segment: FindSegmentFn,
    self_test: GpuSelfTestFn,
) -> TransferSteps:
    """Returns the transfer steps for one epoch.

    A prefetcher's buffers stay allocated while any loader's `prefetchers` references it.
    """
    options = request.options
    if options.uses_gpu:
        index = options.device.index if options.device is not None and options.has_cuda_device else None
        index = _get_current_device_index() if index is None else index
        prefetcher = prefetchers[index] = _get_prefetcher(index, find_segment)
        if options.gpu_decode:
            _run_self_test_once(prefetcher, self_test)
        return (_GpuDecodeTransfer if options.gpu_decode else _CudaTransfer)(request, prefetcher)
    return _PinningTransfer(request) if request.pin_memory else TransferSteps(request)
