"""The inputs of a batch fetcher (task and context), and the events that it reports back."""

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fastload.metrics.call_site_profile import CallSiteProfile
from fastload.metrics.counters import FetchCounters
from fastload.metrics.line_profiler import LineProfiler
from fastload.metrics.loader_metrics import SampleFailure
from fastload.metrics.worker_memory import MemoryGrowth

Index = Any  # usually an integer, but a sampler may yield any key
AllocateFn = Callable[[Sequence[int], torch.dtype], torch.Tensor]

NO_ROW = -1


class FetchTask(NamedTuple):
    """One batch to fetch. With `batch_size=None`, `indices` contains a single index."""

    indices: Sequence[Index]
    seed: int | None = None  # if set, seeds the global RNGs for this batch
    decodes_on_gpu: bool = False


class OpenedFilesEvent(NamedTuple):
    """The paths that some samples opened, from which read-ahead may infer those of other samples."""

    paths_by_index: dict[int, list[str]]


class ImagePrefetchEvent(NamedTuple):
    """Reports whether a fetcher prefetches image files itself, so that read-ahead can skip them."""

    is_enabled: bool


class IteratorSnapshot(NamedTuple):
    """The state of a sampler or iterable dataset after `batch_count` batches.

    `samplers/replay/cursor.py` creates and restores these snapshots.
    """

    batch_count: int
    digest: int
    state: bytes | None
    iterator_state: bytes | None
    implicit_state: bytes  # state that no `state_dict` covers, such as the global RNGs


class IteratorCheckpoint(NamedTuple):
    """The progress of one iteration over a sampler or iterable dataset, with snapshots to replay from."""

    epoch: int
    initial_snapshot: IteratorSnapshot  # taken before the iteration started
    batch_count: int = 0
    digest: int = 0  # hash of the first `batch_count` batches
    first_batch_digest: int = 0
    has_ended: bool = False
    # Taken shortly before this checkpoint, or after the iteration ended.
    recent_snapshot: IteratorSnapshot | None = None


class CheckpointEvent(NamedTuple):
    """Reports the position of a worker's resumable iterable dataset after the current batch."""

    worker_id: int
    checkpoint: IteratorCheckpoint


FetchEvent = (
    SampleFailure | OpenedFilesEvent | ImagePrefetchEvent | CheckpointEvent | CallSiteProfile | MemoryGrowth
)


@dataclass
class ExponentialBackoff:
    """Skips 1, 3, 7, ... up to `max_skip_count` attempts after consecutive failures."""

    max_skip_count: int
    _remaining_skip_count: int = 0
    _skip_count: int = 0

    def should_attempt(self) -> bool:
        """Counts one opportunity, and returns False if it must be skipped."""
        self._remaining_skip_count -= 1
        return self._remaining_skip_count < 0

    def increase_delay(self, to_maximum: bool = False) -> None:
        self._remaining_skip_count = self._skip_count = (
            self.max_skip_count if to_maximum else min(2 * self._skip_count + 1, self.max_skip_count)
        )

    def reset(self) -> None:
        self._skip_count = 0


def allocate_unshared_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


@dataclass
class FetchContext:
    """State that an executor shares with its fetchers. With `num_workers=0` it persists across epochs."""

    allocate: AllocateFn = allocate_unshared_tensor  # in a worker, allocates in shared memory
    # Element 0 is the row being fetched. It identifies the sample that raises or hangs.
    current_row: MutableSequence[int] = field(default_factory=lambda: [NO_ROW])
    counters: FetchCounters = field(default_factory=FetchCounters)
    events: list[FetchEvent] = field(default_factory=list)  # sent with the next TaskResult
    # Counts batches.
    tracing_backoff: ExponentialBackoff = field(default_factory=lambda: ExponentialBackoff(1024))
    # Returns the number of threads that may currently execute ImagePlans.
    get_thread_count: Callable[[], int] = torch.get_num_threads
    may_read_files: bool = True  # False once samples are observed to read no files
    # Both count epochs: read-ahead's search for the dataset's files, and attempts to vectorize the dataset.
    file_search_backoff: ExponentialBackoff = field(default_factory=lambda: ExponentialBackoff(32))
    vectorize_backoff: ExponentialBackoff = field(default_factory=lambda: ExponentialBackoff(256))
    profiler: LineProfiler = field(default_factory=LineProfiler)  # for the report's `lines`
    replay_cursor: Any = None  # the ReplayCursor of a resumable iterable dataset, kept across iterations

    def drain_events(self) -> list[FetchEvent]:
        events, self.events = self.events, []
        return events


def get_row_indices(indices: Sequence[Index], row: int) -> list[Index]:
    """Returns `[indices[row]]`, or all of `indices` if `row` is out of range."""
    index_list = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    return list(index_list[row : row + 1] if 0 <= row < len(index_list) else index_list)
