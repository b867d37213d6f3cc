"""Fixes for known slow patterns. `python -m benchmarks.recommendations` measures each fix."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fastload.metrics.call_sites import SlowPattern
from fastload.metrics.loader_metrics import DecodeCacheUsage, LoaderMetrics
from fastload.profiler.line_ranking import LineProfile

_MIN_TIME_FRACTION = 0.2
_MIN_ARRAY_BYTES, _MIN_READ_AMPLIFICATION = 1 << 20, 2


class PatternFix(NamedTuple):
    """The recommendation for a SlowPattern."""

    text: str
    saved_fraction: float  # of the pattern's time


_PATTERN_FIXES = {
    SlowPattern.HDF5_OPEN: PatternFix(
        "opening each shared HDF5 file and dataset once per worker, on first use", 0.9
    ),
    SlowPattern.TENSOR_FORMATTING: PatternFix(
        'removing with_format("torch"): the collator converts those tensors back to lists', 0.8
    ),
    SlowPattern.FULL_ARRAY_READ: PatternFix(
        'np.load(..., mmap_mode="r"), which reads only the accessed part of the array', 0.7
    ),
    SlowPattern.FILE_PARSING: PatternFix(
        "reading the file once if samples share it, or else fastload.pack on the loaded values, "
        "with random transforms moved to PackedDataset's transform",
        0.6,
    ),
}
_PATTERN_ALIASES = {SlowPattern.TENSOR_TO_LIST: SlowPattern.TENSOR_FORMATTING}


def _is_fix_applicable(pattern: SlowPattern, metrics: LoaderMetrics) -> bool:
    counters, cache = metrics.counters, metrics.decode_cache
    if pattern is SlowPattern.HDF5_OPEN:  # one open file per sample would exhaust file descriptors
        return not metrics.traits.has_file_per_sample
    if pattern is SlowPattern.TENSOR_FORMATTING:  # other collators use or return the tensors
        converts_to_lists = any(
            site.slow_pattern is SlowPattern.TENSOR_TO_LIST for site in metrics.profile.seconds_by_site
        )
        return converts_to_lists or metrics.traits.uses_tokenizer_padding
    if pattern is SlowPattern.FULL_ARRAY_READ:
        sample_bytes = (metrics.batch_leaf_and_byte_counts or (0, 0))[1] / metrics.epochs[-1].batch_size
        return counters.npy_bytes / counters.native.get("read_npy", 1) >= max(
            _MIN_READ_AMPLIFICATION * sample_bytes, _MIN_ARRAY_BYTES
        )
    if pattern is SlowPattern.FILE_PARSING:  # unless the decode cache will hold all the files
        return not (
            isinstance(cache, DecodeCacheUsage)
            and counters.decode_cache_misses
            and cache.required_bytes <= cache.capacity_bytes
        )
    return True


def find_pattern_fixes(lines: list[LineProfile], metrics: LoaderMetrics) -> Iterator[tuple[str, float]]:
    """Yields the text of each applicable fix, and the fraction of the fetch time that it saves."""
    fractions_by_pattern: defaultdict[SlowPattern, dict[str, float]] = defaultdict(dict)
    for line in lines:
        for pattern, fraction in line.pattern_fractions.items():
            fractions_by_location = fractions_by_pattern[_PATTERN_ALIASES.get(pattern, pattern)]
            fractions_by_location[line.location] = fractions_by_location.get(line.location, 0) + fraction
    for pattern, fractions_by_location in fractions_by_pattern.items():
        if (fraction := sum(fractions_by_location.values())) >= _MIN_TIME_FRACTION and _is_fix_applicable(
            pattern, metrics
        ):
            location = max(fractions_by_location, key=fractions_by_location.__getitem__)
            fix = _PATTERN_FIXES[pattern]
            yield f"{fix.text}, at {location}", fraction * fix.saved_fraction
