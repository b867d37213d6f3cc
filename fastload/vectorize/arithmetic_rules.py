"""Batching rules for element-wise operators, limited to those that every library rounds exactly."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastload.vectorize.cast_rules import create_cast, get_safe_bounds, require_within_bounds
from fastload.vectorize.program import ProgramRecorder
from fastload.vectorize.values import (
    PYTHON_SCALAR_DTYPES,
    BatchedValue,
    IntegerBounds,
    InvariantValue,
    NumpyArray,
    NumpyDType,
    TracedValue,
    VectorizationError,
    get_bounds,
    get_dtype,
    get_example,
    get_shape,
    is_within_bounds,
    view_as_array,
)

OperatorFunction = Callable[..., Any]

COMPARISON_OPERATORS: tuple[OperatorFunction, ...] = (
    operator.eq,
    operator.ne,
    operator.lt,
    operator.le,
    operator.gt,
    operator.ge,
)
_DIVISION_OPERATORS: tuple[OperatorFunction, ...] = operator.truediv, operator.floordiv, operator.mod
BINARY_OPERATORS: tuple[OperatorFunction, ...] = (
    operator.add,
    operator.sub,
    operator.mul,
    *_DIVISION_OPERATORS,
)
UNARY_OPERATORS: tuple[OperatorFunction, ...] = operator.neg, operator.abs
_HAS_VALUE_BASED_PROMOTION = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def apply_operator(
    recorder: ProgramRecorder, operation: OperatorFunction, *values: TracedValue
) -> BatchedValue:
    """Records `operation` on `values`, cast to the dtype in which the eager call computes."""
    operands = [
        recorder.broadcast_value(operand) if type(operand) is InvariantValue else operand
        for operand in values
    ]
    examples = list(map(get_example, operands))
    _check_operands(operation, operands, examples)
    example_result = operation(*examples)
    dtype = get_dtype(examples[0] + examples[1] if operation in COMPARISON_OPERATORS else example_result)
    is_integral, result_bounds, may_overflow = dtype.kind in "iu", None, False
    if operation not in COMPARISON_OPERATORS:
        is_flooring = operation in (operator.floordiv, operator.mod)
        if dtype.kind == "b" or (is_flooring and not is_integral):
            raise VectorizationError(f"this operator is not batched for {dtype}")
        if is_integral:
            result_bounds = _compute_result_bounds(operation, list(map(get_bounds, operands)))
            may_overflow = not is_within_bounds(result_bounds, get_safe_bounds(dtype))
    if dtype == np.float16:
        raise VectorizationError("float16 arithmetic differs between libraries")
    readers = [_create_operand_reader(operand, dtype, len(get_shape(example_result))) for operand in operands]
    is_division, safe_bounds = (
        operation in _DIVISION_OPERATORS,
        get_safe_bounds(dtype) if is_integral else (0, 0),
    )

    def compute(*columns: NumpyArray) -> Any:
        arrays = list(map(operator.call, readers, columns))
        if is_division and not arrays[1].all():
            raise VectorizationError("it divides by zero")
        if may_overflow:  # Python's integers would grow, and numpy's scalars would warn
            require_within_bounds(operation(*(array.astype(np.float64) for array in arrays)), safe_bounds)
        return operation(*arrays)

    inputs = [operand if type(operand) is BatchedValue else recorder.index for operand in operands]
    return recorder.add_step(example_result, compute, *inputs, bounds=None if may_overflow else result_bounds)


def _check_operands(operation: OperatorFunction, operands: list[TracedValue], examples: list[Any]) -> None:
    dtypes = list(map(get_dtype, examples))
    if any(type(example) is torch.Tensor for example in examples):
        if not all(
            type(example) in (torch.Tensor, np.float64, *PYTHON_SCALAR_DTYPES) for example in examples
        ):
            raise VectorizationError("it mixes tensors with numpy values")
        if type(examples[0]) is not torch.Tensor and operation in _DIVISION_OPERATORS:
            raise VectorizationError("torch divides a number by a tensor in two steps")
    elif _HAS_VALUE_BASED_PROMOTION and len(set(dtypes)) > 1 and any(map(get_shape, examples)):
        has_scalars = any(
            type(operand) is BatchedValue and not get_shape(operand.example) for operand in operands
        )
        if has_scalars:
            raise VectorizationError("in numpy 1, the result's dtype depends on the scalar's value")


def _create_operand_reader(
    operand: TracedValue, dtype: NumpyDType, ndim: int
) -> Callable[[NumpyArray], NumpyArray]:
    """Returns a function that casts `operand`'s column to `dtype` and aligns its axes for broadcasting."""
    if type(operand) is not BatchedValue:
        constant = create_cast(get_dtype(operand), dtype)(view_as_array(operand).reshape((1,) * (ndim + 1)))
        return lambda _: constant
    cast = create_cast(get_dtype(operand.example), dtype, operand.bounds)
    if missing_ndim := ndim - len(get_shape(operand.example)):
        key = (slice(None), *[None] * missing_ndim)
        return lambda column: cast(column)[key]
    return cast


def _compute_result_bounds(operation: OperatorFunction, operand_bounds: list[IntegerBounds]) -> IntegerBounds:
    if operation in (operator.floordiv, operator.mod, operator.abs):
        max_magnitude = max(map(abs, operand_bounds[-1] if operation is operator.mod else operand_bounds[0]))
        is_non_negative = operation is operator.abs or all(low >= 0 for low, _ in operand_bounds)
        return 0 if is_non_negative else -max_magnitude, max_magnitude
    corners = list(itertools.starmap(operation, itertools.product(*operand_bounds)))
    return min(corners), max(corners)


def evaluate_condition(recorder: ProgramRecorder, condition: BatchedValue) -> bool:
    """Returns the traced sample's branch, and records a check that every sample takes that branch."""
    get_dtype(condition.example)
    is_true = bool(condition.example)

    def require_same_branch(column: NumpyArray) -> None:
        if np.count_nonzero(column) != (len(column) if is_true else 0):
            raise VectorizationError("the samples take different branches")

    recorder.add_check(require_same_branch, condition)
    return is_true
