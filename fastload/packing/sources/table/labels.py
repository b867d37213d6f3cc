"""Converts a table's labels to class indices, and warns about labels that are probably mistakes."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction

_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,18}(\.\d*([eE][+-]?[01]?\d)?)?")
_SPLIT_NAME_PATTERN = re.compile(
    r"(images?_)?(train(ing)?|val(id|idation)?|dev|test(ing)?)([_ -]?(images?|imgs?|set|data|\d+))?"
)
_SPLIT_SUFFIX_PATTERN = re.compile(r"(.+[_ -])(train|val|valid|test)")
_MIN_ROWS_FOR_ID_WARNING = 20
_MAX_NAMES_SHOWN = 8
_MISSING_VALUE_MARKERS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")


def is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def parse_integer(cell: str) -> int | None:
    """Parses a cell such as 7, 007 or 7.0. Returns None unless it is an integer that fits in int64."""
    if is_number(cell) and (value := Fraction(cell)).denominator == 1 and abs(value) < 2**63:
        return int(value)
    return None


def format_names(names: Sequence[str]) -> str:
    """Joins the first few `names` for a message, and truncates long ones."""
    shown = [name if len(name) <= 80 else f"{name[:77]}..." for name in names[:_MAX_NAMES_SHOWN]]
    return ", ".join([*shown, "and more"] if len(names) > _MAX_NAMES_SHOWN else shown)


def _is_multi_label(name: str, known_names: Collection[str]) -> bool:
    words = name.split()
    is_known = len(words) > 1 and all(word in known_names or is_number(word) for word in words)
    return is_known or bool(re.search(r"[|;,]|^\[.*\]$", name))


def _iter_label_warnings(names: set[str], row_count: int) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in sorted(label for label in names if not is_number(label)):
        normalized = unicodedata.normalize("NFKC", name).casefold().strip(".!?\"'")
        # Remove invisible format characters.
        normalized = "".join(character for character in normalized if unicodedata.category(character) != "Cf")
        spellings[" ".join(normalized.split())].append(name)
    if similar := next((group for group in spellings.values() if len(group) > 1), None):
        difference = (
            "case" if similar[0].casefold() == similar[1].casefold() else "case, width or punctuation"
        )
        yield (
            f"has labels that differ only in {difference}, such as {similar[0]!r} and {similar[1]!r}. "
            "Each is a separate class."
        )
    dotted_numbers = [name for name in sorted(names) if re.fullmatch(r"[1-9]\d{0,2}\.000", name)]
    if dotted_numbers and any(name.isdigit() for name in names):
        yield f"has the label {dotted_numbers[0]!r}, whose dot is parsed as a decimal point."
    words = {word for name in names for word in name.split()}
    # A few words in many combinations indicate tags.
    known_names = words if len(words) < len(names) else names
    if multi_label := min((name for name in names if _is_multi_label(name, known_names)), default=None):
        yield f"has cells that look like several labels, such as {multi_label!r}. Each is a single class."
    if garbled := min((name for name in names if re.search(r"[\0-\x1f\x7f\ufffd]", name)), default=None):
        yield f"has the label {format_names([repr(garbled)])}, whose class name includes control characters."
    if commented := min((name for name in names if " # " in name), default=None):
        yield f"has the label {commented!r}. Inline comments are not supported, so all of it is the name."
    if all(_SPLIT_NAME_PATTERN.fullmatch(name.lower()) for name in names):
        yield f"has the labels {format_names(sorted(names))}, which look like splits and not classes."
    if len(names) == row_count >= _MIN_ROWS_FOR_ID_WARNING:
        yield "has a different label in every row, like an ID column. Pass --label-column to select another."


def _iter_numbering_warnings(names: set[str], class_to_idx: dict[str, int]) -> Iterator[str]:
    non_integers, indices = (
        [name for name in names if parse_integer(name) is None],
        list(class_to_idx.values()),
    )
    if non_integers and any(map(is_number, names)):
        verb = "mixes integers with" if len(non_integers) < len(names) else "has"
        yield (
            f"{verb} labels such as {min(non_integers)!r}, so all are treated as names and numbered in "
            "sorted order."
        )
    elif missing_marker := min(
        (name for name in non_integers if name.lower() in _MISSING_VALUE_MARKERS), default=None
    ):
        yield f"has the label {missing_marker!r}, which may mark a missing value. It is treated as a class."
    if indices != list(range(len(indices))):
        problem = f"start at {indices[0]}" if indices[0] else "skip some numbers"
        yield (
            f"has labels that {problem}: {format_names(list(class_to_idx))}. They are not renumbered, so "
            "`classes[label]` is not a label's name, and `len(classes)` may be too few outputs for a model. "
            "List all the labels in --classes (classes=) to renumber them from 0."
        )


def assign_class_indices(cells: Sequence[str]) -> tuple[list[int], dict[str, int]]:
    """Returns each row's label and `class_to_idx`. Integers are kept; names are numbered in sorted order."""
    names = {cell: unicodedata.normalize("NFC", cell) for cell in set(cells)}
    numbers = {name: value for name in names.values() if (value := parse_integer(name)) is not None}
    if all(name in numbers for name in names.values()):
        class_to_idx = {str(number): number for number in sorted(numbers.values())}
    else:
        numbers = class_to_idx = {name: label for label, name in enumerate(sorted(set(names.values())))}
    return [numbers[names[cell]] for cell in cells], class_to_idx


def warn_suspicious_labels(cells: Sequence[str], class_to_idx: dict[str, int], table_name: object) -> None:
    names = {unicodedata.normalize("NFC", cell) for cell in set(cells)}
    for message in [*_iter_label_warnings(names, len(cells)), *_iter_numbering_warnings(names, class_to_idx)]:
        warnings.warn(f"{table_name} {message}", stacklevel=2)


def find_split_names(classes: Collection[str]) -> list[str]:
    """Returns the `classes` that are named like dataset splits, or [] if too few of them are."""
    # A suffix counts only if its prefix recurs: cars_train with cars_test, but not freight_train alone.
    prefixes = {
        name: match[1] for name in classes if (match := _SPLIT_SUFFIX_PATTERN.fullmatch(name.lower()))
    }
    prefix_counts = Counter(prefixes.values())
    splits = [
        name
        for name in classes
        if _SPLIT_NAME_PATTERN.fullmatch(name.lower()) or prefix_counts[prefixes.get(name, "")] > 1
    ]
    are_enough = len(splits) == len(classes) or (len(splits) > 1 and len(classes) < 2 * len(splits) + 2)
    return splits if are_enough else []
