"""Sorts records from read order into stored order, using bucket files that each cover a position range."""

import os
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_BUCKET_BYTES = 64 << 20
_BATCH_BYTES = 16 << 20
_BUFFER_BYTES = 1 << 20
_RECORD_OVERHEAD_BYTES = 256  # estimated memory overhead per record
_RECORD_HEADER_STRUCT = struct.Struct("<QQ")  # position and length


def _iter_record_locations(path: Path) -> Iterator[tuple[int, int, int]]:
    """Yields each record's position, offset and length. A large buffer keeps small reads sequential."""
    with open(path, "rb", buffering=_BUFFER_BYTES) as file:
        while header := file.read(_RECORD_HEADER_STRUCT.size):
            position, length = _RECORD_HEADER_STRUCT.unpack(header)
            yield position, file.seek(length, os.SEEK_CUR) - length, length


class ExternalSorter:
    """Distributes records to bucket files by position. Each bucket is small enough for the page cache."""

    def __init__(self, directory: Path, estimated_sizes: np.ndarray | None = None) -> None:
        """`estimated_sizes` gives each record's bytes by position. Without it, use `append_record`."""
        self._directory = directory
        self._directory.mkdir()
        self._cumulative_bytes = array("q", [0])  # prefix sums of the record sizes
        if estimated_sizes is not None:
            self._cumulative_bytes.frombytes(
                (estimated_sizes + _RECORD_OVERHEAD_BYTES).cumsum(dtype=np.int64).tobytes()
            )

    def add_record(self, position: int, data: bytes) -> None:
        with open(self._directory / str(self._cumulative_bytes[position + 1] // _BUCKET_BYTES), "ab") as file:
            file.writelines([_RECORD_HEADER_STRUCT.pack(position, len(data)), data])

    def append_record(self, data: bytes) -> None:
        """Adds a record at the next position."""
        position = len(self._cumulative_bytes) - 1
        self._cumulative_bytes.append(self._cumulative_bytes[position] + len(data) + _RECORD_OVERHEAD_BYTES)
        self.add_record(position, data)

    def drain_sorted_batches(self) -> Iterator[list[tuple[int, bytes]]]:
        """Yields sorted batches of (position, record), and deletes each bucket file once it is read.

        Batches are limited by actual record sizes, which may far exceed the estimates.
        """
        for path in sorted(self._directory.iterdir(), key=lambda path: int(path.name)):
            records: list[tuple[int, bytes]] = []
            batch_bytes = 0
            with open(path, "rb") as file:
                for position, offset, length in sorted(_iter_record_locations(path)):
                    if records and batch_bytes + length > _BATCH_BYTES:
                        yield records
                        records.clear()  # free this batch before reading the next
                        batch_bytes = 0
                    file.seek(offset)
                    records.append((position, file.read(length)))
                    batch_bytes += length + _RECORD_OVERHEAD_BYTES
            path.unlink()
            yield records
            records.clear()

    def reorder_records(self, directory: Path, order: np.ndarray) -> "ExternalSorter":
        """Moves the records to a new sorter in `order`, one bucket at a time, to avoid doubling disk use."""
        sizes = np.diff(self._cumulative_bytes) - _RECORD_OVERHEAD_BYTES
        sorter, positions = ExternalSorter(directory, sizes[order]), np.argsort(order)
        for records in self.drain_sorted_batches():
            for index, data in records:
                sorter.add_record(positions[index], data)
        return sorter
