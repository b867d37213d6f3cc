"""LoaderReport: a loader's timings, bottleneck, active fast paths and recommendations."""

import copy
import dataclasses
import html
from collections.abc import Iterator
from typing import Any

from fastload.metrics.counters import FetchCounters
from fastload.metrics.loader_metrics import FastPath, FastPathStatus, LoaderMetrics, StorageType
from fastload.metrics.timings import EpochStats
from fastload.profiler import decode_cache_summary, line_ranking
from fastload.profiler.bottleneck import BottleneckAnalysis, PipelineStage, format_speedup
from fastload.profiler.recommendations import get_recommendations
from fastload.system import resources

_SLOWDOWN_RATIO_THRESHOLD = 1.5
_MIN_FIRST_BATCH_FRACTION_SHOWN = 0.1
_MAX_EPOCHS_SHOWN = _MAX_REPLACED_SHOWN = _MAX_CALLS_SHOWN = _MAX_LINES_SHOWN = 5
_MIN_STACK_SAMPLES, _MIN_FRACTION_SHOWN = 2, 0.02
_STAGE_EXPLANATIONS = {
    PipelineStage.STORAGE: "fetching is mostly blocked on a disk, a network or a lock",
    PipelineStage.CPU: "most time goes to sampling, decoding and transforms",
    PipelineStage.TRANSFER: "most time goes to collating batches and moving them between processes",
}
_NO_IMAGES_STATUS = FastPathStatus(False, "no Pillow image operations were traced")
# These operations alone do not count as fused transforms.
_LOADING_OPERATIONS = {"decode", "decode_png", "read_npy", "to_rgb", "to_tensor"}


def _compute_seconds_per_batch(epoch_stats: EpochStats) -> float:
    return (epoch_stats.waiting + epoch_stats.training) / max(1, epoch_stats.batches - 1)


def _compute_samples_per_second(epoch_stats: EpochStats) -> float:
    return epoch_stats.batches * epoch_stats.batch_size / max(epoch_stats.total_seconds, 1e-9)


def _compute_stage_seconds_per_batch(analysis: BottleneckAnalysis) -> dict[str, float]:
    stage_seconds = {stage.value: seconds for stage, seconds in analysis.stage_seconds.items()}
    stage_seconds["the training loop"] = analysis.epoch_stats.training
    return {
        stage_name: seconds / analysis.epoch_stats.batches for stage_name, seconds in stage_seconds.items()
    }


def _describe_throughput_changes(analyses: list[BottleneckAnalysis]) -> list[str]:
    if len(analyses) < 2 or min(analysis.epoch_stats.batches for analysis in analyses[-2:]) < 3:
        return []
    previous, last = (analysis.epoch_stats for analysis in analyses[-2:])
    if _compute_seconds_per_batch(last) > _SLOWDOWN_RATIO_THRESHOLD * _compute_seconds_per_batch(previous):
        previous_seconds, last_seconds = map(_compute_stage_seconds_per_batch, analyses[-2:])
        cause = max(
            last_seconds, key=lambda stage_name: last_seconds[stage_name] - previous_seconds[stage_name]
        )
        ratio = _compute_seconds_per_batch(last) / _compute_seconds_per_batch(previous)
        return [f"Epoch {last.number} was {ratio:.1f}x slower than the previous epoch, mostly in {cause}."]
    was_slower = _compute_seconds_per_batch(
        previous
    ) > _SLOWDOWN_RATIO_THRESHOLD * _compute_seconds_per_batch(last) and _compute_samples_per_second(
        last
    ) > _SLOWDOWN_RATIO_THRESHOLD * _compute_samples_per_second(previous)
    if was_slower and analyses[-2].limiting_stages[:1] == [PipelineStage.STORAGE]:
        return [
            f"Epoch {previous.number} was slower because of storage: its data was probably not cached yet."
        ]
    return []


def _describe_memory_growth(metrics: LoaderMetrics) -> list[str]:
    growth = max(metrics.memory_growth.values(), key=lambda item: item.growth_bytes, default=None)
    if not (growth and growth.growth_bytes):
        return []
    return [
        f"The private memory of worker {growth.worker_id} keeps growing: "
        f"by {growth.growth_bytes / 1e6:,.0f} MB in {growth.batch_count:,} batches, "
        f"to {growth.private_bytes / 1e6:,.0f} MB. Check the dataset for a cache with no size limit."
    ]


