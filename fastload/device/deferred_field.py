"""Batch fields that are computed on the device from inputs smaller than the result."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from fastload.metrics.counters import FetchCounters

MAX_SCRATCH_BYTES = 480 << 20  # the limit for one `DeviceWork`


class LaunchGrid(NamedTuple):
    """The grid and block dimensions of a kernel launch."""

    image_count: int
    blocks_per_image: int
    threads_per_block: int


class DeviceInterface(Protocol):
    """The GPU operations available to a `DeviceWork`. All are enqueued on the copy stream."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

    def copy_to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies `tensor` to pinned memory, which is readable once the host has waited for a later event."""

    def run_function(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Calls `function`, which runs torch operators on `tensors`."""

    def use_context(self) -> AbstractContextManager[object]:
        """Makes the CUDA context current, so that this thread can launch kernels inside the `with` block."""

    def launch_kernel(self, source: str, kernel: str, grid: LaunchGrid, *pointers: torch.Tensor) -> None:
        """Launches `kernel` from the CUDA `source`, which is compiled on first use."""


class LaunchResult(NamedTuple):
    """The outputs of a `DeviceWork`, which are valid once its kernels have run."""

    fields: list[torch.Tensor]
    error_flags: torch.Tensor | None = None  # an asynchronous copy to the host; nonzero for a failed input


class RowCorrection(NamedTuple):
    """A row computed on the CPU, which replaces the device's result."""

    field_index: int
    row: int
    values: torch.Tensor


class DeviceWork(Protocol):
    """Computes one or more fields on the device. It is sent from a worker, so it must be picklable."""

    @property
    def inputs(self) -> Sequence[torch.Tensor]: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def failure_reason(self) -> str:
        """Why the kernels must not be used again, or "". `compute_corrections` may set it."""

    def run_on_device(
        self, device: DeviceInterface, inputs: list[torch.Tensor], scratch: torch.Tensor
    ) -> LaunchResult:
        """Enqueues the kernels without waiting. `scratch` is uninitialized and must not be retained."""

    def compute_corrections(self, flags: torch.Tensor, counters: FetchCounters) -> list[RowCorrection]:
        """Recomputes the rows that were flagged or failed a check. The copy of `flags` must be complete."""

    def run_on_cpu(self, counters: FetchCounters) -> list[torch.Tensor]:
        """Computes the same fields on the CPU, for when the device is out of memory."""


@dataclass(frozen=True)
class DeferredField:
    """A placeholder in a batch for output `field_index` of `work`, until the prefetcher has run it."""

    work: DeviceWork
    field_index: int = 0
