"""A background thread that transfers the next few batches while the training thread runs."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from fastload.system.thread_pool import try_start_thread

TRANSFER_PREFETCH_DEPTH = 3  # bounds device and pinned memory, regardless of `num_workers`
_STOP_POLL_SECONDS = 0.05
_JOIN_TIMEOUT_SECONDS = 1.0


class HasTaskId(Protocol):
    @property
    def task_id(self) -> int: ...


ItemT = TypeVar("ItemT", bound=HasTaskId)


class TransferThread(Generic[ItemT]):
    """Passes each expected item from `receive_item` through `start_transfer` and `finish_transfer`.

    `receive_item` returns None on a timeout. If the next item is available, it is started before the current
    one is finished. An item never waits for the next to arrive, and every started item is finished, even
    after `stop`. If no thread can be started, `thread` is None and the caller must run the steps itself.
    """

    def __init__(
        self,
        receive_item: Callable[[float], ItemT | None],
        start_transfer: Callable[[ItemT], ItemT],
        finish_transfer: Callable[[ItemT], ItemT] | None,
        init_thread: Callable[[], object],
        in_order: bool,
    ) -> None:
        self._receive_item, self._in_order = receive_item, in_order
        self._start_transfer, self._finish_transfer = start_transfer, finish_transfer
        self._in_flight_item: ItemT | None = None
        self._expected_task_ids: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._received_items: dict[int, ItemT] = {}
        self._finished_items: queue.SimpleQueue[ItemT | BaseException] = queue.SimpleQueue()
        self._free_slots = threading.Semaphore(TRANSFER_PREFETCH_DEPTH)
        self._receive_lock = threading.Lock()
        self._is_stopping = self.is_busy = False
        self._error: BaseException | None = None
        self.thread = try_start_thread(lambda: self._run(init_thread), "fastload-transfer")

    def expect_task(self, task_id: int) -> None:
        self._expected_task_ids.put(task_id)

    def receive_result(self, timeout: float | None) -> ItemT | None:
        if self._error is None:
            try:
                item = self._finished_items.get(timeout=timeout)
            except queue.Empty:
                return None
            if not isinstance(item, BaseException):
                self._free_slots.release()
                return item
            self._error = item
        raise type(self._error)(*self._error.args) from self._error

    def stop(self) -> None:
        self._is_stopping = True
        self._expected_task_ids.put(None)
        # The garbage collector runs on any thread.
        if self.thread and self.thread is not threading.current_thread():
            self._free_slots.release()
            with self._receive_lock:  # after this, the thread never calls `receive_item` again
                pass
            self.thread.join(_JOIN_TIMEOUT_SECONDS)  # a step may be blocked, possibly on the calling thread
        while not self._finished_items.empty():
            self._finished_items.get()
        self._received_items.clear()

    def _wait_for_item(self, task_id: int) -> ItemT | None:
        while not self._is_stopping:
            if (item := self._received_items.pop(task_id, None)) is not None:
                return item
            timeout = _STOP_POLL_SECONDS if self._in_flight_item is None else 0.0
            with self._receive_lock:
                item = None if self._is_stopping else self._receive_item(timeout)
            if item is None:
                self._finish_in_flight_item()
            else:
                self._received_items[item.task_id if self._in_order else task_id] = item
        return None

    def _get_next_item(self) -> ItemT | None:
        """Returns the next item, or None after `stop`. It finishes the in-flight item before it blocks."""
        if self._expected_task_ids.empty():
            self._finish_in_flight_item()
        if self._is_stopping or (task_id := self._expected_task_ids.get()) is None:
            return None
        if not self._free_slots.acquire(blocking=False):
            self._finish_in_flight_item()
            self._free_slots.acquire()
        return self._wait_for_item(task_id)

    def _apply_step(self, step: Callable[[ItemT], ItemT], item: ItemT) -> ItemT:
        self.is_busy = True
        try:
            return step(item)
        finally:
            self.is_busy = False

    def _finish_in_flight_item(self) -> None:
        item, self._in_flight_item = self._in_flight_item, None
        if item is not None:
            self._finished_items.put(
                self._apply_step(self._finish_transfer, item) if self._finish_transfer else item
            )

    def _process_items(self) -> None:
        try:
            while (item := self._get_next_item()) is not None:
                item = self._apply_step(self._start_transfer, item)
                self._finish_in_flight_item()
                self._in_flight_item = item
                del item
                if self._finish_transfer is None:  # there is nothing to overlap
                    self._finish_in_flight_item()
        finally:
            self._finish_in_flight_item()

    def _run(self, init_thread: Callable[[], object]) -> None:
        try:
            init_thread()
            self._process_items()
        except BaseException as error:
            self._finished_items.put(error)
