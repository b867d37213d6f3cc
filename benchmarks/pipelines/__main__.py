"""Benchmarks complete pipelines against torch, in first and later epochs: python -m benchmarks.pipelines.

A pipeline whose library is missing is skipped.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import data, harness
from benchmarks.pipelines import arrays, vision
from fastload import FastDataLoader
from fastload.system.content_hash import compute_content_hash

PIPELINES = {**vision.WORKLOADS, **arrays.WORKLOADS}
COMPARED_BATCH_COUNT = 2
_cache_size_offsets = itertools.count()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_loader_arguments(name, options):
    seed_all(0)
    directories = [data.DATA_DIRECTORY / "pipelines"]
    if name in vision.WORKLOADS:
        photos = data.prepare_photos(options.count, options.photos)
        directories = [photos, data.DATA_DIRECTORY / f"pipelines-{photos.name}"]
    dataset, arguments = PIPELINES[name](*directories)
    return {"dataset": dataset, **arguments, "num_workers": options.workers}


def create_loader(loader_class, name, options, **keywords):
    return loader_class(**build_loader_arguments(name, options), **keywords)


def time_epoch(loader, seed):
    seed_all(seed)
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def hash_batch(batch):
    """Hashes only the data: a graph batch has reference cycles, and MONAI's metadata contains addresses."""
    if isinstance(batch, dict):
        batch = {
            key: value.as_tensor() if hasattr(value, "as_tensor") else value for key, value in batch.items()
        }
    return compute_content_hash(batch.to_dict() if hasattr(batch, "to_dict") else batch, with_strides=True)


def hash_first_batches(loader):
    seed_all(0)
    batches = [hash_batch(batch) for batch in itertools.islice(loader, COMPARED_BATCH_COUNT)]
    return batches, compute_content_hash([torch.get_rng_state(), random.getstate(), np.random.get_state()])


def format_ratios(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def create_cached_loader(name, options, uncached):
    """Returns a cached loader and its second epoch's time relative to `uncached`, or Nones if uncacheable."""
    # A different size selects a different cache, which starts empty.
    size = options.cache_bytes + next(_cache_size_offsets)
    loader = create_loader(FastDataLoader, name, options, decode_cache_bytes=size)
    time_epoch(loader, 0)
    if loader.report().to_dict()["decode_cache"]["hit_rate"] is None:
        return None, None
    return loader, time_epoch(loader, 1) / time_epoch(uncached, 1)


def benchmark_pipeline(name, options):
    """Returns a table row. Some pipelines repeat files, so a first epoch is timed with the cache disabled."""
    torch_loader, uncached_loader = (
        create_loader(DataLoader, name, options),
        create_loader(FastDataLoader, name, options, decode_cache_bytes=0),
    )
    expected = hash_first_batches(torch_loader)
    is_same, uses_cache = hash_first_batches(uncached_loader) == expected, options.cache_bytes
    first_speedups, fill_costs, later_speedups = [], [], []
    for seed in range(options.rounds):
        cached_loader, fill_ratio = (
            create_cached_loader(name, options, uncached_loader) if uses_cache else (None, None)
        )
        torch_seconds = time_epoch(torch_loader, seed)
        first_speedups.append(torch_seconds / time_epoch(uncached_loader, seed))
        if uses_cache := cached_loader is not None:
            fill_costs.append(fill_ratio - 1)
            later_speedups.append(torch_seconds / time_epoch(cached_loader, seed))
    if uses_cache:
        new_cached_loader = create_loader(
            FastDataLoader, name, options, decode_cache_bytes=cached_loader.decode_cache_bytes
        )
        is_same &= hash_first_batches(new_cached_loader) == expected
    cache_cells = (
        (f"{statistics.median(fill_costs):+.0%}", format_ratios(later_speedups))
        if later_speedups
        else ("", "")
    )
    return name, format_ratios(first_speedups), *cache_cells, "equal" if is_same else "DIFFERENT"


def main():
    parser = harness.create_argument_parser(__doc__, PIPELINES)
    parser.add_argument("--cache-bytes", type=int, default=4 << 30, help="0 skips the later epochs")
    parser.add_argument("--count", type=int, default=1000, help="the vision pipelines' number of photos")
    parser.add_argument("--is-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.is_alone:
        print("| Pipeline | First epoch | Cost of filling the cache | Later epochs | Batches |")
        print("|---" * 5 + "|", flush=True)
        # One process per pipeline, or each fork would include the libraries of all earlier pipelines.
        for name in options.only:
            subprocess.run([sys.executable, "-m", __package__, *sys.argv[1:], "--is-alone", "--only", name])
        return
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    (name,) = options.only
    try:
        print(f"| {' | '.join(benchmark_pipeline(name, options))} |")
    except ImportError as error:
        print(f"| {name} | skipped: {error} | | | |")


if __name__ == "__main__":
    main()
