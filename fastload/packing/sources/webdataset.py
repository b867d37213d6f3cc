"""Reads WebDataset shards, or any tree whose files are grouped by name, as dicts keyed by extension."""

import contextlib
import functools
import io
import itertools
import json
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastload.packing.sample_records import PackSampleSource, SampleLoader
from fastload.packing.sources.listing import SourceListing, format_example_files, warn_skipped_files
from fastload.packing.sources.sample_keys import SampleKeyDetector, get_field_name, get_webdataset_key
from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS, is_image_name

_DECODERS_BY_EXTENSION: dict[str, Callable[[bytes], object]] = {
    ".txt": bytes.decode,
    ".cls": int,
    ".json": json.loads,
}
_NON_FIELD_NAME_PATTERN = re.compile(r"[^.]*\.?|\..*|__.*__|Thumbs\.db|desktop\.ini", re.DOTALL)
_README_OR_LICENSE_PATTERN = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)


class _ShardFile(NamedTuple):
    name: str
    read: Callable[[], bytes]


class _ShardSample(NamedTuple):
    key: str
    files: dict[str, _ShardFile]  # keyed by field name


def _decode_field(field: str, data: bytes) -> Any:
    extension = f".{field.rpartition('.')[2]}"
    if extension in IMAGE_EXTENSIONS:
        return Image.open(io.BytesIO(data))
    if extension == ".npy":
        return np.load(io.BytesIO(data), allow_pickle=False)
    return _DECODERS_BY_EXTENSION[extension](data) if extension in _DECODERS_BY_EXTENSION else data


def _load_sample(sample: _ShardSample) -> dict[str, Any]:
    return {
        "__key__": sample.key,
        **{field: _decode_field(field, file.read()) for field, file in sample.files.items()},
    }


def _list_shard_files(shard: SourceListing) -> list[_ShardFile]:
    """Lists a tar's files in archive order, including duplicates. Other trees are sorted by name."""
    if (archive := shard.archive) is None:
        return [_ShardFile(name, functools.partial(shard.read_file, name)) for name in sorted(shard.files)]
    listed = set(shard.files)
    members = [
        *map(archive.get_member, shard.files),
        *(member for member in archive.overwritten_members if member.name in listed),
    ]
    members.sort(key=lambda member: (member.header_offset if archive.is_tar else 0, member.name))
    return [_ShardFile(member.name, functools.partial(archive.read_member, member)) for member in members]


def _group_into_samples(files: list[_ShardFile], keys: list[str]) -> list[_ShardSample]:
    """Groups `files` by key. A repeated field starts a new sample with the same key."""
    samples: list[_ShardSample] = []
    latest: dict[str, _ShardSample] = {}
    for file, key in zip(files, keys, strict=True):
        field = get_field_name(file.name, key)
        if key not in latest or field in latest[key].files:
            latest[key] = _ShardSample(key, {})
            samples.append(latest[key])
        latest[key].files[field] = file
    return samples


def _are_contiguous(samples: list[_ShardSample], keys: list[str]) -> bool:
    return sum(1 for _ in itertools.groupby(keys)) <= len(samples)


def _has_field(file: _ShardFile) -> bool:
    return not _NON_FIELD_NAME_PATTERN.fullmatch(posixpath.basename(file.name))


def _are_unpaired(names: set[str]) -> bool:
    """Returns whether over a quarter of `names` are images and over a quarter are not.

    This happens if images/ and labels/ are sibling directories.
    """
    image_count = sum(map(is_image_name, names))
    return 4 * min(image_count, len(names) - image_count) > len(names)


def is_webdataset_shard(listing: SourceListing) -> bool:
    """Returns whether `listing` is a tar with each sample's files contiguous, as WebDataset requires."""
    files = list(filter(_has_field, _list_shard_files(listing))) if listing.is_tar else []
    keys = SampleKeyDetector().detect_keys([file.name for file in files])
    return bool(files) and _are_contiguous(_group_into_samples(files, keys), keys)


