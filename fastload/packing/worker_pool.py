"""Encodes records in forked workers and yields them in order, with concurrency bounded by memory limits."""

import contextlib
import gc
import multiprocessing
import pickle
import signal
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from fastload.packing import memory_limits
from fastload.packing.inherited_descriptors import DescriptorIsolator
from fastload.packing.record_encoder import EncodedSample
from fastload.system import fallback
from fastload.system.open_descriptors import InheritedDescriptor, list_open_descriptors
from fastload.system.rng_state import use_seed

MAX_CHUNK_SAMPLES, MAX_CHUNK_BYTES = 16, 1 << 20  # limits on one message from a worker
_TASKS_PER_WORKER = 2  # keeps a worker busy between tasks
_SIZE_DECAY_FACTOR = 0.9  # applied to the maximum sample size after each chunk
_POLL_SECONDS, _EXIT_TIMEOUT_SECONDS = 0.1, 1

# Yields the samples at the given indices, in chunks.
ChunkReader = Callable[[range], Iterator[list[EncodedSample]]]


class _ForkUnsafeError(Exception):
    """Raised if the dataset needs a resource of the parent process, so workers cannot read it."""


class _PackWorkerChannel:
    """Sends pickles over a socket. Unlike multiprocessing's Connection, it does not copy large records."""

    def __init__(self, endpoint: socket.socket) -> None:
        # With a one-byte buffer, unread data stays in the socket, where `poll` detects it.
        self._socket, self._reader = endpoint, endpoint.makefile("rb", buffering=1)

    def send(self, message: object) -> None:
        with self._socket.makefile("wb") as writer:
            pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)

    def poll(self, timeout_seconds: float) -> bool:
        return bool(wait([self._socket], timeout_seconds))

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def _run_worker_loop(
    channel: _PackWorkerChannel,
    read_chunks: ChunkReader,
    isolator: DescriptorIsolator,
    inherited_descriptors: list[InheritedDescriptor],
) -> None:
    try:
        isolator.replace_descriptors(inherited_descriptors)
    except OSError as error:
        channel.send(_ForkUnsafeError(f"a worker cannot reopen an inherited file: {error}"))
        return
    while True:
        task_bytes = 0
        for chunk in read_chunks(channel.receive()):
            channel.send(
                _ForkUnsafeError("it reads an open file") if isolator.has_file_offset_changed() else chunk
            )
            task_bytes += sum(len(sample.record or b"") + sample.pixel_bytes for sample in chunk)
            chunk.clear()  # free it before the next chunk is encoded
        memory_limits.trim_heap(task_bytes)


class _PackWorker:
    def __init__(self, worker_id: int, read_chunks: ChunkReader, isolator: DescriptorIsolator) -> None:
        self._isolator, inherited = isolator, list_open_descriptors()
        self._channel, worker_channel = map(_PackWorkerChannel, socket.socketpair())

        def run_worker() -> None:
            self._channel.close()
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates the worker
            torch.set_num_threads(1)
            gc.freeze()  # collecting the parent's objects would copy their pages
            # These errors mean that the parent has closed the channel.
            with use_seed(worker_id), contextlib.suppress(EOFError, ConnectionError):
                _run_worker_loop(worker_channel, read_chunks, isolator, inherited)

        self._process = multiprocessing.get_context("fork").Process(
            target=run_worker, name="fastload-pack", daemon=True
        )
        with contextlib.closing(worker_channel):
            self._process.start()

    def send_task(self, indices: range) -> None:
        with contextlib.suppress(ConnectionError):  # `receive_chunk` reports a worker that has exited
            self._channel.send(indices)

    def receive_chunk(self) -> list[EncodedSample]:
        result: list[EncodedSample] | _ForkUnsafeError | None = None
        is_ready = has_exited = False
        while not (is_ready or has_exited):
            has_exited = not self._process.is_alive()  # its subprocess may keep the channel open
            is_ready = self._channel.poll(_POLL_SECONDS)
            if self._isolator.has_socket_activity():
                raise _ForkUnsafeError("it uses an open pipe or socket")
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):  # it exited mid-message
            result = self._channel.receive() if is_ready else None
        if result is None:
            self._process.join(_EXIT_TIMEOUT_SECONDS)
            raise RuntimeError(
                f"A pack worker exited with exit code {self._process.exitcode} while reading the dataset. "
                "Pass workers=1 to read it in the main process."
            )
        if isinstance(result, _ForkUnsafeError):
            raise result
        return result

    def close_channel(self) -> None:
        self._channel.close()

    def join_or_kill(self, timeout_seconds: float) -> None:
        self._process.join(timeout_seconds)
        self._process.kill()
        self._process.join()
        self._process.close()


