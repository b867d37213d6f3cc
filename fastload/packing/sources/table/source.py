"""Reads a table of image paths and labels as a pack source."""

import os
import warnings
from pathlib import Path

from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.options import PackSourceOptions
from fastload.packing.sources.table.labels import assign_class_indices, format_names, warn_suspicious_labels
from fastload.packing.sources.table.path_resolution import ImageFinder
from fastload.packing.sources.table.reader import read_table
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.storage.sources.urls import StorageUrl, resolve_location


def _join_location(directory: str | StorageUrl, name: str) -> str | StorageUrl:
    return directory.join_path(name) if isinstance(directory, StorageUrl) else os.path.join(directory, name)


def _warn_conflicting_labels(paths: list[str], labels: list[int], table_name: object) -> None:
    last_labels = dict(zip(paths, labels, strict=True))
    if path := next(
        (path for path, label in zip(paths, labels, strict=True) if last_labels[path] != label), None
    ):
        warnings.warn(
            f"{table_name} has different labels for {path} in different rows. Each row is a separate sample.",
            stacklevel=2,
        )


def read_table_source(
    table_location: str | StorageUrl, source_options: PackSourceOptions
) -> LabeledImageFiles:
    data = (
        ObjectStore(table_location).read_object("")[0]
        if isinstance(table_location, StorageUrl)
        else Path(table_location).read_bytes()
    )
    root = (
        table_location.parent
        if isinstance(table_location, StorageUrl)
        else os.path.dirname(os.path.abspath(table_location))
    )
    if source_options.images is not None:
        table_directory, root = root, resolve_location(source_options.images, source_options.storage_options)
        if isinstance(root, str) and not os.path.isdir(root):
            root = _join_location(table_directory, root)
        if isinstance(root, str) and not os.path.isdir(root):
            raise FileNotFoundError(
                f"--images {source_options.images} is not a directory, relative to either the working "
                f"directory or {table_location}"
            )
    finder = ImageFinder(RemoteDirectory(root) if isinstance(root, StorageUrl) else root)
    names, cells = read_table(data, table_location, finder, source_options)
    paths, (labels, class_to_idx) = list(map(finder.get_full_path, names)), assign_class_indices(cells)
    if source_options.classes is None:  # otherwise each label is validated against `classes`
        warn_suspicious_labels(cells, class_to_idx, table_location)
    _warn_conflicting_labels(paths, labels, table_location)
    if unreferenced := finder.find_unreferenced_images(names):
        examples = format_names([path.removeprefix(finder.prefix) for path in unreferenced[:3]])
        warnings.warn(
            f"Skipped {len(unreferenced)} images that are in the image directories of {table_location} but "
            f"in none of its rows, such as {examples}. This is expected if they belong to another split.",
            stacklevel=2,
        )
    return LabeledImageFiles(paths, labels, class_to_idx, finder.prefix, finder.remote_directory)
