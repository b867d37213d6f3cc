"""Separates FastDataLoader's options from subclass attributes that have the same names.

For example, torch's DataLoader has no `device` attribute, so subclasses use that name for their own purposes.
The subclass then keeps the attribute, and the option is stored under `HIDDEN_OPTIONS_ATTRIBUTE`.
"""

import dataclasses
import dis
import sys
from types import CodeType, FunctionType
from typing import Any

from fastload.options import HIDDEN_OPTIONS_ATTRIBUTE, LoaderOptions

_DEFAULT_VALUES = dataclasses.asdict(LoaderOptions())


def _is_non_default(name: str, value: object) -> bool:
    default = _DEFAULT_VALUES[name]
    return value is not default and not (type(value) is type(default) and value == default)


def _get_subclass_methods(loader: object) -> list[FunctionType]:
    members = (
        getattr(member, "fget", member)
        for cls in type(loader).__mro__
        if not cls.__module__.startswith(("fastload.", "torch.utils.data.", "typing", "builtins"))
        for member in vars(cls).values()
    )
    return [member for member in members if isinstance(member, FunctionType)]


def _has_attribute_read(code: CodeType, name: str) -> bool:
    # This needs bytecode. The option must be resolved by `iter()`, which may precede the subclass's first
    # read, so a descriptor would observe that read too late. `co_names` alone also lists the assignment, and
    # source text is unavailable for classes defined by `exec` or in the interactive interpreter.
    nested_code_objects = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    instructions = dis.get_instructions(code) if name in code.co_names else ()
    is_read = any(
        instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval == name
        for instruction in instructions
    )
    return is_read or any(_has_attribute_read(nested_code, name) for nested_code in nested_code_objects)


def _is_valid_option(name: str, value: object) -> bool:
    try:
        LoaderOptions.from_keywords(**{name: value})
    except (TypeError, ValueError):
        return False
    return True


def store_keywords(loader: object, keyword_values: dict[str, Any]) -> None:
    """Stores each of `keyword_values` as an attribute of `loader`, unless a subclass uses that name.

    Frameworks read these attributes to rebuild a loader.
    """
    attributes = vars(loader)
    attributes["_explicit_keywords"] = {
        name for name, value in keyword_values.items() if _is_non_default(name, value)
    }
    for name, value in keyword_values.items():
        is_forwarded = name in attributes["_explicit_keywords"] and attributes.get(name) is value
        if hasattr(type(loader), name) or (name in attributes and not is_forwarded):
            attributes.setdefault(HIDDEN_OPTIONS_ATTRIBUTE, {})[name] = value
        else:
            attributes[name] = value


def handle_assignment(loader: object, name: str, value: object) -> None:
    """Hides the option `name` if a subclass is assigning its own attribute. Call it from `__setattr__`.

    The attribute belongs to the subclass if `name` is "device", if `value` is invalid for the option, or if a
    method of the subclass reads the attribute.
    """
    attributes = vars(loader)
    is_resolved = name in attributes.get("_explicit_keywords", _DEFAULT_VALUES) or name in attributes.get(
        HIDDEN_OPTIONS_ATTRIBUTE, ()
    )
    if name not in _DEFAULT_VALUES or is_resolved:
        return
    # `self.device = x` in a subclass's method is its own attribute, but `loader.device = x` in the script
    # sets the option. `__setattr__` receives the same arguments for both, so only the calling frame
    # distinguishes them. The alternative is to wrap every method of every subclass.
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    methods = _get_subclass_methods(loader)
    if not any(frame.f_code.co_name == method.__name__ for method in methods):
        return
    reader_methods = (method for method in methods if method.__name__ not in ("__repr__", "__str__"))
    if (
        name == "device"
        or not _is_valid_option(name, value)
        or any(_has_attribute_read(method.__code__, name) for method in reader_methods)
    ):
        attributes[HIDDEN_OPTIONS_ATTRIBUTE] = {
            **attributes.get(HIDDEN_OPTIONS_ATTRIBUTE, {}),
            name: attributes.get(name, _DEFAULT_VALUES[name]),
        }
