"""Direct signed GET requests to S3, which use a fraction of the CPU time of s3fs and its event loop.

s3fs still resolves the endpoint, the region and the credentials, and is the fallback when a request fails.
"""

import functools
import http.client
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from fastload.storage.sources.filesystems import get_user_options
from fastload.storage.sources.urls import StorageUrl
from fastload.system import fallback
from fastload.system.process_state import ProcessLocal

_SUPPORTED_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name", "use_ssl"}
_ROUTE_TTL_SECONDS = 240.0  # botocore renews credentials at least ten minutes before they expire
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_EXPONENT = 0.25, 10
_PROBE_KEY = "fastload-route-probe"
_CREDENTIAL_SCOPE_PATTERN = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/([^/]*)/([^/]*)/aws4_request")


class BucketRoute(NamedTuple):
    """A bucket's URL and request signer, which a forked worker can use without creating an s3fs client."""

    bucket_url: str
    signer: Any  # None for anonymous access

    def __repr__(self) -> str:
        return f"BucketRoute({self.bucket_url!r})"


class _InterceptedRequest(Exception):
    """Carries a signed request out of botocore, before it is sent."""


def _supports_direct_requests(url: StorageUrl) -> bool:
    """Returns whether `url` is on S3 and uses no option or proxy that only s3fs supports."""
    if url.protocol not in ("s3", "s3a") or url.is_chained or str(url) != url.append_path_to(url.text):
        return False
    options = get_user_options(url)[url.protocol]
    settings = {*options, *(options.get("client_kwargs") or ())} - {"client_kwargs"}
    return settings <= _SUPPORTED_OPTIONS and not urllib.request.getproxies().keys() & {
        "http",
        "https",
        "all",
    }


def _split_bucket_and_key(url: StorageUrl) -> list[str]:
    return url.append_path_to(url.text).partition("://")[2].split("/", 1)


def _intercept_probe_request(request: Any, **_: Any) -> None:
    if request.url.endswith(f"/{_PROBE_KEY}"):
        raise _InterceptedRequest(request)


async def discover_route(filesystem: Any, url: StorageUrl) -> BucketRoute | None:
    """Extracts the route from a request that s3fs signs, which unlike a presigned URL has the region."""
    from botocore.auth import S3SigV4Auth
    from botocore.credentials import Credentials

    client = await filesystem.set_session()
    client.meta.events.register_last("request-created.s3", _intercept_probe_request, unique_id=_PROBE_KEY)
    try:
        await client.get_object(Bucket=_split_bucket_and_key(url)[0], Key=_PROBE_KEY)
    except _InterceptedRequest as intercepted:
        (request,) = intercepted.args
    bucket_url = request.url.removesuffix(_PROBE_KEY)
    if "Authorization" not in request.headers:
        return BucketRoute(bucket_url, None)
    if not (scope := _CREDENTIAL_SCOPE_PATTERN.match(request.headers["Authorization"])):
        return None
    credentials = filesystem.key, filesystem.secret, filesystem.token
    if not filesystem.key:
        credentials = (await (await filesystem.session.get_credentials()).get_frozen_credentials())[:3]
    return BucketRoute(
        bucket_url, S3SigV4Auth(Credentials(*credentials), service_name=scope[2], region_name=scope[1])
    )


class RouteCacheEntry(NamedTuple):
    """A route, or None if there is none, and the time at which it must be discovered again."""

    route: BucketRoute | None
    expires_at: float


class RouteCache:
    """Caches a bucket's route. After a failure it is discovered again, with exponential backoff."""

    def __init__(self, url: StorageUrl) -> None:
        self._url, self._entry, self._failure_count = url, RouteCacheEntry(None, 0.0), 0

    def get_entry(self, discover_fn: Callable[[], BucketRoute | None]) -> RouteCacheEntry:
        if (route_entry := self._entry).expires_at <= time.monotonic():
            try:
                route = discover_fn() if _supports_direct_requests(self._url) else None
                self._entry = RouteCacheEntry(route, time.monotonic() + _ROUTE_TTL_SECONDS)
            except Exception as error:  # only its type is logged, since its text may hold credentials
                fallback.logger.debug("Found no route to %s: %s", self._url, type(error).__name__)
                # Keep the previous route, whose credentials may still be valid.
                self.record_failure(route_entry, fallback_route=route_entry.route)
        return self._entry

    def record_success(self) -> None:
        self._failure_count = 0

    def record_failure(self, route_entry: RouteCacheEntry, fallback_route: BucketRoute | None = None) -> None:
        if route_entry is self._entry:  # requests that fail together count once
            backoff_seconds = _INITIAL_BACKOFF_SECONDS * (
                2 ** min(self._failure_count, _MAX_BACKOFF_EXPONENT) - 1
            )
            self._entry, self._failure_count = (
                RouteCacheEntry(fallback_route, time.monotonic() + backoff_seconds),
                self._failure_count + 1,
            )


# Keyed by scheme and host. It is process-local, since a connection does not survive a fork.
_idle_connections = ProcessLocal[dict[tuple[str, str], list[http.client.HTTPConnection]]](dict)


@functools.cache
def _get_ssl_context(ca_bundle_path: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_bundle_path)


def _open_connection(server: SplitResult, timeout_seconds: float) -> http.client.HTTPConnection:
    if server.scheme == "http":
        return http.client.HTTPConnection(server.netloc, timeout=timeout_seconds)
    context = _get_ssl_context(os.environ.get("AWS_CA_BUNDLE") or None)
    return http.client.HTTPSConnection(server.netloc, timeout=timeout_seconds, context=context)


def get_object_range(
    route: BucketRoute, url: StorageUrl, start: int, end: int, timeout_seconds: float
) -> tuple[bytes, str]:
    """Returns bytes [`start`, `end`) and the ETag. Raises TimeoutError after `timeout_seconds` idle."""
    from botocore.awsrequest import AWSRequest

    server, key = urlsplit(route.bucket_url), quote(_split_bucket_and_key(url)[1], safe="/~")
    request = AWSRequest("GET", route.bucket_url + key, {"Host": server.netloc})
    if route.signer:
        route.signer.add_auth(request)
    headers = {**dict(request.headers.raw_items()), "Range": f"bytes={start}-{end - 1}"}
    idle_connections = _idle_connections.get().setdefault((server.scheme, server.netloc), [])
    while True:
        try:
            connection, is_new = idle_connections.pop(), False
        except IndexError:
            connection, is_new = _open_connection(server, timeout_seconds), True
        try:
            connection.request("GET", server.path + key, headers=headers)
            response = connection.getresponse()
            # Status 200 means that the server ignored the range, so the body starts at byte 0.
            is_range = response.status == 206 or (response.status == 200 and start == 0)
            if not is_range or (response.length or 0) > end - start:
                raise OSError(f"status {response.status}, with {response.length} bytes")
            data = response.read()
        except BaseException as error:
            connection.close()
            if is_new or not isinstance(error, ConnectionError | ssl.SSLEOFError):
                raise
            continue  # the server had closed it while it was idle
        idle_connections.append(connection)
        return data, response.headers.get("ETag", "").strip('"')
