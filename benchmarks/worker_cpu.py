"""Measures a worker's CPU time per photo in torch, in fastload, and with gpu_decode. It needs no GPU.

Each variant runs in a real worker process. With gpu_decode, its GpuPrograms are received and discarded.
"""

import functools
import statistics

import psutil
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import data, harness
from benchmarks.recipes import RECIPES
from benchmarks.workloads import create_training_transform
from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchTask
from fastload.options import LoaderOptions
from fastload.workers.arena import SharedMemoryArena
from fastload.workers.pool import WorkerPool

CASES = {"imagenet-chain": create_training_transform, **RECIPES}
BATCH_SIZE, PHOTO_COUNT = 64, 512
PREFETCH_BATCH_COUNT = 2


def measure_microseconds_per_photo(process, run_epoch, epoch_count):
    def get_cpu_seconds():
        return sum(psutil.Process(process.pid).cpu_times()[:2])

    start_seconds = get_cpu_seconds()
    for _ in range(epoch_count):
        run_epoch()
    return 1e6 * (get_cpu_seconds() - start_seconds) / (PHOTO_COUNT * epoch_count)


def create_torch_benchmark(dataset):
    loader = DataLoader(dataset, BATCH_SIZE, True, num_workers=1, persistent_workers=True)
    run_epoch = functools.partial(harness.time_epoch, loader)
    run_epoch()
    return functools.partial(measure_microseconds_per_photo, loader._iterator._workers[0], run_epoch, 1)


def create_fastload_benchmark(dataset, gpu_decode):
    fetch_config = FetchConfig.from_loader(
        DataLoader(dataset, BATCH_SIZE), LoaderOptions(gpu_decode=gpu_decode, decode_cache_bytes=0)
    )
    pool = WorkerPool(
        fetch_config,
        torch.multiprocessing.get_context("fork"),
        [SharedMemoryArena(PREFETCH_BATCH_COUNT + 2, gpu_decode)],
        PREFETCH_BATCH_COUNT,
    )
    pool.start_epoch(0)

    def run_epoch():
        tasks = torch.randperm(PHOTO_COUNT).view(-1, BATCH_SIZE).tolist()
        for index in range(len(tasks) + PREFETCH_BATCH_COUNT):
            if index >= PREFETCH_BATCH_COUNT:
                assert pool.receive_result(None).outcome == "batch"
                pool.send_free_blocks()
            if index < len(tasks):
                pool.submit_task(0, FetchTask(tasks[index], decodes_on_gpu=gpu_decode), can_defer=False)

    run_epoch()
    epoch_count = 8 if gpu_decode else 2  # the clock ticks every 10 ms
    return functools.partial(measure_microseconds_per_photo, pool.processes[0], run_epoch, epoch_count)


def main():
    options = harness.create_argument_parser(__doc__, CASES).parse_args()
    rows = []
    for name in options.only:
        dataset = ImageFolder(data.prepare_photos(PHOTO_COUNT, options.photos), CASES[name]())
        benchmarks = {
            "torch": create_torch_benchmark(dataset),
            "host": create_fastload_benchmark(dataset, False),
            "gpu": create_fastload_benchmark(dataset, True),
        }
        results = harness.run_interleaved(benchmarks, options.rounds)
        ratios = [
            torch_time / gpu_time
            for torch_time, gpu_time in zip(results["torch"], results["gpu"], strict=True)
        ]
        ratio = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        rows.append([name, *(f"{statistics.median(times):,.0f}" for times in results.values()), ratio])
    harness.print_table(["µs per photo", "torch", "fastload", "gpu_decode", "torch over gpu_decode"], rows)


if __name__ == "__main__":
    main()
