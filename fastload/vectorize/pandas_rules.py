"""Batching rules for pandas objects. A selection stays lazy until its cells are read from the arrays."""

import dataclasses
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastload.system.compat import pandas_private
from fastload.vectorize import array_rules, container_rules
from fastload.vectorize.cast_rules import create_cast
from fastload.vectorize.program import ProgramRecorder
from fastload.vectorize.values import (
    BatchedValue,
    NumpyArray,
    NumpyDType,
    TracedValue,
    VectorizationError,
    find_numeric_dtype,
    get_dtype,
    get_example,
    get_shape,
)

_FULL_SLICE = slice(None)
_SELECTION_MICROSECONDS = 8.0  # the minimum cost of any pandas selection


@dataclass(eq=False, frozen=True)
class PandasSelection:
    """A selection of rows and columns from a DataFrame or Series that the dataset holds."""

    example: Any  # a DataFrame, a Series or an array
    source_frame: Any
    column_positions: Any  # one column's position, or a Series of positions indexed by label
    # Each sample's row position or window of positions. None selects all rows.
    row_positions: BatchedValue | None = None
    indexer: str = ""  # "iloc", "loc", "iat" or "at", if that attribute was just accessed

    @property
    def has_row_axis(self) -> bool:
        return self.row_positions is None or bool(get_shape(self.row_positions.example))

    @property
    def has_column_axis(self) -> bool:
        return type(self.column_positions) is not int