def _get_fetch_statuses(metrics: LoaderMetrics) -> dict[FastPath, FastPathStatus]:
    """Returns the status of the fetch fast paths, based on the counters of what actually ran."""
    counters, traits = metrics.counters, metrics.traits
    rejection_reason = max(counters.row_by_row, key=counters.row_by_row.__getitem__, default="")
    if counters.batches_gathered >= 0.1 * sum(epoch.batches for epoch in metrics.epochs):
        detail = f"replaces the per-row calls of {traits.dataset_name}.__getitem__"
        return {
            FastPath.VECTORIZED_FETCH: FastPathStatus(
                True, f"in part, since {rejection_reason}" if rejection_reason else detail
            )
        }
    if not (
        counters.views_stacked or (counters.native.keys() | counters.pillow.keys()) - _LOADING_OPERATIONS
    ):
        if counters.images_deferred or counters.forced:
            return {FastPath.FUSED_TRANSFORMS: FastPathStatus(False, "every image was materialized early")}
        vectorized_status = (
            {FastPath.VECTORIZED_FETCH: FastPathStatus(False, rejection_reason)} if rejection_reason else {}
        )
        return {**vectorized_status, FastPath.FUSED_TRANSFORMS: _NO_IMAGES_STATUS}
    # `caller` is set only for calls made while fetching a sample.
    is_partial = any(call.caller for call in counters.forced)
    statuses = {
        FastPath.FUSED_TRANSFORMS: FastPathStatus(
            True, "in part, since some calls materialize images" if is_partial else ""
        )
    }
    if not traits.has_c_extension:
        statuses[FastPath.C_KERNEL] = FastPathStatus(
            False, "Pillow runs the image operations; install a C compiler and reinstall fastload"
        )
    if not traits.has_turbojpeg:
        reason = "Pillow decodes entire images; install simplejpeg or PyTurboJPEG for faster decoding"
        statuses[FastPath.TURBOJPEG] = FastPathStatus(False, reason)
    return statuses


def _compute_disk_cache_hit_rate(metrics: LoaderMetrics) -> float | None:
    """Returns the fraction of the last epoch's remote bytes that were not downloaded, or None if unknown."""
    counters, (used, fetched) = metrics.counters, metrics.remote_bytes_at_epoch_start
    used, fetched = counters.remote_bytes_used - used, counters.remote_bytes_fetched - fetched
    is_behind_page_cache = metrics.storage_type in (StorageType.NETWORK, StorageType.PAGE_CACHE)
    return max(0.0, 1 - fetched / used) if used and not is_behind_page_cache else None


def _iter_storage_statuses(metrics: LoaderMetrics) -> Iterator[tuple[FastPath, FastPathStatus]]:
    counters = metrics.counters
    if (hit_rate := _compute_disk_cache_hit_rate(metrics)) is not None and metrics.traits.has_disk_cache:
        fetched = f"{counters.remote_bytes_fetched / 1e6:,.0f} MB fetched in total"
        yield (
            FastPath.DISK_CACHE,
            FastPathStatus(True, f"hit rate {hit_rate:.0%} in the last epoch; {fetched}"),
        )
    if read_count := counters.reads_preloaded:
        yield FastPath.CONCURRENT_READS, FastPathStatus(True, f"{read_count:,} reads were prefetched")
    if counters.runs_on_spare_cores:
        yield (
            FastPath.SPARE_CORES,
            FastPathStatus(True, "extra threads processed images while the loop waited"),
        )
    if counters.samples_threaded:
        yield FastPath.FETCH_THREADS, FastPathStatus(True, "the threads' calls to the global RNGs interleave")


def _format_counters(counters: FetchCounters) -> list[str]:
    lines = []
    if counts := ", ".join(f"{name} {count:,}" for name, count in sorted(counters.pillow.items())):
        lines.append(f"Operations run by Pillow or torch instead of natively: {counts}")
    materializing_calls, cpu_decodes = (counters.to_dict()[name] for name in ("forced", "images_on_host"))
    if counters.images_on_gpu or cpu_decodes:
        cpu_image_count = sum(counters.images_on_host.values())
        lines.append(
            f"Images decoded on the GPU: {counters.images_on_gpu:,}. On the CPU: {cpu_image_count:,}."
        )
        lines += [f"  {row['count']:,}: {row['reason']}" for row in cpu_decodes]
    calls = []
    for row in materializing_calls:
        location = " in ".join(filter(None, [row["call"], row["caller"]]))
        calls.append(f"{location} ({row['count']:,}): {row['reason']}")
    return lines + _format_list("Calls that materialized images:", calls, _MAX_CALLS_SHOWN)


def _format_list(title: str, items: list[str], max_items: int) -> list[str]:
    overflow_note = ["... see to_dict() for the full list"] if len(items) > max_items else []
    return [title, *(f"  {item}" for item in [*items[:max_items], *overflow_note])] if items else []


