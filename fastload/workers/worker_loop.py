"""The worker process's main loop: receive a task, fetch the batch, send the result."""

import functools
import gc
import os
import queue
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch

from fastload.fetch.config import FetchConfig
from fastload.fetch.fetcher import BatchFetcher
from fastload.fetch_context import NO_ROW, FetchContext, FetchTask, Index
from fastload.metrics.call_sites import LoadingPhase, mark_profile_root
from fastload.metrics.counters import FetchCounters
from fastload.metrics.timings import FetchTimer
from fastload.metrics.worker_memory import MemoryMonitor
from fastload.system import fallback, patch_registry
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private
from fastload.system.compat.torch_private import ExceptionWrapper
from fastload.system.monkeypatch import AttributePatch, CodePatch
from fastload.tracing.stack_ops import create_stacked_field
from fastload.tracing.trace import tracing_state
from fastload.verification.verifier import join_job
from fastload.workers import malloc_tuning, monitor, serialization
from fastload.workers.allocator import ArenaAllocator
from fastload.workers.channel import MessageChannel
from fastload.workers.protocol import (
    AckResults,
    CancelTasks,
    FreeBlocks,
    ResultMessage,
    StartEpoch,
    StopWorker,
    TaskOutcome,
    TaskRequest,
    TaskResult,
)
from fastload.workers.segment import SharedMemoryBlock

_ORPHAN_GRACE_SECONDS = 0.5
_BATCHES_BETWEEN_TRIMS = 8
# The share of the socket buffer that a worker's unread results may occupy.
_MAX_SOCKET_BUFFER_BYTES = 128 * 1024
_MIN_DEFERRED_BATCH_BYTES, _MAX_DEFER_SECONDS = 8 << 20, 2.0


class WorkerConfig(NamedTuple):
    """A worker's ID, and the settings of its pool."""

    worker_id: int
    num_workers: int
    prefetch_factor: int


def run_worker(endpoint: socket.socket, fetch_config: FetchConfig, worker_config: WorkerConfig) -> None:
    # Ctrl-C signals the whole process group, and only the main process handles it. Unlike SIG_IGN, a handler
    # is not inherited by programs that the dataset executes.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # a collection would write to, and so copy, every page of objects shared with the parent
    fallback.init_worker_logging()
    malloc_tuning.retain_freed_memory()
    channel = MessageChannel(endpoint)
    try:
        arena_init, (liveness_descriptor, status_descriptor, *segment_descriptors) = channel.receive()
        _WorkerLoop(
            channel,
            ArenaAllocator(arena_init, segment_descriptors),
            monitor.attach_worker(liveness_descriptor, status_descriptor, worker_config.worker_id),
            fetch_config,
            worker_config,
        ).run()
    except (EOFError, ConnectionError):
        pass  # the main process closed the socket


def _create_arena_stack_fn(
    allocator: ArenaAllocator, timer: FetchTimer, original: Callable[..., BatchTree]
) -> Callable[..., BatchTree]:
    """Returns a `collate_tensor_fn` that stacks into the arena, including from a custom `collate_fn`."""

    def stack_tensors(batch: Sequence[torch.Tensor], *, collate_fn_map: object = None) -> BatchTree:
        first_tensor = batch[0]
        if not torch_private.is_dense_cpu_tensor(first_tensor):
            return original(batch, collate_fn_map=collate_fn_map)
        if tracing_state.trace and tracing_state.trace.is_collating and create_stacked_field(batch):
            return torch.stack(list(batch))  # without `out`, the result stays lazy
        return torch.stack(
            list(batch), out=allocator.allocate_tensor((len(batch), *first_tensor.shape), first_tensor.dtype)
        )

    return timer.time_as_transfer(stack_tensors)


