"""Fetches batches in worker processes, with the same task assignment as torch."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastload.device.transfer import TransferSteps
from fastload.device.transfer_thread import TransferThread
from fastload.fetch.collate import is_fast_collate_verified
from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchTask
from fastload.inspection import patch_detection
from fastload.inspection.attribute_tracking import AttributeTracker
from fastload.inspection.generators import find_dataset_generators, serialize_generator_state
from fastload.inspection.object_graph import find_open_file, traverse_object_graph
from fastload.inspection.worker_snapshot import take_worker_snapshot
from fastload.metrics.loader_metrics import FastPathStatus
from fastload.system import resources
from fastload.system.compat.torch_private import ExceptionWrapper
from fastload.system.open_descriptors import SharedOffsetDetector
from fastload.system.source_location import get_creation_location, warn_at_location
from fastload.workers.executors.base import TaskExecutor, create_transfer_steps
from fastload.workers.pool import WorkerPool
from fastload.workers.pool_cache import PoolCache
from fastload.workers.protocol import TaskResult
from fastload.workers.scheduler import TaskScheduler

_STALL_WARNING_SECONDS = 60.0


class MultiprocessExecutor(TaskExecutor):
    """Owns a WorkerPool until closed. With `persistent_workers=True` it runs multiple epochs."""

    _pool: WorkerPool | None = None

    def __init__(
        self,
        loader: DataLoader[Any],
        config: FetchConfig,
        pool_cache: PoolCache,
        base_seed: int,
        can_reuse_workers: bool,
    ) -> None:
        if not loader.prefetch_factor or loader.prefetch_factor <= 0:
            raise AssertionError(f"prefetch_factor must be greater than 0, but got {loader.prefetch_factor}")
        self._num_workers, self._prefetch_factor = loader.num_workers, loader.prefetch_factor
        self.prefetch_depth, self._in_order = self._num_workers * self._prefetch_factor, loader.in_order
        self._mp_context = loader.multiprocessing_context or torch.multiprocessing.get_context()
        self._timeout_seconds = loader.timeout or math.inf
        self._is_persistent = bool(loader.persistent_workers)
        self._pool_cache: PoolCache | None = pool_cache
        self._base_seed, self._can_reuse_workers = base_seed, can_reuse_workers
        self._creation_location = get_creation_location(loader)
        objects_by_path = traverse_object_graph(config.dataset)
        self._attribute_tracker = AttributeTracker(objects_by_path) if self._is_persistent else None
        is_forked = self._mp_context.get_start_method() == "fork"
        if name := is_forked and find_open_file(objects_by_path):
            self._warn_of_open_file(name)
        self._should_check_offsets = is_forked and not name
        # A single persistent worker keeps advancing the only copy of each generator, so no random numbers
        # repeat.
        generators = (
            {} if self._num_workers == 1 and self._is_persistent else find_dataset_generators(objects_by_path)
        )
        states = {path: serialize_generator_state(generator) for path, generator in generators.items()}
        self._config = dataclasses.replace(
            config,
            generator_states=states,
            can_stack_in_arena=is_fast_collate_verified(),
            cpu_count=resources.get_rank_cpu_count(),
        )
        patch_detection.scan_libraries_before_fork()
        self._start_workers(pool_cache)

    def _warn_of_open_file(self, name: str) -> None:
        warn_at_location(
            self._creation_location,
            f"{name} is an open file. Forked workers share its offset, so they may silently read the "
            "wrong samples. Open it in each worker instead, on first use in __getitem__, and close it in "
            "the main process before iterating. Ignore this if only another thread of this process reads it.",
            RuntimeWarning,
        )

    def _start_workers(self, pool_cache: PoolCache) -> None:
        self.worker_reuse_status = FastPathStatus(
            self._is_persistent, f"persistent_workers={self._is_persistent}"
        )

        def take_snapshot() -> object:
            if not self._can_reuse_workers:
                return None
            worker_snapshot, reason = take_worker_snapshot(self._config, self._mp_context.get_start_method())
            self.worker_reuse_status = FastPathStatus(bool(worker_snapshot), reason)
            return worker_snapshot

        self._offset_detector = SharedOffsetDetector() if self._should_check_offsets else None
        self._pool = pool_cache.acquire_pool(
            self._config, self._mp_context, self._num_workers, self._prefetch_factor, take_snapshot
        )
        self._pool_cache, self.processes = pool_cache, self._pool.processes
        self._pool.start_epoch(self._base_seed)

    def restart(self, pool_cache: PoolCache) -> None:
        """Prepares persistent workers for another epoch, or replaces them all if one has died."""
        if self._attribute_tracker and (
            changed_attribute := self._attribute_tracker.find_changed_attribute(
                traverse_object_graph(self._config.dataset)
            )
        ):
            self._attribute_tracker = None
            warn_at_location(
                self._creation_location,
                f"The dataset's attribute {changed_attribute!r} has changed, but with "
                "persistent_workers=True the workers keep their original copy of the dataset. Omit "
                "persistent_workers to propagate changes.",
            )
        super().close()
        if self._pool and self._pool.is_healthy():
            self._pool.start_epoch(None)
            return
        if self._pool:
            self._pool.stop()
        self._base_seed += self._num_workers  # reusing the seeds would repeat the augmentations
        self._start_workers(pool_cache)

    def start_epoch(self, transfer: TransferSteps) -> None:
        assert self._pool, "start_epoch() was called after close()"
        self._scheduler = TaskScheduler(
            self._num_workers, self._prefetch_factor, self._in_order, self.first_worker_id
        )
        self._waited_seconds, self._has_warned = 0.0, False
        start, finish = create_transfer_steps(transfer, _wrap_transfer_error)
        if start:
            transfer_thread = TransferThread(
                self._pool.receive_result, start, finish, transfer.initialize_thread, self._in_order
            )
            self.transfer_thread = transfer_thread if transfer_thread.thread else None
        self._start_transfer, self._finish_transfer = (
            (start, finish) if start and not self.transfer_thread else (None, None)
        )
        # Deferring saves memory only if batches are consumed in order and directly from the workers.
        self._can_defer = self._in_order and not (self.transfer_thread or self._config.is_iterable)

    def submit_tasks(self, tasks: Sequence[FetchTask]) -> None:
        if (pool := self._pool) is None:
            return
        for task in tasks:
            if (worker_id := self._scheduler.choose_worker()) is not None:
                task_id = pool.submit_task(worker_id, task, self._can_defer)
                self._scheduler.assign_task(task_id, worker_id)
                self.pending_count += 1
                if self.transfer_thread:
                    self.transfer_thread.expect_task(task_id)
        if self._can_defer and self._scheduler.last_worker_id is not None:
            pool.send_ack(self._scheduler.last_worker_id)

    def receive_result(self, timeout: float) -> TaskResult | None:
        assert self._pool, "receive_result() requires a pending task"
        pool, scheduler = self._pool, self._scheduler
        try:
            pool.raise_if_unusable()
            pool.send_free_blocks()
            while (result := scheduler.pop_ready_result()) is None:
                if (received_result := self._wait_for_result(pool, timeout)) is None:
                    return None
                scheduler.add_result(received_result)
        except BaseException:
            if pool.has_failed:  # no more batches can arrive, so stop the remaining workers now
                if self.transfer_thread:
                    self.transfer_thread.stop()
                pool.stop()
            raise
        self.pending_count -= 1
        pool.consumed_before_id = result.task_id + 1
        return self._transfer_inline(result) if self._start_transfer else result

    def _wait_for_result(self, pool: WorkerPool, timeout: float) -> TaskResult | None:
        """Waits for a result from any worker, and enforces the loader's `timeout` across calls."""
        if self.transfer_thread is None and pool.is_idle:
            raise RuntimeError("This DataLoader iterator lost a batch to an interruption. Start a new one.")
        if detector := self._offset_detector:
            detector.start_check()
        start = time.monotonic()
        try:
            received_result = (self.transfer_thread or pool).receive_result(
                min(timeout, self._timeout_seconds - self._waited_seconds)
            )
        finally:
            if detector and (path := detector.finish_check()):
                self._warn_of_open_file(path)
        self._waited_seconds = 0.0 if received_result else self._waited_seconds + time.monotonic() - start
        if self._waited_seconds >= self._timeout_seconds:
            self._waited_seconds = 0.0
            pool.mark_timed_out_workers()
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout_seconds} seconds. {self._describe_stall(pool)}"
            )
        if (
            self._waited_seconds > _STALL_WARNING_SECONDS
            and self._timeout_seconds == math.inf
            and not self._has_warned
        ):
            self._has_warned = True
            message = f"The DataLoader has received no batch for {self._waited_seconds:.0f} seconds."
            warn_at_location(
                self._creation_location, f"{message} {self._describe_stall(pool)}", RuntimeWarning
            )
        return received_result

    def _describe_stall(self, pool: WorkerPool) -> str:
        if self.transfer_thread and self.transfer_thread.is_busy:
            return "The batch was received, but pinning or copying it has stalled."
        return pool.describe_stall()

    def close(self, keep_workers: bool = False) -> None:
        super().close()
        # Drop the reference to the cache, or an exhausted iterator would keep the workers of a deleted loader
        # alive.
        pool, pool_cache, self._pool, self._pool_cache = self._pool, self._pool_cache, None, None
        if pool and pool_cache:
            pool_cache.release_pool(pool, keep_workers and self._can_reuse_workers)


def _wrap_transfer_error(_: Exception) -> ExceptionWrapper:
    return ExceptionWrapper(where="in pin memory thread")
