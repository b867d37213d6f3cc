"""Resumes an iterable dataset. Each worker receives a checkpoint and returns a new one with each batch."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fastload.checkpoint.base import AnyDataLoader, has_default_collate
from fastload.checkpoint.replay import ReplayCheckpointer, get_loader_rank_and_world_size
from fastload.checkpoint.state import ReplayState, ResumePosition
from fastload.fetch_context import CheckpointEvent, IteratorCheckpoint
from fastload.iterator.epoch_order import EpochOrder, ProgressListener
from fastload.samplers.permutation import derive_seed
from fastload.samplers.replay.cursor import WorkerResumePoint, get_first_batch_checkpoint, is_stateful
from fastload.workers.protocol import TaskResult


class _ResumePointSampler:
    """Yields None indices indefinitely, as torch does for an iterable dataset.

    The first index that each worker receives is its WorkerResumePoint.
    """

    def __init__(self, resume_points: list[WorkerResumePoint], batch_size: int | None) -> None:
        self._resume_points, self._batch_size = resume_points, batch_size

    def __iter__(self) -> Iterator[Any]:
        for first_index in itertools.chain(self._resume_points, itertools.repeat(None)):
            yield first_index if self._batch_size is None else [first_index] + [None] * (self._batch_size - 1)


class IterableDatasetCheckpointer(ReplayCheckpointer):
    """Stores each worker's checkpoint after its last batch that the training loop has received."""

    def get_settings(self, loader: AnyDataLoader) -> dict[str, int]:
        return {name: getattr(loader, name) for name in ("num_workers", "batch_size", "drop_last")}

    def adapt_replay_state(
        self, replay_state: ReplayState, saved_settings: Mapping[str, int], loader: AnyDataLoader
    ) -> ReplayState:
        if saved_settings.get("num_workers") != loader.num_workers:
            return ReplayState()
        return replay_state._replace(
            marks=tuple(
                checkpoint if checkpoint and checkpoint.has_ended else None
                for checkpoint in replay_state.marks
            )
        )

    def create_epoch_order(self, loader: AnyDataLoader, position: ResumePosition) -> EpochOrder:
        epoch, is_persistent = position.epoch, bool(loader.persistent_workers and loader.num_workers)
        replay_state = position.replay_state._replace(
            marks=_select_start_checkpoints(loader, position, is_persistent)
        )
        dataset: Any = loader.dataset
        dataset_epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") else None
        if not position.is_mid_epoch:
            replay_state = replay_state._replace(
                next_worker=0, dataset_epoch=dataset_epoch if type(dataset_epoch) is int else None
            )
        elif replay_state.dataset_epoch not in (None, dataset_epoch):
            dataset.set_epoch(replay_state.dataset_epoch)
        position.replay_state = replay_state
        # A worker iterates over a copy of the dataset, so its earlier epochs have no side effects to replay.
        earlier_checkpoints = () if loader.num_workers else replay_state.passes
        epoch_checkpoints, last_checkpoint = earlier_checkpoints, replay_state.marks[0]
        if (
            last_checkpoint
            and last_checkpoint.epoch != epoch
            and not (loader.num_workers or is_stateful(dataset))
        ):
            epoch_checkpoints += (get_first_batch_checkpoint(last_checkpoint),)
        self.load_count += position.is_loaded  # Even an unused iterator may have advanced its workers.
        seed = None if loader.num_workers else derive_seed(position.seed, epoch, "stream")
        collate_seed_parts = (position.seed, epoch, get_loader_rank_and_world_size(loader)[0])
        may_use_rng = not has_default_collate(loader)
        resume_points = [
            WorkerResumePoint(
                worker_id=worker_id,
                epoch=epoch,
                checkpoint=checkpoint,
                earlier_checkpoints=earlier_checkpoints,
                load_count=self.load_count,
                seed=seed,
                collate_seed=derive_seed(*collate_seed_parts, worker_id) if may_use_rng else None,
            )
            for worker_id, checkpoint in enumerate(replay_state.marks)
        ]
        first_worker_id, workers_seed = (
            replay_state.next_worker,
            derive_seed(position.seed, None if is_persistent else epoch),
        )
        # Seeding each batch isolates the main process's RNGs from `collate_fn`.
        batch_seeds = itertools.repeat(0) if may_use_rng else None
        return EpochOrder(
            _ResumePointSampler(
                resume_points[first_worker_id:] + resume_points[:first_worker_id], loader.batch_size
            ),
            generator=torch.Generator().manual_seed(workers_seed),
            batch_seeds=batch_seeds,
            first_worker_id=first_worker_id,
            listener=_IterableDatasetListener(position, epoch_checkpoints),
        )


class _IterableDatasetListener(ProgressListener):
    """Stores each worker's checkpoint in `position`, and ends the epoch once every worker is exhausted."""

    def __init__(self, position: ResumePosition, epoch_checkpoints: tuple[IteratorCheckpoint, ...]) -> None:
        self._position, self._epoch_checkpoints = position, epoch_checkpoints

    def record_result(self, result: TaskResult) -> None:
        position = self._position
        for event in result.events:
            if isinstance(event, CheckpointEvent) and event.checkpoint.epoch == position.epoch:
                checkpoints, next_worker = (
                    list(position.replay_state.marks),
                    position.replay_state.next_worker,
                )
                checkpoints[event.worker_id], position.is_loaded = event.checkpoint, False
                if result.outcome != "exhausted":
                    next_worker = (event.worker_id + 1) % len(checkpoints)
                    position.batch += 1
                position.replay_state = ReplayState(
                    tuple(checkpoints),
                    next_worker,
                    position.replay_state.dataset_epoch,
                    self._epoch_checkpoints,
                )
                if all(
                    checkpoint and checkpoint.epoch == position.epoch and checkpoint.has_ended
                    for checkpoint in checkpoints
                ):
                    position.end_epoch()


def _select_start_checkpoints(
    loader: AnyDataLoader, position: ResumePosition, is_persistent: bool
) -> tuple[IteratorCheckpoint | None, ...]:
    """Returns the checkpoint that each worker starts from, or None for a worker that starts afresh.

    An earlier epoch's checkpoint applies only if the dataset object persists across epochs, since a new
    worker gets a new copy.
    """
    is_dataset_persistent = is_persistent or not loader.num_workers

    def is_applicable(checkpoint: IteratorCheckpoint) -> bool:
        return is_dataset_persistent if checkpoint.epoch < position.epoch else position.is_mid_epoch

    checkpoints = [
        checkpoint if checkpoint and is_applicable(checkpoint) else None
        for checkpoint in position.replay_state.marks
    ]
    was_interrupted = any(
        checkpoint and checkpoint.epoch < position.epoch and not checkpoint.has_ended
        for checkpoint in checkpoints
    )
    if was_interrupted and is_persistent and position.is_loaded:
        warnings.warn(
            "The saved run stopped its last epoch early, and with persistent_workers=True its workers had "
            "prefetched further. If the dataset carries its position or RNG state into the next epoch, the "
            "batches will differ from the saved run's.",
            RuntimeWarning,
            stacklevel=2,
        )
    worker_count = max(1, loader.num_workers)
    return tuple(checkpoints) if len(checkpoints) == worker_count else (None,) * worker_count
