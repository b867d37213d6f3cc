"""The datasets that read packs and LMDB files."""

import functools
import io
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from fastload.storage.datasets.sample_list import CompactSampleList
from fastload.storage.formats import sample_codec
from fastload.storage.formats.pack import PackStore
from fastload.storage.formats.pack_directory import create_remote_lmdb_error
from fastload.storage.formats.records import CODEC_SAMPLE, RecordStore, StoredRecord
from fastload.storage.sources.urls import StorageUrl, resolve_location
from fastload.system.exception_notes import add_error_context


def _decode_record(store: RecordStore, index: int, record: StoredRecord) -> Any:
    """Decodes `record` to an RGB image, or to the whole sample if its codec is `CODEC_SAMPLE`."""
    try:
        if record.codec == CODEC_SAMPLE:
            return sample_codec.decode_sample(record.data)  # type: ignore[arg-type]
        if isinstance(record.data, np.ndarray):
            pixels = np.ascontiguousarray(record.data)
            return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
        return Image.open(io.BytesIO(record.data)).convert("RGB")
    except Exception as error:
        add_error_context(error, f"decoding sample {index} ({store.get_sample_name(index)}) in {store.path}")
        raise


def decode_record_image(store: RecordStore, index: int, record: StoredRecord) -> Any:
    """Decodes the image of a labeled `record`."""
    decoded = _decode_record(store, index, record)
    return decoded[0] if record.codec == CODEC_SAMPLE else decoded


class StoredDataset(Dataset[Any]):
    """Base class of the datasets that read their samples from a `RecordStore`."""

    transform: Callable[[Any], Any] | None

    def __init__(self, store: RecordStore) -> None:
        self._store = store

    def __len__(self) -> int:
        return self._get_record_count()

    def byte_ranges(self, index: int) -> Sequence[tuple[str, int, int]]:
        return self._store.get_byte_ranges(self._get_store_index(index))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._store.path!r}, {len(self)} samples, transform={self.transform})"

    def _get_record_count(self) -> int:
        return len(self._store)

    def _get_store_indices(self) -> np.ndarray | None:
        """Returns the store index of each dataset index, or None if they are identical."""
        return None

    def _get_store_index(self, index: Any) -> int:
        position, count = operator.index(index), len(self._store)
        if not -count <= position < count:
            raise IndexError(
                f"Index {position} is out of range for the {count} samples in {self._store.path}"
            )
        return position % count


class StoredImageDataset(StoredDataset):
    """A dataset of a store's (image, label) pairs that honors edits to `samples` and `targets`."""

    # These stay None until they are first read or assigned, and labels come from the store meanwhile.
    _samples: Any = None
    _targets: Any = None
    # A target overrides the label in `samples` only if it differs from its entry here.
    _original_targets: list[Any] | None = None

    def __init__(
        self,
        store: RecordStore,
        transform: Callable[[Any], Any] | None,
        target_transform: Callable[[Any], Any] | None,
    ) -> None:
        if not store.is_labeled:
            raise ValueError(
                f"{store.path} holds samples that are not an image and a label. Use PackedDataset."
            )
        super().__init__(store)
        self.transform = transform
        self.target_transform = target_transform

    @functools.cached_property
    def root(self) -> str:
        return self._store.path

    @functools.cached_property
    def class_to_idx(self) -> dict[str, int]:
        return self._store.get_class_to_idx()

    @functools.cached_property
    def classes(self) -> list[str]:
        return list(self.class_to_idx)

    @property
    def samples(self) -> Any:
        """Each sample's original relative path, and its label."""
        if self._samples is None:
            names = [self._store.get_sample_name(index) for index in range(len(self._store))]
            if self._store.is_native_format:
                self._samples = CompactSampleList.from_columns("", names, self._store.get_labels())
            else:
                self._samples = list(zip(names, self._store.get_labels(), strict=True))
        return self._samples

    @samples.setter
    def samples(self, rows: Any) -> None:
        if rows is self._samples:
            return
        self._samples = CompactSampleList(rows) if type(rows) is CompactSampleList else rows
        # The current targets were assigned for these rows.
        if self._original_targets is None and self._targets is not None:
            self._original_targets = list(self._targets)
        else:
            self._targets = self._original_targets = None

    imgs = samples

    @property
    def targets(self) -> Any:
        if self._targets is None:
            self._original_targets = self._get_sample_labels()
            self._targets = list(self._original_targets)
        return self._targets

    @targets.setter
    def targets(self, labels: Any) -> None:
        self._targets, self._original_targets = (
            labels,
            self._get_sample_labels() if len(labels) == self._get_record_count() else None,
        )

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        position, record = self._read_labeled_record(index)
        image = decode_record_image(self._store, position, record)
        return (
            image if self.transform is None else self.transform(image),
            record.label if self.target_transform is None else self.target_transform(record.label),
        )

    def _get_edited_samples(self) -> Any:
        """Returns `samples` if it has been edited, otherwise None."""
        return (
            None if type(self._samples) is CompactSampleList and self._samples.is_compact else self._samples
        )

    def _get_sample_labels(self) -> list[Any]:
        return (
            self._store.get_labels()
            if (rows := self._get_edited_samples()) is None
            else [row[1] for row in rows]
        )

    def _get_record_count(self) -> int:
        return len(self._store if (rows := self._get_edited_samples()) is None else rows)

    @functools.cached_property
    def _store_indices_by_name(self) -> dict[str, int]:
        return {self._store.get_sample_name(index): index for index in range(len(self._store))}

    def _get_store_index(self, index: Any) -> int:
        if (rows := self._get_edited_samples()) is None:
            return super()._get_store_index(index)
        name = os.fspath(rows[index][0]).removeprefix(f"{self._store.path}/")
        if index in range(len(self._store)) and self._store.get_sample_name(int(index)) == name:
            return int(index)
        if (position := self._store_indices_by_name.get(name)) is None:
            raise FileNotFoundError(f"samples[{index}] names {name!r}, which is not in {self._store.path}")
        return position

    def _get_store_indices(self) -> np.ndarray | None:
        if self._get_edited_samples() is None:
            return None
        return np.fromiter(map(self._get_store_index, range(self._get_record_count())), np.int64)

    def _read_labeled_record(self, index: Any) -> tuple[int, StoredRecord]:
        position = self._get_store_index(operator.index(index))
        record = self._store.read_record(position)
        if (rows := self._get_edited_samples()) is not None:
            record = record._replace(label=rows[index][1])
        if (targets := self._targets) is None:
            return position, record
        if (original_targets := self._original_targets) is None or len(targets) != len(original_targets):
            if len(targets) != len(self):  # Otherwise they belong to a subclass that overrides `__len__`.
                message = f"targets is ignored, since it has {len(targets)} labels for {len(self)} samples."
                warnings.warn(f"{message} To drop samples, edit `samples`.", stacklevel=2)
        elif len(original_targets) == self._get_record_count():
            label = getattr(targets, "iloc", targets)[index]
            if label is not original_targets[index] and not np.array_equal(label, original_targets[index]):
                is_integer = getattr(label, "ndim", None) == 0 and type(label.item()) is int
                record = record._replace(label=label.item() if is_integer else label)
        return position, record


