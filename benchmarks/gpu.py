"""Runs the GPU benchmarks and then the GPU tests.

Each part runs in its own process with a timeout. The timeouts add up to less than ten minutes. The baseline
is torch with pin_memory=True and non_blocking=True.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import sysconfig
import time
import tomllib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks import data
from benchmarks.recipes import MEAN, STD
from fastload import FastDataLoader
from fastload.device import cuda, transfer
from fastload.image import native

REPOSITORY_ROOT = Path(__file__).parents[1]
WARM_UP_STEPS = 10
WARM_UP_ROUNDS = 3  # a round is one batch per worker, and two rounds are prefetched at the start
MEASUREMENT_SECONDS = 2
PERFORMANCE_TARGETS = {"loading alone": "20,000 images/s", "resnet50": "95%", "resnet18": "85%"}


class PreloadedImageDataset(Dataset):
    """Needs no decoding, so any wait is for a host-to-device copy."""

    def __init__(self):
        self.images = torch.randn(16, 3, 224, 224)

    def __len__(self):
        return 128 * 100

    def __getitem__(self, index):
        return self.images[index % 16], index % 10


def create_resnet_case():
    return PreloadedImageDataset(), 128, models.resnet18(num_classes=10)


def create_tabular_case():
    rows = TensorDataset(torch.randn(256_000, 64), torch.randint(10, (256_000,)))
    return rows, 256, nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))


def measure_step_times(loader, model, optimizer):
    """Returns the milliseconds per step, and the fraction of time that the GPU was idle between steps."""
    events = []
    for step, batch in enumerate(loader):
        inputs, labels = (field.cuda(non_blocking=True) for field in batch)
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            events = []
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        events[-1][1].record()
    torch.cuda.synchronize()
    milliseconds = events[0][0].elapsed_time(events[-1][1])  # The host's clock would include worker shutdown.
    busy_milliseconds = sum(begin.elapsed_time(end) for begin, end in events)
    return milliseconds / len(events), 1 - busy_milliseconds / milliseconds


def benchmark_copying(options):
    for name, create_case in (("tabular", create_tabular_case), ("resnet", create_resnet_case)):
        dataset, batch_size, model = create_case()
        optimizer = torch.optim.SGD(model.cuda().parameters(), 0.01)
        arguments = {"batch_size": batch_size, "shuffle": True, "num_workers": options.workers}
        loaders = [
            DataLoader(dataset, **arguments, pin_memory=True),
            FastDataLoader(dataset, **arguments, device="cuda"),
        ]
        rounds = [
            [measure_step_times(loader, model, optimizer) for loader in loaders]
            for _ in range(options.rounds)
        ]
        for loader, runs in zip(loaders, zip(*rounds, strict=True), strict=True):
            step, idle = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:8} {type(loader).__name__:15} {step:8.2f} ms per step, GPU idle {idle:.1%}")


def create_training_step(name):
    """Returns a training step for the torchvision model `name`, in bfloat16 and channels_last."""
    model = models.get_model(name).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def run_step(images, labels):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images.to(memory_format=torch.channels_last)), labels)
        loss.backward()
        optimizer.step()

    return run_step


def measure_images_per_second(batches, step, workers):
    """Times whole rounds, since workers deliver in bursts, and stops before the end of the epoch."""
    # The iterator must outlive the measurement, since deleting it waits for the workers.
    image_count, iterator = 0, iter(batches)
    for batch_count, batch in enumerate(iterator, 1):
        step(*batch)
        image_count += len(batch[0])
        if batch_count <= WARM_UP_ROUNDS * workers:
            torch.cuda.synchronize()
            image_count, start = 0, time.perf_counter()
        elif batch_count % workers == 0 and time.perf_counter() - start > MEASUREMENT_SECONDS:
            break
    torch.cuda.synchronize()
    return image_count / (time.perf_counter() - start)


def create_photo_loader(options, loader_class=FastDataLoader, **keywords):
    transforms = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset = ImageFolder(data.prepare_photos(3000, options.photos), T.Compose(transforms))
    dataset.samples *= 60
    keywords |= {"decode_cache_bytes": 0} if loader_class is FastDataLoader else {}  # as in a first epoch
    return loader_class(dataset, 256, shuffle=True, num_workers=options.workers, drop_last=True, **keywords)


def create_warmed_up_step(name, device_batch):
    """Returns the training step after cuDNN autotuning, during which workers would otherwise prefetch."""
    torch.backends.cudnn.benchmark = True
    train = create_training_step(name) if name.startswith("resnet") else lambda *_: None

    def run_step(*batch):
        train(*(field.cuda(non_blocking=True) for field in batch))

    for _ in range(WARM_UP_STEPS):
        run_step(*device_batch)
    return run_step


def create_device_batch():
    return torch.randn(256, 3, 224, 224).cuda(), torch.randint(100, (256,)).cuda()


def benchmark_decoding(options):
    loaders = {
        "torch, pinned": create_photo_loader(options, DataLoader, pin_memory=True),
        'device="cuda"': create_photo_loader(options, device="cuda"),
        "gpu_decode": create_photo_loader(options, gpu_decode=True),
        "both": create_photo_loader(options, device="cuda", gpu_decode=True),
    }
    device_batch, workers = create_device_batch(), max(1, options.workers)
    for name in PERFORMANCE_TARGETS:
        is_training, step = name.startswith("resnet"), create_warmed_up_step(name, device_batch)
        sources = {**loaders, "preloaded": itertools.repeat(device_batch)} if is_training else loaders
        rounds = [
            [measure_images_per_second(source, step, workers) for source in sources.values()]
            for _ in range(options.rounds)
        ]
        rates = list(map(statistics.median, zip(*rounds, strict=True)))
        for loader_name, rate in zip(sources, rates, strict=True):
            relative_speed = f", {rate / rates[-1]:.0%} of the speed on preloaded data" if is_training else ""
            print(f"{name:14} {loader_name:14} {rate:7,.0f} images/s{relative_speed}")
        print(f"{name:14} target for both, with 4 workers on an H100: {PERFORMANCE_TARGETS[name]}")
    print(loaders["both"].report())


def benchmark_stream_priority(options):
    """Compares the copy stream's priority with the default priority, 0."""
    step, rates = (
        create_warmed_up_step("resnet18", create_device_batch()),
        {cuda.COPY_STREAM_PRIORITY: [], 0: []},
    )
    for priority in [*rates] * options.rounds:
        cuda.COPY_STREAM_PRIORITY = priority
        transfer._device_states.clear()  # so that the next loader creates a new stream
        transfer._prefetchers.clear()
        with contextlib.closing(create_photo_loader(options, device="cuda", gpu_decode=True)) as loader:
            rates[priority].append(measure_images_per_second(loader, step, max(1, options.workers)))
    for priority, priority_rates in rates.items():
        print(f"resnet18       priority {priority:<5} {statistics.median(priority_rates):7,.0f} images/s")


