"""Lets the main process inspect or kill a worker that is not executing Python code.

A hung worker may hold the GIL, so this relies only on the kernel and on C signal handlers.
"""

import contextlib
import faulthandler
import io
import os
import signal
import socket
import sys
import time
from array import array
from collections.abc import Iterator, MutableSequence
from typing import cast

from fastload.fetch_context import NO_ROW
from fastload.system.file_io import fcntl, map_shared_file, read_at_offset
from fastload.system.resources import create_anonymous_file
from fastload.workers.channel import MessageChannel

_STACK_DUMP_SIGNAL = getattr(signal, "SIGURG", 0)  # ignored by default, so a starting worker survives it
_STACK_DUMP_TIMEOUT_SECONDS, _STACK_DUMP_POLL_SECONDS = 1.0, 0.1
_ROW_STRIDE = 16  # in 64-bit cells, so that no two workers write to one cache line


def _map_current_rows(descriptor: int, worker_count: int) -> MutableSequence[int]:
    cells = memoryview(map_shared_file(descriptor, 8 * _ROW_STRIDE * worker_count)).cast("q")
    return cast("MutableSequence[int]", cells[::_ROW_STRIDE])


class WorkerMonitor:
    """Monitors a pool's workers. The kernel kills them when this closes or the main process dies."""

    def __init__(self, worker_count: int) -> None:
        self._liveness_channels: list[MessageChannel] = []
        # The file holds the current rows, followed by stack dumps. Unlike a pipe, it never blocks a worker
        # if nothing reads it.
        self._status_file = io.FileIO(create_anonymous_file(), "r+")
        self._status_file.write(array("q", [NO_ROW]) * (_ROW_STRIDE * worker_count))
        # The row that each worker is fetching
        self.current_rows = _map_current_rows(self._status_file.fileno(), worker_count)

    @contextlib.contextmanager
    def open_worker_descriptors(self) -> Iterator[list[int]]:
        """Yields the descriptors that one worker must pass to `attach_worker`."""
        main_socket, worker_socket = socket.socketpair()
        self._liveness_channels.append(MessageChannel(main_socket))
        with worker_socket:
            yield [worker_socket.fileno(), self._status_file.fileno()]

    def get_stack_trace(self, pid: int) -> str:
        """Returns the stack trace of the main thread of the worker `pid`, innermost call first."""
        dump = b""
        with contextlib.suppress(OSError, ValueError):  # the pool has stopped
            descriptor = self._status_file.fileno()
            offset, deadline = os.fstat(descriptor).st_size, time.monotonic() + _STACK_DUMP_TIMEOUT_SECONDS
            os.kill(pid, _STACK_DUMP_SIGNAL)
            while time.monotonic() < deadline:
                time.sleep(_STACK_DUMP_POLL_SECONDS)
                previous_dump, dump = dump, read_at_offset(descriptor, 1 << 20, offset)
                if dump and dump == previous_dump:
                    break
        frames = dump.decode(errors="replace").strip().rpartition("\n\n")[2].splitlines()[1:]
        task_frame_indices = [index for index, frame in enumerate(frames) if frame.endswith(" in _run_task")]
        frame_count = task_frame_indices[0] if task_frame_indices else 20
        return "\n".join(frames[:frame_count]) or "  (the worker sent no stack trace)"

    def close(self) -> None:
        for channel in self._liveness_channels:
            channel.close()
        self._status_file.close()
        self.current_rows = list(self.current_rows)


def attach_worker(liveness_descriptor: int, status_descriptor: int, worker_id: int) -> MutableSequence[int]:
    """Sets up monitoring in the worker. Returns the shared cell in which to store the current row."""
    faulthandler.register(_STACK_DUMP_SIGNAL, status_descriptor, all_threads=True)
    if sys.platform == "linux" and fcntl:
        # No data is sent on this socket, so its only I/O event is the main process closing it.
        with contextlib.suppress(OSError):
            fcntl.fcntl(liveness_descriptor, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(liveness_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(
                liveness_descriptor,
                fcntl.F_SETFL,
                fcntl.fcntl(liveness_descriptor, fcntl.F_GETFL) | os.O_ASYNC,
            )
    return _map_current_rows(status_descriptor, worker_id + 1)[worker_id:]
