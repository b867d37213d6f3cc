"""Reads a whole pack or LMDB file, to verify it or to extract its files."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from fastload.packing import memory_limits
from fastload.packing.destination import list_remote_destination
from fastload.storage.datasets.packed import decode_record_image
from fastload.storage.formats.index import IndexedStore
from fastload.storage.formats.lmdb_third_party import LmdbReadOptions, open_lmdb
from fastload.storage.formats.pack import PackStore
from fastload.storage.formats.pack_directory import INDEX_FILENAME, LMDB_DATA_FILENAME
from fastload.storage.formats.records import RecordStore
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl
from fastload.system.exception_notes import format_error
from fastload.system.thread_pool import map_in_order

_MAX_CONCURRENT_WRITES = 32


def open_store(location: str | StorageUrl, read_options: LmdbReadOptions) -> RecordStore:
    """Opens a pack or an LMDB file for one pass in stored order."""
    if isinstance(location, StorageUrl):
        return PackStore(location).create_sequential_reader()
    path = Path(location)
    if (path / LMDB_DATA_FILENAME).exists() and not (path / INDEX_FILENAME).exists():
        return open_lmdb(str(path), read_options)
    if path.is_file():
        try:
            return open_lmdb(str(path), read_options)
        except ValueError as error:
            raise ValueError(f"{path} is a file, but a fastload pack is a directory. {error}") from None
    return PackStore(str(path)).create_sequential_reader()


def _iter_stored_order(store: RecordStore, progress_title: str) -> Iterator[int]:
    order = store.get_stored_order()
    indices: Iterable[int] = range(len(store)) if order is None else order
    return map(int, tqdm(indices, progress_title, unit=" images", disable=None))


def find_corrupt_records(store: RecordStore) -> Iterator[str]:
    """Yields an error message for each corrupt record.

    Records that fastload wrote were validated during packing, so only their checksums are verified.
    """
    store.verify_metadata()
    for index in _iter_stored_order(store, "Verifying"):
        try:
            record = store.read_record(index)
            if not store.is_native_format:
                decode_record_image(store, index, record)
        except Exception as error:
            if isinstance(error, OSError) and "://" in store.path:
                raise  # a connection failure does not imply that the pack is corrupt
            yield format_error(error)


def _read_as_file(store: RecordStore, index: int) -> tuple[str, bytes, Any]:
    record, name = store.read_record(index), store.get_sample_name(index)
    image = None if store.is_native_format else decode_record_image(store, index, record)
    if isinstance(record.data, bytes):
        data = record.data
    else:
        (image or decode_record_image(store, index, record)).save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
    if not store.is_native_format:
        name += f".{Image.open(io.BytesIO(data)).format}".lower()
    return name, data, record.label


def _create_file_writer(
    store: RecordStore, destination: str | StorageUrl, overwrite: bool
) -> Callable[[str, bytes], None]:
    object_store = ObjectStore(destination) if isinstance(destination, StorageUrl) else None
    output_directory = Path(str(destination)).resolve()
    if not overwrite and (
        list_remote_destination(object_store)
        if object_store
        else output_directory.exists() and any(output_directory.iterdir())
    ):
        raise FileExistsError(f"{destination} is not empty. Pass --overwrite to write into it.")

    def write_file(name: str, data: bytes) -> None:
        target = (output_directory / name).resolve()
        if output_directory not in target.parents:
            raise ValueError(f"{store.path} has the file name {name!r}, which is outside {destination}")
        if object_store:
            object_store.write_object(target.relative_to(output_directory).as_posix(), data)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)

    return write_file


def unpack_store(store: RecordStore, destination: str | StorageUrl, overwrite: bool) -> None:
    """Writes the images as files, and a labels.csv if the directory names do not reproduce the labels."""
    if isinstance(store, IndexedStore) and store.has_encoded_samples:
        raise ValueError(f"{store.path} contains dataset samples, not files. Read it with PackedDataset.")
    write_file = _create_file_writer(store, destination, overwrite)

    def restore_file(file: tuple[int, str, bytes, Any]) -> tuple[int, str, Any]:
        index, name, data, label = file
        write_file(name, data)
        return index, name, label.tolist() if isinstance(label, np.ndarray) else label

    files = ((index, *_read_as_file(store, index)) for index in _iter_stored_order(store, "Unpacking"))
    if isinstance(destination, StorageUrl):
        rows = list(
            map_in_order(
                restore_file,
                files,
                _MAX_CONCURRENT_WRITES,
                lambda file: len(file[2]),
                memory_limits.MAX_INFLIGHT_RECORD_BYTES,
            )
        )
    else:
        rows = list(map(restore_file, files))
    directory_labels = {
        name: label for label, name in enumerate(sorted({row[1].partition("/")[0] for row in rows}))
    }
    class_to_idx = store.get_class_to_idx() if store.is_native_format else {}
    if class_to_idx != directory_labels or any(
        directory_labels[name.partition("/")[0]] != label for _, name, label in rows
    ):
        class_names = {label: name for name, label in class_to_idx.items()}
        lines = [
            (name, label, class_names.get(label, "") if class_names else "")
            for _, name, label in sorted(rows)
        ]
        table = io.StringIO()
        csv.writer(table).writerows([("path", "label", "class"), *lines])
        write_file("labels.csv", os.fsencode(table.getvalue()))