def _create_arena_storage_fn(allocator: ArenaAllocator, original: Callable[..., Any]) -> Any:
    """Returns a `_new_shared` that uses the arena instead of /dev/shm. torch_geometric calls it."""

    def create_shared_storage(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cpu":
            return original(size, device=device)
        return allocator.allocate_tensor((size,), torch.uint8).untyped_storage()

    return staticmethod(create_shared_storage)


class _WorkerLoop:
    def __init__(
        self,
        channel: MessageChannel,
        allocator: ArenaAllocator,
        current_row: MutableSequence[int],
        fetch_config: FetchConfig,
        worker_config: WorkerConfig,
    ) -> None:
        self._channel, self._allocator = channel, allocator
        self._fetch_config, self._worker_config = fetch_config, worker_config
        self._timer, self._memory_monitor = FetchTimer(), MemoryMonitor(worker_config.worker_id)
        self._context = FetchContext(
            allocator.allocate_tensor, current_row, get_thread_count=self._get_thread_count
        )
        self._fetcher: BatchFetcher | None = None
        self._setup_error: ExceptionWrapper | None = None
        self._is_exhausted = self._is_stopping = False
        self._result_count = 0
        # The listener thread writes the following attributes while holding `_condition`.
        self._condition = threading.Condition()
        self._message_queue: queue.SimpleQueue[StartEpoch | TaskRequest | None] = queue.SimpleQueue()
        # The deserialized indices of each TaskRequest in `_message_queue`.
        self._queued_indices: deque[Sequence[Index] | ExceptionWrapper] = deque()
        self._cancelled_before_id = self._consumed_before_id = 0
        # The IDs of the latest results. While the oldest is unconsumed, the training loop has enough batches
        # from this worker.
        recent_count = max(1, worker_config.prefetch_factor - 1)
        self._recent_task_ids = deque([-1] * recent_count, recent_count)

    def run(self) -> None:
        create_stack_fn = functools.partial(_create_arena_stack_fn, self._allocator, self._timer)
        patch_registry.WORKER_PATCHES.register_replacement(
            "torch.utils.data._utils.collate:collate_tensor_fn", CodePatch, create_stack_fn
        )
        create_storage_fn = functools.partial(_create_arena_storage_fn, self._allocator)
        patch_registry.WORKER_PATCHES.register_replacement(
            "torch:UntypedStorage._new_shared", AttributePatch, create_storage_fn
        )
        patch_registry.WORKER_PATCHES.set_enabled(self._fetch_config.can_stack_in_arena)
        threading.Thread(target=self._receive_messages, name="fastload-listener", daemon=True).start()
        serialize_result = self._timer.time_as_transfer(self._serialize_result)
        while (
            message := malloc_tuning.wait_for_message(self._message_queue)
        ) is not None and not self._is_stopping:
            if isinstance(message, StartEpoch):
                self._start_epoch(message)
            else:
                self._timer.start()
                self._context.profiler.start()
                self._send_result(
                    message.task_id,
                    *serialize_result(*self._run_task(message, self._queued_indices.popleft())),
                )
        self._fetcher = None  # lets a dataset's generator run its `finally` block

    @mark_profile_root(LoadingPhase.DATASET)
    def _run_task(
        self, request: TaskRequest, indices: Sequence[Index] | ExceptionWrapper
    ) -> tuple[TaskOutcome, Any]:
        if request.task_id < self._cancelled_before_id:
            return "cancelled", None
        if self._is_exhausted:
            return "exhausted", None
        if (fetcher := self._fetcher) is None or isinstance(indices, ExceptionWrapper):
            return "error", self._setup_error or indices
        try:
            plan = fetcher.build_batch_plan(FetchTask(indices, request.seed, request.decodes_on_gpu))
            if (
                plan.stacked_fields
                and request.can_defer
                and plan.host_bytes >= _MIN_DEFERRED_BATCH_BYTES
                and not self._is_batch_needed()
            ):
                # Deferring the batch lets it reuse the memory of an older one, which lowers peak usage.
                fetcher.backend.precompute_uint8(plan)
                self._wait_until_batch_needed()
            return "batch", fetcher.backend.build_batch(plan)
        except Exception as error:
            self._is_exhausted = isinstance(error, StopIteration) and self._fetch_config.is_iterable
            return ("exhausted", None) if self._is_exhausted else ("error", self._wrap_current_exception())

    @mark_profile_root(None)
    def _wait_until_batch_needed(self) -> None:
        with self._timer.pause_timing(), self._condition:
            self._condition.wait_for(self._is_batch_needed, _MAX_DEFER_SECONDS)

    def _get_thread_count(self) -> int:
        """Returns this worker's share of the rank's CPUs if its next batch is needed now, otherwise 1."""
        worker_id, num_workers, _ = self._worker_config
        return (
            max(1, len(range(worker_id, self._fetch_config.cpu_count, num_workers)))
            if self._is_batch_needed()
            else 1
        )

    def _is_batch_needed(self) -> bool:
        return self._recent_task_ids[0] < self._consumed_before_id or self._is_stopping

    def _start_epoch(self, message: StartEpoch) -> None:
        self._fetcher, self._setup_error, self._is_exhausted = None, None, False
        join_job(message.journal_address)
        config, (worker_id, num_workers, _) = self._fetch_config, self._worker_config
        try:
            if message.base_seed is not None:
                self._context.replay_cursor = None  # a reused worker must behave like a new one
                torch_private.init_worker_state(worker_id, num_workers, message.base_seed, config.dataset)
                if config.worker_init_fn is not None:
                    config.worker_init_fn(worker_id)
            fetcher = BatchFetcher(config, self._context)
        except Exception:
            self._setup_error = self._wrap_current_exception()
            return
        with self._condition:
            self._fetcher = fetcher
            for indices in self._queued_indices:
                self._schedule_file_reads(indices)

    def _schedule_file_reads(self, indices: Sequence[Index] | ExceptionWrapper) -> None:
        if (fetcher := self._fetcher) and not isinstance(indices, ExceptionWrapper):
            fetcher.batch_prefetcher.enqueue_batch(indices)

    def _receive_messages(self) -> None:
        """Drains the socket on the listener thread, so that the main process never blocks on a send."""
        try:
            while not isinstance(message := self._channel.receive()[0], StopWorker):
                if isinstance(message, FreeBlocks):
                    self._allocator.reclaim_blocks(message)
                else:
                    self._handle_message(TaskRequest(*message) if type(message) is tuple else message)
        except (EOFError, OSError):
            message = None
        with self._condition:
            self._is_stopping = True
            self._message_queue.put(None)
            self._condition.notify()
        if message is None:  # the main process has died, so nothing else would kill a hung worker
            time.sleep(_ORPHAN_GRACE_SECONDS)
            os._exit(0)

    def _handle_message(self, message: StartEpoch | TaskRequest | AckResults | CancelTasks) -> None:
        with self._condition:
            self._consumed_before_id = message.consumed_before_id
            if isinstance(message, TaskRequest):
                try:
                    indices = serialization.deserialize(message.serialized_indices)
                except Exception:
                    indices = self._wrap_current_exception()
                self._queued_indices.append(indices)
                self._schedule_file_reads(indices)
            if isinstance(message, StartEpoch | TaskRequest):
                self._message_queue.put(message)
            elif isinstance(message, CancelTasks):
                self._cancelled_before_id = message.consumed_before_id
            self._condition.notify()

    @mark_profile_root(LoadingPhase.SENDING)
    def _serialize_result(
        self, outcome: TaskOutcome, value: Any
    ) -> tuple[TaskOutcome, bytes, list[SharedMemoryBlock]]:
        self._context.current_row[0] = NO_ROW
        self._context.profiler.start_next_phase()
        try:
            payload, blocks = serialization.serialize(value, self._allocator)
            if len(payload) > _MAX_SOCKET_BUFFER_BYTES // self._worker_config.prefetch_factor:
                # A full socket buffer would block this worker from prefetching.
                blocks.append(self._allocator.allocate_block(len(payload)))
                blocks[-1].as_array().data[:] = payload
                payload = b""
        except Exception as error:
            if outcome == "error":  # the exception's class cannot be pickled
                bases = value.exc_type.__mro__
                value.exc_type = next(base for base in bases if base.__module__ == "builtins")
            else:
                field_path = serialization.find_unpicklable_path(value, str(error))
                error.add_note(f"batch{field_path} cannot be pickled, so a worker cannot send it")
                outcome, value = "error", self._wrap_current_exception()
            payload, blocks = serialization.serialize(value)
        return outcome, payload, blocks

    def _send_result(
        self, task_id: int, outcome: TaskOutcome, payload: bytes, blocks: list[SharedMemoryBlock]
    ) -> None:
        allocator, context, counters = self._allocator, self._context, None
        for block in blocks:
            allocator.mark_leased(block)
        self._result_count += 1
        context.events += filter(
            None, [context.profiler.stop(), self._memory_monitor.measure_growth(self._result_count)]
        )
        if self._result_count % _BATCHES_BETWEEN_TRIMS == 0:
            allocator.trim_memory()  # must precede the send, after which another worker may own the arena
        if context.counters:
            counters, context.counters = context.counters, FetchCounters()
        segments = allocator.drain_new_segments()
        message = ResultMessage(
            result=TaskResult(
                task_id, outcome, payload, self._timer.stop(), context.drain_events(), counters
            ),
            locations=[block.location for block in blocks],
            in_use_locations=[block.location for block in blocks if block.is_in_use],
            new_segment_ids=list(segments),
            dropped_segment_ids=allocator.drop_retired_segments(),
            fallbacks=fallback.drain_unreported(),
        )
        self._channel.send(message.to_tuple(), [segment.descriptor for segment in segments.values()])
        self._recent_task_ids.append(task_id)

    def _wrap_current_exception(self) -> ExceptionWrapper:
        return ExceptionWrapper(where=f"in DataLoader worker process {self._worker_config.worker_id}")
