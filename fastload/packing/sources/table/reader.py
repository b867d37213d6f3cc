"""Reads a table of image paths and labels, in the forms that spreadsheets and public datasets use.

The path column is the one whose cells match existing files. Any ambiguity raises an error that lists the
candidates and the option that resolves it.
"""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from fastload.packing.options import ColumnKey, PackSourceOptions
from fastload.packing.sources.table.columns import TableColumns, format_column_names, get_column_name
from fastload.packing.sources.table.dialects import TableRow, iter_candidate_parses
from fastload.packing.sources.table.headers import (
    ID_HEADER,
    INDEX_HEADER,
    LABEL_HEADER,
    PATH_HEADER,
    matches_header,
)
from fastload.packing.sources.table.labels import format_names, is_number
from fastload.packing.sources.table.path_resolution import ImageFinder
from fastload.packing.text_decoding import ENCODING_ADVICE
from fastload.storage.datasets.image_folder import is_image_name

_SPLIT_NAME_PATTERN = re.compile(r"(?:^|[/_-])(train|test)")
_TOTAL_ROW_PATTERN = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_SAMPLED_ROW_COUNT = 24
_UNMATCHED_QUOTE_MESSAGE = "an unmatched quote joins this row to the preceding rows"


class _PathCandidate(NamedTuple):
    match_count: int
    column: int
    directory: str | None  # None if the images are spread over several directories


def _is_header(row: TableRow, column: int) -> bool:
    column_name = row.get_cell(column)
    has_known_name = matches_header(column_name, PATH_HEADER) or any(
        matches_header(cell, LABEL_HEADER) for cell in row.cells
    )
    return has_known_name and bool(column_name) and sum(map(bool, row.cells)) > 1


def _score_path_header(header: list[str], column: int) -> int:
    """Scores from 0 to 2 how well the name of `column` fits a path column."""
    column_name = get_column_name(header, column)
    return (
        2
        if matches_header(column_name, PATH_HEADER) and column_name.lower() != "id"
        else int(matches_header(column_name, ID_HEADER))
    )


def _get_cell_signature(cell: str) -> tuple[int, bool]:
    return len(cell), any(map(str.isdigit, cell))


