"""A thread that fills the page cache ahead of the workers. It is only a hint, and never affects a batch.

It processes the epoch's order one window at a time, and skips a window if a few probes find it cached. On an
HDD it holds the watermark back during each sweep (one window, read in disk order). If the page cache retains
nothing, it delegates a pack to a `DiskCachePrefetcher`, and leaves individual files to the workers.
"""

import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastload.cache.factory import get_cached_bytes
from fastload.metrics.loader_metrics import FastPathStatus, StorageType
from fastload.prefetch import io_scheduler
from fastload.prefetch.columns import ByteRange
from fastload.prefetch.disk_cache_prefetcher import DiskCachePrefetcher
from fastload.prefetch.locator import SampleLocator
from fastload.prefetch.read_queue import PageCacheEvictor, ReadQueue, ReadWindow
from fastload.prefetch.watermark import ReadWatermark
from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS
from fastload.storage.sources import inflight_reads, local_files
from fastload.storage.sources.byte_ranges import CachedFile
from fastload.storage.sources.local_files import FileExtent
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.system import fallback, resources
from fastload.system.thread_pool import try_start_thread

_PROBE_SAMPLE_COUNT, _TIMED_MISS_COUNT, _WINDOWS_BETWEEN_PROBES = 16, 3, 8
_CACHED_WINDOW_SAMPLES, _IN_ORDER_WINDOW_SAMPLES = 2048, 256
# Sweeps grow while seek time dominates, so training starts early and each stall is proportional to the time
# already elapsed.
_INITIAL_SWEEP_SAMPLES, _SWEEP_GROWTH_FACTOR, _MAX_SWEEP_SAMPLES = 1024, 16, 1 << 18
_INITIAL_SWEEP_BYTES = 96 << 20
# Of available memory. A sweep takes about the same time however many files it reads.
_SWEEP_MEMORY_FRACTION = 0.66
_LARGE_SAMPLE_BYTES = 1 << 19
_SEQUENTIAL_SAMPLE_SECONDS, _SEQUENTIAL_BYTES_PER_SECOND = 4e-4, 100e6
_CACHED_RESULT = FastPathStatus(True, "the data was cached"), StorageType.PAGE_CACHE
_NO_SLOW_READ_RESULT = (
    FastPathStatus(True, "no read was slow, and this system cannot report what is in memory"),
    StorageType.UNKNOWN,
)
_JOIN_TIMEOUT_SECONDS = 1.0


class _PageCacheMiss(NamedTuple):
    path: str
    offset: int
    seconds: float


class _StopReadAhead(Exception):
    """Stops filling the page cache. Its arguments are the `FastPathStatus` and `StorageType` to report."""


