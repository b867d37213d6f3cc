"""Infers a `PathTemplate`, which maps a sample's index to the path of its file.

A template consists of literal text and placeholders. A placeholder is filled from the index, or from a column
with one value per sample. Before any sample is fetched, `guess_template` tests the common layouts of a column
against the file system. Afterwards, `infer_finders` fits templates to the paths that samples opened, using
any column in the dataset or in a global that its methods reference.
A wrong template affects only performance.
"""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset

from fastload.inspection.dataset_wrappers import is_unmodified_wrapper, resolve_index
from fastload.inspection.object_graph import get_referenced_globals, traverse_object_graph
from fastload.prefetch.columns import (
    ByteRange,
    ByteRangeFinder,
    PathColumn,
    find_columns,
    get_length_or_zero,
    is_path_like,
)

MIN_EXAMPLE_COUNT = 3
_MAX_DIGITS, _MAX_FILES_PER_SAMPLE = 12, 8
_SUFFIXES = ("", ".jpg", ".png", ".npy", ".JPEG")

PathsByIndex = Mapping[int, Sequence[str]]  # the files that each index opened, in order
_Placeholder = Callable[[int], str]


@dataclass(frozen=True)
class PathTemplate:
    """A `ByteRangeFinder` for one whole file per sample, whose path is the concatenation of `parts`."""

    parts: tuple[str | _Placeholder, ...] = ()

    @classmethod
    def from_column(cls, column: PathColumn, root: str = "", suffix: str = "") -> "PathTemplate":
        """Creates the template for a column of paths that are absolute, or relative to `root`."""
        return cls((lambda index: os.path.join(root, os.fsdecode(column.get_value(index))), suffix))

    def append_part(self, part: str | _Placeholder) -> "PathTemplate":
        """Returns a copy that ends with `part`. Adjacent text is merged."""
        if isinstance(part, str) and self.parts and isinstance(last := self.parts[-1], str):
            return PathTemplate((*self.parts[:-1], last + part))
        return PathTemplate((*self.parts, part))

    def __call__(self, index: int) -> list[ByteRange]:
        return [("".join([part(index) if callable(part) else part for part in self.parts]), 0, None)]


def guess_template(
    column: PathColumn, roots: Sequence[str], get_file_size: Callable[[str], int]
) -> PathTemplate | None:
    """Returns the first template of a root, `column` and a suffix that names an existing file."""
    row_count = len(column.rows)
    for suffix, root, index in itertools.product(_SUFFIXES, roots, {0, row_count // 2, row_count - 1}):
        template = PathTemplate.from_column(column, root, suffix)
        if is_path_like(column.get_value(index)) and get_file_size(template(index)[0][0]):
            return template
    return None


def _is_path_component(value: object) -> bool:
    return is_path_like(value) or isinstance(value, int | np.integer)


def _read_subset_column(column: Callable[[int], Any], indices: Any, index: int) -> Any:
    return column(int(indices[index]))


def _iter_column_getters(dataset: Any, depth: int = 2) -> Iterator[Callable[[int], Any]]:
    yield lambda index: index
    count = get_length_or_zero(dataset)
    reachable_values: list[Any] = [*traverse_object_graph(dataset).values(), *get_referenced_globals(dataset)]
    for value in reachable_values:
        yield from (column.get_value for column in find_columns(value, count, _is_path_component))
        if depth and is_unmodified_wrapper(value, Subset) and get_length_or_zero(value) == count:
            inner = _iter_column_getters(value.dataset, depth - 1)
            yield from (functools.partial(_read_subset_column, column, value.indices) for column in inner)


def _strip_extension(name: str) -> str:
    return os.path.splitext(name)[0]


def _iter_placeholders(column: Callable[[int], Any], example_index: int) -> Iterator[_Placeholder]:
    def create_number_placeholder(index_offset: int, digits: int) -> _Placeholder:
        return lambda index: f"{int(column(index)) + index_offset:0{digits}}"

    def create_text_placeholder(convert: Callable[[str], str]) -> _Placeholder:
        return lambda index: convert(os.fsdecode(column(index)))

    if is_path_like(column(example_index)):
        yield from (
            create_text_placeholder(str),
            create_text_placeholder(_strip_extension),
            create_text_placeholder(os.path.basename),
        )
        yield create_text_placeholder(lambda name: _strip_extension(os.path.basename(name)))
    else:
        yield from (
            create_number_placeholder(index_offset, digits)
            for index_offset in (0, 1)
            for digits in range(1, _MAX_DIGITS + 1)
        )


def _fit_template(
    paths: Sequence[str], placeholders: Sequence[tuple[_Placeholder, list[str]]]
) -> PathTemplate | None:
    """Finds a template that generates `paths`. Each placeholder is paired with its text for every path."""
    usable = [
        (placeholder, texts)
        for placeholder, texts in placeholders
        if len(set(texts)) > 1 and all(text and text in path for text, path in zip(texts, paths, strict=True))
    ]
    usable.sort(key=lambda pair: -sum(map(len, pair[1])))  # try the longest texts first
    seen, stack = set(), [(tuple(paths), PathTemplate())]
    while stack:
        remainders, template = stack.pop()
        if not any(remainders):
            return template
        if remainders in seen:
            continue
        seen.add(remainders)
        if len({remainder[:1] for remainder in remainders}) == 1:
            stack.append(
                (tuple(remainder[1:] for remainder in remainders), template.append_part(remainders[0][0]))
            )
        for placeholder, texts in reversed(usable):
            if all(map(str.startswith, remainders, texts)):
                stack.append(
                    (tuple(map(str.removeprefix, remainders, texts)), template.append_part(placeholder))
                )
    return None


def _infer_templates(dataset: Any, examples: PathsByIndex) -> list[PathTemplate]:
    placeholders = []
    for column in _iter_column_getters(dataset):
        try:
            placeholders += [
                (placeholder, list(map(placeholder, examples)))
                for placeholder in _iter_placeholders(column, next(iter(examples)))
            ]
        except (TypeError, ValueError, LookupError):  # a column of mixed types
            continue
    templates = [
        _fit_template(paths, placeholders)
        for paths in list(zip(*examples.values(), strict=False))[:_MAX_FILES_PER_SAMPLE]
    ]
    return [template for template in templates if template and any(map(callable, template.parts))]


def infer_finders(dataset: object, examples: PathsByIndex) -> dict[int, Sequence[ByteRangeFinder]]:
    """Returns the finders of each leaf dataset whose `examples` fit a template, keyed by the leaf's id."""
    leaves: dict[int, Any] = {}
    examples_by_leaf: dict[int, dict[int, Sequence[str]]] = defaultdict(dict)
    for index, paths in examples.items():
        leaf, position = resolve_index(dataset, index)
        leaves[id(leaf)], examples_by_leaf[id(leaf)][int(position)] = leaf, paths
    eligible_examples = {
        key: leaf_examples
        for key, leaf_examples in examples_by_leaf.items()
        if len(leaf_examples) >= MIN_EXAMPLE_COUNT
    }
    return {
        key: finders
        for key, leaf_examples in eligible_examples.items()
        if (finders := _infer_templates(leaves[key], leaf_examples))
    }
