"""The index format of packs and of fastload's LMDB files. docs/pack-format.md specifies it."""

import json
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from fastload.storage.formats.records import (
    CODEC_ORIGINAL,
    CODEC_SAMPLE,
    CODEC_TILED_JPEG,
    RecordStore,
    StoredRecord,
)
from fastload.system.exception_notes import add_error_context

# An index is written with the lowest version that can represent it.
IMAGES_FORMAT_VERSION, SAMPLES_FORMAT_VERSION = 1, 2
INDEX_MAGIC = b"FLINDEX\n"
_HEADER_STRUCT = struct.Struct("<8sIIQ")  # magic, version, the metadata's length and its checksum
HEADER_BYTES = _HEADER_STRUCT.size
_ENTRY_STRUCT = struct.Struct("<QQqIHH")
_ENTRY_FIELDS = ["offset", "checksum", "label", "length", "shard", "codec"]
ENTRY_DTYPE = np.dtype({"names": _ENTRY_FIELDS, "formats": ["<u8", "<u8", "<i8", "<u4", "<u2", "<u2"]})
_SECTION_NAMES = ("entries", "order", "name_ends", "names")
_MAX_CLASSES_SHOWN = 5
_MAX_EAGER_VERIFY_BYTES = 16 << 20  # A larger index verifies each section when that is first needed in full.


def compute_record_checksum(data: bytes, index: int, label: int, codec: int) -> int:
    """Hashes `data` with its index entry, so that a record can be verified without verifying the index."""
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(struct.pack("<QqH", index, label, codec)))


def parse_index_identity(header: bytes) -> int:
    """Returns the checksum in `header`, which covers the whole index and, transitively, every record."""
    return int(_HEADER_STRUCT.unpack(header.ljust(HEADER_BYTES))[3])


def encode_index(
    entries: np.ndarray, order: np.ndarray, names: Sequence[str], metadata_fields: dict[str, Any]
) -> Iterator[bytes]:
    encoded = [os.fsencode(name) for name in names]
    ends = np.fromiter(map(len, encoded), "<u8", len(encoded)).cumsum(dtype="<u8")
    sections = [entries.tobytes(), order.astype("<u8").tobytes(), ends.tobytes(), b"".join(encoded)]
    section_metadata = ([len(data), xxhash.xxh3_64_intdigest(data)] for data in sections)
    sizes = dict(zip(_SECTION_NAMES, section_metadata, strict=True))
    metadata = json.dumps({**metadata_fields, "count": len(entries), "sections": sizes}).encode()
    metadata += b" " * (-len(metadata) % 8)
    version = SAMPLES_FORMAT_VERSION if "labelled" in metadata_fields else IMAGES_FORMAT_VERSION
    yield (
        _HEADER_STRUCT.pack(INDEX_MAGIC, version, len(metadata), xxhash.xxh3_64_intdigest(metadata))
        + metadata
    )
    yield from sections


