"""Reads a tree as image files that are labeled by their class directories."""

import posixpath
import re
import warnings

from fastload.packing.archive.tar_reader import is_tar_name
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.sources.listing import SourceListing, format_example_files, warn_skipped_files
from fastload.packing.sources.table.labels import find_split_names, format_names
from fastload.storage.datasets.image_folder import is_image_name

_TABLE_NAME_PATTERN = re.compile(r".*\.(csv|tsv|jsonl)|.*(annotations|labels)\.txt", re.IGNORECASE)


class ClassDirectories:
    """Finds a tree's classes and their images, as ImageFolder does."""

    def __init__(self, listing: SourceListing) -> None:
        self._listing = listing
        self.image_names = [name for name in listing.files if is_image_name(name)]
        self._root_prefix = ""
        while listing.archive and (wrapper := self._find_wrapper_directory()):
            self._root_prefix = wrapper
        self.nonempty_classes = {self._get_class_name(name) for name in self.image_names} - {""}

    def _list_subdirectories(self, parent_prefix: str) -> list[str]:
        descendants = (
            directory.removeprefix(parent_prefix)
            for directory in self._listing.directories
            if directory.startswith(parent_prefix)
        )
        return [name for name in descendants if name and "/" not in name]

    def _find_wrapper_directory(self) -> str | None:
        """Returns the sole top-level directory if it contains the class directories, as in most archives."""
        if len(directories := self._list_subdirectories(self._root_prefix)) != 1:
            return None
        wrapper_prefix = f"{self._root_prefix}{directories[0]}/"
        nested_count = sum(
            name.startswith(wrapper_prefix) and "/" in name.removeprefix(wrapper_prefix)
            for name in self.image_names
        )
        return wrapper_prefix if 2 * nested_count > len(self.image_names) else None

    def _get_class_name(self, name: str) -> str:
        """Returns the class directory that contains the file `name`, or "" if there is none."""
        directory, slash, _ = name.removeprefix(self._root_prefix).partition("/")
        return directory if slash and name.startswith(self._root_prefix) else ""

    def collect_image_files(self, allow_empty: bool) -> LabeledImageFiles:
        """Returns the images with their labels, and warns about all other files."""
        listing, root = self._listing, self._listing.prefix + self._root_prefix
        names = [name for name in self.image_names if self._get_class_name(name)] or self.image_names
        classes = self._list_subdirectories(self._root_prefix) if self.nonempty_classes else [listing.name]
        if (
            self.nonempty_classes
            and (empty_classes := sorted(set(classes) - self.nonempty_classes))
            and not allow_empty
        ):
            raise self._create_empty_classes_error(empty_classes)
        if listing.archive:
            listing.archive.check_compression(names)
            listing.archive.prefix = root  # image names are relative to this prefix
        self._warn_skipped_files(names)
        self._warn_suspicious_classes(classes, root[:-1])
        class_to_idx = {name: label for label, name in enumerate(classes)}
        labels = [class_to_idx.get(self._get_class_name(name), 0) for name in names]
        paths = [listing.prefix + name for name in names]
        return LabeledImageFiles(paths, labels, class_to_idx, root, listing.tree)

    def _create_empty_classes_error(self, empty_classes: list[str]) -> Exception:
        message = (
            f"Found no valid file for the classes {', '.join(empty_classes)}. "
            "Pass --allow-empty (allow_empty=True) to keep them as classes with no samples."
        )
        class_names = set(empty_classes)
        if class_files := [name for name in self._listing.files if self._get_class_name(name) in class_names]:
            message += (
                f" If their files ({format_example_files(class_files)}) annotate the images, "
                "pack a Dataset that reads both."
            )
        return FileNotFoundError(message)

    def _warn_skipped_files(self, packed_names: list[str]) -> None:
        listing, archive = self._listing, self._listing.archive
        remaining_files = listing.get_remaining_files(packed_names)
        links = {
            name for name in remaining_files if archive and archive.get_member(name).member_type != "file"
        }
        warn_skipped_files(
            list(filter(is_image_name, remaining_files)), listing, "images in no class directory"
        )
        warn_skipped_files(sorted(links), listing, "links to an ancestor or outside the archive")
        remaining_files = [name for name in remaining_files if not is_image_name(name) and name not in links]
        advice = (
            "To pack the tars as shards, pass --kind shards."
            if any(map(is_tar_name, remaining_files))
            else ""
        )
        warn_skipped_files(remaining_files, listing, "not images that ImageFolder reads", advice)
        if archive:
            replaced = [member.name for member in archive.overwritten_members]
            warn_skipped_files(replaced, listing, "replaced by a later member of the same name")
        listing.warn_hidden_entries()

    def _get_table_hint(self) -> str:
        listing = self._listing
        tables = (
            name
            for name in listing.files
            if _TABLE_NAME_PATTERN.fullmatch(name) and not self._get_class_name(name)
        )
        # Prefer train.csv, since a Kaggle download also has sample_submission.csv and test.csv.
        table = min(
            tables, key=lambda name: "train" not in name.removeprefix(self._root_prefix), default=None
        )
        extract_step = "extract the archive and " if listing.archive else ""
        return f" For the labels in {table}, {extract_step}pack that file." if table else ""

    def _warn_suspicious_classes(self, classes: list[str], root: str) -> None:
        listing, advice = self._listing, self._get_table_hint()
        hint = advice
        if not hint and (wrapper := self._find_wrapper_directory()):
            hint = f" If its subdirectories are the classes, pack {posixpath.join(root, wrapper[:-1])}."
        if not self.nonempty_classes and hint:
            warnings.warn(f"The images in {listing} all get the label 0.{hint}", stacklevel=2)
        elif len(self.nonempty_classes) == 1 and (hint or len(classes) > 1):
            message = f"All the images in {listing} are of one class, {min(self.nonempty_classes)!r}."
            warnings.warn(message + hint, stacklevel=2)
        if self.nonempty_classes and (splits := find_split_names(classes)):
            extract_step, prefix = (
                ("extract the archive and ", self._root_prefix) if listing.archive else ("", f"{root}/")
            )
            warnings.warn(
                f"The classes of {root} are {format_names(classes)}, which look like splits. To pack one "
                f"split, {extract_step}pass its directory, such as {prefix}{splits[0]}.{advice}",
                stacklevel=2,
            )
