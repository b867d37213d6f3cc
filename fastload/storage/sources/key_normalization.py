"""Normalizes object keys that contain `//` or `/./` to the names that a local copy would have."""

from typing import Any

FsspecInfo = dict[str, Any]  # fsspec's description of a file or directory

IRREGULAR_PATH_COMPONENTS = ("", ".", "..")


class KeyNormalizer:
    """Maps normalized names to irregular keys. Both are relative to `root`."""

    def __init__(self, root: str) -> None:
        self.keys_by_name: dict[str, str] = {}
        # the entries that irregular keys add to each directory
        self.entries_by_directory: dict[str, dict[str, FsspecInfo]] = {}
        self._root = root

    def add_key(self, key: str, info: FsspecInfo) -> None:
        components = [component for component in key.split("/") if component not in ("", ".")]
        name, is_file = "/".join(components), key.rpartition("/")[2] not in IRREGULAR_PATH_COMPONENTS
        if is_file and (".." in components or self.keys_by_name.setdefault(name, key) != key):
            raise self._create_ambiguous_key_error(key)
        if ".." in components:  # a directory marker, which holds no data
            return
        for depth, component in enumerate(components):
            is_last = is_file and depth == len(components) - 1
            entries = self.entries_by_directory.setdefault("/".join(components[:depth]), {})
            entries[component] = info if is_last else {"type": "directory"}
        if not is_file:
            self.entries_by_directory.setdefault(name, {})

    def merge_entries(self, directory: str, regular_entries: dict[str, FsspecInfo]) -> dict[str, FsspecInfo]:
        """Merges the irregular entries of `directory` with `regular_entries`, which take precedence."""
        irregular_entries = self.entries_by_directory.get(directory, {})
        for entry in irregular_entries.keys() & regular_entries.keys():
            if key := self.keys_by_name.get(f"{directory}/{entry}".lstrip("/")):
                raise self._create_ambiguous_key_error(key)
        return {**irregular_entries, **regular_entries}

    def _create_ambiguous_key_error(self, key: str) -> ValueError:
        return ValueError(
            f"The object {key!r} in {self._root} maps to no unique path, because its key contains '..' or "
            "differs from another only in '//' or '/./'. Rename or delete the object."
        )
