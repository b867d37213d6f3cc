"""Expands shard patterns: a-{000..099}.tar, a-*.tar, and a.tar::b.tar."""

import fnmatch
import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from fastload.packing.archive.tar_reader import TAR_EXTENSIONS
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl, resolve_location

_MAX_SHARDS = 1_000_000
_TAR_NAME_PATTERN = re.compile(
    rf".*({'|'.join(map(re.escape, TAR_EXTENSIONS))})(\?.*)?", re.IGNORECASE | re.DOTALL
)
_BRACES_PATTERN = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_WILDCARD_PATTERN = re.compile(r"[*?]|\[.+\]")
_URL_AUTHORITY_PATTERN = re.compile(r"(.*?://[^/]*)?")


def is_shard_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and bool(_TAR_NAME_PATTERN.fullmatch(str(item)))


def _split_shard_list(text: str) -> list[str]:
    """Splits at `::`, unless that chains fsspec's protocols, as in simplecache::s3://a.tar."""
    parts = text.split("::")
    return parts if all(map(is_shard_path, parts)) and not text.startswith(("tar://", "zip://")) else [text]


def _expand_brace_group(brace_content: str) -> Sequence[str]:
    if "," in brace_content:
        return brace_content.split(",")
    first, last = brace_content.split("..")
    if int(first) > int(last):
        raise ValueError(f"The shard range {{{brace_content}}} must be in ascending order")
    return [f"{number:0{len(first)}}" for number in range(int(first), int(last) + 1)[: _MAX_SHARDS + 1]]


def _expand_braces(text: str) -> Iterator[str]:
    parts = [
        _expand_brace_group(part) if index % 2 else [part]
        for index, part in enumerate(_BRACES_PATTERN.split(text))
    ]
    if math.prod(map(len, parts)) > _MAX_SHARDS:
        raise ValueError(f"A shard pattern may expand to at most {_MAX_SHARDS:,} shards")
    return map("".join, itertools.product(*parts))


def _glob_local(directory: str, patterns: list[str]) -> Iterator[str]:
    if not patterns:
        yield directory
    elif os.path.exists(literal := os.path.join(directory, patterns[0])):
        yield from _glob_local(literal, patterns[1:])
    elif os.path.isdir(directory or "."):
        for name in _filter_names(os.listdir(directory or "."), patterns[0]):
            yield from _glob_local(os.path.join(directory, name), patterns[1:])


def _glob_remote(object_store: ObjectStore, directory: str, patterns: list[str]) -> Iterator[StorageUrl]:
    entries = object_store.list_directory(directory)
    pattern, *remaining_patterns = patterns
    for name in [pattern] if pattern in entries else _filter_names(list(entries), pattern):
        if entries[name].is_directory == bool(remaining_patterns):
            path = posixpath.join(directory, name)
            yield from (
                _glob_remote(object_store, path, remaining_patterns)
                if remaining_patterns
                else [object_store.get_object_url(path)]
            )


def _filter_names(names: list[str], pattern: str) -> list[str]:
    """Matches `pattern` as a shell does: a hidden name matches only a pattern that starts with a dot."""
    return [name for name in fnmatch.filter(names, pattern) if name[0] != "." or pattern[0] == "."]


def _glob_location(location: str | StorageUrl) -> Sequence[str | StorageUrl]:
    if isinstance(location, str):
        return sorted(_glob_local(os.sep if os.path.isabs(location) else "", location.split(os.sep)))
    path_start = len(_URL_AUTHORITY_PATTERN.findall(location.text)[0])
    if not (wildcard := _WILDCARD_PATTERN.search(location.text, path_start)):
        return [location]
    slash_index = location.text.rindex("/", 0, wildcard.start())
    suffix = location.text[slash_index + 1 :]
    patterns = (unquote(suffix) if location.is_http else suffix).split("/")
    object_store = ObjectStore(replace(location, text=location.text[:slash_index]))
    return sorted(_glob_remote(object_store, "", patterns), key=str)


def is_shard_pattern(source: Any) -> bool:
    """Returns whether `source` is a shard pattern. The path of an existing file is never a pattern."""
    if not is_shard_path(source):
        return False
    location = resolve_location(source)
    if isinstance(location, str) and os.path.exists(location):
        return False
    text = location if isinstance(location, str) else _URL_AUTHORITY_PATTERN.sub("", location.text, 1)
    return len(_split_shard_list(str(source))) > 1 or bool(
        _BRACES_PATTERN.search(str(source)) or _WILDCARD_PATTERN.search(text)
    )


def expand_shard_pattern(source: Any, storage_options: Mapping[str, Any] | None) -> list[str | StorageUrl]:
    """Returns the shards that `source` names, in order. Raises if any part of a pattern has no match."""
    if not is_shard_pattern(source):
        return [resolve_location(source, storage_options)]
    options = storage_options or getattr(source, "storage_options", None)
    shards: list[str | StorageUrl] = []
    for name in itertools.chain.from_iterable(map(_expand_braces, _split_shard_list(str(source)))):
        if not (matches := _glob_location(location := resolve_location(name, options))):
            raise FileNotFoundError(f"There is no shard at {location}")
        shards += matches
    return shards
