"""The report's recommendations. Each is given only if the measurements show that it can help."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from fastload.metrics.loader_metrics import FastPath, LoaderMetrics, StorageType
from fastload.profiler.bottleneck import BottleneckAnalysis, PipelineStage, format_speedup
from fastload.profiler.line_ranking import LineProfile
from fastload.profiler.slow_patterns import find_pattern_fixes

_MIN_SPEEDUP, _MIN_WORKER_SPEEDUP = 1.05, 1.25
_SLOW_STARTUP_FRACTION = 0.2  # of the epoch's time
_MIN_SAMPLER_STARTUP_SECONDS = 0.05
_IDLE_FRACTION_THRESHOLD = 0.25
_STRAGGLER_RATIO = 5  # the slowest batch's time over the mean of the other batches
_MIN_STRAGGLER_SECONDS = 0.02
_MAX_PREFETCH_FACTOR, _MAX_PREFETCH_BYTES = 32, 1 << 30
_MIN_DISK_BYTES_PER_BATCH = 4096  # smaller reads come from lazy imports
_MIN_PIXELS_TO_TILE = 30_000  # mean decoded pixels per image; a pack does not tile smaller images
_TILE_OVERHEAD_FACTOR = 1.25  # area of the decoded tiles over the area of the crop
_PIXELS_AT_512 = 512 * 384
_UNCACHED_STORAGE_TYPES = (
    StorageType.SSD,
    StorageType.HDD,
    StorageType.NETWORK,
    StorageType.UNCACHED_MOUNT,
    StorageType.REMOTE,
)


class Recommendation(NamedTuple):
    """A suggested change, with its estimated speedup."""

    text: str
    speedup: float | None = None
    is_upper_bound: bool = False  # `speedup` is the maximum possible, not an estimate

    def __str__(self) -> str:
        if self.speedup is None or self.speedup < _MIN_SPEEDUP:
            return f"{self.text}."
        return f"{self.text} ({format_speedup(self.speedup, 'at most' if self.is_upper_bound else 'about')})."


def is_startup_recommendation(text: str) -> bool:
    """Returns True if `text` depends on the epoch's length, so that a partial epoch cannot support it."""
    return text.startswith(("num_workers=0", "persistent_workers", "a sampler that starts"))


def get_recommendations(
    analysis: BottleneckAnalysis, metrics: LoaderMetrics, lines: list[LineProfile]
) -> list[Recommendation]:
    """Returns the recommendations by descending speedup, with estimates before upper bounds."""
    recommenders = {
        PipelineStage.STORAGE: _recommend_storage_fixes,
        PipelineStage.CPU: _recommend_cpu_fixes,
        PipelineStage.TRANSFER: _recommend_transfer_fixes,
    }
    recommendations = [
        item for stage in analysis.limiting_stages for item in recommenders[stage](analysis, metrics)
    ]
    # With several limiting stages, a fix helps only in combination with another, so all are kept.
    if len(analysis.limiting_stages) == 1:
        recommendations = [
            item for item in recommendations if item.speedup is None or item.speedup >= _MIN_SPEEDUP
        ]
    if analysis.limiting_stages:
        pattern_fixes = (
            Recommendation(text, analysis.estimate_fetch_speedup(saved_fraction))
            for text, saved_fraction in find_pattern_fixes(lines, metrics)
        )
        recommendations += [item for item in pattern_fixes if (item.speedup or 0) >= _MIN_SPEEDUP]
        recommendations += [*_recommend_idle_worker_fixes(analysis, metrics)] or _recommend_worker_count(
            analysis, metrics
        )
    recommendations += _recommend_startup_fixes(analysis, metrics)
    if analysis.limiting_stages == [PipelineStage.CPU] and not recommendations:
        slowest_line = next((line for line in lines[:1] if line.call_site.file), None)
        location = (
            f"at {slowest_line.location}, in {slowest_line.call_description}"
            if slowest_line
            else "for each sample"
        )
        recommendations.append(Recommendation(f"less work {location}, or more CPUs"))
    recommendations.sort(key=lambda item: (item.speedup is None, item.is_upper_bound, -(item.speedup or 0)))
    if metrics.traits.has_unused_gpu and (analysis.limiting_stages or analysis.epoch_stats.batches > 100):
        recommendations.append(Recommendation('device="cuda", which copies batches to the GPU ahead of time'))
    return recommendations


