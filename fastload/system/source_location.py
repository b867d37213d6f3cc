"""Distinguishes user code from library code, to attribute loaders and warnings to the user's line."""

import functools
import os
import re
import sys
import warnings
from collections import defaultdict
from types import FrameType
from typing import Any, NamedTuple

FASTLOAD_PACKAGE, STDLIB_PACKAGE, USER_PACKAGE = "fastload", "python", ""
_FASTLOAD_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB_DIRECTORY = os.path.dirname(os.__file__) + os.sep
_SITE_PACKAGES_PATTERN = re.compile(r".*[/\\](?:site|dist)-packages[/\\](\w+)")
_CREATION_LOCATION_ATTRIBUTE = "_fastload_built_at"
# The equivalent of each module's `__warningregistry__`, by file name.
_warning_registries: defaultdict[str, dict[Any, Any]] = defaultdict(dict)


@functools.lru_cache(maxsize=4096)
def get_package_name(file: str) -> str:
    """Returns FASTLOAD_PACKAGE, STDLIB_PACKAGE, an installed package's name, or else USER_PACKAGE."""
    if file.startswith(_FASTLOAD_DIRECTORY):
        return FASTLOAD_PACKAGE
    if match := _SITE_PACKAGES_PATTERN.match(file):
        return match[1]
    if file.startswith((_STDLIB_DIRECTORY, "<frozen ")):
        return STDLIB_PACKAGE
    # Cython frames have relative file names, such as "h5py/_objects.pyx".
    return re.split(r"[/\\.]", file)[0] if file.endswith((".pyx", ".pxi")) else USER_PACKAGE


@functools.cache
def get_relative_module_path(file: str) -> str:
    """Returns the path of `file` relative to the fastload package, such as "image/cpu_backend.py"."""
    return file.removeprefix(_FASTLOAD_DIRECTORY).replace(os.sep, "/")


def format_location(file: str, line: int | None) -> str:
    """Returns "train.py:12", or "Cell In[2], line 12" if `file` is a cell of the running IPython shell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    format_code_name = getattr(getattr(get_shell and get_shell(), "compile", None), "format_code_name", None)
    if format_code_name and (cell_name := format_code_name(file)):
        return f"{' '.join(cell_name)}, line {line}"
    return f"{os.path.basename(file)}:{line}"


class SourceLocation(NamedTuple):
    """A line in a source file."""

    file: str
    line: int
    module: str = ""

    def __str__(self) -> str:
        return format_location(self.file, self.line)


def get_caller_location(loader: object = None) -> SourceLocation:
    """Returns the innermost line of user code on the stack, skipping the constructors of `loader`."""
    constructors = (vars(cls).get("__init__") for cls in type(loader).__mro__)
    constructor_codes = [getattr(constructor, "__code__", None) for constructor in constructors]
    # The call depth varies with subclasses and frameworks, so a fixed `stacklevel` cannot find the line.
    # The result only labels warnings and reports.
    frame: FrameType | None = sys._getframe(1)
    library_location = None
    while frame:
        package = get_package_name(frame.f_code.co_filename)
        if package != FASTLOAD_PACKAGE and not any(frame.f_code is code for code in constructor_codes):
            location = SourceLocation(
                frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
            )
            if package == USER_PACKAGE:
                return location
            library_location = library_location or location  # the whole program may be an installed package
        frame = frame.f_back
    return library_location or SourceLocation("<unknown>", 0)


def get_creation_location(loader: object) -> SourceLocation:
    """Returns where `loader` was constructed. The first call, made by its constructor, records that."""
    attributes = vars(loader)
    if _CREATION_LOCATION_ATTRIBUTE not in attributes:
        # Stored as a plain tuple, so that the loader can be unpickled without fastload.
        attributes[_CREATION_LOCATION_ATTRIBUTE] = tuple(get_caller_location(loader))
    return SourceLocation(*attributes[_CREATION_LOCATION_ATTRIBUTE])


def warn_at_location(
    location: SourceLocation | None, message: str, category: type[Warning] = UserWarning
) -> None:
    """Issues a warning attributed to `location`, or to the current line of user code if that is None."""
    file, line, module = location or get_caller_location()
    warnings.warn_explicit(message, category, file, line, module or file, _warning_registries[file])