def compute_default_budget(memory_fraction: float = 0.5) -> int:
    """Returns this rank's share of `memory_fraction` of available memory, less the decode cache's bytes."""
    total_bytes = int(memory_fraction * resources.get_available_memory())
    return max(total_bytes // 4, total_bytes - get_cached_bytes()) // resources.get_local_world_size()


class ReadAheadThread:
    """Starts the read-ahead thread on construction.

    The thread first calls `locate_files(get_budget_bytes)`, which returns whether `locator` found any files.
    """

    def __init__(
        self,
        locator: SampleLocator,
        locate_files: Callable[[Callable[[], int]], bool],
        read_queue: ReadQueue,
        first_batch: list[int],
        budget_bytes: int | None,
        watermark: ReadWatermark,
    ) -> None:
        self.watermark = watermark
        self.status, self.storage_type = FastPathStatus(True), StorageType.UNKNOWN  # only for the report
        self.has_no_files = False  # `locate_files` returned False
        self.disk_cache_prefetcher: DiskCachePrefetcher | None = None
        self.should_skip_images = False  # set when the workers prefetch images one batch ahead
        self._locator, self._read_queue, self._first_batch = locator, read_queue, first_batch
        self._budget_bytes = budget_bytes
        self._is_budget_explicit = budget_bytes is not None
        self._scheduler: io_scheduler.IoScheduler | None = None
        # The evictor and the prefetcher store this. A reference cycle would keep the epoch's whole order
        # alive until the next garbage collection.
        self._weak_range_finder = functools.partial(ReadAheadThread._get_byte_ranges, weakref.proxy(self))
        self._evictor = PageCacheEvictor(self._weak_range_finder, watermark.should_continue)
        self._mean_sample_bytes = 0.0
        self._sweep_samples = _INITIAL_SWEEP_SAMPLES
        self._next_sweep_time = 0.0
        self._is_all_cached = True  # according to the probes so far
        run = functools.partial(self._run_thread, locate_files)
        self._thread = try_start_thread(run, "fastload-readahead")
        if self._thread is None:
            self.status = FastPathStatus(False, "no thread could be started")
            watermark.advance_to(math.inf)

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(self) -> None:
        if self.watermark.request_stop() and self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _get_budget_bytes(self) -> int:
        if self._budget_bytes is None:
            self._budget_bytes = compute_default_budget()
        return self._budget_bytes

    def _run_thread(self, locate_files: Callable[[Callable[[], int]], bool]) -> None:
        try:
            if locate_files(self._get_budget_bytes):
                self._read_epoch()
            else:
                self.status = FastPathStatus(False, "the dataset's files could not be found")
                self.storage_type, self.has_no_files = StorageType.NO_VISIBLE_FILES, True
        except _StopReadAhead as stop:
            self.status, self.storage_type = stop.args
        except Exception as error:
            self.status, self.storage_type = (
                FastPathStatus(False, f"it failed with {error!r}"),
                StorageType.UNKNOWN,
            )
            fallback.report_fallback("read-ahead", f"it raised {error!r}")
        finally:
            self.watermark.advance_to(math.inf)
            if self._scheduler:
                self._scheduler.close()

    def _read_epoch(self) -> None:
        while self.watermark.should_continue():
            window = self._read_queue.peek_window(_CACHED_WINDOW_SAMPLES, self.watermark.min_read_position)
            if not window.indices.size:
                if self._read_queue.is_exhausted and not self._evictor:
                    return
                if self._read_queue.is_exhausted:
                    self.watermark.advance_to(math.inf)
                    self._evictor.evict_consumed_files(self.watermark.consumed_count)
                self.watermark.wait_for_change()
            elif scheduler := self._probe_storage(window.indices):
                read_next_window = (
                    self._read_in_disk_order
                    if self.watermark.is_blocking or self._should_sweep(scheduler)
                    else self._read_in_sampler_order
                )
                for _ in range(_WINDOWS_BETWEEN_PROBES):
                    read_next_window(scheduler)
            else:
                self._read_queue.mark_read(np.zeros_like(window.indices))
                self.watermark.advance_to(math.inf)
                self._wait_for_consumer()
                if len(window.indices) < _CACHED_WINDOW_SAMPLES:
                    self.watermark.wait_for_change()

    def _wait_for_consumer(self) -> None:
        position = self._read_queue.first_unread_position
        self.watermark.wait_until(lambda: self.watermark.is_within_lead(position))

    def _get_byte_ranges(self, index: int) -> list[ByteRange]:
        ranges: list[ByteRange] = []
        with fallback.suppress_and_log("finding a sample's bytes"):  # The fetch raises any real error.
            ranges = [
                (os.fsdecode(path), int(offset), length) for path, offset, length in self._locator(index)
            ]
        # Opening the images twice would only cost CPU.
        if (
            self.should_skip_images
            and self._scheduler
            and self._scheduler.storage_type is StorageType.NETWORK
        ):
            return [
                byte_range for byte_range in ranges if not byte_range[0].lower().endswith(IMAGE_EXTENSIONS)
            ]
        return ranges

    def _iter_probe_ranges(self, indices: np.ndarray | list[int]) -> Iterator[ByteRange]:
        # Probe in random order, so that each miss incurs a seek on an HDD.
        for position in np.random.default_rng(0).permutation(len(indices))[:_PROBE_SAMPLE_COUNT].tolist():
            yield from self._get_byte_ranges(int(indices[position]))

    def _iter_cache_misses(self, indices: np.ndarray | list[int]) -> Iterator[_PageCacheMiss]:
        for path, offset, _ in self._iter_probe_ranges(indices):
            if self.watermark.should_continue():
                seconds = local_files.measure_read_latency(path, offset)
                self._is_all_cached &= seconds == 0
                if seconds:
                    yield _PageCacheMiss(path, offset, seconds)

    def _fill_disk_cache(self, file: CachedFile, storage_type: StorageType) -> None:
        if not file.cache.capacity_bytes:
            reason = "the disk cache is off, and nothing else can hold the bytes"
            raise _StopReadAhead(FastPathStatus(False, reason), storage_type)
        self.status, self.storage_type = (
            FastPathStatus(True, f"for a {storage_type.value}, through the disk cache"),
            storage_type,
        )
        self.disk_cache_prefetcher = DiskCachePrefetcher(
            self.watermark, self._read_queue, self._weak_range_finder, self._get_budget_bytes(), file
        )
        self.disk_cache_prefetcher.prefetch_epoch()
        raise _StopReadAhead(self.status, storage_type)

    def _check_remote_sources(self, indices: np.ndarray) -> None:
        sources = [getattr(path, "source", None) for path, _, _ in self._iter_probe_ranges(indices)]
        if file := next(
            (source for source in sources if isinstance(source, CachedFile) and source.is_remote), None
        ):
            self._fill_disk_cache(file, StorageType.REMOTE)
        if any(isinstance(source, RemoteDirectory) for source in sources):
            raise _StopReadAhead(
                FastPathStatus(True, "for a remote store, a batch ahead in each worker"), StorageType.REMOTE
            )

    def _check_page_cache_retention(self, miss: _PageCacheMiss) -> None:
        if local_files.is_on_network(miss.path) and not local_files.has_persistent_page_cache(
            miss.path, miss.offset
        ):
            if isinstance(file := getattr(miss.path, "source", None), CachedFile):
                self._fill_disk_cache(file, StorageType.UNCACHED_MOUNT)
            reason = "this mount keeps no pages from one open to the next, so it would be read twice"
            raise _StopReadAhead(FastPathStatus(False, reason), StorageType.UNCACHED_MOUNT)

    def _probe_storage(self, indices: np.ndarray) -> io_scheduler.IoScheduler | None:
        """Returns the I/O scheduler for the storage of `indices`, or None if they appear to be cached."""
        if inflight_reads.high_latency_sources:
            self._check_remote_sources(indices)
        misses = self._iter_cache_misses(indices)
        if (miss := next(misses, None)) is None:
            if self._scheduler is None and self.watermark.should_continue():
                self.status, self.storage_type = (
                    _CACHED_RESULT if self._is_all_cached else _NO_SLOW_READ_RESULT
                )
            return None
        if self._scheduler is None:
            self._check_page_cache_retention(miss)
            if not local_files.is_on_network(miss.path):  # Do not compete with the first batch for the disk.
                self.watermark.wait_until(
                    lambda: self.watermark.consumed_count > 0 or not self.watermark.can_block
                )
            if self._locator.is_inferred:
                self._verify_inferred_layout()
            timings = [timed_miss.seconds for timed_miss in itertools.islice(misses, _TIMED_MISS_COUNT)]
            self._scheduler = io_scheduler.select_scheduler_class(miss.path, timings or [miss.seconds])(
                self.watermark.should_continue
            )
            self.storage_type = self._scheduler.storage_type
            self.status = FastPathStatus(
                True, f"for a {self.storage_type.value}, within {self._get_budget_bytes() / 1e6:,.0f} MB"
            )
        self._peek_next_window(1)  # initializes `_mean_sample_bytes`
        self.watermark.advance_to(
            self._read_queue.first_unread_position if self._should_sweep(self._scheduler) else math.inf
        )
        return self._scheduler

    def _verify_inferred_layout(self) -> None:
        """Checks an inferred layout: the dataset does not read what the first batch left uncached."""
        ranges = [
            byte_range for index in self._first_batch[:4] for byte_range in self._get_byte_ranges(index)
        ]
        whole_file_paths = [path for path, _, length in ranges if length is None]
        if large_file_sizes := {
            path: size
            for path in whole_file_paths
            if (size := local_files.get_file_size(path)) > _LARGE_SAMPLE_BYTES
        }:
            self.watermark.wait_until(lambda: self.watermark.consumed_count > 0)
            probe_locations = [
                (path, size * eighths // 8) for path, size in large_file_sizes.items() for eighths in (4, 7)
            ]
            if any(itertools.starmap(local_files.measure_read_latency, probe_locations)):
                raise _StopReadAhead(
                    FastPathStatus(False, "the dataset reads only part of each file"),
                    StorageType.NO_VISIBLE_FILES,
                )
        if self.watermark.consumed_count and next(self._iter_cache_misses(self._first_batch), None):
            self.watermark.can_block = False

    def _get_available_bytes(self) -> int:
        return self._get_budget_bytes() - self._read_queue.get_buffered_bytes(self.watermark.consumed_count)

    def _should_sweep(self, scheduler: io_scheduler.IoScheduler) -> bool:
        """Returns whether to read in disk order. Seek time is negligible for large samples."""
        return scheduler.has_seek_cost and self._mean_sample_bytes < 4 * _LARGE_SAMPLE_BYTES

    def _read_in_sampler_order(self, scheduler: io_scheduler.IoScheduler) -> None:
        self._wait_for_consumer()
        required_bytes = min(self._get_budget_bytes() / 4, self._mean_sample_bytes * _IN_ORDER_WINDOW_SAMPLES)
        self.watermark.wait_until(lambda: self._get_available_bytes() >= required_bytes)
        self._read_window(scheduler, self._peek_next_window(_IN_ORDER_WINDOW_SAMPLES))

    def _read_in_disk_order(self, scheduler: io_scheduler.IoScheduler) -> None:
        # If training is faster than the disk, waiting until it frees the budget gives fewer, denser sweeps.
        def is_due() -> bool:
            available_bytes = self._get_available_bytes()
            has_delay_elapsed = (
                available_bytes >= self._get_budget_bytes() / 4 and time.monotonic() >= self._next_sweep_time
            )
            return has_delay_elapsed or available_bytes >= self._mean_sample_bytes * self._sweep_samples

        self.watermark.wait_until(is_due)
        if not self._is_budget_explicit:  # the workers' memory may have grown since the last estimate
            self._budget_bytes = compute_default_budget(_SWEEP_MEMORY_FRACTION)
        start = time.monotonic()
        window = self._peek_next_window(4 * self._sweep_samples)
        # Otherwise one sweep reads all the remaining samples.
        if len(window.indices) == 4 * self._sweep_samples:
            window = self._peek_next_window(self._sweep_samples)
        self._read_window(scheduler, window)
        seconds = time.monotonic() - start
        if seconds > len(window.indices) * (
            _SEQUENTIAL_SAMPLE_SECONDS + self._mean_sample_bytes / _SEQUENTIAL_BYTES_PER_SECOND
        ):
            self._sweep_samples = min(self._sweep_samples * _SWEEP_GROWTH_FACTOR, _MAX_SWEEP_SAMPLES)
            self._next_sweep_time = time.monotonic() + seconds
        self.watermark.advance_to(self._read_queue.first_unread_position)

    def _peek_next_window(self, max_samples: int) -> ReadWindow:
        if not self._mean_sample_bytes:
            window = self._read_queue.peek_window(_PROBE_SAMPLE_COUNT, self.watermark.min_read_position)
            sizes = local_files.compute_page_cache_bytes(self._resolve_extents(window))
            self._mean_sample_bytes = max(1.0, sum(sizes) / max(1, len(sizes)))
            self._sweep_samples = max(
                1, min(_INITIAL_SWEEP_SAMPLES, int(_INITIAL_SWEEP_BYTES / self._mean_sample_bytes))
            )
        sample_count = max(1, int(self._get_available_bytes() / self._mean_sample_bytes))
        return self._read_queue.peek_window(min(max_samples, sample_count), self.watermark.min_read_position)

    def _resolve_extents(self, window: ReadWindow) -> list[list[FileExtent]]:
        assert self._scheduler
        ranges = [
            self._get_byte_ranges(index) if self.watermark.should_continue() else []
            for index in window.indices.tolist()
        ]
        # Sort by path, so that each directory's inodes are read together.
        paths = sorted({path for sample in ranges for path, _, _ in sample})
        sizes = dict(zip(paths, self._scheduler.get_file_sizes(paths), strict=True))
        return [
            [
                FileExtent(
                    path,
                    offset,
                    sizes[path] - offset if length is None else min(int(length), sizes[path] - offset),
                )
                for path, offset, length in sample
                if 0 <= offset < sizes[path]
            ]
            for sample in ranges
        ]

    def _read_window(self, scheduler: io_scheduler.IoScheduler, window: ReadWindow) -> None:
        """Reads as much of `window` as the budget allows, and skips a sample that cannot fit."""
        if not window.indices.size:
            return
        samples = self._resolve_extents(window)
        costs = np.array(local_files.compute_page_cache_bytes(samples), np.int64)
        self._mean_sample_bytes = max(1.0, float(costs.mean()))
        sample_count = int(np.searchsorted(costs.cumsum(), self._get_available_bytes(), side="right"))
        if sample_count:
            if scheduler.has_seek_cost:  # other schedulers lead consumption too little to need eviction
                self._evictor.add_window(window, sample_count, int(costs[:sample_count].sum()))
                self._evictor.evict_consumed_files(self.watermark.consumed_count)
            scheduler.read_extents([extent for extents in samples[:sample_count] for extent in extents])
            self._read_queue.mark_read(costs[:sample_count])
        elif self.watermark.is_consumer_blocked or costs[0] > self._get_budget_bytes():
            self._read_queue.mark_read(np.zeros(1, np.int64))
        else:
            self.watermark.wait_until(lambda: self._get_available_bytes() >= costs[0])
