"""Detects a tree's layout from its listing: class directories, tar shards, or the files of one shard."""

import contextlib
import posixpath
import warnings

from fastload.packing.archive.tar_reader import is_tar_name
from fastload.packing.archive.tree import ArchiveTree
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.options import PackSourceOptions
from fastload.packing.sample_records import PackSampleSource
from fastload.packing.sources.directory import ClassDirectories
from fastload.packing.sources.listing import SourceListing, format_example_files, warn_skipped_files
from fastload.packing.sources.sample_keys import find_file_groups
from fastload.packing.sources.webdataset import is_webdataset_shard, read_as_single_shard, read_shards_source
from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS, is_image_name
from fastload.storage.formats.pack_directory import LMDB_DATA_FILENAME
from fastload.system import fallback


def _open_shard(listing: SourceListing, name: str, encoding: str | None) -> SourceListing:
    return SourceListing(ArchiveTree(listing.prefix + name, listing.open_file(name), encoding))


def _find_tars(listing: SourceListing) -> list[str]:
    """Returns the top-level tar files, or all tar files if none is at the top level."""
    tars = list(filter(is_tar_name, listing.files))
    return [name for name in tars if "/" not in name] or tars


def _are_most_files_in_tars(listing: SourceListing, tar_names: list[str], image_count: int) -> bool:
    """Estimates from the first tar whether the tars contain over twice `image_count` files.

    A backup of the adjacent images does not, so it is not mistaken for a shard.
    """
    with (
        fallback.suppress_and_log(f"counting the files in {tar_names[0]}"),
        warnings.catch_warnings(action="ignore"),
    ):
        archive = ArchiveTree(listing.prefix + tar_names[0], listing.open_file(tar_names[0]))
        with contextlib.closing(archive):
            return len(tar_names) * len(SourceListing(archive).files) > 2 * image_count
    return False


def _detect_layout(listing: SourceListing, class_directories: ClassDirectories) -> str:
    """Returns "images" or "shards". If both are plausible, warns and names the `kind` for the other."""
    has_classes, image_count = len(class_directories.nonempty_classes) > 1, len(class_directories.image_names)
    if (
        (tars := _find_tars(listing))
        and not has_classes
        and (not image_count or _are_most_files_in_tars(listing, tars, image_count))
    ):
        return "shards"
    groups, key_count = find_file_groups(listing.files)
    if tars or 2 * len(groups) <= key_count:
        return "shards" if listing.is_tar and not image_count else "images"
    if not image_count or (listing.is_tar and not has_classes):
        return "shards"
    has_other_data = 2 * sum(not all(map(is_image_name, group)) for group in groups) > len(groups)
    layout = "shards" if (is_webdataset_shard(listing) if has_classes else has_other_data) else "images"
    descriptions = {"shards": "as one dict per name", "images": "as images labeled by their directories"}
    alternative = next(name for name in descriptions if name != layout)
    warnings.warn(
        f"The files of {listing} form groups that share a name ({format_example_files(groups[0])}). "
        f"They are packed {descriptions[layout]} (--kind {layout}). "
        f"To pack them {descriptions[alternative]}, pass --kind {alternative}.",
        stacklevel=2,
    )
    return layout


def _create_no_images_error(listing: SourceListing) -> Exception:
    if LMDB_DATA_FILENAME in listing.files and not listing.tree:
        return ValueError(
            f"{listing} is an LMDB database. In Python, pack LMDBImageFolder({str(listing)!r})."
        )
    message = f"Found no image in {listing} or in its class directories"
    if listing.files:
        message += (
            f". Supported extensions are {', '.join(IMAGE_EXTENSIONS)}. To pack its {len(listing.files)} "
            f"other files ({format_example_files(listing.files)}) as dicts keyed by extension, "
            "pass --kind shards."
        )
    return FileNotFoundError(message)


def _read_tar_shards(listing: SourceListing, tar_names: list[str], encoding: str | None) -> PackSampleSource:
    if len(directories := sorted({posixpath.dirname(name) for name in tar_names})) > 1:
        hint = (
            "Extract it, and pack one directory"
            if listing.archive
            else "Pack one directory, or all of them with a pattern such as */*.tar"
        )
        raise ValueError(
            f"{listing} has shards in several directories, {format_example_files(directories)}. {hint}."
        )
    remaining_files = listing.get_remaining_files(tar_names)
    advice = (
        "To pack the images instead, pass --kind images." if any(map(is_image_name, remaining_files)) else ""
    )
    warn_skipped_files(remaining_files, listing, "not among its shards", advice)
    listing.warn_hidden_entries()
    if listing.archive:
        listing.archive.check_compression(tar_names)
    return read_shards_source((_open_shard(listing, name, encoding) for name in tar_names), listing)


def read_tree_source(
    listing: SourceListing, source_options: PackSourceOptions
) -> LabeledImageFiles | PackSampleSource:
    class_directories = ClassDirectories(listing)
    if (source_options.kind or _detect_layout(listing, class_directories)) == "shards":
        tars = _find_tars(listing)
        return (
            _read_tar_shards(listing, tars, source_options.encoding)
            if tars
            else read_as_single_shard(listing)
        )
    if not class_directories.image_names:
        raise _create_no_images_error(listing)
    return class_directories.collect_image_files(source_options.allow_empty)
