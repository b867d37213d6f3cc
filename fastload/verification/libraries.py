"""Computes the fingerprint of each library that a fast path reproduces or bypasses.

A fingerprint covers the version, the build, the source files of the bypassed functions, and any of those
functions that this process has replaced in memory. `validated.txt` lists the fingerprints that the test suite
has passed on.
"""

import dataclasses
import functools
import glob
import inspect
import marshal
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch
import xxhash

# Glob patterns of the fingerprinted files, relative to each package. Large binaries are identified by the
# library's version, since reading them would delay the first batch.
FINGERPRINTED_FILES = {
    "PIL": (
        "_imaging.*[od]",
        "Image.py",
        *(
            f"Image{name}.py"
            for name in ("Color", "Enhance", "File", "Filter", "Mode", "Ops", "Palette", "Stat")
        ),
        *(f"{name}ImagePlugin.py" for name in ("Jpeg", "Mpo", "Png")),
    ),
    "torch": (
        "version.py",
        "nn/functional.py",
        "utils/data/dataset.py",
        "utils/data/_utils/collate.py",
        "utils/data/_utils/fetch.py",
    ),
    "torchvision": (
        "version.py",
        *(f"transforms/{name}*.py" for name in ("", "v2/", "v2/functional/")),
        "tv_tensors/*.py",
        "io/image.py",
        *(f"datasets/{name}.py" for name in ("cifar", "folder", "mnist", "vision")),
    ),
    "numpy": ("version.py", "__config__.py", "lib/*npyio*.py", "lib/*format*.py"),
    "pandas": tuple(f"core/{name}.py" for name in ("frame", "generic", "indexing", "series")),
    "datasets": ("arrow_dataset.py", "formatting/*.py"),
    "pyarrow": (),
    "torchcodec": ("decoders/_image*.py",),
    "cv2": ("version.py",),
    "simplejpeg": (),
    "turbojpeg": (),
}

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_FASTLOAD_FILE_PATTERNS = (
    "image/_kernel.*[od]",
    "image/gpu/csrc/*",
    "vectorize/*.py",
    *(f"{package}/{files}" for package in ("fetch", "image", "tracing") for files in ("*.py", "[!_]*/*.py")),
)
_FUNCTION_TYPES = (FunctionType, staticmethod, classmethod)
_UNMODIFIED_PACKAGES = (sys.stdlib_module_names - {"unittest"}) | {"fastload", "typing_extensions"}


class LibraryFingerprint(NamedTuple):
    """Identifies one installed library. `str()` gives its line of `validated.txt`."""

    module_name: str
    version: str
    digest: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def label(self) -> str:
        """The name and version as a user knows them, such as "Pillow 13.1.0"."""
        return f"{'Pillow' if self.module_name == 'PIL' else self.module_name} {self.version}"

    @property
    def is_validated(self) -> bool:
        return str(self) in read_validated_fingerprints()


@functools.cache
def read_validated_fingerprints() -> frozenset[str]:
    """Returns the lines of `validated.txt`."""
    return frozenset(Path(__file__).with_name("validated.txt").read_text(encoding="ascii").splitlines())


def filter_imported_modules(module_names: Iterable[str] = FINGERPRINTED_FILES) -> list[str]:
    """Returns those of `module_names` that this process has imported."""
    return [name for name in module_names if sys.modules.get(name) is not None]


@functools.cache
def compute_fingerprint(module_name: str) -> LibraryFingerprint:
    """Returns the fingerprint of an imported library. `module_name` is a key of `FINGERPRINTED_FILES`."""
    package, hasher = sys.modules[module_name], xxhash.xxh3_64()
    directory = os.path.dirname(getattr(package, "__file__", None) or module_name)
    for relative_path, content in _read_files(directory, FINGERPRINTED_FILES[module_name]):
        hasher.update(content)
        submodule_name = relative_path.removesuffix(".py").replace(os.sep, ".").removesuffix(".__init__")
        if module := sys.modules.get(f"{module_name}.{submodule_name}"):
            hasher.update(b"".join(_describe_replacements(module, content)))
    version = str(getattr(package, "__version__", "unknown"))
    return LibraryFingerprint(module_name, version, hasher.hexdigest())


def compute_function_fingerprint(function: Callable[..., object]) -> str:
    """Returns the line of `validated.txt` for a replaced function that real uses cannot check."""
    try:
        digest = xxhash.xxh3_64_hexdigest(inspect.getsource(function).encode())
    except (OSError, TypeError):
        digest = "unknown"
    return f"{function.__module__}.{function.__qualname__} {digest}"


def _read_files(directory: str, patterns: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Yields the relative path and the content of each file that matches one of the glob `patterns`."""
    for pattern in patterns:
        for relative_path in sorted(glob.glob(pattern, root_dir=directory)):
            with open(os.path.join(directory, relative_path), "rb", buffering=0) as file:
                yield relative_path, file.readall()


def _describe_replacements(module: ModuleType, source: bytes) -> Iterator[bytes]:
    """Yields a description of each function and method of `module` whose code is not from `source`."""
    for name, member in list(vars(module).items()):
        if isinstance(member, type):
            # The methods of dataclasses and named tuples are generated, so they have no source file.
            is_generated = dataclasses.is_dataclass(member) or issubclass(member, tuple)
            is_scanned = not is_generated and f"class {name}".encode() in source
            members = list(vars(member).values()) if is_scanned else []
        else:
            members = [member]
        description = b"".join(
            _describe_patched_code(value)
            for value in members
            # Most members are undecorated functions of this file, which need no closer look.
            if type(value) is not FunctionType or vars(value) or value.__code__.co_filename != module.__file__
        )
        if description and (isinstance(member, type) or f"def {name}(".encode() in source):
            yield name.encode() + description


def _describe_patched_code(member: object) -> bytes:
    """Returns a description of the patched code that `member` is or wraps, or b"" if there is none."""
    description = b""
    while isinstance(member, _FUNCTION_TYPES):
        if isinstance(member, FunctionType) and not _has_released_code(member):
            description += marshal.dumps(member.__code__, 2)  # later formats depend on reference counts
        member = getattr(member, "__wrapped__", None)
    is_replacement = type(member) is functools.partial or type(member).__module__ == "unittest.mock"
    return description + type(member).__name__.encode() if is_replacement else description


def _has_released_code(function: FunctionType) -> bool:
    package_name = function.__globals__.get("__name__", "").partition(".")[0]
    filename = function.__code__.co_filename
    if package_name in _UNMODIFIED_PACKAGES or filename.startswith(_PACKAGE_DIRECTORY):
        return True
    return package_name in FINGERPRINTED_FILES and filename == function.__globals__.get("__file__")


@functools.cache
def compute_build_digest() -> str:
    """Returns a digest of fastload's own code, and of the CPU features that select its native kernels."""
    hasher = xxhash.xxh3_64(f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}".encode())
    for _, content in _read_files(_PACKAGE_DIRECTORY, _FASTLOAD_FILE_PATTERNS):
        hasher.update(content)
    return hasher.hexdigest()
