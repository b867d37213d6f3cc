"""Lists and reads the members of a zip file."""

import stat
import zipfile
from collections.abc import Iterable
from typing import IO, Literal

from fastload.packing.archive.member import ArchiveMember

_ENCRYPTED_FLAG = 0x1
_CREATE_SYSTEM_UNIX = 3
_SUPPORTED_COMPRESSION_METHODS = {
    getattr(zipfile, f"ZIP_{name}", 0) for name in ("STORED", "DEFLATED", "BZIP2", "LZMA", "ZSTANDARD")
}
_COMPRESSION_METHOD_NAMES = {
    9: "Deflate64 (used by Windows for large files)",
    93: "Zstandard",
    95: "xz",
    98: "PPMd",
}


def _normalize_separators(info: zipfile.ZipInfo) -> str:
    """Returns the file name, with the backslashes that some Windows tools write replaced by slashes."""
    name = info.filename
    return name if "/" in name and info.create_system == _CREATE_SYSTEM_UNIX else name.replace("\\", "/")


class ZipReader:
    """Reads a zip file. `encoding` is for names that the file does not mark as UTF-8."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None) -> None:
        # zipfile's default is cp437, but macOS and Linux tools write UTF-8 without marking it.
        self._zip, self._name = zipfile.ZipFile(file, metadata_encoding=encoding or "utf-8"), name

    def list_members(self) -> list[ArchiveMember]:
        infos = self._zip.infolist()
        if any(info.flag_bits & _ENCRYPTED_FLAG for info in infos):
            raise ValueError(f"{self._name} is password-protected. Extract it first.")
        return [self._create_member(info, _normalize_separators(info)) for info in infos]

    def open_member(self, member: ArchiveMember) -> IO[bytes]:
        return self._zip.open(member.header)

    def check_compression(self, members: Iterable[ArchiveMember]) -> None:
        """Raises ValueError if any of `members` uses a compression method that zipfile does not support."""
        if methods := {member.header.compress_type for member in members} - _SUPPORTED_COMPRESSION_METHODS:
            method = _COMPRESSION_METHOD_NAMES.get(min(methods), f"method {min(methods)}")
            raise ValueError(
                f"{self._name} is compressed with {method}, which Python cannot read. "
                "Extract it with unzip or 7-Zip, and pack the directory."
            )

    def _create_member(self, info: zipfile.ZipInfo, name: str) -> ArchiveMember:
        offset = info.header_offset
        member_type: Literal["file", "directory"] = "directory" if name.endswith("/") else "file"
        member = ArchiveMember(name, member_type, offset, offset, info.file_size, info)
        if info.create_system == _CREATE_SYSTEM_UNIX and stat.S_ISLNK(info.external_attr >> 16):
            return member._replace(
                member_type="link", link_target=self._zip.read(info).decode(errors="surrogateescape")
            )
        return member
