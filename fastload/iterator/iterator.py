"""The epoch loop: reads indices from the sampler, submits tasks to an executor, and yields batches."""

import functools
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import Any

from torch.utils.data import DataLoader

from fastload.device.transfer import TransferConfig, create_transfer
from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchTask
from fastload.image.gpu.self_test import find_mismatch
from fastload.iterator.executor_factory import create_executor
from fastload.iterator.index_queue import IndexQueue
from fastload.iterator.loader_state import EpochSettings, LoaderState
from fastload.iterator.result_handler import ResultHandler
from fastload.metrics.loader_metrics import FastPath, FastPathStatus
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private
from fastload.workers.executors.multiprocess import MultiprocessExecutor
from fastload.workers.protocol import TaskResult
from fastload.workers.serialization import find_pinnable_segment

_WATERMARK_POLL_SECONDS, _RESULT_POLL_SECONDS = 0.01, 1.0
_LOADER_ONLY_REFERENCE_COUNT = 2  # the loader's reference, plus the argument of sys.getrefcount


class DataLoaderIterator(torch_private.BaseIterator):
    """The iterator that `iter(loader)` returns. Its batches and RNG consumption match torch's iterator.

    Its finalizer stops the workers and threads that it started. With `persistent_workers=True`, the loader
    keeps the iterator and restarts it for each epoch.
    """

    def __init__(self, loader: DataLoader[Any], settings: EpochSettings) -> None:
        start_time, state = time.perf_counter(), LoaderState.from_loader(loader)
        self._settings, self._fetch_config = settings, FetchConfig.from_loader(loader, settings.options)
        self._order = settings.create_order(loader, settings.options)
        super().__init__(loader, self._order.sampler, self._order.generator)
        self._is_persistent = bool(loader.persistent_workers and loader.num_workers)
        self._executor = create_executor(loader, state, self._fetch_config, settings, self.base_seed)
        self._start_epoch(loader, state, start_time)

    def restart(self, loader: DataLoader[Any]) -> None:
        assert isinstance(self._executor, MultiprocessExecutor), "only iterators with workers are persistent"
        start_time, state = time.perf_counter(), LoaderState.from_loader(loader)
        self._index_queue.stop()
        self._order = self._settings.create_order(loader, self._settings.options)
        self._executor.restart(state.pool_cache)
        self._start_epoch(loader, state, start_time)

    def _start_epoch(self, loader: DataLoader[Any], state: LoaderState, start_time: float) -> None:
        executor, options, metrics = self._executor, self._settings.options, state.metrics
        # Under Lightning, another iterator may replace a resumed one.
        self._replacement_iterator: Iterator[Any] | None = None
        if loader.num_workers:
            # With workers, torch calls iter(sampler) a second time.
            self.reset_sampler(loader, self._order.sampler)
        worker_count, state.has_started = len(executor.processes), True
        self._stats = metrics.begin_epoch(worker_count)
        self._index_queue = IndexQueue(
            self._order.sampler, self._fetch_config, options.readahead_bytes, worker_count, state, self._stats
        )
        self._result_handler = ResultHandler(state, self._stats, self._index_queue, self._order)
        has_multiple_iterators = self._fetch_config.is_iterable and loader.num_workers > 1 and loader.in_order
        if has_multiple_iterators and not state.has_compared_workers:
            self._result_handler.should_compare_workers = self._result_handler.should_inspect_batches = True
        if self._is_persistent:
            self._index_queue.is_abandoned = functools.partial(_is_abandoned, weakref.ref(self))
        transfer_config = TransferConfig(
            options, self.should_pin_memory, self._settings.is_patched, metrics.counters
        )
        self._transfer = create_transfer(
            transfer_config, state.prefetchers, find_pinnable_segment, find_mismatch
        )
        metrics.get_gpu_decode_status = (
            self._transfer.decode_state.get_status if self._transfer.decode_state else None
        )
        metrics.fast_paths[FastPath.BLOCK_SHUFFLE] = FastPathStatus(self._order.is_block_shuffled)
        if isinstance(executor, MultiprocessExecutor):
            metrics.fast_paths[FastPath.WORKER_REUSE] = executor.worker_reuse_status
        executor.first_worker_id = self._order.first_worker_id
        executor.start_epoch(self._transfer)
        for _ in range(executor.prefetch_depth):  # fill the prefetch queue
            self._sample_and_submit()
        # The short wait lets read-ahead detect that the data is already in the page cache.
        if executor.prefetch_depth and self._index_queue.is_ready(_WATERMARK_POLL_SECONDS):
            self._submit_ready_tasks()
        self._last_yield_time = time.perf_counter()  # when control last returned to the training loop
        self._stats.startup = self._last_yield_time - start_time

    def get_next_batch(self) -> BatchTree:
        start_time, stats = time.perf_counter(), self._stats
        if self._index_queue.delivered_count:
            stats.training += start_time - self._last_yield_time
        elif self._order.listener and (
            successor := self._replacement_iterator or self._order.listener.find_successor()
        ):
            self._replacement_iterator = successor
            self.shut_down()
            return next(successor)
        result = self._receive_next_result()
        self._result_handler.record_result(result, self._executor.transfer_thread is not None)
        if result.outcome == "error":
            torch_private.reraise_error(result.value)
        batch = result.value
        if self._transfer.has_deliver:
            copy_start_time = time.perf_counter()
            batch = self._transfer.deliver(batch)
            stats.receiving += time.perf_counter() - copy_start_time
        if self._result_handler.should_inspect_batches:
            self._result_handler.inspect_batch(batch)
        self._last_yield_time = time.perf_counter()
        if stats.batches > 1:
            stats.waiting += self._last_yield_time - start_time
        else:
            stats.startup += self._last_yield_time - start_time
        return batch

    def _receive_next_result(self) -> TaskResult:
        """Returns the next result, or raises StopIteration at the end of the epoch.

        As in torch, the sampler advances on demand if `prefetch_depth` is 0, and otherwise once per result.
        """
        executor, queue = self._executor, self._index_queue
        # A batch may already be pending if Ctrl-C interrupted the wait for read-ahead.
        if not executor.prefetch_depth and not queue.pending_batches:
            queue.enqueue_next_batch(self.get_next_indices, self.sampler_iterator)
        while executor.pending_count or queue.pending_batches:
            if not executor.pending_count:
                executor.submit_tasks([self._create_next_task()])  # may block on read-ahead
            elif (
                result := executor.receive_result(
                    _WATERMARK_POLL_SECONDS if queue.pending_batches else _RESULT_POLL_SECONDS
                )
            ) is None:
                self._submit_ready_tasks()
            elif result.outcome != "cancelled":
                if executor.prefetch_depth:
                    self._sample_and_submit()
                if self._order.listener:
                    self._order.listener.record_result(result)
                # "exhausted" means that one worker's iterable dataset has ended
                if result.outcome != "exhausted":
                    return result
                self._result_handler.has_idle_worker = True
        if not executor.prefetch_depth:
            executor.close()
        elif not self._is_persistent:
            start_time = time.perf_counter()
            self._close(keep_workers=True)
            self._stats.closing += time.perf_counter() - start_time
        if self._order.listener:
            self._order.listener.record_end()
        raise StopIteration

    def _sample_and_submit(self) -> None:
        try:
            self._index_queue.enqueue_next_batch(self.get_next_indices, self.sampler_iterator)
        finally:
            self._submit_ready_tasks()

    def _submit_ready_tasks(self) -> None:
        tasks = []
        while self._index_queue.is_ready():
            tasks.append(self._create_next_task())
        self._executor.submit_tasks(tasks)

    def _create_next_task(self) -> FetchTask:
        seeds, decode_state = self._order.batch_seeds, self._transfer.decode_state
        return FetchTask(
            self._index_queue.dequeue_batch(),
            next(seeds) if seeds else None,
            bool(decode_state and decode_state.is_enabled),
        )

    def _close(self, keep_workers: bool) -> None:
        try:
            self._index_queue.stop()
        finally:  # `_index_queue` is unset if the epoch failed to start
            self._executor.close(keep_workers)

    def shut_down(self) -> None:
        self._close(keep_workers=False)

    def __del__(self) -> None:
        try:
            self._close(keep_workers=True)
        except (AttributeError, TypeError):  # __init__ failed, or the interpreter is exiting
            return

    # Lightning and other frameworks read these attributes of torch's iterator.

    @property
    def _workers(self) -> Sequence[BaseProcess]:
        return list(self._executor.processes)

    @property
    def _pin_memory_thread(self) -> Thread | None:
        if self._executor.transfer_thread is None:
            raise AttributeError("_pin_memory_thread")
        return self._executor.transfer_thread.thread


def _is_abandoned(iterator_ref: "weakref.ref[DataLoaderIterator]") -> bool:
    """Returns True if only the DataLoader references the iterator, so the script has exited its loop."""
    # With persistent_workers=True, torch's DataLoader.__iter__ stores this object and returns the same one.
    # So `break` runs no finalizer and no weakref callback, and a separate handle would require patching
    # __iter__. An idle timeout cannot tell `break` from a long training step. A wrong answer only pauses or
    # continues read-ahead, and never changes a batch.
    return sys.getrefcount(iterator_ref()) <= _LOADER_ONLY_REFERENCE_COUNT
