"""Hashes batches of any structure, so that they can be compared without being retained."""

import pickle
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
import xxhash
from PIL import Image

PICKLE_PROTOCOL = 4  # fixed, because saved ResumableDataLoader states contain hashes of these pickles


class HashingPickler(pickle.Pickler):
    """Hashes a value by writing its pickle to `hasher`. Builtin containers and scalars run no Python code.

    `compute_content_hash` and `compute_digest` share this traversal, but each subclass encodes tensors,
    arrays and images itself. A content hash must detect every difference, including type, dtype, strides and
    image info. A digest ignores those that may vary between runs, can skip pixels, and must keep the values
    that saved states contain. For bfloat16, sparse and nested tensors, those values include the content hash.
    """

    def __init__(self, hasher: xxhash.xxh3_64 | xxhash.xxh3_128) -> None:
        super().__init__(SimpleNamespace(write=hasher.update), PICKLE_PROTOCOL)
        self.fast = True  # disables the memo, so that object identity does not affect the hash


class _ContentHasher(HashingPickler):
    def __init__(self, hasher: xxhash.xxh3_128, with_strides: bool) -> None:
        super().__init__(hasher)
        self._with_strides = with_strides

    def persistent_id(self, value: object) -> str | None:
        """Encodes the values that pickle cannot look up by name, or would write with their whole storage."""
        if isinstance(value, torch.Tensor):
            if value.is_nested or value.layout is not torch.strided:
                return compute_content_hash(value.unbind() if value.is_nested else value.to_dense())
            tensor = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj()
            tensor_bytes = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            layout = value.dtype, value.shape, self._with_strides and value.stride()
            return f"{type(value)} {layout} {xxhash.xxh3_128_hexdigest(tensor_bytes.numpy().data)}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}"
        if isinstance(value, Image.Image):
            return f"{type(value)} {value.mode} {compute_content_hash([np.asarray(value), value.info])}"
        return value.__qualname__ if isinstance(value, type | FunctionType) else None


def compute_content_hash(batch: object, with_strides: bool = False) -> str:
    """Returns a hex string that is equal for equal batches. Raises if `batch` cannot be pickled."""
    _ContentHasher(hasher := xxhash.xxh3_128(), with_strides).dump(batch)
    return hasher.hexdigest()
