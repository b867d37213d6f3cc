"""Caches arenas and reusable spawned workers between epochs.

The cache limit is process-wide: only the most recently used loaders keep anything.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fastload.fetch.config import FetchConfig
from fastload.system.process_state import register_after_fork
from fastload.workers.arena import SharedMemoryArena
from fastload.workers.pool import WorkerPool
from fastload.workers.processes import has_file_lock

ItemT = TypeVar("ItemT")

_MAX_CACHED_LOADERS = 3  # for training, validation and testing
_MAX_CACHED_WORKERS = 32  # counts arenas too, and excludes the most recently used loader

_recent_caches: "list[weakref.ref[PoolCache]]" = []  # most recently used first
register_after_fork(_recent_caches.clear)


class PoolCache:
    """One loader's cached pools and arenas. A pool is reused only if its snapshot is unchanged."""

    def __init__(self) -> None:
        self._idle_pools: list[WorkerPool] = []
        self._arenas: list[SharedMemoryArena] = []
        self._snapshots: weakref.WeakKeyDictionary[WorkerPool, object] = weakref.WeakKeyDictionary()
        weakref.finalize(self, _close_arenas, self._arenas)

    def acquire_pool(
        self,
        config: FetchConfig,
        mp_context: Any,
        num_workers: int,
        prefetch_factor: int,
        take_snapshot: Callable[[], object],
    ) -> WorkerPool:
        """Returns a cached pool or a new one. `take_snapshot` returns None if workers must not be reused."""

        def compute_cache_key() -> object:
            snapshot = take_snapshot()
            return snapshot and (mp_context.get_start_method(), num_workers, prefetch_factor, snapshot)

        for pool in _pop_all(self._idle_pools):
            if pool.is_healthy() and compute_cache_key() == self._snapshots[pool]:
                return pool
            self._stop_pool(pool)
        cached_arenas = _pop_all(self._arenas)
        arenas = [arena for arena in cached_arenas if arena.is_pinnable == config.uses_gpu][:num_workers]
        _close_arenas([arena for arena in cached_arenas if arena not in arenas])
        arenas += [
            SharedMemoryArena(prefetch_factor + 2, config.uses_gpu) for _ in range(num_workers - len(arenas))
        ]
        pool = WorkerPool(config, mp_context, arenas, prefetch_factor)
        # Must follow the start, since pickling moves tensors to shared memory.
        self._snapshots[pool] = compute_cache_key()
        return pool

    def release_pool(self, pool: WorkerPool, is_reusable: bool) -> None:
        """Caches `pool` if it can be reused. Otherwise its workers have exited when this returns."""
        can_cache = is_reusable and self._snapshots.get(pool) and not self._idle_pools and pool.is_healthy()
        if can_cache and not any(map(has_file_lock, pool.processes)):
            pool.suspend_workers()
            self._idle_pools.append(pool)
        else:
            self._stop_pool(pool)
        self._enforce_cache_limits()

    def close(self) -> None:
        for pool in list(self._snapshots):
            self._stop_pool(pool)
        self._evict_all()

    def _enforce_cache_limits(self) -> None:
        other_caches = [
            cache for reference in list(_recent_caches) if (cache := reference()) not in (None, self)
        ]
        retained_caches, worker_count = [self], 0
        for cache in filter(None, other_caches):
            worker_count += len(cache._arenas) + sum(len(pool.processes) for pool in cache._idle_pools)
            if len(retained_caches) < _MAX_CACHED_LOADERS and worker_count <= _MAX_CACHED_WORKERS:
                retained_caches.append(cache)
            else:
                cache._evict_all()
        _recent_caches[:] = map(weakref.ref, retained_caches)

    def _evict_all(self) -> None:
        for pool in _pop_all(self._idle_pools):
            self._stop_pool(pool)
        _close_arenas(self._arenas)

    def _stop_pool(self, pool: WorkerPool) -> None:
        self._arenas.extend(pool.stop())


def _pop_all(items: list[ItemT]) -> list[ItemT]:
    """Empties `items` one element at a time, so that two threads never get the same element."""
    popped_items = []
    with contextlib.suppress(IndexError):
        while items:
            popped_items.append(items.pop(0))
    return popped_items


def _close_arenas(arenas: list[SharedMemoryArena]) -> None:
    for arena in _pop_all(arenas):
        arena.close()
