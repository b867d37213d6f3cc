"""BlockShuffleSampler, and the adapter that replaces a uniform shuffle when `block_shuffle=True`."""

import dataclasses
import operator
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils import data

from fastload.samplers import dataset_layout
from fastload.samplers.block_order import BlockOrder, InterleavedBlockOrder
from fastload.samplers.cloning import clone_batch_sampler, clone_generator, generate_seed
from fastload.samplers.lookahead import BlockOrderProvider
from fastload.samplers.permutation import derive_seed
from fastload.samplers.wrappers import get_sampler_chain, is_accelerate_sampler

_DEFAULT_BLOCK_SIZE, _DEFAULT_WINDOW_BLOCKS = 64, 1024
# With this many blocks in the window per sample of a batch, the batch's class distribution varies 25% more
# than with a uniform shuffle.
_BLOCKS_PER_BATCH_SAMPLE = 4
_PRESHUFFLED_BLOCK_BYTES, _PRESHUFFLED_WINDOW_BLOCKS = 8 << 20, 32
_MIN_PRESHUFFLED_BLOCKS = 4
_DEFAULT_BATCH_SIZE = 128
_DEFAULT_SAMPLE_SIZE = dataset_layout.MeanSampleSize(stored_bytes=100_000, cached_bytes=100_000)
# Half a window stays in the page cache, and the remaining budget is for sequential reads.
_WINDOW_TO_CACHE_RATIO = 1.4
_MIN_DISTINCT_LABEL_RATIO = 0.8
_SEEDABLE_SAMPLER_NAME = "SeedableRandomSampler"  # accelerate's, which transformers' Trainer uses


