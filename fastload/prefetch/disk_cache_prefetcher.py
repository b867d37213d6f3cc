"""Read-ahead for storage without a page cache: a pack's blocks are prefetched into the disk cache.

Blocks are fetched by concurrent range requests, and stay pinned until their last sample is consumed. Samples
that do not fit are left to the workers, which fetch only those samples' bytes.
"""

import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

import numpy as np

from fastload.prefetch.columns import ByteRangeFinder
from fastload.prefetch.read_queue import ReadQueue, ReadWindow
from fastload.prefetch.watermark import ReadWatermark
from fastload.storage.sources import local_files
from fastload.storage.sources.byte_ranges import BLOCK_BYTES, REQUEST_BYTES, CachedFile, split_contiguous_runs
from fastload.storage.sources.disk_cache import PIN_SECONDS, DiskCacheUnavailableError, EntryReservation
from fastload.system import fallback, resources
from fastload.system.thread_pool import ThreadPool

_MAX_REQUESTS_IN_FLIGHT = 16
_WINDOW_BYTES, _MIN_WINDOW_SAMPLES, _MAX_WINDOW_SAMPLES = 16 << 20, 16, 8192
_MAX_PINNED_FRACTION = 0.8  # of the cache
_POLL_SECONDS = 0.02

CachedBlock = tuple[CachedFile, int]


@dataclass(slots=True)
class _BlockDemand:
    nbytes: int = 0
    last_position: int = 0  # the position of its last sample


