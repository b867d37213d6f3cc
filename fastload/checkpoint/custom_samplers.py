"""Resumes an arbitrary sampler or batch sampler, using a ReplayCursor in the main process."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler

from fastload.checkpoint.base import AnyDataLoader, count_samples, create_epoch_seeds, get_inner_sampler
from fastload.checkpoint.replay import ReplayCheckpointer, get_loader_rank_and_world_size
from fastload.checkpoint.state import ReplayState, ResumePosition
from fastload.fetch_context import IteratorCheckpoint
from fastload.iterator.epoch_order import EpochOrder, ProgressListener, create_epoch_order
from fastload.options import LoaderOptions
from fastload.samplers import dataset_layout
from fastload.samplers.permutation import derive_seed
from fastload.samplers.replay.cursor import ReplayCursor, ReplayIterator, is_stateful
from fastload.samplers.replay.digest import compute_digest
from fastload.samplers.wrappers import get_index_sampler
from fastload.system.rng_state import IsolatedRngs, use_seed
from fastload.workers.protocol import TaskResult

_MAX_SAMPLER_DEPTH = 8


class _BufferedIndexSampler:
    """Yields one epoch's index batches. Each new iterator starts at the first undelivered batch."""

    def __init__(
        self, iterator: ReplayIterator, sampler: Any, earlier_checkpoints: tuple[IteratorCheckpoint, ...]
    ) -> None:
        self.iterator, self.earlier_checkpoints, self._sampler = iterator, earlier_checkpoints, sampler
        self.is_unused = True
        (self.pending_batches,) = itertools.tee(_iter_index_batches(iterator, sampler), 1)

    def __iter__(self) -> Iterator[Any]:
        for indices, _ in copy.copy(self.pending_batches):
            if isinstance(indices, Exception):
                raise indices
            yield indices

    def __len__(self) -> int:
        return len(self._sampler)

    def has_next_batch(self) -> bool:
        return next(copy.copy(self.pending_batches), None) is not None


def _iter_index_batches(iterator: ReplayIterator, sampler: Any) -> Iterator[tuple[Any, IteratorCheckpoint]]:
    """Yields `(indices, checkpoint)` for each batch, where `checkpoint` is the position after the batch.

    An exception is yielded instead of `indices`, so that it is raised when that batch is requested.
    """
    is_batched = type(sampler) is BatchSampler
    min_item_count = sampler.batch_size if is_batched and sampler.drop_last else 1
    try:
        while len(items := iterator.read_batch()) >= min_item_count:
            indices = items if is_batched else items[0]
            if type(indices) is list:
                indices = list(indices)  # a sampler may reuse its list
            yield indices, iterator.checkpoint
    except Exception as error:
        yield error, iterator.checkpoint


def _get_nested_samplers(sampler: object) -> list[Any]:
    """Returns `sampler` and the samplers nested in its `batch_sampler` or `sampler` attribute."""
    samplers: list[Any] = []
    while sampler is not None and len(samplers) < _MAX_SAMPLER_DEPTH:
        samplers.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return samplers


