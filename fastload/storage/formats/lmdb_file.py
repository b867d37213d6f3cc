"""Shares one read-only, lock-free LMDB environment per file.

lmdb refuses to open a path twice in one process, and a locking environment that is inherited through fork
exhausts its reader slots. Nothing may write to the database while it is being read.
"""

import errno
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import lmdb

from fastload.storage.formats.pack_directory import LMDB_DATA_FILENAME
from fastload.system.file_io import read_at_offset

_LMDB_MAGIC = struct.pack("=I", 0xBEEFC0DE)
# The fields after the page header: the root page of the free list, and the transaction ID.
_META_PAGE_STRUCT = struct.Struct("=64xQ56xQ")
_NODE_STRUCT = struct.Struct("=IHH")  # data size or child page, flags, key size
_BRANCH_PAGE_FLAG, _OVERFLOW_NODE_FLAG, _INVALID_PAGE_NUMBER = 1, 1, 2**64 - 1
_MAX_TREE_DEPTH = 32
_open_files: "weakref.WeakValueDictionary[str, LmdbFile]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class _LmdbPageLayout(NamedTuple):
    """The page layout of one LMDB version."""

    header: struct.Struct  # the page's number, its flags, and the end of its nodes' offsets
    base_offset: int  # the origin of those offsets and of their end


_LAYOUT_0_9, _LAYOUT_1_0 = (
    _LmdbPageLayout(struct.Struct("=QxxHH2x"), 0),
    _LmdbPageLayout(struct.Struct("=Q10xHH2x"), 24),
)


def _iter_free_lists(
    descriptor: int, layout: _LmdbPageLayout, page_number: int, page_size: int, depth: int
) -> Iterator[bytes]:
    page = read_at_offset(descriptor, page_size, page_number * page_size)
    stored_page_number, flags, end = layout.header.unpack_from(page)
    if stored_page_number != page_number or depth > _MAX_TREE_DEPTH:
        raise ValueError
    for (node_offset,) in struct.iter_unpack("=H", page[layout.header.size : layout.base_offset + end]):
        size, node_flags, key_size = _NODE_STRUCT.unpack_from(page, layout.base_offset + node_offset)
        start = layout.base_offset + node_offset + _NODE_STRUCT.size + key_size
        if flags & _BRANCH_PAGE_FLAG:
            yield from _iter_free_lists(descriptor, layout, size | node_flags << 32, page_size, depth + 1)
        elif node_flags & _OVERFLOW_NODE_FLAG:
            (overflow_page,) = struct.unpack_from("=Q", page, start)
            yield read_at_offset(descriptor, size, overflow_page * page_size + layout.header.size)
        else:
            yield page[start : start + size]


def _are_pages_free(path: str, pages: range, page_size: int) -> bool:
    """Returns whether all `pages` are on the free list, which distinguishes a complete file from a truncated
    one.

    Pages that are freed in the transaction that allocated them are never written, so a complete file may end
    before its last page.
    """
    with open(path, "rb") as file:
        try:
            first_page, second_page = file.read(page_size), file.read(page_size)
            layout = (
                _LAYOUT_0_9 if first_page.startswith(_LMDB_MAGIC, _LAYOUT_0_9.header.size) else _LAYOUT_1_0
            )
            metas = [
                _META_PAGE_STRUCT.unpack_from(page, layout.header.size) for page in (first_page, second_page)
            ]
            root, _ = max(metas, key=lambda meta: meta[1])
            free_pages: set[int] = set()
            for data in (
                _iter_free_lists(file.fileno(), layout, root, page_size, 0)
                if root != _INVALID_PAGE_NUMBER
                else ()
            ):
                count, *numbers = memoryview(data).cast("Q")
                free_pages.update(number for number in numbers[:count] if number in pages)
        except (ValueError, TypeError, OverflowError, OSError, struct.error):
            return False
    return len(free_pages) == len(pages)


class LmdbFile:
    """Reads an LMDB file's keys and values. Use `open`, which shares one instance per file in a process."""

    def __init__(self, path: str, identity: tuple[int, ...]) -> None:
        self.path, self.identity = path, identity
        self._is_replaced = False
        if not identity[0]:
            raise ValueError(f"{path} is empty, and not an LMDB database")
        try:
            self._environment = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
            # Check the size, since reading past the end of a mapped file raises SIGBUS.
            page_count, stat = self._environment.info()["last_pgno"] + 1, self._environment.stat()
        except lmdb.Error as error:
            if "already open" in str(error):
                raise ValueError(
                    f"{path} is already open in this process, and the lmdb package opens a file only once. "
                    "Close the script's own environment first, with env.close()."
                ) from None
            if os.strerror(errno.ENODEV) in str(error):
                raise ValueError(
                    f"{path} is on a file system that cannot map files into memory, which LMDB needs. "
                    "Copy it to a local disk, or use a pack."
                ) from None
            raise ValueError(f"{path} cannot be opened as an LMDB database: {error}") from None
        self.entry_count: int = stat["entries"]
        missing_pages, required_bytes = (
            range(identity[0] // stat["psize"], page_count),
            page_count * stat["psize"],
        )
        if missing_pages and not _are_pages_free(path, missing_pages, stat["psize"]):
            self._environment.close()
            raise ValueError(
                f"{path} is truncated: it has {identity[0]} bytes, and its pages need {required_bytes}"
            )

    @classmethod
    def open(cls, path: str) -> "LmdbFile":
        """Opens the database at `path`, which is its directory or its data file."""
        if not os.path.exists(path):
            raise FileNotFoundError(f"There is no LMDB database at {path}")
        file = os.path.realpath(os.path.join(path, LMDB_DATA_FILENAME) if os.path.isdir(path) else path)
        if not os.path.isfile(file):
            raise ValueError(f"{path} is not an LMDB database: it holds no {LMDB_DATA_FILENAME}")
        file_stat = os.stat(file)
        identity = (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ino)
        with _lock:
            lmdb_file = _open_files.get(file)
            if lmdb_file is None or lmdb_file.identity != identity:
                if lmdb_file is not None:
                    lmdb_file._is_replaced = True
                    lmdb_file._environment.close()
                lmdb_file = _open_files[file] = cls(file, identity)
        return lmdb_file

    def get(self, key: bytes) -> bytes | None:
        if self._is_replaced:
            raise ValueError(f"{self.path} has been rewritten since this dataset was opened")
        try:
            with self._environment.begin() as transaction:
                value: bytes | None = transaction.get(key)
        except lmdb.Error as error:
            raise ValueError(f"{self.path} is damaged at the key {key!r}: {error}") from None
        return value

    def keys(self) -> Iterator[bytes]:
        try:
            with self._environment.begin() as transaction:
                yield from transaction.cursor().iternext(values=False)
        except lmdb.Error as error:
            raise ValueError(f"{self.path} is damaged: {error}") from None
