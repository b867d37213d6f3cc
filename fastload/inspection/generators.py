"""Finds and inspects the random generators that a dataset owns. No DataLoader reseeds those."""

import io
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastload.inspection.object_graph import ObjectsByPath, get_user_class_members

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SEARCH_CHUNK_WORDS, _MAX_SEARCH_WORDS = 1 << 16, 1 << 24


def find_dataset_generators(objects_by_path: ObjectsByPath) -> ObjectsByPath:
    """Returns the CPU random generators in `objects_by_path` and in their user-defined classes.

    It excludes the global RNGs, which are seeded per worker, and SystemRandom, which has no state.
    """
    global_rng_methods = (random.random, np.random.rand)
    global_rngs = [
        torch.default_generator,
        *(getattr(function, "__self__", None) for function in global_rng_methods),
    ]
    return {
        path: value
        for path, value in {**objects_by_path, **get_user_class_members(objects_by_path)}.items()
        if issubclass(type(value), _GENERATOR_TYPES)
        and not isinstance(value, random.SystemRandom)
        and not any(value is global_rng for global_rng in global_rngs)
        and str(getattr(value, "device", "cpu")) == "cpu"
    }


def get_state(generator: Any) -> Any:
    """Returns the state of a Python, NumPy or torch `generator`, in the form that `set_state` accepts."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def serialize_generator_state(generator: Any) -> bytes:
    """Returns the state of `generator` as bytes, which are equal for equal states."""
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # disables the memo, so that object identity does not affect the bytes
    pickler.dump(state)
    return file.getvalue()


def _copy_mersenne_twister(generator: Any) -> np.random.MT19937 | None:
    """Returns a copy of the MT19937 in a `random.Random` or `np.random.RandomState`, otherwise None."""
    if isinstance(generator, random.Random):
        *key, position = generator.getstate()[1]
        state: Any = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(False)
    else:
        return None
    if state["bit_generator"] != "MT19937":
        return None
    twister = np.random.MT19937(0)
    twister.state = state
    return twister


def create_reseed_detector(generator: Any) -> Callable[[], bool]:
    """Returns a function that tests whether `generator` has since been reseeded, not merely advanced."""
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
        return lambda: generator.initial_seed() != seed
    if (initial_twister := _copy_mersenne_twister(generator)) is None:
        return lambda: False  # an np.random.Generator is replaced, not reseeded in place

    def is_reseeded() -> bool:
        current_twister: Any = _copy_mersenne_twister(generator)
        next_output = current_twister.random_raw(2).tobytes()
        output_chunks = (
            initial_twister.random_raw(_SEARCH_CHUNK_WORDS).tobytes()
            for _ in range(_MAX_SEARCH_WORDS // _SEARCH_CHUNK_WORDS)
        )
        return not any(next_output in chunk for chunk in output_chunks)

    return is_reseeded
