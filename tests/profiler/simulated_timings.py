"""Deterministic timings for the profiler's tests."""

import torch
from torch.utils._pytree import tree_leaves

from fastload.metrics.timings import EpochStats, FetchTimer
from fastload.profiler.report import LoaderReport
from tests.helpers.fake_clock import simulate_cpu_work


def create_cpu_bound_report(loader):
    """Returns the report of `loader` with its timings replaced by those of one CPU-bound epoch."""
    metrics = loader.report()._metrics
    epoch = metrics.epochs[-1]
    metrics.epochs.clear()
    metrics.epochs.append(
        EpochStats(1, epoch.workers, epoch.batches, waiting=5, cpu=5, batch_size=epoch.batch_size)
    )
    if metrics.counters.fetch_seconds:
        metrics.counters.fetch_seconds, metrics.counters.decode_seconds = 5, 4
    return LoaderReport(metrics)


def simulate_transfer_cost(monkeypatch):
    """Makes stacking or serializing a batch in a worker cost one CPU second per megabyte of tensors."""
    time_as_transfer = FetchTimer.time_as_transfer

    def time_slow_transfer(timer, function):
        def call_slowly(*arguments, **keywords):
            tensors = filter(torch.is_tensor, tree_leaves(arguments))
            simulate_cpu_work(sum(tensor.nbytes for tensor in tensors) / 1e6)
            return function(*arguments, **keywords)

        return time_as_transfer(timer, call_slowly)

    monkeypatch.setattr(FetchTimer, "time_as_transfer", time_slow_transfer)
