"""Deserializes the values of third-party LMDB files without executing code from them."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import torch

_STORAGE_DTYPES = {"Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8"}
_STORAGE_DTYPES |= {"Half": "<f2", "Float": "<f4", "Double": "<f8"}


class _SafeDtype:
    """Replaces `numpy.dtype` during unpickling, since numpy's `__setstate__` does not validate its input."""

    def __init__(self, dtype_code: str, *_: Any) -> None:
        self.dtype = np.dtype(dtype_code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"arrays of {dtype_code!r} are not allowed")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray:
    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _rebuild_array(data, dtype, shape, "F" if is_fortran else "C")


def _rebuild_array(data: bytes, dtype: _SafeDtype, shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


class _StorageUnpickler(pickle.Unpickler):
    """Unpickles a torch storage as its numpy dtype."""

    def find_class(self, module: str, name: str) -> np.dtype:
        if module != "torch" or (code := _STORAGE_DTYPES.get(name.removesuffix("Storage"))) is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is allowed")
        return np.dtype(code)

    def persistent_load(self, saved: tuple[object, ...]) -> object:
        return saved[1]


def _load_legacy_storage(data: bytes) -> np.ndarray:
    """Parses a storage in torch's legacy format, which torch 2.16 loads only as trusted input.

    `data` holds five pickles, of which the fourth is the storage, then an 8-byte count and the values.
    """
    file = io.BytesIO(data)
    dtype = [_StorageUnpickler(file).load() for _ in range(5)][3]
    return np.frombuffer(data, dtype, offset=file.tell() + 8)


def _rebuild_tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    flat = torch.from_numpy(storage.copy())  # torch checks the strides against the size, and numpy does not
    return flat.as_strided(shape, strides, offset).numpy().copy()


_ALLOWED_GLOBALS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # bytes, under protocol 2
    ("collections", "OrderedDict"): dict,  # a tensor's hooks
    ("torch", "_load_from_bytes"): _load_legacy_storage,
    ("torch", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("numpy", "dtype"): _SafeDtype,
    ("numpy", "ndarray"): _SafeArray,
    ("numpy", "_reconstruct"): _SafeArray,
    ("numpy", "_frombuffer"): _rebuild_array,
    ("numpy", "scalar"): lambda dtype, data: np.frombuffer(data, dtype.dtype)[0].item(),
}


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (replacement := _ALLOWED_GLOBALS.get((module.partition(".")[0], name))) is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is allowed")
        return replacement


def _unwrap_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap_arrays, value))
    if type(value) is dict:
        return {key: _unwrap_arrays(item) for key, item in value.items()}
    return value.array.copy() if isinstance(value, _SafeArray) else value


def decode_pickle(data: bytes) -> Any:
    return _unwrap_arrays(_PlainDataUnpickler(io.BytesIO(data), encoding="bytes").load())


def _decode_msgpack_numpy(fields: dict[Any, Any]) -> Any:
    """Decodes an array or a scalar in msgpack-numpy's encoding. Other `fields` are returned unchanged."""
    if b"nd" not in fields:
        return fields
    values = np.frombuffer(fields[b"data"], _SafeDtype(fields[b"type"].decode()).dtype)
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values[0].item()


def decode_msgpack(data: bytes) -> Any:
    return msgpack.unpackb(data, raw=True, object_hook=_decode_msgpack_numpy)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value - (value >> 63 << 64), offset + count + 1
    raise ValueError(f"the varint at offset {offset} is truncated")


def decode_protobuf(data: bytes) -> dict[int, Any]:
    """Reads a flat message's integers and byte strings, by field number."""
    fields: dict[int, Any] = {}
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type not in (0, 2):
            raise ValueError(f"field {number} is neither an integer nor bytes")
        fields[number], offset = _read_varint(data, offset)
        if wire_type == 2:
            if not 0 <= fields[number] <= len(data) - offset:
                raise ValueError(f"field {number} is truncated")
            fields[number], offset = data[offset : offset + fields[number]], offset + fields[number]
    return fields
