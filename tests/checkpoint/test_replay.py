"""Iterable datasets and custom samplers resume with identical batches, or raise (contract 8)."""

import base64
import functools
import itertools
import json
import os
import pickle
import random
import signal
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch import distributed
from torch.utils import data
from torchvision import transforms

from fastload import ResumableDataLoader
from tests.helpers import iterable_datasets
from tests.helpers.iterable_datasets import (
    BucketBatchSampler,
    GroupingBatchSampler,
    extract_batches,
    iterate_with_states,
    round_trip_state,
)
from tests.helpers.oracle import assert_same, get_counters, get_rng_states, seed_all
from tests.helpers.sample_data import generate_random_numbers

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error:.*does not repeat")]
NO_WORKERS, TWO_WORKERS, PERSISTENT_WORKERS = (
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True},
)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    pytest.importorskip("datasets")
    pytest.importorskip("webdataset")
    return iterable_datasets.write_shards(tmp_path_factory.mktemp("shards"))


class RandomNumberDataset(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, generate_random_numbers()


def collate_with_random_number(samples):
    return samples, random.random()


def assert_resumes(build_loader, stride=1, epochs=2):
    all_steps = list(iterate_with_states(build_loader(), epochs))
    assert len(extract_batches(all_steps)) > 2 * epochs
    for step, (batch, state) in enumerate(all_steps[:-1]):
        if step % stride == 0 or batch is None:
            (loader := build_loader()).load_state_dict(round_trip_state(state))
            assert extract_batches(iterate_with_states(loader, epochs)) == extract_batches(
                all_steps[step + 1 :]
            ), step


ITERABLE_DATASET_NAMES = [
    "TokenPackingDataset",
    "StatefulCounterDataset",
    "OneShotStateDataset",
    "LaggingStateDataset",
    "SelfIteratorDataset",
    "InPlaceShuffleDataset",
]


@pytest.mark.parametrize("class_name", ITERABLE_DATASET_NAMES)
@pytest.mark.parametrize("arguments", [{"batch_size": 4}, {"batch_size": 5, "drop_last": True}], ids=repr)
def test_iterable_dataset_resumes_at_every_step(class_name, arguments):
    dataset = getattr(iterable_datasets, class_name)
    assert_resumes(
        lambda: ResumableDataLoader(dataset(), collate_fn=collate_with_random_number, **arguments), epochs=3
    )


def test_unbatched_iterable_dataset_resumes():
    assert_resumes(lambda: ResumableDataLoader(iterable_datasets.OneShotStateDataset(), None), stride=3)


@pytest.mark.parametrize(
    ("class_name", "worker_options"),
    [
        ("TokenPackingDataset", TWO_WORKERS),
        ("StatefulCounterDataset", PERSISTENT_WORKERS),
        ("TokenPackingDataset", PERSISTENT_WORKERS),
    ],
    ids=str,
)
def test_workers_resume_in_round_robin_order(class_name, worker_options):
    dataset = getattr(iterable_datasets, class_name)
    assert_resumes(
        lambda: ResumableDataLoader(dataset(), 4, collate_fn=collate_with_random_number, **worker_options),
        stride=3,
    )


@pytest.mark.parametrize("worker_options", [NO_WORKERS, TWO_WORKERS], ids=str)
def test_deterministic_iterable_dataset_matches_torch(worker_options):
    actual_loader, expected_loader = (
        loader_class(iterable_datasets.LaggingStateDataset(), 4, **worker_options)
        for loader_class in (ResumableDataLoader, data.DataLoader)
    )
    assert_same([list(actual_loader), list(actual_loader)], [list(expected_loader), list(expected_loader)])


@pytest.mark.parametrize("name", ["shuffled", "in order", "web"])
def test_hugging_face_and_webdataset_resume(shards, name):
    def build_loader():
        dataset = (
            iterable_datasets.create_webdataset(shards)
            if name == "web"
            else iterable_datasets.create_hugging_face_dataset(name == "shuffled")
        )
        return ResumableDataLoader(dataset, 6)

    assert_resumes(build_loader, stride=2)


def test_hugging_face_dataset_starts_next_epoch_at_first_example(shards):
    loader, resumed = (
        ResumableDataLoader(iterable_datasets.create_hugging_face_dataset(False), 4) for _ in range(2)
    )
    list(itertools.islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    assert [len(list(resumed)) for _ in range(2)] == [6, 11]


def test_complete_state_dict_avoids_replaying_the_epoch():
    loader, resumed = (ResumableDataLoader(iterable_datasets.StatefulCounterDataset(), 4) for _ in range(2))
    list(itertools.islice(loader, 7))
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 3 and resumed.dataset.produced_count == 37 - 6 * 4


def test_iterable_dataset_continues_after_an_interrupted_epoch():
    loader, resumed = (ResumableDataLoader(iterable_datasets.StatefulCounterDataset(), 4) for _ in range(2))
    list(itertools.islice(loader, 3))
    remaining_batches = iter(loader)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(remaining_batches))


class ImageIterableDataset(data.IterableDataset):
    def __init__(self, paths):
        self.paths = paths
        self.transform = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])

    def __iter__(self):
        return (self.transform(Image.open(path).convert("RGB")) for path in self.paths)