def is_pandas_object(concrete_value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(concrete_value) in (pandas.DataFrame, pandas.Series)


def is_string_index(concrete_value: Any) -> bool:
    """Returns whether `concrete_value` is a pandas Index of strings, such as `frame.columns[:-1]`."""
    pandas = sys.modules.get("pandas")
    return (
        pandas is not None
        and type(concrete_value) is pandas.Index
        and all(type(label) is str for label in concrete_value)
    )


def create_selection(recorder: ProgramRecorder, frame: Any) -> PandasSelection:
    internal_objects = pandas_private.get_internal_objects(frame)

    def is_unchanged(current_frame: Any) -> bool:
        current_objects = pandas_private.get_internal_objects(current_frame)
        return len(current_objects) == len(internal_objects) and all(
            map(operator.is_, current_objects, internal_objects)
        )

    if recorder.is_first_visit(frame):
        recorder.guards.guard_identity(is_unchanged, frame)
    pandas = sys.modules["pandas"]
    if hasattr(getattr(pandas.options, "future", None), "python_scalars"):
        # This option changes the type of a cell.
        recorder.guards.guard_equality(pandas.get_option, "future.python_scalars")
    if frame.ndim == 1:
        return PandasSelection(frame, frame, 0)
    if frame.columns.nlevels > 1:
        raise VectorizationError("the columns have several levels")
    return PandasSelection(frame, frame, pandas.Series(np.arange(frame.shape[1]), frame.columns))


def get_attribute(recorder: ProgramRecorder, selection: PandasSelection, name: str) -> TracedValue:
    """Returns the attribute `name` of `selection`. Methods are not supported here."""
    if name == "shape":
        return tuple(selection.example.shape)
    if is_pandas_object(selection.example) and not selection.indexer:
        if name in ("iloc", "loc", "iat", "at"):
            return dataclasses.replace(selection, indexer=name)
        if name == "values":
            return _read_cells_if_ready(
                recorder, dataclasses.replace(selection, example=selection.example.values)
            )
        if (
            selection.has_column_axis
            and not hasattr(type(selection.example), name)
            and name not in vars(selection.example)
        ):
            return get_item(recorder, selection, name)
    raise VectorizationError(f"pandas' {name} is not batched")


def get_item(recorder: ProgramRecorder, selection: PandasSelection, key: TracedValue) -> TracedValue:
    """Returns `selection[key]`."""
    example, indexer = selection.example, selection.indexer
    is_array = not is_pandas_object(example)
    by_label = indexer in ("loc", "at") or not (indexer or is_array or type(key) is slice)
    row_key: TracedValue = _FULL_SLICE
    column_key: TracedValue = _FULL_SLICE
    if not selection.has_row_axis or (selection.has_column_axis and by_label and not indexer):
        column_key = key
    elif selection.has_column_axis and type(key) is tuple and len(key) == 2:
        row_key, column_key = key
    else:
        row_key = key
    if array_rules.is_non_constant(column_key) or isinstance(column_key, tuple):
        raise VectorizationError("this column selection is not batched")
    rows = _select_rows(recorder, selection, row_key, by_label)
    example_result = (getattr(example, indexer) if indexer else example)[get_example(key)]
    columns = selection.column_positions
    if column_key is not _FULL_SLICE:
        if by_label or not (indexer or is_array):
            columns = columns.loc[column_key] if indexer else columns[column_key]
        else:
            columns = columns.iloc[column_key]
        columns = columns if is_pandas_object(columns) else int(columns)
    recorder.program.saved_microseconds += 0.0 if is_array else _SELECTION_MICROSECONDS
    result = PandasSelection(example_result, selection.source_frame, columns, rows)
    # pandas reads one cell without building its row, unless column labels repeat.
    if not (is_array or example.ndim == 1 or result.has_row_axis) and (
        result.has_column_axis or not example.columns.is_unique
    ):
        _require_stable_row_dtype(recorder, selection, result)
    return _read_cells_if_ready(recorder, result)


def _require_stable_row_dtype(
    recorder: ProgramRecorder, frame: PandasSelection, row: PandasSelection
) -> None:
    """Records a check that no missing value changes how pandas converts `row` to one dtype.

    A missing value in a categorical column of integers or booleans widens the row's dtype. In a row with
    a nullable dtype, the NaN of any column becomes `pandas.NA`.
    """
    assert row.row_positions is not None
    pandas, row_dtype = sys.modules["pandas"], getattr(row.example, "dtype", None)
    if row_dtype is None or isinstance(row_dtype, pandas.SparseDtype):  # a cell's type depends on its value
        raise VectorizationError(f"rows of {row_dtype} are not batched")
    is_nullable = not isinstance(row_dtype, np.dtype) and row_dtype.kind in "iufb"
    columns = set(frame.column_positions.tolist())
    checked_blocks = [
        values.T if values.ndim == 2 else values
        for values, block_columns in pandas_private.get_blocks(frame.source_frame)
        if not columns.isdisjoint(block_columns)
        and (is_nullable or (type(values) is pandas.Categorical and values.categories.dtype.kind in "iub"))
    ]

    def require_no_missing_values(positions: NumpyArray) -> None:
        if any(pandas.isna(values[positions]).any() for values in checked_blocks):
            raise VectorizationError("a row has a missing value, which may change its dtype")

    if checked_blocks:
        recorder.add_check(require_no_missing_values, row.row_positions)


def _select_rows(
    recorder: ProgramRecorder, selection: PandasSelection, key: TracedValue, by_label: bool
) -> BatchedValue | None:
    if type(key) is slice and not array_rules.is_non_constant(key) and key == _FULL_SLICE:
        return selection.row_positions
    index = selection.source_frame.index
    if selection.row_positions is not None:
        if (
            by_label
            or array_rules.is_non_constant(key)
            or (not selection.indexer and index.dtype.kind == "f")
        ):
            raise VectorizationError("this row selection is not batched")
        return array_rules.rearrange_elements(recorder, selection.row_positions, operator.itemgetter(key))
    recorder.program.has_column_reads = True
    if type(key) is slice:
        if by_label or index.dtype.kind == "f":  # pandas 2 slices floats by label
            raise VectorizationError("slices by label are not batched")
        start, width = array_rules.resolve_slice_window(recorder, key)
        offsets = np.arange(width)
        rows = recorder.add_step(
            int(start.example) + offsets, lambda starts: starts[:, None] + offsets, start
        )
    else:
        array_rules.require_integer_index(key)
        if type(key.example) not in (int, np.int64, np.int32):
            raise VectorizationError("this row selection is not batched")
        rows = _map_labels_to_positions(recorder, index, key) if by_label else key
    row_count = len(index)

    def require_present(positions: NumpyArray) -> None:
        if positions.min() < 0 or positions.max() >= row_count:
            raise VectorizationError("a row position is negative or out of range")

    recorder.add_check(require_present, rows)
    return rows


def _map_labels_to_positions(recorder: ProgramRecorder, index: Any, labels: BatchedValue) -> BatchedValue:
    if type(index) is sys.modules["pandas"].RangeIndex and (index.start, index.step) == (0, 1):
        return labels
    if index.dtype not in (np.int64, np.int32) or not index.is_unique:
        raise VectorizationError("the labels are not distinct integers")
    return recorder.add_step(int(index.get_loc(labels.example)), index.get_indexer, labels)


def drop_labels(
    recorder: ProgramRecorder, selection: PandasSelection, *arguments: TracedValue, **keywords: TracedValue
) -> TracedValue:
    """Implements `drop` for a `selection` of one row."""
    if (
        selection.has_row_axis
        or "inplace" in keywords
        or array_rules.is_non_constant([*arguments, *keywords.values()])
    ):
        raise VectorizationError("this use of drop is not batched")
    example_result, columns = (
        pandas_object.drop(*arguments, **keywords)
        for pandas_object in (selection.example, selection.column_positions)
    )
    return PandasSelection(example_result, selection.source_frame, columns, selection.row_positions)


def convert_selection(
    recorder: ProgramRecorder, selection: PandasSelection, function: Callable[[Any], Any]
) -> TracedValue:
    """Applies a function that at most changes the dtype, such as `to_numpy` or `torch.tensor`."""
    example = selection.example
    # Any other dtype would depend on the cells' contents, whose own methods could run.
    intermediate_dtype = (
        get_dtype(np.empty(0, example.dtype)) if example.ndim == 1 and example.dtype != object else None
    )
    blocks = _find_column_blocks(recorder, selection) if selection.row_positions is not None else []
    example_result = function(example)
    first_row = example.iloc[:1] if is_pandas_object(example) else example  # a frame's array may be a copy
    is_same = type(example_result) is np.ndarray and example_result.dtype == np.asarray(first_row).dtype
    if is_same and (selection.row_positions is None or example_result.dtype == object):
        return PandasSelection(
            example_result, selection.source_frame, selection.column_positions, selection.row_positions
        )
    if selection.row_positions is None:
        raise VectorizationError("it converts a whole column for each sample")
    if is_pandas_object(example_result):  # as `astype` returns; only its values can be used
        if not all(
            isinstance(values.dtype, np.dtype) for values, _ in pandas_private.get_blocks(example_result)
        ):
            raise VectorizationError("a cast to one of pandas' own dtypes is not batched")
        return ConvertedSelection(
            example_result,
            _add_read_step(recorder, selection, blocks, example_result.to_numpy(), intermediate_dtype),
            selection.has_row_axis,
        )
    if example.ndim == 2 and len({block.dtype for block, _, _ in blocks}) > 1 and not is_same:
        intermediate_dtype = find_numeric_dtype(np.asarray(example))
    return _add_read_step(recorder, selection, blocks, example_result, intermediate_dtype)


@dataclass(eq=False, frozen=True)
class ConvertedSelection:
    """A Series or DataFrame selection after a dtype cast."""

    example: Any
    values: BatchedValue
    has_row_axis: bool


def _read_cells_if_ready(recorder: ProgramRecorder, selection: PandasSelection) -> TracedValue:
    """Reads the cells if `selection` is a scalar or a numeric array, and otherwise returns it."""
    example_result, rows = selection.example, selection.row_positions
    if rows is None or is_pandas_object(example_result):
        return selection
    if selection.has_row_axis or selection.has_column_axis:
        if type(example_result) is np.ndarray and example_result.dtype == object:
            return selection
        return _add_read_step(
            recorder, selection, _find_column_blocks(recorder, selection), example_result, None
        )
    cells = next(
        values if values.ndim == 1 else values[block_columns.index(selection.column_positions)]
        for values, block_columns in pandas_private.get_blocks(selection.source_frame)
        if selection.column_positions in block_columns
    )
    if find_numeric_dtype(cells) is not None:
        return _add_read_step(
            recorder, selection, _find_column_blocks(recorder, selection), example_result, None
        )
    if cells.dtype != object and (
        type(example_result) is not str or cells.dtype.name not in ("str", "string", "category")
    ):
        raise VectorizationError(f"columns of {cells.dtype} are not batched")
    if type(cells) is np.ndarray:
        return container_rules.add_object_read_step(
            recorder, example_result, lambda positions: cells[positions].tolist(), rows
        )
    return container_rules.add_object_read_step(
        recorder, example_result, lambda positions: [cells[row] for row in positions.tolist()], rows
    )


def _find_column_blocks(
    recorder: ProgramRecorder, selection: PandasSelection
) -> list[tuple[NumpyArray, list[int], list[int]]]:
    """Returns each block with selected columns, and their positions in the block and in the result."""
    columns = (
        selection.column_positions.tolist() if selection.has_column_axis else [selection.column_positions]
    )
    column_blocks = []
    blocks = pandas_private.get_blocks(selection.source_frame)
    locations = {
        column: (block_index, offset)
        for block_index, (_, block_columns) in enumerate(blocks)
        for offset, column in enumerate(block_columns)
    }
    targets: dict[int, list[int]] = {}
    for target, column in enumerate(columns):
        targets.setdefault(locations[column][0], []).append(target)
    for block_index, target_positions in targets.items():
        if find_numeric_dtype(values := blocks[block_index][0]) is None:
            raise VectorizationError(f"columns of {values.dtype} are not batched together")
        recorder.program.source_arrays.append(values)
        column_blocks.append(
            (
                np.atleast_2d(values).T,
                [locations[columns[position]][1] for position in target_positions],
                target_positions,
            )
        )
    return column_blocks


def _add_read_step(
    recorder: ProgramRecorder,
    selection: PandasSelection,
    blocks: list[tuple[NumpyArray, list[int], list[int]]],
    example: Any,
    intermediate_dtype: NumpyDType | None,
) -> BatchedValue:
    """Records a read from `blocks`. `intermediate_dtype` is any dtype that pandas may have rounded to."""
    assert selection.row_positions is not None
    dtype, shape = get_dtype(example), get_shape(example)
    intermediate_dtype = dtype if intermediate_dtype is None else intermediate_dtype
    block_reads = [
        (block, np.array(sources), np.array(targets), create_cast(block.dtype, intermediate_dtype))
        for block, sources, targets in blocks
    ]
    width, final_cast = sum(len(targets) for _, _, targets in blocks), create_cast(intermediate_dtype, dtype)

    def read_cells(positions: NumpyArray) -> NumpyArray:
        cells, rows = np.empty((positions.size, width), intermediate_dtype), positions.reshape(-1, 1)
        for block, sources, targets, cast in block_reads:
            cells[:, targets] = cast(block[rows, sources])
        return final_cast(cells).reshape(-1, *shape)

    return recorder.add_step(example, read_cells, selection.row_positions)
