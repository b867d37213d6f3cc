"""Serializes and deserializes the state of a user's sampler or iterable dataset.

`torch.load(weights_only=True)` does not inspect these bytes, so deserializing them must not run untrusted
code.
"""

import io
import pickle
from typing import Any

import numpy as np
import torch

_PICKLE_PROTOCOL = 4
_NUMPY_ARRAY_GLOBALS = {"_reconstruct", "scalar"}
_ALLOWED_GLOBALS = {
    "builtins": {"bytearray", "complex", "dict", "float", "int", "list", "range", "set", "slice"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy.core.multiarray": _NUMPY_ARRAY_GLOBALS,
    "numpy._core.multiarray": _NUMPY_ARRAY_GLOBALS,
    "numpy.random._pickle": {"__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"},
    "numpy.random._mt19937": {"MT19937"},
    "numpy.random._pcg64": {"PCG64"},
    "numpy.random.bit_generator": {"SeedSequence", "__pyx_unpickle_SeedSequence"},
    "random": {"Random"},
}


def _tensor(array: np.ndarray) -> torch.Tensor:
    """Rebuilds a pickled tensor. Saved states contain this function's name, so it cannot be renamed."""
    return torch.from_numpy(array)


class _SamplerStatePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own reducer is slow, and loads a tensor with an unrestricted unpickler.
        return (_tensor, (value.numpy(force=True),)) if type(value) is torch.Tensor else NotImplemented


class _SamplerStateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == _tensor.__name__:
            return _tensor
        if name in _ALLOWED_GLOBALS.get(module, ()):
            return super().find_class(module, name)
        for allowed in torch.serialization.get_safe_globals():
            if callable(allowed) and (allowed.__module__, allowed.__qualname__) == (module, name):
                return allowed
        raise pickle.UnpicklingError(
            f"The saved state contains a {module}.{name}, which is not an allowed type. If you trust it, "
            "pass the type to torch.serialization.add_safe_globals."
        )


def serialize_state(value: object) -> bytes:
    _SamplerStatePickler(file := io.BytesIO(), _PICKLE_PROTOCOL).dump(value)
    return file.getvalue()


def deserialize_state(data: bytes) -> Any:
    return _SamplerStateUnpickler(io.BytesIO(data)).load()
