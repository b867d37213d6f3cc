"""Dtype casts, limited to values that Python, numpy and torch convert identically and without warnings."""

from collections.abc import Callable

import numpy as np

from fastload.vectorize.values import (
    IntegerBounds,
    NumpyArray,
    NumpyDType,
    VectorizationError,
    get_dtype_bounds,
    is_within_bounds,
)

_FLOAT64_EXACT_BOUNDS = -(1 << 53), 1 << 53  # some casts go through float64, and would round twice
_INT64_SAFE_BOUNDS = -(1 << 62), 1 << 62  # the int64 limits are not representable as float64


def require_within_bounds(values: NumpyArray, bounds: IntegerBounds) -> None:
    if not bounds[0] <= values.min().item() <= values.max().item() <= bounds[1]:  # NaN fails too
        raise VectorizationError("a value is NaN, or out of range for its dtype")


def get_safe_bounds(dtype: NumpyDType) -> IntegerBounds:
    return _INT64_SAFE_BOUNDS if dtype == np.int64 else get_dtype_bounds(dtype)


def create_cast(
    source_dtype: NumpyDType, target_dtype: NumpyDType, bounds: IntegerBounds | None = None
) -> Callable[[NumpyArray], NumpyArray]:
    """Returns a function that casts an array from `source_dtype` to `target_dtype`, checking its range.

    `bounds` are the known bounds of integer values. numpy itself raises on floating-point overflow.
    """
    if source_dtype == target_dtype:
        return lambda values: values
    if target_dtype == np.float16 and source_dtype.itemsize > 2 and source_dtype != np.float32:
        raise VectorizationError("rounding to float16 differs between libraries")
    safe_bounds = get_safe_bounds(target_dtype) if target_dtype.kind in "iu" else _FLOAT64_EXACT_BOUNDS
    if source_dtype.kind == "f":
        is_safe = target_dtype.kind in "fb"
    else:
        is_safe = target_dtype.kind == "b" or is_within_bounds(
            bounds or get_dtype_bounds(source_dtype), safe_bounds
        )

    def cast(values: NumpyArray) -> NumpyArray:
        if not is_safe:
            require_within_bounds(values, safe_bounds)
        return values.astype(target_dtype)

    return cast
