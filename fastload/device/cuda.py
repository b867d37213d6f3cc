"""The CUDA operations that the prefetcher uses. Tests replace `CudaDevice` with a fake."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastload.device import compiler
from fastload.device.deferred_field import LaunchGrid
from fastload.device.driver import CudaDriver, relax_capture_mode
from fastload.system import fallback

COPY_STREAM_PRIORITY = -1  # high, so that the copy stream's kernels are scheduled before the training kernels
_NO_DRIVER_MESSAGE = "large fields need an extra copy, and CUDA graph capture during an epoch may fail"


def _allocate_pinned_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if "out of memory" in str(error):  # torch raises OutOfMemoryError only for device memory
            raise torch.OutOfMemoryError(*error.args) from error
        raise


class CudaDevice:
    """Allocates, copies and launches kernels on one copy stream of one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copy_stream = torch.cuda.Stream(device, priority=COPY_STREAM_PRIORITY)
        self._thread_state = threading.local()
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}

    @functools.cached_property
    def _driver(self) -> CudaDriver:
        return CudaDriver(self.device.index)

    def bind_current_thread(self) -> None:
        """Makes the copy stream permanently current on the calling thread, which fastload must own."""
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._copy_stream)
        try:
            relax_capture_mode()
        except (ImportError, RuntimeError) as error:  # older torch wheels do not depend on cuda-bindings
            fallback.record_fallbacks(
                {"cuda-bindings": f"it cannot be used ({error}), so {_NO_DRIVER_MESSAGE}"}
            )
        self._thread_state.is_bound = True

    @contextlib.contextmanager
    def use_copy_stream(self) -> Iterator[None]:
        """Makes the copy stream current on the calling thread inside the `with` block."""
        if hasattr(self._thread_state, "is_bound"):
            yield
            return
        # Without the device guard, restoring the stream would create a context on the thread's current
        # device.
        with torch.cuda.device(self.device), torch.cuda.stream(self._copy_stream):
            yield

    # Memory

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_pinned(self, nbytes: int) -> torch.Tensor:
        return _allocate_pinned_tensor([nbytes], torch.uint8)

    def copy_to_pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return _allocate_pinned_tensor(tensor.shape, tensor.dtype).copy_(tensor)

    def register_host_memory(self, address: int, size: int) -> None:
        """Pins `size` mapped bytes at `address`. Raises RuntimeError if the driver refuses."""
        self._driver.register_host_memory(address, size)

    def unregister_host_memory(self, address: int) -> None:
        self._driver.unregister_host_memory(address)

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    # Work on the copy stream

    def copy_to_device(self, pinned: torch.Tensor) -> torch.Tensor:
        return pinned.to(self.device, non_blocking=True)

    def copy_to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return _allocate_pinned_tensor(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def run_function(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        function(*tensors)

    def use_context(self) -> contextlib.AbstractContextManager[object]:
        return self._driver.use_context()

    def launch_kernel(self, source: str, kernel: str, grid: LaunchGrid, *pointers: torch.Tensor) -> None:
        if source not in self._modules:
            major, minor = torch.cuda.get_device_capability(self.device)
            self._modules[source] = self._driver.load_module(
                compiler.load_or_compile_binary(source, 10 * major + minor)
            )
        if (source, kernel) not in self._kernels:
            self._kernels[source, kernel] = self._driver.find_kernel(self._modules[source], kernel)
        addresses = [pointer.data_ptr() for pointer in pointers]
        self._driver.launch_kernel(
            self._kernels[source, kernel], grid, self._copy_stream.cuda_stream, addresses
        )

    # Synchronization

    def record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # a waiting host thread sleeps instead of spinning
        event.record(self._copy_stream)
        return event

    def wait_on_host(self, event: torch.cuda.Event) -> None:
        event.synchronize()

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def wait_on_stream(self, stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        stream.wait_event(event)

    def record_stream(self, stream: torch.cuda.Stream, tensor: torch.Tensor) -> None:
        tensor.record_stream(stream)
