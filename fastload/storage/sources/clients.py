"""Thread-safe and fork-safe fsspec clients. Each call returns a Future, so that it can time out.

An event loop and its connections do not survive a fork, so each process creates its own clients.
"""

import asyncio
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import urlsplit

from fastload.storage.sources import filesystems
from fastload.storage.sources.urls import StorageUrl
from fastload.system.process_state import register_after_fork
from fastload.system.thread_pool import try_start_thread

_MAX_BLOCKING_CLIENTS = 8
_CLOUD_ENV_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_")
_MIN_BYTES_PER_SECOND = 1e6
# The factor bounds one request's timeout while other requests are completing.
_MAX_TIMEOUT_FACTOR, _POLL_SECONDS = 4, 1.0


def _create_tracked_filesystem(url: StorageUrl) -> Any:
    filesystem = filesystems.create_filesystem(url)
    _live_filesystems[id(filesystem)] = filesystem
    return filesystem


class FsspecClient:
    """Sends requests to one store. Its methods accept any URL in that store."""

    def __init__(self, url: StorageUrl) -> None:
        self.last_response_at = 0.0  # when any request last succeeded
        self.created_at = time.monotonic()
        self.is_invalidated = False  # set after an auth error, since its credentials may have expired
        self._url, self._filesystem = url, _create_tracked_filesystem(url)
        self.is_async = bool(self._filesystem.async_impl)
        self._idle_filesystems: queue.LifoQueue[Any] = queue.LifoQueue()
        self._idle_filesystems.put(self._filesystem)
        self._inflight_bytes: dict[Future[Any], int] = {}
        self._semaphore = threading.Semaphore(_MAX_BLOCKING_CLIENTS)
        self._refreshed_filesystem_ids: set[int] = set()  # file systems that hold no stale listing

    def invalidate_listings(self) -> None:
        """Drops cached listings. Some file systems, such as the Hub's, ignore `use_listings_cache`."""
        self._refreshed_filesystem_ids = set()

    def get_filesystem_path(self, url: StorageUrl) -> str:
        url_segment = next(url_segment for url_segment in url.text.split("::") if "://" in url_segment)
        return str(url) if url.is_http else url.append_path_to(self._filesystem._strip_protocol(url_segment))

    def submit_call(self, method_name: str, *args: Any, **kwargs: Any) -> Future[Any]:
        if self.is_async:
            return self.submit_to_loop(
                lambda filesystem: getattr(filesystem, f"_{method_name}")(*args, **kwargs)
            )
        return self._submit_to_thread(lambda filesystem: getattr(filesystem, method_name)(*args, **kwargs))

    def submit_to_loop(self, coroutine_fn: Callable[[Any], Any]) -> Future[Any]:
        """Runs the coroutine `coroutine_fn(filesystem)` on fsspec's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine_fn(self._filesystem), self._filesystem.loop)

    def _submit_to_thread(self, blocking_fn: Callable[[Any], Any]) -> Future[Any]:
        """Runs `blocking_fn` on a file system of its own, since some, such as SFTP's, are not thread-safe."""
        future: Future[Any] = Future()

        def run_call() -> None:
            with self._semaphore:
                if not future.set_running_or_notify_cancel():
                    return
                try:
                    try:
                        filesystem = self._idle_filesystems.get_nowait()
                    except queue.Empty:
                        filesystem = _create_tracked_filesystem(self._url)
                    if id(filesystem) not in self._refreshed_filesystem_ids:
                        self._refreshed_filesystem_ids.add(id(filesystem))
                        filesystem.invalidate_cache()
                    result = blocking_fn(filesystem)
                except BaseException as error:  # discard the file system: its connection may be broken
                    future.set_exception(error)
                else:
                    self._idle_filesystems.put(filesystem)
                    future.set_result(result)

        if not try_start_thread(run_call, "fastload-request"):
            run_call()  # only the file system's own timeout then applies
        return future

    def wait_for_result(
        self,
        future: Future[Any],
        idle_timeout_seconds: float,
        nbytes: int = 0,
        is_alive: Callable[[], bool] | None = None,
    ) -> Any:
        """Returns the result of `future`, a request for `nbytes` bytes.

        Raises TimeoutError once no request has completed for `idle_timeout_seconds`, unless `is_alive`
        returns True. Requests that share a slow network all complete late, so the bytes in flight extend the
        timeout.
        """
        start, self._inflight_bytes[future] = time.monotonic(), nbytes
        try:
            while not wait([future], min(idle_timeout_seconds, _POLL_SECONDS)).done:
                now = time.monotonic()
                timeout_seconds = (
                    idle_timeout_seconds + sum(self._inflight_bytes.copy().values()) / _MIN_BYTES_PER_SECOND
                )
                if now > min(
                    max(start, self.last_response_at) + timeout_seconds,
                    start + _MAX_TIMEOUT_FACTOR * timeout_seconds,
                ):
                    if is_alive is None or not is_alive():
                        raise TimeoutError(f"no response for {now - start:.0f} s")
                    start = now
            result = future.result()
        finally:
            del self._inflight_bytes[future]
            future.cancel()
        self.last_response_at = time.monotonic()
        return result


_shared_clients: list[tuple[object, FsspecClient]] = []
_clients_by_owner: "weakref.WeakKeyDictionary[object, FsspecClient]" = weakref.WeakKeyDictionary()
_live_filesystems: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# Never garbage-collected, since closing an inherited connection would break it in the parent.
_inherited_objects: list[object] = []
_lock = threading.Lock()


def _reset_after_fork() -> None:
    global _shared_clients, _clients_by_owner, _lock
    _inherited_objects.extend([_shared_clients, *_clients_by_owner.values(), *_live_filesystems.values()])
    _shared_clients, _clients_by_owner, _lock = [], weakref.WeakKeyDictionary(), threading.Lock()
    if fsspec_asyn := sys.modules.get("fsspec.asyn"):  # older releases would keep the parent's dead loop
        fsspec_asyn.reset_lock()


register_after_fork(_reset_after_fork)


def _get_shared_client(url: StorageUrl) -> FsspecClient:
    """Returns the shared client for the store and options of `url`, which bounds the connection count."""
    env_vars = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_ENV_PREFIXES)}
    key = (urlsplit(url.text)[:2], url.query, filesystems.get_user_options(url), env_vars)
    _shared_clients[:] = [
        (client_key, client) for client_key, client in _shared_clients if not client.is_invalidated
    ]
    for client_key, client in _shared_clients:
        if client_key == key:
            client.invalidate_listings()
            return client
    _shared_clients.append((key, client := FsspecClient(url)))
    return client


def get_client(owner: object, url: StorageUrl) -> FsspecClient:
    """Returns the client that `owner` already uses, or else one without stale listings."""
    if (client := _clients_by_owner.get(owner)) and not client.is_invalidated:
        return client
    with _lock:
        if not (client := _clients_by_owner.get(owner)) or client.is_invalidated:
            # A chained URL gets its own client, since an archive's file system reads its member list only
            # once.
            client = _clients_by_owner[owner] = (
                FsspecClient(url) if url.is_chained else _get_shared_client(url)
            )
        return client
