"""Keeps process-wide state valid across `fork()`. This module installs the package's only at-fork hook.

Handlers run in the order that `os.register_at_fork` defines: those before a fork in reverse order of
registration, and those in the child in order of registration. An exception in one does not skip the others.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")

# A fork waits for this lock, so a child never inherits a partial update that was made under it.
FORK_LOCK = threading.RLock()
_before_fork_handlers: list[Callable[[], object]] = []
_child_handlers: list[Callable[[], object]] = []


class ProcessLocal(Generic[Value]):
    """Holds one value per process, which `factory` creates on first use.

    A forked child keeps a reference to the parent's value but never uses it. An inherited lock may be held,
    and finalizing an inherited connection or CUDA stream is unsafe.
    """

    def __init__(self, factory: Callable[[], Value]) -> None:
        self._factory = factory
        self._values_by_pid: dict[int, Value] = {}

    def get(self) -> Value:
        """Returns the current process's value. Concurrent first calls all get the same object."""
        if (pid := os.getpid()) not in self._values_by_pid:
            self._values_by_pid.setdefault(pid, self._factory())
        return self._values_by_pid[pid]


def register_before_fork(handler: Callable[[], object]) -> None:
    """Calls `handler` on the forking thread before every fork."""
    _before_fork_handlers.append(handler)


def register_after_fork(handler: Callable[[], object]) -> None:
    """Calls `handler` in the child process after every fork."""
    _child_handlers.append(handler)


def _run_handlers(handlers: list[Callable[[], object]]) -> None:
    with contextlib.ExitStack() as stack:  # it runs every callback, even after one raises
        for handler in reversed(handlers):
            stack.callback(handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run_handlers([*reversed(_before_fork_handlers), FORK_LOCK.acquire]),
        # Not a Python function: a SIGINT that arrived during the fork would raise in it and skip the release.
        after_in_parent=FORK_LOCK.release,
        after_in_child=lambda: _run_handlers([FORK_LOCK.release, *_child_handlers]),
    )
