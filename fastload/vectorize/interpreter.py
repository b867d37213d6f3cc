"""Implements Python's operations on traced values. Every TracingProxy forwards its operations here."""

import builtins
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from fastload.inspection import patch_detection
from fastload.system.source_location import format_location
from fastload.vectorize import (
    arithmetic_rules,
    array_rules,
    attribute_lookup,
    container_rules,
    function_rules,
    pandas_rules,
    proxy,
    sandbox,
)
from fastload.vectorize.attribute_lookup import BoundMethod, ComputedAttribute, SuperObject
from fastload.vectorize.program import MISSING, ProgramRecorder, wrap_invariant
from fastload.vectorize.proxy import TracingProxy
from fastload.vectorize.values import (
    ARRAY_TYPES,
    SCALAR_DTYPES,
    BatchedValue,
    InvariantValue,
    TracedValue,
    VectorizationError,
    get_example,
    get_shape,
    is_constant,
)

# These use their arguments only through operators. `sum` is excluded: it special-cases real floats.
_PASSTHROUGH_BUILTIN_NAMES = (
    "abs all any dict divmod enumerate iter list map max min range reversed slice tuple zip"
)
_PASSTHROUGH_BUILTINS = {getattr(builtins, name) for name in _PASSTHROUGH_BUILTIN_NAMES.split()}
_INLINED_MODULES = ("torch.utils.data.dataset", "collections")  # library modules whose code is traced
_MAPPING_VIEWS = {Mapping.keys: "keys", Mapping.values: "values", Mapping.items: "items"}
_NO_PARAMETERS, _OPERATOR_PARAMETERS, _GET_PARAMETERS = map(
    function_rules.ModeledParameters.from_signature, ("", "other", "key, default")
)
_DICT_METHODS = {**dict.fromkeys(_MAPPING_VIEWS.values(), _NO_PARAMETERS), "get": _GET_PARAMETERS}
_METADATA_ATTRIBUTES = ("shape", "ndim", "dtype", "size", "dim", "numel")  # the same for every sample
_TENSOR_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
}
_MAX_OPERATION_COUNT = 20_000
_PROXIED_TYPES = (
    BatchedValue,
    InvariantValue,
    pandas_rules.PandasSelection,
    pandas_rules.ConvertedSelection,
    BoundMethod,
)


