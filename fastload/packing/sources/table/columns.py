"""Validates a table's row widths, and selects the label column."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from fastload.packing.sources.table.dialects import TableRow
from fastload.packing.sources.table.headers import (
    ID_HEADER,
    INDEX_HEADER,
    LABEL_HEADER,
    METADATA_HEADER,
    matches_header,
)
from fastload.packing.sources.table.labels import format_names, parse_integer
from fastload.storage.datasets.image_folder import is_image_name

_MIN_SAMPLED_ROWS = 24
_MAX_DISTINCT_FRACTION = 0.9  # of the image count; allows an ID column a few accidental duplicates


def get_column_name(header: list[str], column: int) -> str:
    return header[column] if column < len(header) else ""


def format_column_names(header: list[str], columns: Sequence[int]) -> str:
    return format_names(
        [
            repr(column_name) if (column_name := get_column_name(header, index)) else f"column {index}"
            for index in columns
        ]
    )


class TableColumns(NamedTuple):
    """A table's header (possibly empty), its data rows, and the index of its path column."""

    table_name: object
    header: list[str]
    rows: list[TableRow]
    path_column: int

    def check_row_widths(self) -> None:
        """Rejects a row with extra cells, since its label may have been split or shifted."""
        if sum(map(bool, self.header)) > 1:
            reference_cells, reference_name = self.header, "the header"
            expected_count = max(index for index, column_name in enumerate(reference_cells, 1) if column_name)
        else:
            shortest = min(self.rows, key=lambda row: len(row.cells))
            reference_cells, reference_name, expected_count = (
                shortest.cells,
                f"line {shortest.line_number}",
                len(shortest.cells),
            )
        wide_rows = [row for row in self.rows if any(row.cells[len(reference_cells) :])]
        ambiguous_rows = [
            row for row in self.rows if row.has_ambiguous_delimiters and len(row.cells) > expected_count
        ]
        if (
            not ambiguous_rows
            and len(wide_rows) == len(self.rows)
            and len({len(row.cells) for row in wide_rows}) == 1
        ):
            extra_cells = format_names(list(map(repr, wide_rows[0].cells[len(reference_cells) :])))
            warnings.warn(
                f"Every row of {self.table_name} has more cells than its header. The header is applied to "
                f"the leading cells, so {extra_cells} in line {wide_rows[0].line_number} has no column name.",
                stacklevel=2,
            )
        elif wide_rows or ambiguous_rows:
            row = min(wide_rows + ambiguous_rows)
            raise ValueError(
                f"{self.table_name}, line {row.line_number}: the row has {len(row.cells)} cells, but "
                f"{reference_name} has {expected_count}: {format_names(list(map(repr, row.cells)))}. "
                "Put quotes around any cell that contains the delimiter."
            )

    def _get_cells(self, column: int) -> list[str]:
        return [row.get_cell(column) for row in self.rows]

    def _is_row_number(self, column: int) -> bool:
        column_name = get_column_name(self.header, column)
        is_unnamed_leading = column < min(self.path_column, len(self.header))  # like a pandas index
        if matches_header(column_name, INDEX_HEADER) and (column_name or is_unnamed_leading):
            return True
        cells = self._get_cells(column)
        if column > self.path_column or len(cells) < 3 or (first := parse_integer(cells[0])) is None:
            return False
        return cells == [str(first + index) for index in range(len(cells))]

    def _is_non_label_column(self, column: int) -> bool:
        cells = self._get_cells(column)
        return (
            matches_header(get_column_name(self.header, column), ID_HEADER, METADATA_HEADER)
            or (bool(self.header) and len(set(cells)) == len(cells) >= _MIN_SAMPLED_ROWS)
            or any(map(is_image_name, cells[:_MIN_SAMPLED_ROWS]))
            or self._is_row_number(column)
        )

    def _has_repeated_values(self, column: int) -> bool:
        """Returns whether several images share a value, as with landmark_id but not with a per-image ID."""
        column_name, values = get_column_name(self.header, column), set(self._get_cells(column))
        min_distinct_count = 1 if matches_header(column_name, ID_HEADER) else 2
        is_shared = (
            min_distinct_count
            <= len(values)
            <= _MAX_DISTINCT_FRACTION * len(set(self._get_cells(self.path_column)))
        )
        return (
            is_shared
            and matches_header(column_name, ID_HEADER, METADATA_HEADER)
            and not any(map(is_image_name, values))
        )

    def _find_label_candidates(self, other_columns: list[int]) -> list[int]:
        named_columns = [
            index
            for index, column_name in enumerate(self.header)
            if index != self.path_column and matches_header(column_name, LABEL_HEADER)
        ]
        if named_columns:
            return [
                index for index in named_columns if self.header[index].lower() == "label"
            ] or named_columns
        if candidates := [index for index in other_columns if not self._is_non_label_column(index)]:
            # An ID column with repeated values, such as landmark_id, is also a candidate.
            id_columns = [
                index
                for index in other_columns
                if matches_header(get_column_name(self.header, index), ID_HEADER)
            ]
            return candidates + [
                index for index in id_columns if 2 * len(set(self._get_cells(index))) <= len(self.rows)
            ]
        remaining = (
            [index for index in other_columns if not self._is_row_number(index)]
            if len(other_columns) > 1
            else other_columns
        )
        if len(remaining) != 1 or not self._has_repeated_values(remaining[0]):
            return []
        warnings.warn(
            f"The labels of {self.table_name} are taken from {format_column_names(self.header, remaining)}, "
            "since no other column could be the label. Pass --label-column to confirm this.",
            stacklevel=2,
        )
        return remaining

    def find_label_column(self) -> int:
        width = max(len(row.cells) for row in self.rows)
        other_columns = [
            index for index in range(width) if index != self.path_column and any(self._get_cells(index))
        ]
        candidates = self._find_label_candidates(other_columns)
        if len(candidates) == 1:
            return candidates[0]
        names = format_column_names(self.header, candidates or other_columns)
        if not candidates:
            advice = f"If one of these is the label, pass --label-column: {names}. " if other_columns else ""
            raise ValueError(
                f"{self.table_name} has no column that looks like a label. {advice}"
                "To pack images without labels, pass their directory as source."
            )
        values = {cell.lower() for index in candidates for cell in self._get_cells(index)}
        if all(value in ("", "x", "true", "false") or parse_integer(value) in (-1, 0, 1) for value in values):
            raise ValueError(
                f"{self.table_name} has a boolean column for each of {names}, but a table can assign only "
                "one label per image. To keep them all, pack a Dataset that reads the table. "
                "--label-column would keep only one of the columns."
            )
        raise ValueError(
            f"{self.table_name}: several columns could be the label: {names}. Pass --label-column."
        )
