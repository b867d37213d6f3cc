"""Selects the FetchStrategy for a FetchConfig, and self-tests the basic ones against torch's fetchers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies import builtin_datasets, vectorized
from fastload.fetch.strategies.base import FetchStrategy, GetItemsStrategy, GetItemStrategy
from fastload.fetch.strategies.iterable import IterableStrategy, ResumableIterableStrategy
from fastload.fetch.strategies.threaded import ThreadedStrategy
from fastload.fetch_context import FetchContext
from fastload.inspection.dataset_wrappers import can_unwrap_dataset, is_unmodified_wrapper
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.system.compat import torch_private
from fastload.verification.verifier import are_results_equal


def has_custom_getitems(dataset: Any) -> bool:
    """Returns whether `dataset` has `__getitems__`, ignoring Subset's, which only delegates or loops."""
    while is_unmodified_wrapper(dataset, Subset) and can_unwrap_dataset(dataset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def create_fetch_strategy(
    config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher, is_default_collate: bool
) -> FetchStrategy:
    """Returns the fastest strategy that yields the same samples as torch for `config`."""
    if config.is_iterable:
        return (ResumableIterableStrategy if config.is_resumable else IterableStrategy)(
            config, context, batch_prefetcher
        )
    uses_getitems = config.is_batched and has_custom_getitems(config.dataset)
    may_vectorize = (
        is_default_collate
        and config.fetch_threads == 1
        and not builtin_datasets.supports_dataset(config.dataset)
    )
    if vectorized_dataset := config.dataset_copy or (
        may_vectorize and vectorized.try_vectorize_dataset(config.dataset, context)
    ):
        return vectorized.VectorizedStrategy(
            config,
            context,
            batch_prefetcher,
            vectorized_dataset,
            (GetItemsStrategy if uses_getitems else GetItemStrategy)(config, context, batch_prefetcher),
        )
    if uses_getitems:
        return GetItemsStrategy(config, context, batch_prefetcher)
    if config.is_batched and config.fetch_threads > 1:
        return ThreadedStrategy(config, context, batch_prefetcher)
    if can_unwrap_dataset(config.dataset) and builtin_datasets.supports_dataset(config.dataset):
        batch_prefetcher.start_prefetching(builtin_datasets.get_first_file_paths(config.dataset))
        return builtin_datasets.BuiltinDatasetStrategy(config, context, batch_prefetcher)
    batch_prefetcher.start_prefetching()
    return GetItemStrategy(config, context, batch_prefetcher)


class _RandomIterableDataset(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return (torch.rand(1, device="cpu") for _ in range(5))


class _RandomMapDataset:
    def __getitem__(self, index: int) -> torch.Tensor:
        return index * torch.rand(1, device="cpu")


class _RandomGetItemsDataset(_RandomMapDataset):
    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        return [self[index + len(indices)] for index in indices]


def _fetch_test_batches(dataset: object, drop_last: bool, use_fast_path: bool) -> list[object]:
    config, context = FetchConfig(dataset, list, drop_last=drop_last), FetchContext(may_read_files=False)
    strategy = create_fetch_strategy(
        config, context, BatchPrefetcher(dataset, 0, context), is_default_collate=False
    )
    reference_fetch = torch_private.create_torch_fetcher(dataset, drop_last)
    fetch = functools.partial(strategy.fetch_samples, trace=None) if use_fast_path else reference_fetch
    return list(map(fetch, [[3, 1], [0, 2], [5, 4], [6, 7]]))  # StopIteration ends the list early


def run_fetch_self_test() -> bool:
    """Returns whether the installed torch fetches samples in the same way as the strategies do."""
    cases = (
        (_RandomMapDataset(), False),
        (_RandomGetItemsDataset(), False),
        (_RandomIterableDataset(), False),
        (_RandomIterableDataset(), True),
    )
    return are_results_equal(
        lambda: [_fetch_test_batches(dataset, drop_last, use_fast_path=True) for dataset, drop_last in cases],
        lambda: [
            _fetch_test_batches(dataset, drop_last, use_fast_path=False) for dataset, drop_last in cases
        ],
    )
