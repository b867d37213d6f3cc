"""Batching rules for indexing arrays and tensors, and for rearranging their elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from fastload.vectorize.program import ProgramRecorder, require_small_row
from fastload.vectorize.values import (
    BatchedValue,
    InvariantValue,
    NumpyArray,
    TracedValue,
    VectorizationError,
    get_bounds,
    get_dtype,
    get_example,
    get_shape,
    is_constant,
    view_as_array,
)


def is_non_constant(key: TracedValue) -> bool:
    if type(key) is slice:
        return any(map(is_non_constant, (key.start, key.stop, key.step)))
    if type(key) in (list, tuple):
        return any(map(is_non_constant, key))
    return not is_constant(key)


def require_integer_index(key: TracedValue) -> None:
    """Raises VectorizationError unless `key` is a batched integer. torch treats uint8 as a mask."""
    if (
        type(key) is not BatchedValue
        or get_dtype(key.example).kind not in "iu"
        or get_dtype(key.example) == np.uint8
    ):
        raise VectorizationError("this index type is not batched")


def rearrange_elements(
    recorder: ProgramRecorder, batched: BatchedValue, function: Callable[[Any], Any]
) -> BatchedValue:
    """Batches a `function` that only selects and moves elements, by applying it to their indices."""
    get_dtype(batched.example)
    shape, example_result = get_shape(batched.example), function(batched.example)
    size = batched.example_batch.size
    element_indices = np.arange(size).reshape(shape)
    source_indices = view_as_array(
        function(
            torch.from_numpy(element_indices) if type(batched.example) is torch.Tensor else element_indices
        )
    )
    if not source_indices.size or get_dtype(example_result) != batched.example_batch.dtype:
        raise VectorizationError("the value is empty, or its bytes are read as another dtype")
    if np.array_equal(source_indices.ravel(), element_indices.ravel()):
        result_shape = (-1, *source_indices.shape)
        return recorder.add_step(
            example_result,
            lambda column: column.reshape(result_shape),
            batched,
            bounds=batched.bounds,
            is_view=True,
        )
    if not np.may_share_memory(source_indices, element_indices):
        return recorder.add_step(
            example_result,
            lambda column: column.reshape(-1, size)[:, source_indices],
            batched,
            bounds=batched.bounds,
        )
    dtype, result_shape = batched.example_batch.dtype, source_indices.shape
    offset = int(source_indices.flat[0]) * dtype.itemsize
    strides = [
        size * dtype.itemsize,
        *(stride // source_indices.itemsize * dtype.itemsize for stride in source_indices.strides),
    ]

    def create_view(column: NumpyArray) -> NumpyArray:
        return np.ndarray((len(column), *result_shape), dtype, np.ascontiguousarray(column), offset, strides)

    return recorder.add_step(example_result, create_view, batched, bounds=batched.bounds, is_view=True)


def resolve_slice_window(recorder: ProgramRecorder, key: slice) -> tuple[BatchedValue, int]:
    """Returns the start and width of `key`, checking that all widths match. The caller checks the end."""
    start, stop = key.start, key.stop
    require_integer_index(start)
    require_integer_index(stop)
    if (
        is_non_constant(key.step)
        or key.step not in (None, 1)
        or get_shape(start.example)
        or get_shape(stop.example)
    ):
        raise VectorizationError("this slice is not batched")
    width, may_be_negative = int(stop.example) - int(start.example), get_bounds(start)[0] < 0
    if width < 1:
        raise VectorizationError("the value is empty")

    def require_width(starts: NumpyArray, stops: NumpyArray) -> None:
        if (stops.astype(np.int64, copy=False) - starts).tolist().count(width) != len(starts):
            raise VectorizationError("the samples' slices differ in length")
        if may_be_negative and starts.min() < 0:
            raise VectorizationError("a slice has a negative start")

    recorder.add_check(require_width, start, stop)
    return start, width


def _expand_ellipsis(key: TracedValue, ndim: int) -> list[TracedValue]:
    items = list(key) if type(key) is tuple else [key]
    for position, item in enumerate(items):
        if item is ...:
            indexed_axis_count = sum(other_item is not None for other_item in items) - 1
            return [*items[:position], *[slice(None)] * (ndim - indexed_axis_count), *items[position + 1 :]]
    return items


def _is_basic_index(item: TracedValue) -> bool:
    return item is None or type(item) in (int, np.int64, slice)


def index_invariant_array(
    recorder: ProgramRecorder, invariant: InvariantValue, key: TracedValue
) -> TracedValue:
    """Returns `invariant[key]` for an array or tensor that is the same for every sample."""
    source = recorder.create_guarded_view(invariant.example)
    items = _expand_ellipsis(key, invariant.example.ndim)
    if not is_non_constant(key):
        if all(map(_is_basic_index, items)) and get_shape(subarray := invariant.example[key]):
            return InvariantValue(subarray)  # a view
        return _add_constant_index_step(recorder, invariant.example[key], source, key)
    # Apply the constant part of `key` once, as a view. The axes that vary by sample then move to the front.
    constant_key: list[TracedValue] = []
    axes: list[int] = []
    inputs, widths, list_selection = [], {}, None
    for item in items:
        axis = sum(type(key_item) not in (int, np.int64) for key_item in constant_key)
        if type(item) is slice and is_non_constant(item):
            item, widths[axis] = resolve_slice_window(recorder, item)
        elif type(item) is BatchedValue:
            require_integer_index(item)
            if get_shape(item.example) and (
                constant_key
                or any(is_non_constant(key_item) or not _is_basic_index(key_item) for key_item in items[1:])
            ):
                raise VectorizationError("this index type is not batched")
        elif (
            type(item) is list and list_selection is None and all(type(key_item) is int for key_item in item)
        ):
            list_selection, item = (item, axis - len(axes) + len(widths)), slice(None)
        elif not _is_basic_index(item):
            raise VectorizationError("this index type is not batched")
        if type(item) is BatchedValue:
            axes.append(axis)
            inputs.append(item)
        constant_key.append(slice(None) if type(item) is BatchedValue else item)
    view = _move_varying_axes_first(source[tuple(constant_key)], axes, widths)
    example_result = invariant.example[get_example(key)]
    recorder.program.has_column_reads = True
    if list_selection:
        selected_indices, list_axis = list_selection
        _require_adjacent_advanced_indices(items)
        whole_row = view[(0,) * len(axes)]  # the step copies it before it applies the list
        require_small_row(whole_row.shape)
        recorder.record_copy_cost(whole_row.nbytes)
        return recorder.add_step(
            example_result, lambda *columns: view[columns].take(selected_indices, list_axis + 1), *inputs
        )
    if len(inputs) == 1 and view.flags.c_contiguous and view.flags.aligned:  # or `take` would copy it all
        return recorder.add_step(example_result, lambda column: view.take(column, 0), *inputs)
    return recorder.add_step(example_result, lambda *columns: view[columns], *inputs)


def _add_constant_index_step(
    recorder: ProgramRecorder, example: Any, source: NumpyArray, key: TracedValue
) -> BatchedValue:
    def repeat_value(indices: NumpyArray) -> NumpyArray:
        return np.asarray(source[key])[None].repeat(len(indices), 0)

    return recorder.add_step(example, repeat_value, recorder.index)


def _require_adjacent_advanced_indices(items: list[TracedValue]) -> None:
    """Rejects a list and an integer separated by a slice: numpy and torch order those axes differently."""
    positions = [
        position for position, item in enumerate(items) if item is not None and type(item) is not slice
    ]
    if positions[-1] - positions[0] >= len(positions):
        raise VectorizationError("this index type is not batched")


def _move_varying_axes_first(view: NumpyArray, axes: list[int], widths: dict[int, int]) -> NumpyArray:
    """Returns a view with `axes` first. Each sliding window in `widths` takes its axis's position."""
    order = [axis for axis in range(view.ndim) if axis in widths or axis not in axes]
    for axis, width in widths.items():
        order[order.index(axis)] = view.ndim
        view = sliding_window_view(view, width, axis)
    return view.transpose(*axes, *order)
