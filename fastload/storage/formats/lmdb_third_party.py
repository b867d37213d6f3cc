"""Readers for third-party LMDB layouts: folder2lmdb, OCR, StyleGAN2, Caffe Datum and LSUN."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastload.storage.formats import safe_deserialization
from fastload.storage.formats.lmdb_file import LmdbFile
from fastload.storage.formats.lmdb_native import INDEX_KEY, KEY_PREFIX, NativeLmdbStore
from fastload.storage.formats.records import RecordStore, StoredRecord
from fastload.system import fallback

_PROBE_COUNT, _MAX_OUTLIER_KEYS = 16, 64
_STYLEGAN2_KEY_PATTERN = re.compile(rb"(?:(\d+)-)?(\d+)")
_DIGITS = b"0123456789"


class LmdbReadOptions(NamedTuple):
    """The settings that cannot be detected from a database's contents."""

    resolution: int | None = None
    channel_order: str | None = None


class _AmbiguousLayoutError(ValueError):
    pass


def open_lmdb(path: str, read_options: LmdbReadOptions) -> RecordStore:
    file = LmdbFile.open(path)
    index = file.get(INDEX_KEY)
    return ThirdPartyLmdbStore(path, read_options) if index is None else NativeLmdbStore(path, index)


def _parse_caffe_datum(value: bytes) -> StoredRecord:
    fields = safe_deserialization.decode_protobuf(value)
    data, label = fields[4], fields.get(5, 0)
    if fields.get(7):
        return StoredRecord(data, label)
    planes = np.frombuffer(data, np.uint8).reshape(fields[1], fields[2], fields[3])
    return StoredRecord(planes[:3].transpose(1, 2, 0), label)


def _parse_image_file(value: bytes) -> StoredRecord:
    Image.open(io.BytesIO(value))
    return StoredRecord(value, 0)


def _detect_deserializer(value: bytes) -> Callable[[bytes], Any]:
    try:
        safe_deserialization.decode_msgpack(value)
    except ValueError:
        return safe_deserialization.decode_pickle
    return safe_deserialization.decode_msgpack


def _parse_image_label_pair(deserialize: Callable[[bytes], Any], value: bytes) -> StoredRecord:
    image, label = deserialize(value)
    is_singleton = isinstance(image, list | tuple) and len(image) == 1
    if is_singleton or (isinstance(image, np.ndarray) and image.ndim == 4 and len(image) == 1):
        # stored as a DataLoader batch of size 1
        image, (label,) = image[0], label if np.ndim(label) else [label]
        label = label.item() if isinstance(label, np.generic) else label
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        if image.ndim > 2 and image.shape[2:] not in ((1,), (3,), (4,)):
            raise ValueError(f"its image has the shape {image.shape}, not (height, width, channels)")
        image = image.tobytes() if image.ndim == 1 else np.atleast_3d(image)
    elif not isinstance(image, bytes):
        raise TypeError(f"its image is a {type(image).__name__}")
    if isinstance(label, np.ndarray):
        label = label.copy() if label.ndim else label.item()
    return StoredRecord(image, label.decode() if isinstance(label, bytes) else label)


