"""Measures the PSS of the main process and its workers, and its drift over many epochs. Linux only."""

import contextlib
import multiprocessing
import statistics
import time

import psutil
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import data, harness, workloads
from fastload import FastDataLoader


def get_pss_megabytes(pid):
    """Returns the PSS of `pid` and its descendants. It omits unmapped shared memory (queued batches)."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e6


def run_training_loop(loader_class, directory, workers, epoch_count, current_epoch):
    dataset = ImageFolder(directory, workloads.create_training_transform())
    loader = loader_class(dataset, 64, True, num_workers=workers, multiprocessing_context="fork")
    for current_epoch.value in range(epoch_count):
        for images, _ in loader:
            images.numpy().max()  # a batch counts towards PSS only once it has been read
    current_epoch.value = -1


def sample_memory(loader_class, directory, workers, epoch_count):
    """Samples from another process, since a loader's peak occurs between batches."""
    context = multiprocessing.get_context("spawn")
    current_epoch, samples = context.Value("i", -1), [[] for _ in range(epoch_count)]
    process = context.Process(
        target=run_training_loop, args=(loader_class, directory, workers, epoch_count, current_epoch)
    )
    process.start()
    while process.is_alive():
        if (epoch := current_epoch.value) >= 0:
            samples[epoch].append(get_pss_megabytes(process.pid))
        time.sleep(0.02)
    return samples


def main():
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    options = parser.parse_args()
    directory, rows = data.prepare_photos(3000, options.photos), []
    for loader_class, epoch_count in ((DataLoader, 5), (FastDataLoader, options.epochs)):
        samples = sample_memory(loader_class, directory, options.workers, epoch_count)
        peaks, medians = list(map(max, samples)), list(map(statistics.median, samples))
        megabytes = (max(peaks), statistics.median(medians[:5]), statistics.median(medians[-5:]))
        rows.append((loader_class.__name__, str(epoch_count), *(f"{value:.0f}" for value in megabytes)))
    harness.print_table(["PSS, MB", "Epochs", "Peak", "Median, first five", "Median, last five"], rows)


if __name__ == "__main__":
    main()