class _TableReader:
    def __init__(self, table_name: object, rows: list[TableRow], finder: ImageFinder) -> None:
        self._table_name, self._rows, self._finder = table_name, rows, finder
        step = max(1, len(rows) // _SAMPLED_ROW_COUNT)
        self._sampled_rows = [row for row in rows[::-step] if row.line_number]
        self._header: list[str] = []

    def _align_header(self, header: list[str], rows: list[TableRow]) -> list[str]:
        """Prepends an empty name to `header` if the first column is unnamed, as in R and CelebA files."""
        rows = [row for row in rows if row.cells != header and not row.cells[0].startswith("#")]
        is_short = all(
            len(row.cells) == len(header) + 1 > 2 and not row.has_ambiguous_delimiters for row in rows
        )
        has_row_names = len({row.cells[0] for row in rows}) == len({tuple(row.cells) for row in rows})
        return ["", *header] if is_short and has_row_names and any(row.cells[-1] for row in rows) else header

    def _resolve_column_index(
        self, column: ColumnKey, option_name: str, headers: Sequence[list[str]]
    ) -> int | None:
        if column is None:
            return None
        if str(column).isdigit() and int(column) < max(len(row.cells) for row in self._sampled_rows):
            return int(column)
        for header in headers if isinstance(column, str) else ():
            if str(column).casefold() in (column_names := [cell.casefold() for cell in header]):
                return (
                    header.index(str(column))
                    if column in header
                    else column_names.index(str(column).casefold())
                )
        raise ValueError(
            f"{self._table_name} has no column {column!r} for {option_name}. Pass a column name or a "
            f"zero-based index. Its first row is {format_names(self._header or self._rows[0].cells)}."
        )

    def find_path_candidates(self, path_column: ColumnKey) -> list[_PathCandidate]:
        """Lists (column, directory) candidates, best first. A few missing files do not eliminate one."""
        last_rows = self._rows[-_SAMPLED_ROW_COUNT:]
        first_rows = self._rows[:_SAMPLED_ROW_COUNT]
        headers = [
            self._align_header(
                row.cells, [later_row for later_row in last_rows if later_row.line_number > row.line_number]
            )
            for row in first_rows
        ]
        explicit_column = self._resolve_column_index(path_column, "--path-column", headers)
        width = max(len(row.cells) for row in self._sampled_rows)
        column_indices = [column for column in range(width) if explicit_column in (None, column)]
        columns = {column: [row.get_cell(column) for row in self._sampled_rows] for column in column_indices}
        image_columns = {column: cells for column, cells in columns.items() if any(map(is_image_name, cells))}
        # Count distinct values only, since labels such as 0 and 1 may match the same few files repeatedly.
        columns = image_columns or {column: list(set(cells)) for column, cells in columns.items()}
        candidates = [
            candidate
            for column, cells in columns.items()
            for candidate in self._find_column_candidates(column, cells)
        ]
        candidates.sort(key=lambda candidate: -candidate.match_count)
        return [
            candidate for candidate in candidates if 2 * candidate.match_count >= candidates[0].match_count
        ]

    def _find_column_candidates(self, column: int, cells: list[str]) -> list[_PathCandidate]:
        finder, min_match_count = self._finder, len(self._sampled_rows) / 2
        if (match_count := finder.count_matches(cells, "")) >= min_match_count:
            return [_PathCandidate(match_count, column, "")]
        candidates = [
            _PathCandidate(finder.count_matches(cells, directory), column, directory)
            for directory in ["", *finder.directories]
        ]
        max_match_count = max(candidate.match_count for candidate in candidates)
        counts = [len(finder.find_files(cell, None)) for cell in cells]
        total_match_count = len(counts) - counts.count(0)
        is_spread = (
            counts.count(1) > max_match_count or max_match_count < min_match_count <= total_match_count
        )
        return (
            [_PathCandidate(total_match_count, column, None)]
            if is_spread
            else [candidate for candidate in candidates if candidate.match_count]
        )

    def _find_files(self, row: TableRow, candidate: _PathCandidate) -> list[str]:
        return self._finder.find_files(row.get_cell(candidate.column), candidate.directory)

    def _create_error(self, message: str, row: TableRow | None = None) -> ValueError:
        return ValueError(
            f"{self._table_name}, line {row.line_number}: {message}"
            if row
            else f"{self._table_name}: {message}"
        )

    def _find_first_data_row(self, candidate: _PathCandidate) -> int:
        """Returns the index of the first data row, whose image file may be missing."""
        rows, column = self._rows, candidate.column
        first_index = next(
            index for index, row in enumerate(rows) if row.line_number and self._find_files(row, candidate)
        )
        later_cells = {
            pair for row in rows[first_index : first_index + 1000] for pair in enumerate(row.cells) if pair[1]
        }
        signatures = {_get_cell_signature(cell) for index, cell in later_cells if index == column}
        while first_index and rows[first_index - 1].line_number:
            cells, path = rows[first_index - 1].cells, rows[first_index - 1].get_cell(column)
            other_cells = [(index, cell) for index, cell in enumerate(cells) if index != column and cell]
            is_header = any(
                matches_header(cell, LABEL_HEADER) and (index, cell) not in later_cells
                for index, cell in other_cells
            )
            default_header = [str(number) for number in range(len(cells) if cells[0] else len(cells) - 1)]
            is_header |= [cell for cell in cells if cell] == default_header
            is_header |= matches_header(path, PATH_HEADER) or cells[0].startswith("#")
            resembles_data = all(pair in later_cells or is_number(pair[1]) for pair in other_cells)
            resembles_data = bool(other_cells) and (
                resembles_data or (_get_cell_signature(path) in signatures and _get_cell_signature(path)[1])
            )
            if is_header or not (
                is_image_name(path) or (resembles_data and len(cells) == len(rows[first_index].cells))
            ):
                break
            first_index -= 1
        for row in rows[: max(0, first_index - 1)]:
            if is_image_name(row.get_cell(column)):
                raise self._create_error("expected a path and a label", rows[first_index - 1])
        return first_index

    def _normalize_header(self, header: list[str], rows: list[TableRow], column: int) -> list[str]:
        """Returns the column names, or [] if `header` is only a caption for the table."""
        if header[:1] == ["#"] and len(header) == len(rows[0].cells) + 1:
            header = header[1:]  # NumPy writes the header as a comment
        aligned, score = self._align_header(header, rows), _score_path_header(header, column)
        if _score_path_header(aligned, column) > score or not score:
            header = aligned
        is_narrow = all(any(row.cells[len(header) :]) and not row.has_ambiguous_delimiters for row in rows)
        return [] if is_narrow and not _score_path_header(header, column) else header

    def _detect_header(self, candidate: _PathCandidate) -> int:
        """Sets `_header`, and returns the index of the first data row."""
        rows, column, first_index = self._rows, candidate.column, self._find_first_data_row(candidate)
        header = rows[first_index - 1].cells if first_index else []
        # The header may be followed by a row of units, a comment, or rows whose files are missing.
        header_index = max(
            (header_index for header_index in range(first_index) if _is_header(rows[header_index], column)),
            default=first_index,
        )
        if header_index < first_index - 1:
            is_last_a_header = (
                all(header) and header[0][0] != "#" and is_image_name(rows[first_index].get_cell(column))
            )
            # A caption such as "Labels, 2024" above the real header must not replace it.
            if matches_header(rows[header_index].get_cell(column), PATH_HEADER) or not is_last_a_header:
                header = rows[header_index].cells
                first_index = next(
                    row_index
                    for row_index in range(header_index + 1, first_index + 1)
                    if rows[row_index].get_cell(column)
                )
        self._header = self._normalize_header(header, rows[first_index:], column)
        return first_index

    def _has_directory_labels(self, column: int) -> bool:
        """Returns whether most rows name their image's directory, as when each class has its own 1.jpg."""
        find_files_in_class = self._finder.find_files_in_class
        match_count = sum(
            any(find_files_in_class(row.get_cell(column), None, cell) for cell in row.cells)
            for row in self._sampled_rows
        )
        return 2 * match_count > len(self._sampled_rows)

    def _select_candidate(self, candidates: list[_PathCandidate]) -> _PathCandidate:
        self._detect_header(candidates[0])
        columns = sorted({candidate.column for candidate in candidates})
        if self._header:
            columns = [
                column
                for column in columns
                if not matches_header(get_column_name(self._header, column), INDEX_HEADER)
            ] or columns
        selected_columns = [
            column for column in columns if matches_header(get_column_name(self._header, column), PATH_HEADER)
        ] or columns
        if len(selected_columns) > 1:
            names = format_column_names(self._header, selected_columns)
            raise self._create_error(f"several columns could name the images: {names}. Pass --path-column.")
        candidates = [candidate for candidate in candidates if candidate.column == selected_columns[0]]
        table = posixpath.basename(str(self._table_name)).lower()
        if len(candidates) > 1:  # train.csv matches train/ or train_images/
            stem = re.escape(re.split(r"[._-](labels?|annotations?|[a-z]+$)", table)[0])
            directory_pattern = re.compile(
                rf"(.*/)?({stem}([_/-]?(images?|imgs?|data))?|(images?|imgs?)[_-]{stem})"
            )
            matching = [
                candidate
                for candidate in candidates
                if directory_pattern.fullmatch((candidate.directory or "").lower())
            ]
        else:  # test.csv does not match train/, although their IDs may overlap
            split_matches = [
                _SPLIT_NAME_PATTERN.search(name.lower()) for name in (table, candidates[0].directory or "")
            ]
            matching = candidates if len({match[1] for match in split_matches if match}) < 2 else []
        if len(matching) != 1 and len(candidates) > 1 and self._has_directory_labels(selected_columns[0]):
            return candidates[0]._replace(directory=None)
        if len(matching) != 1:
            names = format_names(sorted(f"{candidate.directory or '.'}/" for candidate in candidates))
            raise self._create_error(f"its images could be in any of {names}. Pass --images.")
        return matching[0]

    def _check_quotes(self, row: TableRow, candidate: _PathCandidate) -> None:
        for line in (line for cell in row.cells if "\n" in cell for line in cell.split("\n")[1:]):
            cells = re.split(r"[,;\t|]", line) if re.search(r"[,;\t|]", line) else line.split()
            if len(cells) > 1 and self._find_files(TableRow(0, [cell.strip() for cell in cells]), candidate):
                raise self._create_error(_UNMATCHED_QUOTE_MESSAGE, row)

    def _is_total_row(self, row: TableRow, candidate: _PathCandidate) -> bool:
        first_cell, *other_cells = filter(None, row.cells)
        has_no_path = row.get_cell(candidate.column) in ("", first_cell) and not self._find_files(
            row, candidate
        )
        return (
            has_no_path
            and bool(_TOTAL_ROW_PATTERN.fullmatch(first_cell))
            and not any(map(is_image_name, other_cells))
        )

    def _check_no_empty_cells(self, rows: list[TableRow], column: int) -> None:
        if row := next((row for row in rows if not row.get_cell(column)), None):
            raise self._create_error(
                f"expected a path and a label, but got {format_names(list(map(repr, row.cells)))}", row
            )

    def _resolve_file(self, row: TableRow, candidate: _PathCandidate, label: str) -> str:
        if "\0" in label + row.get_cell(candidate.column):
            raise self._create_error(
                "the path or the label contains a NUL character. The file may be damaged.", row
            )
        if label.startswith(("{", "[{")):
            raise self._create_error("the label is an object. Pack a Dataset that reads it.", row)
        cell, matches = row.get_cell(candidate.column), self._find_files(row, candidate)
        if len(matches) > 1:
            matches = self._finder.find_files_in_class(cell, candidate.directory, label) or matches
        if len(matches) > 1:
            advice = "Use full paths" + (", or pass --images." if candidate.directory is None else ".")
            raise self._create_error(f"{cell!r} could be {format_names(matches)}. {advice}", row)
        return matches[0] if matches else self._finder.get_missing_file_name(cell, candidate.directory)

    def read_paths_and_labels(
        self, candidates: list[_PathCandidate], label_column: ColumnKey
    ) -> tuple[list[str], list[str]]:
        candidate = self._select_candidate(candidates)
        first_index = self._detect_header(candidate)
        for row in self._rows:
            self._check_quotes(row, candidate)
        joined_header = "".join(self._header).lower()  # the header repeats in concatenated files
        rows = [row for row in self._rows[first_index:] if "".join(row.cells).lower() != joined_header]
        rows = [row for row in rows if not row.cells[0].startswith("#") or self._find_files(row, candidate)]
        if self._is_total_row(rows[-1], candidate):
            rows.pop()
        self._check_no_empty_cells(rows, candidate.column)
        self._check_no_empty_cells([row for row in rows if len(row.cells) == 1], 1)
        columns = TableColumns(self._table_name, self._header, rows, candidate.column)
        columns.check_row_widths()
        column = self._resolve_column_index(label_column, "--label-column", [self._header])
        column = columns.find_label_column() if column is None else column
        self._check_no_empty_cells(rows, column)
        return [self._resolve_file(row, candidate, row.get_cell(column)) for row in rows], [
            row.get_cell(column) for row in rows
        ]


def _explain_no_images(rows: list[TableRow], finder: ImageFinder) -> str:
    """Returns the likely cause and fix for a table in which no cell matches a file."""
    cells = rows[-1].cells
    path = next(filter(is_image_name, cells), "")
    if any(is_image_name(word) for cell in cells for word in re.split(r"[,;|\s]", cell.partition("\n")[2])):
        return f"At line {rows[-1].line_number}, {_UNMATCHED_QUOTE_MESSAGE}."
    if not path and len(rows) == 2 and not rows[0].line_number:
        return "It is one JSON object, but a table needs one object per image."
    if url := next((cell for cell in cells if re.match(r"https?://", cell)), None):
        return f"It contains URLs, such as {url}. Download the images, and list their paths."
    if re.match(r"[/\\]|[A-Za-z]:[/\\]", path):
        return f"Its paths are absolute, and there is no file {path}. Make them relative to the table."
    advice = "" if path else ", or --path-column"
    return (
        f"Its last row is {format_names(cells)}, and no such file is in {finder.prefix} or its "
        f"subdirectories. Pass --images with the image directory{advice}. "
        f"If the row is garbled, {ENCODING_ADVICE}"
    )


def read_table(
    data: bytes, table_name: object, finder: ImageFinder, source_options: PackSourceOptions
) -> tuple[list[str], list[str]]:
    """Returns each row's file name, relative to `finder.prefix`, and its label. A file may be missing."""
    best: tuple[_TableReader, list[_PathCandidate]] | None = None
    most_likely_rows, failure = None, None
    for rows in iter_candidate_parses(data, table_name, source_options.encoding):
        reader, most_likely_rows = _TableReader(table_name, rows, finder), most_likely_rows or rows
        try:
            # Line 0 is the header of a JSON table.
            has_data = rows[-1].line_number > 0
            candidates = reader.find_path_candidates(source_options.path_column) if has_data else []
        except ValueError as error:  # another dialect may have that column
            candidates, failure = [], failure or error
        if candidates and (best is None or candidates[0].match_count > best[1][0].match_count):
            best = reader, candidates
        if best and best[1][0].match_count > min(len(rows), _SAMPLED_ROW_COUNT) / 2:
            break
    if best:
        reader, candidates = best
        return reader.read_paths_and_labels(candidates, source_options.label_column)
    if most_likely_rows is None or (len(most_likely_rows) == 1 and _is_header(most_likely_rows[0], 0)):
        raise ValueError(
            f"{table_name} has no row with an image's path and a label. If it is not UTF-8, {ENCODING_ADVICE}"
        )
    raise failure or ValueError(
        f"{table_name} has no row that names an image. {_explain_no_images(most_likely_rows, finder)}"
    )
