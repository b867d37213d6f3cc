"""Creates the fsspec file system for a URL.

`storage_options` take precedence over fsspec's configuration, and that over fastload's defaults.
"""

import base64
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from fastload.storage.sources.urls import StorageUrl, parse_protocols

_MAX_POOL_CONNECTIONS = 64
_GRPC_ENV_VAR = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"  # defined by gcsfs
_MAX_TIMEOUT_SECONDS = 24 * 86_400  # poll() takes its timeout in milliseconds, as a 32-bit integer
_grpc_pids: set[int] = set()  # the processes that use gRPC; a forked child inherits the set


def get_user_options(url: StorageUrl) -> dict[str, dict[str, Any]]:
    """Returns `storage_options` merged with fsspec's configuration, for each protocol in `url`."""
    import fsspec

    url_options = url.options if url.is_chained else {url.protocol: url.options}
    return {
        protocol: fsspec.config.apply_config(
            fsspec.get_filesystem_class(protocol), url_options.get(protocol, {})
        )
        for protocol in parse_protocols(url.text)
    }


def _apply_default_options(protocol: str, user_options: Mapping[str, Any]) -> dict[str, Any]:
    options = {"use_listings_cache": False, **user_options, "skip_instance_cache": True}
    if protocol in ("s3", "s3a"):
        pool = {"max_pool_connections": _MAX_POOL_CONNECTIONS}
        options["config_kwargs"] = {**pool, **(user_options.get("config_kwargs") or {})}
    if protocol in ("http", "https"):
        options["headers"] = {"Accept-Encoding": "identity", **(user_options.get("headers") or {})}
    return options


def _strip_exc_info(record: logging.LogRecord) -> bool:
    """Strips the exception from a log record, since aiohttp's errors quote the query."""
    record.exc_info = None
    return True


def _add_http_credentials(url: StorageUrl, options: dict[str, Any]) -> None:
    """Moves the login and the query of `url` to `options`, since fsspec logs the URL."""
    parts = urlsplit(url.text)
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        options["headers"]["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    if url.query:
        query, user_params = parse_qsl(url.query, keep_blank_values=True), dict(options.get("params") or {})
        options["params"] = [*query, *(pair for pair in user_params.items() if pair[0] not in dict(query))]
        logging.getLogger("fsspec.http").addFilter(_strip_exc_info)


def _get_http_only_gcs_class(url: StorageUrl) -> Any:
    """Returns gcsfs's HTTP-only class if it should replace the gRPC one for `url`, otherwise None.

    gRPC may hang in a process that was forked after its first use, so that case raises NotImplementedError.
    """
    import fsspec

    classes = [fsspec.get_filesystem_class(protocol) for protocol in parse_protocols(url.text)]
    modules = {base.__module__: base for cls in classes for base in cls.__mro__}
    if "gcsfs.extended_gcsfs" not in modules:
        return None
    is_grpc_requested = os.environ.get(_GRPC_ENV_VAR, "").lower() in ("true", "1")
    if classes[0].__module__ == "gcsfs.extended_gcsfs" and not is_grpc_requested:
        return modules["gcsfs.core"]
    if _grpc_pids - {os.getpid()}:
        raise NotImplementedError(
            "gcsfs uses gRPC, which does not survive a fork. Give the loader "
            f'multiprocessing_context="spawn", or set {_GRPC_ENV_VAR}=false unless the bucket is zonal.'
        )
    _grpc_pids.add(os.getpid())
    return None


def _clamp_hub_timeouts() -> None:
    """Lowers huggingface_hub's timeouts to `_MAX_TIMEOUT_SECONDS`. It has no option for them.

    With a larger value in their environment variables, each of its connections raises OverflowError.
    """
    constants = sys.modules.get("huggingface_hub.constants")
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if getattr(constants, name, 0) > _MAX_TIMEOUT_SECONDS:
            setattr(constants, name, _MAX_TIMEOUT_SECONDS)


def create_filesystem(url: StorageUrl) -> Any:
    """Creates an uncached file system for `url`, which resolves its credentials again."""
    import fsspec

    options_by_protocol = {
        protocol: _apply_default_options(protocol, user_options)
        for protocol, user_options in get_user_options(url).items()
    }
    if "hf" in options_by_protocol:
        _clamp_hub_timeouts()
    options = dict(options_by_protocol[url.protocol])
    if parse_protocols(url.text).count(url.protocol) == 1:
        del options_by_protocol[url.protocol]
    if url.is_http:
        _add_http_credentials(url, options)
    if http_only_cls := _get_http_only_gcs_class(url):
        return http_only_cls(**options)
    return fsspec.core.url_to_fs(str(url) if url.is_http else url.text, **options, **options_by_protocol)[0]
