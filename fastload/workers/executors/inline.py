"""Fetches batches in the main process."""

import contextlib
import functools
import queue
from collections import deque
from collections.abc import Sequence

from fastload.device.transfer import TransferSteps
from fastload.device.transfer_thread import TRANSFER_PREFETCH_DEPTH, TransferThread
from fastload.fetch.fetcher import BatchFetcher
from fastload.fetch_context import FetchContext, FetchTask
from fastload.metrics.call_sites import LoadingPhase, mark_profile_root
from fastload.metrics.timings import FetchTimer
from fastload.workers.executors.base import TaskExecutor, create_transfer_steps
from fastload.workers.protocol import TaskOutcome, TaskResult


class InlineExecutor(TaskExecutor):
    """Fetches each batch on demand, which preserves the order in which random numbers are consumed.

    A dataset copy that replaces workers has a nonzero `prefetch_depth`. Its batches are then fetched in
    advance if they need pinning or a device transfer.
    """

    def __init__(
        self, fetcher: BatchFetcher, context: FetchContext, timer: FetchTimer, prefetch_depth: int
    ) -> None:
        self.prefetch_depth, self._context, self._timer = prefetch_depth, context, timer
        self._fetcher = fetcher
        self._tasks: deque[FetchTask] = deque()
        self._transfer_queue: queue.SimpleQueue[TaskResult] = queue.SimpleQueue()

    def start_epoch(self, transfer: TransferSteps) -> None:
        self._start_transfer, self._finish_transfer = create_transfer_steps(transfer, lambda error: error)
        if self._start_transfer and self.prefetch_depth:
            poll_result = functools.partial(_poll_result, self._transfer_queue)
            transfer_thread = TransferThread(
                poll_result,
                self._start_transfer,
                self._finish_transfer,
                transfer.initialize_thread,
                in_order=False,
            )
            self.transfer_thread = transfer_thread if transfer_thread.thread else None

    def submit_tasks(self, tasks: Sequence[FetchTask]) -> None:
        self._tasks += tasks
        self.pending_count += len(tasks)

    def receive_result(self, timeout: float) -> TaskResult | None:
        if self.transfer_thread is None:
            self.pending_count -= 1
            return self._transfer_inline(self._fetch_batch(self._tasks.popleft()))
        while self._tasks and self.pending_count - len(self._tasks) < TRANSFER_PREFETCH_DEPTH:
            self._transfer_queue.put(self._fetch_batch(self._tasks.popleft()))
            self.transfer_thread.expect_task(0)
        if transferred_result := self.transfer_thread.receive_result(timeout):
            self.pending_count -= 1
        return transferred_result

    def close(self, keep_workers: bool = False) -> None:
        super().close(keep_workers)
        self._fetcher.release_references()  # the loader keeps the fetcher for its next epoch

    @mark_profile_root(LoadingPhase.DATASET)
    def _fetch_batch(self, task: FetchTask) -> TaskResult:
        fetcher, context = self._fetcher, self._context
        outcome: TaskOutcome = "batch"
        self._timer.start()
        try:
            context.profiler.start()
            value = fetcher.backend.build_batch(fetcher.build_batch_plan(task))
        except BaseException as error:  # as in torch, Ctrl-C also consumes the task
            outcome = "exhausted" if fetcher.is_iterable and isinstance(error, StopIteration) else "error"
            value = error if outcome == "error" else None
        if profile := context.profiler.stop():
            context.events.append(profile)
        events = context.drain_events() if context.events else ()
        return TaskResult(0, outcome, value, self._timer.stop(), events)


def _poll_result(result_queue: "queue.SimpleQueue[TaskResult]", timeout: float) -> TaskResult | None:
    with contextlib.suppress(queue.Empty):
        return result_queue.get(timeout=timeout)
    return None
