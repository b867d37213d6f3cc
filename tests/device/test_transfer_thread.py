"""The order in which `TransferThread` starts and finishes items."""

import queue
import threading
from typing import NamedTuple

import pytest

from fastload.device.transfer_thread import TRANSFER_PREFETCH_DEPTH, TransferThread
from tests.helpers.oracle import wait_until


class Item(NamedTuple):
    task_id: int


class TransferScenario:
    """A `TransferThread` that expects `expected_count` items, of which `arrivals` are available.

    An exception in `arrivals` is raised by `receive_item`.
    """

    def __init__(self, expected_count, arrivals, on_start=lambda: None):
        self.steps, self._arrivals, self._on_start = [], queue.SimpleQueue(), on_start
        setup_complete = threading.Event()
        self.transfer_thread = TransferThread(
            self._receive, self._start, self._finish, setup_complete.wait, in_order=True
        )
        for task_id in range(expected_count):
            self.transfer_thread.expect_task(task_id)
        for arrival in arrivals:
            self._arrivals.put(arrival)
        setup_complete.set()

    def _receive(self, timeout):
        try:
            arrival = self._arrivals.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(arrival, Exception):
            raise arrival
        return Item(arrival)

    def _start(self, item):
        self.steps.append(f"start {item.task_id}")
        self._on_start()
        return item

    def _finish(self, item):
        self.steps.append(f"finish {item.task_id}")
        return item


def test_items_overlap_by_one_up_to_the_prefetch_depth():
    scenario = TransferScenario(expected_count=9, arrivals=[1, 0, *range(2, 9)])
    assert wait_until(lambda: len(scenario.steps) == 2 * TRANSFER_PREFETCH_DEPTH)
    assert scenario.steps == ["start 0", "start 1", "finish 0", "start 2", "finish 1", "finish 2"]
    assert [scenario.transfer_thread.receive_result(30).task_id for _ in range(9)] == list(range(9))
    scenario.transfer_thread.stop()


@pytest.mark.parametrize("expected_count", [1, 2])
def test_an_item_does_not_wait_for_the_next_to_arrive(expected_count):
    transfer_thread = TransferScenario(expected_count, arrivals=[0]).transfer_thread
    assert transfer_thread.receive_result(30) == Item(0)
    transfer_thread.stop()


def test_started_item_is_delivered_before_a_receive_error():
    transfer_thread = TransferScenario(
        expected_count=2, arrivals=[0, KeyError("a worker died")]
    ).transfer_thread
    assert transfer_thread.receive_result(30) == Item(0)
    with pytest.raises(KeyError):
        transfer_thread.receive_result(30)


def test_a_started_item_is_finished_after_a_stop():
    is_built = threading.Event()
    scenario = TransferScenario(
        expected_count=3,
        arrivals=range(3),
        on_start=lambda: is_built.wait() and scenario.transfer_thread.stop(),
    )
    is_built.set()
    scenario.transfer_thread.thread.join(30)
    assert scenario.steps == ["start 0", "finish 0"]