class _ShardReader:
    """Yields the samples of a sequence of shards, then warns about irregular files in any of them."""

    def __init__(self, source_name: object, key_detector: SampleKeyDetector) -> None:
        self._source_name, self._key_detector = source_name, key_detector
        self._skipped_files: list[str] = []
        self._unpaired_files: list[str] = []  # single files in a shard whose other files are grouped
        self._dotted_keys: list[str] = []

    def iter_sample_loaders(self, shards: Iterable[SourceListing]) -> Iterator[tuple[str, SampleLoader]]:
        for shard_index, shard in enumerate(shards):
            with contextlib.closing(shard.archive) if shard.archive else contextlib.nullcontext():
                samples = self._collect_samples(shard)
                names = [file.name for sample in samples for file in sample.files.values()]
                if shard.archive:
                    shard.archive.check_compression(names)
                if shard_index == 0 and len(names) == len(samples) > 0 and all(map(is_image_name, names)):
                    message = f"{shard} contains only images, so the samples have no label."
                    warnings.warn(
                        f"{message} To get classes, extract the tars into directories.", stacklevel=2
                    )
                for sample in samples:
                    yield f"{shard.name}/{sample.key}", functools.partial(_load_sample, sample)
        self._emit_warnings()

    def _collect_samples(self, shard: SourceListing) -> list[_ShardSample]:
        all_files, prefix = _list_shard_files(shard), f"{shard.name}/"
        files = list(filter(_has_field, all_files))
        keys = self._key_detector.detect_keys([file.name for file in files])
        samples = _group_into_samples(files, keys)
        if not (shard.is_tar and _are_contiguous(samples, keys)):  # the file order is then arbitrary
            samples.sort(key=lambda sample: sample.key)
        single_files = {
            file.name for sample in samples if len(sample.files) == 1 for file in sample.files.values()
        }
        if 2 * len(single_files) >= len(samples) and not _are_unpaired(single_files):
            single_files = set()  # single-file samples are the norm in this shard
        readme_files = {
            name
            for name in single_files
            if _README_OR_LICENSE_PATTERN.match(posixpath.basename(name)) and not is_image_name(name)
        }
        skipped = [
            *shard.hidden_entries,
            *sorted(readme_files),
            *(file.name for file in all_files if not _has_field(file)),
        ]
        self._skipped_files += [prefix + name for name in skipped]
        self._unpaired_files += [prefix + name for name in sorted(single_files - readme_files)]
        if not self._dotted_keys:
            self._dotted_keys = [
                key
                for key in keys
                if key != get_webdataset_key(key) and not _README_OR_LICENSE_PATTERN.match(key)
            ][:1]
        return [sample for sample in samples if next(iter(sample.files.values())).name not in readme_files]

    def _emit_warnings(self) -> None:
        warn_skipped_files(self._skipped_files, self._source_name, "hidden, or not part of a sample")
        if self._unpaired_files:
            warnings.warn(
                f"{len(self._unpaired_files)} files of {self._source_name} share a key with no other file "
                "in their directory, so each becomes a sample with missing fields: "
                f"{format_example_files(self._unpaired_files)}.",
                stacklevel=2,
            )
        if self._dotted_keys:
            warnings.warn(
                f"Keys in {self._source_name} contain dots, such as {self._dotted_keys[0]!r}. Each is packed "
                "as a separate sample, although WebDataset would end the key at the first dot.",
                stacklevel=2,
            )


def read_shards_source(shards: Iterable[SourceListing], source_name: object) -> PackSampleSource:
    """Reads `shards` lazily and in order. `source_name` identifies them in warnings."""
    return PackSampleSource(
        sample_loaders=_ShardReader(source_name, SampleKeyDetector(are_shards=True)).iter_sample_loaders(
            shards
        )
    )


def read_as_single_shard(listing: SourceListing) -> PackSampleSource:
    """Reads a directory or an archive as one shard."""
    return PackSampleSource(
        sample_loaders=_ShardReader(listing, SampleKeyDetector()).iter_sample_loaders([listing])
    )
