"""A run restored at any step continues exactly like an uninterrupted run (contract 8)."""

import io

import pytest
import torch
from torch.utils import data

from fastload import BlockShuffleSampler, FastDataLoader, ResumableDataLoader
from fastload.samplers.lookahead import predict_indices
from fastload.system import rng_state
from tests.helpers.oracle import assert_same, get_rng_states, seed_all
from tests.helpers.sample_data import RandomDataset, generate_random_numbers

EPOCH_COUNT = 3


class RecordingRandomDataset(RandomDataset):
    def __getitem__(self, index):
        vars(self).setdefault("fetched", []).append(index)
        return index, generate_random_numbers()


ORDERS = {
    "sequential": lambda _: {},
    "shuffle": lambda _: {"shuffle": True, "drop_last": True},
    "blocks": lambda _: {"shuffle": True, "block_shuffle": True},
    "weighted": lambda _: {"sampler": data.WeightedRandomSampler(range(11), 10)},
    "distributed": lambda dataset: {"sampler": data.DistributedSampler(dataset, 2, 1)},
    "distributed blocks": lambda dataset: {
        "sampler": data.DistributedSampler(dataset, 2, 1),
        "block_shuffle": True,
    },
    "block sampler": lambda dataset: {"sampler": BlockShuffleSampler(dataset)},
}


def build_loader(order, **arguments):
    dataset = RecordingRandomDataset(11)
    return ResumableDataLoader(dataset, 3, **ORDERS[order](dataset), **arguments)


def iterate_with_serialized_states(loader):
    for epoch in range(loader.state_dict()["epoch"], EPOCH_COUNT):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for batch in loader:
            torch.save(loader.state_dict(), file := io.BytesIO())
            yield batch, file.getvalue()


@pytest.mark.parametrize("order", ORDERS)
def test_loader_resumes_at_every_step(order):
    seed_all(0)
    all_steps = list(
        iterate_with_serialized_states(build_loader(order, num_workers=2, persistent_workers=True))
    )
    assert len(all_steps) == EPOCH_COUNT * len(build_loader(order))
    for step, (_, serialized_state) in enumerate(all_steps):
        loader = build_loader(order, num_workers=[0, 1, 3][step % 3])
        loader.load_state_dict(torch.load(io.BytesIO(serialized_state), weights_only=True))
        assert_same(list(iterate_with_serialized_states(loader)), all_steps[step + 1 :])


def test_random_numbers_differ_by_epoch_and_rank_but_ranks_share_one_state():
    loaders = [
        ResumableDataLoader(RecordingRandomDataset(8), 2, sampler=data.DistributedSampler(range(8), 2, rank))
        for rank in (0, 1)
    ]
    random_numbers = [batch[1][0][0].item() for loader in loaders * 2 for batch in loader]
    assert len(set(random_numbers)) == 8 and loaders[0].state_dict() == loaders[1].state_dict()


@pytest.mark.parametrize("order", ["shuffle", "blocks"])
def test_consumed_samples_are_not_fetched_or_read_ahead_again(order):
    loader, resumed = build_loader(order), build_loader(order)
    consumed_indices = next(iter(loader))[0].tolist()
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)  # frameworks create iterators that they never use
    batches = iter(resumed)
    predicted_indices = [
        index for chunk in predict_indices(batches._order.sampler, True).chunks for index in chunk.indices
    ]
    list(batches)
    assert (
        not set(consumed_indices) & set(predicted_indices)
        and predicted_indices[:6] == resumed.dataset.fetched[:6]
    )


def test_global_rng_states_are_preserved():
    loader = build_loader("shuffle")
    rng_states = get_rng_states()
    list(loader)
    assert_same(get_rng_states(), rng_states)


@pytest.mark.parametrize(
    "arguments",
    [{"dataset": data.datapipes.iter.IterableWrapper([1])}, {"dataset": [1], "in_order": False}],
)
def test_unsupported_arguments_raise(arguments):
    with pytest.raises(ValueError, match="ResumableDataLoader"):
        ResumableDataLoader(**arguments)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_batch_sampler_passed_as_sampler_resumes_with_full_batches(is_shuffled):
    def build_batched_loader(batch_size):
        dataset = data.TensorDataset(torch.arange(12))
        sampler = (data.RandomSampler if is_shuffled else data.SequentialSampler)(dataset)
        return ResumableDataLoader(dataset, None, sampler=data.BatchSampler(sampler, batch_size, False))

    batches = iter(loader := build_batched_loader(4))
    first_batch, state = next(batches)[0], loader.state_dict()
    remaining_batches = [batch for (batch,) in batches]
    assert sorted(torch.stack([first_batch, *remaining_batches]).flatten().tolist()) == list(range(12))
    for batch_size in (4, 2):
        (resumed := build_batched_loader(batch_size)).load_state_dict(state)
        assert [batch.tolist() for (batch,) in resumed] == torch.cat(remaining_batches).view(
            -1, batch_size
        ).tolist()


def test_only_batches_that_may_consume_random_numbers_are_seeded(monkeypatch):
    seeds = []
    monkeypatch.setattr(rng_state, "seed_global_rngs", seeds.append)
    dataset = data.Subset([(number, 0.5) for number in range(8)], range(6))
    assert len(list(ResumableDataLoader(dataset, 2, True))) == 3 and not seeds
    list(ResumableDataLoader(dataset, 2, True, collate_fn=list))
    assert len(set(seeds)) == 3


def test_mismatched_state_is_rejected():
    loader = build_loader("shuffle")
    next(iter(loader))
    for other_loader, state in (
        (build_loader("blocks"), loader.state_dict()),
        (build_loader("shuffle"), {"epoch": 1}),
    ):
        with pytest.raises(ValueError, match=r"cannot resume in mid-epoch|must come from"):
            other_loader.load_state_dict(state)
    assert not hasattr(FastDataLoader, "state_dict")
