"""Classifies the exceptions of storage clients as transient (retryable) or permanent."""

import errno
from collections.abc import Iterator

from fastload.storage.sources.urls import StorageUrl

_EXTRAS_BY_PROTOCOL = {  # protocols: (fastload's extra, the package that it installs)
    ("s3", "s3a"): ("s3", "s3fs"),
    ("gs", "gcs"): ("gcs", "gcsfs"),
    ("az", "abfs", "abfss"): ("azure", "adlfs"),
    ("http", "https"): ("http", "aiohttp"),
}
_RETRYABLE_STATUS_CODES = (408, 429)  # and all from 500 up
_ERROR_TYPES_BY_STATUS = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    410: FileNotFoundError,
}
# From gcsfs, urllib and Google. aiohttp also has `code`, but sets it to 400 for a truncated response.
_CLASSES_WITH_STATUS_IN_CODE = ("HttpError", "HTTPError", "GoogleAPICallError")
# Errors without an HTTP status, keyed by package and class name so that no client has to be imported.
_ERROR_TYPES_BY_CLASS_NAME: dict[str, type[Exception]] = {
    "azure.ClientAuthenticationError": PermissionError,
    "botocore.CredentialRetrievalError": PermissionError,
    "botocore.LoginError": PermissionError,
    "botocore.NoCredentialsError": PermissionError,
    "botocore.ParamValidationError": ValueError,
    "botocore.PartialCredentialsError": PermissionError,
    "botocore.ProfileNotFound": PermissionError,
    "botocore.SSOError": PermissionError,
    "botocore.TokenRetrievalError": PermissionError,
    "botocore.UnknownCredentialError": PermissionError,
    "google.DefaultCredentialsError": PermissionError,
    "google.RefreshError": PermissionError,
    "huggingface_hub.LocalTokenNotFoundError": PermissionError,
    "paramiko.AuthenticationException": PermissionError,
    "smbprotocol.SMBAuthenticationError": PermissionError,
    "tarfile.ReadError": ValueError,
    "zipfile.BadZipFile": ValueError,
}


class ShortReadError(OSError):
    """A response's length differs from the requested length."""


def _iter_cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def get_http_status(error: BaseException) -> int | None:
    """Returns the HTTP error status of `error` or of one of its causes, or None if there is none."""
    for cause in _iter_cause_chain(error):
        response = getattr(cause, "response", None)
        candidates = [getattr(cause, name, None) for name in ("status", "status_code")]
        candidates.append(getattr(response, "status_code", None))
        if isinstance(response, dict):
            candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if any(base.__name__ in _CLASSES_WITH_STATUS_IN_CODE for base in type(cause).__mro__):
            candidates.append(getattr(cause, "code", None))
        # gcsfs reports a 403 only this way
        if type(cause) is OSError and str(cause).startswith("Forbidden: "):
            candidates.append(403)
        for value in candidates:
            if isinstance(value, int) and 400 <= value < 600:
                return int(value)
    return None


def get_permanent_error_type(error: BaseException) -> type[Exception] | None:
    """Returns the exception type to raise if `error` is permanent, or None if a retry may succeed."""
    if status := get_http_status(error):
        # S3 sends RequestTimeout with status 400.
        is_timeout = "RequestTimeout" in " ".join(map(str, _iter_cause_chain(error)))
        if status >= 500 or status in _RETRYABLE_STATUS_CODES or is_timeout:
            return None
        return _ERROR_TYPES_BY_STATUS.get(
            status, PermissionError if isinstance(error, PermissionError) else OSError
        )
    for cause in _iter_cause_chain(error):
        for base in type(cause).__mro__:
            if error_type := _ERROR_TYPES_BY_CLASS_NAME.get(
                f"{base.__module__.partition('.')[0]}.{base.__name__}"
            ):
                return error_type
    *_, root_cause = _iter_cause_chain(error)  # fsspec's HTTP client reports any failure as a missing file
    for error_type in (
        FileNotFoundError,
        PermissionError,
        IsADirectoryError,
        NotADirectoryError,
        ImportError,
    ):
        if isinstance(root_cause, error_type):
            return error_type
    if isinstance(root_cause, KeyError):  # archive file systems raise it for a missing member
        return FileNotFoundError
    if isinstance(root_cause, OSError) and root_cause.errno in (errno.ENOSPC, errno.EROFS):
        return OSError
    is_usage_error = isinstance(
        root_cause, TypeError | ValueError | OverflowError | NotImplementedError | AttributeError
    )
    return ValueError if is_usage_error else None


def is_auth_error(error: BaseException) -> bool:
    """Returns whether new credentials may fix `error`. S3 returns a bare 400 for an expired token's HEAD."""
    error_type = get_permanent_error_type(error)
    return error_type is PermissionError or (error_type is OSError and get_http_status(error) == 400)


def create_user_error(url: StorageUrl, error: BaseException, action: str, attempt_count: int) -> Exception:
    """Creates the exception to show the user. It is not chained to `error`, which may hold credentials."""
    error_type = get_permanent_error_type(error)
    *_, root_cause = _iter_cause_chain(error)
    detail = url.redact_credentials(
        " ".join(f"{type(root_cause).__name__}: {root_cause}".split()).rstrip(":")
    )
    if error_type is ImportError:
        hint = url.redact_credentials(str(error))
        for protocols, (extra, package) in _EXTRAS_BY_PROTOCOL.items():
            if url.protocol in protocols:
                hint = f"Run `pip install {package}`, or use the extra torch-fastload[{extra}]."
        return ImportError(f"{url} needs a package that is not installed. {hint}")
    if error_type is FileNotFoundError:
        return FileNotFoundError(
            f"{url} does not exist" + (" (no such bucket)" if "NoSuchBucket" in detail else "")
        )
    if error_type is PermissionError:
        return PermissionError(
            f"{url} may not be {action}. Check the credentials and storage_options. {detail}"
        )
    if error_type is None:
        return OSError(
            f"{url} could not be {action} in {attempt_count} attempts. The last error was {detail}"
        )
    return error_type(f"{url} cannot be {action}: {detail}")
