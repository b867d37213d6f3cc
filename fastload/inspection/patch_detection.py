"""Distinguishes unpatched library code from code that a user wrote or patched in.

Names are unreliable, since `functools.wraps` copies them, so a function is attributed to the module that owns
its `__globals__`.
"""

import builtins
import functools
import io
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastload.inspection.change_detection import NamespaceChangeDetector
from fastload.system.compat import torch_private

_LIBRARY_PACKAGES = frozenset({"torch", "torchvision", "PIL", "numpy", "fastload", "typing_extensions"})
_STDLIB_PACKAGES = sys.stdlib_module_names - {"unittest", "__main__"}
_FUNCTION_ALIASES = {"hflip": "horizontal_flip", "vflip": "vertical_flip"}  # defined by torchvision
_JPEG_PREFIX = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01"
# The functions that fast paths reproduce instead of calling.
_BYPASSED_FUNCTION_PATTERN = re.compile(
    r"(h|v|horizontal_|vertical_)flip|(center_|resized_)?crop|resize|pad|(pil|default)_loader"
)
_BUILTIN_COLLATE_NAMES = {
    torch.Tensor: "collate_tensor_fn",
    np.ndarray: "collate_numpy_array_fn",
    (np.bool_, np.number, np.object_): "collate_numpy_scalar_fn",
    float: "collate_float_fn",
    int: "collate_int_fn",
    str: "collate_str_fn",
    bytes: "collate_str_fn",
}


@functools.cache
def is_library_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in _LIBRARY_PACKAGES or package in _STDLIB_PACKAGES


def is_library_function(function: object) -> bool:
    return isinstance(function, FunctionType) and is_library_module(function.__globals__.get("__name__"))


def _is_patched(member: object) -> bool:
    if isinstance(member, (staticmethod, classmethod)):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    if isinstance(member, FunctionType):
        return not is_library_function(member)
    if isinstance(member, type):
        return not is_library_module(member.__module__)
    module_name = type(member).__module__
    is_partial = module_name == "functools" and hasattr(member, "func")
    return callable(member) and (
        is_partial or hasattr(member, "__func__") or not is_library_module(module_name)
    )


def is_unpatched_class(cls: type) -> bool:
    return all(
        is_library_module(base.__module__) and not any(map(_is_patched, vars(base).values()))
        for base in cls.__mro__
    )


def _is_rebound_function(name: str, member: object) -> bool:
    """Returns whether `name` is bound to a different builtin function, which a fast path would miss."""
    function_name = getattr(member, "__name__", name) if callable(member) else name
    return function_name not in (name, _FUNCTION_ALIASES.get(name)) and bool(
        _BYPASSED_FUNCTION_PATTERN.fullmatch(name)
    )


