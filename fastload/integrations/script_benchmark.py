"""Benchmarks FastDataLoader against torch's DataLoader on a script's dataset, sampler and `collate_fn`."""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from fastload.integrations.install import uninstall
from fastload.iterator import dataloader_patch
from fastload.iterator.epoch_order import is_block_shuffle_enabled
from fastload.loader import FastDataLoader
from fastload.options import LoaderOptions
from fastload.profiler.recommendations import is_startup_recommendation
from fastload.samplers.block_shuffle import can_shuffle
from fastload.samplers.wrappers import get_index_sampler, get_unbatched_sampler
from fastload.system import fallback
from fastload.system.compat import torch_private
from fastload.system.content_hash import compute_content_hash

_COPIED_ARGUMENTS = ("collate_fn", "pin_memory", "worker_init_fn", "generator")
_COPIED_WORKER_ARGUMENTS = ("multiprocessing_context", "prefetch_factor")
_MIN_BATCHES_PER_WORKER = 8
_STARTUP_BATCHES_PER_WORKER = 2
_MAX_MATERIALIZATIONS_SHOWN = 5
_MIN_SPEEDUP = 1.05
_EXTRA_PASS_COUNT = 6  # three to compare batches, and three for the decode cache


class SpeedupSummary:
    """Summarizes the per-round ratios of fastload's throughput to torch's."""

    def __init__(self, ratios: Iterable[float]) -> None:
        self._ratios = sorted(ratios)
        self.is_significant = self._ratios[0] >= _MIN_SPEEDUP

    def __str__(self) -> str:
        low, high = self._ratios[0], self._ratios[-1]
        spread = f"{low:.1f}x to {high:.1f}x" if self._ratios[1:] else "one round"
        is_noise = not self.is_significant and high > 1 / _MIN_SPEEDUP
        return (
            f"none beyond the noise ({spread})"
            if is_noise
            else f"{statistics.median(self._ratios):.1f}x ({spread})"
        )


def _try_hash_batch(batch: object) -> str | None:
    with fallback.suppress_and_log("comparing a batch"):  # it runs the script's own pickling code
        return compute_content_hash(batch)
    return None


