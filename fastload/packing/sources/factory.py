"""Detects the type of `pack`'s source, and reads it as labeled image files or as samples of any structure."""

import itertools
import os
from typing import Any

from fastload.packing.archive.tree import ARCHIVE_EXTENSIONS, ArchiveTree, open_or_download
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.options import PackSourceOptions
from fastload.packing.sample_records import PackSampleSource
from fastload.packing.sources.class_indices import apply_class_indices
from fastload.packing.sources.dataset import read_dataset_source
from fastload.packing.sources.layout_detection import read_tree_source
from fastload.packing.sources.listing import SourceListing
from fastload.packing.sources.shard_patterns import expand_shard_pattern, is_shard_path, is_shard_pattern
from fastload.packing.sources.table.source import read_table_source
from fastload.packing.sources.webdataset import read_shards_source
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl, resolve_location

SOURCE_KINDS = ("images", "shards", "table")
_TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".json")
_TABLE_OPTIONS = ("images", "path_column", "label_column")
# (offset, magic bytes) for zip, tar, gzip, bzip2 and xz.
_ARCHIVE_SIGNATURES = (
    (0, b"PK\x03\x04"),
    (257, b"ustar"),
    (0, b"\x1f\x8b"),
    (4, b"1AY&SY"),
    (0, b"\xfd7zXZ"),
)
_UNSUPPORTED_FORMAT_HINTS = {
    (".7z", ".rar", ".zst", *(f"{table}.gz" for table in _TABLE_EXTENSIONS)): "Extract it first.",
    (".xlsx", ".ods"): "Save it as CSV.",
    (".parquet", ".arrow", ".h5", ".hdf5", ".npz", ".tfrecord"): "In Python, pack a Dataset that reads it.",
}
_SAMPLED_ITEM_COUNT = 64


def _is_directory(location: str | StorageUrl, kind: str | None) -> bool:
    if isinstance(location, str):
        if not os.path.exists(location):
            raise FileNotFoundError(f"There is no directory, archive or table at {location}")
        return os.path.isdir(location)
    if location.is_http:  # HTTP cannot distinguish a directory from a file
        return kind != "table" and not str(location).lower().endswith(
            (*_TABLE_EXTENSIONS, *ARCHIVE_EXTENSIONS, *itertools.chain(*_UNSUPPORTED_FORMAT_HINTS))
        )
    return ObjectStore(location).stat_object("").is_directory


def _is_archive(location: str | StorageUrl) -> bool:
    has_archive_extension = str(location).lower().endswith(ARCHIVE_EXTENSIONS)
    if has_archive_extension or isinstance(location, StorageUrl):
        return has_archive_extension
    with open(location, "rb") as file:
        header = file.read(512)
    return any(header.startswith(magic, offset) for offset, magic in _ARCHIVE_SIGNATURES)


def _list_archive(location: str | StorageUrl, source_options: PackSourceOptions) -> SourceListing:
    return SourceListing(ArchiveTree(str(location), open_or_download(location), source_options.encoding))


def _check_options(
    source_options: PackSourceOptions, source_description: str, allowed_kinds: tuple[str, ...]
) -> None:
    """Raises ValueError for a table-only option, or for a `kind` that is not in `allowed_kinds`."""
    if option := next((name for name in _TABLE_OPTIONS if getattr(source_options, name) is not None), None):
        raise ValueError(f"{option} (--{option.replace('_', '-')}) applies only if source is a table")
    if source_options.kind not in (None, *allowed_kinds):
        raise ValueError(f"kind (--kind) cannot be {source_options.kind!r} for {source_description}")


def _check_format(location: str | StorageUrl) -> None:
    for extensions, advice in _UNSUPPORTED_FORMAT_HINTS.items():
        if str(location).lower().endswith(extensions):
            raise ValueError(f"{location} is in a format that cannot be packed directly. {advice}")


def _read_location_source(
    location: str | StorageUrl, source_options: PackSourceOptions
) -> LabeledImageFiles | PackSampleSource:
    is_directory = _is_directory(location, source_options.kind)
    if not (is_directory or source_options.kind):
        _check_format(location)
    if not (is_directory or _is_archive(location) or source_options.kind in ("images", "shards")):
        return read_table_source(location, source_options)
    _check_options(
        source_options, "a directory or an archive. Pass the table file as source", ("images", "shards")
    )
    return read_tree_source(
        SourceListing(location) if is_directory else _list_archive(location, source_options), source_options
    )


def _read_named_shards(names: list[Any], source_options: PackSourceOptions) -> PackSampleSource:
    _check_options(
        source_options, "a list or a pattern of tars. Extract them into one directory", ("shards",)
    )
    shards = [shard for name in names for shard in expand_shard_pattern(name, source_options.storage_options)]
    if missing := next(
        (shard for shard in shards if isinstance(shard, str) and not os.path.exists(shard)), None
    ):
        raise FileNotFoundError(f"There is no shard at {missing}")
    return read_shards_source((_list_archive(shard, source_options) for shard in shards), "the shards")


def _dispatch_source(source: Any, source_options: PackSourceOptions) -> LabeledImageFiles | PackSampleSource:
    if isinstance(source, str) and source.startswith("pipe:"):  # the error omits it: it may contain a token
        raise ValueError(
            "WebDataset pipe: commands are not supported. Pass the shard URL and storage_options instead."
        )
    if is_shard_pattern(source):
        return _read_named_shards([source], source_options)
    if isinstance(source, str | os.PathLike | StorageUrl):
        return _read_location_source(resolve_location(source, source_options.storage_options), source_options)
    if isinstance(source, list | tuple) and source:
        first_items = list(itertools.islice(source, _SAMPLED_ITEM_COUNT))
        are_paths = all(isinstance(item, str | os.PathLike) for item in first_items)
        if all(map(is_shard_path, first_items)) or (are_paths and source_options.kind == "shards"):
            return _read_named_shards(list(source), source_options)
    _check_options(source_options, "a dataset or an iterable", ())
    return read_dataset_source(source)


def read_source(
    source: Any,
    source_options: PackSourceOptions = PackSourceOptions(),  # noqa: B008
) -> LabeledImageFiles | PackSampleSource:
    if source_options.kind not in (None, *SOURCE_KINDS):
        raise ValueError(
            f"kind must be one of {', '.join(map(repr, SOURCE_KINDS))}, but got {source_options.kind!r}"
        )
    if source_options.encoding is not None:
        try:
            "".encode(source_options.encoding)
        except LookupError:
            raise ValueError(
                f"encoding={source_options.encoding!r} is not a known encoding. Examples: cp932, cp1251, gbk."
            ) from None
    pack_source = _dispatch_source(source, source_options)
    if isinstance(pack_source, LabeledImageFiles):
        return apply_class_indices(pack_source, source_options)
    if source_options.classes is not None:
        raise ValueError("classes (--classes) applies only to labeled image files in directories or a table")
    return pack_source
