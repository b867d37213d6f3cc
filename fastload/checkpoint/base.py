"""The checkpointer interface that ResumableDataLoader uses, and functions that checkpointers share."""

import abc
import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils import data

from fastload.checkpoint.state import ResumePosition
from fastload.inspection.dataset_wrappers import get_leaf_datasets
from fastload.iterator.epoch_order import EpochOrder
from fastload.samplers.permutation import derive_seed
from fastload.samplers.wrappers import get_index_sampler, unwrap_torch_batch_sampler

AnyDataLoader = data.DataLoader[Any]

_DETERMINISTIC_DATASET_TYPES = (list, tuple, range, np.ndarray, torch.Tensor, data.TensorDataset)


class BaseCheckpointer(abc.ABC):
    """Saves, loads and advances a ResumePosition.

    Each method receives the `loader`, and must not keep a reference to it.
    """

    @abc.abstractmethod
    def create_initial_seed(self, loader: AnyDataLoader) -> int:
        """Returns the base seed for a newly constructed `loader`."""

    @abc.abstractmethod
    def save_state(self, loader: AnyDataLoader, position: ResumePosition) -> dict[str, Any]:
        """Returns the state dict that encodes `position`."""

    @abc.abstractmethod
    def load_state(
        self, loader: AnyDataLoader, state: Mapping[str, Any], current_position: ResumePosition
    ) -> ResumePosition:
        """Returns the position in `state`. Raises ValueError if `loader` cannot resume from it."""

    @abc.abstractmethod
    def create_epoch_order(self, loader: AnyDataLoader, position: ResumePosition) -> EpochOrder:
        """Returns the epoch's order from `position` onward. Its `listener` advances `position`."""


def get_inner_sampler(loader: AnyDataLoader) -> Any:
    return unwrap_torch_batch_sampler(get_index_sampler(loader))


def count_samples(loader: AnyDataLoader) -> int:
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else 0


def get_rank_and_world_size() -> tuple[int, int] | None:
    """Returns `(rank, world_size)`, or None if no process group is initialized."""
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if is_initialized else None


def has_default_collate(loader: AnyDataLoader) -> bool:
    """Returns whether `loader.collate_fn` is torch's default, which consumes no random numbers."""
    return loader.collate_fn in (data.default_collate, data.default_convert)


def create_epoch_seeds(
    loader: AnyDataLoader, position: ResumePosition, rank: int
) -> tuple[torch.Generator, Iterator[int] | None]:
    """Returns the generator of worker seeds, and the per-batch seeds for a map-style dataset."""
    seed_parts = (position.seed, position.epoch, rank, *itertools.chain(*position.segments))
    generator = torch.Generator().manual_seed(derive_seed(*seed_parts, "workers"))
    if has_default_collate(loader) and all(
        type(leaf) in _DETERMINISTIC_DATASET_TYPES for leaf in get_leaf_datasets(loader.dataset)
    ):
        # Nothing consumes random numbers, and seeding costs as much as fetching a small batch.
        return generator, None
    return generator, (
        derive_seed(*seed_parts, batch_index) for batch_index in itertools.count(position.batch)
    )
