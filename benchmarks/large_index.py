"""Measures the time and memory to the twentieth batch of an ImageFolder with millions of files."""

import argparse
import functools
import multiprocessing
import statistics
import time

import psutil
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import data, harness
from benchmarks.workloads import create_training_transform
from fastload import FastDataLoader

BATCH_COUNT, EPOCH_COUNT = 20, 2


def get_pss_megabytes():
    current_process = psutil.Process()
    return (
        sum(process.memory_full_info().pss for process in [current_process, *current_process.children()])
        / 1e6
    )


def measure_epochs(loader_class, dataset, workers, connection):
    """Sends each epoch's wall time, main-process CPU time, and added PSS of all processes in MB."""
    loader, initial_megabytes, rows = (
        loader_class(dataset, 64, True, num_workers=workers),
        get_pss_megabytes(),
        [],
    )
    for _ in range(EPOCH_COUNT):
        start, start_cpu_seconds = time.perf_counter(), time.process_time()
        for batch_count, _ in enumerate(loader, 1):
            if batch_count == BATCH_COUNT:
                rows.append(
                    (
                        time.perf_counter() - start,
                        time.process_time() - start_cpu_seconds,
                        get_pss_megabytes() - initial_megabytes,
                    )
                )
                break
    connection.send(rows)


def measure_in_subprocess(*arguments):
    """Runs `measure_epochs` in a new process, so that no loader reuses memory that another freed."""
    parent_connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=measure_epochs, args=(*arguments, child_connection)
    )
    process.start()
    rows = parent_connection.recv()
    process.join()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    # Small images, so that decoding does not hide the cost of the index.
    dataset = ImageFolder(data.prepare_faces(2000), create_training_transform())
    dataset.transform.transforms[0].size = (32, 32)
    paths = [path for path, _ in dataset.samples]
    dataset.samples = dataset.imgs = [(paths[n % len(paths)], n % 200) for n in range(options.files)]
    dataset.targets = [label for _, label in dataset.samples]
    loader_classes = {"torch": DataLoader, "fastload": FastDataLoader}
    benchmarks = {
        name: functools.partial(measure_in_subprocess, loader_class, dataset, options.workers)
        for name, loader_class in loader_classes.items()
    }
    results = harness.run_interleaved(benchmarks, options.rounds)
    rows = [
        [
            name,
            str(epoch + 1),
            *(
                f"{statistics.median(values):.2f}"
                for values in zip(*(run[epoch] for run in runs), strict=True)
            ),
        ]
        for epoch in range(EPOCH_COUNT)
        for name, runs in results.items()
    ]
    harness.print_table(["Loader", "Epoch", "Seconds", "CPU seconds", "Added MB"], rows)


if __name__ == "__main__":
    main()
