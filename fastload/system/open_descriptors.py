"""Lists the descriptors that a forked process inherits, and detects its reads from them.

This works on descriptors, since a handle may be anywhere: in a global, in a closure, or inside a C library.
"""

import contextlib
import os
import stat
import time
from typing import NamedTuple

from fastload.system.file_io import fcntl

_MAX_CHECK_TIME_FRACTION = 0.005


class InheritedDescriptor(NamedTuple):
    fd: int
    file_stat: os.stat_result
    offset: int | None  # None for a pipe or a socket
    flags: int  # the access mode and O_APPEND


def list_open_descriptors() -> list[InheritedDescriptor]:
    """Lists the descriptors that a worker must not share. Excludes stdout, stderr and write-only files."""
    descriptors = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # already closed, like listdir's own descriptor
            file_stat = os.fstat(fd)
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if stat.S_ISFIFO(file_stat.st_mode) or stat.S_ISSOCK(file_stat.st_mode):
                descriptors.append(InheritedDescriptor(fd, file_stat, None, flags))
            is_file = stat.S_ISREG(file_stat.st_mode) or stat.S_ISBLK(file_stat.st_mode)
            if is_file and flags & os.O_ACCMODE != os.O_WRONLY:
                descriptors.append(InheritedDescriptor(fd, file_stat, os.lseek(fd, 0, os.SEEK_CUR), flags))
    output_stats = [descriptor.file_stat for descriptor in descriptors if descriptor.fd in (1, 2)]
    return [
        descriptor
        for descriptor in descriptors
        if not any(os.path.samestat(descriptor.file_stat, other) for other in output_stats)
    ]


class SharedOffsetDetector:
    """Detects that a forked worker reads a file that was open for reading when this object was created.

    Such a read moves the offset in the parent too. Only a move between `start_check` and `finish_check`
    counts, so the parent must do nothing but wait for its workers between those calls.
    """

    def __init__(self) -> None:
        self._files: list[InheritedDescriptor] = []
        with contextlib.suppress(OSError):  # no /proc
            descriptors = list_open_descriptors() if fcntl else []
            self._files = [
                file for file in descriptors if file.offset is not None and file.flags == os.O_RDONLY
            ]
        self._start_offsets: dict[int, int] = {}
        self._next_check_time = 0.0

    def start_check(self) -> None:
        """Records the offsets, unless the last check was too recent for its cost."""
        if self._files and (start := time.monotonic()) >= self._next_check_time:
            self._start_offsets = self._read_offsets()
            self._next_check_time = start + 2 * (time.monotonic() - start) / _MAX_CHECK_TIME_FRACTION

    def finish_check(self) -> str | None:
        """Returns the path of a file whose offset has moved since `start_check`, at most once."""
        if not self._start_offsets:
            return None
        start_offsets, self._start_offsets, offsets = self._start_offsets, {}, self._read_offsets()
        for fd, file_stat, *_ in self._files if offsets != start_offsets else ():
            with contextlib.suppress(OSError, KeyError):  # closed since it was listed
                if offsets[fd] != start_offsets[fd] and os.path.samestat(os.fstat(fd), file_stat):
                    self._files = []
                    return os.readlink(f"/proc/self/fd/{fd}")
        return None

    def _read_offsets(self) -> dict[int, int]:
        offsets = {}
        for file in self._files:
            with contextlib.suppress(OSError):
                offsets[file.fd] = os.lseek(file.fd, 0, os.SEEK_CUR)
        return offsets
