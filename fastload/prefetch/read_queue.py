"""Tracks which samples read-ahead has yet to read, which are buffered, and which have been consumed.

A sample's position is its index in the epoch's order. Its read rank is its index in the order of reading.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastload.prefetch.columns import ByteRangeFinder
from fastload.storage.sources import local_files
from fastload.system import resources

_EVICTION_MEMORY_FRACTION = 0.9  # of free memory


class ReadWindow(NamedTuple):
    """A group of samples that are read together."""

    indices: np.ndarray
    positions: np.ndarray


class ReadQueue:
    """The samples to read ahead, sorted by read rank.

    `chunks` yields (indices, read ranks) in the epoch's order, or None if more may become available later.
    """

    def __init__(self, chunks: Iterator[tuple[np.ndarray, np.ndarray] | None], max_displacement: int) -> None:
        self.is_exhausted = False
        self._chunks = chunks
        self.max_displacement = max_displacement  # the maximum distance between a read rank and its position
        self._enqueued_count = 0
        self._unread = np.empty((3, 0), np.int64)  # indices, positions and read ranks, sorted by read rank
        self._buffered = np.empty((2, 0), np.int64)  # positions and bytes

    def peek_window(self, count: int, consumed_count: int) -> ReadWindow:
        """Returns the next `count` samples to read, omitting those before position `consumed_count`."""
        parts = [self._unread[:, self._unread[1] >= consumed_count]]
        unread_count = parts[0].shape[1]
        while unread_count < count + 2 * self.max_displacement:
            if not (chunk := next(self._chunks, ())):
                self.is_exhausted = chunk is not None
                break
            part = np.stack(
                [chunk[0], np.arange(self._enqueued_count, self._enqueued_count + len(chunk[0])), chunk[1]]
            )
            self._enqueued_count += len(chunk[0])
            parts.append(part[:, part[1] >= consumed_count])
            unread_count += parts[-1].shape[1]
        self._unread = np.concatenate(parts, axis=1)
        if self.max_displacement and len(parts) > 1:
            self._unread = self._unread[:, np.argsort(self._unread[2], kind="stable")]
        return ReadWindow(*self._unread[:2, :count])

    def mark_read(self, sizes: np.ndarray) -> None:
        """Marks the first `len(sizes)` samples of the last window as read. `sizes` are in bytes."""
        positions, self._unread = self._unread[1, : len(sizes)], self._unread[:, len(sizes) :]
        self._buffered = np.concatenate([self._buffered, np.stack([positions, sizes])[:, sizes > 0]], axis=1)

    @property
    def first_unread_position(self) -> int:
        return int(self._unread[1].min(initial=self._enqueued_count))

    def get_buffered_bytes(self, consumed_count: int) -> int:
        self._buffered = self._buffered[:, self._buffered[0] >= consumed_count]
        return int(self._buffered[1].sum())


class PageCacheEvictor:
    """Evicts consumed files from the page cache, once an epoch has read more than fits in memory.

    The kernel would otherwise keep them, since they were recently used, and evict the unconsumed ones.
    An instance is truthy while it has files left to evict.
    """

    def __init__(self, get_byte_ranges: ByteRangeFinder, should_continue: Callable[[], bool]) -> None:
        self.is_evicting = False
        self._get_byte_ranges, self._should_continue = get_byte_ranges, should_continue
        self._read_samples: list[np.ndarray] = []  # indices and positions
        self._read_bytes = 0

    def __bool__(self) -> bool:
        return self.is_evicting and any(part.size for part in self._read_samples)

    def add_window(self, window: ReadWindow, count: int, nbytes: int) -> None:
        """Records the first `count` samples of `window`, which total `nbytes`, before they are read."""
        self._read_samples.append(np.stack([window.indices[:count], window.positions[:count]]))
        self._read_bytes += nbytes
        if not self.is_evicting:
            self.is_evicting = (
                self._read_bytes
                > _EVICTION_MEMORY_FRACTION
                * resources.get_available_memory()
                / resources.get_local_world_size()
            )

    def evict_consumed_files(self, consumed_count: int) -> None:
        if not self:
            return
        read_samples = np.concatenate(self._read_samples, axis=1)
        unconsumed = read_samples[:, read_samples[1] >= consumed_count]
        self._read_samples = [unconsumed]
        for index in np.setdiff1d(read_samples[0], unconsumed[0]).tolist():
            for path, _, length in self._get_byte_ranges(index) if self._should_continue() else ():
                if length is None:  # other samples may need the rest of a larger file
                    local_files.evict_from_page_cache(path)
