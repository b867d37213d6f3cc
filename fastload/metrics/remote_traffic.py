"""Per-process byte counts of remote reads. Sources update them, and the fetcher reads them."""

import threading

from fastload.system.process_state import ProcessLocal


class RemoteTraffic:
    """Thread-safe counters of the remote bytes that samples used and that were downloaded."""

    def __init__(self) -> None:
        self.used_bytes = 0  # read by samples from remote sources, with or without the disk cache
        self.fetched_bytes = 0  # downloaded over the network
        self._lock = ProcessLocal(threading.Lock)

    def record_bytes(self, used_bytes: int = 0, fetched_bytes: int = 0) -> None:
        with self._lock.get():
            self.used_bytes += used_bytes
            self.fetched_bytes += fetched_bytes


REMOTE_TRAFFIC = RemoteTraffic()
