"""A directory in an fsspec store. Transient errors are retried, and the rest become one user-facing error."""

import itertools
import math
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

from fastload.storage.sources import index_pages, retry, s3
from fastload.storage.sources.clients import FsspecClient, get_client
from fastload.storage.sources.key_normalization import IRREGULAR_PATH_COMPONENTS, FsspecInfo, KeyNormalizer
from fastload.storage.sources.urls import StorageUrl
from fastload.system import fallback

UNFINISHED_SUFFIX = ".unfinished"
_RETRY_TIMEOUT_SECONDS = 45.0  # no attempt starts after this time
_MAX_ATTEMPTS, _INITIAL_BACKOFF_SECONDS, _INITIAL_READ_TIMEOUT_SECONDS = 8, 0.1, 8.0
_MAX_AUTH_ATTEMPTS, _MAX_BACKOFF_EXPONENT = 20, 6
_MAX_CALL_SECONDS = 3600.0
# For S3 uploads. s3fs holds ten parts in memory at once.
_UPLOAD_PART_BYTES, _MAX_UPLOAD_PARTS = 8 << 20, 10_000
_CONTENT_HASH_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "Digest", "blob_id", "xet_hash", "CRC")
_TIMESTAMP_KEYS = ("LastModified", "Last-Modified", "last_modified", "updated", "mtime", "modify", "created")
_jitter_rng = random.SystemRandom()  # must not consume the dataset's global random numbers


RequestFn = Callable[[FsspecClient, str], Future[Any]]  # starts a request for a path


class ObjectStat(NamedTuple):
    """The metadata of an object or directory in a store."""

    size: int | None
    version: str  # changes when the object is replaced; empty if the store reports none
    is_directory: bool


def _parse_stat(info: FsspecInfo) -> ObjectStat:
    version = next((str(info[key]) for key in (*_CONTENT_HASH_KEYS, *_TIMESTAMP_KEYS) if info.get(key)), "")
    return ObjectStat(info.get("size"), version.strip('"'), info.get("type") == "directory")


def _request_info(client: FsspecClient, path: str) -> Future[Any]:
    return client.submit_call("info", path)


