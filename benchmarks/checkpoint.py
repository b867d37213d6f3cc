"""Compares the throughput and resume time of ResumableDataLoader and torchdata's StatefulDataLoader."""

import functools
import importlib.util
import itertools
import random
import statistics
import time

import numpy as np
import torch
from torch.utils import data

from benchmarks import harness
from fastload import ResumableDataLoader

SAMPLE_COUNT, BATCH_SIZE, SEQUENCE_LENGTH = 16_384, 32, 256
CHECKPOINT_STEP = SAMPLE_COUNT // BATCH_SIZE * 3 // 4
TOKENS = np.random.default_rng(0).integers(50_000, size=(SAMPLE_COUNT, SEQUENCE_LENGTH), dtype=np.uint16)


class TokenDataset(data.Dataset):
    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return torch.from_numpy(TOKENS[index].astype(np.int64))


class StatelessIterableDataset(data.IterableDataset):
    """Has no state_dict, so both loaders must replay it to resume."""

    def get_worker_rows(self):
        info = data.get_worker_info()
        return TOKENS[info.id :: info.num_workers] if info else TOKENS

    def __iter__(self):
        return (torch.from_numpy(row.astype(np.int64)) for row in self.get_worker_rows())


class StatefulIterableDataset(StatelessIterableDataset):
    yielded_count = 0

    def __iter__(self):
        for row in self.get_worker_rows()[self.yielded_count :]:
            self.yielded_count += 1
            yield torch.from_numpy(row.astype(np.int64))
        self.yielded_count = 0

    def state_dict(self):
        return {"yielded_count": self.yielded_count}

    def load_state_dict(self, state):
        self.yielded_count = state["yielded_count"]


class BucketBatchSampler(data.Sampler):
    """Yields batches of consecutive indices in shuffled order, like a length-bucketing sampler."""

    def __iter__(self):
        starts = list(range(0, SAMPLE_COUNT, BATCH_SIZE))
        random.Random(0).shuffle(starts)
        return (list(range(start, start + BATCH_SIZE)) for start in starts)


def build_hugging_face_arguments():
    import datasets

    table = datasets.Dataset.from_dict({"tokens": TOKENS[:, :32].astype(np.int64)})
    return {"dataset": table.to_iterable_dataset(num_shards=8).with_format("torch"), "batch_size": BATCH_SIZE}


CASES = {
    "shuffle": lambda: {"dataset": TokenDataset(), "batch_size": BATCH_SIZE, "shuffle": True},
    "buckets": lambda: {"dataset": TokenDataset(), "batch_sampler": BucketBatchSampler()},
    "stream": lambda: {"dataset": StatelessIterableDataset(), "batch_size": BATCH_SIZE},
    "stateful-stream": lambda: {"dataset": StatefulIterableDataset(), "batch_size": BATCH_SIZE},
    "hugging-face": build_hugging_face_arguments,
}


def measure_resume(loader_class, build_arguments, workers):
    """Returns an epoch's samples per second, and the milliseconds to the first batch after a resume."""
    uninterrupted, stopped, resumed = (
        loader_class(**build_arguments(), num_workers=workers) for _ in range(3)
    )
    rate = SAMPLE_COUNT / harness.time_epoch(uninterrupted)
    batches = iter(stopped)
    for _ in itertools.islice(batches, CHECKPOINT_STEP):
        pass
    state, expected_batch = stopped.state_dict(), next(batches)
    del batches, stopped
    start = time.perf_counter()
    resumed.load_state_dict(state)
    batches = iter(resumed)  # keep a reference, so that worker shutdown is not timed
    batch = next(batches)
    seconds = time.perf_counter() - start
    torch.testing.assert_close(batch, expected_batch, rtol=0, atol=0)
    return rate, 1000 * seconds


def main():
    arguments = harness.create_argument_parser(__doc__, CASES).parse_args()
    if not importlib.util.find_spec("torchdata"):
        print("Skipped: this needs torchdata, which is not installed.")
        return
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.set_num_threads(1)
    loader_classes, rows = {"torchdata": StatefulDataLoader, "fastload": ResumableDataLoader}, []
    for name, workers in itertools.product(arguments.only, sorted({0, arguments.workers})):
        if CASES[name] is build_hugging_face_arguments and not importlib.util.find_spec("datasets"):
            print(f"Skipped {name}: it needs datasets, which is not installed.")
            continue
        benchmarks = {
            loader_name: functools.partial(measure_resume, loader_classes[loader_name], CASES[name], workers)
            for loader_name in loader_classes
        }
        results = harness.run_interleaved(benchmarks, arguments.rounds).values()
        rates = [f"{statistics.median(rate for rate, _ in rounds):,.0f}" for rounds in results]
        resume_times = [
            f"{statistics.median(resume_time for _, resume_time in rounds):,.1f}" for rounds in results
        ]
        rows.append([name, str(workers), *rates, *resume_times])
    columns = [
        f"{loader_name}, {unit}" for unit in ("samples/s", "ms to resume") for loader_name in loader_classes
    ]
    harness.print_table(["Case", "Workers", *columns], rows)


if __name__ == "__main__":
    main()