class IndexedStore(RecordStore):
    """Base class of the stores that have a fastload index. Subclasses implement `_read_payload`."""

    is_native_format = True

    def __init__(self, path: str, index_data: bytes | mmap.mmap, index_path: str) -> None:
        self.path, self._index_path = path, index_path
        view = memoryview(index_data)
        if len(view) < _HEADER_STRUCT.size or view[: len(INDEX_MAGIC)] != INDEX_MAGIC:
            raise ValueError(f"{index_path} is not a fastload index, or its start is damaged")
        _, version, length, self.identity = _HEADER_STRUCT.unpack_from(view)
        if version not in (IMAGES_FORMAT_VERSION, SAMPLES_FORMAT_VERSION):
            raise ValueError(
                f"{index_path} has format version {version}, and this fastload reads up to "
                f"{SAMPLES_FORMAT_VERSION}. Upgrade fastload; if that does not help, the file is damaged."
            )
        offset = _HEADER_STRUCT.size + length
        if xxhash.xxh3_64_intdigest(view[_HEADER_STRUCT.size : offset]) != self.identity:
            raise self._create_corruption_error("its metadata fails its checksum")
        self._sections: dict[str, memoryview] = {}
        try:
            self.metadata: dict[str, Any] = json.loads(bytes(view[_HEADER_STRUCT.size : offset]))
            self._sample_count: int = self.metadata["count"]
            for name in _SECTION_NAMES:
                start, offset = offset, offset + self.metadata["sections"][name][0]
                self._sections[name] = view[start:offset]
            sizes = [len(self._sections[name]) for name in _SECTION_NAMES[:3]]
            is_valid = offset == len(view) and sizes == [
                size * self._sample_count for size in (ENTRY_DTYPE.itemsize, 8, 8)
            ]
        except (ValueError, LookupError, TypeError) as error:
            raise self._create_corruption_error(f"its metadata is invalid ({error!r})") from None
        if not is_valid:
            raise self._create_corruption_error(
                f"its {len(view)} bytes do not fit {self._sample_count} samples; it may be truncated"
            )
        self.has_encoded_samples = "labelled" in self.metadata
        if self.has_encoded_samples != (version == SAMPLES_FORMAT_VERSION):
            raise self._create_corruption_error(f"its metadata is not that of version {version}")
        self.is_labeled = self.metadata.get("labelled", True)
        self._verified_sections: set[str] = set()
        if len(view) <= _MAX_EAGER_VERIFY_BYTES:
            IndexedStore.verify_metadata(self)

    def _read_payload(self, index: int, shard_index: int, offset: int, length: int) -> tuple[bytes, str]:
        """Returns the record's bytes and the name of the file that they were read from."""
        raise NotImplementedError

    def _read_payload_uncached(self, shard_index: int, offset: int, length: int) -> bytes | None:
        """Rereads a record from its origin, bypassing the disk cache. Returns None if the store uses no
        cache.
        """
        return None

    def __len__(self) -> int:
        return self._sample_count

    def read_record(self, index: int) -> StoredRecord:
        offset, checksum, label, length, shard, codec = self.get_entry(index)
        try:
            data, file = self._read_payload(index, shard, offset, length)
            if not (is_valid := compute_record_checksum(data, index, label, codec) == checksum):
                data = self._read_payload_uncached(shard, offset, length) or data
                is_valid = compute_record_checksum(data, index, label, codec) == checksum
        except OSError as error:
            hint = "; the pack may have been rewritten" if isinstance(error, FileNotFoundError) else ""
            add_error_context(error, f"reading sample {index} ({self.get_sample_name(index)}){hint}")
            raise
        if not is_valid:
            raise ValueError(
                f"Sample {index} ({self.get_sample_name(index)}) in {file} is damaged: it fails its checksum"
            )
        if codec not in (CODEC_ORIGINAL, CODEC_TILED_JPEG, CODEC_SAMPLE):
            raise ValueError(f"Sample {index} in {file} uses codec {codec}, which needs a newer fastload")
        return StoredRecord(data, label, codec)

    def get_entry(self, index: int) -> tuple[int, ...]:
        return _ENTRY_STRUCT.unpack_from(self._sections["entries"], index * _ENTRY_STRUCT.size)

    def get_entries(self) -> np.ndarray:
        return np.frombuffer(self._get_verified_section("entries"), ENTRY_DTYPE)

    def get_labels(self) -> list[Any]:
        unique_labels, inverse_indices = np.unique(self.get_entries()["label"], return_inverse=True)
        return list(unique_labels.astype(object)[inverse_indices])  # one int object per class

    def get_class_to_idx(self) -> dict[str, int]:
        return dict(self.metadata["classes"])

    def get_sample_name(self, index: int) -> str:
        ends = np.frombuffer(self._get_verified_section("name_ends"), "<u8")
        name = bytes(self._get_verified_section("names")[ends[index - 1] if index else 0 : ends[index]])
        return os.fsdecode(name) or super().get_sample_name(index)

    def get_stored_order(self) -> np.ndarray | None:
        return (
            np.frombuffer(self._get_verified_section("order"), "<i8") if self.metadata["shuffled"] else None
        )

    def get_summary(self) -> dict[str, Any]:
        entries, classes = self.get_entries(), [name for name, _ in self.metadata["classes"]]
        first_classes = (
            [*classes[:_MAX_CLASSES_SHOWN], "..."] if len(classes) > _MAX_CLASSES_SHOWN else classes
        )
        return {
            "format version": SAMPLES_FORMAT_VERSION if self.has_encoded_samples else IMAGES_FORMAT_VERSION,
            "samples": len(self),
            "classes": len(classes) if self.is_labeled else None,
            "first classes": ", ".join(first_classes) or None,
            "record bytes" if self.has_encoded_samples else "image bytes": int(entries["length"].sum()),
            "tiled JPEGs": None
            if self.has_encoded_samples
            else int((entries["codec"] == CODEC_TILED_JPEG).sum()),
            **{name: self.metadata[name] for name in ("shuffled", "max_side", "quality")},
        }

    def verify_metadata(self) -> None:
        for name in _SECTION_NAMES:
            self._get_verified_section(name)

    def _get_verified_section(self, name: str) -> memoryview:
        if name not in self._verified_sections:
            if xxhash.xxh3_64_intdigest(self._sections[name]) != self.metadata["sections"][name][1]:
                raise self._create_corruption_error(f"its {name} section fails its checksum")
            self._verified_sections.add(name)
        return self._sections[name]

    def _create_corruption_error(self, reason: str) -> ValueError:
        return ValueError(f"The index in {self._index_path} is damaged: {reason}")
