"""Measures what verification costs: the time to a job's first batch, and the CPU share of sampled checks."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks import data
from benchmarks.recipes import MEAN, STD
from fastload import FastDataLoader
from fastload.verification.verifier import FastPathVerifier


class HandWrittenDataset(Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def create_dataset(name, photos):
    if name == "rows":
        return TensorDataset(torch.randn(50_000, 32), torch.arange(50_000))
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset = ImageFolder(data.prepare_photos(1000, photos), T.Compose(steps))
    return dataset if name == "image-folder" else HandWrittenDataset(dataset.samples, dataset.transform)


def time_first_batch(options):
    """Runs in a new process, and prints the seconds from creating the loader to its first batch."""
    dataset = create_dataset(options.dataset, options.photos)
    loader_class = DataLoader if options.loader == "torch" else FastDataLoader
    start_time = time.perf_counter()
    iterator = iter(loader_class(dataset, options.batch_size, shuffle=True, num_workers=options.workers))
    next(iterator)
    print(time.perf_counter() - start_time)


def compare_first_batches(dataset_name, round_count):
    """Returns the median milliseconds of torch, of a first job in an environment, and of a later job."""

    def run_job(loader_name, cache_directory):
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--dataset", dataset_name]
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
        return 1000 * float(subprocess.check_output([*command, "--loader", loader_name], env=environment))

    rounds = []
    for _ in range(round_count):
        with tempfile.TemporaryDirectory() as cache_directory:
            rounds.append([run_job(name, cache_directory) for name in ("torch", "fastload", "fastload")])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_check_share(dataset_name, options):
    """Returns the number of sampled checks and their share of the CPU time, in epochs without workers."""
    check, check_seconds = FastPathVerifier.check_result, []

    def time_check(*arguments, **keywords):
        start_time = time.thread_time()
        result = check(*arguments, **keywords)
        check_seconds.append(time.thread_time() - start_time)
        return result

    dataset = create_dataset(dataset_name, options.photos)
    loader = FastDataLoader(dataset, options.batch_size, shuffle=True, decode_cache_bytes=0)
    FastPathVerifier.check_result, start_time = time_check, time.process_time()
    while time.process_time() - start_time < options.seconds:
        for _ in loader:
            pass
    FastPathVerifier.check_result = check
    return len(check_seconds), sum(check_seconds) / (time.process_time() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="a directory of JPEGs to use in place of generated images")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="CPU time over which checks are counted")
    parser.add_argument("--dataset", help=argparse.SUPPRESS)
    parser.add_argument("--loader", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.loader:
        return time_first_batch(options)
    print("| Dataset | First batch: torch | First job | Later jobs | Sampled checks | Their CPU share |")
    print("|---" * 6 + "|")
    for name in ("image-folder", "hand-written", "rows"):
        times = " | ".join(
            f"{milliseconds:.0f} ms" for milliseconds in compare_first_batches(name, options.rounds)
        )
        check_count, share = measure_check_share(name, options)
        print(f"| {name} | {times} | {check_count} | {share:.2%} |", flush=True)


if __name__ == "__main__":
    main()
