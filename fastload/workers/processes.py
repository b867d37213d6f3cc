"""Starts and stops worker processes."""

import contextlib
import multiprocessing.forkserver
import multiprocessing.process
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fastload.workers.serialization import find_unpicklable_path

_EXIT_GRACE_SECONDS = 5.0
_SIGNAL_TIMEOUT_SECONDS = 1.0


def start_process(
    mp_context: Any, target: Callable[..., None], endpoint: Any, config: Any, *args: Any
) -> BaseProcess:
    if mp_context.get_start_method() == "forkserver":
        _preload_forkserver(mp_context)
    process: BaseProcess = mp_context.Process(target=target, args=(endpoint, config, *args), daemon=True)
    try:
        process.start()
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        if field_path := find_unpicklable_path(config, str(error))[1:]:
            error.add_note(f"{field_path} cannot be pickled, so it cannot be sent to a worker")
        warnings.warn(
            "Got pickle error when attempting to start a worker Process. With the "
            f"{mp_context.get_start_method()!r} start method, dataset, collate_fn and worker_init_fn must "
            "be picklable. multiprocessing_context='fork' does not require that.",
            stacklevel=2,
        )
        raise
    return process


def _preload_forkserver(mp_context: Any) -> None:
    """Makes the fork server import torch once, instead of every worker importing it in every epoch."""
    preloaded_modules = getattr(multiprocessing.forkserver._forkserver, "_preload_modules", ["__main__"])
    additional_modules = [
        name for name in ("fastload", "torchvision") if name in sys.modules and name not in preloaded_modules
    ]
    mp_context.set_forkserver_preload([*preloaded_modules, *additional_modules])


def describe_exit(process: BaseProcess) -> str:
    """Describes how `process` died. Includes both of torch's phrases, since scripts match either one."""
    process.join(1.0)
    message = f"DataLoader worker (pid(s) {process.pid}) exited unexpectedly"
    exit_code = process.exitcode
    if exit_code is None:
        return message
    if exit_code >= 0:
        return f"{message} with exit code {exit_code}."
    name = {member.value: member.name for member in signal.Signals}.get(-exit_code, "no name")
    signal_description = f"is killed by signal: {signal.strsignal(-exit_code)} ({name}, {-exit_code})"
    message = f"DataLoader worker (pid {process.pid}) {signal_description}. {message}."
    if exit_code not in (-signal.SIGKILL, -signal.SIGBUS):
        return message
    advice = "check `dmesg`, and lower num_workers or prefetch_factor"
    return f"{message} It may have run out of memory: {advice}."


def remove_from_active_children(process: BaseProcess) -> None:
    """Removes an idle worker from `active_children()`, since a script may join all of those."""
    getattr(multiprocessing.process, "_children", set()).discard(process)


def join_or_kill(processes: Sequence[BaseProcess], use_grace_period: bool) -> None:
    """Waits for `processes` to exit and release their pipes and locks, escalating to SIGTERM and SIGKILL."""
    deadline = time.monotonic() + (_EXIT_GRACE_SECONDS if use_grace_period else 0)
    for stop_process in (BaseProcess.terminate, BaseProcess.kill, None):
        for process in processes:
            with contextlib.suppress(ValueError):  # user code closed the Process object
                process.join(max(0.0, deadline - time.monotonic()))
                if stop_process and process.exitcode is None:
                    stop_process(process)
        deadline = time.monotonic() + _SIGNAL_TIMEOUT_SECONDS


def has_file_lock(process: BaseProcess) -> bool:
    """Returns whether `process` holds a file lock. Always False outside Linux.

    A spawned worker imports the main script, which may acquire one.
    """
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{process.pid}/fdinfo").iterdir():
            with contextlib.suppress(OSError):
                if "\nlock:" in entry.read_text():
                    return True
    return False