def test_image_dataset_stays_lazy_and_a_different_order_is_detected(photo_directory):
    paths = sorted(photo_directory.glob("*/*"))
    remaining_batches = iter(loader := ResumableDataLoader(ImageIterableDataset(paths), 6))
    next(remaining_batches)
    resumed, other_loader = (
        ResumableDataLoader(ImageIterableDataset(ordered_paths), 6) for ordered_paths in (paths, paths[::-1])
    )
    for new_loader in (resumed, other_loader):
        new_loader.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(remaining_batches))
    assert get_counters(loader)["views_stacked"] == 15
    with pytest.raises(ValueError, match="does not yield the same 1 batches"):
        next(iter(other_loader))


def create_stateful_sampler_options():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return {"sampler": samplers.StatefulDistributedSampler(range(23), 2, 1), "batch_size": 2}


def create_stateful_iterator_options():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return {"sampler": samplers.RandomSampler(range(23)), "batch_size": 4, "drop_last": True}


SAMPLERS = {
    "buckets": lambda: {"batch_sampler": BucketBatchSampler()},
    "buckets as the sampler": lambda: {"sampler": BucketBatchSampler(), "batch_size": None},
    "buckets by an unseeded generator": lambda: {
        "batch_sampler": BucketBatchSampler(np.random.default_rng())
    },
    "grouping": lambda: {
        "batch_sampler": GroupingBatchSampler(data.DistributedSampler(range(23), 2, 1), 3, False)
    },
    "a stateful sampler": create_stateful_sampler_options,
    "a stateful iterator": create_stateful_iterator_options,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_custom_sampler_resumes_at_every_step(name):
    assert_resumes(lambda: ResumableDataLoader(RandomNumberDataset(), **SAMPLERS[name]()), epochs=3)
    all_steps = extract_batches(
        iterate_with_states(
            ResumableDataLoader(
                RandomNumberDataset(), collate_fn=lambda samples: samples[0], **SAMPLERS[name]()
            )
        )
    )
    assert all_steps[: len(all_steps) // 2] != all_steps[len(all_steps) // 2 :]


@pytest.mark.parametrize("name", ["buckets", "a stateful sampler"])
def test_sampler_resumes_with_different_num_workers_after_an_unused_iterator(name):
    all_steps = list(
        iterate_with_states(
            ResumableDataLoader(RandomNumberDataset(), **SAMPLERS[name](), **PERSISTENT_WORKERS)
        )
    )
    resumed = ResumableDataLoader(RandomNumberDataset(), **SAMPLERS[name](), num_workers=1)
    resumed.load_state_dict(all_steps[2][1])
    iter(resumed)
    assert extract_batches(iterate_with_states(resumed)) == extract_batches(all_steps[3:])


def test_infinite_sampler_resumes_after_interrupted_epochs():
    def build_loader():
        return ResumableDataLoader(range(7), 2, sampler=(random.randrange(7) for _ in itertools.count()))

    list(itertools.islice(loader := build_loader(), 3))
    next(remaining_batches := iter(loader))
    (resumed := build_loader()).load_state_dict(loader.state_dict())
    assert_same(list(itertools.islice(resumed, 5)), list(itertools.islice(remaining_batches, 5)))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": iterable_datasets.StatefulCounterDataset(), "batch_size": 4},
        lambda: {"dataset": RandomNumberDataset(), **SAMPLERS["grouping"]()},
    ],
)
def test_rollback_in_one_process_repeats_batches_and_preserves_global_rngs(arguments):
    loader = ResumableDataLoader(**arguments())
    rng_states, all_steps = get_rng_states(), list(iterate_with_states(loader, 3))
    for step in (2, len(all_steps) // 3 - 1):
        loader.load_state_dict(all_steps[step][1])
        assert extract_batches(iterate_with_states(loader, 3)) == extract_batches(all_steps[step + 1 :])
    assert_same(get_rng_states(), rng_states)


class TimestampDataset(data.IterableDataset):
    def __iter__(self):
        return (time.time_ns() for _ in range(20))


@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": TimestampDataset()},
        {"dataset": TimestampDataset(), **TWO_WORKERS},
        {"dataset": range(1 << 62), "sampler": TimestampDataset()},
    ],
)
def test_nondeterministic_iterable_raises_in_mid_epoch(arguments):
    loader, resumed = (ResumableDataLoader(batch_size=2, **arguments) for _ in range(2))
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match="TimestampDataset does not yield the same"):
            next(iter(resumed))
    assert resumed.state_dict()["batch"] == 3


def test_nondeterministic_iterable_warns_between_epochs():
    loader, resumed = (ResumableDataLoader(TimestampDataset(), 2) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="does not repeat"):
        assert len(list(resumed)) == 10


