"""A registry of the reads that were started before a sample requested them.

A read that is missing or never consumed affects only performance.
"""

import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from fastload.system.process_state import register_after_fork
from fastload.system.thread_pool import ThreadPool


class ReadRequest(NamedTuple):
    """A read that can be started early. Its consumer looks up the result by `key`."""

    key: Hashable
    read_fn: Callable[[], Any]


class HighLatencySource(Protocol):
    """Storage on which each read is a network round trip."""

    def create_read_request(self, name: str, offset: int, length: int | None) -> ReadRequest | None:
        """Returns the request for one of a dataset's byte ranges, or None if that range is cached."""


class SourceName(str):
    """A path or URL, as returned by `byte_ranges`, that also references its `source`."""

    source: HighLatencySource

    @classmethod
    def from_source(cls, name: str, source: HighLatencySource) -> "SourceName":
        source_name = cls(name)
        source_name.source = source
        return source_name

    def __reduce__(self) -> Any:
        return str, (str(self),)


# While this is empty, no dataset needs to be inspected for such sources.
high_latency_sources: "weakref.WeakSet[HighLatencySource]" = weakref.WeakSet()
_inflight_reads: dict[Hashable, Future[Any]] = {}
register_after_fork(_inflight_reads.clear)


def is_started(key: Hashable) -> bool:
    return key in _inflight_reads


def pop_read(key: Hashable) -> Future[Any] | None:
    return _inflight_reads.pop(key, None)


def start_read(request: ReadRequest, thread_pool: ThreadPool) -> bool:
    """Submits `request`. Returns False if it has already been started, or no thread is available."""
    if request.key in _inflight_reads or not (future := thread_pool.try_submit(request.read_fn)):
        return False
    _inflight_reads[request.key] = future
    return True


def cancel_read(key: Hashable) -> bool:
    """Cancels the read with `key`. Returns False if it has already been consumed."""
    if future := pop_read(key):
        future.cancel()
    return future is not None
