"""Saves, restores and seeds the global RNGs of Python, NumPy and torch."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info


class RngStates(NamedTuple):
    """The states of the three global RNGs, in a form that supports `==`."""

    python_state: tuple[Any, ...]
    numpy_state: bytes
    torch_state: bytearray

    @classmethod
    def from_global_rngs(cls) -> "RngStates":
        torch_state = bytearray(torch.default_generator.get_state().numpy())
        return cls(random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), torch_state)

    def restore(self) -> None:
        random.setstate(self.python_state)
        np.random.set_state(pickle.loads(self.numpy_state))
        torch.default_generator.set_state(torch.frombuffer(self.torch_state, dtype=torch.uint8))


def _get_global_states() -> tuple[Any, ...]:
    """Returns the RNG states faster than `RngStates.from_global_rngs`, but not in comparable form."""
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def _set_global_states(states: tuple[Any, ...]) -> None:
    python_state, numpy_state, torch_state = states
    # NumPy reads the key element by element, which is much faster from a list.
    if numpy_state["bit_generator"] == "MT19937":
        numpy_state = {
            **numpy_state,
            "state": {**numpy_state["state"], "key": numpy_state["state"]["key"].tolist()},
        }
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.default_generator.set_state(torch_state)


def seed_global_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 0])  # the 0 makes the sequence differ from Python's
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too


@contextlib.contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seeds the global RNGs for one batch. In the main process, restores their previous states on exit."""
    saved_states = None if get_worker_info() else _get_global_states()
    seed_global_rngs(seed)
    try:
        yield
    finally:
        if saved_states:
            _set_global_states(saved_states)


class IsolatedRngs:
    """A context in which the global RNGs continue from `states`. On exit, the outer states are restored."""

    def __init__(self) -> None:
        self.states: tuple[Any, ...] | int = _get_global_states()  # an int is an initial seed

    def __enter__(self) -> None:
        self._outer_states = _get_global_states()
        if isinstance(self.states, int):
            seed_global_rngs(self.states)
        else:
            _set_global_states(self.states)

    def __exit__(self, *exc_info: object) -> None:
        self.states = _get_global_states()
        _set_global_states(self._outer_states)
