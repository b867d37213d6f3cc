"""Lists and reads the members of a tar file, which may be compressed or a concatenation of tar files."""

import gzip
import shutil
import tarfile
import tempfile
import warnings
from typing import IO, Any

from fastload.packing.archive.member import ArchiveMember

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ZERO_BLOCK = bytes(tarfile.BLOCKSIZE)


def is_tar_name(name: str) -> bool:
    return name.lower().endswith(TAR_EXTENSIONS)


def _create_member(info: tarfile.TarInfo) -> ArchiveMember:
    member = ArchiveMember(
        info.name, "directory" if info.isdir() else "file", info.offset, info.offset, info.size, info
    )
    if info.issym() or info.islnk():
        return member._replace(member_type="link" if info.issym() else "hard link", link_target=info.linkname)
    return member


class TarReader:
    """Reads a tar file. A compressed file is fastest to read in member order."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None) -> None:
        self._name, self._tar = name, tarfile.open(fileobj=file, encoding=encoding)  # noqa: SIM115
        self._stream: Any = self._tar.fileobj
        self._is_compressed = self._stream is not file
        self._min_forward_offset = 0

    def list_members(self) -> list[ArchiveMember]:
        """Lists the members. This reads to EOF, which also verifies a compressed file's checksum."""
        members: list[ArchiveMember] = []
        current_tar: tarfile.TarFile | None = self._tar
        while current_tar is not None:
            members += map(_create_member, current_tar)
            # tarfile stops silently at a corrupt or truncated header, as it does at the end marker.
            if self._stream.tell() != current_tar.offset + len(_ZERO_BLOCK) or any(
                self._stream.read(len(_ZERO_BLOCK))
            ):
                raise tarfile.ReadError("the archive has no end marker")
            current_tar = self._open_concatenated_tar()
        return members

    def open_member(self, member: ArchiveMember) -> IO[bytes]:
        if self._is_compressed and member.data_offset < self._min_forward_offset:
            self._decompress_to_temp_file()
        self._min_forward_offset = member.data_offset + 1
        if (file := self._tar.extractfile(member.header)) is None:
            raise OSError("the member is a device or a pipe")
        return file

    def _open_concatenated_tar(self) -> tarfile.TarFile | None:
        """Skips the zero padding after an end marker, and opens the next tar, if any."""
        try:
            while next_byte := self._stream.peek(1)[:1]:
                if next_byte != b"\0":
                    current_tar = tarfile.TarFile(fileobj=self._stream, encoding=self._tar.encoding)
                    if current_tar.next() is not None:
                        return current_tar
                if next_byte != b"\0" or any(self._stream.read(len(_ZERO_BLOCK))):
                    raise tarfile.ReadError("no header")
        except (tarfile.ReadError, gzip.BadGzipFile) as error:
            if isinstance(error, gzip.BadGzipFile) and not str(error).startswith("Not a gzipped"):
                raise
            while self._is_compressed and isinstance(error, tarfile.ReadError) and self._stream.read(1 << 20):
                pass  # read to EOF to verify the checksum
            message = f"Skipped non-tar data after the end marker of {self._name}. The file may be damaged."
            warnings.warn(message, stacklevel=2)
        return None

    def _decompress_to_temp_file(self) -> None:
        """Switches to an uncompressed copy, since each backward seek would decompress from the start."""
        uncompressed_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stream.seek(0)
        shutil.copyfileobj(self._stream, uncompressed_file)
        self._stream = self._tar.fileobj = uncompressed_file
        self._is_compressed = False
