"""The main process's side of the shared memory arena. User code owns a batch while it references it.

Each large field is leased through its own ndarray, which every tensor, view and autograd node over that
memory keeps alive. The block returns to the worker when the last of them is freed.

A forked process may keep reading the leases that were alive at the fork:
- For fastload's workers, the pool holds the reservations of those leases until the worker has exited
  (`track_inherited_blocks`).
- After any other fork, the leases are retired. Their memory is never overwritten and their segment is
  dropped, so the kernel frees it when the last process unmaps it.
"""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

from fastload.storage.sources.local_files import round_up_to_pages
from fastload.system import resources
from fastload.system.process_state import register_after_fork, register_before_fork
from fastload.workers.protocol import ArenaInit, FreeBlocks, ResultMessage
from fastload.workers.segment import BlockLocation, SharedMemoryBlock, SharedMemorySegment

_live_leases: dict[int, "weakref.ref[BlockLease]"] = {}
_worker_fork_state = threading.local()


class BlockReservation:
    """Prevents a block from being reused.

    It is separate from BlockLease, because otherwise workers with overlapping lifetimes would pass each lease
    on to one another indefinitely.
    """

    def __init__(
        self,
        arena: "SharedMemoryArena",
        segment: SharedMemorySegment,
        location: BlockLocation,
        is_used_by_worker: bool,
    ) -> None:
        self.segment, self.location = segment, location
        self.is_used_by_worker = is_used_by_worker
        self.is_retired = False
        self._arena = arena

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # module globals are cleared at interpreter exit
            self._arena.release_block(self)


class BlockLease(SharedMemoryBlock):
    """A block that stays reserved while this process references it."""

    def __init__(self, reservation: BlockReservation) -> None:
        super().__init__(reservation.segment, reservation.location)
        self.reservation = reservation
        _live_leases[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            _live_leases.pop(id(self), None)


class SharedMemoryArena:
    """The segments that one worker at a time writes to. It outlives workers, to keep pages resident."""

    def __init__(self, max_spare_batches: int, is_pinnable: bool = False) -> None:
        self.is_pinnable = is_pinnable
        self._pid = os.getpid()
        self._lock = threading.RLock()  # finalizers never acquire it
        self._segments: dict[int, SharedMemorySegment] = {}
        self._leased_blocks: dict[int, dict[int, int]] = {}
        self._retired_segment_ids: set[int] = set()
        self._next_segment_id = 0
        self._released_blocks: deque[tuple[BlockLocation, bool]] = deque()
        self._max_spare_batches = max_spare_batches
        self._max_batch_bytes = 0
        self._spare_bytes = 0

    def acquire_leases(self, message: ResultMessage, descriptors: Sequence[int]) -> list[BlockLease]:
        """Returns a lease for each block in `message`. `descriptors` belong to its new segments."""
        if not (message.locations or message.new_segment_ids or message.dropped_segment_ids):
            return []
        with self._lock:
            for segment_id, descriptor in zip(message.new_segment_ids, descriptors, strict=True):
                segment = self._segments[segment_id] = SharedMemorySegment(descriptor, self.is_pinnable)
                # Otherwise it is mapped only while leased.
                if self.is_pinnable or not resources.has_address_limit():
                    segment.retained_mapping = segment.get_mapping()
                self._leased_blocks[segment_id] = {}
                self._next_segment_id = segment_id + 1
            if not self._segments.keys() >= {location.segment_id for location in message.locations}:
                raise EOFError  # another thread closed the arena
            for location in message.locations:
                self._leased_blocks[location.segment_id][location.offset] = location.nbytes
            leases = [
                BlockLease(
                    BlockReservation(
                        self,
                        self._segments[location.segment_id],
                        location,
                        location in message.in_use_locations,
                    )
                )
                for location in message.locations
            ]
            for segment_id in message.dropped_segment_ids:  # the worker has already freed their unused pages
                self._retired_segment_ids.discard(segment_id)
                self._segments.pop(segment_id, None)
                self._leased_blocks.pop(segment_id, None)
        leased_bytes = sum(location.nbytes for location in message.locations)
        self._max_batch_bytes = max(self._max_batch_bytes, leased_bytes)
        self._spare_bytes = max(0, self._spare_bytes - leased_bytes)
        return leases

    def release_block(self, reservation: BlockReservation) -> None:
        """Releases a block. Finalizers call this from any thread. It is a no-op in a forked child."""
        if os.getpid() != self._pid:
            return
        location = reservation.location
        if not (reservation.is_retired or reservation.is_used_by_worker):
            has_enough_spare = self._spare_bytes >= self._max_spare_batches * self._max_batch_bytes
            if (is_dropped := location.segment_id not in self._segments) or has_enough_spare:
                reservation.segment.discard_pages(
                    location.offset, round_up_to_pages(location.nbytes), is_dropped
                )
            else:
                self._spare_bytes += location.nbytes
        self._released_blocks.append((location, reservation.is_retired))

    def collect_free_blocks(self) -> FreeBlocks | None:
        """Returns the blocks released and segments retired since the last call, or None."""
        if not self._released_blocks:
            return None
        free_blocks = FreeBlocks([], [])
        with self._lock:
            while self._released_blocks:
                location, is_retired = self._released_blocks.popleft()
                if location.segment_id not in self._segments:
                    continue
                if not is_retired:
                    del self._leased_blocks[location.segment_id][location.offset]
                    free_blocks.locations.append(location)
                elif location.segment_id not in self._retired_segment_ids:
                    self._retired_segment_ids.add(location.segment_id)
                    free_blocks.retired_segment_ids.append(location.segment_id)
        return free_blocks

    def create_init_message(self) -> tuple[ArenaInit, list[int]]:
        """Returns the message and descriptors for a new worker. The old one must have stopped writing."""
        with self._lock:
            self.collect_free_blocks()
            for segment_id in list(self._retired_segment_ids):
                self._drop_segment(segment_id)
            descriptors = [segment.descriptor for segment in self._segments.values()]
            return ArenaInit(self._leased_blocks, self._next_segment_id, self.is_pinnable), descriptors

    def close(self) -> None:
        """Frees all memory except the leased blocks, which are freed when they are released."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.collect_free_blocks()
            for segment_id in list(self._segments):
                self._drop_segment(segment_id)

    def _drop_segment(self, segment_id: int) -> None:
        self._retired_segment_ids.discard(segment_id)
        if segment := self._segments.pop(segment_id, None):
            for offset, size in segment.iter_free_ranges(self._leased_blocks.pop(segment_id)):
                segment.discard_pages(offset, size, is_permanent=True)


def _get_live_reservations() -> list[BlockReservation]:
    return [
        lease.reservation for reference in list(_live_leases.values()) if (lease := reference()) is not None
    ]


@contextlib.contextmanager
def track_inherited_blocks() -> Iterator[list[BlockReservation]]:
    """Collects the reservations that a worker forked in this block inherits. Hold them until it exits."""
    inherited: list[BlockReservation] = []
    _worker_fork_state.inherited = inherited
    try:
        yield inherited
    finally:
        del _worker_fork_state.inherited


def _protect_leases_before_fork() -> None:
    if hasattr(_worker_fork_state, "inherited"):
        _worker_fork_state.inherited.extend(_get_live_reservations())
    else:
        for reservation in _get_live_reservations():
            reservation.is_retired = True


register_before_fork(_protect_leases_before_fork)
register_after_fork(lambda: vars(_worker_fork_state).clear())
