"""Applies each of the report's recommendations, and prints the estimated and the measured speedup.

It runs the pipelines of benchmarks.pipelines. With --lines, it prints each one's slowest line instead.
"""

import functools
import re
import statistics
import warnings

import numpy as np
import torch
from torch.utils.data import IterableDataset

import fastload
from benchmarks import data, harness
from benchmarks.pipelines import arrays
from benchmarks.pipelines.__main__ import PIPELINES, build_loader_arguments, hash_batch, seed_all, time_epoch


class OpenFilePileupDataset(arrays.PileupDataset):
    def __init__(self, pileups):
        vars(self).update(vars(pileups), opened={})

    def __getitem__(self, index):
        import h5py

        path, alleles = self.files[index].split(" ")
        if path not in self.opened:
            self.opened[path] = h5py.File(path, "r")["images"]
        image = self.opened[path][int(self.rows[index])]
        label = torch.tensor([int(digit) for digit in self.labels[index]])
        return self.transform(image), label, (*self.loci[index].split(" "), alleles)


class MappedVolumePatchDataset(arrays.VolumePatchDataset):
    def __init__(self, patches):
        vars(self).update(vars(patches))

    def read_volume(self, case):
        return [np.load(self.directory / f"{name}{case}.npy", mmap_mode="r") for name in ("image", "label")]


def pack_dataset(dataset):
    name = f"advice-{type(dataset).__name__}-{len(dataset)}.pack"
    return fastload.PackedDataset(
        data.build_once(name, functools.partial(fastload.pack, dataset, shuffle=False))
    )


# The dataset edit for each recommendation, keyed by the pipeline and a keyword of the recommendation.
ADVICE_EDITS = {
    ("hdf5_per_sample", "HDF5"): OpenFilePileupDataset,
    ("hf_padded", "with_format"): lambda table: table.with_format(None),
    ("volumes_npy", "mmap_mode"): MappedVolumePatchDataset,
    **{(name, "fastload.pack"): pack_dataset for name in ("latents_pt", "audio_flac", "audio_wav")},
}


def apply_advice(name, advice, dataset):
    """Returns the loader arguments that `advice` changes, or None if it cannot be applied automatically."""
    if match := re.match(r"(num_workers|prefetch_factor|persistent_workers)=(\d+|True)", advice):
        return {match[1]: match[2] == "True" or int(match[2])}
    edits = (
        edit
        for (pipeline_name, keyword), edit in ADVICE_EDITS.items()
        if pipeline_name == name and keyword in advice
    )
    return next(({"dataset": edit(dataset), "block_shuffle": False} for edit in edits), None)


def compare_batches(before, after):
    """Compares two loaders' batches. As in torch, worker settings change random numbers and sharding."""
    runs = []
    for loader in (before, after):
        seed_all(0)
        runs.append([hash_batch(batch) for batch in loader])
    if runs[0] == runs[1]:
        return "equal"
    if isinstance(before.dataset, IterableDataset):
        return f"{len(runs[0])} and {len(runs[1])} batches"
    changes_workers = (before.num_workers, before.persistent_workers) != (
        after.num_workers,
        after.persistent_workers,
    )
    return "different random numbers" if changes_workers else "DIFFERENT"


def generate_rows(name, options):
    arguments = build_loader_arguments(name, options) | {"decode_cache_bytes": 0}
    before = fastload.FastDataLoader(**arguments)
    for epoch in range(3):
        time_epoch(before, epoch)
    report = before.report().to_dict()
    if options.lines:
        yield from (
            (name, line["code"][:60], line["call"], f"{line['share']:.0%}") for line in report["lines"][:1]
        )
        return
    for advice in report["advice"]:
        if (changes := apply_advice(name, advice, before.dataset)) is not None:
            after = fastload.FastDataLoader(**arguments | changes)
            batches = compare_batches(before, after)
            speedups = [time_epoch(before, seed) / time_epoch(after, seed) for seed in range(options.rounds)]
            estimate = re.search(r"\(([^(]*x[^(]*)\)\.$", advice)
            yield (
                name,
                advice[:40],
                estimate[1] if estimate else "",
                f"{statistics.median(speedups):.2f}x",
                batches,
            )


def main():
    parser = harness.create_argument_parser(__doc__, PIPELINES)
    parser.add_argument("--lines", action="store_true")
    parser.add_argument("--count", type=int, default=500, help="the vision pipelines' number of photos")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "Pipeline | Line | Call | Share"
        if options.lines
        else "Pipeline | Advice | Estimated | Measured | Batches"
    )
    for name in options.only:
        try:
            for row in generate_rows(name, options):
                print(*row, sep=" | ", flush=True)
        except ImportError as error:
            print(f"{name} | skipped: {error}", flush=True)


if __name__ == "__main__":
    main()
