"""CacheableCalls for decoders whose first argument is a path, a file object or a file's bytes."""

import contextlib
import ctypes
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from fastload.cache.memoize import CacheableCall
from fastload.cache.serialization import estimate_nbytes
from fastload.system import resources
from fastload.tracing.lazy_tensor import is_plain_tensor

FileDecodeFn = Callable[[Any], Any]  # the decoder, with its other arguments bound
_MAX_FILE_BYTES = 256 << 20  # the file and its decoded value are in memory at the same time


@dataclass(slots=True)
class BoundDecoder:
    """A decoder with every argument bound except the file."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, file: object) -> Any:
        return self.function(file, *self.args, **self.kwargs)


def get_tensor_bytes(value: Any) -> bytes:
    """Returns the bytes of a contiguous 1-D uint8 tensor, or empty bytes for any other `value`."""
    is_byte_buffer = (
        is_plain_tensor(value) and value.dtype is torch.uint8 and value.ndim == 1 and value.is_contiguous()
    )
    return (
        ctypes.string_at(value.data_ptr(), len(value)) if is_byte_buffer and 0 < len(value) < 1 << 31 else b""
    )


def get_array_bytes(value: Any) -> bytes:
    is_byte_buffer = type(value) is np.ndarray and value.dtype == np.uint8 and value.shape[1:] in ((), (1,))
    return value.tobytes() if is_byte_buffer and value.ndim and value.flags.c_contiguous else b""


def open_as_tensor(data: bytes) -> AbstractContextManager[torch.Tensor]:
    return nullcontext(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def open_as_array(data: bytes) -> AbstractContextManager[np.ndarray]:
    return nullcontext(np.frombuffer(data, np.uint8))


def is_path(value: object) -> bool:
    return type(value) is str or isinstance(value, PurePath)


def get_file_identity(file: Any) -> bytes:
    """Returns the path of an open `file`, the contents of a BytesIO, or empty bytes for any other type."""
    if type(file) is io.BytesIO:
        return b"" if file.closed else file.getvalue()
    has_path = type(file) is io.BufferedReader and is_path(getattr(file, "name", None))
    return os.fsencode(file.name) if has_path and not file.closed and file.seekable() else b""


def get_file_size(file: Any, identity: bytes) -> int:
    """Returns the size of `file`, which may be closed. `identity` is from `get_file_identity`."""
    return len(identity) if type(file) is io.BytesIO else os.stat(identity).st_size


def read_file_contents(file: Any) -> bytes:
    """Returns the entire contents of the open `file`, and restores its position."""
    position = file.tell()
    try:
        file.seek(0)
        data: bytes = file.read()
        return data
    finally:
        file.seek(position)


class FileDecodeCall(CacheableCall):
    def __init__(self, file: Any, name: bytes, function: FileDecodeFn) -> None:
        self._file, self.source_key, self._function = file, name, function
        self.validate_data: Callable[[bytes], None] = lambda data: None  # raises if uncacheable

    def run_eagerly(self) -> Any:
        return self._function(self._file)

    def estimate_sizes(self, result: Any) -> tuple[int, int] | None:
        nbytes = self._get_input_size()
        return (
            (nbytes, estimate_nbytes(result))
            if result is not None and 0 < nbytes <= _MAX_FILE_BYTES
            else None
        )

    def open_input(self, data: bytes) -> AbstractContextManager[Any]:
        self.validate_data(data)
        return self._create_input(data)

    def decode_input(self, decoder_input: Any) -> object:
        return self._function(decoder_input)

    def _get_input_size(self) -> int:
        return len(self.source_key)

    def _create_input(self, data: bytes) -> AbstractContextManager[Any]:
        raise NotImplementedError


class _BytesDecodeCall(FileDecodeCall):
    def read_bytes(self) -> bytes:
        return self.source_key

    def _create_input(self, data: bytes) -> AbstractContextManager[Any]:
        return open_as_tensor(data) if isinstance(self._file, torch.Tensor) else open_as_array(data)


class _PathDecodeCall(FileDecodeCall):
    def _get_input_size(self) -> int:
        status = os.stat(self._file)
        return status.st_size if stat.S_ISREG(status.st_mode) else 0

    def read_bytes(self) -> bytes:
        with io.FileIO(self._file) as file:
            return file.readall()

    @contextlib.contextmanager
    def _create_input(self, data: bytes) -> Iterator[str]:
        with open(resources.create_anonymous_file(), "wb") as file:
            file.write(data)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"


class _OpenFileDecodeCall(FileDecodeCall):
    """A call on an open file. The cached value includes the file position after the call."""

    arguments = "open file"  # distinguishes the key from that of a call on a path with the same contents

    def _get_input_size(self) -> int:
        return get_file_size(self._file, self.source_key)

    def read_bytes(self) -> bytes:
        return read_file_contents(self._file)

    def _create_input(self, data: bytes) -> AbstractContextManager[Any]:
        return io.BytesIO(data)

    def decode_input(self, decoder_input: Any) -> object:
        return self._function(decoder_input), decoder_input.tell()

    def build_result(self, value: Any) -> Any:
        result, position = value
        self._file.seek(position)
        return result


def create_bytes_call(file: Any, function: FileDecodeFn) -> FileDecodeCall | None:
    data = get_tensor_bytes(file) if isinstance(file, torch.Tensor) else get_array_bytes(file)
    return _BytesDecodeCall(file, data, function) if data else None


def create_path_call(file: Any, function: FileDecodeFn) -> FileDecodeCall | None:
    return (
        _PathDecodeCall(file, os.fspath(file).encode(errors="surrogatepass"), function)
        if is_path(file)
        else None
    )


def create_file_call(file: Any, function: FileDecodeFn) -> FileDecodeCall | None:
    identity = get_file_identity(file)
    return (
        _OpenFileDecodeCall(file, identity, function)
        if identity and not file.tell()
        else create_path_call(file, function)
    )
