"""Fast paths and CacheableCalls for numpy, `torch.save` and soundfile files."""

import functools
import io
import math
import os
import pickle
import re
import struct
import sys
import tempfile
import zipfile
from typing import Any

import numpy as np
import torch

from fastload.cache.memoize import CacheableCall
from fastload.cache.serialization import estimate_nbytes
from fastload.system import fallback
from fastload.tracing.decoders.files import (
    BoundDecoder,
    FileDecodeCall,
    FileDecodeFn,
    create_file_call,
    is_path,
)
from fastload.tracing.trace import BatchTrace, call_without_tracing
from fastload.verification.verifier import are_results_equal, cache_library_probe, get_verifier

_NPY_HEADER_PATTERN = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([<>|][biufc]\d+)', 'fortran_order': (True|False), "
    rb"'shape': \(([1-9]\d*,|[1-9]\d*(?:, [1-9]\d*)+)\), \} *\n",
    re.DOTALL,
)
_NPY_HEADER_BYTES = 128  # numpy pads the header to this size, unless the shape is very long
_MIN_NPY_FILES_PER_TRACE = 8
# The lengths of the file name and the extra field, which follow the header.
_ZIP_LOCAL_HEADER_STRUCT = struct.Struct("<26xHH")
_ALLOWED_GLOBAL_PATTERN = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_tensor_v[23]|torch\.storage UntypedStorage"
    r"|torch (\w+Storage|Size|b?float\w+|u?int\d+|complex\d+|bool)"
)
_CPU_MAP_LOCATIONS = (None, "cpu", torch.device("cpu"))


@functools.lru_cache(maxsize=1024)
def _parse_npy_header(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...], bool] | None:
    match = _NPY_HEADER_PATTERN.fullmatch(header)
    if not match or int.from_bytes(header[8:10], "little") != len(header) - 10:
        return None
    descr, is_fortran, shape_text = match.groups()
    return np.dtype(descr.decode()), tuple(map(int, re.findall(rb"\d+", shape_text))), is_fortran == b"True"


@cache_library_probe("numpy")
def _is_numpy_result_view() -> bool:
    """Returns whether `np.load` returns a view. Older versions reshape the array in place instead."""
    np.lib.format.write_array(file := io.BytesIO(), np.zeros((2, 2)))
    return np.lib.format.read_array(io.BytesIO(file.getvalue())).base is not None


def _read_npy(path: Any) -> np.ndarray | None:
    with fallback.suppress_and_log("a .npy file, which numpy will read"), io.FileIO(path) as file:
        if layout := _parse_npy_header(file.read(_NPY_HEADER_BYTES)):
            dtype, shape, is_fortran = layout
            shape = shape[::-1] if is_fortran else shape
            array = (
                np.empty(math.prod(shape), dtype).reshape(shape)
                if _is_numpy_result_view()
                else np.empty(shape, dtype)
            )
            if file.readinto(array.data) == array.nbytes:
                return array.T if is_fortran else array
    return None


def _describe_arrays(read: FileDecodeFn, *paths: Any) -> object:
    return [(array, array.strides, str(array.flags)) for array in map(read, paths)]


def _compare_with_numpy(load: FileDecodeFn) -> bool:
    examples = np.arange(5), np.arange(24.0).reshape(2, 3, 4), np.arange(6, dtype=">u2").reshape(2, 3).T
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.npy" for index in range(len(examples))]
        for path, array in zip(paths, examples, strict=True):
            np.save(path, array)
        return are_results_equal(
            lambda: _describe_arrays(_read_npy, *paths), lambda: _describe_arrays(load, *paths)
        )


