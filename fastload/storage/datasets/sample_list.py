"""A list of (path, label) pairs that holds no per-sample Python object until it is edited.

Reading the items of a builtin list updates their reference counts, so each forked worker gradually copies it.
"""

import os
import struct
from collections import UserList
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_ROW_STRUCT = struct.Struct("<qqq")  # the name's offset, the label, and the next name's offset


class CompactSampleList(UserList[Any]):
    """Stores an ImageFolder's samples in flat byte strings, and becomes a builtin list on the first edit."""

    def __init__(self, items: Any = ()) -> None:
        self._materialized_items: list[Any] | None = list(items)
        self._prefix, self._encoded_names, self._encoded_rows = "", b"", b""

    @classmethod
    def from_columns(cls, prefix: str, names: Sequence[str], labels: Sequence[int]) -> "CompactSampleList":
        samples = cls()
        samples._materialized_items, samples._prefix = None, prefix
        samples._encoded_names = os.fsencode("\0".join([*names, ""]))
        rows = np.zeros((len(names) + 1, 2), "<i8")
        rows[1:, 0] = np.flatnonzero(np.frombuffer(samples._encoded_names, np.uint8) == 0) + 1
        rows[:-1, 1] = labels
        samples._encoded_rows = rows.tobytes()
        return samples

    @property
    def is_compact(self) -> bool:
        """Whether the samples are still in their compact, unedited form."""
        return self._materialized_items is None

    @property
    def data(self) -> list[Any]:
        if self._materialized_items is None:
            self._materialized_items = list(self)
        return self._materialized_items

    @data.setter
    def data(self, items: list[Any]) -> None:
        self._materialized_items = items

    def get_labels(self) -> list[Any]:
        """Returns the `labels` that were passed to `from_columns`."""
        unique_labels, inverse_indices = np.unique(
            np.frombuffer(self._encoded_rows, "<i8")[1:-2:2], return_inverse=True
        )
        return list(unique_labels.astype(object)[inverse_indices])  # one int object per class

    def __len__(self) -> int:
        return (
            len(self._encoded_rows) // 16 - 1
            if self._materialized_items is None
            else len(self._materialized_items)
        )

    def __getitem__(self, index: Any) -> Any:
        if self._materialized_items is not None:
            return self._materialized_items[index]
        try:
            position = range(len(self))[index]
        except IndexError:
            raise IndexError("list index out of range") from None
        if isinstance(position, range):
            return [self[row_index] for row_index in position]
        start, label, end = _ROW_STRUCT.unpack_from(self._encoded_rows, 16 * position)
        return self._prefix + os.fsdecode(self._encoded_names[start : end - 1]), label

    def __iter__(self) -> Iterator[Any]:
        return (
            map(self.__getitem__, range(len(self)))
            if self._materialized_items is None
            else iter(self._materialized_items)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | UserList) and list(self) == list(other)

    def __copy__(self) -> "CompactSampleList":
        return CompactSampleList(self)

    def __repr__(self) -> str:
        return repr(list(self))
