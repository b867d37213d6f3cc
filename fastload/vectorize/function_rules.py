"""The batching rules for supported numpy and torch functions and methods."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastload.vectorize import array_rules, container_rules, pandas_rules
from fastload.vectorize.cast_rules import create_cast
from fastload.vectorize.program import ProgramRecorder
from fastload.vectorize.values import (
    ARRAY_TYPES,
    SCALAR_DTYPES,
    BatchedValue,
    InvariantValue,
    NumpyArray,
    TracedValue,
    VectorizationError,
    find_numeric_dtype,
    get_dtype,
    get_dtype_bounds,
    get_example,
    get_shape,
    is_constant,
    is_within_bounds,
    view_as_array,
)

BoundCall = Callable[[Any], Any]  # the eager function, with all arguments but the first bound
BatchingRule = Callable[[ProgramRecorder, TracedValue, BoundCall], TracedValue]

_MAX_CONSTANT_ELEMENTS = 1 << 20


def to_batched_numeric(recorder: ProgramRecorder, value: TracedValue) -> BatchedValue:
    if type(value) is not BatchedValue:
        if type(value) is not InvariantValue and not is_constant(value):
            raise VectorizationError(f"the call is not batched for a {type(get_example(value)).__name__}")
        value = recorder.broadcast_value(value)
    get_dtype(value.example)
    batched: BatchedValue = value
    return batched


def _find_invariant_view(
    recorder: ProgramRecorder, value: TracedValue, call: BoundCall
) -> InvariantValue | None:
    """Returns the result of `call` if `value` is an invariant array and the result is a view of it."""
    if type(value) is not InvariantValue or type(value.example) not in ARRAY_TYPES:
        return None
    source, result = recorder.create_guarded_view(value.example), call(value.example)
    is_view = type(result) in ARRAY_TYPES and np.may_share_memory(source, view_as_array(result))
    return InvariantValue(result) if is_view else None


def convert_value(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for calls that preserve the elements and their order, but may change the type and dtype."""
    if view := _find_invariant_view(recorder, value, call):
        return view
    if type(value) is pandas_rules.PandasSelection:
        return pandas_rules.convert_selection(recorder, value, call)
    if type(value) is pandas_rules.ConvertedSelection:
        batched, example_result = value.values, call(value.example)
    elif type(value) in container_rules.SEQUENCE_TYPES:
        return join_values(recorder, value, call)
    elif type(value) is BatchedValue and type(value.example) in container_rules.SEQUENCE_TYPES:
        return container_rules.convert_to_array(recorder, value, call)
    else:
        batched = to_batched_numeric(recorder, value)
        example_result = call(batched.example)
    if type(example_result) is torch.Tensor and (example_result.requires_grad or not example_result.is_cpu):
        raise VectorizationError("the tensor requires grad or is not on the CPU")
    source_dtype, target_dtype, shape = (
        get_dtype(batched.example),
        get_dtype(example_result),
        get_shape(example_result),
    )
    if source_dtype == target_dtype and shape == get_shape(batched.example):
        return recorder.add_alias(example_result, batched)
    if math.prod(shape) != batched.example_batch.size:
        raise VectorizationError("the batched call returns a different result")
    cast, batch_shape = create_cast(source_dtype, target_dtype, batched.bounds), (-1, *shape)
    preserves_bounds = (
        batched.bounds
        and target_dtype.kind in "iu"
        and is_within_bounds(batched.bounds, get_dtype_bounds(target_dtype))
    )
    return recorder.add_step(
        example_result,
        lambda column: cast(column).reshape(batch_shape),
        batched,
        bounds=batched.bounds if preserves_bounds else None,
    )