def _recommend_storage_fixes(
    analysis: BottleneckAnalysis, metrics: LoaderMetrics
) -> Iterator[Recommendation]:
    epoch, traits = analysis.epoch_stats, metrics.traits
    reads_from_disk = epoch.disk_bytes >= _MIN_DISK_BYTES_PER_BATCH * epoch.batches
    speedup = analysis.estimate_speedup_without(PipelineStage.STORAGE)
    is_opaque_io = (
        metrics.storage_type in (StorageType.NO_VISIBLE_FILES, StorageType.UNCACHED_MOUNT)
        and not reads_from_disk
    )
    if is_opaque_io and traits.can_use_fetch_threads and not metrics.counters.reads_preloaded:
        text = "fetch_threads=16, if __getitem__ waits on a network and is thread-safe; "
        text += "the threads' random numbers then interleave"
        yield Recommendation(text, speedup, is_upper_bound=True)
    if metrics.has_cache_overflowed:
        yield Recommendation(
            "a larger FASTLOAD_CACHE_BYTES: the shuffle window does not fit, so each sample needs a request"
        )
    if not (reads_from_disk or metrics.storage_type in _UNCACHED_STORAGE_TYPES or traits.is_on_network):
        return  # blocked on something other than storage, such as a server or a lock
    # Reading adjacent files together helps only on an HDD. Within a single file, it helps on any storage.
    if traits.is_uniform_shuffle and (
        metrics.storage_type is StorageType.HDD or not traits.has_file_per_sample
    ):
        yield Recommendation(
            "block_shuffle=True, which reads adjacent samples together", speedup, is_upper_bound=True
        )
    if traits.is_packable:
        text = "`fastload pack`, which replaces many small reads with a few large ones"
        yield Recommendation(text, speedup, is_upper_bound=True)
    if metrics.storage_type is StorageType.NO_VISIBLE_FILES:
        text = "a byte_ranges method on the dataset, which enables read-ahead for its files"
        yield Recommendation(text, speedup, is_upper_bound=True)


def _recommend_cpu_fixes(analysis: BottleneckAnalysis, metrics: LoaderMetrics) -> Iterator[Recommendation]:
    epoch, counters = analysis.epoch_stats, metrics.counters
    if epoch.sampling > epoch.cpu / max(1, epoch.workers):
        speedup = analysis.estimate_speedup_with(sampling=0)
        yield Recommendation("a faster sampler: it runs in the main process", speedup, is_upper_bound=True)
        return
    decode_count = counters.native.get("decode", 0)
    can_use_gpu_decode = metrics.traits.has_gpu and metrics.get_gpu_decode_status is None
    if can_use_gpu_decode and counters.views_stacked and counters.pixels_decoded:
        text = "gpu_decode=True, which decodes and transforms JPEGs on the GPU with identical results"
        yield Recommendation(text, analysis.estimate_speedup_without(PipelineStage.CPU), is_upper_bound=True)
    if not (metrics.traits.is_packable and decode_count and counters.fetch_seconds):
        return

    def estimate_decode_speedup(pixel_count: float) -> float:
        decode_fraction = counters.decode_seconds / counters.fetch_seconds
        saved_fraction = decode_fraction * max(0, 1 - pixel_count / counters.pixels_decoded)
        return analysis.estimate_speedup_with(cpu=epoch.cpu * (1 - min(1, saved_fraction)))

    if counters.pixels_decoded >= _MIN_PIXELS_TO_TILE * decode_count:
        speedup = estimate_decode_speedup(_TILE_OVERHEAD_FACTOR * counters.pixels_needed)
        if speedup >= _MIN_SPEEDUP:
            yield Recommendation(
                "`fastload pack`, which lets the loader decode only the tiles that a crop covers", speedup
            )
    if counters.pixels_decoded >= 2 * _PIXELS_AT_512 * decode_count:
        text = "`fastload pack --max-side 512`, if smaller images are acceptable"
        yield Recommendation(text, estimate_decode_speedup(_PIXELS_AT_512 * decode_count))


def _recommend_transfer_fixes(
    analysis: BottleneckAnalysis, metrics: LoaderMetrics
) -> Iterator[Recommendation]:
    text = "smaller batches in bytes (uint8, converted on the GPU), and arrays instead of lists of objects"
    if metrics.counters.images_on_gpu and FastPath.GPU_PREFETCH not in metrics.fast_paths:
        text = 'device="cuda", which avoids copying decoded batches back to the host'
    elif metrics.counters.images_on_gpu:
        text = "smaller images, such as from `fastload pack --max-side 512`: GPU decoding is the bottleneck"
    yield Recommendation(text, analysis.estimate_speedup_without(PipelineStage.TRANSFER), is_upper_bound=True)