@pytest.mark.parametrize("change", [TWO_WORKERS, {"batch_size": 3}, {"drop_last": True}], ids=str)
def test_iterable_dataset_settings_can_change_only_between_epochs(change):
    all_steps = list(iterate_with_states(ResumableDataLoader(iterable_datasets.LaggingStateDataset(), 4), 1))
    other_loader = ResumableDataLoader(iterable_datasets.LaggingStateDataset(), **{"batch_size": 4, **change})
    with pytest.raises(ValueError, match=f"{next(iter(change))}' differs"):
        other_loader.load_state_dict(all_steps[1][1])
    other_loader.load_state_dict(all_steps[-1][1])
    assert other_loader.state_dict()["epoch"] == 1 and len(list(other_loader)) >= 5


def test_mismatched_or_corrupt_state_is_rejected_without_running_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    iterable_loader, indexed_loader = (
        ResumableDataLoader(iterable_datasets.LaggingStateDataset(), 4),
        ResumableDataLoader(range(9), 4),
    )
    state, indexed_state = (
        next(iterate_with_states(iterable_loader))[1],
        next(iterate_with_states(indexed_loader))[1],
    )
    for loader, invalid_state, message in (
        (
            iterable_loader,
            {**state, "rank0": base64.b64encode(pickle.dumps(MkdirOnUnpickle())).decode()},
            "corrupt",
        ),
        (iterable_loader, {**state, "ranks": 2}, "'ranks' differs"),
        (iterable_loader, indexed_state, "'order' differs"),
        (indexed_loader, state, "must come from"),
    ):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(invalid_state)
    assert not (tmp_path / "ran").exists()


def run_rank(root, shards, rank, is_first_run):
    """Records two epochs of each loader on one rank.

    If `is_first_run`, it saves a checkpoint in the second epoch and kills itself. Otherwise it resumes from
    that checkpoint.
    """
    from torch.distributed import checkpoint

    os.setpgid(0, 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{root}/rendezvous-{is_first_run}", rank=rank, world_size=2
    )

    def build_loader():
        seed_all(rank if is_first_run else 2 + rank)
        dataset_factories = (
            iterable_datasets.TokenPackingDataset,
            iterable_datasets.StatefulCounterDataset,
            iterable_datasets.create_hugging_face_dataset,
        )
        loaders = {}
        for num_workers in (0, 2):
            for create_dataset in (
                *dataset_factories,
                functools.partial(iterable_datasets.create_webdataset, shards),
            ):
                loaders[f"{len(loaders)}"] = ResumableDataLoader(create_dataset(), 2, num_workers=num_workers)
        return loaders | {
            "buckets": ResumableDataLoader(RandomNumberDataset(), batch_sampler=BucketBatchSampler())
        }

    loaders = build_loader()
    if is_first_run:
        all_steps = {
            name: extract_batches(iterate_with_states(loader)) for name, loader in build_loader().items()
        }
        runs = {name: iterate_with_states(loader) for name, loader in loaders.items()}
        consumed_batches = {
            name: [
                *extract_batches(itertools.takewhile(lambda step: step[0], run)),
                *extract_batches(itertools.islice(run, 3)),
            ]
            for name, run in runs.items()
        }
        checkpoint.save(loaders, checkpoint_id=root / "saved")
        torch.save(loaders["0"].state_dict(), root / f"state-{rank}")
        (root / f"before-{rank}").write_text(json.dumps([all_steps, consumed_batches]))
        distributed.barrier()
        os.killpg(0, signal.SIGKILL)  # this process and its workers
    with pytest.raises(ValueError, match="each rank must save its own"):
        loaders["0"].load_state_dict(torch.load(root / f"state-{1 - rank}", weights_only=True))
    checkpoint.load(loaders, checkpoint_id=root / "saved")
    remaining_batches = {
        name: extract_batches(iterate_with_states(loader)) for name, loader in loaders.items()
    }
    (root / f"after-{rank}").write_text(json.dumps(remaining_batches))


@pytest.mark.fork
def test_two_ranks_are_killed_and_resume_from_a_distributed_checkpoint(tmp_path, shards):
    pytest.importorskip("torch.distributed.checkpoint")  # imported once, before forking
    for is_first_run in (True, False):
        processes = [
            torch.multiprocessing.Process(target=run_rank, args=(tmp_path, shards, rank, is_first_run))
            for rank in range(2)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(50)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
        assert is_first_run or [process.exitcode for process in processes] == [0, 0]
    batches_by_rank = []
    for rank in range(2):
        (all_steps, consumed_batches), remaining_batches = (
            json.loads((tmp_path / f"{prefix}-{rank}").read_text()) for prefix in ("before", "after")
        )
        assert (
            all(remaining_batches.values())
            and {name: consumed_batches[name] + remaining_batches[name] for name in all_steps} == all_steps
        )
        batches_by_rank.append(all_steps)
    assert all(batches_by_rank[0][name] != batches_by_rank[1][name] for name in batches_by_rank[0])
