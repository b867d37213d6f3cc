"""Compiles CUDA source with the NVRTC from torch's CUDA wheels. It needs no GPU and no CUDA toolkit."""

import contextlib
import hashlib

from fastload.device.driver import check_cuda_result
from fastload.system import resources

_NVRTC_OPTIONS = (b"--fmad=false", b"--std=c++17")  # a fused multiply-add would round differently from Pillow


def get_supported_architectures() -> list[int]:
    from cuda.bindings import nvrtc

    return sorted(check_cuda_result(nvrtc.nvrtcGetSupportedArchs()))


def compile_source(source: str, target: str) -> bytes:
    """Compiles `source` to a cubin for a `target` such as "sm_90", or to PTX for one such as "compute_90"."""
    from cuda.bindings import nvrtc

    program = check_cuda_result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={target}".encode(), *_NVRTC_OPTIONS]
        if int(status := nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(check_cuda_result(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{status.name}: {log.rstrip(bytes(1)).decode(errors='replace').strip()}")
        binary_format = "CUBIN" if target.startswith("sm_") else "PTX"
        binary = bytearray(check_cuda_result(getattr(nvrtc, f"nvrtcGet{binary_format}Size")(program)))
        check_cuda_result(getattr(nvrtc, f"nvrtcGet{binary_format}")(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def load_or_compile_binary(source: str, architecture: int) -> bytes:
    """Returns the binary for `source` from the on-disk cache, compiling it on a miss.

    The binary is PTX if `architecture` is newer than any that NVRTC supports.
    """
    from cuda.bindings import nvrtc

    supported_architectures = get_supported_architectures()
    nearest_architecture = max(
        (candidate for candidate in supported_architectures if candidate <= architecture),
        default=architecture,
    )
    target = (
        f"sm_{architecture}" if nearest_architecture == architecture else f"compute_{nearest_architecture}"
    )
    key = hashlib.sha256(repr((source, _NVRTC_OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()[:32]
    path = resources.get_cache_directory() / f"kernels-{target}-{key}"
    with contextlib.suppress(OSError):
        cached_bytes = path.read_bytes()
        if cached_bytes[:32] == hashlib.sha256(cached_bytes[32:]).digest():
            return cached_bytes[32:]
    binary = compile_source(source, target)
    resources.write_cache_file(path, hashlib.sha256(binary).digest() + binary)
    return binary
