"""Fake clocks that advance only when a test says so, so that results do not depend on machine speed."""

import threading
import time
from time import perf_counter, process_time, thread_time

from tests.helpers.oracle import wait_until

LONG_TIMEOUT_SECONDS = 120.0  # a timeout that only a broken test reaches
_thread_offset = threading.local()


class FakeClock:
    """Replaces `time` in `module`. Each call of `monotonic` advances it by `tick_seconds`."""

    def __init__(self, monkeypatch, module):
        self.now, self.tick_seconds, self._read_count = time.monotonic(), 0, 0
        monkeypatch.setattr(module, "time", self)

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        self.now += self.tick_seconds
        now = self.now
        self._read_count += 1
        return now

    def advance_while_polled(self, seconds):
        """Advances the clock while another thread polls it, and waits until that thread has read it."""
        self._wait_for_reads(1)
        self.now += seconds
        self._wait_for_reads(3)

    def _wait_for_reads(self, count):
        target_count = self._read_count + count
        wait_until(lambda: self._read_count >= target_count, LONG_TIMEOUT_SECONDS)


def _read_fake_perf_counter():
    return perf_counter() + getattr(_thread_offset, "seconds", 0)


def advance_perf_counter(seconds):
    """Advances `time.perf_counter` for this thread, as if it had blocked. It also works in workers."""
    # a monkeypatch may have restored the real clock
    is_installed = time.perf_counter is _read_fake_perf_counter
    _thread_offset.seconds = getattr(_thread_offset, "seconds", 0) * is_installed + seconds
    time.perf_counter = _read_fake_perf_counter


def _read_fake_process_time():
    return process_time() + getattr(_thread_offset, "cpu_seconds", 0)


def _read_fake_thread_time():
    return thread_time() + getattr(_thread_offset, "cpu_seconds", 0)


def simulate_cpu_work(seconds):
    """Advances `time.perf_counter` and the CPU clocks for this thread, as if it had computed."""
    is_installed = time.process_time is _read_fake_process_time
    _thread_offset.cpu_seconds = getattr(_thread_offset, "cpu_seconds", 0) * is_installed + seconds
    time.process_time, time.thread_time = _read_fake_process_time, _read_fake_thread_time
    advance_perf_counter(seconds)


def simulate_blocking_call():
    """Simulates blocking for far longer than any machine takes to process a sample."""
    advance_perf_counter(10)
