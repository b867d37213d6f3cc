"""`pack()`: encodes a source as records, shuffles them, and writes them with an index."""

import contextlib
import os
import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from fastload.packing.destination import stage_local_pack, stage_remote_pack
from fastload.packing.external_sort import ExternalSorter
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.image_records import ImageTranscoder, get_sizes_and_read_order, transcode_files
from fastload.packing.options import PackSourceOptions
from fastload.packing.record_encoder import LOSSY_OPTIONS_MESSAGE
from fastload.packing.sample_records import (
    PackSampleSource,
    create_unreadable_error,
    describe_error,
    encode_samples,
)
from fastload.packing.sources.factory import read_source
from fastload.samplers.permutation import permute_indices
from fastload.storage.formats.index import ENTRY_DTYPE, compute_record_checksum, encode_index
from fastload.storage.formats.pack import PackWriter
from fastload.storage.formats.pack_directory import create_remote_lmdb_error
from fastload.storage.sources.urls import StorageUrl, resolve_location
from fastload.system import resources

_SKIPPED_CODEC = -1  # marks a skipped sample in `codecs`


class _PackSettings(NamedTuple):
    shuffle: bool
    worker_count: int
    skip_bad: bool
    progress: bool | None

    def compute_stored_order(self, sample_count: int) -> np.ndarray:
        return (
            permute_indices(np.arange(sample_count), sample_count, seed=0)
            if self.shuffle and sample_count
            else np.arange(sample_count)
        )

    def create_progress_bar(self, items: Iterable[Any], unit: str, total: int | None) -> Any:
        disable = None if self.progress is None else not self.progress
        return tqdm(items, "Packing", total, unit=unit, disable=disable)


class _PackContents(NamedTuple):
    """The records and metadata to write. `codecs`, `labels` and `names` are indexed by source index."""

    sorter: ExternalSorter
    stored_order: np.ndarray
    codecs: np.ndarray
    labels: Sequence[int]
    names: list[str]
    metadata: dict[str, Any]
    skipped: dict[str, str]


def _collect_image_records(
    source: LabeledImageFiles, transcoder: ImageTranscoder, scratch_directory: Path, settings: _PackSettings
) -> _PackContents:
    order = settings.compute_stored_order(len(source.paths))
    sizes, read_order = get_sizes_and_read_order(source)
    sorter, positions = ExternalSorter(scratch_directory / "buckets", sizes[order]), np.argsort(order)
    codecs, skipped = np.full(len(order), _SKIPPED_CODEC), {}
    results = transcode_files(source, read_order, sizes, transcoder, settings.worker_count)
    with settings.create_progress_bar(read_order, " images", len(order)) as bar:
        for index, result in zip(bar, results, strict=True):
            if not isinstance(result, Exception):
                sorter.add_record(positions[index], result[0])
                codecs[index] = result[1]
            elif settings.skip_bad:
                skipped[source.paths[index]] = describe_error(result)
            elif not sizes.any():
                raise ValueError(f"None of the source's image files exists, such as {source.paths[index]}")
            else:
                raise create_unreadable_error(source.paths[index], result) from result
    metadata = {"classes": list(source.class_to_idx.items())}
    skipped = dict(sorted(skipped.items()))
    return _PackContents(sorter, order, codecs, source.labels, source.get_relative_names(), metadata, skipped)


def _collect_sample_records(
    source: PackSampleSource, transcoder: ImageTranscoder, scratch_directory: Path, settings: _PackSettings
) -> _PackContents:
    """Encodes the samples to a spool first, since their sizes and an iterable's length are unknown."""
    spool, labels, codecs, names, is_labeled = (
        ExternalSorter(scratch_directory / "spool"),
        array("q"),
        array("b"),
        [],
        True,
    )
    skipped: dict[str, str] = {}
    total = None if source.dataset is None else len(source.dataset)
    lossy_transcoder = transcoder if transcoder.is_lossy else None
    samples = encode_samples(source, settings.worker_count, settings.skip_bad, lossy_transcoder)
    with contextlib.closing(samples), settings.create_progress_bar(samples, " samples", total) as bar:
        for sample in bar:
            if sample.record is None:
                key = f"{sample.name} ({len(skipped)})" if sample.name in skipped else sample.name
                skipped[key] = sample.failure_reason
                continue
            spool.append_record(sample.record)
            labels.append(sample.label or 0)
            codecs.append(sample.codec)
            names.append(sample.name)
            is_labeled &= sample.label is not None
    order = settings.compute_stored_order(len(labels))
    classes = source.class_to_idx or {str(label): label for label in sorted(set(labels))}
    metadata: dict[str, Any] = {"classes": list(classes.items()) if is_labeled else []}
    if not lossy_transcoder:
        metadata["labelled"] = is_labeled
    sorter = spool.reorder_records(scratch_directory / "buckets", order)
    return _PackContents(sorter, order, np.array(codecs, np.int64), labels, names, metadata, skipped)


