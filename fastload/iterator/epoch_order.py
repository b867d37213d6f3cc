"""Selects the sampler for one epoch, without modifying the loader's sampler attributes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from fastload.options import LoaderOptions
from fastload.samplers import block_shuffle, dataset_layout
from fastload.samplers.wrappers import get_sampler_chain, unwrap_any_batch_sampler
from fastload.system.source_location import get_creation_location, warn_at_location
from fastload.workers.protocol import TaskResult


class ProgressListener:
    """Receives the progress of a resumable epoch. Each method does nothing by default."""

    def find_successor(self) -> Iterator[Any] | None:
        """Returns an iterator that replaces the current one, or None. It is called before the first batch."""

    def record_result(self, result: TaskResult) -> None:
        """Is called when the iterator consumes `result`, so never for a batch that is only prefetched."""

    def record_end(self) -> None:
        """Is called just before the iterator raises StopIteration."""


class EpochOrder(NamedTuple):
    """The sampler for one epoch: the loader's own, or a block shuffle that replaces it."""

    sampler: Any
    is_block_shuffled: bool = False
    # Only resumable epochs set the remaining fields.
    generator: torch.Generator | None = None  # generates the base seed instead of the global RNG
    batch_seeds: Iterator[int] | None = None  # one seed per batch
    first_worker_id: int = 0
    listener: ProgressListener | None = None


def is_block_shuffle_enabled(dataset: Any, options: LoaderOptions) -> bool:
    return (
        dataset_layout.should_block_shuffle_by_default(dataset)
        if options.block_shuffle is None
        else options.block_shuffle
    )


def create_epoch_order(
    loader: DataLoader[Any], sampler: Any, options: LoaderOptions, should_warn: bool = True
) -> EpochOrder:
    if is_block_shuffle_enabled(loader.dataset, options):
        is_batched = loader.batch_sampler is not None
        block_sampler = block_shuffle.create_block_sampler(
            sampler, is_batched, loader.dataset, options.readahead_bytes
        )
        if block_sampler is not None:
            return EpochOrder(block_sampler, True)
        if options.block_shuffle and should_warn:
            warn_at_location(
                get_creation_location(loader),
                "block_shuffle=True replaces only a uniform shuffle, such as shuffle=True. The order of this "
                f"loader's {type(get_sampler_chain(sampler)[-1]).__name__} is not replaced.",
            )
    return EpochOrder(
        sampler, isinstance(unwrap_any_batch_sampler(sampler), block_shuffle.BlockShuffleSampler)
    )
