"""The archive entry type that the zip and tar readers share."""

from typing import Any, Literal, NamedTuple


class ArchiveMember(NamedTuple):
    """Describes one entry of an archive."""

    name: str
    member_type: Literal["file", "directory", "link", "hard link"]
    header_offset: int  # offset of the entry's own header
    data_offset: int  # offset of the entry that has the data, which differs for a link
    size: int
    header: Any  # the TarInfo or ZipInfo
    link_target: str = ""  # set only for a link
