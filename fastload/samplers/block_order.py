"""The two-level shuffle: permute blocks of adjacent samples, then mix them in a sliding window.

The permuted blocks form the read order, and each rank takes an equal contiguous range of it. A sample then
moves by up to half a window in either direction, so read-ahead needs to cover only half a window.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastload.samplers.permutation import derive_seed, hash_to_unit_interval, permute_indices

_MIN_CHUNK_SAMPLES = 1 << 16
# With this many blocks in the window, a block's samples are far apart in any order. They are then yielded in
# stored order, which enables kernel read-ahead in files whose layout is unknown.
_MIN_BLOCKS_FOR_STORED_ORDER = 256


class IndexChunk(NamedTuple):
    """A contiguous part of an epoch's order. Reading by ascending `read_positions` is most efficient."""

    indices: np.ndarray
    read_positions: np.ndarray


@dataclass(frozen=True)
class BlockOrder:
    """One rank's order for an epoch. `stored_order` lists the indices in storage order, or is None."""

    sample_count: int
    block_size: int
    window: int
    seed: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    stored_order: np.ndarray | None = None
    position_range: range | None = None  # a range of the read order that overrides the rank's equal share

    def __len__(self) -> int:
        if self.position_range is not None:
            return len(self.position_range)
        return (
            self.sample_count // self.world_size
            if self.drop_last
            else -(-self.sample_count // self.world_size)
        )

    def __iter__(self) -> Iterator[int]:
        for chunk in self.iter_chunks():
            for start in range(0, len(chunk.indices), _MIN_CHUNK_SAMPLES):
                yield from chunk.indices[start : start + _MIN_CHUNK_SAMPLES].tolist()

    @property
    def max_displacement(self) -> int:
        """The maximum distance between a sample's position in the order and its read position."""
        return min(len(self), self.window + 2 * self.block_size)

    def iter_chunks(self) -> Iterator[IndexChunk]:
        length, step = len(self), max(self.max_displacement, _MIN_CHUNK_SAMPLES)
        keys, storage_positions, read_positions = np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64)
        for start in range(0, length, step):
            new_read_positions = np.arange(start, min(start + step, length))
            new_storage_positions = self._compute_storage_positions(new_read_positions)
            keys = np.concatenate([keys, self._compute_sort_keys(new_read_positions, new_storage_positions)])
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            storage_positions = np.concatenate([storage_positions, new_storage_positions])[order]
            read_positions = np.concatenate([read_positions, new_read_positions])[order]
            # No later sample can get a key below this.
            min_future_key = (
                start + step - self.window / 2 - self.block_size if start + step < length else np.inf
            )
            ready_count = int(np.searchsorted(keys, min_future_key))
            indices = (
                storage_positions[:ready_count]
                if self.stored_order is None
                else self.stored_order[storage_positions[:ready_count]].astype(np.int64)
            )
            yield IndexChunk(indices, read_positions[:ready_count])
            keys, storage_positions, read_positions = (
                keys[ready_count:],
                storage_positions[ready_count:],
                read_positions[ready_count:],
            )

    def _compute_storage_positions(self, read_positions: np.ndarray) -> np.ndarray:
        """Maps `read_positions` to storage positions. The last rank is padded by wrapping around."""
        full_block_count, partial_block_size = divmod(self.sample_count, self.block_size)
        positions = (
            read_positions + (self.position_range.start if self.position_range else self.rank * len(self))
        ) % self.sample_count
        partial_block_start = derive_seed(self.seed, "short") % (full_block_count + 1) * self.block_size
        storage_positions: np.ndarray = positions - partial_block_start + full_block_count * self.block_size
        is_in_full_block = (positions < partial_block_start) | (
            positions >= partial_block_start + partial_block_size
        )
        block_indices, offsets = np.divmod(
            np.where(positions < partial_block_start, positions, positions - partial_block_size)[
                is_in_full_block
            ],
            self.block_size,
        )
        unique_blocks, inverse = np.unique(block_indices, return_inverse=True)
        storage_positions[is_in_full_block] = (
            permute_indices(unique_blocks, full_block_count, self.seed)[inverse] * self.block_size + offsets
        )
        return storage_positions

    def _compute_sort_keys(self, read_positions: np.ndarray, storage_positions: np.ndarray) -> np.ndarray:
        length, block_size = len(self), self.block_size
        fractions = hash_to_unit_interval(storage_positions, derive_seed(self.seed, "mix"))
        blocks, offsets = np.divmod(storage_positions, block_size)
        if min(self.window, length) >= _MIN_BLOCKS_FOR_STORED_ORDER * block_size:
            rotation = (hash_to_unit_interval(blocks, derive_seed(self.seed, "rotate")) * block_size).astype(
                np.int64
            )
            fractions = ((offsets + rotation) % block_size + fractions) / block_size
        if self.window >= length:
            return np.asarray(fractions * length)
        keys = read_positions - offsets + block_size / 2 + (fractions - 0.5) * self.window
        # Reflecting the keys at both ends keeps the first and last batches mixed.
        return np.asarray(length - np.abs(length - np.abs(keys)))


@dataclass(frozen=True)
class InterleavedBlockOrder:
    """A block shuffle for a wrapper that distributes one order across ranks, `batch_size` samples at a time.

    Each rank still gets its own contiguous range of blocks. The wrapper discards the other ranks' batches, so
    those positions repeat this rank's batch. The remainder after the last full round is the same on every
    rank.
    """

    block_order: BlockOrder
    batch_size: int

    def __iter__(self) -> Iterator[int]:
        block_order = self.block_order
        shard_size = block_order.sample_count // (block_order.world_size * self.batch_size) * self.batch_size
        rank_indices = iter(
            dataclasses.replace(
                block_order,
                position_range=range(block_order.rank * shard_size, (block_order.rank + 1) * shard_size),
            )
        )
        while batch := list(itertools.islice(rank_indices, self.batch_size)):
            yield from batch * block_order.world_size
        yield from dataclasses.replace(
            block_order, position_range=range(block_order.world_size * shard_size, block_order.sample_count)
        )