class PatchDetector:
    """Detects patches to modules and their classes. A module name ending in "." includes its submodules."""

    def __init__(self, *module_names: str, allowed_patches: tuple[str, ...] = ()) -> None:
        self._module_names, self._allowed_patches = module_names, allowed_patches
        self._cached_scan: tuple[int, NamespaceChangeDetector, str | None] | None = None

    def _iter_namespaces(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Yields each namespace's name and members, for the modules imported so far."""
        packages = tuple(name for name in self._module_names if name.endswith("."))
        submodule_names = (
            [name for name in list(sys.modules) if name.startswith(packages)] if packages else []
        )
        for name in [*(name.rstrip(".") for name in self._module_names), *submodule_names]:
            if (module := sys.modules.get(name)) is not None:
                yield name, vars(module)
                for member in [value for value in list(vars(module).values()) if isinstance(value, type)]:
                    if member.__module__ == name and not issubclass(member, tuple):
                        yield f"{name}.{member.__name__}", vars(member)

    def _is_recently_imported(self, import_count: int) -> bool:
        """Returns whether any of the last `import_count` imports may be a monitored module."""
        prefixes = tuple(f"{name.rstrip('.')}." for name in self._module_names)
        recent_names = list(itertools.islice(reversed(sys.modules), import_count))
        return any(f"{name}.".startswith(prefixes) for name in recent_names)

    def find_patched_name(self) -> str | None:
        """Returns the qualified name of a patched member, or None. Fast enough to call for every batch."""
        scan = self._cached_scan
        if scan and scan[0] < len(sys.modules) and not self._is_recently_imported(len(sys.modules) - scan[0]):
            scan = self._cached_scan = len(sys.modules), *scan[1:]
        if scan is None or scan[0] != len(sys.modules) or scan[1].has_changed():
            namespaces = list(self._iter_namespaces())
            patched_names = (
                f"{owner}.{name}"
                for owner, members in namespaces
                for name, member in list(members.items())
                if (_is_patched(member) or _is_rebound_function(name, member))
                and f"{owner}.{name}" not in self._allowed_patches
            )
            change_detector = NamespaceChangeDetector(members for _, members in namespaces)
            scan = self._cached_scan = len(sys.modules), change_detector, next(patched_names, None)
        return scan[2]


_PILLOW_MODULE_NAMES = "Image ImageEnhance ImageFile ImageFilter ImageOps ImageStat JpegImagePlugin"
_FUNCTIONAL_MODULE_NAMES = "functional _functional_pil _functional_tensor v2.functional."
# These patches are harmless, because tracing starts from the image that `open` returns.
_ALLOWED_PILLOW_PATCHES = (
    "PIL.Image.open",
    "PIL.JpegImagePlugin._getmp",
    "PIL.JpegImagePlugin.JpegImageFile._getmp",
)
PILLOW_DETECTOR = PatchDetector(
    *(f"PIL.{name}" for name in _PILLOW_MODULE_NAMES.split()), allowed_patches=_ALLOWED_PILLOW_PATCHES
)
TORCHVISION_DETECTOR = PatchDetector(
    *(f"torchvision.transforms.{name}" for name in _FUNCTIONAL_MODULE_NAMES.split())
)
_NUMPY_MODULE_NAMES = [f"numpy.lib.{name}" for name in ("format", "_format_impl", "npyio", "_npyio_impl")]
NUMPY_LOAD_DETECTOR = PatchDetector(
    *_NUMPY_MODULE_NAMES,
    allowed_patches=tuple(
        f"{name}.array_function_dispatch" for name in _NUMPY_MODULE_NAMES
    ),  # numpy's partial
)
TORCH_LOAD_DETECTOR = PatchDetector("torch.serialization")
_IMAGE_LOADER_DETECTOR = PatchDetector("torchvision.datasets.folder")


def has_unpatched_open() -> bool:
    """Returns whether `open` is the built-in function, or fastload's own patch of it."""
    function = builtins.open
    is_builtin = isinstance(function, BuiltinFunctionType) and function is io.open
    return is_builtin or type(function).__module__.startswith("fastload.")


def has_unpatched_collate(*value_types: type) -> bool:
    """Returns whether `default_collate` runs only torch's own code for `value_types` and their subclasses."""
    collate, collate_map, tensor_functions = torch_private.get_collate_functions()
    if any(type(function) is not BuiltinFunctionType for function in tensor_functions):
        return False
    names = {
        key: function.__name__ if is_library_function(function) else None
        for key, function in collate_map.items()
        if key in _BUILTIN_COLLATE_NAMES or _is_related_type(key, value_types)
    }
    return is_library_function(collate) and names == _BUILTIN_COLLATE_NAMES


@functools.lru_cache(maxsize=64)
def _is_related_type(key: Any, value_types: tuple[type, ...]) -> bool:
    """Returns whether the class or tuple of classes `key` includes a subclass or base of `value_types`."""
    if isinstance(key, tuple):
        return any(_is_related_type(cls, value_types) for cls in key)
    try:
        return issubclass(key, value_types) or any(issubclass(cls, key) for cls in value_types)
    except TypeError:  # `key` supports only `isinstance`, so it may match any value
        return True


def has_unpatched_image_loaders() -> bool:
    """Returns whether the code with which torchvision's image loaders open files is unpatched."""
    openers = (Image.OPEN[name] for name in Image.ID if name in Image.OPEN)
    third_party_checks = (accept_fn for opener, accept_fn in openers if _is_patched(opener))
    opens_jpegs = any(accept_fn is None or accept_fn(_JPEG_PREFIX) for accept_fn in third_party_checks)
    has_unpatched_openers = has_unpatched_open() and is_library_function(Image.open) and not opens_jpegs
    return has_unpatched_openers and not _IMAGE_LOADER_DETECTOR.find_patched_name()


def has_unpatched_image_libraries() -> bool:
    """Returns whether the functions that torchvision's loaders and transforms call are unpatched."""
    return has_unpatched_image_loaders() and not (
        PILLOW_DETECTOR.find_patched_name() or TORCHVISION_DETECTOR.find_patched_name()
    )


def scan_libraries_before_fork() -> None:
    """Caches the scan before forking. In a worker, it would also copy every page that it touches."""
    Image.preinit()  # or each worker would import Pillow's common plugins
    for detector in (PILLOW_DETECTOR, TORCHVISION_DETECTOR, _IMAGE_LOADER_DETECTOR):
        detector.find_patched_name()


def get_tv_return_type() -> object:
    """Returns the state that `tv_tensors.set_return_type` changes."""
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return getattr(helpers, "_TORCHFUNCTION_SUBCLASS", None)