class ThirdPartyLmdbStore(RecordStore):
    """Reads a database that another tool wrote, detecting the layout from its keys."""

    _get_key: Callable[[int], bytes]
    _parse_record: Callable[[bytes], StoredRecord]

    def __init__(self, path: str, read_options: LmdbReadOptions) -> None:
        self.path, self._read_options = path, read_options
        self._file = LmdbFile.open(path)
        self.identity = self._file.identity[:2]
        self._outlier_indices: list[int] = []
        try:
            self._layout = (
                self._detect_folder2lmdb()
                or self._detect_ocr()
                or self._detect_stylegan2()
                or self._detect_caffe_or_lsun()
            )
            if self._layout:
                self._probe_records()
        except _AmbiguousLayoutError as error:
            raise ValueError(f"{path} {error}") from None
        except Exception as error:
            raise ValueError(f"{self._describe_unknown_layout()} Reading it failed with: {error}") from error
        if not self._layout:
            raise ValueError(self._describe_unknown_layout())

    def _get_init_args(self) -> tuple[Any, ...]:
        return self.path, self._read_options

    def _probe_records(self) -> None:
        """Reads a few records to reject a wrong layout early. An isolated bad record counts as corruption."""
        probe_indices = set(
            np.linspace(0, len(self) - 1, min(len(self), _PROBE_COUNT), dtype=np.int64).tolist()
        )
        errors = {}
        for index in sorted({*probe_indices, *self._outlier_indices}):
            try:
                if isinstance(data := self.read_record(index).data, bytes):
                    _parse_image_file(data)
                elif data.shape[2] not in (1, 3, 4):
                    raise ValueError(f"its images have {data.shape[2]} channels")
            except (ValueError, OSError) as error:
                errors[index] = ValueError(f"the key {self._get_key(index)!r} holds no image: {error}")
        if errors.keys() & self._outlier_indices or 2 * len(errors) > len(probe_indices):
            raise errors[min(errors.keys() & self._outlier_indices or errors)]

    def _describe_unknown_layout(self) -> str:
        keys = list(itertools.islice(self._file.keys(), 8))
        if keys and keys[0].startswith(KEY_PREFIX):
            return f"{self.path} was not written to its end, or has lost its index."
        return (
            f"The layout of {self.path} is not fastload's, folder2lmdb's, OCR's, StyleGAN2's, Caffe's or "
            f"LSUN's. Its first keys are {keys}."
        )

    def _detect_folder2lmdb(self) -> str | None:
        keys, count = self._file.get(b"__keys__"), self._file.get(b"__len__")
        if not (metadata := keys or count):
            return None
        if metadata.startswith(b"\0\0\0\0"):
            raise ValueError("it seems to use pyarrow's legacy serialization, which pyarrow has removed")
        if keys:
            sample_keys = _detect_deserializer(keys)(keys)
            self._set_keys(sample_keys)
            if (
                self._sample_count > self._file.entry_count - 1 - bool(count)
                and len(set(sample_keys)) == self._sample_count
            ):
                raise ValueError(f"it lists {self._sample_count} keys, and has fewer")
        else:
            # ASCII digits may be a decimal count or a MessagePack positive fixint.
            counts = [int(metadata)] if metadata.isdigit() else []
            with fallback.suppress_and_log("unpacking a database's count"):
                counts.insert(0, _detect_deserializer(metadata)(metadata))
            valid_counts = [
                candidate for candidate in counts if self._file.get(b"%d" % (candidate - 1)) is not None
            ]
            self._set_key_function((valid_counts or counts)[0], lambda index: b"%d" % index)
        deserialize = (
            _detect_deserializer(self._read_value(self._get_key(0)))
            if self._sample_count
            else safe_deserialization.decode_pickle
        )
        self._parse_record = lambda value: _parse_image_label_pair(deserialize, value)
        return "folder2lmdb"

    def _detect_stylegan2(self) -> str | None:
        if (count := self._file.get(b"length")) is None:
            return None
        key_widths: dict[bytes | None, int] = {}  # by image size
        for key in self._file.keys():  # noqa: SIM118
            if match := _STYLEGAN2_KEY_PATTERN.fullmatch(key):
                key_widths[match[1]] = min(len(match[2]), key_widths.get(match[1], len(match[2])))
        sizes, resolution = sorted(int(size) for size in key_widths if size), self._read_options.resolution
        if not key_widths or (resolution not in sizes if resolution else len(sizes) > 1):
            error_cls = _AmbiguousLayoutError if sizes else ValueError
            raise error_cls(f"holds images of the sizes {sizes}. Choose one with resolution= (--resolution).")
        size = b"%d" % (resolution or sizes[0]) if sizes else None
        prefix, width = size + b"-" if size else b"", key_widths[size]
        self._set_key_function(int(count), lambda index: prefix + b"%0*d" % (width, index))
        self._parse_record = lambda value: StoredRecord(value, 0)
        return "StyleGAN2"

    def _detect_ocr(self) -> str | None:
        if (count := self._file.get(b"num-samples")) is None:
            return None
        self._set_key_function(int(count), lambda index: b"image-%09d" % (index + 1))
        return "OCR"

    def _detect_caffe_or_lsun(self) -> str | None:
        first_key = next(self._file.keys(), None)
        for name, parse in (("Caffe Datum", _parse_caffe_datum), ("LSUN", _parse_image_file)):
            with contextlib.suppress(ValueError, LookupError, TypeError, OSError):
                parse((first_key and self._file.get(first_key)) or b"")
                self._parse_record = (
                    parse if parse is _parse_caffe_datum else lambda value: StoredRecord(value, 0)
                )
                self._set_keys(self._file.keys())
                self._outlier_indices = self._find_outlier_indices()
                return name
        return None

    def _find_outlier_indices(self) -> list[int]:
        """Returns the indices of keys that may hold metadata: those with no digit or a leading "_"."""
        keys = enumerate(map(self._get_key, range(len(self))))
        outliers = (
            index for index, key in keys if key.translate(None, _DIGITS) == key or key.startswith(b"_")
        )
        return list(itertools.islice(outliers, _MAX_OUTLIER_KEYS))

    def _set_keys(self, keys: Iterable[bytes | str]) -> None:
        """Stores the samples' `keys` in one flat buffer, so that forked workers do not copy them."""
        encoded = [key.encode() if isinstance(key, str) else key for key in keys]
        joined, starts = b"".join(encoded), np.cumsum([0, *map(len, encoded)])
        self._sample_count, self._get_key = (
            len(encoded),
            lambda index: joined[starts[index] : starts[index + 1]],
        )

    def _set_key_function(self, sample_count: int, get_key: Callable[[int], bytes]) -> None:
        if sample_count < 0 or (sample_count and self._file.get(get_key(sample_count - 1)) is None):
            raise ValueError(
                f"it claims {sample_count} samples, but has no key {get_key(sample_count - 1)!r}"
            )
        self._sample_count, self._get_key = sample_count, get_key

    def __len__(self) -> int:
        return self._sample_count

    def read_record(self, index: int) -> StoredRecord:
        key = self._get_key(index)
        try:
            if self._layout == "OCR":
                return StoredRecord(
                    self._read_value(key), self._read_value(b"label-%09d" % (index + 1)).decode()
                )
            record = self._parse_record(self._read_value(key))
        except Exception as error:
            message = f"Sample {index} (key {key!r}) in {self.path} cannot be read: {error}"
            raise ValueError(message) from error
        order = self._read_options.channel_order or ("BGR" if self._layout == "Caffe Datum" else "RGB")
        if order == "BGR" and isinstance(record.data, np.ndarray) and record.data.shape[2] > 2:
            return record._replace(data=record.data[:, :, 2::-1])
        return record

    def _read_value(self, key: bytes) -> bytes:
        if (value := self._file.get(key)) is None:
            raise ValueError(f"the key {key!r} is missing")
        return value

    def get_unindexed_file_path(self) -> str:
        return self._file.path

    def get_summary(self) -> dict[str, Any]:
        return {"format": "lmdb", "layout": self._layout, "samples": len(self)}
