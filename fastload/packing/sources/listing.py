"""Lists a directory, an archive or a URL once, so that every file is either packed or reported as skipped."""

import os
import posixpath
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from fastload.packing.archive.tree import ArchiveTree, open_or_download
from fastload.storage.sources.listing import DirectoryTree, is_hidden_entry, list_local_tree
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.storage.sources.urls import StorageUrl

_MAX_NAMES_SHOWN = 5


def format_example_files(names: Sequence[str]) -> str:
    """Formats a few of `names` for a message, covering the most common extensions first."""
    extensions = [posixpath.splitext(name)[1].lower() for name in names]
    first_by_extension = dict(zip(reversed(extensions), reversed(names), strict=True))
    examples = [
        first_by_extension[extension] for extension, _ in Counter(extensions).most_common(_MAX_NAMES_SHOWN)
    ]
    shown = list(dict.fromkeys([*examples, *names[:_MAX_NAMES_SHOWN]]))[:_MAX_NAMES_SHOWN]
    return ("such as " if len(shown) < len(names) else "") + ", ".join(map(repr, shown))


def warn_skipped_files(names: Sequence[str], source_name: object, reason: str, hint: str = "") -> None:
    if names:
        count = f"{len(names)} file{'s' * (len(names) > 1)}"
        examples = format_example_files(names)
        warnings.warn(
            f"Skipped {count} of {source_name} ({reason}): {examples}. {hint}".strip(), stacklevel=2
        )


class SourceListing:
    """The names of all files in a source, relative to its root and in ImageFolder order."""

    def __init__(self, source: str | StorageUrl | ArchiveTree) -> None:
        self._source = source
        self.archive = source if isinstance(source, ArchiveTree) else None
        self.tree: DirectoryTree | None = (
            RemoteDirectory(source) if isinstance(source, StorageUrl) else self.archive
        )
        self.prefix = self.tree.prefix if self.tree else os.path.join(os.path.abspath(str(source)), "")
        listings = self.tree.list_tree([""]) if self.tree else list_local_tree(self.prefix, [""])
        self.directories = sorted(listings, key=lambda directory: (directory.partition("/")[0], directory))
        self.files: list[str] = []
        self.hidden_entries: list[str] = []  # a hidden directory is one entry, and is not traversed
        for directory in self.directories:
            prefix, listing = posixpath.join(directory, ""), listings[directory]
            self.hidden_entries += [
                f"{prefix}{name}/" for name in listing.directories if is_hidden_entry(name, True)
            ]
            for name in listing.files:
                (self.hidden_entries if is_hidden_entry(name, False) else self.files).append(prefix + name)

    def __str__(self) -> str:
        return str(self._source)

    @property
    def name(self) -> str:
        return posixpath.basename(self.prefix[:-1])

    @property
    def is_tar(self) -> bool:
        return self.archive is not None and self.archive.is_tar

    def read_file(self, name: str) -> bytes:
        path = self.prefix + name
        return self.tree.read_uncached(path) if self.tree else Path(path).read_bytes()

    def open_file(self, name: str) -> IO[bytes]:
        """Opens a file without loading it into memory."""
        if self.archive:
            return self.archive.extract_to_temp_file(name)
        if isinstance(self.tree, RemoteDirectory):
            return open_or_download(self.tree.object_store.get_object_url(name))
        return open_or_download(self.prefix + name)

    def get_remaining_files(self, packed_names: Iterable[str]) -> list[str]:
        """Returns the non-hidden files that are not in `packed_names`."""
        names = set(packed_names)
        return [name for name in self.files if name not in names]

    def warn_hidden_entries(self) -> None:
        warn_skipped_files(self.hidden_entries, self, "hidden files and directories")