class _LoaderBenchmark:
    def __init__(
        self, loader: DataLoader[Any], sample_count: int, num_workers: int | None, progress_bar: tqdm
    ) -> None:
        self._script_loader, self._progress_bar = loader, progress_bar
        self._num_workers = num_workers = loader.num_workers if num_workers is None else num_workers
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
        self._batch_count = max(-(-sample_count // batch_size), _MIN_BATCHES_PER_WORKER * num_workers)
        self._build_loaders()

    def _build_loaders(self, **settings: Any) -> None:
        """Creates the torch and fastload loaders from the script's dataset, sampler and `collate_fn`."""
        loader, argument_names = (
            self._script_loader,
            _COPIED_ARGUMENTS + _COPIED_WORKER_ARGUMENTS if self._num_workers else _COPIED_ARGUMENTS,
        )
        settings.update(
            {name: getattr(loader, name) for name in argument_names}, num_workers=self._num_workers
        )
        if isinstance(loader.dataset, IterableDataset):
            settings.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
        elif loader.batch_sampler is None:
            settings.update(batch_size=None, sampler=loader.sampler)
        else:
            settings.update(batch_sampler=loader.batch_sampler)
        self.torch_loader = DataLoader(loader.dataset, **settings)
        self.uncached_loader = FastDataLoader(
            loader.dataset, block_shuffle=False, decode_cache_bytes=0, **settings
        )
        self.cached_loader = FastDataLoader(loader.dataset, block_shuffle=False, **settings)

    def apply_persistent_workers(self) -> None:
        """Copies the script's `persistent_workers`. Compare batches first: such workers are not reseeded."""
        if self._script_loader.persistent_workers and self._num_workers:
            self.uncached_loader.close()
            self._build_loaders(persistent_workers=True)
            for loader in (self.torch_loader, self.uncached_loader):
                self.measure_throughput(loader, 0)

    def _iterate_batches(self, loader: DataLoader[Any], seed: int) -> Iterator[Any]:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        samplers = self._script_loader.sampler, getattr(self._script_loader.batch_sampler, "sampler", None)
        for owner in (self._script_loader, *samplers):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        for batch in itertools.islice(loader, self._batch_count):
            self._progress_bar.update()
            yield batch

    def calibrate_batch_count(self, budget_seconds: float, pass_count: int) -> list[str | None]:
        """Returns torch's batch hashes, and limits the batches per pass to fit `budget_seconds`."""
        deadline, hashes = time.monotonic() + budget_seconds / pass_count, []
        min_batch_count = (_STARTUP_BATCHES_PER_WORKER + 1) * self._num_workers + 1
        for batch in self._iterate_batches(self.torch_loader, 0):
            hashes.append(_try_hash_batch(batch))
            if len(hashes) >= min_batch_count and time.monotonic() > deadline:
                self._batch_count = len(hashes)
                break
        self._progress_bar.total = pass_count * len(hashes)
        return hashes

    def hash_batches(self, loader: DataLoader[Any]) -> list[str | None]:
        return list(map(_try_hash_batch, self._iterate_batches(loader, 0)))

    def measure_throughput(self, loader: DataLoader[Any], seed: int) -> float:
        """Returns batches per second. A partial epoch excludes worker startup, which would dominate it."""
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in self._iterate_batches(loader, seed))
        if len(times) > self._batch_count:
            del times[: _STARTUP_BATCHES_PER_WORKER * self._num_workers]
        return (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0


def _benchmark_cached_epochs(benchmark: _LoaderBenchmark, torch_rates: list[float]) -> Iterator[str]:
    """Reads the same samples three times: the decode cache observes them, stores them, then returns them."""
    benchmark.measure_throughput(benchmark.cached_loader, 0)
    if benchmark.cached_loader.report().to_dict()["decode_cache"]["hit_rate"] is not None:
        _, fastload_rate = (benchmark.measure_throughput(benchmark.cached_loader, 0) for _ in range(2))
        status = benchmark.cached_loader.report().to_dict()["fast_paths"]["Decode cache"]
        speedup = SpeedupSummary(fastload_rate / torch_rate for torch_rate in torch_rates)
        yield f"In later epochs, if the data fits the decode cache: {fastload_rate:,.1f}. Speed-up: {speedup}"
        yield f"Decode cache, for these samples: {status}"
    benchmark.cached_loader.close()


def _compare_batches(
    benchmark: _LoaderBenchmark, expected_hashes: list[str | None]
) -> tuple[bool | None, str]:
    """Returns whether the batches are equal (None if they cannot be compared), and a message to print."""
    if None in expected_hashes:
        return None, "The batches cannot be compared: they cannot be pickled."
    if benchmark.hash_batches(benchmark.torch_loader) != expected_hashes:
        return None, "The batches cannot be compared: torch's batches differ between runs with the same seed."
    if benchmark.hash_batches(benchmark.uncached_loader) == expected_hashes:
        return True, "The batches are equal, bit for bit."
    return False, "The batches DIFFER from torch's. Please report this."


def _generate_recommendations(loader: DataLoader[Any], is_installed: bool) -> Iterator[str]:
    loader_type = type(loader)
    if isinstance(loader, FastDataLoader):
        yield f"The benchmark excluded this {loader_type.__name__}'s own options, such as block_shuffle."
    elif torch_private.has_custom_iterator(loader_type):
        yield f"fastload does not support {loader_type.__name__}. Use a DataLoader to get this speed-up."
    elif not is_installed:
        yield "Recommended: start the script with `fastload run`, or call `fastload.install()` in it"
    if can_shuffle(get_index_sampler(loader), loader.dataset) and is_block_shuffle_enabled(
        loader.dataset, LoaderOptions()
    ):
        yield "Outside this benchmark, fastload block-shuffles this dataset, unless block_shuffle=False."


def run_benchmark(
    loader: DataLoader[Any],
    creation_location: str | None,
    samples: int,
    rounds: int,
    workers: int | None,
    seconds: float,
) -> int:
    """Prints the result, and returns the command's exit status."""
    is_installed = dataloader_patch.get_loader_options(loader) is not None
    uninstall()  # otherwise both loaders would iterate with fastload
    progress_bar = tqdm(desc="Benchmarking", unit=" batches", disable=None, leave=False)
    benchmark, dataset_name = (
        _LoaderBenchmark(loader, samples, workers, progress_bar),
        type(loader.dataset).__name__,
    )
    if not (expected_hashes := benchmark.calibrate_batch_count(seconds, _EXTRA_PASS_COUNT + 2 * rounds)):
        print(f"fastload: error: the script's loader over {dataset_name} yields no batches", file=sys.stderr)
        return 1
    is_same, comparison = _compare_batches(benchmark, expected_hashes)
    benchmark.apply_persistent_workers()
    # Each run uses a different seed, so that on a large dataset neither loader warms the page cache for the
    # other.
    rates = [
        (
            benchmark.measure_throughput(benchmark.torch_loader, 2 * round_index + 1),
            benchmark.measure_throughput(benchmark.uncached_loader, 2 * round_index + 2),
        )
        for round_index in range(rounds)
    ]
    if not all(map(all, rates)):
        print(
            f"fastload: error: {dataset_name} is exhausted, but the benchmark needs several passes",
            file=sys.stderr,
        )
        return 1
    torch_rate, fastload_rate = map(statistics.median, zip(*rates, strict=True))
    speedup = SpeedupSummary(rate / reference_rate for reference_rate, rate in rates)
    cached_epoch_lines = list(
        _benchmark_cached_epochs(benchmark, [reference_rate for reference_rate, _ in rates])
    )
    progress_bar.close()
    report = benchmark.uncached_loader.report().to_dict()
    benchmark.uncached_loader.close()
    is_iterable = isinstance(loader.dataset, IterableDataset)
    order = "its own order" if is_iterable else type(get_unbatched_sampler(loader)).__name__
    print(f"The {type(loader).__name__}" + (f" built at {creation_location}" if creation_location else ""))
    print(
        f"{len(expected_hashes):,} batches of {dataset_name}, by {order}, "
        f"with num_workers={benchmark.uncached_loader.num_workers}"
    )
    print(
        f"Batches/s: torch {torch_rate:,.1f}, fastload {fastload_rate:,.1f} in a first epoch. "
        f"Speed-up: {speedup}"
    )
    print(*cached_epoch_lines, comparison, sep="\n")
    has_images = report["counters"]["images_deferred"] or report["counters"]["forced"]
    if status := report["fast_paths"].get(path := "Fused transforms" if has_images else "Batch gather"):
        print(f"{path}: {status}")
    for row in report["counters"]["forced"][:_MAX_MATERIALIZATIONS_SHOWN]:
        call_site = " in ".join(filter(None, [row["call"], row["caller"]]))
        print(f"Materialized pixels: {call_site}: {row['reason']}")
    if not speedup.is_significant:
        print(
            "fastload shows no clear gain here. A short benchmark favors torch: "
            "try larger --images and --seconds."
        )
    elif is_same is not False:
        for line in _generate_recommendations(loader, is_installed):
            print(line)
    for line in report["advice"]:
        # Startup recommendations do not apply to a partial epoch.
        if report["epochs"][-1]["closing"] or not is_startup_recommendation(line):
            print(f"For more, try {line}")
    return int(is_same is False)
