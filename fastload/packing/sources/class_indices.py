"""Applies `pack`'s `classes` argument, so that labels stay consistent in a split that lacks a class."""

import csv
import json
import operator
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.options import PackSourceOptions
from fastload.packing.sources.table.labels import format_names, parse_integer
from fastload.packing.text_decoding import decode_text
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl, resolve_location

_OPTION_NAME = "--classes (classes=)"
_TEXT_EXTENSIONS = (".txt", ".csv", ".tsv", ".json", ".names")
_LMDB_MAGIC = b"\xde\xc0\xef\xbe"
_HEADER_PATTERN = re.compile(
    r"((class|label|category)[ _]?)?names?|labels?|class(es)?|categor(y|ies)", re.IGNORECASE
)


def _normalize_unicode(name: object) -> str:
    return unicodedata.normalize("NFC", str(name))


def _is_record_store(location: str | StorageUrl) -> bool:
    if isinstance(location, StorageUrl):
        if location.is_http:  # HTTP cannot distinguish a directory from a file
            return not location.text.lower().endswith(_TEXT_EXTENSIONS)
        return ObjectStore(location).stat_object("").is_directory
    if not os.path.isfile(location):  # a pipe can be read only once
        return os.path.isdir(location)
    with open(location, "rb") as file:
        return _LMDB_MAGIC in file.read(32)


def _read_store_classes(location: str | StorageUrl) -> dict[str, int]:
    from fastload.packing.unpack import open_store  # keeps lmdb out of `import fastload`
    from fastload.storage.formats.lmdb_third_party import LmdbReadOptions

    return open_store(location, LmdbReadOptions()).get_class_to_idx()


def _parse_classes_text(text: str, location: object) -> object:
    """Parses `text` as a JSON list or mapping, or else as one class name per line."""
    if re.match(r'\s*[\[{]\s*"', text):
        try:
            return json.loads(text)
        except ValueError as error:
            raise ValueError(f"{location}, for {_OPTION_NAME}, is not valid JSON: {error}") from None
    lines = [line.strip().strip("\ufeff\x1a") for line in re.split(r"[\r\n]", text)]
    lines = [line for line in lines if line and not re.match(r"#\s", line)]  # "#" alone may be a class
    names = [next(csv.reader([line]))[0] if re.fullmatch(r'".*"', line) else line for line in lines]
    # pandas writes 0 as the header of an unnamed column.
    has_pandas_header = names[:1] == ["0"] and len(names) > 1 and not any(map(str.isdigit, names[1:]))
    if has_pandas_header or (names and _HEADER_PATTERN.fullmatch(names[0])):
        raise ValueError(
            f"{location}, for {_OPTION_NAME}, starts with {names[0]!r}, which could be a header or a class. "
            "Remove that line, or pass the classes as a list."
        )
    return names


def _load_classes(classes: str | os.PathLike[str], source_options: PackSourceOptions) -> object:
    location = resolve_location(classes, source_options.storage_options)
    if isinstance(location, str) and not os.path.exists(location):
        if isinstance(classes, str) and "," in classes:
            return [name.strip() for name in classes.split(",")]
        raise FileNotFoundError(
            f"There is no file or pack {location} for {_OPTION_NAME}. A list of names is written as a,b,c."
        )
    if _is_record_store(location):
        return _read_store_classes(location)
    data = (
        ObjectStore(location).read_object("")[0]
        if isinstance(location, StorageUrl)
        else Path(location).read_bytes()
    )
    # `source_options.encoding` applies to the source only. This file may have another origin.
    return _parse_classes_text(
        decode_text(data, location, None, advice="save it with the encoding UTF-8."), location
    )


def _enumerate_classes(classes: object) -> list[tuple[str, int]]:
    if isinstance(classes, Mapping):
        try:
            return [(str(name), operator.index(index)) for name, index in classes.items()]
        except TypeError:
            raise TypeError(
                f"{_OPTION_NAME} must map each name to an integer, as class_to_idx does"
            ) from None
    if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | bytes):
        raise TypeError(
            f"{_OPTION_NAME} must be an ordered sequence of names, but got a {type(classes).__name__}"
        )
    return [(str(name), index) for index, name in enumerate(classes)]


def read_classes(source_options: PackSourceOptions) -> dict[str, int]:
    """Returns `source_options.classes` as a `class_to_idx` dict, sorted by index."""
    classes = source_options.classes
    pairs = _enumerate_classes(
        _load_classes(classes, source_options) if isinstance(classes, str | os.PathLike) else classes
    )
    if not pairs:
        raise ValueError(f"{_OPTION_NAME} is empty")
    if not all(name for name, _ in pairs):
        raise ValueError(f"{_OPTION_NAME} has a class with an empty name")
    keys = [
        *(f"class {_normalize_unicode(name)!r}" for name, _ in pairs),
        *(f"index {index}" for _, index in pairs),
    ]
    if duplicate := next((key for key, count in Counter(keys).items() if count > 1), None):
        raise ValueError(f"{_OPTION_NAME} has the {duplicate} more than once")
    return dict(sorted(pairs, key=operator.itemgetter(1)))


def _map_labels_to_indices(names: set[str], class_to_idx: dict[str, int]) -> dict[str, int]:
    """Maps each label to a class index by name. Integer labels that match no name are used as indices."""
    by_name = {_normalize_unicode(name): index for name, index in class_to_idx.items()}
    by_value = {parse_integer(name): index for name, index in class_to_idx.items()}  # tables parse 007 as 7
    has_non_integer_names = by_value.pop(None, None) is not None
    values = {name: value for name in names if (value := parse_integer(name)) is not None}
    matches = {name: by_value[value] for name, value in values.items() if value in by_value}
    matches |= {
        name: by_name[_normalize_unicode(name)] for name in names if _normalize_unicode(name) in by_name
    }
    if len(matches) == len(names):
        return matches
    if has_non_integer_names and len(values) == len(names) and matches.items() <= values.items():
        indices = sorted(class_to_idx.values())
        if not (unknown_labels := set(values.values()).difference(indices)):
            return values
        raise ValueError(
            f"The source has the label {min(unknown_labels)}, but {_OPTION_NAME} has indices from "
            f"{indices[0]} to {indices[-1]}. To renumber the labels from 0, list them, as in 1,2,3."
        )
    raise ValueError(
        f"The source has labels that {_OPTION_NAME} lacks: "
        f"{format_names(sorted(map(repr, names - matches.keys())))}. "
        f"Its classes are {format_names(list(map(repr, class_to_idx)))}."
    )


def apply_class_indices(
    image_files: LabeledImageFiles, source_options: PackSourceOptions
) -> LabeledImageFiles:
    """Renumbers the labels according to `source_options.classes`, if it is set."""
    if source_options.classes is None:
        return image_files
    classes = read_classes(source_options)
    class_names = {label: name for name, label in image_files.class_to_idx.items()}
    names = {label: class_names.get(label, str(label)) for label in set(image_files.labels)}
    indices = _map_labels_to_indices(set(names.values()), classes)
    return image_files._replace(
        labels=[indices[names[label]] for label in image_files.labels], class_to_idx=classes
    )
