"""A pool of worker processes, each with its own socket and shared memory arena."""

import contextlib
import multiprocessing.util
import os
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from fastload.fetch.config import FetchConfig
from fastload.fetch_context import NO_ROW, FetchTask, Index, get_row_indices
from fastload.system import fallback
from fastload.system.compat import torch_private
from fastload.verification.verifier import prepare_for_workers
from fastload.workers import processes, serialization
from fastload.workers.arena import BlockLease, BlockReservation, SharedMemoryArena, track_inherited_blocks
from fastload.workers.channel import MessageChannel
from fastload.workers.monitor import WorkerMonitor
from fastload.workers.protocol import (
    AckResults,
    CancelTasks,
    ResultMessage,
    StartEpoch,
    StopWorker,
    TaskRequest,
    TaskResult,
)
from fastload.workers.worker_loop import WorkerConfig, run_worker

_LIVENESS_POLL_SECONDS = 1.0


@dataclass
class _WorkerHandle:
    worker_id: int
    process: BaseProcess
    channel: MessageChannel
    arena: SharedMemoryArena | None
    inherited_reservations: list[BlockReservation]
    acked_before_id: int = 0
    has_timed_out: bool = False
    # The ID and indices of each task that has no result yet, oldest first.
    pending_tasks: deque[tuple[int, Sequence[Index]]] = field(default_factory=deque)


