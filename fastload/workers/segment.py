"""Anonymous shared memory segments, which the kernel frees when the last process releases them."""

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastload.storage.sources.local_files import round_up_to_pages
from fastload.system import file_io, resources
from fastload.system.exception_notes import add_error_context

_MADV_POPULATE_WRITE = 23  # since Linux 5.14; the mmap module has no constant for it


class BlockLocation(NamedTuple):
    """The location of a block in an arena."""

    segment_id: int
    offset: int
    nbytes: int


class SharedMemorySegment:
    """A sparse memory-mapped file. Only pages that were written use memory.

    A pinnable segment never discards a page that may be reused. Otherwise, once CUDA had pinned it, a worker
    would write to a new physical page while the GPU kept reading the old one.
    """

    def __init__(self, descriptor: int, is_pinnable: bool) -> None:
        self.descriptor, self.is_pinnable = descriptor, is_pinnable
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.size = os.fstat(descriptor).st_size
        self.retained_mapping: mmap.mmap | None = None  # keeping it mapped avoids repeated page faults
        self._mapping_ref: weakref.ref[mmap.mmap] | None = None

    @classmethod
    def from_size(cls, size: int, is_pinnable: bool) -> "SharedMemorySegment":
        descriptor = resources.create_anonymous_file()
        os.ftruncate(descriptor, size)
        return cls(descriptor, is_pinnable)

    def get_mapping(self) -> mmap.mmap:
        """Maps the segment into this process. It stays mapped while the result is referenced."""
        if (mapping := self._mapping_ref() if self._mapping_ref else None) is None:
            try:
                mapping = file_io.map_shared_file(self.descriptor, self.size)
            except OSError as error:
                advice = "Raise `ulimit -v`, or use smaller batches or fewer workers."
                add_error_context(
                    error, f"mapping {self.size >> 20} MB of shared memory for batches. {advice}"
                )
                raise
            self.address: int = np.frombuffer(mapping, np.uint8).ctypes.data
            self._mapping_ref = weakref.ref(mapping)
        return mapping

    def iter_free_ranges(self, allocated_blocks: Mapping[int, int]) -> Iterator[tuple[int, int]]:
        """Yields the (offset, size) ranges outside `allocated_blocks`, which maps offsets to sizes."""
        end = 0
        for offset, nbytes in [*sorted(allocated_blocks.items()), (self.size, 0)]:
            if offset > end:
                yield end, offset - end
            end = offset + round_up_to_pages(nbytes)

    def prefault_pages(self, offset: int, size: int) -> None:
        """Populates a range in one system call, which is much cheaper than a fault per page."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self.get_mapping().madvise(_MADV_POPULATE_WRITE, offset, size)

    def discard_pages(self, offset: int, size: int, is_permanent: bool = False) -> None:
        """Frees a range's pages if the OS supports that. A pinnable segment requires `is_permanent`."""
        with contextlib.suppress(AttributeError, OSError):
            if is_permanent or not self.is_pinnable:
                self.get_mapping().madvise(mmap.MADV_REMOVE, offset, size)


class SharedMemoryBlock:
    """A range of a segment. Arrays from `as_array()`, and tensors created from them, keep it alive."""

    def __init__(self, segment: SharedMemorySegment, location: BlockLocation) -> None:
        self.segment, self.location, self._mapping = segment, location, segment.get_mapping()
        self.address = segment.address + location.offset
        self._array_refs: list[weakref.ref[np.ndarray]] = []

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.location.nbytes,),
            "data": (self.address, False),
        }

    def as_array(self) -> np.ndarray:
        array = np.asarray(self)
        self._array_refs.append(weakref.ref(array))
        return array

    @property
    def is_in_use(self) -> bool:
        """Whether an array or tensor in this process still references the block."""
        return any(reference() is not None for reference in self._array_refs)
