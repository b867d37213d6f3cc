"""Detects whether a decoder emits a warning, without suppressing or changing the warning."""

import warnings
from pathlib import Path
from typing import Any, Self, cast

from fastload.system import fallback


def _read_write_syscall_count() -> bytes:
    """Returns this thread's count of write system calls, which detects warnings that C libraries print."""
    with fallback.suppress_and_log("reading syscw from /proc/thread-self/io"):
        return Path("/proc/thread-self/io").read_bytes().split(b"syscw:")[1].split()[0]
    return b""


class WarningDetector:
    """A warning filter that matches nothing and records that it was consulted.

    `warnings.catch_warnings` is unsuitable, because it makes already shown warnings appear again.
    """

    has_warned = False

    def match(self, message: str) -> bool:
        self.has_warned = True
        return False

    def __enter__(self) -> Self:
        self._initial_write_count = _read_write_syscall_count()
        self._filter = ("default", self, Warning, None, 0)
        self._filters = cast(list[Any], warnings.filters)
        self._filters.insert(0, self._filter)
        return self

    def __exit__(self, *exception: object) -> None:
        self._filters[:] = [entry for entry in self._filters if entry is not self._filter]
        self.has_warned |= _read_write_syscall_count() != self._initial_write_count
