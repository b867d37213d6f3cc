"""The worker's side of the arena: allocates the shared memory blocks in which batches are built.

A block is reused only after the worker's tensors over it are freed and the main process has returned it. If
no free range fits, the arena grows. Allocation never blocks.
"""

import bisect
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from fastload.storage.sources.local_files import round_up_to_pages
from fastload.system import resources
from fastload.workers.protocol import ArenaInit, FreeBlocks
from fastload.workers.segment import BlockLocation, SharedMemoryBlock, SharedMemorySegment

MIN_BLOCK_BYTES = 32 * 1024  # below this, a copy through the socket is cheaper than a lease
_MIN_SEGMENT_BYTES = 16 * 1024 * 1024


class _SegmentHeap:
    """A first-fit allocator for one segment. First fit keeps the set of resident pages small."""

    def __init__(self, segment: SharedMemorySegment, allocated_blocks: dict[int, int]) -> None:
        self.segment, segment.retained_mapping = segment, segment.get_mapping()
        self._free_ranges = list(segment.iter_free_ranges(allocated_blocks))
        self._prefaulted_end = 0
        self._high_water_mark = 0

    def allocate_range(self, size: int) -> int | None:
        for position, (offset, free_size) in enumerate(self._free_ranges):
            if free_size >= size:
                self._free_ranges[position : position + 1] = (
                    [(offset + size, free_size - size)] if free_size > size else []
                )
                self._high_water_mark = max(self._high_water_mark, offset + size)
                if offset + size > self._prefaulted_end:
                    self.segment.prefault_pages(offset, size)
                    self._prefaulted_end = offset + size
                return offset
        return None

    def free_range(self, offset: int, size: int) -> None:
        free_ranges = self._free_ranges
        position = bisect.bisect(free_ranges, (offset, 0))
        if position < len(free_ranges) and free_ranges[position][0] == offset + size:
            size += free_ranges.pop(position)[1]
        if position and sum(free_ranges[position - 1]) == offset:
            position -= 1
            offset, previous_size = free_ranges.pop(position)
            size += previous_size
        free_ranges.insert(position, (offset, size))

    def trim_memory(self) -> None:
        """Discards the free pages above the highest offset allocated since the last call."""
        for offset, size in self._free_ranges:
            if (start := max(offset, self._high_water_mark)) < offset + size:
                self.segment.discard_pages(start, offset + size - start)
        self._prefaulted_end, self._high_water_mark = min(self._prefaulted_end, self._high_water_mark), 0


