"""A tree of small files in a remote store, each cached whole in the disk cache."""

import contextlib
import functools
import hashlib
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fastload.metrics.remote_traffic import REMOTE_TRAFFIC
from fastload.storage.sources import inflight_reads
from fastload.storage.sources.disk_cache import (
    DiskCache,
    DiskCacheUnavailableError,
    get_disk_cache,
    make_cache_key,
)
from fastload.storage.sources.listing import DirectoryListing, DirectoryTree, walk_tree
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl

_LISTING_DTYPE = np.dtype([("name", "<u8"), ("size", "<i8"), ("version", "<u8")])  # the strings as hashes
_STAT_STRUCT = struct.Struct("<qQd")  # size, version hash, and the time of the stat request
_CHECKSUM_BYTES = 8


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))


class RemoteDirectory(DirectoryTree):
    """Lists and reads a remote directory. Each file is cached under the version in the listing.

    An HTTP server's listing has no versions, so each file gets one stat request after the directory is
    opened. The result is stored in the disk cache, where the workers of later epochs find it.
    """

    _cache: DiskCache

    def __init__(self, url: StorageUrl) -> None:
        self.object_store, self._url_id = ObjectStore(url), url.unique_id
        self.prefix = str(url) if str(url).endswith("/") else f"{url}/"
        self._listing_columns = [np.empty(0, _LISTING_DTYPE[name]) for name in ("name", "size", "version")]
        self._root_listing: DirectoryListing | None = None
        self._opened_at = time.time()
        # Each of these parts can change the server's response.
        self._stat_key_prefix = make_cache_key(url.text, url.relative_path, url.query, url.options)
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cache=get_disk_cache())
        inflight_reads.high_latency_sources.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None}

    def __str__(self) -> str:
        return str(self.object_store.url)

    def __fspath__(self) -> str:
        raise TypeError(f"{self} is a URL, so it cannot be listed or opened as a local directory")

    def list_directory(self, directory: str) -> DirectoryListing:
        if directory:
            return self._fetch_listing(directory, [])
        self._root_listing = self._root_listing or self._fetch_listing("", [])
        return self._root_listing

    def _fetch_listing(self, directory: str, rows: list[np.ndarray]) -> DirectoryListing:
        """Lists `directory`, and appends to `rows` the files whose size and version are in the listing."""
        stats = self.object_store.list_directory(directory)
        files = sorted(name for name, stat in stats.items() if not stat.is_directory)
        versioned_files = [
            (_hash_text(f"{directory}/{name}"), stat.size, _hash_text(stat.version))
            for name in files
            if (stat := stats[name]).size is not None and stat.version
        ]
        rows.append(np.array(versioned_files, _LISTING_DTYPE))
        return DirectoryListing([], files, sorted(stats.keys() - files))

    def list_tree(self, top_directories: list[str]) -> dict[str, DirectoryListing]:
        rows = [np.empty(0, _LISTING_DTYPE)]
        tree = walk_tree(lambda directory: self._fetch_listing(directory, rows), top_directories)
        self.object_store.get_route_entry()
        table = np.sort(np.concatenate(rows), order="name")
        self._listing_columns = [np.ascontiguousarray(table[name]) for name in ("name", "size", "version")]
        return tree

    def get_file_size(self, path: str) -> int:
        return self._get_or_fetch_stat(path.removeprefix(self.prefix))[0] or 0

    def contains_path(self, path: object) -> bool:
        return isinstance(path, str) and path.startswith(self.prefix)

    def create_read_request(
        self, name: str, offset: int = 0, length: int | None = None
    ) -> inflight_reads.ReadRequest | None:
        relative_name = name.removeprefix(self.prefix)
        if (cached_stat := self._get_cached_stat(relative_name)) and self._cache.has_entry(
            self._make_cache_key(relative_name, *cached_stat)
        ):
            return None
        return inflight_reads.ReadRequest(
            (self._url_id, name), functools.partial(self._fetch_file, relative_name)
        )

    def read(self, path: str) -> bytes:
        future = inflight_reads.pop_read((self._url_id, path))
        data: bytes = future.result() if future else self._fetch_file(path.removeprefix(self.prefix))
        REMOTE_TRAFFIC.record_bytes(used_bytes=len(data))
        return data

    def read_uncached(self, path: str) -> bytes:
        name = path.removeprefix(self.prefix)
        listed_stat = self._get_listed_stat(name)
        return self.object_store.read_object(name, listed_stat[0] if listed_stat else None)[0]

    def call_with_local_copy(self, path: str, callback: Callable[[str], Any]) -> Any:
        """Calls `callback` with the path of a temporary copy of `path`, which keeps its relative name."""
        data, parts = self.read(path), path.removeprefix(self.prefix).split("/")
        with tempfile.TemporaryDirectory(prefix="fastload-") as temp_directory:
            copy_path = Path(temp_directory, *(part for part in parts if part != ".."))
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            copy_path.write_bytes(data)
            return callback(str(copy_path))

    def _get_listed_stat(self, name: str) -> tuple[int, int] | None:
        """Returns the size and version hash of `name`, or None if the listing does not have them."""
        names, sizes, versions = self._listing_columns
        row = int(names.searchsorted(name_hash := np.uint64(_hash_text(name))))
        return (int(sizes[row]), int(versions[row])) if row < len(names) and names[row] == name_hash else None

    def _get_cached_stat(self, name: str) -> tuple[int, int] | None:
        """Returns the size and version hash from the listing, or from a stat cached since `_opened_at`."""
        if listed_stat := self._get_listed_stat(name):
            return listed_stat
        if stat_data := self._read_cache_entry(
            make_cache_key(self._stat_key_prefix, name), _STAT_STRUCT.size
        ):
            size, version, requested_at = _STAT_STRUCT.unpack(stat_data)
            if self._opened_at <= requested_at <= time.time():
                return size, version
        return None

    def _get_or_fetch_stat(self, name: str) -> tuple[int | None, int | None]:
        """Returns the size and version hash, requesting them if not cached. Either is None if unknown."""
        if cached_stat := self._get_cached_stat(name):
            return cached_stat
        requested_at, stat = time.time(), self.object_store.stat_object(name)
        if stat.size is None or not stat.version:
            return stat.size, None
        key, stat_data = (
            make_cache_key(self._stat_key_prefix, name),
            _STAT_STRUCT.pack(stat.size, _hash_text(stat.version), requested_at),
        )
        if self._cache.has_entry(key):
            self._cache.delete_entry(key)
        with contextlib.suppress(DiskCacheUnavailableError):
            if reservation := self._cache.reserve_entry(
                key, _STAT_STRUCT.size + _CHECKSUM_BYTES, blocking=False
            ):
                reservation.write_entry(stat_data + xxhash.xxh3_64_digest(stat_data))
        return stat.size, _hash_text(stat.version)

    def _make_cache_key(self, name: str, size: int, version: int) -> str:
        return make_cache_key(self._url_id, name, size, version)

    def _read_cache_entry(self, key: str, size: int) -> bytes | None:
        if (entry := self._cache.read_entry(key, 0, size + _CHECKSUM_BYTES, update_mtime=True)) is None:
            return None
        if xxhash.xxh3_64_digest(data := entry[:size]) == entry[size:]:
            return data
        self._cache.delete_entry(key)
        return None

    def _fetch_file(self, name: str) -> bytes:
        size, version = self._get_or_fetch_stat(name)
        if size is None or version is None:  # without a version, a stale cache entry could not be detected
            return self._download_file(name, size)[0]
        key, reservation = self._make_cache_key(name, size, version), None
        if (data := self._read_cache_entry(key, size)) is not None:
            return data
        with contextlib.suppress(DiskCacheUnavailableError):
            reservation = self._cache.reserve_entry(key, size + _CHECKSUM_BYTES, blocking=True)
            if not reservation and (data := self._read_cache_entry(key, size)) is not None:
                return data
        try:
            data, actual_version = self._download_file(name, size)
            if reservation and self._has_listed_version(name, data, actual_version, version):
                reservation.write_entry(data + xxhash.xxh3_64_digest(data))
            return data
        finally:
            if reservation:
                reservation.release()

    def _download_file(self, name: str, size: int | None) -> tuple[bytes, str]:
        data, version = self.object_store.read_object(name, size)
        REMOTE_TRAFFIC.record_bytes(fetched_bytes=len(data))
        return data, version

    def _has_listed_version(
        self, name: str, data: bytes, actual_version: str, listed_version_hash: int
    ) -> bool:
        """Returns whether `data` has the listed version.

        Other data must not be cached under that version, since the listed object may be restored later.
        """
        # S3's ETags are derived from the content.
        if not actual_version and self.object_store.url.protocol in ("s3", "s3a"):
            actual_version = hashlib.md5(data, usedforsecurity=False).hexdigest()
            if _hash_text(actual_version) != listed_version_hash:
                actual_version = self.object_store.stat_object(name).version
        return not actual_version or _hash_text(actual_version) == listed_version_hash
