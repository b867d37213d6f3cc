"""Caches a file's decoded pixels, or the result of the operations that its plans always start with.

The first lookup of a file stores a hash of each prefix of its operations. A prefix with the same hash on a
later lookup is taken to be deterministic: a fixed resize repeats, and a random crop does not.
"""

import math
import operator
import struct
import time
from collections.abc import Sequence

import numpy as np

from fastload.cache.store import DecodeCache, DecodeCacheEntry, compute_key
from fastload.image.jpeg.rows import get_scratch_pixels
from fastload.image.ops.base import ImageOperation
from fastload.image.ops.color import ToRgbOp
from fastload.image.ops.geometry import CropOp, TransposeOp
from fastload.image.pixels import copy_pixels
from fastload.image.plan import ImageSource
from fastload.metrics.counters import FetchCounters

_MAX_PREFIX_OPERATIONS, _HASH_BYTES = 8, 5  # the hashes must fit in a cache marker
_ENTRY_METADATA_STRUCT = struct.Struct("<?")  # whether the channels are interleaved
_ZERO_COST_OPERATIONS = (TransposeOp, ToRgbOp)  # caching their output saves nothing over caching their input


def _find_common_prefix(
    operation_sequences: Sequence[tuple[ImageOperation, ...]],
) -> tuple[ImageOperation, ...]:
    prefix = operation_sequences[0][:_MAX_PREFIX_OPERATIONS]
    for operations in operation_sequences[1:]:
        prefix = prefix[: [*map(operator.eq, prefix, operations), False].index(False)]
    return prefix


class CacheLookup:
    """One cache lookup for a file's plans.

    `entry` is the cached result of `prefix_operations`, if any. On a miss, `should_store` says whether to
    store it.
    """

    def __init__(
        self,
        cache: DecodeCache,
        source: ImageSource,
        operation_sequences: Sequence[tuple[ImageOperation, ...]],
        counters: FetchCounters,
    ) -> None:
        self._cache, self._counters, self._start_time = cache, counters, time.thread_time()
        prefix, keys, shapes = _find_common_prefix(operation_sequences), [source.cache_key], [source.shape]
        for operation in prefix:
            # The key includes the failure reason, so entries from before a mismatch are never read.
            description = f"{operation!r}{operation.get_verifier(shapes[-1][0]).failure_reason}"
            keys.append(compute_key(keys[-1], description.encode()))
            shapes.append(operation.get_output_shape(shapes[-1]))
        hashes = b"".join(key[:_HASH_BYTES] for key in keys[1:])
        is_cropped = bool(prefix) and type(prefix[0]) is CropOp  # a leading crop is usually random
        previous_hashes = cache.mark_seen(
            keys[0], min(map(math.prod, shapes[: 1 if is_cropped else None])), hashes
        )
        source.is_new_to_cache |= previous_hashes is None
        counters.decode_cache_misses += 1
        self.entry: DecodeCacheEntry | None = None
        self.should_store = False
        if previous_hashes is None or source.is_new_to_cache:
            return
        prefix_lengths = [
            prefix_length
            for prefix_length in range(len(prefix), -1, -1)
            if previous_hashes.startswith(hashes[: prefix_length * _HASH_BYTES])
            and not (prefix_length and type(prefix[prefix_length - 1]) in _ZERO_COST_OPERATIONS)
        ]
        hits = (
            (prefix_length, entry)
            for prefix_length in prefix_lengths
            if (entry := cache.find_entry(keys[prefix_length]))
        )
        prefix_length, self.entry = next(hits, (prefix_lengths[0], None))
        self.prefix_operations, self.shape, self._key = (
            prefix[:prefix_length],
            shapes[prefix_length],
            keys[prefix_length],
        )
        self.should_store = self.entry is None and cache.has_space(math.prod(self.shape))

    def read_pixels(self, crop: CropOp | None) -> np.ndarray | None:
        """Returns the entry's pixels in `crop`, reading only those rows. Returns None on a miss."""
        assert self.entry, "read_pixels requires a cache hit"
        channels, height, width = self.shape
        (is_interleaved,) = _ENTRY_METADATA_STRUCT.unpack_from(self.entry.metadata)
        top, row_count = (crop.top, crop.height) if crop else (0, height)
        pixels = get_scratch_pixels(channels, row_count, width)
        if is_interleaved or row_count == height:
            is_read = self._cache.read_entry(self.entry, top * width * channels, [pixels])
        else:
            plane_offsets = range(top * width, channels * height * width, height * width)
            is_read = all(
                self._cache.read_entry(self.entry, offset, [plane])
                for offset, plane in zip(plane_offsets, pixels, strict=True)
            )
        if not is_read:
            return None
        self._counters.decode_cache_hits += 1
        self._counters.decode_cache_misses -= 1
        pixels = pixels.reshape(row_count, width, channels).transpose(2, 0, 1) if is_interleaved else pixels
        return pixels[:, :, crop.left : crop.left + crop.width] if crop else pixels

    def store_pixels(self, pixels: np.ndarray) -> None:
        """Stores `pixels`, the result of `prefix_operations`."""
        seconds = time.thread_time() - self._start_time
        if not (pixels.flags.c_contiguous or pixels.transpose(1, 2, 0).flags.c_contiguous):
            pixels = copy_pixels(pixels)
        is_interleaved = not pixels.flags.c_contiguous
        contiguous_pixels = pixels.transpose(1, 2, 0) if is_interleaved else pixels
        self._counters.decode_cache_stores += self._cache.store_entry(
            self._key, [contiguous_pixels], seconds, _ENTRY_METADATA_STRUCT.pack(is_interleaved)
        )
