"""BlockShuffleSampler and `block_shuffle=True` yield well-mixed, reproducible permutations."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from fastload import BlockShuffleSampler, FastDataLoader


class SortedLabelDataset(data.Dataset):
    def __init__(self, sample_count, samples_per_class=45):
        self.targets = np.arange(sample_count) // samples_per_class

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return index


def read_indices(loader):
    return torch.cat(list(loader)).tolist()


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_each_epoch_is_a_new_permutation_determined_by_the_seed(num_workers, batch_size):
    loader = FastDataLoader(
        SortedLabelDataset(300), batch_size, True, num_workers=num_workers, block_shuffle=True
    )
    torch.manual_seed(1)
    first_order, second_order = read_indices(loader), read_indices(loader)
    torch.manual_seed(1)
    assert read_indices(loader) == first_order != second_order
    assert sorted(first_order) == sorted(second_order) == list(range(300))
    assert type(loader.sampler) is data.RandomSampler


def test_rng_state_matches_a_uniform_shuffle():
    states = []
    for block_shuffle in (True, False):
        torch.manual_seed(0)
        list(FastDataLoader(SortedLabelDataset(50), 5, True, block_shuffle=block_shuffle))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_class_diversity_is_close_to_a_uniform_shuffle():
    dataset = SortedLabelDataset(320_000)

    def compute_mean_class_count(**arguments):
        batches = itertools.islice(FastDataLoader(dataset, 128, **arguments), 800)
        return np.mean([len(set(dataset.targets[batch])) for batch in batches])

    uniform_class_count = compute_mean_class_count(shuffle=True)
    assert compute_mean_class_count(shuffle=True, block_shuffle=True) >= 0.85 * uniform_class_count
    assert compute_mean_class_count(sampler=BlockShuffleSampler(dataset)) >= 0.85 * uniform_class_count


def test_distributed_sampler_rank_and_epoch_are_respected():
    dataset, orders = SortedLabelDataset(1001), {}
    for rank, epoch in itertools.product(range(3), range(2)):
        sampler = data.DistributedSampler(dataset, 3, rank)
        sampler.set_epoch(epoch)
        orders[rank, epoch] = read_indices(FastDataLoader(dataset, 8, sampler=sampler, block_shuffle=True))
    assert {len(order) for order in orders.values()} == {334}
    assert set(orders[0, 1] + orders[1, 1] + orders[2, 1]) == set(range(1001))
    assert orders[0, 0] != orders[0, 1]


def test_persistent_workers_follow_a_changed_sampler():
    sampler = data.SubsetRandomSampler([0, 1])
    loader = FastDataLoader(
        range(9), sampler=sampler, num_workers=1, persistent_workers=True, block_shuffle=True
    )
    list(loader)
    sampler.indices = [5, 6, 7]
    assert sorted(read_indices(loader)) == [5, 6, 7]


def test_class_diversity_holds_for_a_large_world_size():
    dataset = SortedLabelDataset(320_000)
    loader = FastDataLoader(
        dataset, 128, sampler=data.DistributedSampler(dataset, 64, 5), drop_last=True, block_shuffle=True
    )
    assert np.mean([len(set(dataset.targets[batch])) for batch in loader]) >= 0.85 * 127


def test_subset_sampler_yields_only_its_indices():
    subset_indices = list(range(99, 0, -3))
    loader = FastDataLoader(
        SortedLabelDataset(100), 4, sampler=data.SubsetRandomSampler(subset_indices), block_shuffle=True
    )
    assert sorted(read_indices(loader)) == sorted(subset_indices)


@pytest.mark.filterwarnings("ignore:The shuffle window")
def test_subset_blocks_are_contiguous_in_the_parent_dataset():
    subset = data.Subset(SortedLabelDataset(400, 1), torch.randperm(400).tolist())
    order = read_indices(
        FastDataLoader(subset, 10, sampler=BlockShuffleSampler(subset, block_size=10, window=1))
    )
    assert all(np.ptp(order[start : start + 10]) == 9 for start in range(0, 400, 10))


def test_unsupported_sampler_is_unchanged_and_warns():
    with pytest.warns(UserWarning, match="SequentialSampler is not replaced"):
        assert read_indices(FastDataLoader(SortedLabelDataset(9), 2, block_shuffle=True)) == list(range(9))


def test_small_window_warns_only_for_sorted_labels():
    dataset = SortedLabelDataset(5000, 500)
    with pytest.warns(UserWarning, match="too small to mix the labels"):
        BlockShuffleSampler(dataset, block_size=100, window=200)
    np.random.default_rng(0).shuffle(dataset.targets)
    with warnings.catch_warnings(action="error"):
        BlockShuffleSampler(dataset, block_size=100, window=200)


@pytest.mark.parametrize(
    "arguments", [{"block_size": 0}, {"window": 2.5}, {"num_replicas": 2, "rank": 2}, {"num_replicas": 2}]
)
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError):
        BlockShuffleSampler(SortedLabelDataset(9), **arguments)