class WorkerPool:
    """Runs the workers for one FetchConfig until the pool is stopped or garbage collected.

    One thread may submit tasks while another receives results.
    """

    def __init__(
        self, config: FetchConfig, mp_context: Any, arenas: Sequence[SharedMemoryArena], prefetch_factor: int
    ) -> None:
        self._pid = os.getpid()
        self.consumed_before_id = 0  # the training loop has consumed all tasks with a lower ID
        self._is_iterable = config.is_iterable
        self._journal_address = prepare_for_workers()
        self._workers: list[_WorkerHandle] = []
        self._monitor = WorkerMonitor(len(arenas))
        self._finalizer = multiprocessing.util.Finalize(
            self, _shut_down_workers, (self._workers, self._monitor), exitpriority=2
        )
        self._poll = select.poll()
        self._workers_by_descriptor: dict[int, _WorkerHandle] = {}
        self._readable_workers: deque[_WorkerHandle] = deque()
        self._next_task_id = self._first_valid_task_id = 0
        self._failure_message: str | None = None
        try:
            for worker_id, arena in enumerate(arenas):
                self._start_worker(
                    mp_context, arena, config, WorkerConfig(worker_id, len(arenas), prefetch_factor)
                )
        except BaseException:
            self.stop()
            raise

    def _start_worker(
        self,
        mp_context: Any,
        arena: SharedMemoryArena,
        fetch_config: FetchConfig,
        worker_config: WorkerConfig,
    ) -> None:
        main_socket, worker_socket = socket.socketpair()
        channel = MessageChannel(main_socket)
        with worker_socket, track_inherited_blocks() as inherited_reservations:
            process = processes.start_process(
                mp_context, run_worker, worker_socket, fetch_config, worker_config
            )
        worker = _WorkerHandle(worker_config.worker_id, process, channel, arena, inherited_reservations)
        self._workers.append(worker)
        self._workers_by_descriptor[channel.fileno()] = worker
        self._poll.register(channel, select.POLLIN)
        arena_init, segment_descriptors = arena.create_init_message()
        with self._monitor.open_worker_descriptors() as descriptors:
            self._send_message(worker, arena_init, [*descriptors, *segment_descriptors])

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers]

    @property
    def has_failed(self) -> bool:
        return self._failure_message is not None

    def is_healthy(self) -> bool:
        return (
            self._pid == os.getpid()
            and not self._failure_message
            and all(worker.process.is_alive() and not worker.has_timed_out for worker in self._workers)
        )

    def start_epoch(self, base_seed: int | None) -> None:
        """Starts an epoch in every worker. Results of earlier tasks are discarded on arrival."""
        self._first_valid_task_id = self.consumed_before_id = self._next_task_id
        for worker in self._workers:
            self._send_message(worker, StartEpoch(base_seed, self.consumed_before_id, self._journal_address))

    def send_ack(self, worker_id: int) -> None:
        """Sends `consumed_before_id` to a worker that may be delaying a batch, unless it is up to date."""
        worker = self._workers[worker_id]
        if worker.pending_tasks and worker.acked_before_id < self.consumed_before_id:
            worker.acked_before_id = self.consumed_before_id
            self._send_message(worker, AckResults(self.consumed_before_id))

    def suspend_workers(self) -> None:
        """Keeps the workers for a later epoch, and cancels the tasks that they have not started."""
        for worker in self._workers:
            processes.remove_from_active_children(worker.process)
            if worker.pending_tasks:
                self._send_message(worker, CancelTasks(self._next_task_id))

    def submit_task(self, worker_id: int, task: FetchTask, can_defer: bool) -> int:
        """Sends `task` to the worker `worker_id`, and returns the task ID."""
        worker, task_id = self._workers[worker_id], self._next_task_id
        indices = serialization.serialize(task.indices)[0]
        self._next_task_id += 1
        worker.pending_tasks.append((task_id, task.indices))
        worker.acked_before_id = self.consumed_before_id
        request = TaskRequest(
            task_id, indices, task.seed, task.decodes_on_gpu, can_defer, self.consumed_before_id
        )
        self._send_message(worker, tuple(request))
        return task_id

    def send_free_blocks(self) -> None:
        """Sends each worker the blocks that user code has released."""
        for worker in self._workers:
            if worker.arena and (free_blocks := worker.arena.collect_free_blocks()):
                self._send_message(worker, free_blocks)

    def raise_if_unusable(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("This DataLoader iterator belongs to another process. Call iter(loader) here.")
        if self._failure_message:
            raise RuntimeError(self._failure_message)

    def receive_result(self, timeout: float | None) -> TaskResult | None:
        """Returns the next result from any worker, or None if none arrives within `timeout` seconds."""
        while worker := self._wait_for_readable_worker(timeout):
            try:
                fields, descriptors = worker.channel.receive()
                message = ResultMessage.from_tuple(fields)
                leases = worker.arena.acquire_leases(message, descriptors) if worker.arena else []
            except (EOFError, ConnectionError):
                self._failure_message = self._failure_message or self._describe_exit(worker)
                continue
            except BaseException as error:
                self._mark_interrupted(error)
                raise
            worker.pending_tasks.popleft()
            worker.has_timed_out = False
            if message.fallbacks:
                fallback.record_fallbacks(message.fallbacks)
            if message.result.task_id >= self._first_valid_task_id:
                return _deserialize_result(message.result, leases)
        return None

    def stop(self) -> list[SharedMemoryArena]:
        """Stops the workers and waits for them to exit. Returns the arenas with no unfinished writes."""
        idle_arenas = []
        if self._finalizer.still_active() and self._pid == os.getpid():
            for worker in self._workers:
                if worker.arena and not worker.pending_tasks and not self._failure_message:
                    idle_arenas.append(worker.arena)
                    worker.arena = None
            self._failure_message = (
                self._failure_message or "The DataLoader was closed while this iterator was in use."
            )
            self._finalizer()
        return idle_arenas

    def mark_timed_out_workers(self) -> None:
        """Marks busy workers as timed out. Unless they send a result, `stop` gives them no grace period."""
        for worker in self._workers:
            worker.has_timed_out = bool(worker.pending_tasks)

    @property
    def is_idle(self) -> bool:
        return not any(worker.pending_tasks for worker in self._workers)

    def describe_stall(self) -> str:
        """Describes the worker with the oldest pending task: its ID, current index and stack trace."""
        workers = enumerate(self._workers)
        oldest_tasks = [
            (task[0], index) for index, worker in workers for task in list(worker.pending_tasks)[:1]
        ]
        if not oldest_tasks:
            return "No worker has a task."
        worker_id = min(oldest_tasks)[1]
        worker = self._workers[worker_id]
        stack = self._monitor.get_stack_trace(worker.process.pid or 0)
        worker_name = f"Worker {worker_id} (pid {worker.process.pid})"
        activity = self._describe_activity(worker)
        return f"{worker_name} is {activity}. Its stack, innermost call first:\n{stack}"

    def _describe_exit(self, worker: _WorkerHandle) -> str:
        return f"{processes.describe_exit(worker.process)} It was {self._describe_activity(worker)}."

    def _describe_activity(self, worker: _WorkerHandle) -> str:
        tasks = list(worker.pending_tasks)
        if not tasks or self._is_iterable:
            return "iterating the dataset" if tasks else "idle"
        all_indices, current_indices = (
            get_row_indices(tasks[0][1], row)
            for row in (NO_ROW, self._monitor.current_rows[worker.worker_id])
        )
        batch = f"the batch of indices {str(all_indices)[:2000]}"
        return (
            f"fetching index {current_indices[0]!r}, in {batch}"
            if len(current_indices) == 1
            else f"working on {batch}"
        )

    def _wait_for_readable_worker(self, timeout: float | None) -> _WorkerHandle | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self.raise_if_unusable()
        while not self._readable_workers:
            remaining = deadline - time.monotonic()
            events = self._poll.poll(1000 * min(max(0.0, remaining), _LIVENESS_POLL_SECONDS))
            if remaining <= 0 and not events:
                return None
            self._readable_workers.extend(self._workers_by_descriptor[descriptor] for descriptor, _ in events)
            if not events and not self._failure_message:
                # A dead worker's socket stays open if one of its child processes inherited it.
                for worker in self._workers:
                    if not worker.process.is_alive():
                        self._failure_message = self._describe_exit(worker)
            self.raise_if_unusable()
        return self._readable_workers.popleft()

    def _send_message(self, worker: _WorkerHandle, message: object, descriptors: Sequence[int] = ()) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # `receive_result` reports the dead worker
                if not self._failure_message:
                    worker.channel.send_nonblocking(message, descriptors)
        except BaseException as error:
            self._mark_interrupted(error)
            raise

    def _mark_interrupted(self, error: BaseException) -> None:
        """Marks the pool as failed, because a partially transferred message corrupts its socket."""
        message = f"This DataLoader iterator was interrupted by {error!r}. Start a new one."
        self._failure_message = self._failure_message or message


def _deserialize_result(result: TaskResult, leases: list[BlockLease]) -> TaskResult:
    start_time, (task_id, outcome, payload, timing, events, counters, _) = time.perf_counter(), result
    try:
        value = serialization.deserialize(payload or leases.pop().as_array().tobytes(), leases)
    except Exception:
        outcome, value = "error", torch_private.ExceptionWrapper(where="while receiving a batch")
    return TaskResult(task_id, outcome, value, timing, events, counters, time.perf_counter() - start_time)


def _shut_down_workers(workers: list[_WorkerHandle], monitor: WorkerMonitor) -> None:
    for worker in workers:
        worker.channel.shutdown(StopWorker())
    try:
        for has_timed_out in (True, False):
            worker_processes = [worker.process for worker in workers if worker.has_timed_out == has_timed_out]
            processes.join_or_kill(worker_processes, use_grace_period=not has_timed_out)
    finally:  # after Ctrl-C, closing the monitor still kills the workers
        monitor.close()
        for worker in workers:
            worker.channel.close()
            worker.inherited_reservations.clear()
            if worker.arena:
                worker.arena.close()
