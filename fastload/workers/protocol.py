"""The messages between the main process and a worker.

TaskRequest and ResultMessage are sent for every batch, so they are converted to plain tuples, which pickle
many times faster.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fastload.fetch_context import FetchEvent
from fastload.metrics.counters import FetchCounters
from fastload.metrics.timings import BatchTiming
from fastload.system.fallback import FallbackReasons
from fastload.verification.journal import JournalAddress
from fastload.workers.segment import BlockLocation

TaskOutcome = Literal["batch", "error", "exhausted", "cancelled"]


class ArenaInit(NamedTuple):
    """The first message to a worker. `leased_blocks` maps each segment ID to {offset: size in bytes}."""

    leased_blocks: dict[int, dict[int, int]]
    next_segment_id: int
    is_pinnable: bool = False


class StartEpoch(NamedTuple):
    """Starts an epoch. If `base_seed` is None, the RNGs are not reseeded, as with persistent workers."""

    base_seed: int | None
    consumed_before_id: int  # see AckResults
    journal_address: JournalAddress


class TaskRequest(NamedTuple):
    """A FetchTask in serialized form, sent to a worker."""

    task_id: int
    serialized_indices: bytes
    seed: int | None
    decodes_on_gpu: bool
    can_defer: bool  # whether the worker may delay the batch to save memory while earlier ones are unconsumed
    consumed_before_id: int


class AckResults(NamedTuple):
    """Acknowledges the tasks with IDs below `consumed_before_id`, when no TaskRequest carries that."""

    consumed_before_id: int


class CancelTasks(NamedTuple):
    """Cancels the tasks with IDs below `consumed_before_id`."""

    consumed_before_id: int


class FreeBlocks(NamedTuple):
    """Returns blocks to the worker for reuse, and lists the segments that it must stop using."""

    locations: list[BlockLocation]
    retired_segment_ids: list[int]


class StopWorker(NamedTuple):
    """Requests a clean shutdown. End-of-file without this message means that the main process died."""


class TaskResult(NamedTuple):
    """The result of one task. `value` is the batch or the error, depending on `outcome`."""

    task_id: int
    outcome: TaskOutcome
    value: Any
    timing: BatchTiming
    events: Sequence[FetchEvent]
    counters: FetchCounters | None = None  # the worker's counters since its previous result
    receive_seconds: float = 0.0  # time spent on this result in the main process


class ResultMessage(NamedTuple):
    """Carries a TaskResult whose `value` is serialized. If empty, the payload is in `locations[-1]`."""

    result: TaskResult
    locations: list[BlockLocation]
    # Still referenced by the worker, so the main process must not discard their pages.
    in_use_locations: list[BlockLocation]
    new_segment_ids: list[int]
    dropped_segment_ids: list[int]
    fallbacks: FallbackReasons

    def to_tuple(self) -> tuple[Any, ...]:
        task_id, outcome, value, timing, *result_fields = self.result
        return task_id, outcome, value, tuple(timing), result_fields, self[1:]

    @classmethod
    def from_tuple(cls, values: tuple[Any, ...]) -> "ResultMessage":
        task_id, outcome, value, timing, result_fields, message_fields = values
        return cls(TaskResult(task_id, outcome, value, BatchTiming(*timing), *result_fields), *message_fields)
