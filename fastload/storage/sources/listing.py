"""Lists a directory tree in parallel, with a cache that is validated by each directory's timestamps."""

import contextlib
import json
import os
import time
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

from fastload.storage.sources.disk_cache import get_disk_cache, make_cache_key
from fastload.system.thread_pool import ThreadPool

_THREAD_COUNT = 16
_CACHE_FORMAT_VERSION = 1
# A directory that changes twice within one tick of its file system's clock keeps the same timestamps.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class DirectoryListing(NamedTuple):
    """The sorted names in one directory."""

    stat_signature: list[int]  # empty if it cannot validate a cached listing
    files: list[str]
    directories: list[str]


class DirectoryTree:
    """A directory tree outside the local file system. A file's path is `prefix` plus its relative name."""

    prefix: str

    def list_directory(self, directory: str) -> DirectoryListing:
        raise NotImplementedError

    def list_tree(self, top_directories: list[str]) -> dict[str, DirectoryListing]:
        """Lists `top_directories` recursively, skipping hidden directories."""
        return walk_tree(self.list_directory, top_directories)

    def get_file_size(self, path: str) -> int:
        raise NotImplementedError

    def read_uncached(self, path: str) -> bytes:
        raise NotImplementedError


def is_hidden_entry(name: str, is_directory: bool) -> bool:
    """Returns whether `name` is metadata, such as macOS, Jupyter and version control create."""
    return name.startswith(".") or name == "__MACOSX" if is_directory else name.startswith("._")


def _is_directory(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop
        return False


def list_local_directory(path: str) -> DirectoryListing:
    listing = DirectoryListing([], [], [])
    with os.scandir(path) as entries:
        for entry in entries:
            (listing.directories if _is_directory(entry) else listing.files).append(entry.name)
    listing.files.sort()
    listing.directories.sort()
    return listing


def _list_if_changed(path: str, cached_listing: DirectoryListing | None) -> DirectoryListing:
    directory_stat = os.stat(path)
    signature = [directory_stat.st_ino, directory_stat.st_mtime_ns, directory_stat.st_ctime_ns]
    if cached_listing and cached_listing.stat_signature == signature:
        return cached_listing
    age_seconds = time.time() - directory_stat.st_ctime
    if directory_stat.st_ctime_ns % 10**7 == 0 and age_seconds < _COARSE_TICK_SECONDS:
        signature = []
    elif 0 <= age_seconds < _FINE_TICK_SECONDS:
        time.sleep(_FINE_TICK_SECONDS - age_seconds)
    try:
        return list_local_directory(path)._replace(stat_signature=signature)
    except PermissionError:
        warnings.warn(f"Skipped {path}, which may not be read.", stacklevel=1)
        return DirectoryListing([], [], [])


def _parse_cached_listings(data: bytes) -> dict[str, DirectoryListing]:
    try:
        return {name: DirectoryListing(*row) for name, row in json.loads(zlib.decompress(data)).items()}
    except (ValueError, TypeError, AttributeError, zlib.error):
        return {}


def walk_tree(
    list_directory: Callable[[str], DirectoryListing], directories: list[str]
) -> dict[str, DirectoryListing]:
    tree: dict[str, DirectoryListing] = {}
    with contextlib.closing(ThreadPool(_THREAD_COUNT, "fastload-scan")) as executor:
        while directories:
            tree.update(zip(directories, executor.map(list_directory, directories), strict=True))
            directories = [
                os.path.join(name, subdirectory)
                for name in directories
                for subdirectory in tree[name].directories
                if not is_hidden_entry(subdirectory, True)
            ]
    return tree


def list_local_tree(root: str, top_directories: list[str]) -> dict[str, DirectoryListing]:
    """Lists `top_directories` of `root` recursively, skipping hidden ones. Keys are relative to `root`."""
    cache, key = get_disk_cache(), make_cache_key("listing", _CACHE_FORMAT_VERSION, os.path.realpath(root))
    cached = _parse_cached_listings(cache.read_whole_entry(key) or b"")
    tree = walk_tree(
        lambda name: _list_if_changed(os.path.join(root, name), cached.get(name)), top_directories
    )
    if any(listing is not cached.get(name) for name, listing in tree.items()):
        cache.replace_entry(key, zlib.compress(json.dumps(tree).encode(), 1))
    return tree