class DiskCachePrefetcher:
    """Fills the disk cache for one epoch. It skips byte ranges that do not belong to a `CachedFile`."""

    def __init__(
        self,
        watermark: ReadWatermark,
        read_queue: ReadQueue,
        get_byte_ranges: ByteRangeFinder,
        budget_bytes: int,
        file: CachedFile,
    ) -> None:
        self.fetched_bytes = 0
        self.has_overflowed = False
        self._watermark, self._read_queue, self._get_byte_ranges = watermark, read_queue, get_byte_ranges
        max_pinned_bytes = (
            math.inf
            if file.fits_in_cache
            else _MAX_PINNED_FRACTION * file.cache.capacity_bytes / resources.get_local_world_size()
        )
        self._max_pinned_blocks = int(min(budget_bytes, max_pinned_bytes)) // BLOCK_BYTES
        self._window_samples = _MIN_WINDOW_SAMPLES
        self._thread_pool = ThreadPool(_MAX_REQUESTS_IN_FLIGHT, "fastload-readahead")
        self._downloads: set[Future[int]] = set()
        # Each window's downloads, and the position to which the watermark advances when they complete.
        self._pending_windows: deque[tuple[list[Future[int]], float]] = deque()
        self._pinned_blocks: dict[CachedBlock, int] = {}  # the position of each block's last sample
        self._pins_renewed_at, self._unpinned_position = time.monotonic(), 0

    def prefetch_epoch(self) -> None:
        watermark, read_queue = self._watermark, self._read_queue
        try:
            while watermark.should_continue():
                window = read_queue.peek_window(self._window_samples, watermark.min_read_position)
                if window.indices.size:
                    self._prefetch_window(window)
                    self._wait_for_consumer(read_queue.first_unread_position)
                elif read_queue.is_exhausted:
                    self._pending_windows.append(([], math.inf))
                    self._wait_until(lambda: not (self._pinned_blocks or self._pending_windows))
                    return
                else:
                    self._wait_for_progress()
        finally:
            for file, block in self._pinned_blocks:
                file.cache.unpin_entry(file.get_block_key(block))
            self._thread_pool.close(cancel_futures=False)

    def _wait_for_consumer(self, position: int) -> None:
        self._wait_until(lambda: self._watermark.is_within_lead(position) or self._is_consumer_blocked())

    def _is_consumer_blocked(self) -> bool:
        return self._watermark.is_consumer_blocked and not self._pending_windows

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._update_downloads_and_pins()
        while self._watermark.should_continue() and not condition():
            self._wait_for_progress()

    def _wait_for_progress(self) -> None:
        if self._downloads:
            wait(self._downloads, _POLL_SECONDS, FIRST_COMPLETED)
        else:
            self._watermark.wait_for_change()
        self._update_downloads_and_pins()

    def _update_downloads_and_pins(self) -> None:
        for future in [download for download in self._downloads if download.done()]:
            self._downloads.remove(future)
            if error := future.exception():  # the worker that needs these bytes will report the error
                fallback.logger.debug("Reading ahead failed: %s", error)
            else:
                self.fetched_bytes += future.result()
        while self._pending_windows and self._downloads.isdisjoint(self._pending_windows[0][0]):
            self._watermark.advance_to(self._pending_windows.popleft()[1])
        if (consumed_count := self._watermark.consumed_count) > self._unpinned_position:
            self._unpinned_position = consumed_count
            for file, block in [
                pinned_block
                for pinned_block, last_position in self._pinned_blocks.items()
                if last_position < consumed_count
            ]:
                del self._pinned_blocks[file, block]
                file.cache.unpin_entry(file.get_block_key(block))
        if time.monotonic() - self._pins_renewed_at > PIN_SECONDS / 3:
            self._pins_renewed_at = time.monotonic()
            for file, block in self._pinned_blocks:
                file.cache.pin_entry(file.get_block_key(block))

    def _compute_block_demands(self, window: ReadWindow) -> dict[CachedBlock, _BlockDemand]:
        demands: dict[CachedBlock, _BlockDemand] = defaultdict(_BlockDemand)
        for index, position in zip(window.indices.tolist(), window.positions.tolist(), strict=True):
            for name, offset, length in self._get_byte_ranges(index):
                if not isinstance(file := getattr(name, "source", None), CachedFile):
                    continue
                end = offset + (length or 0)
                while offset < end:
                    block = offset // BLOCK_BYTES
                    demand, part_bytes = demands[file, block], min(end, (block + 1) * BLOCK_BYTES) - offset
                    demand.nbytes += part_bytes
                    demand.last_position = max(demand.last_position, position)
                    offset += part_bytes
        return demands

    def _prefetch_window(self, window: ReadWindow) -> None:
        demands = self._compute_block_demands(window)
        sample_bytes = max(1, sum(demand.nbytes for demand in demands.values())) / len(window.indices)
        window_bytes = min(_WINDOW_BYTES, self._max_pinned_blocks * BLOCK_BYTES / 2)
        self._window_samples = int(
            np.clip(window_bytes / sample_bytes, _MIN_WINDOW_SAMPLES, _MAX_WINDOW_SAMPLES)
        )
        missing: dict[CachedFile, list[int]] = defaultdict(list)
        for (file, block), demand in demands.items():
            if (file, block) in self._pinned_blocks:
                self._pinned_blocks[file, block] = max(demand.last_position, self._pinned_blocks[file, block])
            elif file.cache.pin_entry(key := file.get_block_key(block)):
                self._pinned_blocks[file, block] = demand.last_position
                if 2 * demand.nbytes >= BLOCK_BYTES:  # the cache's own disk may be slow
                    local_files.prefetch_extent(
                        local_files.FileExtent(file.cache.get_entry_path(key), 0, BLOCK_BYTES)
                    )
            # If the dataset does not fit, fetch only the blocks of which at least half is needed.
            elif file.fits_in_cache or 2 * demand.nbytes >= file.get_block_size(block):
                missing[file].append(block)
        futures: list[Future[int]] = []
        for file, blocks in missing.items():
            blocks.sort()
            for start in range(0, len(blocks), step := REQUEST_BYTES // BLOCK_BYTES):
                if reservations := self._reserve_blocks(file, blocks[start : start + step], demands):
                    started = [
                        self._thread_pool.submit(file.download_blocks, run, True)
                        for run in split_contiguous_runs(reservations)
                    ]
                    self._downloads.update(started)
                    futures += started
        self._read_queue.mark_read(np.zeros_like(window.indices))
        self._pending_windows.append((futures, self._read_queue.first_unread_position))

    def _reserve_blocks(
        self, file: CachedFile, blocks: list[int], demands: dict[CachedBlock, _BlockDemand]
    ) -> list[tuple[int, EntryReservation]]:
        """Reserves cache entries for `blocks`, waiting for space unless that blocks the training loop."""
        self._wait_until(lambda: len(self._downloads) < _MAX_REQUESTS_IN_FLIGHT)
        reservations: list[tuple[int, EntryReservation]] = []
        while self._watermark.should_continue():
            with contextlib.suppress(DiskCacheUnavailableError):
                for block in blocks[: max(0, self._max_pinned_blocks - len(self._pinned_blocks))]:
                    if reservation := file.cache.reserve_entry(
                        file.get_block_key(block), file.get_block_size(block), blocking=False
                    ):
                        reservations.append((block, reservation))
                    self._pinned_blocks[file, block] = demands[file, block].last_position
            if reservations or not (
                blocks := [
                    block_index for block_index in blocks if (file, block_index) not in self._pinned_blocks
                ]
            ):
                break
            if self._is_consumer_blocked() or not self._watermark.is_blocking:
                self.has_overflowed = True
                break
            self._wait_for_progress()
        return reservations
