"""Run by test_distributed.py under torchrun. Each rank writes its results as JSON."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

import fastload
from fastload.prefetch import readahead
from fastload.storage.sources import local_files
from fastload.system import resources


def collect_labels(loader):
    return [labels.tolist() for _, labels in loader]


def measure_requested_fraction(dataset):
    """Returns the fraction of the pack's bytes that this rank prefetches from a simulated cold disk."""
    requested = []
    local_files.measure_read_latency, local_files.prefetch_extent = (
        lambda *_: 0.008,
        lambda extent: requested.append(extent.length),
    )
    collect_labels(fastload.FastDataLoader(dataset, 4, sampler=DistributedSampler(dataset)))
    return sum(requested) / sum(dataset.byte_ranges(index)[0][2] for index in range(len(dataset)))


def main(root):
    torch.multiprocessing.set_start_method("fork")
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    datasets = {
        "folder": fastload.ImageFolder(root / "folder", lambda _: 0),
        "pack": fastload.PackedImageFolder(root / "pack", lambda _: 0),
        "lmdb": fastload.LMDBImageFolder(root / "lmdb", lambda _: 0),
    }
    orders = {}
    for name, dataset in datasets.items():
        for block_shuffle in (False, True):
            sampler = DistributedSampler(dataset)
            orders[f"{name} {block_shuffle}"] = collect_labels(
                fastload.FastDataLoader(
                    dataset, 7, sampler=sampler, num_workers=1, block_shuffle=block_shuffle
                )
            )
    orders["plain loader"] = collect_labels(
        DataLoader(dataset, 7, sampler=fastload.BlockShuffleSampler(dataset))
    )
    del os.environ["LOCAL_WORLD_SIZE"]  # as under mp.spawn
    budget_fraction = readahead.compute_default_budget() / resources.get_available_memory()
    results = {
        "orders": orders,
        "budget": budget_fraction,
        "bytes": measure_requested_fraction(datasets["pack"]),
    }
    (root / f"rank{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
