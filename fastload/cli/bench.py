"""The `bench` command, which compares torch's DataLoader with fastload on the user's data."""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset
from tqdm import tqdm

from fastload.cli.run import build_script_environment
from fastload.integrations.script_benchmark import SpeedupSummary
from fastload.loader import FastDataLoader
from fastload.profiler.recommendations import is_startup_recommendation
from fastload.storage.datasets.image_folder import ImageFolder
from fastload.storage.sources import local_files
from fastload.system import resources

_CACHE_FILL_EPOCHS = 2  # epochs needed to fill the decode cache


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = subparsers.add_parser("bench", help="compare torch's DataLoader with fastload on your data")
    command.add_argument(
        "directory", type=Path, nargs="?", help="contains one subdirectory of images per class"
    )
    command.add_argument(
        "--script",
        nargs=argparse.REMAINDER,
        help="benchmark a script's training loader; its arguments follow",
    )
    command.add_argument("--workers", type=int, help="default: the script's, or one per CPU up to 16")
    command.add_argument("--batch-size", type=int, help="only with a directory (default 64)")
    command.add_argument("--images", type=int, default=2000, help="number of samples to use (default 2000)")
    command.add_argument("--rounds", type=int, default=3, help="number of measurements (default 3)")
    command.add_argument(
        "--seconds", type=float, default=120, help="approximate time limit, met by using fewer samples"
    )
    command.set_defaults(run=_run_bench)


def _create_training_transform() -> Any:
    try:
        from torchvision import transforms  # optional, and slow to import
    except ImportError:
        raise ValueError("bench requires torchvision for its transforms: pip install torchvision") from None
    crop, flip = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    normalize = transforms.Normalize([0.5] * 3, [0.25] * 3)
    return transforms.Compose([crop, flip, transforms.ToTensor(), normalize])


def _measure_throughput(loader: DataLoader[Any], progress_bar: tqdm) -> float:
    start_time, sample_count = time.perf_counter(), 0
    try:
        for images, _ in loader:
            sample_count += len(images)
            progress_bar.update(len(images))
    except (OSError, RuntimeError) as error:
        raise ValueError(str(error).strip().rpartition("\n")[2]) from error
    return sample_count / (time.perf_counter() - start_time)


def _format_cache_summary(report: dict[str, Any], dataset_to_subset_ratio: float) -> str:
    """Extrapolates the decode cache's coverage from the benchmarked subset to the whole dataset."""
    cache = report["decode_cache"]
    if not cache["bytes"]:
        return f"Decode cache: {report['fast_paths'].get('Decode cache', 'not used')}"
    cached_fraction = min(
        1, cache["hit_rate"], cache["capacity"] / (cache["bytes"] * dataset_to_subset_ratio)
    )
    return f"Later epochs use the decode cache, which would hold {cached_fraction:.0%} of the whole dataset."


def _benchmark_script(arguments: argparse.Namespace) -> int:
    """Runs the script until `integrations/benchmark_hook.py`, which is injected into it, has finished."""
    if os.name != "posix":
        raise ValueError("--script needs Linux or macOS")
    if not os.path.exists(arguments.script[0]) and arguments.script[0] != "-m":
        raise FileNotFoundError(f"There is no script at {arguments.script[0]}")
    if arguments.batch_size is not None:
        raise ValueError(
            f"--script uses the script's batch size, but got --batch-size {arguments.batch_size}"
        )
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as status_directory:
        status_path = Path(status_directory, "status")
        settings = {
            "samples": arguments.images,
            "rounds": arguments.rounds,
            "workers": arguments.workers,
            "seconds": arguments.seconds,
            "status_directory": status_directory,
            "command_pid": os.getpid(),
        }
        environment = build_script_environment("FASTLOAD_BENCH", settings)
        command = [sys.executable, *arguments.script]
        process = subprocess.Popen(command, env=environment, start_new_session=True)
        try:
            while process.poll() is None and not status_path.is_symlink():
                time.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                # A catchable signal might make the script save a checkpoint.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status_path.is_symlink():
            return int(os.readlink(status_path))
    if process.returncode:
        raise ValueError(f"the script failed, with status {process.returncode}")
    raise ValueError("the script ended without building a DataLoader")