def _format_headline(analysis: BottleneckAnalysis) -> str:
    epoch = analysis.epoch_stats
    if analysis.is_startup_bound:
        cause = max(analysis.startup_causes, key=analysis.startup_causes.__getitem__)
        bottleneck = (
            f"startup ({cause} takes {analysis.startup_seconds / epoch.total_seconds:.0%} of the epoch)"
        )
    elif analysis.limiting_stages:
        bottleneck = f"{analysis.bottleneck} ({_STAGE_EXPLANATIONS[analysis.limiting_stages[0]]})"
    else:
        bottleneck = "none (the training step limits throughput)"
    return f"{_compute_samples_per_second(epoch):,.0f} samples/s. Bottleneck: {bottleneck}."


def _format_analysis(analysis: BottleneckAnalysis) -> list[str]:
    lines = [f"The training loop waited for data {analysis.wait_fraction:.0%} of the time."]
    epoch = analysis.epoch_stats
    if epoch.batches > 1 and epoch.startup > _MIN_FIRST_BATCH_FRACTION_SHOWN * epoch.total_seconds:
        lines[0] += f" The first batch took {epoch.startup / epoch.total_seconds:.0%} of the epoch."
    if other_stages := analysis.limiting_stages[1:]:
        lines += [
            f"Also near saturation: {stage.value} ({_STAGE_EXPLANATIONS[stage]})." for stage in other_stages
        ]
        speedups = [
            f"{format_speedup(analysis.estimate_speedup_without(stage))} without {stage.value}"
            for stage in analysis.limiting_stages
        ]
        combined_speedup = analysis.estimate_speedup_without(*analysis.limiting_stages)
        speedups.append(f"{format_speedup(combined_speedup)} without all of them")
        lines.append(f"Maximum speedup: {', '.join(speedups)}.")
    if analysis.limiting_stages and analysis.has_cpu_contention:
        lines.append("CPU contention: fetching spent more time waiting for a core than running.")
    return lines


def _should_show_fast_path(
    fast_path: FastPath, status: FastPathStatus, analysis: BottleneckAnalysis, metrics: LoaderMetrics
) -> bool:
    """Returns True if the text report shows `fast_path`. `to_dict()` includes all fast paths."""
    is_storage_bound = PipelineStage.STORAGE in analysis.limiting_stages
    if fast_path is FastPath.READ_AHEAD:
        return is_storage_bound or (
            status.is_enabled and metrics.storage_type not in (StorageType.PAGE_CACHE, StorageType.UNKNOWN)
        )
    if fast_path is FastPath.BLOCK_SHUFFLE:
        return status.is_enabled or is_storage_bound
    if fast_path is FastPath.WORKER_REUSE:
        return status.is_enabled or analysis.is_startup_bound or metrics.traits.uses_spawn
    if fast_path is FastPath.VECTORIZED_FETCH:  # not applicable to a dataset with one file per sample
        return status.is_enabled or not (
            metrics.traits.has_file_per_sample or metrics.counters.decode_cache_misses
        )
    return status != _NO_IMAGES_STATUS


