"""Reports fallbacks from fast paths, and logs suppressed exceptions.

A fallback itself costs only speed. Each one is logged once per process and listed in the report.
With FASTLOAD_STRICT=1, which the tests set, it raises FallbackError instead.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping

FallbackReasons = Mapping[str, str]  # maps the name of a fast path to the reason

logger = logging.getLogger("fastload")
_logged_names: set[str] = set()
unreported_fallbacks: dict[str, str] = {}
_is_worker = False


class FallbackError(RuntimeError):
    """A fast path fell back under FASTLOAD_STRICT=1."""


def report_fallback(name: str, reason: str) -> None:
    """Records that the fast path `name` is disabled because of `reason`."""
    if os.environ.get("FASTLOAD_STRICT") == "1":
        raise FallbackError(f"{name} fell back: {reason}")
    record_fallbacks({name: reason})


@contextlib.contextmanager
def fall_back_on_error(name: str) -> Iterator[None]:
    """Suppresses an exception in the block, and reports it as a fallback of the fast path `name`."""
    try:
        yield
    except FallbackError:
        raise
    except Exception as error:
        logger.debug("%s raised", name, exc_info=True)
        report_fallback(name, f"it raised {error!r}")


@contextlib.contextmanager
def suppress_and_log(activity: str) -> Iterator[None]:
    """Suppresses an exception and logs it at debug level. For heuristics that probe the user's data."""
    try:
        yield
    except FallbackError:
        raise
    except Exception:
        logger.debug("Ignored an error in an optional step: %s", activity, exc_info=True)


def record_fallbacks(fallbacks: FallbackReasons) -> None:
    """Stores `fallbacks` for the report, and logs a warning for each one that is new to this process."""
    unreported_fallbacks.update(fallbacks)
    for name in () if _is_worker else fallbacks.keys() - _logged_names:
        _logged_names.add(name)
        logger.warning("Falling back from %s to slower code: %s", name, fallbacks[name])


def drain_unreported() -> FallbackReasons:
    """Returns and clears the fallbacks recorded since the last call, for the current loader's report."""
    return {
        name: unreported_fallbacks.pop(name, reason) for name, reason in list(unreported_fallbacks.items())
    }


def init_worker_logging() -> None:
    """Disables fallback warnings in a worker. The main process logs each once for all workers."""
    global _is_worker
    _is_worker = True
    unreported_fallbacks.clear()
