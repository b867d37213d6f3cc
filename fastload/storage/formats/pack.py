"""The pack format: a directory with an index and shards of records. docs/pack-format.md specifies it."""

import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastload.storage.formats.index import IndexedStore
from fastload.storage.formats.pack_directory import (
    INDEX_FILENAME,
    IndexVersion,
    LocalPackDirectory,
    RemotePackDirectory,
)
from fastload.storage.sources.byte_ranges import CachedFile, SequentialFile
from fastload.storage.sources.inflight_reads import SourceName
from fastload.storage.sources.urls import StorageUrl

SHARD_NAME_PATTERN = re.compile(r"[0-9a-f]{16}-\d{5}\.shard")
_SHARD_MAGIC = b"FLSHARD\n"
_SHARD_HEADER_STRUCT = struct.Struct("<8sII")  # magic, version, shard index
_SHARD_VERSION = 1
_TARGET_SHARD_BYTES = 1 << 30


class PackStore(IndexedStore):
    """Reads a pack from a disk, a network mount or a URL."""

    def __init__(self, location: str | StorageUrl, known_version: IndexVersion | None = None) -> None:
        """Opens the pack. A worker passes its parent's `known_version` to avoid metadata requests."""
        directory = (
            RemotePackDirectory(location, known_version)
            if isinstance(location, StorageUrl)
            else LocalPackDirectory(location)
        )
        self._location, self._directory = location, directory
        path, index_path = str(location), directory.get_file_path(INDEX_FILENAME)
        try:
            super().__init__(path, directory.read_index(), index_path)
            if isinstance(directory, RemotePackDirectory):  # its index may come from the cache
                IndexedStore.verify_metadata(self)
        except ValueError:
            if isinstance(directory, LocalPackDirectory):
                raise
            super().__init__(path, directory.read_index(use_cache=False), index_path)
        self._shard_sizes: list[int] = [size for _, size in self.metadata["shards"]]
        names = [name for name, _ in self.metadata["shards"]]
        if invalid_names := [name for name in names if not SHARD_NAME_PATTERN.fullmatch(name)]:
            raise self._create_corruption_error(f"it names a shard {invalid_names[0]!r}")
        for name, size, actual_size in zip(
            names, self._shard_sizes, directory.get_file_sizes(names), strict=False
        ):
            shard = directory.get_file_path(name)
            if actual_size is None:
                raise FileNotFoundError(f"The pack's shard {shard} is missing")
            if actual_size != size:
                raise ValueError(
                    f"The shard {shard} is truncated or damaged: it has {actual_size} bytes, not {size}"
                )
        self._shards = directory.open_shards(self.metadata["shards"], self.identity)
        self._shard_names = [
            SourceName.from_source(shard.name, shard) if isinstance(shard, CachedFile) else shard.name
            for shard in self._shards
        ]
        # Skip the header check on high-latency sources: it costs a request, and each record has a checksum
        # anyway.
        self._verified_shards = {
            shard_index for shard_index, shard in enumerate(self._shards) if isinstance(shard, CachedFile)
        }

    def get_byte_ranges(self, index: int) -> list[tuple[str, int, int]]:
        offset, _, _, length, shard, _ = self.get_entry(index)
        return [(self._shard_names[shard], offset, length)]

    def get_summary(self) -> dict[str, Any]:
        return {"format": "pack", **super().get_summary(), "shards": len(self._shards)}

    def verify_metadata(self) -> None:
        super().verify_metadata()
        for shard in range(len(self._shards)):
            self._verify_shard_header(shard)

    def create_sequential_reader(self) -> "PackStore":
        """Returns a copy that is optimized for one pass in stored order and bypasses the disk cache."""
        reader = object.__new__(PackStore)
        vars(reader).update(vars(self))
        reader._shards = [
            SequentialFile(shard.origin, shard.size) if isinstance(shard, CachedFile) else shard
            for shard in self._shards
        ]
        return reader

    def _get_init_args(self) -> tuple[Any, ...]:
        return self._location, self._directory.index_version

    def _read_payload(self, index: int, shard_index: int, offset: int, length: int) -> tuple[bytes, str]:
        if shard_index >= len(self._shards) or offset + length > self._shard_sizes[shard_index]:
            raise self._create_corruption_error(f"it puts sample {index} outside the shards")
        if shard_index not in self._verified_shards:
            self._verify_shard_header(shard_index)
        source = self._shards[shard_index]
        return source.read(offset, length), source.name

    def _read_payload_uncached(self, shard_index: int, offset: int, length: int) -> bytes | None:
        if not isinstance(source := self._shards[shard_index], CachedFile):
            return None
        source.invalidate_range(offset, length)
        return source.origin.read(offset, length)

    def _verify_shard_header(self, shard_index: int) -> None:
        source = self._shards[shard_index]
        header = getattr(source, "origin", source).read(0, _SHARD_HEADER_STRUCT.size)
        magic, version, stored_index = _SHARD_HEADER_STRUCT.unpack(header.ljust(_SHARD_HEADER_STRUCT.size))
        if (magic, stored_index) != (_SHARD_MAGIC, shard_index):
            raise ValueError(
                f"{source.name} is not shard {shard_index} of a fastload pack, or its start is damaged"
            )
        if version != _SHARD_VERSION:
            raise ValueError(
                f"{source.name} has format version {version}. Upgrade fastload, or it is damaged."
            )
        self._verified_shards.add(shard_index)


class PackWriter:
    """Appends records to shards, then names the shards and writes the index."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._shard_sizes: list[int] = []

    def append_records(self, records: list[tuple[int, bytes]]) -> list[tuple[int, int]]:
        """Appends `records`, given as (stored position, bytes), and returns the (shard, offset) of each."""
        parts, locations = [], []
        if not self._shard_sizes or self._shard_sizes[-1] >= _TARGET_SHARD_BYTES:
            parts.append(_SHARD_HEADER_STRUCT.pack(_SHARD_MAGIC, _SHARD_VERSION, len(self._shard_sizes)))
            self._shard_sizes.append(_SHARD_HEADER_STRUCT.size)
        shard = len(self._shard_sizes) - 1
        for _, data in records:
            parts.append(data)
            locations.append((shard, self._shard_sizes[shard]))
            self._shard_sizes[shard] += len(data)
        self._append_and_fsync(str(shard), parts)
        return locations

    def finalize_shards(self, content_hash: int) -> dict[str, Any]:
        """Gives the shards their final names, and returns their metadata for the index.

        The names include `content_hash`, so they cannot collide with those of an older pack.
        """
        names = [f"{content_hash:016x}-{shard:05}.shard" for shard in range(len(self._shard_sizes))]
        for shard, name in enumerate(names):
            (self._directory / str(shard)).rename(self._directory / name)
        return {"shards": list(zip(names, self._shard_sizes, strict=True))}

    def write_index(self, index_chunks: Iterable[bytes]) -> None:
        self._append_and_fsync(INDEX_FILENAME, index_chunks)

    def _append_and_fsync(self, name: str, parts: Iterable[bytes]) -> None:
        with open(self._directory / name, "ab") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        pass
