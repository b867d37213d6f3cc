"""Redistributes the remaining samples of an interrupted epoch across any number of ranks.

Every rank computes the same shards from a few integers, so no communication is needed.
"""

import enum
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from fastload.samplers import dataset_layout
from fastload.samplers.block_order import BlockOrder
from fastload.samplers.lookahead import BlockOrderProvider


class ShuffleType(enum.IntEnum):
    """How an epoch is ordered. Saved states contain these values."""

    SAMPLER_DEFINED = 0  # not a permutation of the dataset: only the sampler can reproduce it
    SEQUENTIAL = 1
    UNIFORM = 2
    BLOCKS = 3


class ShuffleSpec(NamedTuple):
    """The parameters that determine an epoch's order, except for the world size."""

    shuffle_type: int = ShuffleType.SAMPLER_DEFINED
    seed: int = 0
    block_size: int = 0
    window: int = 0
    drop_last: int = 0  # the sampler's flag: equalize ranks by dropping samples instead of padding


class EpochSegment(NamedTuple):
    """A part of an epoch that ran with one world size and batch size."""

    world_size: int
    batch_size: int
    batch_count: int


def to_int64(seed: int) -> int:
    """Returns the signed 64-bit integer that torch treats as equal to `seed`."""
    return seed - (1 << 64) if 1 << 63 <= seed < 1 << 64 else seed


def describe_shuffle(sampler: Any, effective_sampler: Any, sample_count: int) -> ShuffleSpec:
    """Returns the ShuffleSpec of `sampler`, whose epoch and generator must already be set.

    `effective_sampler` is the sampler that is iterated: `sampler`, or the block shuffle that replaces it.
    """
    dataset = getattr(sampler, "dataset", getattr(sampler, "data_source", None))
    if dataset is None or len(dataset) != sample_count:
        return ShuffleSpec()
    drop_last = int(getattr(sampler, "drop_last", False))
    if isinstance(effective_sampler, BlockOrderProvider) and isinstance(
        block_order := effective_sampler.peek_order(), BlockOrder
    ):
        return ShuffleSpec(
            ShuffleType.BLOCKS, block_order.seed, block_order.block_size, block_order.window, drop_last
        )
    if type(sampler) is data.DistributedSampler and sampler.shuffle:
        return ShuffleSpec(ShuffleType.UNIFORM, to_int64(sampler.seed + sampler.epoch), drop_last=drop_last)
    if type(sampler) is not data.RandomSampler:
        return ShuffleSpec(ShuffleType.SEQUENTIAL, drop_last=drop_last)
    is_permutation = not sampler.replacement and len(sampler) == sample_count
    return (
        ShuffleSpec(ShuffleType.UNIFORM, sampler.generator.initial_seed())
        if is_permutation
        else ShuffleSpec()
    )


def _shard_indices(indices: np.ndarray, world_size: int, shuffle: ShuffleSpec) -> np.ndarray:
    """Returns one row per rank: contiguous for a block shuffle, else strided as in DistributedSampler."""
    shard_size = len(indices) // world_size if shuffle.drop_last else -(-len(indices) // world_size)
    resized = np.resize(indices, shard_size * world_size)
    is_block_shuffle = shuffle.shuffle_type == ShuffleType.BLOCKS
    return (
        resized.reshape(world_size, shard_size)
        if is_block_shuffle
        else resized.reshape(shard_size, world_size).T
    )


def _compute_initial_shards(shuffle: ShuffleSpec, dataset: Any, world_size: int) -> np.ndarray:
    sample_count = len(dataset)
    if shuffle.shuffle_type == ShuffleType.BLOCKS:
        block_order_template = BlockOrder(
            sample_count,
            shuffle.block_size,
            shuffle.window,
            shuffle.seed,
            drop_last=bool(shuffle.drop_last),
            stored_order=dataset_layout.get_stored_order(dataset),
        )
        rank_orders = (
            replace(block_order_template, rank=rank, world_size=world_size) for rank in range(world_size)
        )
        return np.stack(
            [
                np.concatenate([chunk.indices for chunk in block_order.iter_chunks()])
                for block_order in rank_orders
            ]
        )
    if shuffle.shuffle_type == ShuffleType.SEQUENTIAL:
        return _shard_indices(np.arange(sample_count), world_size, shuffle)
    generator = torch.Generator().manual_seed(shuffle.seed)
    return _shard_indices(
        torch.randperm(sample_count, generator=generator, device="cpu").numpy(), world_size, shuffle
    )


def reshard_remaining_indices(
    segments: Sequence[EpochSegment], shuffle: ShuffleSpec, dataset: Any, world_size: int
) -> np.ndarray:
    """Returns `world_size` rows that contain the indices that `segments` did not consume.

    `shuffle.shuffle_type` must not be SAMPLER_DEFINED.
    """
    shards = _compute_initial_shards(shuffle, dataset, segments[0].world_size)
    for segment, next_world_size in zip(
        segments, [*(later_segment.world_size for later_segment in segments[1:]), world_size], strict=True
    ):
        consumed, remaining = np.hsplit(shards, [segment.batch_count * segment.batch_size])
        remaining = remaining.ravel("C" if shuffle.shuffle_type == ShuffleType.BLOCKS else "F")
        # Remove the duplicates that padding added.
        remaining = remaining[np.sort(np.unique(remaining, return_index=True)[1])]
        shards = _shard_indices(remaining[~np.isin(remaining, consumed)], next_world_size, shuffle)
    return shards
