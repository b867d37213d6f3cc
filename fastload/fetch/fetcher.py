"""Turns a FetchTask into a batch: fetches the samples, collates them, and computes the pixels."""

import contextlib

from fastload.fetch.collate import BatchCollator
from fastload.fetch.collate_outputs import plan_collate_outputs
from fastload.fetch.config import FetchConfig
from fastload.fetch.rng_reuse_check import RngReuseChecker
from fastload.fetch.strategies.base import GetItemStrategy
from fastload.fetch.strategies.factory import create_fetch_strategy
from fastload.fetch.strategies.vectorized import VectorizedStrategy
from fastload.fetch_context import FetchContext, FetchTask
from fastload.image.batch_backend import BatchBackend
from fastload.image.batch_plan import BatchPlan
from fastload.image.cpu_backend import CpuBackend
from fastload.metrics.call_site_profile import PLAN_REQUEST_RECORDER
from fastload.metrics.remote_traffic import REMOTE_TRAFFIC
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.storage.sources.inflight_reads import high_latency_sources
from fastload.system import rng_state
from fastload.tracing.tracer import BatchTracer

_NULL_CONTEXT = contextlib.nullcontext()


def _get_config_key(config: FetchConfig) -> tuple[object, ...]:
    """Returns a key that changes with `config`, without calling `__eq__` on the user's objects."""
    dataset, collate_fn, *settings = vars(config).values()
    return (id(dataset), id(collate_fn), settings, hasattr(dataset, "__getitems__"))


class BatchFetcher:
    """Produces the same batch as torch's fetcher for the same indices, and consumes the same random numbers.

    An executor calls `fetcher.backend.build_batch(fetcher.build_batch_plan(task))`, and may wait for memory
    between the two calls.
    """

    def __init__(self, config: FetchConfig, context: FetchContext) -> None:
        self._context, self._config_key = context, _get_config_key(config)
        self._last_remote_bytes = REMOTE_TRAFFIC.used_bytes, REMOTE_TRAFFIC.fetched_bytes
        self._keep_on_host = config.keep_on_host or ()
        # Created before the strategy, since `iter(dataset)` may consume random numbers.
        self._rng_reuse_checker = RngReuseChecker.from_config(config, context)
        PLAN_REQUEST_RECORDER.start_recording()
        self._collator = BatchCollator(config, context)
        self.batch_prefetcher = BatchPrefetcher(config.dataset, config.worker_readahead_bytes, context)
        self._strategy = create_fetch_strategy(
            config, context, self.batch_prefetcher, self._collator.is_default_collate()
        )
        self._has_dataset_copy = config.dataset_copy is not None
        self._fetch_vectorized = (
            self._strategy.fetch_batch if type(self._strategy) is VectorizedStrategy else None
        )
        self.is_iterable, cpu_backend = (
            config.is_iterable,
            CpuBackend(config.decode_cache, context.get_thread_count),
        )
        self._tracer = BatchTracer(
            config.dataset, cpu_backend, context.tracing_backoff, is_disabled=not self._strategy.is_traced
        )
        self._tracer.uses_all_tensors = self._collator.is_default_collate()
        self.backend = BatchBackend(cpu_backend, context, stays_on_gpu=config.keep_on_host is not None)

    def is_reusable_for(self, config: FetchConfig) -> bool:
        """Returns whether a new fetcher for `config` would be equivalent. Creating one slows short epochs."""
        is_plain = type(self._strategy) is GetItemStrategy and not (
            self.batch_prefetcher.is_active or self._tracer.has_traced
        )
        return (is_plain or self._strategy.is_reusable) and self._config_key == _get_config_key(config)

    def release_references(self) -> None:
        self._strategy.release_references()

    def build_batch_plan(self, task: FetchTask) -> BatchPlan:
        """Runs all user code for `task`, recording its Pillow and torchvision calls as ImagePlans."""
        indices, seed, decodes_on_gpu = task
        # A vectorized fetch consumes no random numbers, so it needs no seed. Like the forked workers that it
        # replaces, a dataset copy ignores collate functions that are registered during the epoch.
        if (
            self._fetch_vectorized
            and (self._has_dataset_copy or self._collator.is_default_collate())
            and (batch := self._fetch_vectorized(indices))
        ):
            return batch
        trace_context = self._tracer.create_trace(self._context, decodes_on_gpu)
        if trace_context or seed is not None or self.batch_prefetcher.is_active:
            with (
                _NULL_CONTEXT if seed is None else rng_state.use_seed(seed),
                trace_context or _NULL_CONTEXT as trace,
            ):
                with self.batch_prefetcher.prefetch_batch(indices):
                    samples = self._strategy.fetch_samples(indices, trace)
                self._context.profiler.start_next_phase()
                plan = self._collator(samples, trace)
                del samples  # the trace materializes whatever outlives it
                if trace and trace.is_collating and trace.lazy_value_refs:
                    plan_collate_outputs(plan, trace, self._keep_on_host)
        else:  # equivalent, but avoids the `with` overhead, which dominates for small batches
            samples = self._strategy.fetch_samples(indices, None)
            self._context.profiler.start_next_phase()
            plan = self._collator(samples, None)
        self._context.profiler.start_next_phase()
        if high_latency_sources:
            self._record_remote_traffic()
        if self._rng_reuse_checker and seed is None:  # a loader that seeds its batches has warned already
            self._rng_reuse_checker.check_generators()
        return plan

    def _record_remote_traffic(self) -> None:
        (used_bytes, fetched_bytes), self._last_remote_bytes = (
            self._last_remote_bytes,
            (REMOTE_TRAFFIC.used_bytes, REMOTE_TRAFFIC.fetched_bytes),
        )
        self._context.counters.remote_bytes_used += self._last_remote_bytes[0] - used_bytes
        self._context.counters.remote_bytes_fetched += self._last_remote_bytes[1] - fetched_bytes