def load_npy(trace: BatchTrace, decoder_name: str, call: BoundDecoder, path: Any) -> np.ndarray | None:
    """Reads the numeric array at `path`, or returns None if numpy must.

    It is faster on small arrays, where numpy spends nearly all of its time parsing the header.
    """
    is_plain = not call.args and call.kwargs.keys() <= {"allow_pickle"}
    if not (is_plain and is_path(path) and os.fspath(path).endswith(".npy")):
        return None
    verifier = get_verifier("reading .npy files", ("numpy",))
    if not call_without_tracing(verifier.passes_self_test, lambda: _compare_with_numpy(call.function)):
        return None
    if (array := _read_npy(path)) is not None:
        if verifier.is_check_due() and not call_without_tracing(
            verifier.check_result,
            lambda: _describe_arrays(_read_npy, path),
            lambda: _describe_arrays(call, path),
        ):
            return None
        trace.counters.native["read_npy"] += 1
        trace.counters.npy_bytes += array.nbytes
        trace.array_read_count += 1
        trace.has_sources |= trace.array_read_count >= _MIN_NPY_FILES_PER_TRACE
    return array


class NpzMemberCall(CacheableCall):
    """Reads one array of an open .npz file. The cache key includes the CRC that zipfile verifies."""

    def __init__(self, archive: Any, member: zipfile.ZipInfo, load: FileDecodeFn) -> None:
        self._archive, self._member, self._load = archive, member, load
        self.source_key = member.filename.encode(errors="surrogatepass")
        self.arguments = repr([member.CRC, member.file_size, member.compress_type, archive.max_header_size])

    def run_eagerly(self) -> Any:
        return self._load(self._archive)

    def estimate_sizes(self, result: Any) -> tuple[int, int] | None:
        return self._member.compress_size, estimate_nbytes(result)

    def read_bytes(self) -> bytes:
        archive = self._archive.zip
        with archive._lock:  # zipfile seeks before each of its own reads, under this lock
            archive.fp.seek(self._member.header_offset)
            lengths = _ZIP_LOCAL_HEADER_STRUCT.unpack(archive.fp.read(_ZIP_LOCAL_HEADER_STRUCT.size))
            data: bytes = archive.fp.read(sum(lengths) + self._member.compress_size)
            return data

    def decode_input(self, decoder_input: Any) -> object:
        return self.run_eagerly()


def create_npz_call(archive: Any, call: BoundDecoder) -> CacheableCall | None:
    key = call.args[0] if len(call.args) == 1 else None
    if type(key) is not str or type(archive.zip) is not zipfile.ZipFile:
        return None
    members = archive.zip.NameToInfo
    member = None if key in members else members.get(f"{key}.npy")
    return NpzMemberCall(archive, member, call) if member else None


class _PlaceholderObject(dict[Any, Any]):
    def __init__(self, *arguments: object) -> None:
        pass


class _DryRunUnpickler(pickle.Unpickler):
    """Walks a pickle written by `torch.save` to check its globals, without building its objects."""

    def find_class(self, module: str, name: str) -> type:
        if not _ALLOWED_GLOBAL_PATTERN.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"global {module}.{name} is not allowed in a cached file")
        return _PlaceholderObject

    def persistent_load(self, name: object) -> None:
        pass


def _require_only_tensors(data: bytes) -> None:
    """Raises unless `torch.load` of `data` would call only torch's tensor constructors."""
    if not data.startswith(b"PK"):
        raise ValueError("data is in torch.save's legacy format; expected a zip archive")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        (name,) = (member_name for member_name in archive.namelist() if member_name.endswith("/data.pkl"))
        _DryRunUnpickler(io.BytesIO(archive.read(name))).load()


def create_torch_load_call(file: Any, call: BoundDecoder) -> FileDecodeCall | None:
    options = dict(zip(["map_location"], call.args, strict=False), **call.kwargs)
    if len(call.args) > 1 or options.keys() - {"map_location", "weights_only"}:
        return None
    config = getattr(sys.modules.get("torch.utils.serialization"), "config", None)
    if options.get("map_location") not in _CPU_MAP_LOCATIONS or (config and config.load.mmap):
        return None
    if cache_call := create_file_call(file, call):
        cache_call.validate_data = _require_only_tensors
    return cache_call


def create_soundfile_call(file: Any, call: BoundDecoder) -> FileDecodeCall | None:
    """Returns a cacheable call only for a whole-file read, since partial reads are usually random."""
    is_whole = not call.args and call.kwargs.keys() <= {"dtype", "always_2d"}
    return create_file_call(file, call) if is_whole else None
