"""Iterates any sampler or iterable dataset, creates a checkpoint after each batch, and seeks to checkpoints.

Seeking loads a snapshot that precedes the checkpoint and replays the batches in between, whose digest must
match the checkpoint's. An iterable with `state_dict` has a snapshot from about one batch earlier. If the
digest does not match, as when the state omits a shuffle buffer, the epoch is replayed from its start.
"""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fastload.fetch_context import IteratorCheckpoint, IteratorSnapshot
from fastload.samplers.replay.digest import compute_digest
from fastload.samplers.replay.implicit_state import ImplicitState
from fastload.samplers.replay.serialization import deserialize_state, serialize_state
from fastload.system import fallback
from fastload.system.compat import datasets_private
from fastload.system.rng_state import IsolatedRngs

_MIN_VERIFIED_SAMPLES = 4  # between a snapshot and its checkpoint: fewer may match by chance
_SNAPSHOT_BYTES_PER_SAMPLE = 16 << 10  # a large state is snapshotted less often


class WorkerResumePoint(NamedTuple):
    """Where a worker starts in an iterable dataset. It is sent as an index of the worker's first task."""

    worker_id: int
    epoch: int
    # in this epoch, or in the earlier epoch that this one continues from
    checkpoint: IteratorCheckpoint | None
    earlier_checkpoints: tuple[IteratorCheckpoint, ...]  # the first-batch checkpoint of each earlier epoch
    load_count: int  # the number of states loaded so far, so that a cursor can detect a new one
    seed: int | None  # for the global RNGs while the dataset runs; None keeps the worker's RNG states
    collate_seed: int | None  # None if collation consumes no random numbers


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def get_first_batch_checkpoint(checkpoint: IteratorCheckpoint) -> IteratorCheckpoint:
    """Returns the checkpoint after the first batch, by which a dataset has usually shuffled its files."""
    return IteratorCheckpoint(
        checkpoint.epoch,
        checkpoint.initial_snapshot,
        min(1, checkpoint.batch_count),
        checkpoint.first_batch_digest,
        checkpoint.first_batch_digest,
    )


