"""Isolates a forked worker from its parent's files, pipes and sockets, and detects any use of them.

A fork shares file offsets and connections, so two readers would get each other's bytes.
"""

import os
import socket
from multiprocessing.connection import wait

from fastload.system.open_descriptors import InheritedDescriptor


class DescriptorIsolator:
    """Replaces inherited descriptors in workers. The parent must create it before forking."""

    def __init__(self) -> None:
        self._dummy_socket, self._peer_socket = socket.socketpair()
        self._peer_socket.send(b"\0")  # makes a worker's read detectable, as well as a write
        self._initial_offsets: dict[int, int] = {}

    def replace_descriptors(self, descriptors: list[InheritedDescriptor]) -> None:
        """In a worker, reopens each file, and replaces each pipe and socket with a dummy socket."""
        for fd, file_stat, offset, flags in descriptors:
            try:
                if not os.path.samestat(os.fstat(fd), file_stat):
                    continue
            except OSError:  # closed since it was listed
                continue
            if offset is None:
                if fd not in (self._dummy_socket.fileno(), self._peer_socket.fileno()):
                    os.dup2(self._dummy_socket.fileno(), fd, inheritable=False)
                continue
            reopened_fd = os.open(f"/proc/self/fd/{fd}", flags)
            self._initial_offsets[reopened_fd] = os.lseek(reopened_fd, offset, os.SEEK_SET)
            os.dup2(reopened_fd, fd, inheritable=False)

    def has_file_offset_changed(self) -> bool:
        """In a worker, returns whether a reopened file's offset moved. `pread`, as in SQLite, moves none."""
        return any(
            os.lseek(reopened_fd, 0, os.SEEK_CUR) != offset
            for reopened_fd, offset in self._initial_offsets.items()
        )

    def has_socket_activity(self) -> bool:
        """In the parent, returns whether a worker used the dummy socket. That worker may block forever."""
        return wait([self._dummy_socket, self._peer_socket], timeout=0) != [self._dummy_socket]

    def close(self) -> None:
        self._dummy_socket.close()
        self._peer_socket.close()
