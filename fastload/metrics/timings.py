"""Per-batch and per-epoch timings of the loading stages."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fastload.system.resources import get_disk_read_bytes

ReturnT = TypeVar("ReturnT")

_FAST_FETCH_SECONDS = 1e-3
_FAST_FETCHES_PER_MEASUREMENT = 32
# The limit on other threads' run-queue time over their CPU time is this thread's ratio, within these bounds.
_MIN_QUEUED_RATIO, _MAX_QUEUED_RATIO = 8, 32
_MIN_IDLE_INTERVAL_SECONDS = 0.05  # /proc/stat counts in ticks of 10 ms


def read_proc_file(path: str, max_bytes: int = 256) -> bytes:
    """Returns the start of `path`, or b"" if it is unavailable. No descriptor stays open."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, max_bytes)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno is None:  # raised by a signal handler, as TimeoutError often is
            raise
        return b""


def read_queued_seconds() -> float:
    """Returns the total time that this thread has spent in the run queue, or 0 if it is unavailable."""
    fields = read_proc_file("/proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0


def read_idle_seconds() -> float | None:
    """Returns the total idle time of the CPUs that this process may use, or None if it is unavailable."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    names = {b"cpu%d" % cpu for cpu in os.sched_getaffinity(0)}
    rows = map(bytes.split, read_proc_file("/proc/stat", 1 << 16).splitlines())
    ticks = [int(row[4]) + int(row[5]) for row in rows if len(row) > 5 and row[0] in names]
    return sum(ticks) / os.sysconf("SC_CLK_TCK") if any(ticks) else None


class BatchTiming(NamedTuple):
    """The time spent on one batch. `storage_seconds` includes all blocked time, whatever its cause."""

    storage_seconds: float = 0.0
    cpu_seconds: float = 0.0
    transfer_seconds: float = 0.0
    queued_seconds: float = 0.0  # runnable, but waiting for a CPU core
    disk_bytes: int = 0
    background_cpu_seconds: float = 0.0  # CPU time of other threads running concurrently


class FetchTimer:
    """Splits a fetch's time without instrumenting the dataset: blocked = elapsed - running - queued."""

    def __init__(self) -> None:
        self._idle_reading: tuple[float, float] | None = None  # a time, and `read_idle_seconds()` then
        self._saturated_fraction = self._start_thread_seconds = 0.0
        self._remaining_skip_count = self._consecutive_fast_count = self._start_disk_bytes = 0
        self._start_time = self._start_cpu_seconds = self._start_queued_seconds = self._transfer_seconds = 0.0

    def start(self) -> None:
        self._transfer_seconds = 0.0
        if not self._remaining_skip_count:
            self._start_cpu_seconds, self._start_thread_seconds = time.process_time(), time.thread_time()
            self._start_queued_seconds = read_queued_seconds()
            self._start_disk_bytes = get_disk_read_bytes()
        self._start_time = time.perf_counter()

    def time_as_transfer(self, function: Callable[..., ReturnT]) -> Callable[..., ReturnT]:
        """Returns a wrapper of `function` that counts its CPU time as transfer time."""

        def call_and_time(*arguments: Any, **keywords: Any) -> ReturnT:
            start = time.thread_time()
            try:
                return function(*arguments, **keywords)
            finally:
                self._transfer_seconds += time.thread_time() - start

        return call_and_time

    @contextlib.contextmanager
    def pause_timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - start

    def stop(self) -> BatchTiming:
        elapsed = time.perf_counter() - self._start_time
        # Reading the CPU clocks is too expensive to do for every fast fetch.
        if self._remaining_skip_count and elapsed < _FAST_FETCH_SECONDS:
            self._remaining_skip_count -= 1
            return BatchTiming(
                0.0, max(0.0, elapsed - self._transfer_seconds), self._transfer_seconds, 0.0, 0
            )
        blocked, queued, disk_bytes, background_cpu = 0.0, 0.0, 0, 0.0
        if not self._remaining_skip_count:
            running = time.process_time() - self._start_cpu_seconds
            queued = min(max(0.0, read_queued_seconds() - self._start_queued_seconds), elapsed)
            blocked = max(0.0, elapsed - running - queued)
            disk_bytes = get_disk_read_bytes() - self._start_disk_bytes
            background_cpu = max(0.0, running + queued - elapsed)
            other_threads_cpu = running - (time.thread_time() - self._start_thread_seconds)
            if blocked > _FAST_FETCH_SECONDS and other_threads_cpu > running / 2:
                # This thread waited for others. Their run-queue time is estimated, as they may have exited.
                ratio = max(_MIN_QUEUED_RATIO, queued / max(running - other_threads_cpu, 1e-9))
                others_queued = min(
                    blocked * self._measure_saturated_fraction(),
                    min(ratio, _MAX_QUEUED_RATIO) * other_threads_cpu,
                )
                blocked, queued = blocked - others_queued, queued + others_queued
        is_fast = elapsed < _FAST_FETCH_SECONDS and blocked < elapsed / 2
        self._consecutive_fast_count = self._consecutive_fast_count + 1 if is_fast else 0
        is_steady = self._consecutive_fast_count > _FAST_FETCHES_PER_MEASUREMENT
        self._remaining_skip_count = _FAST_FETCHES_PER_MEASUREMENT - 1 if is_steady else 0
        cpu = max(0.0, elapsed - blocked - queued - self._transfer_seconds)
        return BatchTiming(blocked, cpu, self._transfer_seconds, queued, disk_bytes, background_cpu)

    def _measure_saturated_fraction(self) -> float:
        """Returns the fraction of the time since an earlier call in which no usable CPU was idle."""
        now, (start_time, start_idle_seconds) = time.perf_counter(), self._idle_reading or (None, 0.0)
        if start_time is None or now - start_time >= _MIN_IDLE_INTERVAL_SECONDS:
            idle_seconds = read_idle_seconds()
            self._idle_reading = now, idle_seconds or 0.0
            if start_time is not None and idle_seconds is not None:
                idle_fraction = (idle_seconds - start_idle_seconds) / (now - start_time)
                self._saturated_fraction = min(1.0, max(0.0, 1 - idle_fraction))
        return self._saturated_fraction


@dataclass
class EpochStats:
    """One epoch's totals, with times in seconds. The field names are the keys of the report's `epochs`."""

    number: int
    workers: int
    batches: int = 0
    startup: float = 0.0  # time to the first batch
    waiting: float = 0.0  # the training loop's wait for all later batches
    training: float = 0.0  # time in the training loop's body
    sweeping: float = 0.0  # the part of `waiting` spent waiting for read-ahead
    sampling: float = 0.0
    receiving: float = 0.0  # deserializing, pinning and copying, in the main process
    staging: float = 0.0  # the part of `receiving` spent on the transfer thread
    storage: float = 0.0  # this field and the next five are BatchTiming's, summed over all workers
    cpu: float = 0.0
    transfer: float = 0.0
    queued: float = 0.0
    disk_bytes: int = 0
    beside: float = 0.0
    batch_size: float = 1.0  # mean
    first_indices: float = 0.0  # the part of `startup` spent in the sampler
    first_fetch: float = 0.0  # the part of `startup` spent fetching the first batch
    first_storage: float = 0.0  # the part of `storage` in each worker's first batch
    closing: float = 0.0  # waiting for the workers to exit
    slowest_fetch: float = 0.0  # maximum of CPU plus blocked time, excluding each worker's first batch
    idle_turns: int = 0  # batches received after a worker had exhausted its iterable dataset

    @property
    def launch_seconds(self) -> float:
        """The time spent starting and stopping the epoch's workers."""
        return (
            max(0.0, self.startup - self.first_indices - self.first_fetch) + self.closing
            if self.workers
            else 0.0
        )

    @property
    def initial_blocked_seconds(self) -> float:
        """The workers' total blocked time in their first batches, beyond the mean of later batches."""
        first_count = max(1, self.workers)
        if self.batches <= first_count:
            return 0.0
        later_mean = (self.storage - self.first_storage) / (self.batches - first_count)
        return max(0.0, self.first_storage - first_count * later_mean)

    @property
    def total_seconds(self) -> float:
        return self.startup + self.waiting + self.training + self.closing

    def add_timing(self, timing: BatchTiming) -> None:
        storage, cpu, transfer, queued, disk_bytes, background_cpu = timing
        if not self.batches:
            self.first_fetch = storage + cpu + transfer + queued
        elif storage + cpu > self.slowest_fetch and self.batches >= self.workers:
            self.slowest_fetch = storage + cpu
        self.cpu += cpu
        self.transfer += transfer
        if storage or queued or disk_bytes or background_cpu:
            self.storage += storage
            if self.batches < max(1, self.workers):
                self.first_storage += storage
            self.queued += queued
            self.disk_bytes += disk_bytes
            self.beside += background_cpu
