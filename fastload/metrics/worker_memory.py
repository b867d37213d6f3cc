"""Detects a worker whose private memory keeps growing."""

import mmap
from collections import deque
from typing import NamedTuple

from fastload.metrics.timings import read_proc_file

_MIN_GROWTH_BYTES = 48 << 20
# Growth in the last interval over growth in the one before, which is half as long. A steady leak gives 2.
_MIN_GROWTH_RATIO, _MAX_GROWTH_RATIO = 0.75, 8


class MemoryGrowth(NamedTuple):
    """A worker's growth during its last `batch_count` batches. `growth_bytes` is 0 unless it is sustained."""

    worker_id: int
    growth_bytes: int
    batch_count: int
    private_bytes: int


def read_private_bytes() -> int:
    """Returns this process's resident memory that is neither file-backed nor shared, or 0 without /proc."""
    fields = read_proc_file("/proc/self/statm").split()
    return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE if fields else 0


class MemoryMonitor:
    """Reads a worker's private memory after 2, 4, 8, ... batches."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id, self._readings = worker_id, deque[int](maxlen=3)

    def measure_growth(self, batch_count: int) -> MemoryGrowth | None:
        """Returns the latest growth if `batch_count` is a power of two, from 8 onwards."""
        if batch_count < 2 or batch_count.bit_count() != 1:
            return None
        self._readings.append(read_private_bytes())
        if len(self._readings) < 3:
            return None
        first, middle, last = self._readings
        growth, previous_growth = last - middle, middle - first
        is_sustained = (
            max(_MIN_GROWTH_BYTES, _MIN_GROWTH_RATIO * previous_growth)
            <= growth
            <= _MAX_GROWTH_RATIO * previous_growth
        )
        return MemoryGrowth(self._worker_id, growth if is_sustained else 0, batch_count // 2, last)
