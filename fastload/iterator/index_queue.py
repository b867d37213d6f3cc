"""Queues an epoch's indices between the sampler and the executor, and drives read-ahead from them."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchEvent, ImagePrefetchEvent, Index, OpenedFilesEvent
from fastload.iterator.loader_state import LoaderState
from fastload.metrics.call_sites import LoadingPhase, mark_profile_root
from fastload.metrics.line_profiler import LineProfiler
from fastload.metrics.loader_metrics import FastPath, FastPathStatus, StorageType
from fastload.metrics.timings import EpochStats
from fastload.prefetch.locator import SampleLocator
from fastload.prefetch.read_queue import ReadQueue
from fastload.prefetch.readahead import ReadAheadThread
from fastload.prefetch.watermark import ReadWatermark
from fastload.samplers.block_order import IndexChunk
from fastload.samplers.lookahead import IndexPrediction, predict_indices
from fastload.system import fallback

_PATH_INFERENCE_BATCH_COUNT = 8  # per worker
_MAX_PATH_EXAMPLES = 32
_SLOW_SAMPLER_SECONDS = 0.001  # a sampler that takes longer per batch is profiled for the report
_NO_FILES_STATUS = FastPathStatus(False, "the dataset shows no files")


class _ObservedOrder:
    """The indices yielded so far by a sampler whose order cannot be predicted by cloning it."""

    def __init__(self) -> None:
        self.batches: deque[list[int]] = deque()
        self._yielded_count = 0

    def __iter__(self) -> Iterator[IndexChunk | None]:
        while True:
            indices = [index for _ in range(len(self.batches)) for index in self.batches.popleft()]
            positions = np.arange(self._yielded_count, self._yielded_count + len(indices))
            self._yielded_count += len(indices)
            yield IndexChunk(np.array(indices, np.int64), positions) if indices else None


class IndexQueue:
    """Buffers each batch's indices until read-ahead has read the data of that batch."""

    def __init__(
        self,
        sampler: object,
        config: FetchConfig,
        readahead_bytes: int | None,
        worker_count: int,
        state: LoaderState,
        stats: EpochStats,
    ) -> None:
        # Each entry holds a batch's indices and the position of its end in the epoch.
        self.pending_batches: deque[tuple[Sequence[Index], int]] = deque()
        self.max_batch_size = 1  # the largest batch so far
        self.worker_count, self.delivered_count = worker_count, 0  # delivered_count includes failed batches
        self.is_abandoned: Callable[[], bool] | None = None  # read-ahead pauses while this returns True
        self._sampler, self._is_batched, self._readahead_bytes = sampler, config.is_batched, readahead_bytes
        self._metrics, self._context, self._stats = state.metrics, state.fetch_context, stats
        self._locator: SampleLocator | None = None  # None if read-ahead is disabled for this epoch
        self._read_queue: ReadQueue | None = None
        self._readahead: ReadAheadThread | None = None
        self._observed_order: _ObservedOrder | None = None
        self._submitted_end_positions: deque[int] = deque()
        self._sampled_position = self._consumed_position = 0
        self._counted_remote_bytes = self._sampled_batch_count = 0
        self._profiler, self._should_profile_sampler = LineProfiler(), False
        self._path_examples: dict[int, list[str]] | None = {}  # None once path inference has finished
        self._should_skip_images = False
        if readahead_bytes == 0:
            self._set_readahead_status(FastPathStatus(False, "readahead_bytes=0"))
        elif config.is_iterable:
            self._set_readahead_status(
                FastPathStatus(False, "an IterableDataset has no indices to read ahead")
            )
        else:
            self._set_readahead_status(_NO_FILES_STATUS, StorageType.NO_VISIBLE_FILES)
            if state.fetch_context.file_search_backoff.should_attempt():
                self._locator = SampleLocator(config.dataset)

    @mark_profile_root(LoadingPhase.SAMPLER)
    def enqueue_next_batch(self, get_next_indices: Callable[[], Index], sampler_iterator: object) -> None:
        """Enqueues the sampler's next batch, if any. `get_next_indices` advances `sampler_iterator`."""
        start, stats = time.perf_counter(), self._stats
        is_first_batch = self._locator is not None and self._read_queue is None
        prediction = predict_indices(self._sampler, self._is_batched) if is_first_batch else None
        try:
            if self._should_profile_sampler:
                self._profiler.start()
            indices = get_next_indices() if self._is_batched else [get_next_indices()]
        except StopIteration:
            return
        finally:
            if self._should_profile_sampler and (profile := self._profiler.stop()):
                self._metrics.profile.merge_from(profile)
        seconds = time.perf_counter() - start
        self._should_profile_sampler = seconds > _SLOW_SAMPLER_SECONDS
        if stats.batches:
            stats.sampling += seconds
        else:
            stats.first_indices += seconds
        if self._is_batched and hasattr(indices, "__len__") and getattr(indices, "ndim", None) != 0:
            self.max_batch_size, self._sampled_batch_count = (
                max(self.max_batch_size, len(indices)),
                self._sampled_batch_count + 1,
            )
            stats.batch_size += (len(indices) - stats.batch_size) / self._sampled_batch_count
        if is_first_batch:
            self._init_readahead(indices, prediction, sampler_iterator)
        if self._read_queue:
            self._sampled_position += len(indices)
            if self._observed_order and (
                self._readahead.is_running if self._readahead else self._path_examples is not None
            ):
                self._observed_order.batches.append(list(indices))
        self.pending_batches.append((indices, self._sampled_position))

    def is_ready(self, timeout: float = 0) -> bool:
        """Returns whether the oldest pending batch can be fetched, waiting up to `timeout` seconds."""
        watermark = self._readahead.watermark if self._readahead else None
        return bool(self.pending_batches) and (
            watermark is None or watermark.is_ready(self.pending_batches[0][1], timeout)
        )

    def dequeue_batch(self) -> Sequence[Index]:
        """Removes and returns the oldest pending batch's indices, blocking until it can be fetched."""
        if self._readahead:
            start = time.perf_counter()
            self._readahead.watermark.wait_until_ready(self.pending_batches[0][1])
            self._stats.sweeping += time.perf_counter() - start
        if self._read_queue:
            self._submitted_end_positions.append(self.pending_batches[0][1])
        return self.pending_batches.popleft()[0]

    def record_delivery(self, events: Sequence[FetchEvent]) -> None:
        """Advances read-ahead by one batch, and applies the `events` from fetching that batch."""
        self.delivered_count += 1
        if not (self._read_queue and self._submitted_end_positions):
            return
        self._consumed_position = self._submitted_end_positions.popleft()
        for event in events:
            if isinstance(event, OpenedFilesEvent) and self._path_examples is not None:
                self._path_examples.update(
                    event.paths_by_index if len(self._path_examples) < _MAX_PATH_EXAMPLES else {}
                )
            elif isinstance(event, ImagePrefetchEvent):
                self._should_skip_images = event.is_enabled and self.worker_count > 0
        if self._path_examples is not None:
            self._infer_paths(self._path_examples)
        if readahead := self._readahead:
            readahead.watermark.consumed_count, readahead.should_skip_images = (
                self._consumed_position,
                self._should_skip_images,
            )
            self._set_readahead_status(readahead.status, readahead.storage_type)
            if disk_cache_prefetcher := readahead.disk_cache_prefetcher:
                previous_bytes, self._counted_remote_bytes = (
                    self._counted_remote_bytes,
                    disk_cache_prefetcher.fetched_bytes,
                )
                self._metrics.counters.remote_bytes_fetched += self._counted_remote_bytes - previous_bytes
                self._metrics.has_cache_overflowed = disk_cache_prefetcher.has_overflowed

    def stop(self) -> None:
        self.pending_batches.clear()
        if self._readahead:
            self._readahead.stop()

    def _set_readahead_status(
        self, status: FastPathStatus, storage: StorageType = StorageType.UNKNOWN
    ) -> None:
        self._metrics.fast_paths[FastPath.READ_AHEAD], self._metrics.storage_type = status, storage

    def _init_readahead(
        self, first_batch: Sequence[Index], prediction: IndexPrediction | None, sampler_iterator: object
    ) -> None:
        locator, self._locator = self._locator, None
        assert locator, "_locator is set until the first batch is sampled"
        has_candidates = False
        with fallback.fall_back_on_error("read-ahead"):
            has_candidates = locator.has_candidates
        if not isinstance(first_batch, list | tuple | np.ndarray) or not all(
            isinstance(i, int | np.integer) for i in first_batch
        ):
            if has_candidates:
                self._set_readahead_status(FastPathStatus(False, "the sampler's indices are not integers"))
            return
        if not has_candidates and not self._context.may_read_files:
            self._context.file_search_backoff.increase_delay()  # the search is a large part of a short epoch
            return
        if prediction:
            prediction.reuse_index_list(sampler_iterator)
            read_queue = ReadQueue(prediction.chunks, prediction.max_displacement)
        else:
            self._observed_order = _ObservedOrder()
            read_queue = ReadQueue(iter(self._observed_order), 0)
        self._locator, self._read_queue = locator, read_queue
        if has_candidates:
            self._start_readahead(
                functools.partial(locator.search_attributes, read_queue.max_displacement > 0),
                list(first_batch),
                len(first_batch),
            )

    def _start_readahead(
        self, find_files: Callable[[Callable[[], int]], bool], first_batch: list[int], start_position: int
    ) -> None:
        assert self._read_queue and self._locator
        watermark = ReadWatermark(start_position, self._observed_order is None, self.is_abandoned)
        watermark.consumed_count = self._consumed_position
        self._readahead = ReadAheadThread(
            self._locator, find_files, self._read_queue, first_batch, self._readahead_bytes, watermark
        )

    def _infer_paths(self, path_examples: dict[int, list[str]]) -> None:
        """Infers sample paths from `path_examples` if the dataset's attributes revealed no files."""
        readahead, locator = self._readahead, self._locator
        if locator and path_examples and (readahead is None or readahead.has_no_files):
            self._path_examples = None
            start = (
                self._submitted_end_positions[-1]
                if self._submitted_end_positions
                else self._consumed_position
            )
            self._start_readahead(
                lambda _: locator.infer_from_examples(path_examples), list(path_examples), start
            )
        elif self.delivered_count > _PATH_INFERENCE_BATCH_COUNT * max(1, self.worker_count):
            self._path_examples = None
            if readahead is None:
                self._read_queue = self._locator = None
