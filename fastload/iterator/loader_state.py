"""The state and settings that a loader keeps across epochs."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from fastload.cache.factory import DecodeCacheHandle
from fastload.device.prefetcher import CudaPrefetcher
from fastload.fetch.config import FetchConfig
from fastload.fetch.fetcher import BatchFetcher
from fastload.fetch_context import FetchContext
from fastload.iterator.epoch_order import EpochOrder
from fastload.metrics.loader_metrics import LoaderMetrics
from fastload.metrics.timings import FetchTimer
from fastload.options import LoaderOptions
from fastload.system.source_location import get_creation_location
from fastload.workers.executors.inline import InlineExecutor
from fastload.workers.pool_cache import PoolCache


class LoaderState:
    """Holds a loader's workers, buffers and metrics. It is not preserved by pickling or deep copying."""

    def __init__(self) -> None:
        self.pool_cache = PoolCache()
        self.prefetchers: dict[int, CudaPrefetcher] = {}
        self.decode_cache_handle: DecodeCacheHandle | None = None
        self.metrics = LoaderMetrics()
        # The inline executor uses these two. Workers create their own.
        self.fetch_context = FetchContext(counters=self.metrics.counters)
        self._timer = FetchTimer()
        self._fetcher: BatchFetcher | None = None
        self.has_started = self.has_compared_workers = self.has_warned_of_rng_reuse = False
        self._pid = os.getpid()

    @classmethod
    def from_loader(cls, loader: DataLoader[Any]) -> "LoaderState":
        state: LoaderState | None = vars(loader).get("_fastload")
        if state is None or state._pid != os.getpid():
            state = vars(loader)["_fastload"] = cls()
            state.metrics.creation_location = get_creation_location(loader)
        return state

    def create_inline_executor(self, config: FetchConfig, prefetch_depth: int) -> InlineExecutor:
        fetcher = self._fetcher
        if not (fetcher and fetcher.is_reusable_for(config)):
            fetcher = BatchFetcher(config, self.fetch_context)
            # Cache the fetcher only if the dataset reads no files, since it then owns no threads. A
            # `dataset_copy` is valid for only one epoch.
            should_cache = not (self.fetch_context.may_read_files or config.dataset_copy)
            self._fetcher = fetcher if should_cache and fetcher.is_reusable_for(config) else None
        return InlineExecutor(fetcher, self.fetch_context, self._timer, prefetch_depth)

    def release_decode_cache(self) -> None:
        self.decode_cache_handle = self._fetcher = None  # the fetcher refers to the cache

    def __reduce__(self) -> Any:
        return type(None), ()


class EpochSettings(NamedTuple):
    """The settings for running a loader's epochs. It must not hold a reference to the loader."""

    options: LoaderOptions
    create_order: Callable[[Any, LoaderOptions], EpochOrder]  # takes the loader and its options
    can_reuse_workers: bool  # applies only when reuse provably changes no batch
    # True under `install()`, where the script does not know which device its batches are on
    is_patched: bool = False
