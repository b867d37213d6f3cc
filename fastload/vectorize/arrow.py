"""Reads a batch of a Hugging Face Dataset directly from its Arrow buffers."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastload.fetch_context import AllocateFn
from fastload.system.batch_tree import BatchTree
from fastload.vectorize.base import BatchIndices, VectorizedDataset, create_tensor_converter
from fastload.vectorize.cast_rules import create_cast
from fastload.vectorize.values import TORCH_DTYPES, NumpyArray, NumpyDType, VectorizationError

_ARROW_DATASET_MODULE = "datasets.arrow_dataset"
_FETCH_METHOD_NAMES = ("__getitem__", "__getitems__", "_getitem")
_LIST_FEATURE_NAMES = ("List", "LargeList", "Sequence")
_OFFSET_BLOCK_SIZE = 1 << 16
_RowLocations = list[tuple[int, int]]  # the chunk index and row index of each sample


def is_arrow_dataset(dataset: object) -> bool:
    return (
        _ARROW_DATASET_MODULE in sys.modules and type(dataset) is sys.modules[_ARROW_DATASET_MODULE].Dataset
    )


def _is_plain_feature(feature: Any) -> bool:
    if type(feature) is list:
        return all(map(_is_plain_feature, feature))
    name = type(feature).__name__
    return (
        _is_plain_feature(feature.feature) if name in _LIST_FEATURE_NAMES else name in ("Value", "ClassLabel")
    )


def _is_list_type(arrow_type: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(
        types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type)
    )


class _BitArray:
    """Reads rows of Arrow's bit-packed booleans, without unpacking the other rows."""

    dtype = np.dtype(bool)

    def __init__(self, values: Any, shape: list[int]) -> None:
        self.shape, self._row_size = tuple(shape), math.prod(shape[1:])
        self._is_flat = len(shape) == 1
        self._bytes, self._offset = memoryview(values.buffers()[1]).cast("B"), values.offset

    def __getitem__(self, row: int) -> Any:
        start = self._offset + row * self._row_size
        if self._is_flat:
            return self._bytes[start >> 3] >> (start & 7) & 1 == 1
        packed = np.frombuffer(self._bytes[start >> 3 : (start + self._row_size + 7) >> 3], np.uint8)
        bits = np.unpackbits(packed, bitorder="little")[start & 7 :]
        return bits[: self._row_size].view(bool).reshape(self.shape[1:])


def _find_list_size(offsets: NumpyArray) -> int:
    """Returns the length of every list with `offsets`, or 0 if the lengths differ."""
    size = int(offsets[1] - offsets[0])
    starts = range(0, len(offsets) - 1, _OFFSET_BLOCK_SIZE)
    blocks = (offsets[start : start + _OFFSET_BLOCK_SIZE + 1] for start in starts)
    return size if all((np.diff(block) == size).all() for block in blocks) else 0


def _view_chunk(chunk: Any) -> NumpyArray | _BitArray:
    """Returns a view of a `chunk` of numbers, or of equal-length lists."""
    shape = [len(chunk)]
    while _is_list_type(chunk.type) and not chunk.null_count:
        if (size := getattr(chunk.type, "list_size", None)) is None:
            size = _find_list_size(chunk.offsets.to_numpy())
        if not size:
            raise VectorizationError("a column's lists are empty, or differ in length")
        shape.append(size)
        chunk = chunk.flatten()
    if chunk.null_count:
        raise VectorizationError("a column has missing values")
    types = sys.modules["pyarrow"].types
    if types.is_boolean(chunk.type):
        return _BitArray(chunk, shape)
    if not (types.is_integer(chunk.type) or types.is_floating(chunk.type)):
        raise VectorizationError(f"columns of {chunk.type} are not batched")
    array: NumpyArray = chunk.to_numpy()
    return array.reshape(shape)


def _locate_rows(chunk_starts: NumpyArray, rows: NumpyArray) -> Iterator[tuple[int, int]]:
    chunk_indices = chunk_starts.searchsorted(rows, "right") - 1
    return zip(chunk_indices.tolist(), (rows - chunk_starts[chunk_indices]).tolist(), strict=True)


def _get_output_dtype(dtype: NumpyDType, is_python_format: bool) -> NumpyDType:
    if dtype not in TORCH_DTYPES or dtype == np.float16:
        raise VectorizationError(f"columns of {dtype} are not batched")
    float_dtype = "float64" if is_python_format else "float32"
    return np.dtype({"b": "bool", "f": float_dtype}.get(dtype.kind, "int64"))


