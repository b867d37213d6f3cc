"""Assigns tasks to workers, and orders their results for delivery.

This must match torch's schedule exactly. Each worker has its own RNG state, so assigning a batch to a
different worker would change its augmentations.
"""

import itertools

from fastload.workers.protocol import TaskResult


class TaskScheduler:
    """Tracks the tasks of one epoch."""

    def __init__(
        self, num_workers: int, prefetch_factor: int, in_order: bool, first_worker_id: int = 0
    ) -> None:
        self.prefetch_depth = num_workers * prefetch_factor
        self.last_worker_id: int | None = None  # the worker of the last delivered result
        self._in_order = in_order
        self._worker_id_cycle = itertools.islice(itertools.cycle(range(num_workers)), first_worker_id, None)
        self._pending_counts = [0] * num_workers
        self._active_worker_ids = set(range(num_workers))
        self._worker_ids_by_task: dict[int, int] = {}  # undelivered tasks, oldest first
        self._results_by_task: dict[int, TaskResult] = {}

    def choose_worker(self) -> int | None:
        for worker_id in itertools.islice(self._worker_id_cycle, len(self._pending_counts)):
            if worker_id in self._active_worker_ids and (
                self._in_order
                or self._pending_counts[worker_id] < self.prefetch_depth // len(self._active_worker_ids)
            ):
                return worker_id
        return None

    def assign_task(self, task_id: int, worker_id: int) -> None:
        self._worker_ids_by_task[task_id] = worker_id
        self._pending_counts[worker_id] += 1

    def add_result(self, result: TaskResult) -> None:
        if result.outcome == "exhausted":  # only a worker's first "exhausted" result is reported
            worker_id = self._worker_ids_by_task[result.task_id]
            result = result if worker_id in self._active_worker_ids else result._replace(outcome="cancelled")
            self._active_worker_ids.discard(worker_id)
        self._results_by_task[result.task_id] = result

    def pop_ready_result(self) -> TaskResult | None:
        """Returns the next result in delivery order, or None if it has not arrived."""
        next_task_id = next(iter(self._worker_ids_by_task if self._in_order else self._results_by_task), None)
        if next_task_id is None or next_task_id not in self._results_by_task:
            return None
        self.last_worker_id = self._worker_ids_by_task.pop(next_task_id)
        self._pending_counts[self.last_worker_id] -= 1
        return self._results_by_task.pop(next_task_id)
