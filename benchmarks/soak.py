"""Soak test: many epochs of many loaders, with killed workers, breaks, exceptions and retained batches.

It fails on an incorrect batch, a memory leak, or a pipe, file lock or process that outlives its epoch.
"""

import argparse
import contextlib
import fcntl
import gc
import multiprocessing
import os
import random
import select
import signal
import statistics
import tempfile
from collections import Counter, deque

import psutil
import torch
from torch.utils.data import Dataset

from fastload import FastDataLoader

EVENTS = ("whole", "break", "kill", "raise")
TIMEOUT_SECONDS = 60


class IndexFilledDataset(Dataset):
    """Every value in a sample is its index."""

    error_index = None

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index == self.error_index:
            raise ArithmeticError(index)
        return torch.full((30_000,), float(index)), index


def check_batch(values, indices):
    if not (values == indices[:, None]).all():
        raise AssertionError(f"the batch of {indices.tolist()} is wrong or was overwritten")


def run_epoch(loader, event, rng, retained_batches):
    can_raise = isinstance(loader.dataset, IndexFilledDataset)
    if can_raise:
        loader.dataset.error_index = rng.randrange(96) if event == "raise" else None
    batches, event_step, seen_indices = iter(loader), rng.randrange(len(loader)), []
    try:
        for step, (values, indices) in enumerate(batches):
            check_batch(values, indices)
            seen_indices += indices.tolist()
            if rng.random() < 0.1:
                retained_batches.append((rng.choice([values, values.detach(), values[:, 9:]]), indices))
            if step == event_step and event == "break":
                return
            if step == event_step and event == "kill":
                worker = rng.choice(batches._workers)
                os.kill(worker.pid, signal.SIGKILL)
                worker.join()
    except ArithmeticError:
        assert event == "raise"
    except RuntimeError as error:
        assert event == "kill" and "killed by signal" in str(error), error
    else:
        assert sorted(seen_indices) == list(range(96))


@contextlib.contextmanager
def assert_no_leaked_resources():
    """Checks that no worker keeps a pipe or a file lock that was open during the epoch."""
    children, (reader, writer) = set(multiprocessing.active_children()), os.pipe()
    with tempfile.NamedTemporaryFile() as lock, open(reader, "rb") as pipe:
        with open(lock.name) as holder, open(writer, "wb"):
            fcntl.flock(holder, fcntl.LOCK_EX)
            yield
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert select.select([pipe], [], [], 0)[0], "a worker still holds the pipe"
    assert set(multiprocessing.active_children()) <= children, "a worker is still running"


def measure_resource_usage():
    current_process, shared = psutil.Process(), 0
    for name in os.listdir("/proc/self/fd"):
        try:
            shared += (
                os.stat(f"/proc/self/fd/{name}").st_blocks * 512
                if "memfd" in os.readlink(f"/proc/self/fd/{name}")
                else 0
            )
        except OSError:
            continue
    return {
        "private MB": (current_process.memory_info().rss - current_process.memory_info().shared) / 1e6,
        "shared MB": shared / 1e6,
        "descriptors": current_process.num_fds(),
        "processes": len(current_process.children()),
    }


def run_soak_test(epochs, seed, loaders):
    """Returns the event counts, and the median resource usage in the second and last quarters of the run."""
    rng, retained_batches, usage_samples, counts = random.Random(seed), deque(maxlen=8), [], Counter()
    torch.manual_seed(seed)
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 2, "timeout": TIMEOUT_SECONDS}
    rows = [(torch.full((9000,), float(n)), n) for n in range(96)]
    other_loaders = [
        FastDataLoader(rows if number % 2 else IndexFilledDataset(), **arguments) for number in range(loaders)
    ]
    persistent_loader = FastDataLoader(
        [IndexFilledDataset()[n] for n in range(96)], **arguments, persistent_workers=True
    )
    gc.disable()  # cleanup must not depend on the garbage collector
    try:
        for _ in range(epochs):
            counts[event := rng.choice(EVENTS)] += 1
            loader = persistent_loader if rng.random() < 0.25 else rng.choice(other_loaders)
            with contextlib.nullcontext() if loader is persistent_loader else assert_no_leaked_resources():
                run_epoch(loader, event, rng, retained_batches)
            for batch in retained_batches:
                check_batch(*batch)
            usage_samples.append(measure_resource_usage())
    finally:
        gc.enable()
        persistent_loader.close()
    quarters = usage_samples[epochs // 4 : epochs // 2], usage_samples[-epochs // 4 :]
    return counts, *(
        {name: statistics.median(row[name] for row in rows) for name in rows[0]} for rows in quarters
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loaders", type=int, default=60)
    counts, early, late = run_soak_test(**vars(parser.parse_args()))
    print(f"No hang and no wrong batch in {dict(counts)}")
    for name in early:
        print(f"{name}: {early[name]:.0f} early, {late[name]:.0f} late")
    if any(late[name] > 1.1 * early[name] + 10 for name in early):
        raise SystemExit("Resource usage grew during the run, which indicates a leak")


if __name__ == "__main__":
    main()
