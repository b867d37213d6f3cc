"""Chooses an epoch's executor."""

import dataclasses
import functools
import multiprocessing
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from fastload.fetch.collate import uses_default_collate
from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies.vectorized import try_copy_dataset
from fastload.iterator.loader_state import EpochSettings, LoaderState
from fastload.vectorize.base import BatchIndices
from fastload.workers.executors.base import TaskExecutor
from fastload.workers.executors.multiprocess import MultiprocessExecutor

_MAX_DATASET_COPY_BYTES = 128 << 20


def get_start_method(loader: DataLoader[Any]) -> str:
    """Returns the start method without setting the global default, which the script may set later."""
    context = loader.multiprocessing_context or multiprocessing
    return context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _get_index_type(loader: DataLoader[Any], row_count: int) -> type | None:
    """Returns the type of the sampler's indices if all are provably in `range(row_count)`, else None."""
    batch_sampler: Any = loader.batch_sampler
    sampler: Any = batch_sampler.sampler if type(batch_sampler) is data.BatchSampler else None
    sampler_type = type(sampler)
    if sampler_type is data.SubsetRandomSampler:
        indices = BatchIndices.from_sequence(sampler.indices)
        return indices.index_type if indices.array.max() < row_count else None
    if sampler_type is data.WeightedRandomSampler:
        return int if len(sampler.weights) <= row_count else None
    if sampler_type in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler):
        data_source = sampler.dataset if sampler_type is data.DistributedSampler else sampler.data_source
        return int if data_source is loader.dataset else None
    return None


def create_executor(
    loader: DataLoader[Any], state: LoaderState, config: FetchConfig, settings: EpochSettings, seed: int
) -> TaskExecutor:
    """Returns an inline executor if `num_workers` is 0, and otherwise a multiprocess executor.

    A vectorizable in-memory dataset consumes no random numbers, so it may run inline for any `num_workers`.
    """
    if not loader.num_workers:
        if loader.timeout != 0:
            raise AssertionError("A DataLoader with num_workers=0 requires timeout == 0")
        return state.create_inline_executor(config, 0)
    # Only forked workers read a copy of the dataset. With other start methods they share its tensors and
    # observe writes to them.
    is_forked = not loader.multiprocessing_context and get_start_method(loader) == "fork"
    prefetch_depth = loader.num_workers * (loader.prefetch_factor or 0)
    may_skip_workers = (
        is_forked and settings.can_reuse_workers and not loader.worker_init_fn and prefetch_depth > 0
    )
    if may_skip_workers and not config.is_iterable and uses_default_collate(config):
        index_type = functools.partial(_get_index_type, loader)
        if dataset_copy := try_copy_dataset(
            config.dataset, state.fetch_context, _MAX_DATASET_COPY_BYTES, index_type
        ):
            return state.create_inline_executor(
                dataclasses.replace(config, dataset_copy=dataset_copy), prefetch_depth
            )
    return MultiprocessExecutor(loader, config, state.pool_cache, seed, settings.can_reuse_workers)
