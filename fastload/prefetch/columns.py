"""Finds a dataset's columns: the lists, arrays and tables with a value for each sample."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastload.storage.datasets.sample_list import CompactSampleList

ByteRange = tuple[Any, int, int | None]  # a path, an offset and a length (None for the rest of the file)
ByteRangeFinder = Callable[[int], Iterable[ByteRange]]  # takes a sample's index

_MAX_FIELD_COUNT = 32
_MAX_PATH_LENGTH = 1024


@dataclass
class PathColumn:
    """A sequence with one possible path per sample: `rows[index]`, or `rows[index][field]`."""

    rows: Any
    field: Any = None

    def get_value(self, index: int) -> Any:
        return self.rows[index] if self.field is None else self.rows[index][self.field]


def is_path_like(value: object) -> bool:
    is_short_text = isinstance(value, str | bytes) and 0 < len(value) < _MAX_PATH_LENGTH
    return is_short_text or isinstance(value, os.PathLike)


def _is_record(row: object) -> bool:
    return type(row) is dict or isinstance(row, list | tuple) or (type(row) is np.ndarray and row.ndim == 1)


def has_package_type(value: object, package: str, *class_names: str) -> bool:
    return type(value).__module__.partition(".")[0] == package and type(value).__name__ in class_names


def find_columns(
    value: Any, row_count: int, predicate: Callable[[object], bool] = is_path_like
) -> Iterator[PathColumn]:
    """Yields the columns of `value` that have `row_count` rows and whose first item satisfies `predicate`.

    It inspects only containers whose indexing has no side effects.
    """
    if has_package_type(value, "pandas", "DataFrame"):
        for column_index in range(min(value.shape[1], _MAX_FIELD_COUNT)):
            yield from find_columns(value.iloc[:, column_index], row_count, predicate)
        return
    if has_package_type(value, "pandas", "Series"):
        value = value.array
    elif type(value) not in (list, tuple, np.ndarray, CompactSampleList) or getattr(value, "ndim", 1) == 0:
        return
    if len(value) != row_count:
        return
    row = value[0]
    if predicate(row):
        yield PathColumn(value)
    elif _is_record(row) and len(row) <= _MAX_FIELD_COUNT:
        fields = row.items() if type(row) is dict else enumerate(row)
        yield from (PathColumn(value, field) for field, item in fields if predicate(item))


def get_length_or_zero(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0
