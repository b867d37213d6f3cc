"""Tests the parts of the GPU benchmark that need no GPU."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu


@pytest.mark.parametrize("worker_count", [1, 4, 14])
def test_throughput_is_correct_for_bursty_workers(monkeypatch, worker_count):
    now = 0.0

    def generate_bursts():
        nonlocal now
        for _ in itertools.count():
            now += 1.3
            yield from [[range(256)]] * worker_count

    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert gpu.measure_images_per_second(generate_bursts(), len, worker_count) == pytest.approx(
        256 * worker_count / 1.3
    )


def test_worker_shutdown_time_is_excluded(monkeypatch):
    now = 0.0

    class SlowExitLoader:
        def __iter__(self):
            nonlocal now
            try:
                while True:
                    now += 1
                    yield [range(256)]
            finally:
                now += 1

    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert gpu.measure_images_per_second(SlowExitLoader(), len, 1) == pytest.approx(256)


def test_benchmark_exits_if_the_extension_cannot_be_built(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="could not be built"):
        gpu.build_extension()