def run_gpu_tests(options):
    files = [f"tests/device/test_{name}.py" for name in ("gpu", "kernels")]
    photos = {"PHOTOS": os.path.abspath(options.photos)} if options.photos else {}
    return subprocess.call(
        [sys.executable, "-m", "pytest", "--quiet", *files], env=os.environ | photos, cwd=REPOSITORY_ROOT
    )


PARTS = {
    "decoding": (benchmark_decoding, 250),
    "priority": (benchmark_stream_priority, 60),
    "copying": (benchmark_copying, 80),
    "tests": (run_gpu_tests, 150),
}


def build_extension():
    """Compiles the C extension, without which the results would not be representative."""
    (module,) = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "ext-modules"
    ]
    flags = ["-shared", "-fPIC", *module["extra-compile-args"], f"-I{sysconfig.get_path('include')}"]
    try:
        subprocess.run(
            ["cc", *flags, *module["sources"], "-o", "fastload/image/_kernel.abi3.so"],
            cwd=REPOSITORY_ROOT,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"The C extension is missing, and could not be built: {error}") from None


def run_in_subprocess(name):
    """Returns True if the part `name` succeeded within its timeout."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", *sys.argv[1:], "--part", name]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        return process.wait(PARTS[name][1]) == 0
    except subprocess.TimeoutExpired:
        print(f"The part {name} timed out after {PARTS[name][1]} seconds", flush=True)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="a directory of JPEGs to use instead of generated images")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--part", choices=list(PARTS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU")
    if options.part:
        if not native.IS_COMPILED:
            raise SystemExit("The C extension is disabled or cannot be imported")
        sys.exit(PARTS[options.part][0](options))
    if native.IS_MISSING:
        build_extension()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.workers} workers", flush=True)
    if failed := [name for name in options.only if not run_in_subprocess(name)]:
        raise SystemExit(
            f"Failed: {', '.join(failed)}. If a test failed, the timed batches may be incorrect."
        )


if __name__ == "__main__":
    main()
