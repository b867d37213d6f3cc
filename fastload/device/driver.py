"""Wraps the CUDA driver calls that torch does not expose, through cuda-bindings."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastload.device.deferred_field import LaunchGrid


def check_cuda_result(result: Sequence[Any]) -> Any:
    """Returns the value, if any, in a binding's `(status, value)` result. Raises for an error status."""
    status, *values = result
    if int(status):
        error_type = torch.OutOfMemoryError if "OUT_OF_MEMORY" in status.name else RuntimeError
        raise error_type(f"CUDA reports {status.name}")
    return values[0] if values else None


def _exchange_capture_mode(mode: Any = None) -> Any:
    from cuda.bindings import driver

    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return check_cuda_result(driver.cuThreadExchangeStreamCaptureMode(relaxed if mode is None else mode))


def relax_capture_mode() -> None:
    """Lets this thread allocate and synchronize without failing another thread's CUDA graph capture."""
    _exchange_capture_mode()


class CudaDriver:
    """Makes driver calls, from any thread, in the device's primary context, which torch also uses."""

    def __init__(self, device_index: int) -> None:
        from cuda.bindings import driver

        check_cuda_result(driver.cuInit(0))
        self._api = driver
        self._context = check_cuda_result(
            driver.cuDevicePrimaryCtxRetain(check_cuda_result(driver.cuDeviceGet(device_index)))
        )

    @contextlib.contextmanager
    def use_context(self) -> Iterator[Any]:
        """Makes the context current inside the block. torch may not have set one on a new thread."""
        check_cuda_result(self._api.cuCtxPushCurrent(self._context))
        try:
            yield self._api
        finally:
            self._api.cuCtxPopCurrent()

    # The next three methods must be called inside `use_context`.

    def load_module(self, binary: bytes) -> Any:
        return check_cuda_result(self._api.cuModuleLoadData(binary))

    def find_kernel(self, module: Any, name: str) -> Any:
        return check_cuda_result(self._api.cuModuleGetFunction(module, name.encode()))

    def launch_kernel(self, kernel: Any, grid: LaunchGrid, stream: int, pointers: Sequence[int]) -> None:
        arguments = tuple(pointers), (ctypes.c_void_p,) * len(pointers)
        check_cuda_result(
            self._api.cuLaunchKernel(
                kernel, *grid[:2], 1, grid.threads_per_block, 1, 1, 0, stream, arguments, 0
            )
        )

    # The remaining methods enter the context themselves.

    def register_host_memory(self, address: int, size: int) -> None:
        with self.use_context() as api:
            check_cuda_result(api.cuMemHostRegister(address, size, 0))

    def unregister_host_memory(self, address: int) -> None:
        """Unpins the memory at `address`. A finalizer calls it, possibly during a CUDA graph capture."""
        with self.use_context() as api:
            mode = _exchange_capture_mode()
            try:
                check_cuda_result(api.cuMemHostUnregister(address))
            finally:
                _exchange_capture_mode(mode)
