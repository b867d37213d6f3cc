"""Access to a pack's files on a local disk, on a network mount, or at a URL."""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

from fastload.storage.formats.index import HEADER_BYTES, parse_index_identity
from fastload.storage.sources import local_files
from fastload.storage.sources.byte_ranges import (
    ByteSource,
    CachedFile,
    DescriptorCache,
    LocalFile,
    RemoteFile,
    read_in_parallel,
)
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl
from fastload.system.thread_pool import map_in_order

INDEX_FILENAME, LMDB_DATA_FILENAME = "index", "data.mdb"
_THREAD_COUNT = 16

ShardList = Sequence[tuple[str, int]]  # names and sizes


class IndexVersion(NamedTuple):
    """Identifies a remote pack's index, so that a worker can find it in the cache."""

    size: int
    identity: int


def _create_not_a_pack_error(path: object) -> ValueError:
    return ValueError(
        f"{path} is not a fastload pack, which is a directory with a file named {INDEX_FILENAME!r}"
    )


def _wrap_with_disk_cache(
    sources: Sequence[ByteSource], shards: ShardList, identity: object
) -> list[ByteSource]:
    total_bytes = sum(size for _, size in shards)
    return [
        CachedFile(source, size, identity, total_bytes)
        for source, (_, size) in zip(sources, shards, strict=True)
    ]


class LocalPackDirectory:
    """Opens the files of a pack on a disk or a network mount."""

    index_version = None

    def __init__(self, path: str) -> None:
        if not os.path.exists(path):
            raise FileNotFoundError(f"There is no pack at {path}")
        if not os.path.isfile(os.path.join(path, INDEX_FILENAME)):
            raise _create_not_a_pack_error(path)
        self._path, self._is_on_network = path, local_files.is_on_network(path)

    def get_file_path(self, name: str) -> str:
        return os.path.join(self._path, name)

    def read_index(self) -> bytes | mmap.mmap:
        """Memory-maps a local index. On a network mount it reads it, since a failed page fault is fatal."""
        with open(self.get_file_path(INDEX_FILENAME), "rb") as file:
            with contextlib.suppress(OSError, ValueError):
                if not self._is_on_network:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return file.read()

    def get_file_sizes(self, names: Sequence[str]) -> list[int | None]:
        return [
            os.path.getsize(path) if os.path.exists(path) else None for path in map(self.get_file_path, names)
        ]

    def open_shards(self, shards: ShardList, identity: object) -> list[ByteSource]:
        descriptor_cache = DescriptorCache()
        sources: list[ByteSource] = [
            LocalFile(self.get_file_path(name), descriptor_cache) for name, _ in shards
        ]
        if not self._is_on_network:
            return sources
        # Open the shards before any worker or thread reads. On a FUSE mount, a later open invalidates the
        # pages of reads in progress.
        descriptor_cache.preopen_files([source.name for source in sources])
        return _wrap_with_disk_cache(sources, shards, identity)


class RemotePackDirectory:
    """Opens the files of a pack at a URL. The index is cached by checksum, so a replaced pack is detected."""

    def __init__(self, url: StorageUrl, known_version: IndexVersion | None) -> None:
        self._object_store, self._is_version_known = (
            ObjectStore(url, readable_name=INDEX_FILENAME if known_version else None),
            known_version is not None,
        )
        self.index_version = known_version or self._fetch_index_version()

    def get_file_path(self, name: str) -> str:
        return str(self._object_store.url.join_path(name))

    def read_index(self, use_cache: bool = True) -> bytes | mmap.mmap:
        size = self.index_version.size
        index_file = CachedFile(
            RemoteFile(self._object_store, INDEX_FILENAME), size, self.index_version.identity, size
        )
        if use_cache and self._is_version_known and index_file.create_read_request(INDEX_FILENAME, 0, size):
            use_cache = False  # the index is not cached, and may have been replaced
        if not use_cache:
            index_file.invalidate_range(0, size)
            self.index_version = self._fetch_index_version()
            size = self.index_version.size
        read = index_file.fetch_range if use_cache else index_file.origin.read
        return b"".join(read_in_parallel(read, size, _THREAD_COUNT))

    def get_file_sizes(self, names: Sequence[str]) -> list[int | None]:
        return (
            [] if self._is_version_known else list(map_in_order(self._fetch_file_size, names, _THREAD_COUNT))
        )

    def open_shards(self, shards: ShardList, identity: object) -> list[ByteSource]:
        return _wrap_with_disk_cache(
            [RemoteFile(self._object_store, name) for name, _ in shards], shards, identity
        )

    def _fetch_file_size(self, name: str) -> int | None:
        try:
            stat = self._object_store.stat_object(name)
        except FileNotFoundError:
            return None
        if stat.size is None:
            raise ValueError(f"{self.get_file_path(name)} cannot be read: the server does not give its size")
        return None if stat.is_directory else stat.size

    def _fetch_index_version(self) -> IndexVersion:
        if (size := self._fetch_file_size(INDEX_FILENAME)) is not None:
            return IndexVersion(
                size,
                parse_index_identity(
                    self._object_store.read_range(INDEX_FILENAME, 0, min(size, HEADER_BYTES))
                ),
            )
        url = self._object_store.url
        if self._fetch_file_size(LMDB_DATA_FILENAME) is not None:
            raise create_remote_lmdb_error(url)
        try:
            is_empty = not self._object_store.list_directory("")
        except FileNotFoundError as error:
            raise FileNotFoundError(f"There is no pack: {error}") from None
        except OSError:
            is_empty = True
        raise FileNotFoundError(f"There is no pack at {url}") if is_empty else _create_not_a_pack_error(url)


def create_remote_lmdb_error(url: StorageUrl) -> ValueError:
    return ValueError(
        f"{url} is a URL, and LMDB works only on a local disk, since it maps its file into memory. "
        "Copy the database to a disk, or use a pack."
    )