class _NumericArrowColumn:
    """A column of numbers or lists of numbers. Each chunk is validated when it is first read."""

    def __init__(self, chunks: list[Any], is_python_format: bool) -> None:
        first = _view_chunk(chunks[0])
        self._chunks, self._is_python_format, self._row_shape = chunks, is_python_format, first.shape[1:]
        self._arrays: list[Any] = [first, *[None] * (len(chunks) - 1)]
        if len(first.shape) > 4:
            raise VectorizationError("a column's lists are nested too deeply")
        dtype = _get_output_dtype(first.dtype, is_python_format)
        self._to_tensor = create_tensor_converter(dtype)
        self._downcast = create_cast(
            first.dtype, dtype if first.dtype.itemsize > dtype.itemsize else first.dtype
        )
        self.row_bytes = math.prod(self._row_shape) * dtype.itemsize
        self.description = f"{dtype} {self._row_shape}"

    def fetch_rows(
        self, locations: _RowLocations, chunk_indices: set[int], allocate: AllocateFn
    ) -> BatchTree:
        arrays = self._arrays
        for chunk_index in [index for index in chunk_indices if arrays[index] is None]:
            if (array := _view_chunk(self._chunks[chunk_index])).shape[1:] != self._row_shape:
                raise VectorizationError("a column's lists are empty, or differ in length")
            arrays[chunk_index] = array
        column = self._downcast(np.array([arrays[chunk][row] for chunk, row in locations]))
        return (
            self._collate_as_lists(column, allocate)
            if self._is_python_format
            else self._to_tensor(column, allocate)
        )

    def _collate_as_lists(self, column: NumpyArray, allocate: AllocateFn) -> BatchTree:
        """Transposes `column` into nested lists of tensors, as torch collates Python lists."""
        if column.ndim == 1:
            return self._to_tensor(column, allocate)
        return [self._collate_as_lists(subcolumn, allocate) for subcolumn in column.swapaxes(0, 1)]


class _StringArrowColumn:
    row_bytes, description = 1024, "str"

    def __init__(self, chunks: list[Any]) -> None:
        self._chunks = chunks

    def fetch_rows(
        self, locations: _RowLocations, chunk_indices: set[int], allocate: AllocateFn
    ) -> BatchTree:
        texts = [self._chunks[chunk][row].as_py() for chunk, row in locations]
        if any(text is None or text.endswith("\0") for text in texts):  # numpy strips a trailing NUL
            raise VectorizationError("a column has missing values, or a string that ends in NUL")
        return np.array(texts, object)


class VectorizedArrowDataset(VectorizedDataset):
    """Supports the torch, numpy and Python formats, for columns that need no decoding."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._initial_state = dataset, self._get_dataset_state(dataset)
        methods = [getattr(dataset, name, None) for name in _FETCH_METHOD_NAMES]
        if any(
            getattr(method, "__globals__", None) is not vars(sys.modules[_ARROW_DATASET_MODULE])
            for method in methods
        ):
            raise VectorizationError("the Hugging Face Dataset's methods have been patched")
        output_format, table = dataset.format, dataset.data.table
        if output_format["type"] not in (None, "torch", "numpy") or output_format["format_kwargs"]:
            raise VectorizationError("the table has a transform, or a format with options")
        formatted_names = [name for name in table.column_names if name in output_format["columns"]]
        unformatted_names = [
            name
            for name in table.column_names
            if name not in formatted_names and output_format["output_all_columns"]
        ]
        chunks = [
            chunk for chunk in table.select([*formatted_names, *unformatted_names]).to_batches() if len(chunk)
        ]
        if not (chunks and formatted_names):
            raise VectorizationError("the table is empty")
        self._chunk_starts = np.cumsum([0, *map(len, chunks)])
        self._columns = {
            name: self._create_column(
                name, chunks, output_format["type"] if name in formatted_names else None
            )
            for name in [*formatted_names, *unformatted_names]
        }
        indices_table = dataset._indices  # set by `shuffle` and `select`
        index_chunks = [] if indices_table is None else indices_table.table.column(0).chunks
        self._index_chunks = [chunk.to_numpy().data for chunk in index_chunks]
        self._index_chunk_starts = np.cumsum([0, *map(len, index_chunks)])
        self._has_index_mapping = indices_table is not None
        description = " ".join(f"{name!r} {column.description}" for name, column in self._columns.items())
        self.sample_signature = self.self_test_key = f"Arrow as {output_format['type']}: {description}"
        self.row_bytes = sum(256 + 2 * column.row_bytes for column in self._columns.values())

    def _create_column(
        self, name: str, chunks: list[Any], format_type: str | None
    ) -> _NumericArrowColumn | _StringArrowColumn:
        if not _is_plain_feature(self._dataset.features[name]):
            raise VectorizationError(f"the column {name!r} is not a Value, a ClassLabel or a list of those")
        arrays = [chunk.column(name) for chunk in chunks]
        if str(arrays[0].type) in ("string", "large_string") and format_type != "numpy":
            return _StringArrowColumn(arrays)
        return _NumericArrowColumn(arrays, is_python_format=format_type is None)

    @staticmethod
    def _get_dataset_state(dataset: Any) -> list[object]:
        get_methods: Callable[[Any], tuple[object, ...]] = operator.attrgetter(*_FETCH_METHOD_NAMES)
        return [*vars(dataset).values(), *get_methods(type(dataset))]

    def is_up_to_date(self) -> bool:
        current_state = self._get_dataset_state(self._dataset)
        return len(current_state) == len(self._initial_state) and all(
            map(operator.is_, current_state, self._initial_state)
        )

    def has_private_memory(self) -> bool:
        return not self._dataset.cache_files

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        if indices.index_type not in (int, np.int64):
            raise VectorizationError("the indices are not integers")
        rows = indices.array
        if self._has_index_mapping:
            index_chunks, index_locations = self._index_chunks, _locate_rows(self._index_chunk_starts, rows)
            rows = np.array([index_chunks[chunk][row] for chunk, row in index_locations], np.int64)
        locations = list(_locate_rows(self._chunk_starts, rows))
        chunks = set(map(operator.itemgetter(0), locations))
        with np.errstate(all="raise"):
            return {
                name: column.fetch_rows(locations, chunks, allocate) for name, column in self._columns.items()
            }