class LoaderReport:
    """A snapshot of a loader's performance. `str()` returns the text report.

    Attributes:
        bottleneck: "storage", "cpu" or "transfer", or "none" if the training loop rarely waits for data.
    """

    def __init__(self, metrics: LoaderMetrics) -> None:
        self._metrics = metrics = dataclasses.replace(
            metrics,
            epochs=copy.deepcopy(metrics.epochs),
            counters=copy.deepcopy(metrics.counters),
            profile=copy.deepcopy(metrics.profile),
            replaced_samples=dict(metrics.replaced_samples),
            fallbacks=dict(metrics.fallbacks),
        )
        cpu_count = resources.get_rank_cpu_count()
        self._analyses = [
            BottleneckAnalysis(epoch, cpu_count, metrics.batch_leaf_and_byte_counts)
            for epoch in metrics.epochs
            if epoch.batches
        ]
        # An epoch that stopped after one batch is less representative than an earlier, longer one.
        self._representative_analyses = [
            analysis for analysis in self._analyses if analysis.epoch_stats.batches > 1
        ] or self._analyses
        self._notes = _describe_throughput_changes(self._representative_analyses)
        self._notes += _describe_memory_growth(metrics)
        self._fast_paths = {**metrics.fast_paths, **(_get_fetch_statuses(metrics) if self._analyses else {})}
        self._fast_paths.update(_iter_storage_statuses(metrics))
        if cache_status := decode_cache_summary.get_status(metrics):
            self._fast_paths[FastPath.DECODE_CACHE] = cache_status
        if metrics.get_gpu_decode_status:
            status = metrics.get_gpu_decode_status()
            if status.is_enabled and self._analyses and not metrics.counters.images_on_gpu:
                status = FastPathStatus(False, "no image was decoded on the GPU")
            self._fast_paths[FastPath.GPU_DECODE] = status
        self._line_profiles = (
            line_ranking.rank_lines(metrics.profile)
            if metrics.profile.sample_count >= _MIN_STACK_SAMPLES
            else []
        )
        self._recommendations = (
            get_recommendations(self._representative_analyses[-1], metrics, self._line_profiles)
            if self._representative_analyses
            else []
        )
        self.bottleneck = (
            self._representative_analyses[-1].bottleneck if self._representative_analyses else "none"
        )

    def to_dict(self) -> dict[str, Any]:
        """Converts the report to JSON-serializable values.

        Returns:
            A dict with the keys listed in docs/api.md. Times are in seconds.
        """
        epochs = [
            dataclasses.asdict(analysis.measured_stats) | {"bottleneck": analysis.bottleneck}
            for analysis in self._analyses
        ]
        return {
            "bottleneck": self.bottleneck,
            "limits": [
                {"stage": stage.value, "gain": analysis.estimate_speedup_without(stage)}
                for analysis in self._representative_analyses[-1:]
                for stage in analysis.limiting_stages
            ],
            "wait_share": self._representative_analyses[-1].wait_fraction
            if self._representative_analyses
            else 0.0,
            "samples_per_second": _compute_samples_per_second(self._representative_analyses[-1].epoch_stats)
            if self._representative_analyses
            else 0.0,
            "built_at": str(self._metrics.creation_location or ""),
            "lines": [line.to_dict() for line in self._line_profiles[:_MAX_LINES_SHOWN]],
            "epochs": epochs,
            "notes": self._notes,
            "fast_paths": {path.value: str(status) for path, status in self._fast_paths.items()},
            "fallbacks": self._metrics.fallbacks,
            "cache_hit_rate": _compute_disk_cache_hit_rate(self._metrics),
            "decode_cache": decode_cache_summary.get_summary(self._metrics),
            "counters": self._metrics.counters.to_dict(),
            "advice": list(map(str, self._recommendations)),
            "replaced": [
                {"index": index if type(index) is int else str(index), "error": error}
                for index, error in self._metrics.replaced_samples.items()
            ],
        }

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Iterates over the items of `to_dict()`, so that `dict(report)` works."""
        return iter(self.to_dict().items())

    def __repr__(self) -> str:
        if not self._representative_analyses and FastPath.ITERATOR in self._fast_paths:
            return f"fastload does not support this loader: {self._fast_paths[FastPath.ITERATOR].detail}."
        if not self._representative_analyses:
            return "No batch has been loaded yet, so there is nothing to report."
        metrics, analysis = self._metrics, self._representative_analyses[-1]
        best_recommendation, *other_recommendations = [
            f"Try {recommendation}" for recommendation in self._recommendations
        ] or [""]
        title = metrics.title
        if metrics.traits.num_workers and not analysis.epoch_stats.workers:
            title += " (run with num_workers=0, since vectorized fetch needs no workers)"
        lines = [title, _format_headline(analysis), best_recommendation, *_format_analysis(analysis)]
        if slowest_lines := [
            line
            for line in self._line_profiles[:_MAX_LINES_SHOWN]
            if line.time_fraction >= _MIN_FRACTION_SHOWN
        ]:
            lines += ["Slowest lines:", *line_ranking.format_table(slowest_lines)]
        lines += [
            *other_recommendations,
            *self._format_epoch_table(),
            *self._notes,
        ]
        statuses = self._fast_paths.items()
        lines += [
            f"{path.value}: {status}"
            for path, status in statuses
            if _should_show_fast_path(path, status, analysis, metrics)
        ]
        lines += [f"Fell back from {name}: {reason}" for name, reason in metrics.fallbacks.items()]
        lines += _format_counters(metrics.counters)
        replaced = [f"index {index}: {error}" for index, error in metrics.replaced_samples.items()]
        lines += _format_list(f"Replaced {len(replaced)} unreadable samples:", replaced, _MAX_REPLACED_SHOWN)
        return "\n".join(filter(None, lines))

    def _format_epoch_table(self) -> Iterator[str]:
        yield "Epoch  Batches   Startup  Waiting  Training | Storage      CPU  Transfer (s per worker)"
        for analysis in self._analyses[-_MAX_EPOCHS_SHOWN:]:
            epoch, (storage, cpu, transfer) = analysis.epoch_stats, analysis.stage_seconds.values()
            yield (
                f"{epoch.number:5} {epoch.batches:8} {analysis.startup_seconds:9.2f} "
                f"{epoch.total_seconds - epoch.training - analysis.startup_seconds:8.2f} "
                f"{epoch.training:9.2f} |{storage:8.2f} {cpu:8.2f} {transfer:9.2f}"
            )

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
