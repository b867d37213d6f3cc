"""The hook that `fastload bench --script` installs in the script and its subprocesses.

The first process to start iterating a DataLoader runs the benchmark, and writes its exit status to a
directory that the command polls. No process returns to the script, so it cannot train or save anything.
"""

import atexit
import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torch.utils.data import DataLoader, get_worker_info

from fastload.integrations.script_benchmark import run_benchmark
from fastload.samplers.block_shuffle import can_shuffle
from fastload.samplers.wrappers import get_index_sampler
from fastload.system import patch_registry
from fastload.system.monkeypatch import AttributePatch


def _select_training_loader(
    created_loaders: list[DataLoader[Any]], iterated_loader: DataLoader[Any]
) -> DataLoader[Any]:
    """Returns the most likely training loader, as the script created it before any framework wrapped it."""
    for loader in created_loaders:
        if can_shuffle(get_index_sampler(loader), loader.dataset):
            return loader
    return next(
        (loader for loader in created_loaders if loader.dataset is iterated_loader.dataset), iterated_loader
    )


def _get_creation_location() -> str:
    """Returns the file and line that instantiated the loader, skipping base class constructors."""
    # Only the call stack has this location. It is printed, and does not affect control flow.
    frames = (
        frame for frame in inspect.stack(0)[1:] if frame.function not in ("__init__", "init_and_record")
    )
    frame = next(frames)
    return f"{frame.filename}:{frame.lineno}"


def _is_in_sanity_check() -> bool:
    """Returns whether Lightning is running its validation sanity check, before the training loader exists."""
    # There is no public API: `Trainer.sanity_checking` needs the Trainer, but the script is unmodified,
    # the hook receives only the DataLoader, and Lightning keeps no global reference to the running Trainer.
    return any(frame.function == "_run_sanity_check" for frame in inspect.stack(0))


def _wait_for_command_exit(status_directory: Path, command_pid: int) -> NoReturn:
    """Waits for the command to exit, then kills this process group.

    The command cannot do so itself, since torchrun's ranks are outside the script's process group.
    """
    with contextlib.suppress(ProcessLookupError):
        while status_directory.exists():
            os.kill(command_pid, 0)
            time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def install_benchmark_hook(status_directory: str, command_pid: int, **settings: Any) -> None:
    """Patches torch to run the benchmark at the first iteration, or at exit if no loader is iterated.

    It does not run at construction, since the script may set the dataset's transform later.
    """
    created_loaders: list[DataLoader[Any]] = []
    creation_locations: dict[int, str] = {}  # keyed by id, since a subclass may not be hashable
    # The patch may still run after it is released, if another library has wrapped it.
    is_benchmarking = False

    def wrap_loader_init(original_init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original_init)  # frameworks read its signature
        def init_and_record(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            original_init(loader, *args, **kwargs)
            created_loaders.append(loader)
            creation_locations[id(loader)] = _get_creation_location()

        return init_and_record

    def wrap_iterator_init(original_init: Callable[..., None]) -> Callable[..., None]:
        def intercept_iteration(iterator: object, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            if not is_benchmarking and get_worker_info() is None and not _is_in_sanity_check():
                benchmark_and_exit(loader)
            original_init(iterator, loader, *args, **kwargs)

        return intercept_iteration

    def benchmark_and_exit(iterated_loader: DataLoader[Any]) -> NoReturn:
        nonlocal is_benchmarking
        is_benchmarking = True
        patch_registry.BENCHMARK_PATCHES.release()
        os.environ.pop("FASTLOAD_BENCH", None)  # the benchmark's workers must not install this hook
        try:
            Path(status_directory, "benchmark.lock").touch(exist_ok=False)
        except OSError:  # another rank is running the benchmark
            _wait_for_command_exit(Path(status_directory), command_pid)
        status = 1
        try:
            training_loader = _select_training_loader(created_loaders, iterated_loader)
            status = run_benchmark(training_loader, creation_locations.get(id(training_loader)), **settings)
        except Exception:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            Path(status_directory, "status").symlink_to(str(status))  # a symlink is created atomically
            _wait_for_command_exit(Path(status_directory), command_pid)

    def benchmark_at_exit() -> None:
        has_crashed = hasattr(sys, "last_value")
        if created_loaders and os.getppid() == command_pid and not has_crashed:
            benchmark_and_exit(created_loaders[0])

    patch_registry.BENCHMARK_PATCHES.register_replacement(
        "torch.utils.data:DataLoader.__init__", AttributePatch, wrap_loader_init
    )
    # Patching the base iterator also intercepts subclasses that have a custom iterator.
    patch_registry.BENCHMARK_PATCHES.register_replacement(
        patch_registry.ITERATOR_INIT_TARGET, AttributePatch, wrap_iterator_init
    )
    patch_registry.BENCHMARK_PATCHES.acquire()
    # Run before threading shuts down, since Python 3.12 does not allow a fork after that.
    getattr(threading, "_register_atexit", atexit.register)(benchmark_at_exit)
