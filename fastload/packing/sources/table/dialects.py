"""Parses a table's text into rows of cells, in each dialect that it could be written in."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from fastload.packing.sources.table.headers import (
    ID_HEADER,
    LABEL_HEADER,
    METADATA_HEADER,
    PATH_HEADER,
    matches_header,
)
from fastload.packing.sources.table.labels import format_names
from fastload.packing.text_decoding import decode_text
from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS

_DELIMITERS = ",;\t|"
_BLANK_CHARACTERS = " \t\xa0\ufeff\x1a"
_PATH_AND_REST_PATTERN = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_EXTENSIONS))}))\"?\s+(.*)", re.IGNORECASE
)
_MULTIPLE_CELLS_PATTERN = re.compile(
    r'[-+.\d\s]*|\S+\s+(train|val|valid|test|".*")|(train|val|valid|test)\s+\d+'
)
_SAMPLED_LINE_COUNT = 200
_JSON_START_PATTERN = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_JSON_SEPARATOR_PATTERN = re.compile(rf"(?:[\s,{_BLANK_CHARACTERS}]+|(?:#|//).*)*+")


class TableRow(NamedTuple):
    """A row's cells, and the number of its last line."""

    line_number: int
    cells: list[str]
    # True if only some delimiters are followed by a space, so those may be part of a cell.
    has_ambiguous_delimiters: bool = False

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _iter_nonblank_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = (line.strip(_BLANK_CHARACTERS) for line in text.split("\n"))
    return ((line_number, line) for line_number, line in enumerate(lines, 1) if line)


def _has_ambiguous_delimiters(line: str, delimiter: str) -> bool:
    line = line.rstrip(f"{delimiter}{_BLANK_CHARACTERS}\n")
    return delimiter in ",;" and '"' not in line and 0 < line.count(f"{delimiter} ") < line.count(delimiter)


def _parse_delimited(text: str, delimiter: str) -> list[TableRow]:
    lines, rows = io.StringIO(text).readlines(), []
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # A cell may contain a whole segmentation mask. The limit is process-wide, so it is restored.
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for cells in reader:
            if any(cells := [cell.strip(_BLANK_CHARACTERS) for cell in cells]):
                rows.append(
                    TableRow(
                        reader.line_num,
                        cells,
                        _has_ambiguous_delimiters(lines[reader.line_num - 1], delimiter),
                    )
                )
    finally:
        csv.field_size_limit(limit)
    return rows


def _parse_space_separated(text: str) -> list[TableRow]:
    return _parse_delimited(text.replace("\t", " "), " ")


def _parse_split_at_extension(text: str) -> list[TableRow]:
    """Splits each line after the image extension, so that paths and labels may contain spaces.

    The remainder is split further only if it contains numbers, quotes or a split name.
    """
    rows = []
    for line_number, line in _iter_nonblank_lines(text):
        if match := _PATH_AND_REST_PATTERN.fullmatch(line):
            if match[2].startswith('"') or _MULTIPLE_CELLS_PATTERN.fullmatch(match[2]):
                cells = [cell for row in _parse_space_separated(match[2]) for cell in row.cells]
            else:
                cells = [" ".join(match[2].split()).strip('"')]
            rows.append(TableRow(line_number, [match[1].strip('"'), *cells]))
        else:
            rows.append(TableRow(line_number, line.split()))
    return rows


def _format_json_cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _format_json_cell(value[0])
    if value in (None, []) or value != value:  # NaN is unequal to itself
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _skip_json_separators(text: str, offset: int) -> int:
    return match.end() if (match := _JSON_SEPARATOR_PATTERN.match(text, offset)) else offset


def _iter_json_objects(text: str, table_name: object) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields (first line number, object) for each object in a JSON array or in concatenated JSON."""
    decoder, offset, line, counted_offset, is_in_array = json.JSONDecoder(), 0, 1, 0, False
    while (offset := _skip_json_separators(text, offset)) < len(text):
        if text[offset] == ("]" if is_in_array else "["):
            offset, is_in_array = offset + 1, not is_in_array
            continue
        line, counted_offset = line + text.count("\n", counted_offset, offset), offset
        try:
            record, offset = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            excerpt = format_names([text[offset:].partition("\n")[0]])
            raise ValueError(f"{table_name}, line {line}: invalid JSON: {excerpt} ({error})") from None
        if not isinstance(record, dict):
            raise ValueError(f"{table_name}, line {line}: expected a JSON object")
        yield line, record
    if is_in_array:
        raise ValueError(f"{table_name} is truncated: its JSON array has no closing bracket")


def _parse_json_rows(text: str, table_name: object) -> list[TableRow]:
    records = list(_iter_json_objects(text, table_name))
    column_names = list({name: None for _, record in records for name in record})
    rows = [
        TableRow(line, [_format_json_cell(record.get(name)) for name in column_names])
        for line, record in records
    ]
    return [TableRow(0, [name.strip() for name in column_names]), *rows]


def _count_consistent_rows(rows: list[TableRow]) -> int:
    widths = [len(row.cells) for row in rows if len(row.cells) > 1]
    return max(map(widths.count, set(widths)), default=0)


def _is_space_separated_header(header: list[str], rows: list[TableRow]) -> bool:
    """Returns whether `header` names one column per word of `rows`, so that labels contain no spaces."""
    is_multiword_name = matches_header(" ".join(header[1:]), LABEL_HEADER) or matches_header(
        " ".join(header[:-1]), PATH_HEADER
    )
    if is_multiword_name or not matches_header(header[0], PATH_HEADER, ID_HEADER):
        return False
    same_width_count = sum(len(row.cells) == len(header) for row in rows)
    if matches_header(header[-1], LABEL_HEADER, ID_HEADER, METADATA_HEADER):
        return same_width_count > 1
    return 2 * same_width_count > len(rows) and any(matches_header(name, LABEL_HEADER) for name in header)


def iter_candidate_parses(data: bytes, table_name: object, encoding: str | None) -> Iterator[list[TableRow]]:
    """Yields the rows for each plausible dialect, most likely first. JSON keys form a header at line 0."""
    text = decode_text(data, table_name, encoding).replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n", _SAMPLED_LINE_COUNT)[:_SAMPLED_LINE_COUNT]
    is_mostly_json = 2 * sum(bool(_JSON_START_PATTERN.match(line)) for line in lines) > sum(map(bool, lines))
    if is_mostly_json or _JSON_START_PATTERN.match(text, _skip_json_separators(text, 0)):
        yield _parse_json_rows(text, table_name)
        return
    head = "\n".join(lines)
    parsers: list[Callable[[str], list[TableRow]]] = [
        partial(_parse_delimited, delimiter=delimiter) for delimiter in _DELIMITERS
    ]
    parsers.sort(key=lambda parse: -_count_consistent_rows(parse(head)))
    space_separated_rows = _parse_space_separated(head)
    has_header = any(
        _is_space_separated_header(row.cells, space_separated_rows) for row in space_separated_rows
    )
    parsers += [_parse_space_separated] if has_header else [_parse_split_at_extension, _parse_space_separated]
    for parse in parsers:
        if _count_consistent_rows(parse(head)):
            yield parse(text)