def get_record_store(dataset: Any) -> RecordStore | None:
    """Returns the store of `dataset`, or None if it has none or its length differs from its record count."""
    return (
        dataset._store
        if isinstance(dataset, StoredDataset) and len(dataset) == dataset._get_record_count()
        else None
    )


def resolve_absolute_location(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> str | StorageUrl:
    location = resolve_location(path, storage_options)
    return location if isinstance(location, StorageUrl) else os.path.abspath(location)


class PackedImageFolder(StoredImageDataset):
    """Reads a packed ImageFolder, with the same samples, labels and classes in the same order.

        dataset = PackedImageFolder("train.pack", transform)
        loader = FastDataLoader(dataset, batch_size=64, shuffle=True, num_workers=4)

    Args:
        path: The pack's directory, or its URL, such as "s3://bucket/train.pack".
        transform: Applied to each image.
        target_transform: Applied to each label.
        storage_options: Passed to fsspec if `path` is a URL.

    Raises:
        FileNotFoundError: If `path` or one of its shards does not exist.
        ValueError: If `path` is not a pack, is damaged, or does not hold (image, label) pairs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            PackStore(resolve_absolute_location(path, storage_options)), transform, target_transform
        )


class PackedDataset(StoredDataset):
    """Reads a packed dataset or iterable. Each sample has the values and types of the original.

        pack(detection_dataset, "coco.pack")
        dataset = PackedDataset("coco.pack", lambda sample: augment(*sample))

    Args:
        path: The pack's directory, or its URL.
        transform: Applied to each whole sample.
        storage_options: Passed to fsspec if `path` is a URL.

    Raises:
        FileNotFoundError: If `path` or one of its shards does not exist.
        ValueError: If `path` is not a pack, or is damaged.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        store = PackStore(resolve_absolute_location(path, storage_options))
        super().__init__(store)
        self.transform = transform
        if transform is None and (omitted := store.metadata.get("left_out")):
            message = f"{store.path} was packed from an image folder, without its {' and '.join(omitted)}."
            warnings.warn(message, stacklevel=2)

    def __getitem__(self, index: int) -> Any:
        position = self._get_store_index(index)
        record = self._store.read_record(position)
        sample = _decode_record(self._store, position, record)
        if record.codec != CODEC_SAMPLE:
            sample = sample, record.label
        return sample if self.transform is None else self.transform(sample)


class LMDBImageFolder(StoredImageDataset):
    """Reads images from LMDB in the fastload, folder2lmdb, Caffe, StyleGAN2, LSUN or OCR layout.

    Args:
        path: The database's local directory or file.
        transform: Applied to each image.
        target_transform: Applied to each label.
        resolution: The image size to read from a StyleGAN2 database that has several.
        channel_order: "RGB" or "BGR", for raw pixels. The default is BGR for Caffe, otherwise RGB.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If `path` is a URL, is damaged or has an unknown layout, or if `resolution` or
            `channel_order` is invalid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        resolution: int | None = None,
        channel_order: str | None = None,
    ) -> None:
        from fastload.storage.formats import lmdb_third_party  # keeps lmdb out of `import fastload`

        if channel_order not in (None, "RGB", "BGR"):
            raise ValueError(f"channel_order must be 'RGB' or 'BGR', but got {channel_order!r}")
        if isinstance(location := resolve_absolute_location(path), StorageUrl):
            raise create_remote_lmdb_error(location)
        store = lmdb_third_party.open_lmdb(
            location, lmdb_third_party.LmdbReadOptions(resolution, channel_order)
        )
        super().__init__(store, transform, target_transform)