class ReplayCursor:
    """Creates the iterators over `iterable`, which read `batch_size` items at a time.

    `excluded_root` is passed to ImplicitState.
    """

    def __init__(
        self, iterable: Any, batch_size: int, rngs: IsolatedRngs, excluded_root: object = None
    ) -> None:
        self.iterable, self.batch_size = iterable, batch_size
        self.rngs, self._excluded_root = rngs, excluded_root
        self.load_count: int | None = None  # the loader's `load_count` at the last replay
        self._has_loaded_state = self._may_be_exhausted = False

    def open_iterator(self, epoch: int, checkpoint: IteratorCheckpoint | None = None) -> "ReplayIterator":
        """Returns an iterator at `checkpoint`, or at the start of `epoch` if `checkpoint` is None.

        Raises:
            ValueError: Replaying the iterable does not reproduce `checkpoint`.
        """
        if checkpoint is None:
            return self._start_iteration(epoch)
        if checkpoint.has_ended:
            self._load_final_snapshot(checkpoint)
            return ReplayIterator(self, iter(()), checkpoint)
        if (iterator := self._seek_checkpoint(checkpoint)) is None:
            raise ValueError(
                f"This loader cannot resume in mid-epoch, since its {type(self.iterable).__name__} does not "
                f"yield the same {checkpoint.batch_count} batches as in the saved run. Its data or settings "
                "differ, or it shuffles with a different or time-based seed."
            )
        return iterator

    def restore_iteration(self, checkpoint: IteratorCheckpoint) -> bool:
        """Restores the iterable to an earlier epoch's `checkpoint`. Returns False on a detected mismatch."""
        if not checkpoint.has_ended:
            with self.preserve_epochs():
                return self._seek_checkpoint(checkpoint) is not None
        is_matching = is_stateful(self.iterable) or self.replay_iteration(
            get_first_batch_checkpoint(checkpoint)
        )
        self._load_final_snapshot(checkpoint)
        return is_matching

    def replay_iteration(self, checkpoint: IteratorCheckpoint) -> bool:
        """Replays an earlier epoch up to `checkpoint`. Returns whether it yielded the same batches."""
        self._load_snapshot(checkpoint.initial_snapshot._replace(state=None))
        iterator = self._start_iteration(checkpoint.epoch)
        for _ in range(checkpoint.batch_count + checkpoint.has_ended):
            iterator.read_batch()
        return iterator.checkpoint.digest == checkpoint.digest

    def warn_replay_mismatch(self) -> None:
        warnings.warn(
            f"The {type(self.iterable).__name__} does not repeat the saved run's earlier epochs, so later "
            "epochs may also differ from that run. Seed it, or implement state_dict and load_state_dict.",
            RuntimeWarning,
            stacklevel=2,
        )

    def take_snapshot(
        self, batch_count: int, running_digest: int, iterator: object = None
    ) -> IteratorSnapshot:
        """Returns a snapshot. If `iterator` is None, it is between epochs and includes the ImplicitState."""
        implicit_state = self.find_implicit_state().get_state() if iterator is None else ({}, {})
        state = (
            None if iterator is self.iterable else _serialize_state_dict(self.iterable, iterator is not None)
        )
        serialized_implicit_state = serialize_state((self.rngs.states, implicit_state))
        return IteratorSnapshot(
            batch_count,
            running_digest,
            state,
            _serialize_state_dict(iterator, True),
            serialized_implicit_state,
        )

    def find_implicit_state(self) -> ImplicitState:
        return ImplicitState(self.iterable, self._excluded_root)

    def preserve_epochs(self) -> AbstractContextManager[None]:
        """Returns a context in which loading a state keeps a Hugging Face IterableDataset's epoch."""
        return datasets_private.preserve_epochs(self._find_hugging_face_datasets())

    def discard_loaded_states(self) -> None:
        """Makes the next iteration over each Hugging Face IterableDataset start at its first example."""
        for dataset in self._find_hugging_face_datasets():
            datasets_private.discard_loaded_state(dataset)

    def _find_hugging_face_datasets(self) -> list[Any]:
        return datasets_private.select_iterable_datasets(self.find_implicit_state().objects_by_path.values())

    def _start_iteration(self, epoch: int) -> "ReplayIterator":
        if self._has_loaded_state:
            self.discard_loaded_states()
            self._has_loaded_state = False
        checkpoint = IteratorCheckpoint(epoch, self.take_snapshot(0, 0))
        may_be_exhausted, self._may_be_exhausted = self._may_be_exhausted, False
        with self.rngs, self.preserve_epochs() if may_be_exhausted else nullcontext():
            return ReplayIterator(self, iter(self.iterable), checkpoint, may_be_exhausted)

    def _seek_checkpoint(self, checkpoint: IteratorCheckpoint) -> "ReplayIterator | None":
        """Returns an iterator at `checkpoint`, or None if no attempt reproduces it.

        Tries the recent snapshot, then replays the epoch from the iterable's current state, then from its
        saved initial state.
        """
        current_snapshot = checkpoint.initial_snapshot._replace(
            state=_serialize_state_dict(self.iterable, False)
        )
        start_snapshots = (
            [current_snapshot, checkpoint.initial_snapshot]
            if checkpoint.initial_snapshot.state != current_snapshot.state
            else [current_snapshot]
        )
        if checkpoint.recent_snapshot is None and current_snapshot.state is not None:
            # no state was loaded, so none must be undone
            start_snapshots[0] = current_snapshot._replace(state=None)
        if checkpoint.recent_snapshot:
            with fallback.suppress_and_log("resuming with load_state_dict"):
                self._load_snapshot(checkpoint.initial_snapshot._replace(state=None))
                if iterator := self._replay_to_checkpoint(
                    self._resume_from_snapshot(checkpoint.recent_snapshot, checkpoint), checkpoint
                ):
                    return iterator
            name = type(self.iterable).__name__
            reason = f"loading the {name}'s state does not reproduce its last batch, so its epoch is replayed"
            fallback.record_fallbacks({"load_state_dict": reason})
        for snapshot in start_snapshots:
            with fallback.suppress_and_log("loading an epoch's initial state"), self.preserve_epochs():
                self._load_snapshot(snapshot)
            self._may_be_exhausted = snapshot.state is not None
            if iterator := self._replay_to_checkpoint(self._start_iteration(checkpoint.epoch), checkpoint):
                return iterator
        return None

    def _resume_from_snapshot(
        self, snapshot: IteratorSnapshot, checkpoint: IteratorCheckpoint
    ) -> "ReplayIterator":
        """Follows torchdata's order: the iterable's state, then `iter()`, then the iterator's state."""
        self._load_snapshot(snapshot)
        with self.rngs:
            iterator = iter(self.iterable)
            if snapshot.iterator_state is not None:
                iterator.load_state_dict(deserialize_state(snapshot.iterator_state))
        self.rngs.states = deserialize_state(snapshot.implicit_state)[0]
        snapshot_checkpoint = checkpoint._replace(batch_count=snapshot.batch_count, digest=snapshot.digest)
        return ReplayIterator(self, iterator, snapshot_checkpoint)

    def _replay_to_checkpoint(
        self, iterator: "ReplayIterator", checkpoint: IteratorCheckpoint
    ) -> "ReplayIterator | None":
        """Advances `iterator` to `checkpoint` and returns it, or returns None if the digests differ."""
        while iterator.checkpoint.batch_count < checkpoint.batch_count and iterator.read_batch():
            if iterator.checkpoint.first_batch_digest != checkpoint.first_batch_digest:
                return None
        return (
            iterator
            if (iterator.checkpoint.batch_count, iterator.checkpoint.digest)
            == (checkpoint.batch_count, checkpoint.digest)
            else None
        )

    def _load_final_snapshot(self, checkpoint: IteratorCheckpoint) -> None:
        assert checkpoint.recent_snapshot, "a checkpoint with has_ended must have a recent_snapshot"
        with self.preserve_epochs():
            self._load_snapshot(checkpoint.recent_snapshot)
        self._may_be_exhausted = checkpoint.recent_snapshot.state is not None

    def _load_snapshot(self, snapshot: IteratorSnapshot) -> None:
        try:
            if snapshot.state is not None:
                self._has_loaded_state = True
                with self.rngs:
                    self.iterable.load_state_dict(deserialize_state(snapshot.state))
        finally:
            self.rngs.states, (epoch_counters, generator_states) = deserialize_state(snapshot.implicit_state)
            if epoch_counters or generator_states:
                self.find_implicit_state().set_state(epoch_counters, generator_states)