def convert_to_tensor(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for `torch.tensor`, which always copies."""
    if type(value) in container_rules.SEQUENCE_TYPES and any(
        get_shape(get_example(item)) for item in _flatten_sequences(value)
    ):
        raise VectorizationError("torch warns when creating a tensor from a list of arrays")
    if (
        type(value) in (pandas_rules.PandasSelection, pandas_rules.ConvertedSelection)
        and value.has_row_axis
        and pandas_rules.is_pandas_object(value.example)
    ):
        raise VectorizationError("torch raises for a series with no label 0")
    return convert_value(recorder, value, call)


def convert_to_shared_tensor(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    return convert_to_tensor(
        recorder, value, lambda concrete_value: call(recorder.alias_as_writable(concrete_value))
    )


def convert_to_legacy_tensor(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for `torch.FloatTensor` and similar constructors, which treat a number as a size."""
    if type(get_example(value)) in (*SCALAR_DTYPES, torch.Size):
        raise VectorizationError("the tensor is uninitialized")
    return convert_to_shared_tensor(recorder, value, call)


def convert_to_list(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for `tolist`, which returns a number for a scalar."""
    if type(value) is pandas_rules.PandasSelection:
        if not (value.has_column_axis and not value.has_row_axis):
            raise VectorizationError("only one row is batched as a list")
        cells = (
            pandas_rules.get_attribute(recorder, value, "values")
            if pandas_rules.is_pandas_object(value.example)
            else value
        )
        return convert_to_list(recorder, to_batched_numeric(recorder, cells), call)
    batched = to_batched_numeric(recorder, value)
    if not get_shape(batched.example):
        return convert_value(recorder, batched, call)
    return container_rules.add_object_read_step(recorder, call(batched.example), np.ndarray.tolist, batched)


def move_elements(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for calls that only select and move elements."""
    return _find_invariant_view(recorder, value, call) or array_rules.rearrange_elements(
        recorder, to_batched_numeric(recorder, value), call
    )


def _flatten_sequences(value: TracedValue) -> list[TracedValue]:
    return (
        [leaf for item in value for leaf in _flatten_sequences(item)]
        if type(value) in container_rules.SEQUENCE_TYPES
        else [value]
    )


def _replace_leaves(value: TracedValue, get_leaf: Callable[[], object]) -> Any:
    return (
        type(value)(_replace_leaves(item, get_leaf) for item in value)
        if type(value) in container_rules.SEQUENCE_TYPES
        else get_leaf()
    )


def join_values(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for stacking or concatenating a list. Applying `call` to element indices gives the layout."""
    if type(value) not in container_rules.SEQUENCE_TYPES:
        raise VectorizationError("the call is batched only for a list that __getitem__ builds")
    if not array_rules.is_non_constant(value):
        return InvariantValue(call(value))
    parts = [to_batched_numeric(recorder, item) for item in _flatten_sequences(value)]
    example_result = call(get_example(value))
    dtype, sizes = get_dtype(example_result), [part.example_batch.size for part in parts]
    if (
        np.__version__ < "2"
        and len({part.example_batch.dtype for part in parts}) > 1
        and type(example_result) is np.ndarray
    ):
        raise VectorizationError("in numpy 1, the result's dtype may depend on a scalar's value")
    ends, batch_shape = np.cumsum(sizes).tolist(), (-1, *get_shape(example_result))
    part_indices = iter(map(_create_element_indices, parts, ends))
    source_indices = (
        np.asarray(call(_replace_leaves(value, lambda: next(part_indices)))).astype(np.int64).ravel()
    )
    # A narrow dtype may truncate the indices.
    if not np.array_equal(np.sort(source_indices), np.arange(ends[-1])):
        raise VectorizationError("the batched call returns a different result")
    is_in_order = bool((np.diff(source_indices) == 1).all())
    casts = [create_cast(part.example_batch.dtype, dtype, part.bounds) for part in parts]

    def concatenate(*columns: NumpyArray) -> NumpyArray:
        flat = [cast(column).reshape(len(column), -1) for cast, column in zip(casts, columns, strict=True)]
        joined = np.concatenate(flat, axis=1)
        return (joined if is_in_order else joined[:, source_indices]).reshape(batch_shape)

    return recorder.add_step(example_result, concatenate, *parts)


def _create_element_indices(part: BatchedValue, end: int) -> Any:
    element_indices = np.arange(end - part.example_batch.size, end).reshape(get_shape(part.example))
    if type(part.example) is torch.Tensor:
        return torch.from_numpy(element_indices)
    return int(element_indices) if type(part.example) in SCALAR_DTYPES else element_indices


def make_constant_like(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    """Rule for `zeros_like` and similar, which use only the shape and dtype that all samples share."""
    return InvariantValue(call(to_batched_numeric(recorder, value).example))


def make_constant(recorder: ProgramRecorder, value: TracedValue, call: BoundCall) -> TracedValue:
    if array_rules.is_non_constant(value):
        raise VectorizationError("the size depends on the sample")
    constant = call(value)
    if find_numeric_dtype(constant) is None or math.prod(constant.shape) > _MAX_CONSTANT_ELEMENTS:
        raise VectorizationError("the array is too large, or is not numeric")
    return InvariantValue(constant)


class ModeledParameters(NamedTuple):
    """The parameters whose effect a rule reproduces, excluding the value that the call applies to."""

    positional_names: tuple[str, ...]
    keyword_names: frozenset[str]
    variadic_name: str  # the parameter that takes any further positional arguments, or ""

    @classmethod
    def from_signature(cls, signature: str) -> "ModeledParameters":
        """Parses a parameter list in Python's syntax, such as "dtype, *, copy" or "*shape"."""
        head, _, tail = signature.partition("*")
        variadic_name, _, keyword_only = tail.partition(",")
        positional_names = tuple(re.findall(r"\w+", head))
        keyword_names = frozenset([*positional_names, *re.findall(r"\w+", keyword_only)])
        return cls(positional_names, keyword_names, variadic_name)

    def bind_arguments(self, arguments: list[TracedValue], keywords: dict[str, TracedValue]) -> list[str]:
        """Returns the parameter name of each of `arguments`. Raises if any argument is not modeled."""
        names = [*self.positional_names, *[self.variadic_name] * len(arguments)][: len(arguments)]
        if "" in names:
            raise VectorizationError(f"the call is not batched with {len(arguments)} further arguments")
        if unmodeled_names := keywords.keys() - self.keyword_names:
            raise VectorizationError(f"the call is not batched with the argument {min(unmodeled_names)}")
        return names


class CallRule(NamedTuple):
    apply: BatchingRule
    parameters: ModeledParameters


def _parse_rules(signatures: dict[BatchingRule, str]) -> dict[str, CallRule]:
    """Parses entries such as "zeros|ones(dtype)", which gives two names the same parameters."""
    return {
        name: CallRule(rule, ModeledParameters.from_signature(signature))
        for rule, entries in signatures.items()
        for names, signature in re.findall(r"([\w|]+)\((.*?)\)", entries)
        for name in names.split("|")
    }


# Each signature omits the first parameter, and stops before the first positional one that is not modeled.
_NUMPY_SIGNATURES: dict[BatchingRule, str] = {
    convert_value: "array|asarray(dtype, *, copy, device) ascontiguousarray(dtype) copy()",
    move_elements: (
        "reshape(shape) ravel() squeeze|expand_dims|flip(axis) transpose(axes) swapaxes(axis1, axis2) "
        "moveaxis(source, destination) roll(shift, axis) tile(reps) repeat(repeats, axis)"
    ),
    join_values: "stack|concatenate(axis, *, dtype) hstack|vstack(*, dtype) column_stack()",
    make_constant_like: "zeros_like|ones_like(dtype, *, device) full_like(fill_value, dtype, *, device)",
    make_constant: (
        "zeros|ones(dtype, *, device) full(fill_value, dtype, *, device) "
        "arange(stop, step, dtype, *, device) eye(M, k, dtype, *, device)"
    ),
}
_TORCH_SIGNATURES: dict[BatchingRule, str] = {
    convert_to_tensor: "tensor(*, dtype, device)",
    convert_to_shared_tensor: "from_numpy() as_tensor(dtype, device)",
    convert_to_legacy_tensor: "Tensor|FloatTensor|DoubleTensor|LongTensor|IntTensor|BoolTensor(*, device)",
    convert_value: "clone()",
    move_elements: (
        "reshape(shape) flatten(start_dim, end_dim) squeeze|unsqueeze(dim, *, axis) transpose(dim0, dim1) "
        "permute|flip(dims) t() roll(shifts, dims)"
    ),
    join_values: "stack|cat|concat(dim, *, axis) hstack|vstack()",
    make_constant_like: "zeros_like|ones_like(*, dtype, device) full_like(fill_value, *, dtype, device)",
    make_constant: "zeros|ones|arange|eye(*size, dtype, device) full(fill_value, *, dtype, device)",
}
# A method's signature must hold for each of numpy, torch and pandas that defines it.
_METHOD_SIGNATURES: dict[BatchingRule, str] = {
    convert_value: (
        "astype(dtype, *, copy) to_numpy(dtype, copy) to(device, dtype, *, copy) type(dtype) "
        "copy|item|float|double|half|long|int|short|bool|byte|clone|detach|contiguous|cpu|numpy()"
    ),
    move_elements: (
        "reshape(*shape, copy) view(*shape, dtype) expand(*size) flatten(start_dim, end_dim) ravel|t() "
        "squeeze|unsqueeze(*dim, dim, axis) transpose|swapaxes|permute|flip(*dims, dims) "
        "repeat(*repeats, axis)"
    ),
    convert_to_list: "tolist()",
}
FUNCTION_RULES: dict[Any, CallRule] = {
    getattr(module, name): rule
    for module, signatures in ((np, _NUMPY_SIGNATURES), (torch, _TORCH_SIGNATURES))
    for name, rule in _parse_rules(signatures).items()
} | dict.fromkeys(SCALAR_DTYPES, CallRule(convert_value, ModeledParameters.from_signature("")))
METHOD_RULES = _parse_rules(_METHOD_SIGNATURES)
_DEVICE_PREFIXES = ("cuda", "mps", "xpu", "xla", "meta", "torch.cuda")


def apply_rule(
    recorder: ProgramRecorder,
    rule: CallRule,
    function: Callable[..., Any],
    arguments: list[TracedValue],
    keywords: dict[str, TracedValue],
) -> TracedValue:
    """Applies `rule` to `arguments[0]`. The other arguments must be the same for every sample."""
    if not arguments:
        raise VectorizationError("the call is not batched without a positional argument")
    names = rule.parameters.bind_arguments(arguments[1:], keywords)
    other_arguments = list(map(_resolve_constant_argument, names, arguments[1:]))
    options = {name: _resolve_constant_argument(name, argument) for name, argument in keywords.items()}
    return rule.apply(
        recorder, arguments[0], lambda concrete_value: function(concrete_value, *other_arguments, **options)
    )


def _resolve_constant_argument(name: str, value: TracedValue) -> Any:
    # A type that has a rule is being used as a dtype.
    if type(value) is InvariantValue and isinstance(value.example, type) and value.example in FUNCTION_RULES:
        return value.example
    if array_rules.is_non_constant(value):
        raise VectorizationError("an argument depends on the sample, or on an array")
    # Any other string selects a mode, such as the memory order in numpy's `flatten("F")`.
    is_mode = type(value) in (str, bytes) and name not in ("dtype", "device")
    is_device = (
        type(value) is torch.device
        or (type(value) is str and value.startswith(_DEVICE_PREFIXES))
        or (type(value) is int and name == "device")
    )
    if is_mode or (is_device and str(value) != "cpu"):
        raise VectorizationError(f"the call is not batched with the argument {value!r}")
    return value
