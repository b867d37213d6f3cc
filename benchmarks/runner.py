"""Runs one loader in its own process, one epoch for each line of stdin, and prints the results as JSON."""

import contextlib
import json
import math
import os
import struct
import sys
import time
from pathlib import Path

import psutil

from benchmarks.cases import CASES
from benchmarks.loader_variants import LOADER_VARIANTS

MAX_COLD_TORCH_SECONDS = 8


def get_cpu_seconds():
    total, current_process = 0, psutil.Process()
    for process in (current_process, *current_process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def read_disk_counters():
    """Returns the simulated disk's read count, seek count and bytes read."""
    path = os.environ.get("SLOW_STATS")
    return struct.unpack("<3Q", Path(path).read_bytes()) if path else (0, 0, 0)


def get_batch_size(batch, case):
    if not case.batch_size:
        return 1
    return len(
        batch
        if dict(case.loader_arguments).get("collate_fn") is list
        else batch[-1 if type(batch[0]) is list else 0]
    )


def measure_epoch(loader, case, step_rate, max_seconds):
    start_counters, start_cpu_seconds, first_batch_seconds, sample_count, training_seconds, progress = (
        read_disk_counters(),
        get_cpu_seconds(),
        None,
        0,
        0,
        [],
    )
    start = time.perf_counter()
    for batch in loader:
        size = get_batch_size(batch, case)
        sample_count, seconds = sample_count + size, time.perf_counter() - start
        first_batch_seconds = first_batch_seconds or seconds
        if case.storage != "warm":
            progress.append((sample_count, read_disk_counters()[2] - start_counters[2]))
        if case.first_batch_only or seconds > max_seconds:
            break
        if step_rate:
            # Touch every page, as a copy to the GPU would.
            batch[0].numpy().reshape(-1, order="A")[::1024].sum()
            time.sleep(max(0, start + seconds + size / step_rate - time.perf_counter()))
            training_seconds += time.perf_counter() - start - seconds
    seconds = first_batch_seconds if case.first_batch_only else time.perf_counter() - start
    return {
        "rate": sample_count / seconds,
        "first": first_batch_seconds,
        "cpu": (get_cpu_seconds() - start_cpu_seconds) / sample_count,
        "idle": 1 - training_seconds / seconds,
        "seeks": (read_disk_counters()[1] - start_counters[1]) / sample_count,
        "read": (read_disk_counters()[2] - start_counters[2])
        / sample_count
        * len(getattr(loader, "dataset", ()))
        if progress
        else 0,
        "ahead": max(
            (
                read_bytes - consumed_count / sample_count * progress[-1][1]
                for consumed_count, read_bytes in progress
            ),
            default=0,
        ),
    }


def main(case_name, loader_name, action, path, workers, readahead_bytes):
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # third-party loaders print to stdout
    case, variant = CASES[case_name], LOADER_VARIANTS[loader_name]
    if action == "convert":
        return print(json.dumps(str(variant.convert_data(Path(path)))), file=output)
    arguments = {"batch_size": case.batch_size, "shuffle": True, **dict(case.loader_arguments)}
    arguments["num_workers"] = int(workers) if case.num_workers is None else case.num_workers
    if variant.limits_readahead:
        arguments["readahead_bytes"] = int(readahead_bytes)
    loader = variant.create_loader(case, os.environ.get("SLOW_DATA", path), **arguments)
    has_time_limit = case.storage != "warm" and loader_name == "torch" and not case.torch_runs_full_epoch
    for line in sys.stdin:
        if case.first_batch_only:  # a new loader, as at the start of a script
            uncached = {"decode_cache_bytes": 0} if hasattr(loader, "decode_cache_bytes") else {}
            loader = type(loader)(loader.dataset, **arguments, **uncached)
        result = measure_epoch(
            loader, case, json.loads(line), MAX_COLD_TORCH_SECONDS if has_time_limit else math.inf
        )
        # Let prefetching finish before the next loader is timed.
        time.sleep(0.5 if case.first_batch_only else 0.2)
        print(json.dumps(result), file=output)


if __name__ == "__main__":
    main(*sys.argv[1:])
