"""Tests errors, shutdown and memory pinning within one epoch."""

import gc
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from fastload import FastDataLoader
from fastload.system.compat import torch_private
from tests.helpers.oracle import assert_same_run, wait_until
from tests.helpers.sample_data import FaultyDataset, RandomDataset

pytestmark = pytest.mark.usefixtures("long_shutdown_timeouts")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError, ValueError, FileNotFoundError])
def test_error_is_raised_in_order_and_epoch_continues(num_workers, error):
    def run_loader(loader_class):
        batches, results = iter(loader_class(FaultyDataset(8, 3, error), 2, num_workers=num_workers)), []
        for _ in range(4):
            try:
                results.append(next(batches))
            except error as caught:
                results.append(("bad sample" in str(caught), "DataLoader worker process 1" in str(caught)))
        return results

    assert assert_same_run(run_loader)[1] == (True, num_workers > 0)


def test_worker_init_fn_error_is_propagated():
    with pytest.raises(ZeroDivisionError, match="Caught ZeroDivisionError in DataLoader worker process 0"):
        list(FastDataLoader(range(4), num_workers=1, worker_init_fn=lambda _: 1 / 0))


def test_timeout_raises():
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.3 seconds"):
        list(FastDataLoader(FaultyDataset(4, 0, "sleep"), num_workers=1, timeout=0.3))


@pytest.mark.parametrize(
    ("fault", "phrase"), [("die", "is killed by signal: Killed"), ("exit", "exit code 3")]
)
def test_worker_death_raises(fault, phrase):
    with pytest.raises(RuntimeError, match="exited unexpectedly") as caught:
        list(FastDataLoader(FaultyDataset(4, 1, fault), num_workers=2))
    assert phrase in str(caught.value)


@pytest.mark.parametrize("persistent", [None, True, False])
@pytest.mark.parametrize("dataset", [RandomDataset(40), range(40)], ids=["custom", "builtin"])
def test_workers_exit_cleanly_when_iterator_is_deleted(persistent, dataset):
    batches = iter(FastDataLoader(dataset, num_workers=2, persistent_workers=persistent))
    next(batches)
    workers = batches._workers
    del batches
    gc.collect()
    wait_until(lambda: [worker.exitcode for worker in workers] == [0, 0])


def test_shutdown_workers_method_stops_workers():
    batches = iter(FastDataLoader(range(8), num_workers=2))
    batches._shutdown_workers()
    assert [worker.exitcode for worker in batches._workers] == [0, 0]


def test_close_stops_workers_and_loader_is_reusable():
    loader = FastDataLoader(range(8), num_workers=2)
    batches = iter(loader)
    loader.close()
    assert not any(worker.is_alive() for worker in batches._workers)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert len(list(loader)) == 8


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pin_memory_warns_as_torch_does_with_no_accelerator():
    def emits_warning(loader_class):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert len(list(loader_class(range(4), num_workers=1, pin_memory=True))) == 4
        return any("no accelerator is found" in str(warning.message) for warning in caught)

    assert emits_warning(FastDataLoader) == emits_warning(DataLoader) == (torch.__version__ >= "2.7")


def test_pinning_runs_on_background_thread(monkeypatch):
    backend = torch.accelerator if torch.__version__ >= "2.7" else torch.cuda
    monkeypatch.setattr(backend, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch_private, "pin_batch", lambda batch: (batch.item(), threading.current_thread()))
    batches = iter(FastDataLoader(range(9), num_workers=2, pin_memory=True))
    thread = batches._pin_memory_thread
    assert list(batches) == [(number, thread) for number in range(9)]
    assert thread is not threading.current_thread() and not thread.is_alive()