class SamplerCheckpointer(ReplayCheckpointer):
    """Stores the sampler's checkpoint after the last delivered batch, and those of its earlier epochs.

    If the sampler has no `state_dict`, only replaying the earlier epochs reproduces their side effects, such
    as a list that each epoch shuffles in place.
    """

    _cursor: ReplayCursor | None = None
    _buffered_sampler: _BufferedIndexSampler | None = None

    def __init__(self, loader: AnyDataLoader) -> None:
        self._subset_digest = compute_digest(dataset_layout.get_subset_indices(loader.dataset))

    def __getstate__(self) -> dict[str, Any]:
        return {"_subset_digest": self._subset_digest}  # a running generator cannot be pickled

    def get_settings(self, loader: AnyDataLoader) -> dict[str, int]:
        index_sampler = get_index_sampler(loader)
        is_batched = type(index_sampler) is BatchSampler
        return {
            "samples": count_samples(loader),
            "batch_size": index_sampler.batch_size if is_batched else 0,
            "drop_last": is_batched and index_sampler.drop_last,
            "order": self._subset_digest,
        }

    def load_state(
        self, loader: AnyDataLoader, state: Mapping[str, Any], current_position: ResumePosition
    ) -> ResumePosition:
        position = super().load_state(loader, state, current_position)
        if self._cursor and _get_sampler_epoch(self._cursor.iterable) > position.epoch:  # after a rollback
            _prepare_epoch(self._cursor, position.seed, position.epoch)
        return position

    def create_epoch_order(self, loader: AnyDataLoader, position: ResumePosition) -> EpochOrder:
        # Called only for its warning that `block_shuffle` has no effect on this sampler.
        create_epoch_order(loader, get_index_sampler(loader), LoaderOptions.from_loader(loader))
        buffered_sampler = self._buffered_sampler = self._get_buffered_sampler(loader, position)
        generator, seeds = create_epoch_seeds(loader, position, get_loader_rank_and_world_size(loader)[0])
        return EpochOrder(
            buffered_sampler,
            generator=generator,
            batch_seeds=seeds,
            listener=_SamplerListener(position, buffered_sampler),
        )

    def _get_buffered_sampler(self, loader: AnyDataLoader, position: ResumePosition) -> _BufferedIndexSampler:
        """Returns the indices from `position` onward, first replaying the sampler if a state was loaded."""
        index_sampler, sampler = get_index_sampler(loader), get_inner_sampler(loader)
        is_sampler_unused = self._cursor is None
        batch_size = index_sampler.batch_size if type(index_sampler) is BatchSampler else 1
        cursor = self._cursor = self._cursor or ReplayCursor(
            sampler, batch_size, IsolatedRngs(), loader.dataset
        )
        cursor.batch_size = batch_size
        buffered_sampler = self._buffered_sampler if cursor.load_count == self.load_count else None
        epoch_checkpoints = position.replay_state.passes
        checkpoint = position.replay_state.marks[0] if position.batch else None
        if not checkpoint:
            position.epoch = max(position.epoch, _get_sampler_epoch(sampler))
        if (
            buffered_sampler is not None
            and buffered_sampler.is_unused
            and buffered_sampler.iterator.checkpoint.epoch == position.epoch
        ):
            return buffered_sampler  # frameworks create iterators that they never use
        if buffered_sampler is not None:
            epoch_checkpoints = (*buffered_sampler.earlier_checkpoints, buffered_sampler.iterator.checkpoint)
        else:
            epoch_checkpoints = epoch_checkpoints[:-1] if checkpoint else epoch_checkpoints
            _replay_earlier_epochs(cursor, position, epoch_checkpoints, is_sampler_unused)
        _prepare_epoch(cursor, position.seed, position.epoch)
        iterator, cursor.load_count = cursor.open_iterator(position.epoch, checkpoint), self.load_count
        earlier_checkpoints = (
            ()
            if is_stateful(sampler)
            else tuple(
                earlier_checkpoint._replace(recent_snapshot=None) for earlier_checkpoint in epoch_checkpoints
            )
        )
        buffered_sampler = _BufferedIndexSampler(iterator, index_sampler, earlier_checkpoints)
        if checkpoint:
            buffered_sampler.has_next_batch()  # reads one batch ahead, as the saved run had
        return buffered_sampler


class _SamplerListener(ProgressListener):
    """Stores the sampler's checkpoint in `position` after each batch, and ends the epoch with the sampler."""

    def __init__(self, position: ResumePosition, buffered_sampler: _BufferedIndexSampler) -> None:
        self._position, self._buffered_sampler, self._epoch = position, buffered_sampler, position.epoch

    def record_result(self, result: TaskResult) -> None:
        position, buffered_sampler = self._position, self._buffered_sampler
        buffered_sampler.is_unused, checkpoint = False, next(buffered_sampler.pending_batches)[1]
        position.batch, position.is_loaded = position.batch + 1, False
        has_more = buffered_sampler.has_next_batch()  # `__len__` may be missing, or only an estimate
        position.replay_state = ReplayState(
            (checkpoint,),
            passes=(*buffered_sampler.earlier_checkpoints, buffered_sampler.iterator.checkpoint),
        )
        if not has_more:
            position.end_epoch()

    def record_end(self) -> None:
        if (
            self._position.epoch == self._epoch
            and self._position.is_mid_epoch
            and not self._buffered_sampler.has_next_batch()
        ):
            self._position.end_epoch()


def _get_sampler_epoch(sampler: object) -> int:
    """Returns the last argument of `set_epoch`, read from an `epoch` attribute, or 0 if unknown."""
    epochs = (
        getattr(nested_sampler, "epoch", None)
        for nested_sampler in _get_nested_samplers(sampler)
        if hasattr(nested_sampler, "set_epoch")
    )
    return next((epoch for epoch in epochs if type(epoch) is int), 0)


def _prepare_epoch(cursor: ReplayCursor, seed: int, epoch: int) -> None:
    """Sets the sampler's epoch and seeds its RNGs. The outermost `set_epoch` is called last."""
    with use_seed(derive_seed(seed, epoch, "set_epoch")):
        for nested_sampler in reversed(_get_nested_samplers(cursor.iterable)):
            if hasattr(nested_sampler, "set_epoch"):
                nested_sampler.set_epoch(epoch)
    cursor.rngs.states = derive_seed(seed, epoch, "sampler")


def _replay_earlier_epochs(
    cursor: ReplayCursor,
    position: ResumePosition,
    checkpoints: tuple[IteratorCheckpoint, ...],
    is_sampler_unused: bool,
) -> None:
    """Restores the sampler to its state after the epochs in `checkpoints`."""
    # After a rollback the sampler is past these epochs. Replaying the last one only detects a mismatch.
    if not is_sampler_unused:
        checkpoints = () if position.batch else checkpoints[-1:]
    restore_epoch = cursor.restore_iteration if is_stateful(cursor.iterable) else cursor.replay_iteration
    for checkpoint in checkpoints:
        _prepare_epoch(cursor, position.seed, checkpoint.epoch)
        if not restore_epoch(checkpoint):
            if not position.batch:  # mid-epoch, the current epoch's digest is checked instead
                cursor.warn_replay_mismatch()
            return
