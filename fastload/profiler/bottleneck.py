"""Finds the stages that limit an epoch, and estimates the speedup from changing them.

The workers, the CPU cores, the transfer thread and the training loop run concurrently, so an epoch takes
about as long as the busiest of them. A change helps only until another one becomes the busiest.
"""

import dataclasses
import enum
import math

from fastload.metrics.timings import EpochStats

_NEGLIGIBLE_WAIT_FRACTION = 0.1
_LIMITING_LOAD_FRACTION = 0.75  # of the busiest stage's time
_CPU_SATURATION_FRACTION = 0.8
# The overhead of adding workers to a loader that has none. Measured on a two-core virtual machine.
_WORKER_LAUNCH_SECONDS = 0.04
_SEND_SECONDS_PER_BATCH, _SEND_SECONDS_PER_LEAF, _SEND_SECONDS_PER_BYTE = 3e-4, 4e-5, 1e-10
_WORKER_SLOWDOWN_FACTOR = 1.2  # from contention between workers and copy-on-write page faults


class PipelineStage(enum.Enum):
    """A stage of loading that can limit an epoch's throughput."""

    STORAGE = "storage"
    CPU = "cpu"
    TRANSFER = "transfer"


# The EpochStats fields that make up each stage.
_STAGE_TIMING_FIELDS = {
    PipelineStage.STORAGE: ("storage", "sweeping"),
    PipelineStage.CPU: ("cpu", "sampling", "beside"),
    PipelineStage.TRANSFER: ("transfer", "receiving", "staging"),
}


def format_speedup(speedup: float, qualifier: str = "about") -> str:
    """Formats `speedup`, capped at 10x because larger estimates are unreliable."""
    return "10x or more" if speedup >= 10 else f"{qualifier} {speedup:.1f}x"


