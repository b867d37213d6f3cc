"""Sends pickled messages and file descriptors over a socket between the main process and a worker."""

import contextlib
import os
import pickle
import socket
import struct
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

from fastload.system.process_state import register_after_fork
from fastload.system.thread_pool import try_start_thread

_LENGTH_HEADER = struct.Struct("<Q")
_MAX_DESCRIPTORS = 250  # Linux allows 253 per message
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_open_channels: "weakref.WeakSet[MessageChannel]" = weakref.WeakSet()


class MessageChannel:
    """Sends and receives messages at one end of the socket."""

    def __init__(self, endpoint: socket.socket) -> None:
        endpoint.setblocking(True)  # overrides socket.setdefaulttimeout()
        self._socket = endpoint
        self._send_queue: deque[memoryview] = deque()
        self._send_queue_lock = threading.Lock()
        _open_channels.add(self)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        if unsent := self._send_partial(_encode_frame(message), descriptors, 0):
            self._socket.sendall(unsent, _NO_SIGPIPE)

    def send_nonblocking(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Sends `message` without blocking. A thread sends whatever does not fit in the socket buffer.

        Only the first message on a channel may have `descriptors`.
        """
        unsent = memoryview(frame := _encode_frame(message))
        with self._send_queue_lock:
            if self._send_queue:
                self._send_queue.append(unsent)
                return
            with contextlib.suppress(BlockingIOError):
                unsent = self._send_partial(frame, descriptors, socket.MSG_DONTWAIT)
            if not unsent:
                return
            self._send_queue.append(unsent)
        if not try_start_thread(self._flush_send_queue, "fastload-sender"):
            self._flush_send_queue()  # blocks until the worker's listener thread has read the message

    def _send_partial(self, frame: bytes, descriptors: Sequence[int], flags: int) -> memoryview:
        """Calls `sendmsg` once, and returns the unsent part of `frame`."""
        ancillary_data = (
            [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        )
        return memoryview(frame)[self._socket.sendmsg([frame], ancillary_data, flags | _NO_SIGPIPE) :]

    def _flush_send_queue(self) -> None:
        with contextlib.suppress(OSError):  # `receive` reports that the peer has exited
            while True:
                self._socket.sendall(self._send_queue[0], _NO_SIGPIPE)
                with self._send_queue_lock:
                    self._send_queue.popleft()
                    if not self._send_queue:
                        return

    def receive(self) -> tuple[Any, list[int]]:
        """Returns the next message and its descriptors. Raises EOFError if the peer has disconnected."""
        header_prefix, descriptors, flags, _ = socket.recv_fds(
            self._socket, _LENGTH_HEADER.size, _MAX_DESCRIPTORS
        )
        if flags & socket.MSG_CTRUNC:
            raise RuntimeError(
                "Too many open files. Communication with the workers is no longer possible. "
                "Raise the limit with `ulimit -n`; set_sharing_strategy has no effect on fastload."
            )
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (length,) = _LENGTH_HEADER.unpack(
            header_prefix + self._read_exactly(_LENGTH_HEADER.size - len(header_prefix))
        )
        return pickle.loads(self._read_exactly(length)), descriptors

    def shutdown(self, last_message: object) -> None:
        """Tries to send `last_message` without blocking, then wakes any thread blocked on either end."""
        with contextlib.suppress(OSError):
            if not self._send_queue:
                self._send_partial(_encode_frame(last_message), (), socket.MSG_DONTWAIT)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read_exactly(self, byte_count: int) -> bytearray:
        data = bytearray(byte_count)
        unfilled = memoryview(data)
        while unfilled:
            received_count = self._socket.recv_into(unfilled)
            if not received_count:
                raise EOFError
            unfilled = unfilled[received_count:]
        return data


def _encode_frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH_HEADER.pack(len(body)) + body


def _close_inherited_channels() -> None:
    # A worker detects its parent's death by end-of-file, which an inherited copy of the socket would delay.
    for channel in list(_open_channels):
        channel.close()


register_after_fork(_close_inherited_channels)
