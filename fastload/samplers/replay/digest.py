"""Computes digests of samples or indices, fast enough for every batch. Saved states contain them."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from fastload.system import fallback
from fastload.system.content_hash import PICKLE_PROTOCOL, HashingPickler, compute_content_hash


class _SampleDigestPickler(HashingPickler):
    """Encodes values for `compute_digest`. HashingPickler explains why the content hash differs."""

    def __init__(self, hasher: xxhash.xxh3_64, include_pixels: bool) -> None:
        super().__init__(hasher)
        self._include_pixels = include_pixels

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if (summary := self._summarize_value(value)) is not None:
            return tuple, (summary,)
        try:
            return value.__reduce_ex__(PICKLE_PROTOCOL)
        except Exception:  # such as an open file: the sample's other fields still identify it
            fallback.logger.debug("Omitting a %s from a digest", type(value), exc_info=True)
            return tuple, ([type(value).__qualname__],)

    def _summarize_value(self, value: Any) -> list[object] | None:
        if isinstance(value, torch.Tensor):
            if value.is_nested or value.layout is not torch.strided:
                return [compute_content_hash(value)]
            if value.ndim >= 3 and not self._include_pixels:
                return [*value.shape]
            if value.dtype is torch.bfloat16:  # which numpy lacks
                return [compute_content_hash(value)]
            value = value.numpy(force=True)
        if isinstance(value, np.ndarray):
            contents = value.tolist() if value.dtype.hasobject else xxhash.xxh3_64_intdigest(value.tobytes())
            return [value.dtype.str, value.shape, contents]
        if isinstance(value, np.generic):
            return [value.tobytes()]
        if isinstance(value, Image.Image):
            return [value.size, self._include_pixels and xxhash.xxh3_64_intdigest(value.tobytes())]
        if isinstance(value, Mapping):
            return list(value.items())
        return [value.__qualname__] if isinstance(value, type | FunctionType) else None


def compute_digest(
    value: object, seed: int = 0, include_pixels: bool = True, fallback_name: str = "checking a resumed order"
) -> int:
    """Returns a 64-bit digest of `value`. If `include_pixels` is False, lazy images stay lazy."""
    hasher = xxhash.xxh3_64(seed=seed)
    try:
        _SampleDigestPickler(hasher, include_pixels).dump(value)
    except Exception as error:  # a digest failure must not fail the user's batch
        fallback.record_fallbacks({fallback_name: f"a sample cannot be digested: {error!r}"})
    return hasher.intdigest()