class ProxyInterpreter:
    """Evaluates operations on traced values, and records them with `recorder`.

    `wrap_value` and `unwrap_value` convert between traced values and the proxies that user code sees.
    """

    def __init__(self, recorder: ProgramRecorder) -> None:
        self.recorder, self._guards = recorder, recorder.guards
        self._remaining_operation_count = _MAX_OPERATION_COUNT

    def dispatch_operation(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Runs the operation `name` for a TracingProxy, and records the first error as the stop reason."""
        try:
            self._remaining_operation_count -= 1
            if self._remaining_operation_count < 0:
                raise VectorizationError("a sample takes too many steps")
            if name == "call":  # arguments stay wrapped, since the callee may mutate a list argument
                return self._call_function(self.unwrap_value(arguments[0]), arguments[1:], keywords)
            if name == "apply_operator" and self._is_list_extension(*arguments):
                arguments[1].extend(arguments[2])
                return arguments[1]
            return self.wrap_value(getattr(self, name)(*map(self.unwrap_value, arguments)))
        except Exception as error:
            self.recorder.rejection_reason = self.recorder.rejection_reason or describe_trace_error(error)
            raise

    def _is_list_extension(self, operation: object, left: object, right: object = None) -> bool:
        """Detects `list += proxy`, for which Python calls `__radd__` although it must mutate the list."""
        if operation is not operator.add or type(left) is not list:
            return False
        is_sequence = type(get_example(self.unwrap_value(right))) in container_rules.SEQUENCE_TYPES
        return is_sequence and sandbox.is_adding_in_place(sandbox.find_sandboxed_frame())

    def wrap_value(self, value: TracedValue) -> Any:
        if type(value) in _PROXIED_TYPES:
            return TracingProxy(self.dispatch_operation, value)
        if type(value) is slice:
            return slice(*map(self.wrap_value, (value.start, value.stop, value.step)))
        if type(value) not in container_rules.SEQUENCE_TYPES:
            return value
        items = list(map(self.wrap_value, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)

    def unwrap_value(self, user_value: Any) -> TracedValue:
        value_type = type(user_value)
        if value_type is TracingProxy:
            return proxy.get_traced_value(user_value)
        if value_type in container_rules.SEQUENCE_TYPES:
            return value_type(map(self.unwrap_value, user_value))
        if value_type is slice:
            return slice(*map(self.unwrap_value, (user_value.start, user_value.stop, user_value.step)))
        if is_constant(user_value) or any(user_value is operation for operation in proxy.OPERATORS):
            return user_value
        raise VectorizationError(f"a {value_type.__name__} is not batched here")

    def _resolve_pandas_value(self, value: TracedValue) -> TracedValue:
        if type(value) is InvariantValue and pandas_rules.is_pandas_object(value.example):
            return pandas_rules.create_selection(self.recorder, value.example)
        return value

    def _expand_sequences(self, value: TracedValue) -> TracedValue:
        """Recursively expands invariant lists and tuples, such as column names or a shape, into items."""
        if type(value) is InvariantValue and type(value.example) in container_rules.SEQUENCE_TYPES:
            value = container_rules.get_guarded_items(self.recorder, value.example)
        return (
            type(value)(map(self._expand_sequences, value))
            if type(value) in container_rules.SEQUENCE_TYPES
            else value
        )

    def _expand_column_names(self, key: TracedValue) -> TracedValue:
        """Converts a pandas Index of column names to a list. It is immutable, so it needs no guard."""
        return (
            list(key.example)
            if type(key) is InvariantValue and pandas_rules.is_string_index(key.example)
            else key
        )

    def _call_special_method(self, value: TracedValue, name: str, *arguments: TracedValue) -> Any:
        """Calls the special method `name` that the user's class defines for `value`."""
        is_invariant = type(value) is InvariantValue
        method = (
            attribute_lookup.find_class_attribute(self._guards, value.example, name) if is_invariant else None
        )
        if type(method) is not FunctionType:
            raise VectorizationError(f"{name} of a {type(get_example(value)).__name__} is not batched")
        return self._call_function(BoundMethod(method, value), self.wrap_value(arguments), {})

    def reject_operation(self, reason: str) -> None:
        raise VectorizationError(reason)

    # Attributes

    def load_attribute(self, value: TracedValue, name: str) -> Any:
        if (attribute := self.find_attribute(value, name)) is MISSING:
            raise VectorizationError(f"there is no attribute {name}")
        return attribute

    def find_attribute(self, value: TracedValue, name: str) -> Any:
        value = self._resolve_pandas_value(value)
        if type(value) is pandas_rules.ConvertedSelection and name == "values":
            return function_rules.convert_value(self.recorder, value, operator.attrgetter(name))
        if type(value) in (pandas_rules.PandasSelection, pandas_rules.ConvertedSelection) and name in (
            "to_numpy",
            "astype",
            "tolist",
            "drop",
        ):
            return BoundMethod(name, value)
        if type(value) is pandas_rules.PandasSelection:
            return pandas_rules.get_attribute(self.recorder, value, name)
        example = get_example(value) if type(value) is not BoundMethod else value
        if type(example) in ARRAY_TYPES or type(example) in SCALAR_DTYPES:
            return self._get_numeric_attribute(value, example, name)
        if type(example) is dict and name in _DICT_METHODS:
            return BoundMethod(name, value)
        if type(value) is not InvariantValue or type(example) in container_rules.CONTAINER_TYPES:
            raise VectorizationError(f"{type(example).__name__}.{name} is not batched")
        attribute = attribute_lookup.find_attribute(self._guards, example, name)
        return (
            self._call_function(attribute.method, attribute.arguments, {})
            if type(attribute) is ComputedAttribute
            else attribute
        )

    def _get_numeric_attribute(self, value: TracedValue, concrete_value: Any, name: str) -> Any:
        if type(concrete_value) is torch.Tensor:
            is_python_function = (
                type(member := self._guards.guard_class_attribute(torch.Tensor, name)) is FunctionType
            )
            if (is_python_function and not patch_detection.is_library_function(member)) or name in vars(
                concrete_value
            ):
                raise VectorizationError(f"Tensor.{name} has been patched")
        if not hasattr(type(concrete_value), name):
            raise VectorizationError(f"there is no attribute {name}")
        if name in _METADATA_ATTRIBUTES:
            if type(value) is InvariantValue:
                self.recorder.guard_layout(concrete_value)
            return (
                BoundMethod(name, value)
                if callable(getattr(concrete_value, name))
                else getattr(concrete_value, name)
            )
        if name == "T":
            return function_rules.move_elements(self.recorder, value, operator.attrgetter(name))
        if name not in function_rules.METHOD_RULES and name not in _TENSOR_OPERATORS:
            raise VectorizationError(f"{type(concrete_value).__name__}.{name} is not batched")
        return BoundMethod(name, value)

    # Calls

    def _call_function(
        self, target: TracedValue, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """Calls `target`. `arguments`, `keywords` and the result are wrapped, as user code sees them."""
        if type(target) is BoundMethod:
            name = _MAPPING_VIEWS.get(target.function, target.function)
            if type(name) is str:
                return self.wrap_value(
                    self._call_method(target.instance, name, *self._unwrap_arguments(arguments, keywords))
                )
            return self._call_function(
                InvariantValue(target.function), (self.wrap_value(target.instance), *arguments), keywords
            )
        if type(target) is not InvariantValue:
            raise VectorizationError("it calls a value that is not a function")
        function = target.example
        if type(function) is MethodType:
            return self._call_function(
                BoundMethod(function.__func__, wrap_invariant(function.__self__)), arguments, keywords
            )
        if type(function) is FunctionType and _should_inline(function):
            sandboxed_function = sandbox.create_sandboxed_function(
                self.recorder, function, lambda example: self.wrap_value(wrap_invariant(example))
            )
            return sandboxed_function(*arguments, **keywords)
        if _is_known_function(function, _PASSTHROUGH_BUILTINS) or _is_named_tuple(function):
            return function(*arguments, **keywords)
        if _is_known_function(function, _INTROSPECTION_HANDLERS) and not keywords:
            return _INTROSPECTION_HANDLERS[function](self, *arguments)
        if _is_known_function(function, function_rules.FUNCTION_RULES):
            rule = function_rules.FUNCTION_RULES[function]
            values, options = self._unwrap_arguments(arguments, keywords)
            if function in SCALAR_DTYPES and len(values) == 1 and is_constant(values[0]):
                rule.parameters.bind_arguments([], options)
                return function(values[0])
            return self.wrap_value(function_rules.apply_rule(self.recorder, rule, function, values, options))
        method = attribute_lookup.find_class_attribute(self._guards, function, "__call__")
        if type(method) is FunctionType and _should_inline(method):
            return self._call_function(BoundMethod(method, target), arguments, keywords)
        is_named = issubclass(type(function), type | FunctionType | type(len) | np.ufunc | type(np.clip))
        raise VectorizationError(f"it calls {(function if is_named else type(function)).__name__}")

    def _unwrap_arguments(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[list[TracedValue], dict[str, TracedValue]]:
        values = [self._expand_sequences(self.unwrap_value(argument)) for argument in arguments]
        return values, {
            name: self._expand_sequences(self.unwrap_value(argument)) for name, argument in keywords.items()
        }

    def _call_method(
        self, instance: TracedValue, name: str, arguments: list[TracedValue], keywords: dict[str, TracedValue]
    ) -> TracedValue:
        if name in _DICT_METHODS:
            _DICT_METHODS[name].bind_arguments(arguments, keywords)
            return self._call_dict_method(instance, name, *arguments, **keywords)
        if name in _METADATA_ATTRIBUTES:
            return getattr(instance.example, name)(
                *get_example(_require_constant(arguments)), **_require_constant(keywords)
            )
        if name in _TENSOR_OPERATORS:
            _OPERATOR_PARAMETERS.bind_arguments(arguments, keywords)
            # The method rejects some arguments that the operator accepts, so call it for its errors.
            getattr(instance.example, name)(*get_example(arguments))
            return self.apply_operator(_TENSOR_OPERATORS[name], instance, *arguments)
        if name == "drop" and type(instance) is pandas_rules.PandasSelection:
            return pandas_rules.drop_labels(self.recorder, instance, *arguments, **keywords)

        def call_method(concrete_value: Any, *other_arguments: Any, **options: Any) -> Any:
            return getattr(concrete_value, name)(*other_arguments, **options)

        return function_rules.apply_rule(
            self.recorder, function_rules.METHOD_RULES[name], call_method, [instance, *arguments], keywords
        )

    def _call_dict_method(self, instance: TracedValue, name: str, *arguments: TracedValue) -> TracedValue:
        if name == "get":
            key, default = arguments if len(arguments) == 2 else (*arguments, None)
            return self.get_item(instance, key) if self.has_item(instance, key) else default
        names = list(map(self.unwrap_value, self.iter_items(instance)))
        if name == "keys":
            return dict.fromkeys(_require_constant(names)).keys()
        items_by_key = {
            key: self.wrap_value(self.get_item(instance, key)) for key in _require_constant(names)
        }
        return items_by_key.items() if name == "items" else items_by_key.values()

    def is_instance(self, user_value: Any, classes: Any) -> bool:
        expanded_classes = self._expand_sequences(self.unwrap_value(classes))
        if type(expanded_classes) is tuple:
            return any(self.is_instance(user_value, self.wrap_value(cls)) for cls in expanded_classes)
        cls = get_example(expanded_classes)
        if not isinstance(cls, type) or not patch_detection.is_library_module(type(cls).__module__):
            raise VectorizationError("this isinstance check is not batched")
        if type(user_value) is not TracingProxy:
            return isinstance(user_value, cls)
        value = self.unwrap_value(user_value)
        if type(value) is BoundMethod or (type(value) is pandas_rules.PandasSelection and value.indexer):
            raise VectorizationError("this isinstance check is not batched")
        if type(value) is InvariantValue and type(value.example) not in ARRAY_TYPES:
            return issubclass(self._guards.guard_identity(type, value.example), cls)
        return isinstance(value.example, cls)

    def is_tensor(self, user_value: Any) -> bool:
        return self.is_instance(user_value, self.wrap_value(InvariantValue(torch.Tensor)))

    def call_getattr(self, user_value: Any, name: Any, default: Any = MISSING) -> Any:
        if self.has_attribute(user_value, name) or default is MISSING:
            return self.wrap_value(self.load_attribute(self.unwrap_value(user_value), name))
        return default

    def has_attribute(self, user_value: Any, name: Any) -> bool:
        if (
            type(user_value) is not TracingProxy
            or type(name) is not str
            or sandbox.is_forbidden_attribute(name)
        ):
            raise VectorizationError("this use of getattr or hasattr is not batched")
        return self.find_attribute(self.unwrap_value(user_value), name) is not MISSING

    def call_super(self, *arguments: Any) -> Any:
        if not arguments:
            frame = sandbox.find_sandboxed_frame()
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return self.wrap_value(InvariantValue(SuperObject(*get_example(self.unwrap_value(arguments)))))

    # Containers

    def get_item(self, value: TracedValue, key: TracedValue) -> Any:
        value = self._resolve_pandas_value(value)
        if type(value) is pandas_rules.PandasSelection:
            key = (
                tuple(map(self._expand_column_names, key))
                if type(key) is tuple
                else self._expand_column_names(key)
            )
            return pandas_rules.get_item(self.recorder, value, self._expand_sequences(key))
        value_type = type(get_example(value))
        if value_type in container_rules.CONTAINER_TYPES or (
            value_type is np.ndarray and _is_object_column_lookup(value, key)
        ):
            return container_rules.get_item(self.recorder, value, key)
        if value_type not in ARRAY_TYPES:
            return self._call_special_method(value, "__getitem__", key)
        key = self._expand_sequences(key)
        if type(value) is InvariantValue:
            return array_rules.index_invariant_array(self.recorder, value, key)
        return array_rules.rearrange_elements(
            self.recorder, value, operator.itemgetter(_require_constant(key))
        )

    def get_length(self, value: TracedValue) -> Any:
        value = self._resolve_pandas_value(value)
        example = get_example(value)
        if type(example) in container_rules.CONTAINER_TYPES and type(value) is BatchedValue:
            return container_rules.get_length(self.recorder, value)
        if type(value) is InvariantValue and type(example) in (
            *container_rules.CONTAINER_TYPES,
            *ARRAY_TYPES,
        ):
            return self._guards.guard_equality(len, example)
        return self._call_special_method(value, "__len__") if type(value) is InvariantValue else len(example)

    def iter_items(self, value: TracedValue) -> Iterator[Any]:
        value = self._resolve_pandas_value(value)
        value_type = type(get_example(value))
        if type(value) is pandas_rules.PandasSelection:
            items = function_rules.convert_to_list(self.recorder, value, operator.methodcaller("tolist"))
            # iterating a pandas object yields Python numbers
            if pandas_rules.is_pandas_object(value.example):
                return self.iter_items(items)
        elif type(value) is InvariantValue and value_type in container_rules.CONTAINER_TYPES:
            return map(self.wrap_value, container_rules.get_guarded_items(self.recorder, value.example))
        elif value_type is dict:
            return iter(container_rules.get_keys(self.recorder, value))
        elif value_type in ARRAY_TYPES or value_type in container_rules.CONTAINER_TYPES:
            return iter(
                [self.wrap_value(self.get_item(value, index)) for index in range(self.get_length(value))]
            )
        iterator: Iterator[Any] = self._call_special_method(value, "__iter__")
        return iterator

    def has_item(self, value: TracedValue, key: TracedValue) -> Any:
        value_type = type(get_example(value))
        if not is_constant(key):
            raise VectorizationError("`in` is not batched for a value that depends on the sample")
        if type(value) is InvariantValue and value_type is dict:
            return self._guards.guard_identity(operator.contains, value.example, key)
        if value_type in (list, tuple, dict):
            return key in list(self.iter_items(value))
        if (
            pandas_rules.is_pandas_object(get_example(value))
            and (selection := self._resolve_pandas_value(value)).has_column_axis
        ):
            return key in selection.column_positions.index
        return self._call_special_method(value, "__contains__", key)

    # Operators

    def evaluate_condition(self, value: TracedValue) -> Any:
        if type(value) is BoundMethod:
            return True
        if type(example := get_example(value)) in container_rules.CONTAINER_TYPES:
            return self.get_length(value) > 0
        if type(value) is not InvariantValue or type(example) in ARRAY_TYPES:
            return arithmetic_rules.evaluate_condition(
                self.recorder, function_rules.to_batched_numeric(self.recorder, value)
            )
        if attribute_lookup.find_class_attribute(self._guards, example, "__bool__") is not MISSING:
            return self._call_special_method(value, "__bool__")
        return (
            attribute_lookup.find_class_attribute(self._guards, example, "__len__") is MISSING
            or self.get_length(value) > 0
        )

    def apply_operator(self, operation: Callable[..., Any], *operands: TracedValue) -> Any:
        examples = list(map(get_example, operands))
        if any(type(example) in ARRAY_TYPES for example in examples) or all(
            type(example) in SCALAR_DTYPES for example in examples
        ):
            return arithmetic_rules.apply_operator(self.recorder, operation, *operands)
        if operation in (operator.eq, operator.ne) and all(map(self._has_default_equality, operands)):
            return operation(*examples)
        if (
            operation is operator.add
            and type(examples[0]) is type(examples[1]) in container_rules.SEQUENCE_TYPES
        ):
            return type(examples[0])([item for operand in operands for item in self._list_items(operand)])
        raise VectorizationError(f"this operator is not batched for a {type(examples[0]).__name__}")

    def apply_inplace_operator(
        self, operation: Callable[..., Any], value: TracedValue, other: TracedValue
    ) -> Any:
        if type(get_example(value)) not in SCALAR_DTYPES:
            raise VectorizationError("it changes a value in place")
        return self.apply_operator(operation, value, other)

    def _list_items(self, value: TracedValue) -> list[TracedValue]:
        return (
            list(value)
            if type(value) in container_rules.SEQUENCE_TYPES
            else self.unwrap_value(list(self.iter_items(value)))
        )

    def _has_default_equality(self, value: TracedValue) -> bool:
        if type(value) is not InvariantValue:
            return is_constant(value)
        methods = [
            attribute_lookup.find_class_attribute(self._guards, value.example, name)
            for name in ("__eq__", "__ne__")
        ]
        return methods == [object.__eq__, object.__ne__]


_INTROSPECTION_HANDLERS: dict[Any, Callable[..., Any]] = {
    len: lambda _, user_value: len(user_value),
    isinstance: ProxyInterpreter.is_instance,
    torch.is_tensor: ProxyInterpreter.is_tensor,
    getattr: ProxyInterpreter.call_getattr,
    hasattr: ProxyInterpreter.has_attribute,
    super: ProxyInterpreter.call_super,
}


def _require_constant(value: Any) -> Any:
    if array_rules.is_non_constant(list(value.values()) if type(value) is dict else value):
        raise VectorizationError("an index or an argument depends on the sample, or on an array")
    return value


def _is_object_column_lookup(value: TracedValue, key: TracedValue) -> bool:
    is_column = type(value) is InvariantValue and value.example.dtype == object and value.example.ndim == 1
    return is_column and type(key) is BatchedValue and not get_shape(key.example)


def _is_known_function(function: object, known_functions: Any) -> bool:
    """Tests membership only for library types, since hashing a user's object could run user code."""
    return (
        patch_detection.is_library_module(type(function).__module__)
        and callable(function)
        and function in known_functions
    )


def _should_inline(function: FunctionType) -> bool:
    return (
        not patch_detection.is_library_function(function)
        or function.__globals__["__name__"] in _INLINED_MODULES
    )


def _is_named_tuple(cls: Any) -> bool:
    """Returns whether `cls` is a namedtuple without user code, since its instances are not proxied."""
    if type(cls) is not type or cls.__bases__ != (tuple,) or not hasattr(cls, "_fields"):
        return False
    methods = [
        member
        for member in vars(cls).values()
        if type(member) in (FunctionType, property, staticmethod, classmethod)
    ]
    functions = [getattr(method, "__func__", method) for method in methods]
    modules = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
    is_builtin = all(name == "collections" or name.startswith("namedtuple_") for name in modules)
    return is_builtin and all(map(is_constant, vars(cls)["_field_defaults"].values()))


def _format_user_locations(stack: Iterator[tuple[FrameType, int]]) -> list[str]:
    return [
        f"{format_location(frame.f_code.co_filename, line)}: "
        for frame, line in stack
        if sandbox.SANDBOX_MARKER_KEY in frame.f_globals
    ]


def describe_trace_error(error: Exception) -> str:
    """Returns the source location in user code where tracing stopped, followed by the reason."""
    if isinstance(error, sandbox.UnsupportedBytecodeError):
        return str(error)
    # Store no frame in a variable: that reference cycle would keep the epoch's objects alive until the next
    # garbage collection.
    lines = [
        *reversed(_format_user_locations(traceback.walk_stack(sys._getframe(1)))),
        *_format_user_locations(traceback.walk_tb(error.__traceback__)),
    ]
    reason = str(error) if isinstance(error, VectorizationError) else f"{type(error).__name__} was raised"
    return "".join(lines[-1:]) + reason
