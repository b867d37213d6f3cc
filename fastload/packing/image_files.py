"""A pack source that consists of labeled image files."""

import os
from pathlib import Path
from typing import NamedTuple

from fastload.storage.sources.listing import DirectoryTree


class LabeledImageFiles(NamedTuple):
    """Image file paths and their integer labels."""

    paths: list[str]
    labels: list[int]
    class_to_idx: dict[str, int]
    root: str
    tree: DirectoryTree | None = None  # the archive or remote directory; None for local files
    removed_transforms: tuple[str, ...] = ()  # names of the transform attributes that are not applied

    def read_file(self, path: str) -> bytes:
        return self.tree.read_uncached(path) if self.tree else Path(path).read_bytes()

    def get_relative_names(self) -> list[str]:
        """Returns the paths relative to `root`, or to a common ancestor if a file is outside `root`."""
        if self.tree:
            return [path.removeprefix(self.tree.prefix) for path in self.paths]
        directories = {os.path.dirname(path) for path in self.paths}
        root = os.path.join(os.path.commonpath([self.root, *directories]), "")
        return [path.removeprefix(root).replace(os.sep, "/") for path in self.paths]
