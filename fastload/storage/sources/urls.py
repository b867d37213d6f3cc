"""Distinguishes URLs from paths, and keeps a URL's credentials out of all messages and stored data."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

_URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_COLLAPSED_URL_PATTERN = re.compile(r"(s3a?|gc?s|az|abfss?|https?|hf|oss|sftp):/(?=[^/])")  # by pathlib
_LOCAL_URL_PATTERN = re.compile(r"(file|local)://(localhost(?=/))?")
# Matches a password that contains an unescaped slash.
_MALFORMED_USERINFO_PATTERN = re.compile(r"://[^/:@\[]*:(?!\d*/|/)[^@]*/[^@]*@")
_USERINFO_PATTERN = re.compile(r"(?<=://)[^/]*:[^/]*@|(?<=http://)[^/]*@|(?<=https://)[^/]*@")
_QUERY_PATTERN = re.compile(r"\?[\w.%-]+=.*")  # in an object's key, a lone "?" is part of the name
# The options that are not secret.
_ENDPOINT_OPTION_NAMES = ("endpoint_url", "region_name", "host", "account_name", "project")
_SECRET_ENV_VAR_PATTERN = re.compile(
    r"(AWS|AZURE|GOOGLE|HF|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION).*"
)
_MIN_SECRET_LENGTH = 4


def _iter_string_options(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yields (key, string) for each string in the nested options `value`."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_string_options(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_string_options(item, name)


def parse_protocols(url_text: str) -> list[str]:
    """Returns the protocol of each link in a chain such as `zip://train::s3://bucket/all.zip`."""
    links = [link.lower().partition("://") for link in url_text.split("::")]
    return [scheme if separator or scheme.isalnum() else "file" for scheme, separator, _ in links]


def _strip_credentials(url_text: str) -> str:
    url_text = _USERINFO_PATTERN.sub("", url_text)
    return (
        url_text.partition("?")[0]
        if url_text.lower().startswith("http")
        else _QUERY_PATTERN.sub("", url_text)
    )


@dataclass(frozen=True, repr=False)
class StorageUrl:
    """A location in a store. `str()` is safe to show; `text`, `query` and `options` may hold secrets."""

    text: str
    query: str = ""  # of an HTTP URL; sent with every request under that URL
    # fsspec options, keyed by protocol if the URL is chained
    options: Mapping[str, Any] = field(default_factory=dict)
    relative_path: str = ""  # relative to `text`; stored separately, since it may contain "::" or "?"

    def __str__(self) -> str:
        links = [_strip_credentials(link) for link in self.text.split("::")]
        first_index = next(index for index, link in enumerate(links) if "://" in link)
        links[first_index] = self.append_path_to(links[first_index])
        return "::".join(links)

    __repr__ = __str__

    @property
    def protocol(self) -> str:
        return re.split("::|://", self.text)[0].lower()

    @property
    def is_chained(self) -> bool:
        return "::" in self.text

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def unique_id(self) -> str:
        """An identifier that distinguishes objects with the same path at different endpoints."""
        settings = sorted(
            pair for pair in _iter_string_options(self.options) if pair[0] in _ENDPOINT_OPTION_NAMES
        )
        return f"{self} {settings}"

    @property
    def parent(self) -> "StorageUrl":
        if self.relative_path:
            return replace(self, relative_path=self.relative_path.rpartition("/")[0])
        first_link, separator, other_links = self.text.partition("::")
        directory = first_link.rpartition("/")[0]
        slash = "/" if directory.endswith(":/") else ""
        return replace(self, text=directory + slash + separator + other_links)

    def join_path(self, relative_path: str) -> "StorageUrl":
        return replace(self, relative_path="/".join(filter(None, [self.relative_path, relative_path])))

    def append_path_to(self, base_url: str) -> str:
        """Appends `relative_path` to `base_url`, which is some form of `text`."""
        name = quote(self.relative_path, errors="surrogateescape") if self.is_http else self.relative_path
        return base_url + name if base_url.endswith("/") or not (base_url and name) else f"{base_url}/{name}"

    def redact_credentials(self, message: str) -> str:
        """Removes credentials from `message`, since libraries and servers include them in errors."""
        secrets = {
            value for name, value in _iter_string_options(self.options) if name not in _ENDPOINT_OPTION_NAMES
        }
        secrets |= {value for name, value in os.environ.items() if _SECRET_ENV_VAR_PATTERN.fullmatch(name)}
        secrets |= {
            part for login in _USERINFO_PATTERN.findall(self.text) for part in login[:-1].split(":", 1)
        }
        secrets |= {pair.partition("=")[2] for pair in self.query.split("&")}
        message = re.sub(r"(://[^\s'\"?]*)\?[^\s'\"]*", r"\1", _USERINFO_PATTERN.sub("", message))
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                message = message.replace(secret, "***")
        return message


def _get_filesystem_name(protocol: str) -> str | None:
    """Returns a name that a protocol shares with its aliases, as s3 does with s3a. None if it is unknown."""
    from fsspec.registry import known_implementations, registry

    implementation = known_implementations.get("abfs" if protocol == "abfss" else protocol)
    return (
        str(implementation["class"])
        if implementation
        else repr(registry[protocol])
        if protocol in registry
        else None
    )


def _select_storage_options(url: StorageUrl, options: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the `options` for `url`. They may be keyed by protocol, as for a source and a destination."""
    protocol_options = {
        key: value
        for key, value in options.items()
        if isinstance(value, Mapping) and _get_filesystem_name(key)
    }
    selected = {}
    for protocol in parse_protocols(url.text):
        aliases = (
            value
            for key, value in protocol_options.items()
            if _get_filesystem_name(key) == _get_filesystem_name(protocol)
        )
        selected[protocol] = dict(protocol_options.get(protocol, next(aliases, {})))
    selected[url.protocol].update(
        {key: value for key, value in options.items() if key not in protocol_options}
    )
    return selected if url.is_chained else selected[url.protocol]


def resolve_location(path: Any, storage_options: Mapping[str, Any] | None = None) -> StorageUrl | str:
    """Returns a `StorageUrl` if `path` is a remote URL, otherwise a local path with `~` expanded."""
    if isinstance(path, StorageUrl):
        return path
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, but got a {type(storage_options).__name__}")
    text = str(path) if _URL_PATTERN.match(str(path)) else os.fsdecode(path)
    if (collapsed := _COLLAPSED_URL_PATTERN.match(text)) and not os.path.exists(text):
        text = f"{collapsed[0]}/{text[collapsed.end() :]}"
    if local := _LOCAL_URL_PATTERN.match(text):
        return text[local.end() :]
    if not _URL_PATTERN.match(text):
        return os.path.expanduser(text)
    if any(map(_MALFORMED_USERINFO_PATTERN.search, text.split("::"))):
        raise ValueError("A password in a URL cannot hold a '/'. Pass the credentials in storage_options.")
    url = StorageUrl(text)
    if url.is_http:
        address, _, query = text.partition("?")
        url = StorageUrl(address, query)
    text = url.text if url.text.endswith("://") else url.text.rstrip("/")
    options = storage_options or getattr(path, "storage_options", None)  # a UPath has its own
    return replace(url, text=text, options=_select_storage_options(url, options) if options else {})