def _run_bench(arguments: argparse.Namespace) -> int:
    for flag, value, minimum in (
        ("--images", arguments.images, 1),
        ("--rounds", arguments.rounds, 1),
        ("--batch-size", arguments.batch_size, 1),
        ("--workers", arguments.workers, 0),
    ):
        if value is not None and value < minimum:
            raise ValueError(f"{flag} must be at least {minimum}, but got {value}")
    if not arguments.seconds > 0:
        raise ValueError(f"--seconds must be more than 0, but got {arguments.seconds}")
    if bool(arguments.directory) == bool(arguments.script):
        raise ValueError("bench requires either a directory or --script, but not both")
    return _benchmark_script(arguments) if arguments.script else _benchmark_directory(arguments)


def _benchmark_directory(arguments: argparse.Namespace) -> int:
    batch_size = arguments.batch_size or 64
    worker_count = (
        min(resources.get_usable_cpu_count(), 16) if arguments.workers is None else arguments.workers
    )
    dataset = ImageFolder(arguments.directory, _create_training_transform())
    settings: Any = {"batch_size": batch_size, "shuffle": True, "num_workers": worker_count}
    can_evict = hasattr(os, "posix_fadvise")
    epoch_count = 3 * arguments.rounds + 2 * can_evict + _CACHE_FILL_EPOCHS
    indices = torch.randperm(len(dataset))[: arguments.images].tolist()
    if len(indices) > (min_sample_count := batch_size * max(1, worker_count)):
        with tqdm(total=min_sample_count, desc="Calibrating", disable=None, leave=False) as progress_bar:
            rate = _measure_throughput(
                DataLoader(Subset(dataset, indices[:min_sample_count]), **settings), progress_bar
            )
        del indices[max(min_sample_count, int(min(len(indices), rate * arguments.seconds / epoch_count))) :]
    torch_loader = DataLoader(Subset(dataset, indices), **settings)
    uncached_loader = FastDataLoader(Subset(dataset, indices), **settings, decode_cache_bytes=0)
    cached_loader = FastDataLoader(Subset(dataset, indices), **settings)
    cold_rates = []
    advice = []
    with tqdm(total=epoch_count * len(indices), unit=" images", disable=None, leave=False) as progress_bar:
        if can_evict:
            for loader in (torch_loader, uncached_loader):
                for index in indices:
                    local_files.evict_from_page_cache(dataset.samples[index][0])
                cold_rates.append(_measure_throughput(loader, progress_bar))
            advice += uncached_loader.report().to_dict()["advice"]
        for _ in range(_CACHE_FILL_EPOCHS):
            _measure_throughput(cached_loader, progress_bar)
        rounds = [
            [
                _measure_throughput(loader, progress_bar)
                for loader in (torch_loader, uncached_loader, cached_loader)
            ]
            for _ in range(arguments.rounds)
        ]
    rows = {"first epoch, files not cached": [cold_rates]} if cold_rates else {}
    rows["first epoch, files in memory"] = [
        [torch_rate, fastload_rate] for torch_rate, fastload_rate, _ in rounds
    ]
    rows["later epochs"] = [[torch_rate, cached_rate] for torch_rate, _, cached_rate in rounds]
    cached_report = cached_loader.report().to_dict()
    cached_loader.close()
    advice += uncached_loader.report().to_dict()["advice"]
    uncached_loader.close()

    print(f"{len(indices):,} of {len(dataset):,} images, with the ImageNet training transforms")
    print(f"{'images/s':30}{'torch':>10}{'fastload':>10}  speed-up")
    for name, pairs in rows.items():
        torch_rate, fastload_rate = map(statistics.median, zip(*pairs, strict=True))
        speedup = SpeedupSummary(rate / baseline_rate for baseline_rate, rate in pairs)
        print(f"{name:30}{torch_rate:10,.0f}{fastload_rate:10,.0f}  {speedup}")
    print(_format_cache_summary(cached_report, len(dataset) / len(indices)))
    print(f"Recommended: FastDataLoader(dataset, {batch_size=}, shuffle=True, num_workers={worker_count})")
    for line in dict.fromkeys(advice):
        if len(indices) == len(dataset) or not is_startup_recommendation(line):
            print(f"For more, try {line}")
    return 0
