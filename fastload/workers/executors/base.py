"""The interface between DataLoaderIterator and the executors that fetch its batches."""

import abc
import functools
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

from fastload.device.transfer import TransferSteps
from fastload.device.transfer_thread import TransferThread
from fastload.fetch_context import FetchTask
from fastload.system.batch_tree import BatchTree
from fastload.workers.protocol import TaskResult

_ResultStep = Callable[[TaskResult], TaskResult]


class TaskExecutor(abc.ABC):
    """Accepts tasks and returns one TaskResult for each, in delivery order."""

    prefetch_depth = 0  # the number of tasks to submit in advance; with 0, each is submitted on demand
    pending_count = 0  # submitted tasks whose result has not been received
    first_worker_id = 0  # gets the epoch's first task; may be nonzero for a resumed iterable dataset
    processes: Sequence[BaseProcess] = ()
    transfer_thread: TransferThread[TaskResult] | None = None  # pins or copies batches in advance
    _start_transfer: _ResultStep | None = None
    _finish_transfer: _ResultStep | None = None

    @abc.abstractmethod
    def start_epoch(self, transfer: TransferSteps) -> None:
        """Starts an epoch. Each batch passes through `transfer.start` and `transfer.finish`."""

    @abc.abstractmethod
    def submit_tasks(self, tasks: Sequence[FetchTask]) -> None:
        """Submits `tasks`. If `prefetch_depth` > 0, it is called after each result, even with no tasks."""

    @abc.abstractmethod
    def receive_result(self, timeout: float) -> TaskResult | None:
        """Returns the next result, or None after `timeout` seconds. Requires a pending task."""

    def _transfer_inline(self, result: TaskResult) -> TaskResult:
        """Runs both transfer steps on the calling thread."""
        result = self._start_transfer(result) if self._start_transfer else result
        return self._finish_transfer(result) if self._finish_transfer else result

    def close(self, keep_workers: bool = False) -> None:
        """Stops the executor's threads and workers. `keep_workers` caches the workers if that is safe."""
        if self.transfer_thread:
            self.transfer_thread.stop()
        self.transfer_thread, self.pending_count = None, 0


def create_transfer_steps(
    transfer: TransferSteps, wrap_error: Callable[[Exception], object]
) -> tuple[_ResultStep | None, _ResultStep | None]:
    """Adapts `transfer.start` and `transfer.finish` to take and return a TaskResult.

    An exception in either becomes an "error" result with the value `wrap_error(exception)`.
    """
    return (
        functools.partial(_apply_step, transfer.start, wrap_error) if transfer.has_start else None,
        functools.partial(_apply_step, transfer.finish, wrap_error) if transfer.has_finish else None,
    )


def _apply_step(
    step: Callable[[BatchTree], BatchTree], wrap_error: Callable[[Exception], object], result: TaskResult
) -> TaskResult:
    if result.outcome != "batch":
        return result
    start = time.perf_counter()
    try:
        batch = step(result.value)
    except Exception as error:
        return result._replace(outcome="error", value=wrap_error(error))
    return result._replace(value=batch, receive_seconds=result.receive_seconds + time.perf_counter() - start)
