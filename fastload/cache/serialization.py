"""Serializes a decoded value as a cache entry: a pickle of its structure, followed by its array buffers.

Only plain data is accepted, so deserializing runs no user code. Arrays and tensors keep their strides and
flags, and those that shared memory still share it.
"""

import ctypes
import io
import pickle
import struct
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from fastload.cache.store import Buffer, DecodeCache, DecodeCacheEntry

_METADATA_STRUCT = struct.Struct("<q")  # the pickle's length
_MAX_BLOCK_COUNT = 1000  # one `preadv` call accepts about this many buffers
_UNBOUNDED_CHAR_ARRAY = ctypes.c_char * (1 << 40)
_PLAIN_TYPES = (OrderedDict, torch.Size, torch.dtype, complex)


def _get_byte_view(block: np.ndarray | torch.UntypedStorage) -> Buffer:
    if isinstance(block, np.ndarray):
        return block.reshape(-1, order="A").view(np.uint8)
    return memoryview(_UNBOUNDED_CHAR_ARRAY.from_address(block.data_ptr())).cast("B")[: block.nbytes()]


def _rebuild_array(base: np.ndarray, shape: Any, dtype: str, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, base, offset, strides)


def _rebuild_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def _is_plain_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufcSU" and array.dtype.metadata is None and array.flags.writeable


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    has_extra_state = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or bool(vars(tensor))
    has_conj_or_neg_bit = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not (has_extra_state or has_conj_or_neg_bit)


class _CacheValuePickler(pickle.Pickler):
    """Pickles each memory block as its ID and layout, and collects the blocks in `blocks`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: dict[int, Any] = {}  # by id

    def persistent_id(self, value: Any) -> object:
        if type(value) is torch.UntypedStorage:
            layout: tuple[Any, ...] = (value.nbytes(),)
        elif (
            type(value) is np.ndarray and value.flags.owndata and value.flags.forc and _is_plain_array(value)
        ):
            layout = value.shape, value.dtype.str, "C" if value.flags.c_contiguous else "F"
        else:
            return None
        self.blocks[id(value)] = value
        if len(self.blocks) > _MAX_BLOCK_COUNT:
            raise pickle.PicklingError(f"the value has more than {_MAX_BLOCK_COUNT} arrays")
        return id(value), *layout

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain_tensor(value):
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            return _rebuild_tensor, (value.untyped_storage(), value.dtype, *layout)
        if type(value) is np.ndarray and type(base := value.base) is np.ndarray and _is_plain_array(value):
            offset = value.ctypes.data - base.ctypes.data
            return _rebuild_array, (base, value.shape, value.dtype.str, offset, value.strides)
        if type(value) in _PLAIN_TYPES or any(
            value is allowed for allowed in (*_PLAIN_TYPES, _rebuild_array, _rebuild_tensor)
        ):
            return NotImplemented
        raise pickle.PicklingError(
            f"cannot cache a value of type {type(value).__name__}; expected plain data"
        )


class _CacheValueUnpickler(pickle.Unpickler):
    """Rebuilds a value with uninitialized memory blocks, which the caller then fills."""

    blocks: dict[int, Any]

    def persistent_load(self, block_id: Any) -> object:
        object_id, *layout = block_id
        if object_id not in self.blocks:
            self.blocks[object_id] = np.empty(*layout) if len(layout) > 1 else torch.UntypedStorage(*layout)
        return self.blocks[object_id]


def store_value(cache: DecodeCache, key: bytes, value: object, decode_seconds: float) -> bool:
    """Stores `value` under `key`, and returns whether it did. Raises unless `value` is plain data."""
    pickler = _CacheValuePickler(structure := io.BytesIO())
    pickler.dump(value)
    parts = [structure.getbuffer(), *map(_get_byte_view, pickler.blocks.values())]
    return cache.store_entry(key, parts, decode_seconds, _METADATA_STRUCT.pack(len(parts[0])))


def load_value(cache: DecodeCache, entry: DecodeCacheEntry) -> object:
    """Returns a new copy of the value in `entry`, or None on a miss."""
    structure = bytearray(*_METADATA_STRUCT.unpack_from(entry.metadata))
    if not cache.read_entry(entry, 0, [structure]):
        return None
    unpickler = _CacheValueUnpickler(io.BytesIO(structure))
    unpickler.blocks = {}
    value = unpickler.load()
    return (
        value
        if cache.read_entry(entry, len(structure), list(map(_get_byte_view, unpickler.blocks.values())))
        else None
    )


def estimate_nbytes(value: object) -> int:
    """Returns the approximate size in bytes of the cache entry for `value`."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.nbytes
    if isinstance(value, dict | list | tuple):
        return sum(map(estimate_nbytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else 8
