"""Exposes a zip or tar file as a directory tree without extracting it. Links resolve as on a file system."""

import contextlib
import lzma
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO

from fastload.packing.archive.member import ArchiveMember
from fastload.packing.archive.tar_reader import TAR_EXTENSIONS, TarReader
from fastload.packing.archive.zip_reader import ZipReader
from fastload.storage.sources.byte_ranges import RemoteFile, read_in_parallel
from fastload.storage.sources.listing import DirectoryListing, DirectoryTree
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import StorageUrl

ARCHIVE_EXTENSIONS = (*TAR_EXTENSIONS, ".zip")
_CORRUPTION_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    UnicodeDecodeError,
)
_MAX_SYMLINK_DEPTH = 40  # per path, as on Linux


def open_or_download(location: str | StorageUrl) -> IO[bytes]:
    """Opens a local file, or downloads a URL to a temporary file."""
    if isinstance(location, str):
        return open(location, "rb")
    object_store, file = ObjectStore(location), tempfile.TemporaryFile()  # noqa: SIM115
    if location.is_http:  # an HTTP server may support neither Range nor Content-Length
        object_store.download_over_http("", file)
    else:
        file.writelines(
            read_in_parallel(
                RemoteFile(object_store, "").read, object_store.stat_object("").size or 0, thread_count=8
            )
        )
    file.seek(0)
    return file


def _normalize_member_path(name: str) -> str:
    """Returns the path that tar and unzip would extract to, which never starts with / or ../."""
    return posixpath.normpath(f"/{name}").lstrip("/")


class ArchiveTree(DirectoryTree):
    """Reads an archive, from one thread only. A compressed tar is fastest in `get_data_offset` order."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None = None) -> None:
        self._name, self._file, self.prefix = name, file, f"{name}/"
        is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
        self.is_tar = not (is_zip or name.lower().endswith(".zip"))
        file.seek(0)
        try:
            self._reader = (TarReader if self.is_tar else ZipReader)(file, name, encoding)
            members = self._reader.list_members()
        except (*_CORRUPTION_ERRORS, OSError) as error:
            self.close()
            if isinstance(error, UnicodeDecodeError):
                raise ValueError(
                    f"{name} has a file name that is not valid {encoding or 'UTF-8'}: {error.object!r}. "
                    "Pass the names' encoding as --encoding (encoding=), such as cp437, cp932 or gbk."
                ) from None
            if getattr(error, "errno", None):  # an I/O error; gzip and bz2 errors have no errno
                raise
            cause = (
                "truncated or damaged"
                if name.lower().endswith(ARCHIVE_EXTENSIONS)
                else "not a complete zip or tar file"
            )
            raise ValueError(f"{name} is {cause}: {error}") from None
        self.overwritten_members: list[ArchiveMember] = []  # by a later member of the same name
        self._members: dict[str, ArchiveMember] = {}  # excludes directories
        self._symlink_targets: dict[str, str] = {}
        self._names_by_directory: dict[str, set[str]] = defaultdict(set, {"": set()})
        for member in members:
            self._add_member(member._replace(name=_normalize_member_path(member.name)))

    def _add_member(self, member: ArchiveMember) -> None:
        path = member.name
        if member.member_type == "directory":
            self._names_by_directory.setdefault(path, set())
        elif not (
            member.member_type == "hard link" and _normalize_member_path(member.link_target) == path
        ):  # tar stores a file that was added twice as a hard link to itself
            if member.member_type == "hard link" and (
                original := self._members.get(_normalize_member_path(member.link_target))
            ):
                member = original._replace(name=path, header_offset=member.header_offset)
            if path in self._members:
                self.overwritten_members.append(self._members[path])
                self._symlink_targets.pop(path, None)
            self._members[path] = member
            if member.member_type == "link":
                self._symlink_targets[path] = member.link_target
        while path:
            path, _, name = path.rpartition("/")
            self._names_by_directory[path].add(name)

    def __str__(self) -> str:
        return self._name

    def close(self) -> None:
        self._file.close()

    def _resolve_symlinks(self, path: str) -> str | None:
        """Resolves the symlinks in `path`. Returns None if they leave the archive or form a cycle."""
        if not self._symlink_targets:
            return path
        resolved: list[str] = []
        remaining, link_count = path.split("/")[::-1], 0
        while remaining:
            if (name := remaining.pop()) == "..":
                if not resolved:
                    return None
                resolved.pop()
            elif (target := self._symlink_targets.get("/".join([*resolved, name]))) is not None:
                if (link_count := link_count + 1) > _MAX_SYMLINK_DEPTH or target.startswith("/"):
                    return None
                remaining += target.split("/")[::-1]
            elif name not in ("", "."):
                resolved.append(name)
        return "/".join(resolved)

    def list_directory(self, directory: str) -> DirectoryListing:
        """Lists `directory`. A symlink to an ancestor is listed as a file, so that traversal terminates."""
        parts, listing = directory.split("/"), DirectoryListing([], [], [])
        ancestors = {self._resolve_symlinks("/".join(parts[:depth])) for depth in range(len(parts) + 1)}
        for name in sorted(self._names_by_directory[self._resolve_symlinks(directory) or ""]):
            real_path = self._resolve_symlinks(posixpath.join(directory, name))
            (
                listing.directories
                if real_path in self._names_by_directory and real_path not in ancestors
                else listing.files
            ).append(name)
        return listing

    def get_member(self, name: str) -> ArchiveMember:
        """Returns the member `name`. For a link, the data fields are those of its target."""
        directory, _, basename = name.rpartition("/")
        member = self._members[posixpath.join(self._resolve_symlinks(directory) or "", basename)]
        return self._members.get(self._resolve_symlinks(name) or "", member)._replace(
            name=name, header_offset=member.header_offset
        )

    def _get_member_by_path(self, path: str) -> ArchiveMember:
        return self.get_member(path.removeprefix(f"{self._name}/"))

    def get_data_offset(self, path: str) -> int:
        return self._get_member_by_path(path).data_offset

    def get_file_size(self, path: str) -> int:
        return self._get_member_by_path(path).size

    def read_uncached(self, path: str) -> bytes:
        return self.read_member(self._get_member_by_path(path))

    def read_member(self, member: ArchiveMember) -> bytes:
        with self._open_member(member) as file:
            return file.read()

    def extract_to_temp_file(self, name: str) -> IO[bytes]:
        """Extracts the member `name` to a temporary file."""
        temp_file = tempfile.TemporaryFile()  # noqa: SIM115
        with self._open_member(self.get_member(name)) as file:
            shutil.copyfileobj(file, temp_file)
        temp_file.seek(0)
        return temp_file

    @contextlib.contextmanager
    def _open_member(self, member: ArchiveMember) -> Iterator[IO[bytes]]:
        if member.member_type != "file":
            raise OSError(f"it is a link to {member.link_target}, which is not a file in the archive")
        try:
            yield self._reader.open_member(member)
        except _CORRUPTION_ERRORS as error:
            raise OSError(f"it cannot be extracted from the archive ({error})") from None

    def check_compression(self, names: Iterable[str]) -> None:
        """Raises if any of `names` uses an unsupported compression method, which `skip_bad` must not hide."""
        if isinstance(self._reader, ZipReader):
            self._reader.check_compression(map(self.get_member, names))