class _SampleSizeEstimate(NamedTuple):
    """Limits task size and concurrency by recent sample sizes. Both start at 1, before any size is known."""

    record_bytes: float = 1
    pixel_bytes: float = 1
    chunk_count: int = 0

    def merge_chunk(self, chunk: list[EncodedSample]) -> "_SampleSizeEstimate":
        return _SampleSizeEstimate(
            max(1, _SIZE_DECAY_FACTOR * self.record_bytes, *(len(sample.record or b"") for sample in chunk)),
            max(1, _SIZE_DECAY_FACTOR * self.pixel_bytes, *(sample.pixel_bytes for sample in chunk)),
            self.chunk_count + 1,
        )

    def get_samples_per_task(self) -> int:
        return max(1, int(min(self.chunk_count, MAX_CHUNK_SAMPLES, MAX_CHUNK_BYTES / self.record_bytes)))

    def get_active_worker_count(self, max_workers: int) -> int:
        record_limit = memory_limits.MAX_INFLIGHT_RECORD_BYTES / (
            self.record_bytes * self.get_samples_per_task()
        )
        pixel_limit = memory_limits.get_pixel_budget_bytes(max_workers) / self.pixel_bytes
        return max(1, int(min(max_workers, self.chunk_count + 1, record_limit, pixel_limit)))


def encode_in_workers(
    read_chunks: ChunkReader, sample_count: int, max_workers: int
) -> Generator[list[EncodedSample], None, None]:
    """Yields `sample_count` samples in chunks. Stops early if a worker uses an inherited descriptor."""
    workers: list[_PackWorker] = []
    tasks: deque[tuple[_PackWorker, int]] = deque()  # (worker, stop index)
    isolator, estimate, sent_count, received_count = DescriptorIsolator(), _SampleSizeEstimate(), 0, 0
    try:
        while received_count < sample_count:
            active_count = estimate.get_active_worker_count(max_workers)
            while sent_count < sample_count and len(tasks) < _TASKS_PER_WORKER * active_count:
                if len(workers) < active_count:
                    workers.append(_PackWorker(len(workers), read_chunks, isolator))
                worker = min(workers[:active_count], key=[task_worker for task_worker, _ in tasks].count)
                indices = range(sent_count, min(sample_count, sent_count + estimate.get_samples_per_task()))
                worker.send_task(indices)
                tasks.append((worker, sent_count := indices.stop))
            chunk = tasks[0][0].receive_chunk()
            estimate, received_count = estimate.merge_chunk(chunk), received_count + len(chunk)
            if received_count == tasks[0][1]:
                tasks.popleft()
            yield chunk
            chunk.clear()  # free it before the next chunk arrives
    except _ForkUnsafeError as error:
        fallback.logger.info(
            "Reading the dataset in one process from sample %d, since %s", received_count, error
        )
    finally:
        for worker in workers:
            worker.close_channel()
        for worker in workers:
            # An idle worker gets time to flush its output.
            worker.join_or_kill(0 if tasks else _EXIT_TIMEOUT_SECONDS)
        isolator.close()
