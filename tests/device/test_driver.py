"""Tests against the real NVRTC and cuda-bindings, neither of which needs a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastload import FastDataLoader
from fastload.device import compiler
from fastload.device.cuda import CudaDevice
from fastload.image.gpu.kernel_source import get_kernel_source
from fastload.system import resources
from tests.helpers.sample_data import LargeSampleDataset

pytest.importorskip("cuda.bindings.nvrtc")
FILL_KERNEL_SOURCE = 'extern "C" __global__ void fill(int *out) { *out = 1; }'


@pytest.mark.parametrize("architecture", [75, 80, 90, "newest"])
def test_the_kernels_compile(architecture):
    version = compiler.get_supported_architectures()[-1] if architecture == "newest" else architecture
    assert compiler.compile_source(get_kernel_source(), f"sm_{version}").startswith(b"\x7fELF")


def test_launches_match_kernel_signatures_and_ptx_has_no_fma(fake_cuda):
    iter(FastDataLoader([], gpu_decode=True))
    ptx = compiler.compile_source(get_kernel_source(), "compute_90").decode()
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+)", ptx, re.S)
    types = {name: re.findall(r"\.param \.(\w+)", parameters) for name, parameters, _ in entries}
    max_threads = {name: int(threads) for name, _, threads in entries}
    declared_parameters = dict(re.findall(r"^KERNEL\((\w+)\)\((.*)\) \{", get_kernel_source(), re.M))
    assert {name for name, *_ in fake_cuda.launches} == types.keys()
    for name, grid, dtypes in fake_cuda.launches:
        assert types[name] == ["u64"] * len(dtypes) and grid.threads_per_block <= max_threads[name]
        is_flags = [parameter.strip() == "int *flags" for parameter in declared_parameters[name].split(",")]
        assert is_flags == [dtype is torch.int32 for dtype in dtypes]
    assert not re.search(r"\b(fma|atom|shfl|vote)\.|\.approx", ptx)


def test_compiled_kernels_are_cached_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled_targets, compile_source = [], compiler.compile_source
    monkeypatch.setattr(
        compiler, "compile_source", lambda *a: compiled_targets.append(a[1]) or compile_source(*a)
    )
    binary = compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 90)
    assert compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 90) == binary and compiled_targets == ["sm_90"]
    (path,) = resources.get_cache_directory().iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (
        compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 90)
        == binary
        != compiler.load_or_compile_binary(FILL_KERNEL_SOURCE.replace("1", "2"), 90)
    )
    assert b".entry fill" in compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 990)
    assert compiled_targets == ["sm_90"] * 3 + [f"compute_{compiler.get_supported_architectures()[-1]}"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so nothing can be written under it
    assert compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 90) == binary


def test_missing_bindings_are_reported(fake_cuda, monkeypatch, allow_fallback):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: None)
    for name in ("set_device", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: None)
    real_device, bind_thread = CudaDevice(torch.device("cuda", 0)), fake_cuda.bind_current_thread
    fake_cuda.bind_current_thread, fake_cuda.register_host_memory = (
        lambda: (real_device.bind_current_thread(), bind_thread()),
        real_device.register_host_memory,
    )
    loader = FastDataLoader(LargeSampleDataset(4), 2, num_workers=1, device="cuda")
    assert len(list(loader)) == 2 and not fake_cuda.direct_upload_sizes
    assert list(loader.report().to_dict()["fallbacks"]) == ["cuda-bindings"]


def test_compile_error_includes_the_compiler_log():
    with pytest.raises(RuntimeError, match='"nothing" is undefined'):
        compiler.compile_source(FILL_KERNEL_SOURCE.replace("1", "nothing"), "sm_90")
    with pytest.raises(RuntimeError, match="gpu-architecture"):
        compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 10)


@pytest.fixture(scope="module")
def run_with_fake_driver(tmp_path_factory):
    """Returns a function that runs Python with the fake driver, and returns its output lines."""
    directory, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_driver.c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", source, "-o", directory / "libcuda.so.1"], check=True
    )
    environment = {**os.environ, "LD_LIBRARY_PATH": str(directory)}
    return lambda *arguments: subprocess.check_output(
        [sys.executable, *arguments], env=environment, text=True
    ).splitlines()


DRIVER_CALLS_SCRIPT = f"""
import threading, types, torch
from fastload.device.deferred_field import LaunchGrid
from fastload.device.cuda import CudaDevice
torch.cuda.Stream = lambda device, priority: types.SimpleNamespace(cuda_stream=1 << 40)
torch.cuda.get_device_capability = lambda device: (9, 0)
torch.cuda.set_device = torch.cuda.set_stream = lambda _: None
cuda = CudaDevice(torch.device("cuda", 3))
pointers = [types.SimpleNamespace(data_ptr=lambda n=n: n) for n in (1 << 41, 5)]

def launch_kernels():
    cuda.bind_current_thread()
    with cuda.use_context():
        for _ in range(2):
            cuda.launch_kernel({FILL_KERNEL_SOURCE!r}, "fill", LaunchGrid(256, 8, 128), *pointers)

thread = threading.Thread(target=launch_kernels)
thread.start(), thread.join()
try:
    cuda.register_host_memory(4096, 1 << 33)
except RuntimeError as error:
    print(error, flush=True)
cuda.register_host_memory(1 << 42, 8192)
cuda.unregister_host_memory(1 << 42)
cuda.register_host_memory(4096, 1)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch may have loaded the real driver")
def test_driver_receives_the_expected_calls(run_with_fake_driver):
    # Fill the cache first, because NVRTC needs driver functions that the fake driver lacks.
    compiler.load_or_compile_binary(FILL_KERNEL_SOURCE, 90)
    relaxed_mode, default_mode = " (contexts 1, capture mode 2)", " (contexts 1, capture mode 0)"
    assert run_with_fake_driver("-c", DRIVER_CALLS_SCRIPT) == [
        "init (contexts 0, capture mode 2)",
        "push",
        f"load ELF{relaxed_mode}",
        f"find fill in 7{relaxed_mode}",
        *[f"launch 8 on {1 << 40} as 256 8 1 by 128 1 1 with {1 << 41} 5{relaxed_mode}"] * 2,
        "push",
        "CUDA reports CUDA_ERROR_OUT_OF_MEMORY",
        "push",
        f"register 8192 at {1 << 42}{default_mode}",
        "push",
        f"unregister {1 << 42}{relaxed_mode}",
        "push",
        f"register 1 at 4096{default_mode}",
    ]


LAZY_INITIALIZATION_SCRIPT = """
import torch
started = []
torch._C._cuda_getDeviceCount = lambda: started.append(1) or 0
torch.cuda._device_count_nvml = lambda: -1
import fastload
from fastload.iterator import dataloader_patch
print(dataloader_patch._installed_options.device, dataloader_patch._installed_options.gpu_decode)
fastload.install(device="cuda:1", gpu_decode=True)
loader = fastload.FastDataLoader([], device="cuda")
loader.report()
print(started)
try:
    iter(loader)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA's torch and no GPU"
)
def test_driver_is_not_initialized_before_the_first_epoch(run_with_fake_driver, tmp_path):
    (tmp_path / "script.py").write_text(LAZY_INITIALIZATION_SCRIPT)
    lines = run_with_fake_driver(
        "-m", "fastload", "run", "--device", "cuda", "--gpu-decode", tmp_path / "script.py"
    )
    assert lines[:2] == ["cuda True", "[]"] and lines[2].startswith("device='cuda' is not available")
