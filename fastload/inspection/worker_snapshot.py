"""Proves that a newly spawned worker would be identical to an existing one, which can then be reused.

A spawned worker inherits only the environment and the pickled FetchConfig from the main process. The proof is
a hash of both, plus a check that the config references no user code, which could hold state.
"""

import enum
import os
import pathlib
import pickle
import sys
from collections import OrderedDict
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, default_collate, default_convert

from fastload.inspection import patch_detection
from fastload.system.compat import torch_private

_VALUE_TYPES = (enum.Enum, pathlib.PurePath, np.generic, np.dtype, torch.dtype, torch.device)
_PLAIN_TYPES = (complex, range, OrderedDict, np.ndarray, torch.Size, torch.nn.Sequential, torch.nn.ModuleList)
_TRUSTED_MODULE_PREFIXES = (
    "torchvision.datasets.",
    "torchvision.transforms.",
    "fastload.",
    Dataset.__module__,
)
# The maximum total size of arrays to hash. Above it, starting new workers is cheaper.
_MAX_BYTES_BY_START_METHOD = {"spawn": 1 << 29, "forkserver": 1 << 25}


class _SnapshotUnsupportedError(Exception):
    pass


class _ConfigHasher(pickle.Pickler):
    """Hashes a FetchConfig. Lists, strings and numbers are pickled in C, so long sample lists are fast."""

    def __init__(self, max_bytes: int) -> None:
        self.hasher = xxhash.xxh3_128()
        super().__init__(SimpleNamespace(write=self.hasher.update), pickle.HIGHEST_PROTOCOL)
        self.fast = True  # the memo would use more memory than the sample list itself
        self.shared_storages: list[torch.UntypedStorage] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._remaining_bytes = max_bytes

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            if not _is_unpatched_code(value):
                raise _SnapshotUnsupportedError(f"it references {value.__name__}")
            return NotImplemented
        if isinstance(value, _VALUE_TYPES) and not callable(value):
            return NotImplemented
        if id(value) in self._seen:
            return int, (self._seen[id(value)][0],)
        self._seen[id(value)] = len(self._seen), value
        if value_type is torch.Tensor and torch_private.is_dense_cpu_tensor(value):
            return tuple, (self._describe_tensor(value),)
        is_trusted = value_type in _PLAIN_TYPES or (
            value_type.__module__.startswith(_TRUSTED_MODULE_PREFIXES)
            and patch_detection.is_unpatched_class(value_type)
        )
        if not is_trusted:
            raise _SnapshotUnsupportedError(f"it references {value_type.__name__}")
        self._remaining_bytes -= value.nbytes if value_type is np.ndarray else 0
        if self._remaining_bytes < 0:
            raise _SnapshotUnsupportedError("it is too large to compare")
        return NotImplemented

    def _describe_tensor(self, tensor: torch.Tensor) -> list[object]:
        """Identifies `tensor` by address. Spawning moved it to shared memory, so workers see all writes."""
        if not tensor.is_shared():
            return ["not yet shared"]
        self.shared_storages.append(tensor.untyped_storage())  # retained, so that its address is not reused
        layout = tensor.dtype, tensor.shape, tensor.stride()
        return [tensor.data_ptr(), *layout, tensor.is_conj(), tensor.is_neg()]


def _is_unpatched_code(code: Any) -> bool:
    if isinstance(code, type):
        return issubclass(code, _VALUE_TYPES) or patch_detection.is_unpatched_class(code)
    is_function = isinstance(code, FunctionType)
    return (
        patch_detection.is_library_function(code)
        if is_function
        else patch_detection.is_library_module(code.__module__)
    )


def _compute_snapshot(config: Any, start_method: str) -> object:
    if config.worker_init_fn is not None or config.collate_fn not in (default_collate, default_convert):
        raise _SnapshotUnsupportedError("it has a worker_init_fn or a collate_fn")
    # A spawned worker imports the main script, so it repeats any patches applied there.
    if not (
        patch_detection.has_unpatched_collate(object) and patch_detection.has_unpatched_image_libraries()
    ):
        raise _SnapshotUnsupportedError("torch, torchvision or Pillow is patched")
    config_hasher = _ConfigHasher(_MAX_BYTES_BY_START_METHOD[start_method])
    try:
        config_hasher.dump([vars(config), os.getcwd(), dict(os.environ), sys.path, sys.argv])
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, OSError, RecursionError):
        raise _SnapshotUnsupportedError("it cannot be compared") from None
    return config_hasher.hasher.digest(), config_hasher.shared_storages


def take_worker_snapshot(config: Any, start_method: str) -> tuple[object, str]:
    """Returns `(snapshot, "")`, or `(None, reason)` if workers cannot be reused. Compare with `==`."""
    if start_method not in _MAX_BYTES_BY_START_METHOD:
        return None, "forking new workers is cheap, and they see every change"
    try:
        return _compute_snapshot(config, start_method), ""
    except _SnapshotUnsupportedError as reason:
        return None, f"the worker state cannot be proved unchanged, since {reason}"
