"""Tests that FastDataLoader yields torch's batches for the same seed, with any arguments."""

import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fastload
from fastload import FastDataLoader
from tests.helpers import sample_data
from tests.helpers.oracle import assert_same, assert_same_run, limit_examples, run_epochs


def create_image_folder(root):
    steps = [transforms.RandomResizedCrop(40), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return ImageFolder(root, transforms.Compose(steps))


DATASETS = {
    "random": lambda root, n: sample_data.RandomDataset(n),
    "batched": lambda root, n: sample_data.BatchedFetchDataset(n),
    "large": lambda root, n: sample_data.LargeSampleDataset(n),
    "iterable": lambda root, n: sample_data.UnevenIterableDataset(n),
    "tensors": lambda root, n: data.TensorDataset(torch.randn(n, 3), torch.arange(n)),
    "list": lambda root, n: [(number, f"row {number}") for number in range(n)],
    "ImageFolder": lambda root, n: create_image_folder(root),
    "nested ImageFolders": lambda root, n: data.Subset(
        create_image_folder(root) + create_image_folder(root), torch.randperm(36)[:n].tolist()
    ),
}
SAMPLERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler([1.0] * n, 7)},
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n: {"sampler": [0, n - 1, 0]},
}


@pytest.mark.parametrize("dataset_name", DATASETS)
@limit_examples(20)
@given(
    sample_count=st.integers(1, 14),
    sampler_name=st.sampled_from(list(SAMPLERS)),
    batch_size=st.sampled_from([None, 1, 3, 5]),
    drop_last=st.booleans(),
    num_workers=st.sampled_from([0, 1, 2, 3]),
    prefetch_factor=st.sampled_from([None, 1, 3]),
    persistent=st.sampled_from([{}, {}, {"persistent_workers": True}, {"persistent_workers": False}]),
    collate_fn=st.sampled_from([None, None, sample_data.identity]),
    worker_init_fn=st.sampled_from([None, None, sample_data.reseed_worker]),
    has_generator=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_three_epochs_match_torch(
    photo_directory, dataset_name, sample_count, sampler_name, batch_size, drop_last, num_workers,
    prefetch_factor, persistent, collate_fn, worker_init_fn, has_generator, seed,
):  # fmt: skip
    def run_loader(loader_class):
        dataset = DATASETS[dataset_name](photo_directory, sample_count)
        generator = torch.Generator().manual_seed(seed) if has_generator else None
        loader = loader_class(
            dataset,
            batch_size,
            num_workers=num_workers,
            collate_fn=collate_fn,
            drop_last=drop_last and batch_size is not None,
            worker_init_fn=worker_init_fn,
            generator=generator,
            **({} if dataset_name == "iterable" else SAMPLERS[sampler_name](len(dataset))),
            **({"prefetch_factor": prefetch_factor, **persistent} if num_workers else {}),
        )
        epochs = [[(batch, torch.rand(1)) for batch in loader] for _ in range(3)]
        return epochs, generator and generator.get_state()

    assert_same_run(run_loader, seed)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawn_and_forkserver_match_torch(photo_directory, method):
    def run_loader(loader_class):
        dataset = data.StackDataset(
            sample_data.RandomDataset(18),
            create_image_folder(photo_directory),
            sample_data.LargeSampleDataset(18),
        )
        return run_epochs(loader_class(dataset, 4, True, num_workers=1, multiprocessing_context=method), 2)

    assert_same_run(run_loader)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_sampler_advances_at_same_points_as_in_torch(num_workers):
    def run_loader(loader_class):
        log = []

        class InfiniteSampler:
            def __iter__(self):
                while True:
                    log.append("next indices")
                    yield torch.randint(9, (2,)).tolist()

        for _, batch in zip(
            range(5),
            loader_class(
                sample_data.RandomDataset(9), batch_sampler=InfiniteSampler(), num_workers=num_workers
            ),
            strict=False,
        ):
            log.append(batch)
        return log

    assert_same_run(run_loader)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("uses_builtin_dataset", [True, False])
def test_concurrent_iterators_and_early_break_match_torch(photo_directory, num_workers, uses_builtin_dataset):
    def run_loader(loader_class):
        loader = loader_class(
            create_image_folder(photo_directory) if uses_builtin_dataset else sample_data.RandomDataset(18),
            2,
            True,
            num_workers=num_workers,
        )
        return list(zip(loader, loader, strict=True)), next(iter(loader)), run_epochs(loader, 2)

    assert_same_run(run_loader)


def test_out_of_order_delivery_yields_every_sample():
    loader = FastDataLoader(range(50), 3, num_workers=3, in_order=False)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(50))


def test_empty_dataset_matches_torch():
    assert_same_run(lambda loader_class: run_epochs(loader_class([], 2, num_workers=2)))


def test_datapipes_match_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(9)).sharding_filter()
    assert_same_run(lambda loader_class: run_epochs(loader_class(pipe, 2, num_workers=2)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
    ],
)
def test_invalid_arguments_raise_same_error_as_torch(arguments):
    with pytest.raises(ValueError) as expected:
        data.DataLoader(range(3), **arguments)
    with pytest.raises(ValueError) as actual:
        FastDataLoader(range(3), **arguments)
    assert str(actual.value) == str(expected.value)


def test_signature_starts_with_torch_parameters():
    expected = list(inspect.signature(data.DataLoader).parameters)
    assert list(inspect.signature(FastDataLoader).parameters)[: len(expected)] == expected
    assert fastload.DataLoader is FastDataLoader


def test_loader_can_be_rebuilt_from_its_attributes():
    loader = FastDataLoader(range(6), 2, num_workers=1, readahead_bytes=0)
    list(loader)
    public_attributes = {name: value for name, value in vars(loader).items() if name[0] != "_"}
    del public_attributes["batch_sampler"]
    assert not loader.persistent_workers
    for clone in (FastDataLoader(**public_attributes), copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert clone.readahead_bytes == 0
        assert_same(list(clone), list(loader))


def test_the_profiler_sees_each_batch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(FastDataLoader(range(6), 2))
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.events()) == 4
