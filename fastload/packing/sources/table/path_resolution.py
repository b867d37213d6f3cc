"""Resolves a table cell to an image file. The cell may omit the directory or the extension."""

import contextlib
import functools
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from fastload.storage.datasets.image_folder import is_image_name
from fastload.storage.sources.listing import (
    DirectoryListing,
    DirectoryTree,
    is_hidden_entry,
    list_local_directory,
)
from fastload.storage.sources.remote_directory import RemoteDirectory

_MAX_SEARCH_DEPTH, _MAX_DIRECTORIES = 2, 20_000
_MAX_PATH_LENGTH = 4096


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class ImageFinder:
    """Looks up images by `/`-separated names relative to `root`. Each directory is listed once."""

    def __init__(self, root: str | RemoteDirectory) -> None:
        self.remote_directory = root if isinstance(root, RemoteDirectory) else None
        self.prefix = (
            root.prefix if isinstance(root, DirectoryTree) else os.path.join(os.path.abspath(root), "")
        )
        self._is_http = self.remote_directory is not None and self.remote_directory.object_store.url.is_http
        self._get_listing, self._get_name_index = (
            functools.cache(self._list_directory),
            functools.cache(self._build_name_index),
        )
        self._get_matches_by_directory = functools.cache(self._group_matches_by_directory)

    def _list_directory(self, directory: str) -> DirectoryListing:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
            if self.remote_directory:
                return self.remote_directory.list_directory(directory)
            with contextlib.suppress(OSError):
                return list_local_directory(os.path.join(self.prefix, directory))
        return DirectoryListing([], [], [])

    def _build_name_index(self, directory: str) -> dict[str, list[str]]:
        """Indexes the files in `directory` by name, and its images by stem too."""
        name_index = defaultdict(list)
        for name in self._get_listing(directory).files:
            if is_image_name(name) and not is_hidden_entry(name, False):
                name_index[_normalize_unicode(os.path.splitext(name)[0])].append(name)
        for name in self._get_listing(directory).files:
            name_index[_normalize_unicode(name)] = name_index[name] = [name]
        return name_index

    @functools.cached_property
    def directories(self) -> list[str]:
        """The directories under `root`, to a depth of `_MAX_SEARCH_DEPTH`."""
        directories, level = [], [""]
        for _ in range(_MAX_SEARCH_DEPTH):
            level = [
                posixpath.join(directory, name)
                for directory in level
                for name in self._get_listing(directory).directories
                if not is_hidden_entry(name, True)
            ][:_MAX_DIRECTORIES]
            directories += level
        return directories

    def _normalize_path(self, cell: str, directory: str) -> str:
        cell = cell.removeprefix(self.prefix) if self.remote_directory else os.path.expanduser(cell)
        return posixpath.normpath(posixpath.join(directory, cell))

    def find_files(self, cell: str, directory: str | None) -> list[str]:
        """Lists the files that match `cell` in `directory`, or in all of `directories` if it is None."""
        if directory is None:
            return self._global_name_index.get(_normalize_unicode(cell), [])
        if not 0 < len(cell) <= _MAX_PATH_LENGTH:
            return []
        for variant in dict.fromkeys([cell, cell.replace("\\", "/")]):
            parent, basename = posixpath.split(self._normalize_path(variant, directory))
            names = (
                {} if self._is_http and not self._get_listing(parent).files else self._get_name_index(parent)
            )
            if matches := names.get(basename) or names.get(_normalize_unicode(basename)):
                return [posixpath.join(parent, name) for name in matches]
            if self._is_existing_file(name := posixpath.join(parent, basename), bool(names)):
                return [name]
        return []

    def _is_existing_file(self, name: str, is_listed: bool) -> bool:
        """Checks an unlisted name: a file system may ignore case, and a web server may have no listing."""
        if self.remote_directory is None:
            return os.path.isfile(os.path.join(self.prefix, name))
        return not is_listed and self._is_http and is_image_name(name)

    @functools.cached_property
    def _global_name_index(self) -> dict[str, list[str]]:
        name_index: dict[str, list[str]] = defaultdict(list)
        for directory in self.directories:
            for key, names in self._get_name_index(directory).items():
                name_index[key] += [posixpath.join(directory, name) for name in names]
        return name_index

    def get_full_path(self, name: str) -> str:
        return (
            self.prefix + name if self.remote_directory else os.path.abspath(os.path.join(self.prefix, name))
        )

    def get_missing_file_name(self, cell: str, directory: str | None) -> str:
        """Returns the name to report for a `cell` that matches no file."""
        return self._normalize_path(cell.replace("\\", "/"), directory or "")

    def count_matches(self, cells: Sequence[str], directory: str | None) -> int:
        return sum(bool(self.find_files(cell, directory)) for cell in cells)

    def _group_matches_by_directory(self, cell: str, directory: str | None) -> dict[str, list[str]]:
        matches = defaultdict(list)
        for name in self.find_files(cell, directory):
            parent = _normalize_unicode(posixpath.dirname(name))
            for key in {parent, *parent.split("/")}:
                matches[key].append(name)
        return matches

    def find_files_in_class(self, cell: str, directory: str | None, label: str) -> list[str]:
        """Lists the files that match `cell` and are under a directory named `label`."""
        return self._get_matches_by_directory(cell, directory).get(_normalize_unicode(label), [])

    def find_unreferenced_images(self, names: Sequence[str]) -> list[str]:
        """Lists the images that share a directory with `names` but are not in it. Uses cached listings."""
        names_by_directory: dict[str, set[str]] = defaultdict(set)
        for directory, name in map(posixpath.split, names):
            names_by_directory[directory].add(name)
        all_others: set[str] = set()
        referenced: set[str] = set()
        for directory, referenced_names in names_by_directory.items():
            files = [name for name in self._get_listing(directory).files if not is_hidden_entry(name, False)]
            folded = {
                name.casefold() for name in referenced_names.difference(files)
            }  # a file system may ignore case
            # Use the full path, since a table may refer to one directory by different relative paths.
            prefix = posixpath.join(self.get_full_path(directory), "")
            for name in filter(is_image_name, files):
                (referenced if name in referenced_names or name.casefold() in folded else all_others).add(
                    prefix + name
                )
        return sorted(all_others - referenced)
