"""The report's summary and status line for the decode cache."""

from typing import Any

from fastload.metrics.loader_metrics import DecodeCacheUsage, FastPathStatus, LoaderMetrics


def _format_megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f} MB"


def _compute_hit_rate(metrics: LoaderMetrics) -> float | None:
    """Returns the last epoch's hit rate, or None if it made no lookups."""
    hits, misses = metrics.decode_counts_at_epoch_start
    hits, misses = metrics.counters.decode_cache_hits - hits, metrics.counters.decode_cache_misses - misses
    return hits / (hits + misses) if hits + misses else None


def get_summary(metrics: LoaderMetrics) -> dict[str, Any]:
    usage = metrics.decode_cache
    used_bytes, capacity_bytes = (
        (usage.used_bytes, usage.capacity_bytes) if isinstance(usage, DecodeCacheUsage) else (0, 0)
    )
    return {"hit_rate": _compute_hit_rate(metrics), "bytes": used_bytes, "capacity": capacity_bytes}


def get_status(metrics: LoaderMetrics) -> FastPathStatus | None:
    """Returns the decode cache's status, or None if the loader used no cacheable decoder."""
    usage, counters, hit_rate = metrics.decode_cache, metrics.counters, _compute_hit_rate(metrics)
    if not (counters.decode_cache_hits or counters.decode_cache_misses or counters.pixels_decoded):
        return None
    if not isinstance(usage, DecodeCacheUsage):
        return FastPathStatus(False, usage)
    capacity, required = map(_format_megabytes, (usage.capacity_bytes, usage.required_bytes))
    size_hint = f"Caching all files needs {required}; set the capacity with decode_cache_bytes"
    if usage.has_failed and not usage.used_bytes:
        return FastPathStatus(False, "its disk is full or has failed. Set FASTLOAD_CACHE_DIR to another disk")
    if usage.is_too_small and not usage.used_bytes:
        return FastPathStatus(False, f"{capacity} would hold too few files to be useful. {size_hint}")
    if not (counters.decode_cache_hits or counters.decode_cache_stores or usage.used_bytes):
        return FastPathStatus(
            False, "empty so far. A file is cached the second time it is read, as in epoch 2"
        )
    used = _format_megabytes(usage.used_bytes)
    detail = f"hit rate {hit_rate or 0:.0%} in the last epoch; {used} of {capacity}"
    if usage.has_failed:
        return FastPathStatus(True, f"{detail}. Its disk is full or has failed, so no entries are added")
    return FastPathStatus(
        True, f"{detail}. {size_hint}" if usage.required_bytes > usage.capacity_bytes else detail
    )
