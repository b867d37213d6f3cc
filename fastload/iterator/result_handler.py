"""Routes the contents of each TaskResult to the metrics, to read-ahead and to warnings."""

import sys

import numpy as np
import torch

from fastload.iterator.epoch_order import EpochOrder
from fastload.iterator.index_queue import IndexQueue
from fastload.iterator.loader_state import LoaderState
from fastload.metrics.call_site_profile import CallSiteProfile
from fastload.metrics.counters import FetchCounters
from fastload.metrics.loader_metrics import SampleFailure
from fastload.metrics.timings import EpochStats
from fastload.metrics.worker_memory import MemoryGrowth
from fastload.samplers.replay.digest import compute_digest
from fastload.system import batch_tree, fallback
from fastload.system.batch_tree import BatchTree
from fastload.system.source_location import warn_at_location
from fastload.workers.protocol import TaskResult

_MAX_FAILURE_RATE = 0.25
_MIN_SAMPLES_FOR_FAILURE_RATE, _TOLERATED_FAILURE_COUNT = 1000, 2


def _is_strided_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _get_reseeding_hint(path: str) -> str:
    owner, _, name = path.rpartition(".")
    if "albumentations" in sys.modules and name in ("random_generator", "py_random"):
        compose = owner.partition(".transforms[")[0]
        return f"for albumentations by get_worker_info().{compose}.set_random_seed(torch.initial_seed())"
    return "from torch.initial_seed()"


class ResultHandler:
    """Aggregates per-batch timings, counters and sample failures for one epoch."""

    def __init__(
        self, state: LoaderState, stats: EpochStats, index_queue: IndexQueue, order: EpochOrder
    ) -> None:
        self._state = state
        self._metrics, self._stats, self._index_queue, self._order = state.metrics, stats, index_queue, order
        self._failure_count = 0
        self.should_inspect_batches = state.metrics.batch_leaf_and_byte_counts is None
        self.should_compare_workers = self.has_idle_worker = False
        self._batch_digests: list[int] = []

    def record_result(self, result: TaskResult, uses_transfer_thread: bool) -> None:
        """Records the metrics and events of `result`. Its batch counts as delivered even if it failed."""
        stats = self._stats
        _, _, _, timing, events, counters, receive_seconds = result
        stats.add_timing(timing)
        stats.batches += 1
        stats.receiving += receive_seconds
        if self.has_idle_worker:
            stats.idle_turns += 1
        if uses_transfer_thread:
            stats.staging += receive_seconds
        if fallback.unreported_fallbacks:
            self._metrics.fallbacks.update(fallback.drain_unreported())
        self._index_queue.record_delivery(events)
        if counters is not None:
            self._add_counters(counters)
        for event in events:
            if isinstance(event, SampleFailure):
                self._record_failure(event)
            elif isinstance(event, CallSiteProfile):
                self._metrics.profile.merge_from(event)
            elif isinstance(event, MemoryGrowth):
                self._metrics.memory_growth[event.worker_id] = event

    def inspect_batch(self, batch: BatchTree) -> None:
        """Measures the size of `batch`, and warns if the workers of an iterable dataset yield duplicates.

        It is called for a loader's first batches, while `should_inspect_batches` is True.
        """
        if self._metrics.batch_leaf_and_byte_counts is None:
            leaves = list(batch_tree.get_leaves(batch))
            arrays = (leaf for leaf in leaves if type(leaf) is np.ndarray or _is_strided_tensor(leaf))
            self._metrics.batch_leaf_and_byte_counts = len(leaves), sum(leaf.nbytes for leaf in arrays)
        worker_count = self._index_queue.worker_count
        if self.should_compare_workers:
            self._batch_digests.append(
                compute_digest(batch, fallback_name="comparing the batches of workers")
            )
            first_round, second_round = (
                set(self._batch_digests[:worker_count]),
                set(self._batch_digests[worker_count:]),
            )
            self.should_compare_workers = (
                len(first_round) == 1 and len(second_round) <= 1 and first_round != second_round
            )
        self.should_inspect_batches = (
            self.should_compare_workers and len(self._batch_digests) < 2 * worker_count
        )
        self._state.has_compared_workers |= bool(self._batch_digests) and not self.should_inspect_batches
        if self.should_compare_workers and not self.should_inspect_batches:
            warn_at_location(
                self._metrics.creation_location,
                f"All workers of this IterableDataset yield the same samples, so each appears {worker_count} "
                "times, as with torch's DataLoader. Shard the data in __iter__ using get_worker_info().",
                RuntimeWarning,
            )

    def _add_counters(self, counters: FetchCounters) -> None:
        self._metrics.counters.merge_from(counters)
        if counters.own_generators and not self._state.has_warned_of_rng_reuse:
            self._state.has_warned_of_rng_reuse = True
            path = next(iter(counters.own_generators))
            warn_at_location(
                self._metrics.creation_location,
                f"{path} is a random generator owned by the dataset. Each new worker starts with a copy, so "
                "every worker and epoch repeats the same random numbers, as with torch's DataLoader. Unless "
                f"that is intended, reseed it in a worker_init_fn, {_get_reseeding_hint(path)}.",
                RuntimeWarning,
            )

    def _record_failure(self, failure: SampleFailure) -> None:
        if not failure.was_replaced:
            message = f"The dataset raised StopIteration at index {failure.sample_index}"
            warn_at_location(
                self._metrics.creation_location, f"{message}, which ends the epoch early.", RuntimeWarning
            )
            return
        if failure.sample_index not in self._metrics.replaced_samples:
            self._metrics.replaced_samples[failure.sample_index] = failure.message
            fallback.logger.warning(
                "Replaced the sample at index %s: %s", failure.sample_index, failure.message
            )
        self._failure_count += 1
        batch_size, sampler = self._index_queue.max_batch_size, self._order.sampler
        try:
            min_sample_count = min(_MIN_SAMPLES_FOR_FAILURE_RATE, len(sampler) * batch_size)
        except TypeError:  # the sampler has no __len__
            min_sample_count = _MIN_SAMPLES_FOR_FAILURE_RATE
        if self._failure_count > max(
            _TOLERATED_FAILURE_COUNT,
            _MAX_FAILURE_RATE * max(min_sample_count, self._index_queue.delivered_count * batch_size),
        ):
            raise RuntimeError(
                f"{self._failure_count} samples could not be read in this epoch, but on_error='replace' "
                f"allows a maximum failure rate of {_MAX_FAILURE_RATE:.0%}. The last failure was at index "
                f"{failure.sample_index}: {failure.message}"
            )
