"""Reimplements Python's attribute lookup without running user code, and guards everything that it reads."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from fastload.vectorize.program import MISSING, GuardSet, wrap_invariant
from fastload.vectorize.values import InvariantValue, TracedValue, VectorizationError

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_GENERIC_GETATTRIBUTE_METHODS = [
    vars(cls).get("__getattribute__") for cls in (object, SimpleNamespace, dict, tuple, ModuleType)
]
_FIELD_DESCRIPTOR_TYPES = (MemberDescriptorType, type(vars(collections.namedtuple("_", "field"))["field"]))


@dataclass(frozen=True)
class BoundMethod:
    """A `function` bound to its first argument, `instance`."""

    function: Any
    instance: TracedValue


@dataclass(frozen=True)
class ComputedAttribute:
    """An attribute that is the result of a call: a property, or `__getattr__`."""

    method: BoundMethod
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class SuperObject:
    """The traced equivalent of `super(start_class, instance)`."""

    start_class: type
    instance: object


def _search_classes(guards: GuardSet, classes: Sequence[type], name: str) -> Any:
    for cls in classes:
        is_immutable = cls.__flags__ & _IMMUTABLE_TYPE_FLAG
        if (
            value := vars(cls).get(name, MISSING) if is_immutable else guards.guard_class_attribute(cls, name)
        ) is not MISSING:
            return value
    return MISSING


def find_class_attribute(guards: GuardSet, instance: object, name: str) -> Any:
    """Returns the attribute `name` of `type(instance)`, as in special method lookup, or MISSING."""
    return _search_classes(
        guards, guards.guard_identity(getattr, guards.guard_identity(type, instance), "__mro__"), name
    )


def _bind_attribute(guards: GuardSet, member: Any, instance: object, cls: type) -> TracedValue:
    """Applies the descriptor protocol to `member`. `instance` is MISSING for a lookup on `cls` itself."""
    if type(member) is staticmethod:
        return wrap_invariant(member.__func__)
    if type(member) is classmethod:
        return BoundMethod(member.__func__, InvariantValue(cls))
    if type(member) is FunctionType:
        return (
            InvariantValue(member) if instance is MISSING else BoundMethod(member, InvariantValue(instance))
        )
    if type(member) is property and instance is not MISSING:
        return ComputedAttribute(BoundMethod(member.fget, InvariantValue(instance)))
    if type(member) in _FIELD_DESCRIPTOR_TYPES and instance is not MISSING:
        return wrap_invariant(guards.guard_identity(member.__get__, instance))
    if hasattr(type(member), "__get__"):
        raise VectorizationError(f"it uses a {type(member).__name__}")
    return wrap_invariant(member)


def find_attribute(guards: GuardSet, instance: Any, name: str) -> TracedValue:
    """Returns `instance.name` as a traced value, a BoundMethod, a ComputedAttribute or MISSING."""
    if type(instance) is SuperObject:
        classes = type(instance.instance).__mro__
        member = _search_classes(guards, classes[classes.index(instance.start_class) + 1 :], name)
        return member if member is MISSING else _bind_attribute(guards, member, instance.instance, classes[0])
    getattribute_method, member = (
        find_class_attribute(guards, instance, attribute_name)
        for attribute_name in ("__getattribute__", name)
    )
    is_class_lookup = getattribute_method is type.__getattribute__ and member is MISSING
    if is_class_lookup and (member := _search_classes(guards, instance.__mro__, name)) is not MISSING:
        return _bind_attribute(guards, member, MISSING, instance)
    if not any(getattribute_method is method for method in _GENERIC_GETATTRIBUTE_METHODS):
        raise VectorizationError(f"{type(instance).__name__} overrides attribute lookup")
    is_data_descriptor = hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
    if not is_data_descriptor and (value := _find_instance_attribute(guards, instance, name)) is not MISSING:
        return wrap_invariant(value)
    if member is not MISSING:
        return _bind_attribute(guards, member, instance, type(instance))
    if issubclass(type(instance), ModuleType):
        raise VectorizationError(f"the module has no attribute {name} yet")
    getattr_method = find_class_attribute(guards, instance, "__getattr__")
    return (
        getattr_method
        if getattr_method is MISSING
        else ComputedAttribute(BoundMethod(getattr_method, InvariantValue(instance)), (name,))
    )


def _find_instance_attribute(guards: GuardSet, instance: object, name: str) -> Any:
    if (descriptor := find_class_attribute(guards, instance, "__dict__")) is MISSING:
        return MISSING
    is_plain = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)
    if not is_plain:
        raise VectorizationError(f"{type(instance).__name__} overrides attribute lookup")
    return guards.guard_identity(dict.get, guards.guard_identity(vars, instance), name, MISSING)
