"""The arguments of `pack` that control how its source is read."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ColumnKey = int | str | None  # a column name or a zero-based index


class PackSourceOptions(NamedTuple):
    """Each field is the `pack` argument of the same name."""

    images: str | os.PathLike[str] | None = None
    path_column: ColumnKey = None
    label_column: ColumnKey = None
    allow_empty: bool = False
    storage_options: Mapping[str, Any] | None = None
    kind: str | None = None
    classes: str | os.PathLike[str] | Sequence[str] | Mapping[str, int] | None = None
    encoding: str | None = None
