"""Byte sources, which read ranges of a large local or remote file for the formats and for read-ahead."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from fastload.metrics.remote_traffic import REMOTE_TRAFFIC
from fastload.storage.sources import inflight_reads
from fastload.storage.sources.disk_cache import (
    DiskCacheUnavailableError,
    EntryReservation,
    get_disk_cache,
    make_cache_key,
)
from fastload.storage.sources.object_store import ObjectStore
from fastload.system.file_io import OwnedDescriptor, read_at_offset
from fastload.system.thread_pool import ThreadPool, map_in_order

BLOCK_BYTES = 512 << 10
REQUEST_BYTES = 4 << 20
_MAX_OPEN_FILES, _PREFETCH_REQUEST_COUNT = 64, 8


class ByteSource(Protocol):
    """Reads ranges of one large file. It is thread-safe and fork-safe."""

    @property
    def name(self) -> str:
        """Its path, or its URL without credentials."""

    def read(self, offset: int, length: int) -> bytes:
        """Returns `length` bytes at `offset`. The result is shorter only if a local file is truncated."""


class DescriptorCache:
    """Keeps up to `_MAX_OPEN_FILES` files open, which also keeps them readable after they are replaced."""

    def __init__(self) -> None:
        self._descriptors: dict[str, OwnedDescriptor] = {}

    def preopen_files(self, paths: Sequence[str]) -> None:
        """Opens as many of `paths` as the cache holds. Errors are deferred to the first read."""
        for path in paths[:_MAX_OPEN_FILES]:
            with contextlib.suppress(OSError):
                self._descriptors[path] = OwnedDescriptor(path)

    def read_range(self, path: str, offset: int, length: int) -> bytes:
        if (descriptor := self._descriptors.get(path)) is None:
            if len(self._descriptors) >= _MAX_OPEN_FILES:
                self._descriptors = {}
            descriptor = self._descriptors.setdefault(path, OwnedDescriptor(path))
        data = read_at_offset(descriptor.fd, length, offset)
        # Without a page cache, `pread` may return fewer bytes than requested.
        while len(data) < length:
            if not (chunk := read_at_offset(descriptor.fd, length - len(data), offset + len(data))):
                break
            data += chunk
        return data


class LocalFile(NamedTuple):
    """Reads ranges of a file on a disk or a mount."""

    name: str
    descriptor_cache: DescriptorCache

    def read(self, offset: int, length: int) -> bytes:
        return self.descriptor_cache.read_range(self.name, offset, length)


class RemoteFile:
    """Reads ranges of an object in a remote store."""

    def __init__(self, object_store: ObjectStore, object_name: str) -> None:
        self.name, self._object_store, self._object_name = (
            str(object_store.url.join_path(object_name)),
            object_store,
            object_name,
        )

    def read(self, offset: int, length: int) -> bytes:
        return self._object_store.read_range(self._object_name, offset, offset + length)


class SequentialFile:
    """Prefetches large chunks for a single thread that reads a high-latency source sequentially."""

    def __init__(self, origin: ByteSource, size: int) -> None:
        self.name, self.origin, self._size = origin.name, origin, size
        self._thread_pool = ThreadPool(_PREFETCH_REQUEST_COUNT, "fastload-reader")
        self._chunk_futures: dict[int, Future[bytes]] = {}

    def read(self, offset: int, length: int) -> bytes:
        required_starts = range(offset - offset % REQUEST_BYTES, offset + length, REQUEST_BYTES)
        end = min(
            self._size,
            required_starts.start + (len(required_starts) + _PREFETCH_REQUEST_COUNT) * REQUEST_BYTES,
        )
        starts = range(required_starts.start, end, REQUEST_BYTES)
        self._chunk_futures = {
            chunk_start: self._chunk_futures.get(chunk_start)
            or self._thread_pool.submit(
                self.origin.read, chunk_start, min(REQUEST_BYTES, self._size - chunk_start)
            )
            for chunk_start in starts
        }
        parts = [
            self._chunk_futures[chunk_start].result()[
                max(0, offset - chunk_start) : offset + length - chunk_start
            ]
            for chunk_start in required_starts
        ]
        if offset + length == self._size:
            self._chunk_futures = {}
        return b"".join(parts)


class CachedFile:
    """Reads a high-latency source through the disk cache, in blocks of `BLOCK_BYTES`."""

    def __init__(self, origin: ByteSource, size: int, version: object, dataset_bytes: int) -> None:
        """`version` must change with the content. `dataset_bytes` is the size of all the dataset's files."""
        self.name, self.origin, self.size = origin.name, origin, size
        self.is_remote = isinstance(origin, RemoteFile)
        self.cache = get_disk_cache()
        self._key_prefix, self._dataset_bytes = make_cache_key(origin.name, size, version), dataset_bytes
        inflight_reads.high_latency_sources.add(self)

    @property
    def fits_in_cache(self) -> bool:
        """Whether the whole dataset fits in the cache, so that no fetched block is evicted before use."""
        return 1.02 * self._dataset_bytes + BLOCK_BYTES <= self.cache.capacity_bytes

    def get_block_key(self, block_index: int) -> str:
        return f"{self._key_prefix}-{block_index}"

    def get_block_size(self, block_index: int) -> int:
        return min(BLOCK_BYTES, self.size - block_index * BLOCK_BYTES)

    def create_read_request(
        self, name: str, offset: int, length: int | None
    ) -> inflight_reads.ReadRequest | None:
        if length is None or all(
            self.cache.has_entry(self.get_block_key(block)) for block in get_block_range(offset, length)
        ):
            return None
        return inflight_reads.ReadRequest(
            (self._key_prefix, offset, length), functools.partial(self.fetch_range, offset, length)
        )

    def read(self, offset: int, length: int) -> bytes:
        future = inflight_reads.pop_read((self._key_prefix, offset, length))
        data: bytes = future.result() if future else self.fetch_range(offset, length)
        REMOTE_TRAFFIC.record_bytes(used_bytes=length)
        return data

    def fetch_range(self, offset: int, length: int) -> bytes:
        """Reads a range. A miss fetches whole blocks only if the dataset fits in the cache."""
        parts = self._read_cached_parts(offset, length)
        # On a mount, read-ahead fills the disk cache instead, once it detects that the page cache is
        # ineffective.
        if None in parts and self.is_remote and self.fits_in_cache:
            with contextlib.suppress(DiskCacheUnavailableError):
                self._cache_blocks(get_block_range(offset, length))
            parts = self._read_cached_parts(offset, length)
        if missing := [index for index, part in enumerate(parts) if part is None]:
            first_block = offset // BLOCK_BYTES
            start = max(offset, (first_block + missing[0]) * BLOCK_BYTES)
            end = min(offset + length, (first_block + missing[-1] + 1) * BLOCK_BYTES)
            parts[missing[0] : missing[-1] + 1] = [self.origin.read(start, end - start)]
            REMOTE_TRAFFIC.record_bytes(fetched_bytes=end - start)
        return b"".join(filter(None, parts))

    def invalidate_range(self, offset: int, length: int) -> None:
        for block in get_block_range(offset, length):
            self.cache.delete_entry(self.get_block_key(block))

    def download_blocks(
        self, reservations: Sequence[tuple[int, EntryReservation]], is_pinned: bool = False
    ) -> int:
        """Fills contiguous reserved blocks with one request, and returns the number of bytes fetched."""
        try:
            start = reservations[0][0] * BLOCK_BYTES
            data = memoryview(
                self.origin.read(start, sum(self.get_block_size(block) for block, _ in reservations))
            )
            for index, (_, reservation) in enumerate(reservations):
                reservation.write_entry(data[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES], is_pinned)
            return len(data)
        finally:
            for _, reservation in reservations:
                reservation.release()

    def _cache_blocks(self, blocks: range) -> None:
        reservations: list[tuple[int, EntryReservation]] = []
        with contextlib.ExitStack() as exit_stack:
            for block in blocks:  # in ascending order, so that waiting for other writers cannot deadlock
                if reservation := self.cache.reserve_entry(
                    self.get_block_key(block), self.get_block_size(block), blocking=True
                ):
                    exit_stack.callback(reservation.release)
                    reservations.append((block, reservation))
            for run in split_contiguous_runs(reservations):
                REMOTE_TRAFFIC.record_bytes(fetched_bytes=self.download_blocks(run))

    def _read_cached_parts(self, offset: int, length: int) -> list[bytes | None]:
        """Returns the range's part of each block, or None for a block that is not cached."""
        parts = []
        for block in get_block_range(offset, length):
            start = max(0, offset - block * BLOCK_BYTES)
            end = min(BLOCK_BYTES, offset + length - block * BLOCK_BYTES)
            parts.append(self.cache.read_entry(self.get_block_key(block), start, end - start))
        return parts


def read_in_parallel(
    read_range: Callable[[int, int], bytes], size: int, thread_count: int
) -> Iterator[bytes]:
    """Yields a file of `size` bytes in chunks, which `thread_count` threads read with `read_range`."""
    starts = range(0, size, REQUEST_BYTES)
    return map_in_order(
        lambda chunk_start: read_range(chunk_start, min(REQUEST_BYTES, size - chunk_start)),
        starts,
        thread_count,
    )


def get_block_range(offset: int, length: int) -> range:
    return range(offset // BLOCK_BYTES, -(-(offset + length) // BLOCK_BYTES))


def split_contiguous_runs(
    reservations: Sequence[tuple[int, EntryReservation]],
) -> Iterator[Sequence[tuple[int, EntryReservation]]]:
    """Splits `reservations`, which are sorted by block index, into runs of contiguous blocks."""
    start = 0
    for end in range(1, len(reservations) + 1):
        if end == len(reservations) or reservations[end][0] != reservations[end - 1][0] + 1:
            yield reservations[start:end]
            start = end
