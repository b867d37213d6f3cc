"""Finds and classifies the objects that a dataset references, without running their code."""

import contextlib
import io
import itertools
import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from fastload.inspection.patch_detection import is_library_module
from fastload.storage.formats.records import RecordStore
from fastload.system import patch_registry

ObjectsByPath = dict[str, Any]  # keyed by a path such as "Clips.parts[0].file"

_MAX_DEPTH, _MAX_CONTAINER_ITEMS, _MAX_OBJECTS = 6, 64, 2000
_TORCHSCRIPT_NAMES = ("ScriptModule", "ScriptFunction")  # deprecated in torch, so they may be missing
_TORCHSCRIPT_TYPES = tuple(cls for name, cls in vars(torch.jit).items() if name in _TORCHSCRIPT_NAMES)
_MATERIALIZING_METHOD_NAMES = [
    target.rpartition(".")[2] for target in patch_registry.MATERIALIZING_TARGETS if ":Tensor." in target
]
_RAW_MEMORY_FUNCTION_NAMES = {*_MATERIALIZING_METHOD_NAMES, "as_subclass", "_to_dlpack"}


def get_instance_attributes(value: object) -> dict[str, Any]:
    """Returns a copy of the `__dict__` of `value`, bypassing any `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def traverse_object_graph(dataset: object) -> ObjectsByPath:
    """Returns the objects within `_MAX_DEPTH` references of `dataset`, except numbers and strings.

    Only the first item of a container with more than `_MAX_CONTAINER_ITEMS` items is visited.
    """
    level: list[tuple[str, Any]] = [(type(dataset).__name__, dataset)]
    visited: dict[int, tuple[str, Any]] = {}
    for _ in range(_MAX_DEPTH):
        next_level: list[tuple[str, Any]] = []
        for path, value in level:
            value_type = type(value)
            if value_type in (int, float, str, bool) or id(value) in visited or len(visited) > _MAX_OBJECTS:
                continue
            visited[id(value)] = path, value
            if value_type in (list, tuple, dict):
                items = value.items() if value_type is dict else enumerate(value)
                item_count = len(value) if len(value) <= _MAX_CONTAINER_ITEMS else 1
                next_level += [
                    (f"{path}[{key!r}]", item) for key, item in itertools.islice(items, item_count)
                ]
            elif not issubclass(value_type, type | ModuleType | RecordStore):  # a RecordStore is fork-safe
                next_level += [
                    (f"{path}.{name}", item) for name, item in get_instance_attributes(value).items()
                ]
        level = next_level
    return dict(visited.values())


def get_user_class_members(objects_by_path: ObjectsByPath) -> ObjectsByPath:
    """Returns the class attributes of the user-defined classes of the objects in `objects_by_path`."""
    classes = {base for value in objects_by_path.values() for base in type(value).__mro__}
    user_classes = (cls for cls in classes if not is_library_module(cls.__module__))
    return {f"{cls.__name__}.{name}": value for cls in user_classes for name, value in vars(cls).items()}


def get_referenced_globals(dataset: object) -> list[object]:
    """Returns the globals that the user-defined methods of `dataset` reference.

    Their names come from `co_names`, since the only other way to find them is to run the methods.
    """
    methods = (
        member
        for member in get_user_class_members({"": dataset}).values()
        if isinstance(member, FunctionType)
    )
    return [method.__globals__.get(name) for method in methods for name in method.__code__.co_names]


def _is_open_file(value: Any) -> bool:
    h5py = sys.modules.get("h5py")
    if h5py and issubclass(type(value), h5py.Group | h5py.Dataset):
        # h5py does not expose a wrapped file object, but uses its repr as the filename. The default driver
        # uses positional reads, which are fork-safe.
        return value.id.valid and value.file.driver == "fileobj" and "BytesIO" not in value.file.filename
    is_file = issubclass(type(value), io.IOBase)
    return is_file and value.readable() and value.seekable() and value.fileno() >= 0


def find_open_file(objects_by_path: ObjectsByPath) -> str | None:
    """Returns the attribute path of an open file, whose offset forked workers would share."""
    for path, value in objects_by_path.items():
        with contextlib.suppress(OSError, ValueError):  # the file is closed, or has no descriptor
            if _is_open_file(value):
                return path
    return None


def find_raw_memory_reader(objects_by_path: ObjectsByPath) -> str | None:
    """Returns the path of a TorchScript object or function that would read a lazy tensor's raw memory."""
    for path, value in objects_by_path.items():
        if issubclass(type(value), _TORCHSCRIPT_TYPES):
            return path
        if (
            type(value) in (MethodDescriptorType, BuiltinFunctionType)
            and value.__name__ in _RAW_MEMORY_FUNCTION_NAMES
        ):
            return path
    return None