class BottleneckAnalysis:
    """The bottleneck analysis of one epoch.

    `limiting_stages` lists the saturated or nearly saturated stages, busiest first. It is empty if the
    training loop rarely waits for data.
    """

    def __init__(
        self,
        epoch_stats: EpochStats,
        cpu_count: int,
        batch_leaf_and_byte_counts: tuple[int, int] | None = None,
    ) -> None:
        self.measured_stats, blocked_seconds = epoch_stats, epoch_stats.initial_blocked_seconds
        # A wait that only the first batches have is part of startup, and not of the storage stage.
        epoch_stats = dataclasses.replace(epoch_stats, storage=epoch_stats.storage - blocked_seconds)
        self.epoch_stats, self.cpu_count = epoch_stats, cpu_count
        self._batch_footprint = batch_leaf_and_byte_counts or (1, 0)
        self.startup_causes = {
            "starting the sampler": epoch_stats.first_indices,
            "starting and stopping workers": epoch_stats.launch_seconds,
            "a wait in the dataset before its first batch": min(
                epoch_stats.first_fetch, blocked_seconds / max(1, epoch_stats.workers)
            ),
        }
        self.startup_seconds = sum(self.startup_causes.values())
        waiting = epoch_stats.total_seconds - epoch_stats.training
        self.wait_fraction = waiting / max(epoch_stats.total_seconds, 1e-9)
        has_wait = self.wait_fraction >= _NEGLIGIBLE_WAIT_FRACTION
        fetch_wait = waiting - self.startup_seconds
        self.is_startup_bound = has_wait and self.startup_seconds > fetch_wait
        is_starved = has_wait and (
            not self.is_startup_bound
            or fetch_wait >= _NEGLIGIBLE_WAIT_FRACTION * (fetch_wait + epoch_stats.training) > 0
        )
        running = epoch_stats.cpu + epoch_stats.transfer
        self.is_cpu_saturated = running >= _CPU_SATURATION_FRACTION * cpu_count * (
            epoch_stats.waiting + epoch_stats.training
        )
        # If workers queue for a core without saturating the CPUs, other processes are using them.
        self._contention_factor = (
            1 if self.is_cpu_saturated or not running else 1 + epoch_stats.queued / running
        )
        self.has_cpu_contention = self._contention_factor >= 2  # queued for at least as long as running
        worker_count = max(1, epoch_stats.workers)
        parallelism = min(worker_count, cpu_count) if self.is_cpu_saturated else worker_count
        self.stage_seconds = {
            PipelineStage.STORAGE: epoch_stats.storage / worker_count + epoch_stats.sweeping,
            PipelineStage.CPU: epoch_stats.cpu / parallelism + epoch_stats.sampling,
            PipelineStage.TRANSFER: epoch_stats.transfer / parallelism + epoch_stats.receiving,
        }
        stages_by_time = sorted(self.stage_seconds, key=self.stage_seconds.__getitem__, reverse=True)
        min_limiting_seconds = _LIMITING_LOAD_FRACTION * self.stage_seconds[stages_by_time[0]]
        self.limiting_stages = [
            stage
            for stage in stages_by_time
            if is_starved and self.stage_seconds[stage] >= min_limiting_seconds
        ]
        self.bottleneck = (
            self.limiting_stages[0].value
            if self.limiting_stages
            else "cpu"
            if self.is_startup_bound
            else "none"
        )
        fetching = epoch_stats.storage + running + epoch_stats.queued
        self.idle_fraction = 1 - fetching / max(
            worker_count * (epoch_stats.first_fetch + epoch_stats.waiting + epoch_stats.training), 1e-9
        )

    def estimate_speedup_without(self, *stages: PipelineStage) -> float:
        """Estimates the speedup if `stages` took no time."""
        return self.estimate_speedup_with(
            **{field_name: 0.0 for stage in stages for field_name in _STAGE_TIMING_FIELDS[stage]}
        )

    def estimate_speedup_with(self, **changes: float) -> float:
        """Estimates the speedup if the EpochStats fields named in `changes` had those values."""
        epoch_stats = dataclasses.replace(self.epoch_stats, **changes)  # type: ignore[arg-type]
        return self._compute_speedup(self._estimate_epoch_seconds(epoch_stats))

    def estimate_fetch_speedup(self, saved_fraction: float) -> float:
        """Estimates the speedup if `saved_fraction` of the fetch time were eliminated."""
        return self.estimate_speedup_with(
            cpu=self.epoch_stats.cpu * (1 - saved_fraction),
            storage=self.epoch_stats.storage * (1 - saved_fraction),
        )

    def estimate_worker_speedup(self, worker_count: int) -> float:
        """Estimates the speedup with `worker_count` workers, including their startup and IPC overhead."""
        epoch, (leaf_count, nbytes) = self.epoch_stats, self._batch_footprint
        if not worker_count:
            single_process_stats = dataclasses.replace(
                epoch, workers=0, transfer=0.0, receiving=epoch.staging
            )
            return epoch.total_seconds / max(
                self._estimate_epoch_seconds(single_process_stats) + epoch.first_indices, 1e-9
            )
        new_stats = dataclasses.replace(epoch, workers=worker_count)
        launch_seconds = epoch.launch_seconds * worker_count / max(1, epoch.workers)
        if not epoch.workers:
            send_seconds = epoch.batches * (_SEND_SECONDS_PER_BATCH + _SEND_SECONDS_PER_LEAF * leaf_count)
            new_stats.cpu, launch_seconds = (
                _WORKER_SLOWDOWN_FACTOR * epoch.cpu,
                _WORKER_LAUNCH_SECONDS * worker_count,
            )
            new_stats.transfer += send_seconds + epoch.batches * nbytes * _SEND_SECONDS_PER_BYTE
            new_stats.receiving += send_seconds
            new_stats.beside += send_seconds
        min_seconds = min(max(epoch.first_fetch, epoch.slowest_fetch), self._estimate_epoch_seconds(epoch))
        return self._compute_speedup(
            max(self._estimate_epoch_seconds(new_stats), min_seconds) + launch_seconds - epoch.launch_seconds
        )

    def _compute_speedup(self, seconds: float) -> float:
        """Returns the speedup if the steady state took `seconds` and unmodeled time were unchanged."""
        modeled_seconds = self._estimate_epoch_seconds(self.epoch_stats)
        unmodeled_seconds = max(0.0, self.epoch_stats.total_seconds - modeled_seconds)
        return min(
            (modeled_seconds + unmodeled_seconds) / max(seconds + unmodeled_seconds, 1e-9),
            1 / max(1 - self.wait_fraction, 1e-2),
        )

    def _estimate_epoch_seconds(self, epoch_stats: EpochStats) -> float:
        running = epoch_stats.cpu + epoch_stats.transfer
        fetching = epoch_stats.storage + running * self._contention_factor
        main_thread_seconds = (
            epoch_stats.training
            + epoch_stats.sampling
            + epoch_stats.sweeping
            + epoch_stats.receiving
            - epoch_stats.staging
        )
        if not epoch_stats.workers:
            return max(main_thread_seconds + fetching, epoch_stats.staging)
        # Less than the worker count if some workers get no batch in the last round.
        parallelism = epoch_stats.batches / math.ceil(epoch_stats.batches / epoch_stats.workers)
        return max(
            main_thread_seconds,
            fetching / parallelism,
            (running + epoch_stats.beside) / self.cpu_count,
            epoch_stats.staging,
        )
