"""Runs the CUDA kernels on the CPU, compiled by g++. KERNEL_EMULATOR_FLAGS adds compiler flags."""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch

THREAD_ORDERS = ("forwards", "backwards", "shuffled")
_HARNESS_PATH = Path(__file__).with_name("cpu_kernel_emulator.cpp")
_BUILD_DIRECTORY = Path(__file__).parents[2] / "build" / "kernel_emulator"
_ERROR_MESSAGES = [
    None,
    "unknown kernel name",
    "the arguments do not match the kernel's signature",
    "not all threads reached a barrier",
]
_lock = threading.Lock()  # the emulated shared memory is static


@functools.cache
def compile_kernels(source):
    flags = [
        "-O2",
        "-ffp-contract=off",
        "-Wall",
        "-Werror",
        *os.environ.get("KERNEL_EMULATOR_FLAGS", "").split(),
    ]
    path = (
        _BUILD_DIRECTORY
        / f"{hashlib.sha256(repr((source, flags, _HARNESS_PATH.read_text())).encode()).hexdigest()}.so"
    )
    if not path.exists():
        _BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILD_DIRECTORY) as directory:
            Path(directory, "kernels.cu").write_text(source)
            command = [
                "g++",
                "-std=c++17",
                "-shared",
                "-fPIC",
                f'-DKERNELS="{directory}/kernels.cu"',
                _HARNESS_PATH,
            ]
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            subprocess.run([*command, *flags, "-o", f"{directory}/kernels.so"], check=True, env=environment)
            Path(directory, "kernels.so").replace(path)
    return path


@functools.cache
def _load_library(source):
    return ctypes.CDLL(compile_kernels(source))


def launch_kernel(source, kernel_name, grid, tensors, thread_order):
    pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    with _lock:
        status = _load_library(source).launch(
            kernel_name.encode(), *grid[:2], pointers, len(tensors), THREAD_ORDERS.index(thread_order)
        )
    assert not status, f"{kernel_name}: {_ERROR_MESSAGES[status]}"


class CpuKernelEmulator:
    """A synchronous device with a fixed thread order. Allocations have exact sizes, for AddressSanitizer."""

    def __init__(self, thread_order):
        self.thread_order = thread_order

    def use_copy_stream(self):
        return contextlib.nullcontext()

    use_context = use_copy_stream

    def empty(self, shape, dtype):
        garbage = np.full(math.prod(shape) * dtype.itemsize, 0xA5, np.uint8)
        return torch.from_numpy(garbage).view(dtype).view(shape)

    def allocate_pinned(self, nbytes):
        return self.empty([nbytes], torch.uint8)

    def copy_to_device(self, tensor):
        return tensor

    copy_to_host = copy_to_device

    def run_function(self, function, *tensors):
        function(*tensors)

    def launch_kernel(self, source, kernel, grid, *pointers):
        launch_kernel(source, kernel, grid, pointers, self.thread_order)

    def record_event(self):
        pass

    def wait_on_host(self, event):
        pass