class ArenaAllocator:
    """Allocates blocks for one worker, from the segments in `arena_init` and those that it adds."""

    def __init__(self, arena_init: ArenaInit, descriptors: Sequence[int]) -> None:
        self._owner = (os.getpid(), threading.get_ident())
        self._next_segment_id = arena_init.next_segment_id
        self._is_pinnable = arena_init.is_pinnable
        self._heaps: dict[int, _SegmentHeap] = {}
        self._new_segments: dict[int, SharedMemorySegment] = {}
        self._blocks_by_address: weakref.WeakValueDictionary[int, SharedMemoryBlock] = (
            weakref.WeakValueDictionary()
        )
        self._leased_blocks: dict[BlockLocation, SharedMemoryBlock] = {}
        # Other threads and finalizers only append to these three deques.
        self._returned_locations: deque[BlockLocation] = deque()
        self._retired_segment_ids: deque[int] = deque()
        self._unreferenced_locations: deque[BlockLocation] = deque()
        for (segment_id, leased_blocks), descriptor in zip(
            arena_init.leased_blocks.items(), descriptors, strict=True
        ):
            self._heaps[segment_id] = _SegmentHeap(
                SharedMemorySegment(descriptor, self._is_pinnable), leased_blocks
            )
            for offset, nbytes in leased_blocks.items():
                self.mark_leased(self._create_block(BlockLocation(segment_id, offset, nbytes)))

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns an uninitialized tensor. From MIN_BLOCK_BYTES up, it is in shared memory if possible."""
        nbytes = math.prod(shape) * dtype.itemsize
        # A dataset's threads and child processes may outlive this worker's ownership of the arena.
        if nbytes < MIN_BLOCK_BYTES or self._owner != (os.getpid(), threading.get_ident()):
            return torch.empty(shape, dtype=dtype, device="cpu")
        storage = torch.from_numpy(self.allocate_block(nbytes).as_array()).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())

    def allocate_block(self, nbytes: int) -> SharedMemoryBlock:
        self._collect_free_blocks()
        size = round_up_to_pages(nbytes)
        while True:
            for segment_id, heap in self._heaps.items():
                if (offset := heap.allocate_range(size)) is not None:
                    return self._create_block(BlockLocation(segment_id, offset, nbytes))
            self._add_segment(size)

    def find_unsent_block(self, address: int) -> SharedMemoryBlock | None:
        block = self._blocks_by_address.get(address)
        if (
            block is None
            or block.location in self._leased_blocks
            or block.location.segment_id not in self._heaps
        ):
            return None
        return block

    def mark_leased(self, block: SharedMemoryBlock) -> None:
        self._leased_blocks[block.location] = block

    def reclaim_blocks(self, message: FreeBlocks) -> None:
        """Queues the blocks and segments that the main process has released. Thread-safe."""
        self._returned_locations.extend(message.locations)
        self._retired_segment_ids.extend(message.retired_segment_ids)

    def drop_retired_segments(self) -> list[int]:
        """Drops the segments that the main process retired, and returns their IDs. Call between batches."""
        dropped_ids = [self._retired_segment_ids.popleft() for _ in range(len(self._retired_segment_ids))]
        self._collect_free_blocks()
        for segment_id in dropped_ids:
            if heap := self._heaps.pop(segment_id, None):
                heap.trim_memory()  # the first call resets the high-water mark, and the second frees the rest
                heap.trim_memory()
        if dropped_ids:
            self._leased_blocks = {
                location: block
                for location, block in self._leased_blocks.items()
                if location.segment_id in self._heaps
            }
        return dropped_ids

    def trim_memory(self) -> None:
        self._collect_free_blocks()
        for heap in self._heaps.values():
            heap.trim_memory()

    def drain_new_segments(self) -> dict[int, SharedMemorySegment]:
        segments, self._new_segments = self._new_segments, {}
        return segments

    def _create_block(self, location: BlockLocation) -> SharedMemoryBlock:
        block = SharedMemoryBlock(self._heaps[location.segment_id].segment, location)
        weakref.finalize(block, self._unreferenced_locations.append, location).atexit = False
        self._blocks_by_address[block.address] = block
        return block

    def _collect_free_blocks(self) -> None:
        while self._returned_locations:
            self._leased_blocks.pop(self._returned_locations.popleft(), None)
        while self._unreferenced_locations:
            location = self._unreferenced_locations.popleft()
            if heap := self._heaps.get(location.segment_id):
                heap.free_range(location.offset, round_up_to_pages(location.nbytes))

    def _add_segment(self, size: int) -> None:
        # Doubling keeps the number of segments, and so of descriptors, logarithmic in the total size.
        total_bytes = sum(heap.segment.size for heap in self._heaps.values())
        block_count = 2 if self._is_pinnable else 4  # a pinned segment is entirely resident
        if resources.has_address_limit():  # `ulimit -v` counts every mapped byte
            block_count, total_bytes = 1, round_up_to_pages(total_bytes // 8)
        segment = SharedMemorySegment.from_size(
            max(block_count * size, total_bytes, _MIN_SEGMENT_BYTES), self._is_pinnable
        )
        self._heaps[self._next_segment_id] = _SegmentHeap(segment, {})
        self._new_segments[self._next_segment_id] = segment
        self._next_segment_id += 1
