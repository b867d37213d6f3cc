"""Fetch strategies for iterable datasets."""

from collections.abc import Sequence

from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies.base import FetchStrategy
from fastload.fetch_context import CheckpointEvent, FetchContext, Index
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.samplers.permutation import derive_seed
from fastload.samplers.replay.cursor import ReplayCursor, ReplayIterator, WorkerResumePoint
from fastload.system import rng_state
from fastload.system.batch_tree import BatchTree
from fastload.tracing.trace import BatchTrace, call_without_tracing


class IterableStrategy(FetchStrategy):
    """Reads `len(indices)` samples, and raises StopIteration when no batch remains."""

    def __init__(self, config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher) -> None:
        super().__init__(config, context, batch_prefetcher)
        self._iterator = iter(config.dataset)
        self._has_ended = False

    def fetch_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> list[BatchTree]:
        if not self._config.is_batched:
            return [next(self._iterator)]
        samples = []
        try:
            for _ in () if self._has_ended else indices:
                samples.append(next(self._iterator))
        except StopIteration:
            self._has_ended = True
        if not samples or (self._config.drop_last and self._has_ended):
            raise StopIteration
        return samples


class ResumableIterableStrategy(FetchStrategy):
    """Starts at the WorkerResumePoint in its first task, and reports a checkpoint with each batch."""

    def __init__(self, config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher) -> None:
        super().__init__(config, context, batch_prefetcher)
        self._rngs = rng_state.IsolatedRngs()  # in a worker, as seeded by torch and `worker_init_fn`
        self._iteration: ReplayIterator | None = None

    def fetch_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> list[BatchTree]:
        if isinstance(indices[0], WorkerResumePoint):
            self._start_position = indices[0]
        if self._iteration is None:
            self._iteration = call_without_tracing(self._open_iteration, self._start_position, len(indices))
        samples, checkpoint = self._iteration.read_batch(call_without_tracing), self._iteration.checkpoint
        self._context.events.append(CheckpointEvent(self._start_position.worker_id, checkpoint))
        if not samples or (self._config.drop_last and len(samples) < len(indices)):
            raise StopIteration
        # Collation is seeded separately from the dataset, since a replay does not collate.
        if self._start_position.collate_seed is not None:
            rng_state.seed_global_rngs(derive_seed(self._start_position.collate_seed, checkpoint.batch_count))
        return samples

    def _open_iteration(self, start: WorkerResumePoint, batch_size: int) -> ReplayIterator:
        """Returns an iterator at `start`, first replaying the earlier epochs if a state was loaded."""
        # After a rollback, the dataset has already run the earlier epochs.
        earlier_checkpoints = () if self._context.replay_cursor else start.earlier_checkpoints
        cursor = self._context.replay_cursor = self._context.replay_cursor or ReplayCursor(
            self._dataset, batch_size, self._rngs
        )
        previous_checkpoint = (
            start.checkpoint if start.checkpoint and start.checkpoint.epoch != start.epoch else None
        )
        if cursor.load_count != start.load_count:
            cursor.load_count, implicit_state = start.load_count, cursor.find_implicit_state()
            epoch_counters = implicit_state.get_epoch_counters()
            for checkpoint in earlier_checkpoints:
                if not cursor.replay_iteration(checkpoint):  # a later epoch's check detects any effect
                    break
            if previous_checkpoint and not cursor.restore_iteration(previous_checkpoint):
                cursor.warn_replay_mismatch()
            if start.seed is not None:  # `set_epoch` calls do not reach a persistent worker
                implicit_state.advance_epoch_counters(epoch_counters)
        if start.seed is not None:
            cursor.rngs.states = start.seed
        return cursor.open_iterator(start.epoch, None if previous_checkpoint else start.checkpoint)
