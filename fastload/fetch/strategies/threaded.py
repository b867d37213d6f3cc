"""Implements `fetch_threads`: runs a batch's `__getitem__` calls concurrently, preserving their order."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait

import torch

from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies.base import GetItemStrategy
from fastload.fetch_context import FetchContext, Index
from fastload.image.cpu_backend import CpuBackend
from fastload.metrics.call_sites import LoadingPhase, mark_profile_root
from fastload.metrics.counters import FetchCounters, MaterializationReason
from fastload.metrics.line_profiler import LineProfiler
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.system.batch_tree import BatchTree
from fastload.system.thread_pool import ThreadPool
from fastload.tracing.trace import BatchTrace
from fastload.tracing.tracer import BatchTracer


class ThreadedStrategy(GetItemStrategy):
    """Fetches samples on a thread pool. Each thread traces and materializes its own sample."""

    is_traced = False

    def __init__(self, config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher) -> None:
        super().__init__(config, context, batch_prefetcher)
        self._thread_pool = ThreadPool(config.fetch_threads, "fastload-fetch")
        self._thread_state = threading.local()
        self._has_fetched_sample = self._is_tracing_disabled = False

    def _fetch_all_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> list[BatchTree]:
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()  # both are thread-local
        index_list, samples = list(indices), []
        futures: list[Future[tuple[BatchTree, FetchCounters]]] = []
        try:
            for row in range(len(index_list)):
                self._context.current_row[0] = row
                # Fetch the first sample alone: datasets often create clients lazily without a lock.
                is_first_sample = not self._has_fetched_sample
                for index in index_list[len(futures) : row + 1 if is_first_sample else None]:
                    futures.append(self._thread_pool.submit(self._fetch_in_thread, index, *modes))
                sample, counters = futures[row].result()
                self._has_fetched_sample = True
                self._context.counters.merge_from(counters)
                samples.append(sample)
        except Exception:
            wait([future for future in futures if not future.cancel()])
            raise
        finally:
            for future in futures:
                future.cancel()
        return samples

    @mark_profile_root(LoadingPhase.DATASET)
    def _fetch_in_thread(
        self, index: Index, is_inference_mode: bool, is_grad_enabled: bool
    ) -> tuple[BatchTree, FetchCounters]:
        context = FetchContext(counters=FetchCounters(samples_threaded=1))
        if not hasattr(self._thread_state, "tracer"):
            self._thread_state.profiler = LineProfiler(self._config.fetch_threads)
            cpu_backend = CpuBackend(self._config.decode_cache)
            self._thread_state.tracer = BatchTracer(
                self._dataset, cpu_backend, context.tracing_backoff, is_disabled=False
            )
        tracer, counters = self._thread_state.tracer, context.counters
        tracer.is_disabled |= self._is_tracing_disabled
        trace_context = tracer.create_trace(context, decodes_on_gpu=False) or contextlib.nullcontext()
        with torch.inference_mode(is_inference_mode), torch.set_grad_enabled(is_grad_enabled):
            try:
                self._thread_state.profiler.start()
                with trace_context:
                    sample = self._dataset[index]
            finally:
                if profile := self._thread_state.profiler.stop():
                    self._context.events.append(profile)
        self._is_tracing_disabled |= tracer.is_disabled
        counters.fetch_seconds = 0.0  # measured with a process-wide clock
        for key in [key for key in counters.forced if key.reason is MaterializationReason.NOT_STACKED]:
            del counters.forced[key]  # here every sample outlives its trace
        return sample, counters
