"""Groups files into samples by a shared key, such as 0001 for 0001.jpg and 0001.seg.png.

WebDataset ends the key at the first dot of the base name, and the remainder is the field name. That would
merge cat.1.jpg and cat.2.jpg, so the key ends at the last dot if the infix is not a field name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_DIGITS_PATTERN = re.compile(r"\d+")
_NUMBERED_FIELD_FACTOR = 4  # allows numbered fields next to a plain one: 0001.3.jpg and 0001.json
_MIN_ANNOTATED_KEYS = 3  # per directory, to distinguish a naming scheme from a stray file


def get_webdataset_key(name: str) -> str:
    """Returns `name` up to the first dot of its base name."""
    directory, slash, basename = name.rpartition("/")
    return directory + slash + basename.partition(".")[0]


def get_field_name(name: str, key: str) -> str:
    return name[len(key) + 1 :].lower()


def _get_infix(name: str, key: str) -> str:
    """Returns the part of the base name between the first dot and the last."""
    return get_field_name(name, key).rpartition(".")[0]


def _get_parent_directory(key: str) -> str:
    return key.rpartition("/")[0]


def _find_annotated_keys(names: Sequence[str], keys: list[str]) -> set[str]:
    """Returns keys with both infixed files and a plain file of another type: clip.1.jpg and clip.json."""
    plain_extensions: dict[str, set[str]] = defaultdict(set)
    dotted_extensions: dict[str, set[str]] = defaultdict(set)
    for name, key in zip(names, keys, strict=True):
        infix, _, extension = get_field_name(name, key).rpartition(".")
        (dotted_extensions if infix else plain_extensions)[key].add(extension)
    return {
        key
        for key in dotted_extensions
        if key in plain_extensions and plain_extensions[key] != dotted_extensions[key]
    }


class SampleKeyDetector:
    """Detects sample keys one shard at a time. An infix that was a field stays a field in later shards."""

    def __init__(self, *, are_shards: bool = False) -> None:
        """With `are_shards`, one key is enough evidence of a scheme, since a shard may have one sample."""
        self._known_infixes = {""}
        self._min_annotated_keys = 1 if are_shards else _MIN_ANNOTATED_KEYS

    def detect_keys(self, names: Sequence[str]) -> list[str]:
        keys = [get_webdataset_key(name) for name in names]
        infixes: dict[str, set[str]] = defaultdict(set)
        for name, key in zip(names, keys, strict=True):
            if infix := _get_infix(name, key):
                infixes[key].add(infix)
        plain_keys = {key for name, key in zip(names, keys, strict=True) if not _get_infix(name, key)}
        infix_counts = Counter(infix for key_infixes in infixes.values() for infix in key_infixes)
        directory_infix_counts = Counter(
            (_get_parent_directory(key), infix) for key in infixes for infix in infixes[key]
        )
        annotated_keys = _find_annotated_keys(names, keys) if infixes else set()
        annotated_counts = Counter(map(_get_parent_directory, annotated_keys))
        has_several_keys = len(set(keys)) > 1

        def are_infixes_fields(key: str) -> bool:
            """Field names recur under other keys. Numbers that outnumber those keys are serial numbers."""
            key_infixes, directory = infixes[key], _get_parent_directory(key)
            if key_infixes <= self._known_infixes:
                return True
            if key in annotated_keys and annotated_counts[directory] >= self._min_annotated_keys:
                return True
            if (
                key not in plain_keys
                and has_several_keys
                and max(infix_counts[infix] for infix in key_infixes) == 1
            ):
                return False
            sharing_key_count = max(directory_infix_counts[directory, infix] for infix in key_infixes)
            return not any(map(_DIGITS_PATTERN.search, key_infixes)) or len(
                key_infixes
            ) <= sharing_key_count * (_NUMBERED_FIELD_FACTOR if key in plain_keys else 1)

        dotted_keys = {key for key in infixes if not are_infixes_fields(key)}
        self._known_infixes.update(*(infixes[key] for key in infixes.keys() - dotted_keys))
        return [
            name.rpartition(".")[0] if key in dotted_keys and name != key else key
            for name, key in zip(names, keys, strict=True)
        ]


def find_file_groups(names: Sequence[str]) -> tuple[list[list[str]], int]:
    """Returns the file groups of the keys that have several field types, and the total key count."""
    files: dict[str, list[str]] = defaultdict(list)
    for name, key in zip(names, SampleKeyDetector().detect_keys(names), strict=True):
        files[key].append(name)
    return [
        group
        for key, group in files.items()
        if len(group) > 1 and len({_DIGITS_PATTERN.sub("", get_field_name(name, key)) for name in group}) > 1
    ], len(files)
