import time

import pytest

from fastload.metrics.timings import EpochStats
from tests.helpers.fake_clock import advance_perf_counter


@pytest.fixture(autouse=True)
def restore_clocks(monkeypatch):
    """Restores the clocks that `advance_perf_counter` and `simulate_cpu_work` replace."""
    for name in ("perf_counter", "process_time", "thread_time"):
        monkeypatch.setattr(time, name, getattr(time, name))


@pytest.fixture
def wait_for_simulated_work(monkeypatch):
    """Advances the main process's clock by each batch's fetch time on its worker's fake clock."""
    add_timing = EpochStats.add_timing

    def add_timing_and_wait(stats, timing):
        add_timing(stats, timing)
        if stats.workers:
            seconds = timing.storage_seconds + timing.cpu_seconds + timing.transfer_seconds
            advance_perf_counter((seconds + timing.queued_seconds) / stats.workers)

    monkeypatch.setattr(EpochStats, "add_timing", add_timing_and_wait)