class ObjectStore:
    """Reads and writes objects by name relative to `url` ("" is `url`). It is picklable and fork-safe."""

    def __init__(self, url: StorageUrl, readable_name: str | None = None) -> None:
        """`readable_name` is an object that is known to have been read successfully."""
        self.url = url
        # The first name for which each action succeeded. Probing it again detects expired credentials.
        self._authorized_names = {} if readable_name is None else {"read": readable_name}
        self._route_cache, self._key_normalizer = s3.RouteCache(url), KeyNormalizer(str(url))

    def __reduce__(self) -> Any:
        return (
            ObjectStore,
            (self.url,),
            {"_key_normalizer": self._key_normalizer, "_authorized_names": self._authorized_names},
        )

    def stat_object(self, name: str) -> ObjectStat:
        return _parse_stat(self._run_request(name, _request_info))

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Returns exactly the bytes [`start`, `end`) of `name`, or raises."""

        def validate_length(data: bytes) -> None:
            if len(data) > end - start:
                raise NotImplementedError("the server does not support requests for a range of bytes")
            if len(data) < end - start:
                raise retry.ShortReadError(
                    f"got {len(data)} of {end - start} bytes; it may have been replaced"
                )

        def submit_request(client: FsspecClient, path: str) -> Future[Any]:
            return self._request_range(client, path, start, end)

        if start >= end:
            return b""
        size = end - start
        return self._read_direct_or_fsspec(
            name,
            start,
            end,
            size,
            lambda: self._run_request(name, submit_request, validate_length, nbytes=size),
        )[0]

    def read_object(self, name: str, expected_size: int | None = None) -> tuple[bytes, str]:
        """Returns an object's bytes and version ("" if unknown). `expected_size` avoids a stat request."""
        stat = self.stat_object(name) if expected_size is None else ObjectStat(expected_size, "", False)

        def submit_request(client: FsspecClient, path: str) -> Future[Any]:
            if not stat.size:
                return client.submit_call("cat_file", path)
            return self._request_range(client, path, 0, stat.size + 1)

        def validate_length(data: bytes) -> None:
            nonlocal stat
            if stat.size is not None and len(data) != stat.size:
                stat = self.stat_object(name)
                raise retry.ShortReadError(f"got {len(data)} of {stat.size} bytes")

        # Requesting one extra byte detects an object that has grown.
        expected_size = stat.size or 0
        data, version = self._read_direct_or_fsspec(
            name,
            0,
            expected_size + 1,
            expected_size,
            lambda: self._run_request(name, submit_request, validate_length, nbytes=expected_size),
        )
        return data, version or stat.version

    def list_directory(self, name: str) -> dict[str, ObjectStat]:
        """Lists the direct children of directory `name`, by the names that a local copy would have."""
        if self.url.is_http:
            links = self._run_request(name, self._request_listing, action="listed")
            return {entry: ObjectStat(None, "", is_directory) for entry, is_directory in links.items()}
        return {entry: _parse_stat(info) for entry, info in self._list_entries(name).items()}

    def download_over_http(self, name: str, file: IO[bytes]) -> None:
        """Downloads `name` into `file` with one GET without a Range header, which every server supports."""

        def submit_request(client: FsspecClient, path: str) -> Future[Any]:
            from aiohttp import ClientTimeout

            file.seek(0)
            file.truncate()
            timeout = ClientTimeout(sock_connect=_RETRY_TIMEOUT_SECONDS, sock_read=_RETRY_TIMEOUT_SECONDS)

            def download_file(filesystem: Any) -> Any:
                has_user_timeout = "timeout" in {**filesystem.kwargs, **filesystem.client_kwargs}
                return filesystem._get_file(path, file, **({} if has_user_timeout else {"timeout": timeout}))

            return client.submit_to_loop(download_file)

        self._run_request(name, submit_request, is_alive=lambda: True)  # aiohttp applies the idle timeout

    def upload_file(self, local_path: str, name: str) -> None:
        """Uploads `local_path` to `name` atomically."""
        upload_options = {}
        if self.url.protocol in ("s3", "s3a"):
            upload_options["chunksize"] = max(
                _UPLOAD_PART_BYTES, -(-os.path.getsize(local_path) // _MAX_UPLOAD_PARTS)
            )

        def submit_request(client: FsspecClient, path: str) -> Future[Any]:
            return client.submit_call("put_file", local_path, path, **upload_options)

        if self._get_connected_client().is_async:  # an object store, where every upload is atomic
            self._run_long_request(name, submit_request, "written")
            return
        temp_name = name + UNFINISHED_SUFFIX
        self._make_parent_directory(name)
        self._run_long_request(temp_name, submit_request, "written")
        source = self._get_connected_client().get_filesystem_path(self.url.join_path(temp_name))
        self._run_request(name, lambda client, path: client.submit_call("mv", source, path), action="written")

    def write_object(self, name: str, data: bytes) -> None:
        self._make_parent_directory(name)
        self._run_request(
            name, lambda client, path: client.submit_call("pipe_file", path, data), action="written"
        )

    def delete_object(self, name: str) -> None:
        self._run_request(name, lambda client, path: client.submit_call("rm_file", path), action="deleted")

    def get_route_entry(self) -> s3.RouteCacheEntry:
        """Returns the route for direct S3 requests. Workers that are forked afterwards inherit it."""

        def discover_route() -> Any:
            client = get_client(self, self.url)
            future = client.submit_to_loop(lambda filesystem: s3.discover_route(filesystem, self.url))
            return client.wait_for_result(future, _INITIAL_READ_TIMEOUT_SECONDS)

        return self._route_cache.get_entry(discover_route)

    def get_object_url(self, name: str) -> StorageUrl:
        """Returns the URL of a listed `name`, which differs from `url.join_path` for a key with `//`."""
        return self.url.join_path(self._key_normalizer.keys_by_name.get(name, name))

    def _request_range(self, client: FsspecClient, path: str, start: int, end: int) -> Future[Any]:
        # The Hub's file system would otherwise read 5 MB beyond `end`.
        options = {"cache_type": "none"} if self.url.protocol == "hf" else {}
        return client.submit_call("cat_file", path, start=start, end=end, **options)

    def _request_listing(self, client: FsspecClient, path: str) -> Future[Any]:
        if self.url.is_http:
            return client.submit_to_loop(lambda filesystem: index_pages.list_http_directory(filesystem, path))
        return client.submit_call("ls", path, detail=True)

    def _read_direct_or_fsspec(
        self, name: str, start: int, end: int, expected_size: int, read_with_fsspec: Callable[[], Any]
    ) -> tuple[bytes, str]:
        if not expected_size or not (route := (route_entry := self.get_route_entry()).route):
            return bytes(read_with_fsspec()), ""
        try:
            data, version = s3.get_object_range(
                route, self.get_object_url(name), start, end, _INITIAL_READ_TIMEOUT_SECONDS
            )
            if len(data) == expected_size:
                self._route_cache.record_success()
                self._authorized_names.setdefault("read", name)
                return data, version
        except Exception as error:
            fallback.logger.debug("A direct request to %s failed: %s", self.url, type(error).__name__)
        time.sleep(_INITIAL_BACKOFF_SECONDS * _jitter_rng.random())
        data = bytes(read_with_fsspec())
        # Discover the route again: s3fs may have found another region or new credentials.
        self._route_cache.record_failure(route_entry)
        return data, ""

    def _list_entries(self, name: str) -> dict[str, FsspecInfo]:
        try:
            infos = self._run_long_request(name, self._request_listing, "listed")
        except FileNotFoundError:
            self._authorized_names.setdefault("listed", name)
            if name not in self._key_normalizer.entries_by_directory:
                raise
            infos = []
        client, entries, has_irregular_keys = self._get_connected_client(), dict[str, FsspecInfo](), False
        directory_path = client.get_filesystem_path(self.url.join_path(name)).strip("/")
        for info in infos:
            path, is_directory = str(info["name"]).strip("/"), _parse_stat(info).is_directory
            parent, _, entry = path.rpartition("/")
            if path == directory_path or (parent == directory_path and entry in IRREGULAR_PATH_COMPONENTS):
                has_irregular_keys |= is_directory
            # An object may be a directory marker.
            elif parent == directory_path and (is_directory or entry not in entries):
                entries[entry] = info
        if has_irregular_keys and client.is_async:  # `ls` cannot list a directory with an empty name
            descendants = self._run_long_request(
                name, lambda client, path: client.submit_call("find", path, detail=True), "listed"
            )
            for path, info in descendants.items():
                relative_path = path.removeprefix(f"{directory_path}/")
                if relative_path and relative_path.partition("/")[0] in IRREGULAR_PATH_COMPONENTS:
                    self._key_normalizer.add_key(f"{name}/{relative_path}" if name else relative_path, info)
        return self._key_normalizer.merge_entries(name, entries)

    def _make_parent_directory(self, name: str) -> None:
        # In an object store, `makedirs` would create a missing bucket.
        if not self._get_connected_client().is_async:
            directory = name.rpartition("/")[0]
            self._run_request(
                directory, lambda client, path: client.submit_call("makedirs", path, True), action="written"
            )

    def _get_connected_client(self) -> FsspecClient:
        client: FsspecClient = self._call_with_retries(self.url, "opened", lambda client, _: client)
        return client

    def _run_long_request(self, name: str, request_fn: RequestFn, action: str) -> Any:
        """Runs a call that makes many requests and reports no progress until it completes.

        The client library applies a timeout to each request, so the call may run for as long as the store
        responds to probes, up to `_MAX_CALL_SECONDS`.
        """
        deadline = time.monotonic() + _MAX_CALL_SECONDS

        def is_alive() -> bool:
            if time.monotonic() >= deadline:
                return False
            error = self._probe_once("index", _request_info)
            return error is None or retry.get_permanent_error_type(error) is not None

        return self._run_request(name, request_fn, action=action, is_alive=is_alive)

    def _run_request(
        self,
        name: str,
        request_fn: RequestFn,
        validate_result: Callable[[Any], None] | None = None,
        action: str = "read",
        nbytes: int = 0,
        is_alive: Callable[[], bool] | None = None,
    ) -> Any:
        def attempt_request(client: FsspecClient, timeout_seconds: float) -> Any:
            result = client.wait_for_result(
                request_fn(client, client.get_filesystem_path(url)), timeout_seconds, nbytes, is_alive
            )
            self._authorized_names.setdefault(action, name)
            if validate_result:
                validate_result(result)
            return result

        url = self.get_object_url(name)
        return self._call_with_retries(url, action, attempt_request)

    def _call_with_retries(
        self, url: StorageUrl, action: str, attempt_fn: Callable[[FsspecClient, float], Any]
    ) -> Any:
        """Retries `attempt_fn` on transient errors. After an auth error, credentials are resolved again."""
        start, timeout_seconds, last_backoff_at = time.monotonic(), _INITIAL_READ_TIMEOUT_SECONDS, math.inf
        has_extra_attempt = bool(self._authorized_names)
        for attempt_count in itertools.count(1):
            client = None
            try:
                return attempt_fn(client := get_client(self, self.url), timeout_seconds)
            except Exception as error:
                user_error, is_auth_error = (
                    retry.create_user_error(url, error, action, attempt_count),
                    retry.is_auth_error(error),
                )
                should_retry = attempt_count < _MAX_ATTEMPTS and not retry.get_permanent_error_type(error)
                timeout_seconds *= 2 if type(error) is TimeoutError else 1
            if is_auth_error:
                if client:
                    # A newer client has just been recreated by another thread.
                    client.is_invalidated |= client.created_at < last_backoff_at
                    has_extra_attempt |= client.created_at < start
                has_expired = self._has_expired_credentials()
                should_retry = (has_expired or has_extra_attempt) and attempt_count < _MAX_AUTH_ATTEMPTS
                # They may be renewed between an attempt and the probe that follows it.
                has_extra_attempt = has_expired
            backoff_seconds = (
                _INITIAL_BACKOFF_SECONDS
                * 2 ** min(attempt_count - 1, _MAX_BACKOFF_EXPONENT)
                * _jitter_rng.uniform(0.5, 1)
            )
            if not should_retry or time.monotonic() + backoff_seconds > start + _RETRY_TIMEOUT_SECONDS:
                break
            fallback.logger.debug("Trying again: %s", user_error)
            last_backoff_at = time.monotonic()
            time.sleep(backoff_seconds)
        raise user_error  # outside the except block, so it is not chained to the original error

    def _has_expired_credentials(self) -> bool:
        """Returns whether a previously authorized request is now denied, as when credentials expire."""
        for action, request_fn in (("read", _request_info), ("listed", self._request_listing)):
            if action in self._authorized_names:
                error = self._probe_once(self._authorized_names[action], request_fn)
                return error is not None and retry.is_auth_error(error)
        return False

    def _probe_once(self, name: str, request_fn: RequestFn) -> Exception | None:
        """Sends one request without retries, and returns its error or None."""
        try:
            client = get_client(self, self.url)
            client.wait_for_result(
                request_fn(client, client.get_filesystem_path(self.get_object_url(name))),
                _INITIAL_READ_TIMEOUT_SECONDS,
            )
        except Exception as error:
            fallback.logger.debug("A probe of %s failed: %s", self.url, type(error).__name__)
            return error
        return None
