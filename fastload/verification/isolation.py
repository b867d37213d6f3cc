"""Runs library calls that the user's script would not have made, with no effect on the script.

The global random generators are shared by all threads, so saving and restoring them would rewind another
thread's sequence. Instead, the calling thread gets a private generator, and no global generator is modified.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastload.system import patch_registry
from fastload.system.monkeypatch import AttributePatch

_TORCH_RANDOM_FUNCTIONS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "poisson"}
    | {"bernoulli", "binomial", "multinomial", "_standard_gamma", "_sample_dirichlet", "uniform_", "normal_"}
    | {"random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
)


class UnsupportedRngError(Exception):
    """An isolated call used Python's or numpy's global generator, which no fast path does."""


class _IsolationState(threading.local):
    generator: torch.Generator | None = None  # replaces torch's default generator while isolated


_thread_state = _IsolationState()


def is_isolated() -> bool:
    """Returns whether the calling thread is inside `isolate_calls`."""
    return _thread_state.generator is not None


def get_rng_state() -> torch.Tensor:
    """Returns the state of the generator that torch's random functions use in the calling thread."""
    return (_thread_state.generator or torch.default_generator).get_state()


class _PrivateGeneratorMode(TorchFunctionMode):
    """Passes the thread's private generator to torch's random functions. A mode is thread-local."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in _TORCH_RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": _thread_state.generator}
        return function(*args, **kwargs)


class _IsolatedThreadPattern:
    """Replaces a warning filter's regular expression, and matches only in an isolated thread."""

    def match(self, message: str) -> bool:
        return is_isolated()


# `warnings.catch_warnings` would affect every thread, and make warnings that were shown once appear again.
_IGNORE_IN_ISOLATED_THREADS = ("ignore", _IsolatedThreadPattern(), Warning, None, 0)


@contextlib.contextmanager
def isolate_calls(rng_state: torch.Tensor | None = None, block_other_rngs: bool = False) -> Iterator[None]:
    """Gives the calling thread a private torch generator, and ignores its warnings.

    Args:
        rng_state: The private generator's initial state. The default is `get_rng_state()`.
        block_other_rngs: Whether using Python's or numpy's global generator raises `UnsupportedRngError`.
            Only a library that has not been verified yet needs this.
    """
    outer_generator, generator = _thread_state.generator, torch.Generator()
    generator.set_state(get_rng_state() if rng_state is None else rng_state)
    with contextlib.ExitStack() as stack:
        if outer_generator is None:
            stack.enter_context(_PrivateGeneratorMode())
            filters: Any = warnings.filters
            filters.insert(0, _IGNORE_IN_ISOLATED_THREADS)
            stack.callback(_remove_warning_filter, filters)
        if block_other_rngs:
            patch_registry.RANDOM_PATCHES.acquire()
            stack.callback(patch_registry.RANDOM_PATCHES.release)
        stack.callback(setattr, _thread_state, "generator", outer_generator)
        _thread_state.generator = generator
        yield


def _remove_warning_filter(filters: list[Any]) -> None:
    with contextlib.suppress(ValueError):  # another thread has reset the filters
        filters.remove(_IGNORE_IN_ISOLATED_THREADS)


def _block_when_isolated(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def call_unless_isolated(*args: Any, **kwargs: Any) -> Any:
        if is_isolated():
            raise UnsupportedRngError(f"the library calls {name}")
        return original(*args, **kwargs)

    return call_unless_isolated


for _target in patch_registry.RANDOM_PATCHES.targets:
    _replace = functools.partial(_block_when_isolated, _target.replace(":", "."))
    patch_registry.RANDOM_PATCHES.register_replacement(_target, AttributePatch, _replace)