def _recommend_worker_count(analysis: BottleneckAnalysis, metrics: LoaderMetrics) -> Iterator[Recommendation]:
    epoch, cpu_count = analysis.epoch_stats, analysis.cpu_count
    if metrics.traits.num_workers and not epoch.workers:  # vectorized fetch ran in the main process
        return
    candidates = (
        [(cpu_count, "the number of CPUs available to this process")] if epoch.workers < cpu_count else []
    )
    if PipelineStage.STORAGE in analysis.limiting_stages:
        candidates = [(max(2, cpu_count, 2 * epoch.workers), "since a blocked worker uses no CPU")]
    for worker_count, reason in candidates:
        if metrics.traits.is_iterable_dataset:
            reason = "only if the dataset shards that many ways by get_worker_info(), or else samples repeat"
        if (speedup := analysis.estimate_worker_speedup(worker_count)) >= _MIN_WORKER_SPEEDUP:
            yield Recommendation(f"num_workers={worker_count}, {reason}", speedup)
    rarely_blocks = epoch.storage < 0.1 * (epoch.cpu + epoch.transfer)
    if epoch.workers > cpu_count and analysis.is_cpu_saturated and rarely_blocks:
        yield Recommendation(
            f"num_workers={cpu_count}: that many saturate the available CPUs, and more only use memory"
        )


def _recommend_idle_worker_fixes(
    analysis: BottleneckAnalysis, metrics: LoaderMetrics
) -> Iterator[Recommendation]:
    """Yields fixes for load imbalance, where workers are idle while the training loop waits."""
    epoch, traits = analysis.epoch_stats, metrics.traits
    if epoch.workers < 2 or analysis.idle_fraction < _IDLE_FRACTION_THRESHOLD or analysis.is_cpu_saturated:
        return
    speedup = min(
        1 / max(1 - analysis.idle_fraction, 1 / epoch.workers), 1 / max(1 - analysis.wait_fraction, 0.1)
    )
    idle_text = f"the workers were idle {analysis.idle_fraction:.0%} of the time"
    if epoch.idle_turns > max(epoch.workers, _IDLE_FRACTION_THRESHOLD * epoch.batches):
        yield Recommendation(
            f"more shards of equal size: {idle_text}, because some had exhausted their shards",
            speedup,
            is_upper_bound=True,
        )
    fetch_seconds = epoch.storage + epoch.cpu
    mean_other_seconds = (fetch_seconds - epoch.slowest_fetch) / max(1, epoch.batches - 1)
    has_straggler = epoch.slowest_fetch > max(_STRAGGLER_RATIO * mean_other_seconds, _MIN_STRAGGLER_SECONDS)
    max_factor_in_memory = _MAX_PREFETCH_BYTES // (
        epoch.workers * max(1, (metrics.batch_leaf_and_byte_counts or (0, 0))[1])
    )
    if has_straggler and 0 < traits.prefetch_factor < (
        factor := min(_MAX_PREFETCH_FACTOR, max_factor_in_memory)
    ):
        text = f"prefetch_factor={factor}, or in_order=False if the order may change"
        yield Recommendation(f"{text}: {idle_text}, waiting for slow batches", speedup, is_upper_bound=True)


def _recommend_startup_fixes(
    analysis: BottleneckAnalysis, metrics: LoaderMetrics
) -> Iterator[Recommendation]:
    epoch, traits = analysis.epoch_stats, metrics.traits
    if epoch.first_indices > max(_SLOW_STARTUP_FRACTION * epoch.total_seconds, _MIN_SAMPLER_STARTUP_SECONDS):
        text = f"a sampler that starts faster: its first indices took {epoch.first_indices:.1f} s"
        yield Recommendation(
            text,
            epoch.total_seconds / max(epoch.total_seconds - epoch.first_indices, 1e-9),
            is_upper_bound=True,
        )
    if not epoch.workers:
        return
    # If the loop stopped after a few batches, startup dominates and does not represent a full epoch.
    is_repeated = sum(stats.batches == epoch.batches for stats in metrics.epochs) > 1 and epoch.batches > 1
    if not (epoch.closing or is_repeated):
        return
    speedup = analysis.estimate_worker_speedup(0)
    if analysis.bottleneck != "none" and speedup >= _MIN_WORKER_SPEEDUP and not traits.is_iterable_dataset:
        yield Recommendation(
            "num_workers=0: starting workers and sending their batches costs more than they save", speedup
        )
    launch_seconds = statistics.median(stats.launch_seconds for stats in metrics.epochs if stats.batches)
    is_slow = launch_seconds > _SLOW_STARTUP_FRACTION * epoch.total_seconds
    if metrics.is_disabled(FastPath.WORKER_REUSE) and (traits.uses_spawn or is_slow):
        text = "persistent_workers=True, if nothing that the dataset reads changes between epochs"
        yield Recommendation(
            text,
            epoch.total_seconds / max(epoch.total_seconds - min(launch_seconds, epoch.launch_seconds), 1e-9),
        )