def _serialize_state_dict(value: Any, is_required: bool) -> bytes | None:
    """Returns the serialized `value.state_dict()`, or None. Many fail before their first `iter()`."""
    if is_stateful(value):
        try:
            return serialize_state(value.state_dict())
        except Exception as error:
            fallback.logger.debug("%s.state_dict() failed", type(value).__name__, exc_info=True)
            if is_required:
                fallback.record_fallbacks(
                    {"state_dict": f"it raised {error!r}, so resuming will replay the epoch"}
                )
    return None


class ReplayIterator:
    """Reads the batches of one epoch. `checkpoint` is its current position.

    `may_be_exhausted` is True after a finished epoch's state was loaded. An iterable that resumes from such a
    state yields nothing, so it is then iterated a second time.
    """

    def __init__(
        self,
        cursor: ReplayCursor,
        iterator: Iterator[Any],
        checkpoint: IteratorCheckpoint,
        may_be_exhausted: bool = False,
    ) -> None:
        self.checkpoint, self._cursor = checkpoint, cursor
        self._iterator, self._may_be_exhausted = iterator, may_be_exhausted
        self._latest_snapshot = checkpoint.recent_snapshot  # the `recent_snapshot` of later checkpoints
        self._samples_until_snapshot = _MIN_VERIFIED_SAMPLES
        self._is_stateful = is_stateful(cursor.iterable) or is_stateful(iterator)

    def read_batch(
        self, call_without_tracing: Callable[[Callable[[], list[Any]]], list[Any]] = operator.call
    ) -> list[Any]:
        """Returns the next batch's items, which are fewer than `batch_size` at the end of the epoch.

        The digest covers the first item and the last few, which detects a shift or a reshuffle. Only the
        first is read through `call_without_tracing` and has its pixels digested, so the other images stay
        lazy.
        """
        cursor, checkpoint = self._cursor, self.checkpoint
        if checkpoint.has_ended:
            return []
        with cursor.rngs:
            if items := call_without_tracing(self._read_first_item):
                items += self._read_items(cursor.batch_size - 1)
        if items:
            digest = compute_digest(items[0], checkpoint.digest)
            if last_items := items[1:][1 - _MIN_VERIFIED_SAMPLES :]:
                digest = compute_digest(last_items, digest, include_pixels=False)
            checkpoint = checkpoint._replace(
                batch_count=checkpoint.batch_count + 1,
                digest=digest,
                first_batch_digest=checkpoint.first_batch_digest or digest,
            )
        self._samples_until_snapshot -= len(items)
        if len(items) < cursor.batch_size:
            checkpoint = checkpoint._replace(
                recent_snapshot=cursor.take_snapshot(checkpoint.batch_count, checkpoint.digest),
                has_ended=True,
            )
        elif self._is_stateful and self._samples_until_snapshot <= 0:
            checkpoint = checkpoint._replace(recent_snapshot=self._latest_snapshot)
            snapshot = cursor.take_snapshot(checkpoint.batch_count, checkpoint.digest, self._iterator)
            state_bytes = len(snapshot.state or b"") + len(snapshot.iterator_state or b"")
            self._latest_snapshot = snapshot if state_bytes else None
            self._samples_until_snapshot = max(
                _MIN_VERIFIED_SAMPLES, state_bytes // _SNAPSHOT_BYTES_PER_SAMPLE
            )
        self.checkpoint = checkpoint
        return items

    def _read_items(self, count: int) -> list[Any]:
        # Not islice, whose `iter()` call would rewind a dataset that is its own iterator.
        return list(map(next, itertools.repeat(self._iterator, count)))

    def _read_first_item(self) -> list[Any]:
        if self._may_be_exhausted:
            with self._cursor.preserve_epochs():  # a wrapper may defer the load to its `__iter__`
                items = self._read_items(1)
            self._may_be_exhausted = False
            if items:
                return items
            self._cursor.discard_loaded_states()
            self._iterator = iter(self._cursor.iterable)
        return self._read_items(1)
