"""fastload's LMDB layout: a pack index under one key, and each image file keyed by its stored position."""

import contextlib
import ctypes
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from fastload.storage.formats.index import IndexedStore
from fastload.storage.formats.lmdb_file import LmdbFile
from fastload.storage.formats.pack_directory import LMDB_DATA_FILENAME

INDEX_KEY = b"fastload:index"
KEY_PREFIX = b"fastload:"


def _make_record_key(position: int) -> bytes:
    return b"fastload:%012d" % position


class NativeLmdbStore(IndexedStore):
    """Reads a database that `pack` wrote."""

    def __init__(self, path: str, index_data: bytes | None = None) -> None:
        self._file = LmdbFile.open(path)
        super().__init__(path, index_data or self._file.get(INDEX_KEY) or b"", self._file.path)
        self._stored_positions = np.arange(len(self))  # before workers fork, so that they share it
        if (order := self.get_stored_order()) is not None:
            self._stored_positions[order] = np.arange(len(self))

    def get_byte_ranges(self, index: int) -> list[tuple[str, int, int]]:
        offset, _, _, length, _, _ = self.get_entry(index)
        return [(self._file.path, offset, length)]

    def get_summary(self) -> dict[str, Any]:
        return {"format": "lmdb", **super().get_summary()}

    def _read_payload(self, index: int, shard_index: int, offset: int, length: int) -> tuple[bytes, str]:
        return self._file.get(_make_record_key(self._stored_positions[index])) or b"", self._file.path


def _compute_file_offset(value: Any, page_size: int) -> int:
    """Returns the file offset of the memory-mapped `value`. Every LMDB page starts with its page number."""
    address = np.frombuffer(value, np.uint8).ctypes.data
    page_offset = address % page_size
    return int(ctypes.c_size_t.from_address(address - page_offset).value * page_size + page_offset)


class LmdbWriter:
    """Writes records and their index to LMDB. It has the same interface as `PackWriter`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / LMDB_DATA_FILENAME
        self._environment = lmdb.open(os.fspath(self._path), subdir=False, lock=False, mode=0o666)

    def append_records(self, records: list[tuple[int, bytes]]) -> list[tuple[int, int]]:
        """Appends `records`, given as (stored position, bytes), and returns the (shard, offset) of each."""
        self._put_items([(_make_record_key(position), data) for position, data in records])
        page_size = self._environment.stat()["psize"]
        with self._environment.begin(buffers=True) as transaction:
            return [
                (0, _compute_file_offset(transaction.get(_make_record_key(position)), page_size))
                for position, _ in records
            ]

    def finalize_shards(self, content_hash: int) -> dict[str, Any]:
        return {}

    def write_index(self, index_chunks: Iterable[bytes]) -> None:
        self._put_items([(INDEX_KEY, b"".join(index_chunks))])

    def close(self) -> None:
        with contextlib.suppress(lmdb.Error):
            self._environment.close()

    def _put_items(self, items: list[tuple[bytes, bytes]]) -> None:
        extra_bytes = sum(len(value) + 16384 for _, value in items) + (16 << 20)
        try:
            self._environment.set_mapsize((self._path.stat().st_size + extra_bytes) >> 20 << 20)
            with self._environment.begin(write=True) as transaction:
                for key, value in items:
                    transaction.put(key, value, append=True)
        except lmdb.Error as error:
            raise OSError(f"Writing {self._path} failed: {error}") from None