def _write_contents(writer: Any, contents: _PackContents, metadata: dict[str, Any]) -> None:
    order, is_kept = contents.stored_order, contents.codecs != _SKIPPED_CODEC
    new_indices, written_count = is_kept.cumsum() - 1, 0
    entries = np.zeros(int(is_kept.sum()), ENTRY_DTYPE)
    for records in contents.sorter.drain_sorted_batches():
        locations = writer.append_records(
            [(written_count + batch_index, data) for batch_index, (_, data) in enumerate(records)]
        )
        written_count += len(records)
        for (position, data), (shard, offset) in zip(records, locations, strict=True):
            source_index = order[position]
            index, label, codec = (
                new_indices[source_index],
                contents.labels[source_index],
                contents.codecs[source_index],
            )
            checksum = compute_record_checksum(data, index, label, codec)
            entries[index] = offset, checksum, label, len(data), shard, codec
    names = [name for name, keep in zip(contents.names, is_kept, strict=True) if keep]
    metadata = {
        **metadata,
        **contents.metadata,
        **writer.finalize_shards(xxhash.xxh3_64_intdigest(entries.tobytes())),
    }
    writer.write_index(encode_index(entries, new_indices[order[is_kept[order]]], names, metadata))


def _check_source(
    source: LabeledImageFiles | PackSampleSource, destination: Path | StorageUrl, is_lossy: bool
) -> None:
    if "target_transform" in source.removed_transforms:
        warnings.warn(
            "The pack stores the labels without the dataset's target_transform. "
            "Pass target_transform when you open the pack.",
            stacklevel=3,
        )
    if isinstance(source, PackSampleSource):
        if is_lossy and not source.names:
            raise ValueError(
                f"{LOSSY_OPTIONS_MESSAGE}, from files or an ImageFolder. The samples of source come from "
                "shards or custom code, and may contain boxes or masks, which would not be resized. "
                "To pack only the images, pass their directory and --kind images."
            )
    elif (
        isinstance(destination, Path)
        and destination.is_file()
        and str(destination) in map(os.path.realpath, source.paths)
    ):
        raise ValueError(f"destination {destination} is one of the source's image files")


def _check_range(name: str, value: object, max_value: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= max_value):
        raise ValueError(f"{name} must be an integer from 1 to {max_value}, but got {value!r}")


def _is_inside_source(destination: Path | StorageUrl, source: object) -> bool:
    if isinstance(destination, StorageUrl):
        return isinstance(source, StorageUrl) and f"{destination}/".startswith(f"{source}/")
    return isinstance(source, str) and destination.is_relative_to(Path(source).resolve())


