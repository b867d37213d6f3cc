"""I/O schedulers, which fill the page cache from each type of storage."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence

from fastload.metrics.loader_metrics import StorageType
from fastload.storage.sources import local_files
from fastload.storage.sources.local_files import FileExtent
from fastload.system.thread_pool import ThreadPool

_MIN_SEEK_SECONDS = 1.5e-3  # slower than any SSD read, and faster than any HDD seek
_MAX_REQUEST_BYTES = 1 << 20
_MAX_QUEUED_BYTES, _MAX_QUEUED_REQUESTS = 4 << 20, 128
_MAX_REQUESTS_IN_FLIGHT = 32


class IoScheduler:
    """Schedules reads for a local SSD. `should_continue` is checked before every call that may block."""

    storage_type = StorageType.SSD
    has_seek_cost = False

    def __init__(self, should_continue: Callable[[], bool]) -> None:
        self._should_continue = should_continue

    def get_file_sizes(self, paths: Sequence[str]) -> list[int]:
        return [local_files.get_file_size(path) if self._should_continue() else 0 for path in paths]

    def read_extents(self, extents: Sequence[FileExtent]) -> None:
        """Reads `extents` and waits. A short queue saturates the device and still allows a prompt stop."""
        queued: deque[FileExtent] = deque()
        queued_bytes = 0
        requests = local_files.merge_extents(extents, _MAX_REQUEST_BYTES)
        if self.has_seek_cost:
            requests.sort(
                key=lambda request: (
                    local_files.get_disk_position(request) if self._should_continue() else (0, 0, 0)
                )
            )
        for request in requests:
            if not self._should_continue():
                return
            local_files.prefetch_extent(request)
            queued.append(request)
            queued_bytes += request.length
            if queued_bytes > _MAX_QUEUED_BYTES or len(queued) > _MAX_QUEUED_REQUESTS:
                older = [queued.popleft() for _ in range(len(queued) // 2)]
                queued_bytes -= sum(extent.length for extent in older)
                local_files.wait_for_extent(older[-1])
        if queued:
            local_files.wait_for_extent(queued[-1])

    def close(self) -> None:
        pass


class HddIoScheduler(IoScheduler):
    """Schedules reads for an HDD: each window is read in one sweep, in disk order."""

    storage_type = StorageType.HDD
    has_seek_cost = True


class NetworkIoScheduler(IoScheduler):
    """Hides a network mount's latency with concurrent reads. A mount may ignore `posix_fadvise`."""

    storage_type = StorageType.NETWORK

    def __init__(self, should_continue: Callable[[], bool]) -> None:
        super().__init__(should_continue)
        self._thread_pool = ThreadPool(_MAX_REQUESTS_IN_FLIGHT, "fastload-readahead")

    def get_file_sizes(self, paths: Sequence[str]) -> list[int]:
        return list(
            self._thread_pool.map(
                lambda path: local_files.get_file_size(path) if self._should_continue() else 0, paths
            )
        )

    def read_extents(self, extents: Sequence[FileExtent]) -> None:
        def read_request(request: FileExtent) -> None:
            if self._should_continue():
                local_files.read_into_page_cache(request)

        deque(
            self._thread_pool.map(read_request, local_files.merge_extents(extents, _MAX_REQUEST_BYTES)),
            maxlen=0,
        )

    def close(self) -> None:
        self._thread_pool.close()


def select_scheduler_class(path: str, miss_seconds: Sequence[float]) -> type[IoScheduler]:
    """Selects a scheduler by `miss_seconds`, since virtual disks claim to be rotational on any hardware."""
    if local_files.is_on_network(path):
        return NetworkIoScheduler
    return HddIoScheduler if statistics.median(miss_seconds) > _MIN_SEEK_SECONDS else IoScheduler
