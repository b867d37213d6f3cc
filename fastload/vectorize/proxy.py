"""TracingProxy, which user code receives instead of any non-constant value during tracing."""

import operator
from collections.abc import Callable
from typing import Any

from fastload.vectorize import arithmetic_rules
from fastload.vectorize.values import TracedValue

OPERATORS = (
    *arithmetic_rules.BINARY_OPERATORS,
    *arithmetic_rules.UNARY_OPERATORS,
    *arithmetic_rules.COMPARISON_OPERATORS,
)
_CONCRETE_VALUE_REASON = "it needs a concrete value, such as for a string, a range or a list index"
_UNSUPPORTED_METHOD_REASONS = {
    "setattr delattr": "it assigns to an attribute",
    "setitem delitem": "it changes a value in place",
    "index int float complex hash str repr bytes format": _CONCRETE_VALUE_REASON,
    "round trunc floor ceil reversed": _CONCRETE_VALUE_REASON,
    "pow rpow matmul rmatmul and rand or ror xor rxor invert pos": "this operator is not batched",
}


class TracingProxy:
    """Forwards every operation to `dispatch`, and exposes no attributes of its own."""

    __slots__ = ("_dispatch", "_value")
    __array_ufunc__ = None  # makes numpy scalars defer to this class's reflected operators

    def __init__(self, dispatch: Callable[..., Any], value: TracedValue) -> None:
        object.__setattr__(self, "_dispatch", dispatch)
        object.__setattr__(self, "_value", value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _get_dispatcher(self)("call", self, *arguments, **keywords)

    def __getattribute__(self, name: str) -> Any:
        return TracingProxy if name == "__class__" else _get_dispatcher(self)("load_attribute", self, name)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)


def get_traced_value(proxy: TracingProxy) -> TracedValue:
    return object.__getattribute__(proxy, "_value")


def _get_dispatcher(proxy: TracingProxy) -> Callable[..., Any]:
    dispatch: Callable[..., Any] = object.__getattribute__(proxy, "_dispatch")
    return dispatch


def _define_forwarding_method(
    method_name: str, handler_name: str, *leading_arguments: object, is_reflected: bool = False
) -> None:
    def forward_operation(self: TracingProxy, *operands: Any) -> Any:
        return _get_dispatcher(self)(
            handler_name, *leading_arguments, *((*operands, self) if is_reflected else (self, *operands))
        )

    setattr(TracingProxy, f"__{method_name}__", forward_operation)


def _define_unsupported_method(method_name: str, reason: str) -> None:
    setattr(
        TracingProxy, f"__{method_name}__", lambda self, *_: _get_dispatcher(self)("reject_operation", reason)
    )


def _define_special_methods() -> None:
    handler_names = {
        "getitem": "get_item",
        "len": "get_length",
        "iter": "iter_items",
        "contains": "has_item",
        "bool": "evaluate_condition",
    }
    for method_name, handler_name in handler_names.items():
        _define_forwarding_method(method_name, handler_name)
    for operation in OPERATORS:
        _define_forwarding_method(operation.__name__, "apply_operator", operation)
    for operation in arithmetic_rules.BINARY_OPERATORS:
        _define_forwarding_method(f"r{operation.__name__}", "apply_operator", operation, is_reflected=True)
        _define_forwarding_method(f"i{operation.__name__}", "apply_inplace_operator", operation)
    for method_names, reason in _UNSUPPORTED_METHOD_REASONS.items():
        for method_name in method_names.split():
            _define_unsupported_method(method_name, reason)


_define_special_methods()
