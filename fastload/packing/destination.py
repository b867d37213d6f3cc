"""Builds a pack in a staging directory, then moves or uploads it. A crash leaves the previous pack intact.

The index is replaced last, so readers see either the old pack or the new one.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fastload.storage.formats.index import INDEX_MAGIC
from fastload.storage.formats.pack import SHARD_NAME_PATTERN
from fastload.storage.formats.pack_directory import INDEX_FILENAME, LMDB_DATA_FILENAME
from fastload.storage.sources import local_files
from fastload.storage.sources.object_store import UNFINISHED_SUFFIX, ObjectStore
from fastload.storage.sources.urls import StorageUrl
from fastload.system import file_io
from fastload.system.thread_pool import map_in_order

_ENTRY_POINT_FILENAMES = (INDEX_FILENAME, LMDB_DATA_FILENAME)  # replacing one commits the new pack
_STAGING_NAME = ".unfinished"
_IGNORED_NAMES = (_STAGING_NAME, "lost+found")  # a new file system has lost+found
_PROBE_FILENAME = f"probe{UNFINISHED_SUFFIX}"
_MAX_CONCURRENT_UPLOADS = 2


def _check_can_overwrite(
    destination: object, exists: bool, overwrite: bool, unknown_files: Iterator[str]
) -> None:
    if exists and not overwrite:
        raise FileExistsError(f"{destination} exists. Pass --overwrite (overwrite=True) to replace it.")
    if name := next(unknown_files, None):
        raise FileExistsError(
            f"{destination} contains {name!r}, which is not part of a pack, so it will not be overwritten."
        )


def _create_staging_directories(staging_directory: Path) -> tuple[Path, Path]:
    build_directory, scratch_directory = staging_directory / "built", staging_directory / "scratch"
    for directory in (build_directory, scratch_directory):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    return build_directory, scratch_directory


def _is_local_pack_file(path: Path) -> bool:
    if path.name == INDEX_FILENAME and path.is_file() and not any(path.parent.glob("*.shard")):
        with open(path, "rb") as file:
            return file.read(len(INDEX_MAGIC)) == INDEX_MAGIC
    has_pack_name = (
        path.name in (*_ENTRY_POINT_FILENAMES, "lock.mdb")
        or SHARD_NAME_PATTERN.fullmatch(path.name) is not None
    )
    return has_pack_name and path.is_file()


def _check_local_destination(destination: Path, overwrite: bool) -> None:
    entries = destination.iterdir() if destination.is_dir() else []
    contents = [path for path in entries if path.name not in _IGNORED_NAMES]
    unknown_files = (path.name for path in contents if not _is_local_pack_file(path))
    _check_can_overwrite(destination, bool(contents) or destination.is_file(), overwrite, unknown_files)


def _fsync_directory(directory: Path) -> None:
    # Windows cannot open a directory, and some file systems do not support fsync on one.
    with contextlib.suppress(OSError), local_files.open_descriptor(str(directory)) as descriptor:
        os.fsync(descriptor)


def _move_to_destination(build_directory: Path, destination: Path) -> None:
    if not destination.is_dir():
        destination.unlink(missing_ok=True)
        build_directory.rename(destination)
        _fsync_directory(destination.parent)
        return
    names = sorted(os.listdir(build_directory), key=lambda name: name in _ENTRY_POINT_FILENAMES)
    for name in names:
        (build_directory / name).replace(destination / name)
        _fsync_directory(destination)
    for old_path in sorted(destination.iterdir(), key=lambda path: path.name not in _ENTRY_POINT_FILENAMES):
        if old_path.name not in names and _is_local_pack_file(old_path):
            old_path.unlink()


@contextlib.contextmanager
def stage_local_pack(destination: Path, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields a build directory and a scratch directory. Removes any files left by a killed run."""
    _check_local_destination(destination, overwrite)
    # Stage inside an existing directory, since it may be a mount point or have a read-only parent.
    sibling = destination.parent / f".{destination.name}{_STAGING_NAME}"
    staging_directory = destination / _STAGING_NAME if destination.is_dir() else sibling
    staging_directory.mkdir(parents=True, exist_ok=True)
    with open(staging_directory / "lock", "w") as lock:
        try:
            is_held_elsewhere = not file_io.try_lock_file(lock.fileno())
        except OSError:  # a platform or file system without locks
            is_held_elsewhere = False
            lock.close()  # Windows cannot delete an open file
        if is_held_elsewhere:
            raise FileExistsError(f"Another process is writing {destination}")
        try:
            build_directory, scratch_directory = _create_staging_directories(staging_directory)
            (scratch_directory / "probe").touch()  # fail early on mounts that do not support rename
            (scratch_directory / "probe").rename(scratch_directory / "renamed")
            yield build_directory, scratch_directory
            _check_local_destination(destination, overwrite)
            _move_to_destination(build_directory, destination)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def list_remote_destination(object_store: ObjectStore) -> set[str]:
    if object_store.url.is_http:
        raise ValueError(
            f"Cannot write to {object_store.url}: HTTP is only readable. "
            "Use the object store's URL, such as s3://bucket/name."
        )
    try:
        return set(object_store.list_directory(""))
    except FileNotFoundError:
        return set()


def _is_remote_pack_file(object_store: ObjectStore, name: str, names: set[str]) -> bool:
    if name != INDEX_FILENAME:
        return name in (_PROBE_FILENAME, INDEX_FILENAME + UNFINISHED_SUFFIX) or bool(
            SHARD_NAME_PATTERN.match(name)
        )
    has_magic = (object_store.stat_object(name).size or 0) >= len(INDEX_MAGIC) and object_store.read_range(
        name, 0, len(INDEX_MAGIC)
    ) == INDEX_MAGIC
    return has_magic or any(map(SHARD_NAME_PATTERN.fullmatch, names))


def _check_remote_destination(object_store: ObjectStore, overwrite: bool) -> set[str]:
    """Returns the destination's names, or raises if it must not be overwritten.

    Shards without an index were left by a killed run, and do not require `overwrite`.
    """
    names = list_remote_destination(object_store)
    unknown_files = (name for name in sorted(names) if not _is_remote_pack_file(object_store, name, names))
    _check_can_overwrite(object_store.url, INDEX_FILENAME in names, overwrite, unknown_files)
    return names


@contextlib.contextmanager
def stage_remote_pack(url: StorageUrl, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields a build directory and a scratch directory, and uploads the pack on exit."""
    object_store = ObjectStore(url)
    _check_remote_destination(object_store, overwrite)
    # Fail early if the bucket or the write permission is missing.
    object_store.write_object(_PROBE_FILENAME, b"")
    with contextlib.suppress(PermissionError):
        object_store.delete_object(_PROBE_FILENAME)
    with tempfile.TemporaryDirectory(prefix="fastload-") as staging_directory:
        build_directory, scratch_directory = _create_staging_directories(Path(staging_directory))
        yield build_directory, scratch_directory
        old_names, new_names = (
            _check_remote_destination(object_store, overwrite),
            set(os.listdir(build_directory)),
        )
        shards = sorted(new_names - {INDEX_FILENAME})
        list(
            map_in_order(
                lambda name: object_store.upload_file(str(build_directory / name), name),
                shards,
                _MAX_CONCURRENT_UPLOADS,
            )
        )
        object_store.upload_file(str(build_directory / INDEX_FILENAME), INDEX_FILENAME)
    for name in old_names - new_names:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            object_store.delete_object(name)
