"""Memoizes calls to any decoder in the decode cache.

The first call on a file runs eagerly, and stores a marker if it was slow. The second decodes exactly the
bytes that were hashed, and stores the value. Later calls hash the bytes and load the value.

A marker is keyed by the file's path, which needs no read, and only decides whether to do a lookup. Values are
keyed by content alone. Entries are never evicted, so each stored version of a rewritten file doubles the
number of unchanged reads that the next version needs.
"""

import abc
import struct
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fastload.cache import serialization
from fastload.cache.store import DecodeCache, compute_key, estimate_read_seconds
from fastload.cache.warning_capture import WarningDetector
from fastload.fetch_context import ExponentialBackoff
from fastload.metrics.counters import FetchCounters
from fastload.system import fallback

_MARKER_STRUCT = struct.Struct("<q?B16sq")
_MIN_SPEEDUP = 2  # a decode must take this many times as long as a cache hit
_BACKOFF_AFTER_FAST_CALLS, _MAX_BACKOFF_CALLS = 32, 256


class _FileMarker(NamedTuple):
    """What earlier calls found out about one file."""

    nbytes: int  # the approximate size of its value
    is_rejected: bool = False
    version_count: int = 0  # of versions that have an entry
    pending_key: bytes = b""  # the key of the last version that had no entry
    pending_read_count: int = 0  # consecutive reads of that version

    def to_bytes(self) -> bytes:
        return _MARKER_STRUCT.pack(*self)


class CacheableCall(abc.ABC):
    """One call to a decoder, whose result depends only on the encoded bytes and on `arguments`."""

    decoder_name: str
    arguments = ""
    source_key: bytes  # the file's path if it has one, and otherwise its bytes

    @abc.abstractmethod
    def run_eagerly(self) -> Any:
        """Runs the user's original call."""

    @abc.abstractmethod
    def estimate_sizes(self, result: Any) -> tuple[int, int] | None:
        """Returns the approximate input and output sizes in bytes, or None if `result` is not cacheable."""

    @abc.abstractmethod
    def read_bytes(self) -> bytes:
        """Returns the encoded bytes, without modifying the user's objects."""

    def open_input(self, data: bytes) -> AbstractContextManager[Any]:
        """Returns a context manager that wraps `data` as the argument of `decode_input`."""
        return nullcontext(data)

    @abc.abstractmethod
    def decode_input(self, decoder_input: Any) -> object:
        """Returns the value to cache, without modifying the user's objects. It may raise."""

    def build_result(self, value: Any) -> Any:
        """Returns the call's result for the cached `value`, and applies the call's side effects."""
        return value


class DecodeMemoizer:
    """Looks up decoder calls in a cache. It backs off from a decoder whose calls are too fast to cache."""

    def __init__(self, cache: DecodeCache) -> None:
        self._cache = cache
        self._fast_call_counts: defaultdict[str, int] = defaultdict(int)  # since the last slow call
        self._backoffs: defaultdict[str, ExponentialBackoff] = defaultdict(
            lambda: ExponentialBackoff(_MAX_BACKOFF_CALLS)
        )

    def should_memoize(self, decoder_name: str) -> bool:
        """Returns whether this call to `decoder_name` should go through `run_call`."""
        return not self._cache.is_inactive and self._backoffs[decoder_name].should_attempt()

    def run_call(self, call: CacheableCall, counters: FetchCounters) -> tuple[Any, bool]:
        """Returns the result of `call`, and whether caching its file is profitable."""
        call_signature = f"{call.decoder_name} {call.arguments}".encode()
        marker_key = compute_key(call.source_key, call_signature, b"mark")
        if (marker_bytes := self._cache.get_marker(marker_key)) is None:
            result, is_profitable = self._run_first_call(call, marker_key)
            counters.decode_cache_misses += is_profitable
        else:
            marker = _FileMarker(*_MARKER_STRUCT.unpack_from(marker_bytes))
            value, is_profitable = None, not marker.is_rejected
            counters.decode_cache_misses += is_profitable
            if is_profitable and (marker.version_count or self._cache.has_space(marker.nbytes)):
                value, new_marker = self._load_or_store(call, call_signature, marker, counters)
                if new_marker != marker:
                    self._cache.set_marker(marker_key, new_marker.to_bytes())
            result = call.run_eagerly() if value is None else call.build_result(value)
        self._update_backoff(call.decoder_name, is_profitable)
        return result, is_profitable

    def _run_first_call(self, call: CacheableCall, marker_key: bytes) -> tuple[Any, bool]:
        start_time = time.thread_time()
        result = call.run_eagerly()
        seconds, sizes = time.thread_time() - start_time, None
        with fallback.suppress_and_log(f"estimating the sizes of a call to {call.decoder_name}"):
            sizes = call.estimate_sizes(result)
        if sizes is None or seconds < _MIN_SPEEDUP * sum(map(estimate_read_seconds, sizes)):
            return result, False
        self._cache.mark_seen(marker_key, sizes[1], _FileMarker(sizes[1]).to_bytes())
        return result, True

    def _load_or_store(
        self, call: CacheableCall, call_signature: bytes, marker: _FileMarker, counters: FetchCounters
    ) -> tuple[object, _FileMarker]:
        """Returns the value and the updated `marker`. If the value is None, `call` must run eagerly."""
        value = None
        with fallback.suppress_and_log(f"caching the result of {call.decoder_name}"):
            key = compute_key(data := call.read_bytes(), call_signature)
            if entry := self._cache.find_entry(key):
                value = serialization.load_value(self._cache, entry)
                counters.decode_cache_hits += value is not None
                counters.decode_cache_misses -= value is not None
                return value, marker if marker.version_count else marker._replace(version_count=1)
            read_count = marker.pending_read_count + 1 if key == marker.pending_key else 1
            marker = marker._replace(pending_key=key, pending_read_count=read_count)
            if read_count < 1 << marker.version_count or not self._cache.has_space(marker.nbytes):
                return None, marker
            with call.open_input(data) as decoder_input, WarningDetector() as detector:
                start_time = time.thread_time()
                value, seconds = call.decode_input(decoder_input), time.thread_time() - start_time
            if (
                value is not None
                and not detector.has_warned
                and serialization.store_value(self._cache, key, value, seconds)
            ):
                counters.decode_cache_stores += 1
                return value, marker._replace(version_count=marker.version_count + 1)
        return value, marker._replace(is_rejected=True)

    def _update_backoff(self, decoder_name: str, is_profitable: bool) -> None:
        self._fast_call_counts[decoder_name] = (
            0 if is_profitable else self._fast_call_counts[decoder_name] + 1
        )
        if is_profitable:
            self._backoffs[decoder_name].reset()
        elif self._fast_call_counts[decoder_name] >= _BACKOFF_AFTER_FAST_CALLS:
            self._backoffs[decoder_name].increase_delay()
