"""The types of traced values, and functions that inspect concrete values."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

NumpyArray: TypeAlias = npt.NDArray[Any]
NumpyDType: TypeAlias = np.dtype[Any]
IntegerBounds = tuple[int, int]  # the inclusive minimum and maximum
# A BatchedValue, an InvariantValue, a PandasSelection, a constant, or a plain container of those.
TracedValue: TypeAlias = Any

_DTYPE_NAMES = "bool uint8 uint16 uint32 int8 int16 int32 int64 float16 float32 float64"
TORCH_DTYPES: dict[NumpyDType, torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in _DTYPE_NAMES.split()
}
_NUMPY_DTYPES = {torch_dtype: numpy_dtype for numpy_dtype, torch_dtype in TORCH_DTYPES.items()}
PYTHON_SCALAR_DTYPES: dict[type, NumpyDType] = {
    bool: np.dtype(bool),
    int: np.dtype("int64"),
    float: np.dtype("float64"),
}
SCALAR_DTYPES = PYTHON_SCALAR_DTYPES | {dtype.type: dtype for dtype in TORCH_DTYPES}
ARRAY_TYPES = (np.ndarray, np.memmap, torch.Tensor)
_CONSTANT_TYPES = {
    *SCALAR_DTYPES,
    str,
    bytes,
    range,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.Size,
}


class VectorizationError(Exception):
    """The dataset, or the current batch, must be fetched row by row."""


@dataclass(eq=False, slots=True)
class BatchedValue:
    """A value that may differ between samples.

    For a batch, it is an array with a leading batch axis if it is numeric, and otherwise a list of the
    original objects.
    """

    example: Any  # the traced sample's concrete value; all samples have its type, dtype and shape
    result_index: int  # its index in the results of `VectorizedProgram.run_steps`
    example_batch: Any  # its step's result for a batch of only the traced sample
    bounds: IntegerBounds | None = None  # set if narrower than the dtype's bounds


@dataclass(eq=False, slots=True)
class InvariantValue:
    """An object that is the same for every sample, such as a module or an array in the dataset."""

    example: Any


def is_constant(value: object) -> bool:
    """Returns whether `value` is immutable, and gives no access to anything mutable."""
    return type(value) in _CONSTANT_TYPES or issubclass(type(value), np.dtype)


def get_example(value: TracedValue) -> Any:
    """Returns the concrete value of `value` for the traced sample."""
    value_type = type(value)
    if is_constant(value):
        return value
    if value_type in (list, tuple):
        return value_type(map(get_example, value))
    if value_type is slice:
        return slice(get_example(value.start), get_example(value.stop), get_example(value.step))
    if value_type is dict:
        return {key: get_example(item) for key, item in value.items()}
    return value.example


def find_numeric_dtype(concrete_value: Any) -> NumpyDType | None:
    """Returns the dtype of a number, or of an array or a tensor of numbers."""
    value_type = type(concrete_value)
    if value_type is torch.Tensor:
        return _NUMPY_DTYPES.get(concrete_value.dtype)
    if value_type in ARRAY_TYPES:
        return concrete_value.dtype if concrete_value.dtype in TORCH_DTYPES else None
    return SCALAR_DTYPES.get(value_type)


def get_dtype(concrete_value: Any) -> NumpyDType:
    if (dtype := find_numeric_dtype(concrete_value)) is None:
        value_type = (
            concrete_value.dtype if type(concrete_value) in ARRAY_TYPES else type(concrete_value).__name__
        )
        raise VectorizationError(f"values of type {value_type} are not batched")
    return dtype


def get_shape(concrete_value: Any) -> tuple[int, ...]:
    return tuple(concrete_value.shape) if type(concrete_value) in ARRAY_TYPES else ()


def view_as_array(concrete_value: Any) -> NumpyArray:
    """Returns a numpy view of `concrete_value`. Unlike `Tensor.numpy`, it leaves a tensor resizable."""
    return (
        np.from_dlpack(concrete_value)
        if type(concrete_value) is torch.Tensor
        else np.asarray(concrete_value, find_numeric_dtype(concrete_value))
    )


def get_bounds(value: TracedValue) -> IntegerBounds:
    """Returns the bounds of an integer or boolean `value` over all samples."""
    if type(value) is not BatchedValue:
        return int(value), int(value)
    return value.bounds or get_dtype_bounds(get_dtype(value.example))


def get_dtype_bounds(dtype: NumpyDType) -> IntegerBounds:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def is_within_bounds(inner: IntegerBounds, outer: IntegerBounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