def pack(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    format: str = "pack",
    max_side: int | None = None,
    quality: int | None = None,
    shuffle: bool = True,
    workers: int | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    images: str | os.PathLike[str] | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    allow_empty: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    kind: str | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | Mapping[str, int] | None = None,
    encoding: str | None = None,
) -> dict[str, str]:
    """Writes a pack for PackedImageFolder, LMDBImageFolder or PackedDataset. It is lossless by default.

        pack("imagenet/train", "train.pack")
        pack("imagenet/val", "val.pack", shuffle=False)
        pack(detection_dataset, "coco.pack")

    Args:
        source: A directory or archive of images, a table of paths and labels, WebDataset shards, or any
            dataset or iterable. An ImageFolder's transforms are not applied.
        destination: The output directory or URL. It must be outside `source`.
        format: "pack" or "lmdb".
        max_side: Downscale images with a longer side to this many pixels, and re-encode them. Lossy.
        quality: Re-encode every image at this JPEG quality. Lossy.
        shuffle: Store the records in a random order, for training. Sample indices do not change.
        workers: The number of samples to process in parallel. Defaults to the usable CPU count.
        skip_bad: Skip unreadable samples instead of raising an error.
        overwrite: Replace an existing pack at `destination`.
        progress: Whether to show a progress bar. By default, it is shown on a terminal.
        images: For a table, the image directory, if it is not found or is ambiguous.
        path_column: For a table, the name or zero-based index of the path column.
        label_column: For a table, the name or zero-based index of the label column.
        allow_empty: Keep class directories that have no images, as classes with no samples.
        storage_options: Options for fsspec, if `source` or `destination` is a URL.
        kind: "images", "shards" or "table", if the layout of `source` is ambiguous.
        classes: The class names in label order, so that labels stay consistent in a split that lacks a class.
            A list, a `class_to_idx` mapping, a text file of names, or another pack.
        encoding: The encoding of a table, or of the file names in an archive, if it is not Unicode.

    Returns:
        A dict from the name of each sample that `skip_bad` skipped to the reason.

    Raises:
        ValueError: An argument is invalid, `source` is empty or ambiguous, or a sample is unreadable and
            `skip_bad` is False.
        TypeError: `source`, or a value in a sample, has an unsupported type.
        FileNotFoundError: `source` does not exist or contains no images.
        FileExistsError: `destination` exists and `overwrite` is False, it contains files that are not part of
            a pack, or another process is writing it.
    """
    if format not in ("pack", "lmdb"):
        raise ValueError(f"format must be 'pack' or 'lmdb', but got {format!r}")
    _check_range("max_side", max_side, 65500)
    _check_range("quality", quality, 100)
    _check_range("workers", workers, 1024)
    location = resolve_location(destination, storage_options)
    target = location if isinstance(location, StorageUrl) else Path(location).resolve()
    if isinstance(target, StorageUrl) and format == "lmdb":
        raise create_remote_lmdb_error(target)
    if _is_inside_source(
        target, resolve_location(source, storage_options) if isinstance(source, str | os.PathLike) else None
    ):
        raise ValueError(
            f"destination {target} must be outside the source, or it would be read as a class directory"
        )
    settings = _PackSettings(bool(shuffle), workers or resources.get_usable_cpu_count(), skip_bad, progress)
    transcoder = ImageTranscoder(max_side, quality, settings.worker_count)
    source_options = PackSourceOptions(
        images=images,
        path_column=path_column,
        label_column=label_column,
        allow_empty=allow_empty,
        storage_options=storage_options,
        kind=kind,
        classes=classes,
        encoding=encoding,
    )
    pack_source = read_source(source, source_options)
    _check_source(pack_source, target, transcoder.is_lossy)
    staging = (
        stage_remote_pack(target, overwrite)
        if isinstance(target, StorageUrl)
        else stage_local_pack(target, overwrite)
    )
    with staging as (build_directory, scratch_directory):
        if isinstance(pack_source, LabeledImageFiles):
            contents = _collect_image_records(pack_source, transcoder, scratch_directory, settings)
        else:
            contents = _collect_sample_records(pack_source, transcoder, scratch_directory, settings)
        skipped = contents.skipped
        if (contents.codecs == _SKIPPED_CODEC).all():
            if not skipped:
                raise ValueError("source contains no images or samples")
            path, reason = next(iter(skipped.items()))
            raise ValueError(f"No sample could be read. The first failure was {path}: {reason}")
        if format == "lmdb" and not contents.metadata.get("labelled", True):
            raise ValueError(
                "format='lmdb' requires images with labels. Use format='pack' for other samples."
            )
        with contextlib.closing(_create_writer(format, build_directory)) as writer:
            metadata: dict[str, Any] = {
                "shuffled": settings.shuffle,
                "max_side": max_side,
                "quality": quality,
            }
            _write_contents(
                writer,
                contents,
                {**metadata, "left_out": pack_source.removed_transforms}
                if pack_source.removed_transforms
                else metadata,
            )
    if skipped:
        details = "".join(f"\n  {path}: {reason}" for path, reason in skipped.items())
        warnings.warn(f"Skipped {len(skipped)} unreadable samples:{details}", stacklevel=2)
    if transcoder.is_extension_missing:
        warnings.warn(
            "The JPEGs were stored untiled, since fastload's C extension is missing. For faster crops, "
            "reinstall fastload with a C compiler available, and pack again.",
            stacklevel=2,
        )
    return skipped


def _create_writer(format: str, directory: Path) -> Any:
    if format == "pack":
        return PackWriter(directory)
    from fastload.storage.formats.lmdb_native import LmdbWriter  # keeps lmdb out of `import fastload`

    return LmdbWriter(directory)