def _choose_block_size_and_window(
    dataset: Any, batch_size: int, budget_bytes: int | None, world_size: int
) -> tuple[int, int]:
    """Returns `(block_size, window)`. A small `budget_bytes` reduces the block size first."""
    is_preshuffled = dataset_layout.is_preshuffled(dataset)
    min_block_count = _MIN_PRESHUFFLED_BLOCKS if is_preshuffled else _BLOCKS_PER_BATCH_SAMPLE * batch_size
    # A rank can mix only the blocks in its own shard.
    max_block_size = (
        max(1, len(dataset) // world_size // min_block_count)
        if world_size > 1 or budget_bytes
        else sys.maxsize
    )
    if not budget_bytes and not is_preshuffled:
        return min(_DEFAULT_BLOCK_SIZE, max_block_size), _DEFAULT_BLOCK_SIZE * max(
            _DEFAULT_WINDOW_BLOCKS, min_block_count
        )
    sample_size = (
        dataset_layout.estimate_sample_size(dataset, is_distributed=world_size > 1) or _DEFAULT_SAMPLE_SIZE
    )
    max_block_size = max(1, min(max_block_size, int(_PRESHUFFLED_BLOCK_BYTES / sample_size.stored_bytes)))
    if not budget_bytes:
        return max_block_size, max_block_size * _PRESHUFFLED_WINDOW_BLOCKS
    window = max(
        1,
        int(
            min(
                budget_bytes / sample_size.stored_bytes,
                _WINDOW_TO_CACHE_RATIO * budget_bytes / sample_size.cached_bytes,
            )
        ),
    )
    if is_preshuffled:  # needs little mixing, so most of the budget goes to read-ahead
        window = max(1, window // 2)
    block_size = max(1, min(window // min_block_count, max_block_size))
    return block_size, min(window, block_size * max(_DEFAULT_WINDOW_BLOCKS, min_block_count))


def _warn_if_window_too_small(dataset: Any, block_order: BlockOrder, batch_size: int) -> None:
    block_count = max(1, min(block_order.window, len(block_order)) // block_order.block_size)
    covers_dataset = block_order.world_size == 1 and block_order.window >= block_order.sample_count
    if (
        block_count >= _BLOCKS_PER_BATCH_SAMPLE * batch_size
        or covers_dataset
        or dataset_layout.is_preshuffled(dataset)
    ):
        return
    rng, class_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(16):
        starts = (
            rng.integers(0, block_order.sample_count, block_count)
            // block_order.block_size
            * block_order.block_size
        )
        block_positions = rng.choice(starts, batch_size) + rng.integers(0, block_order.block_size, batch_size)
        for shuffle_index, positions in enumerate(
            (
                block_positions % block_order.sample_count,
                rng.integers(0, block_order.sample_count, batch_size),
            )
        ):
            indices = positions if block_order.stored_order is None else block_order.stored_order[positions]
            labels = dataset_layout.read_labels(dataset, indices.tolist())
            # Without labels, assume the worst case: one class per block.
            class_counts[shuffle_index] += len(
                set(positions // block_order.block_size if labels is None else labels)
            )
    if block_order.block_size > 1 and class_counts[0] < _MIN_DISTINCT_LABEL_RATIO * class_counts[1]:
        warnings.warn(
            f"The shuffle window is too small to mix the labels: window={block_order.window} holds "
            f"{block_count} blocks of block_size={block_order.block_size}, so a batch of {batch_size} may "
            f"contain only {class_counts[0] / class_counts[1]:.0%} as many classes as with a uniform "
            "shuffle. Increase window or decrease block_size.",
            stacklevel=3,
        )


def _apply_rank_and_epoch(block_order: BlockOrder, sampler: data.DistributedSampler[Any]) -> BlockOrder:
    return dataclasses.replace(
        block_order,
        seed=derive_seed(sampler.seed, sampler.epoch),
        rank=sampler.rank,
        world_size=sampler.num_replicas,
        drop_last=sampler.drop_last,
    )


def _require_positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be None or an integer of at least 1, but got {value!r}")
    return operator.index(value)


class BlockShuffleSampler(data.DistributedSampler[int], BlockOrderProvider):
    """Yields every index once per epoch, in an order that allows long sequential reads.

        sampler = BlockShuffleSampler(dataset)
        loader = FastDataLoader(dataset, batch_size=64, sampler=sampler)
        sampler.set_epoch(epoch)  # before each epoch, as with any DistributedSampler

    Args:
        dataset: The map-style dataset to sample from.
        block_size: The number of adjacent samples that are read together. None selects it from `dataset`.
        window: The number of samples that are mixed at any time. None selects it from `block_size`.
        seed: The shuffle's seed, which must be the same on every rank.
        num_replicas: The world size. Defaults to the process group's, or to 1 without a process group.
        rank: This process's rank. Defaults to the process group's, or to 0 without a process group.
        drop_last: Whether to equalize the ranks by dropping samples instead of repeating them.

    Raises:
        ValueError: `block_size` or `window` is not a positive integer, or `rank` is out of range, or
            `num_replicas` exceeds 1 with neither a `rank` nor a process group.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        *,
        block_size: int | None = None,
        window: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
    ) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            if rank is None and num_replicas not in (None, 1):
                raise ValueError(
                    f"num_replicas={num_replicas} requires a rank when no process group is initialized"
                )
            num_replicas, rank = 1 if num_replicas is None else num_replicas, rank or 0
        super().__init__(dataset, num_replicas, rank, shuffle=True, seed=seed, drop_last=drop_last)
        default_block_size, default_window = _choose_block_size_and_window(
            dataset, _DEFAULT_BATCH_SIZE, None, self.num_replicas
        )
        block_count = min(_DEFAULT_WINDOW_BLOCKS, default_window // default_block_size)
        window = None if window is None else _require_positive_int("window", window)
        if block_size is None:
            block_size = max(
                1,
                min(
                    default_block_size,
                    (window or default_window) // min(block_count, _DEFAULT_WINDOW_BLOCKS // 2),
                ),
            )
        self.block_size = _require_positive_int("block_size", block_size)
        self.window = window or self.block_size * block_count
        self._stored_order = dataset_layout.get_stored_order(dataset)
        _warn_if_window_too_small(dataset, self.peek_order(), _DEFAULT_BATCH_SIZE)

    def peek_order(self) -> BlockOrder:
        sample_count = len(self.dataset)  # type: ignore[arg-type]
        block_order = BlockOrder(
            sample_count, self.block_size, self.window, seed=0, stored_order=self._stored_order
        )
        return _apply_rank_and_epoch(block_order, self)

    def __iter__(self) -> Iterator[int]:
        return iter(self.peek_order())


class _BlockShuffleAdapter(data.Sampler[int], BlockOrderProvider):
    """Replaces the user's sampler with a block shuffle that uses its seed, rank and epoch."""

    def __init__(self, sampler: Any, block_order: BlockOrder, rank_batch_size: int | None) -> None:
        """`rank_batch_size` is the per-rank batch size if a wrapper shards the order, else None."""
        self._sampler, self._block_order, self._rank_batch_size = sampler, block_order, rank_batch_size

    def __len__(self) -> int:
        return len(self._sampler)

    def peek_order(self) -> BlockOrder | InterleavedBlockOrder:
        return self._create_seeded_order(clone_generator(getattr(self._sampler, "generator", None)))

    def __iter__(self) -> Iterator[int]:
        yield from self._create_seeded_order(getattr(self._sampler, "generator", None))
        if is_accelerate_sampler(self._sampler, _SEEDABLE_SAMPLER_NAME):  # as its own `__iter__` does
            self._sampler.set_epoch(self._sampler.epoch + 1)

    def _create_seeded_order(self, generator: torch.Generator | None) -> BlockOrder | InterleavedBlockOrder:
        sampler = self._sampler
        if isinstance(sampler, data.DistributedSampler):
            return _apply_rank_and_epoch(self._block_order, sampler)
        is_seedable = is_accelerate_sampler(sampler, _SEEDABLE_SAMPLER_NAME)
        seed = derive_seed(sampler.initial_seed, sampler.epoch) if is_seedable else generate_seed(generator)
        block_order = dataclasses.replace(self._block_order, seed=seed)
        return (
            InterleavedBlockOrder(block_order, self._rank_batch_size)
            if self._rank_batch_size
            else block_order
        )


def _find_shuffled_dataset(sampler: Any, dataset: Any) -> Any:
    """Returns `dataset` or the subset of it that `sampler` shuffles uniformly, or else None."""
    sampler_type = type(sampler)
    try:
        len(dataset)
    except (TypeError, NotImplementedError):
        return None
    if sampler_type is data.SubsetRandomSampler:
        return data.Subset(dataset, sampler.indices)
    if (
        sampler_type is data.RandomSampler or is_accelerate_sampler(sampler, _SEEDABLE_SAMPLER_NAME)
    ) and not sampler.replacement:
        return dataset if len(sampler.data_source) == len(sampler) == len(dataset) else None
    if sampler_type is data.DistributedSampler and sampler.shuffle:
        return dataset if len(sampler.dataset) == len(dataset) else None
    return None


def is_uniform_shuffle(sampler: Any, dataset: Any) -> bool:
    return _find_shuffled_dataset(get_sampler_chain(sampler)[-1], dataset) is not None


def can_shuffle(sampler: Any, dataset: Any) -> bool:
    """Returns False for an iterable dataset or a sampler that is known to be sequential."""
    if isinstance(dataset, data.IterableDataset):
        return False
    inner = get_sampler_chain(sampler)[-1]
    return type(inner) is not data.SequentialSampler and getattr(inner, "shuffle", None) is not False


def create_block_sampler(sampler: Any, is_batched: bool, dataset: Any, budget_bytes: int | None) -> Any:
    """Returns a block shuffle that replaces `sampler`, or None if that is not a uniform shuffle."""
    *wrappers, inner = get_sampler_chain(sampler) if is_batched else [sampler]
    if is_batched and not (wrappers and type(wrappers[-1]) is data.BatchSampler):
        return None
    if isinstance(inner, BlockShuffleSampler):
        return sampler
    if (shuffled_dataset := _find_shuffled_dataset(inner, dataset)) is None:
        return None
    batch_size = wrappers[-1].batch_size if is_batched else 1
    rank, world_size, rank_batch_size = 0, getattr(inner, "num_replicas", 1), None
    shard_wrappers = [wrapper for wrapper in wrappers if is_accelerate_sampler(wrapper, "BatchSamplerShard")]
    if (
        shard_wrappers
        and shard_wrappers == wrappers[-2:-1]
        and not isinstance(inner, data.DistributedSampler)
    ):
        rank, world_size = shard_wrappers[0].process_index, shard_wrappers[0].num_processes
        rank_batch_size = batch_size = (
            batch_size // world_size if shard_wrappers[0].split_batches else batch_size
        )
    stored_order = dataset_layout.get_stored_order(shuffled_dataset)
    block_size, window = _choose_block_size_and_window(shuffled_dataset, batch_size, budget_bytes, world_size)
    block_order = BlockOrder(
        len(shuffled_dataset),
        block_size,
        window,
        seed=0,
        rank=rank,
        world_size=world_size,
        stored_order=stored_order,
    )
    _warn_if_window_too_small(shuffled_dataset, block_order, batch_size)
    if shuffled_dataset is not dataset:
        block_order = dataclasses.replace(
            block_order, stored_order=np.asarray(shuffled_dataset.indices, np.int64)[stored_order]
        )
    adapter = _BlockShuffleAdapter(inner, block_order, rank_batch_size)
    return clone_batch_sampler(sampler, lambda _: adapter) if is_batched else adapter
