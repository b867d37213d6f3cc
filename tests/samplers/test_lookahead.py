"""`predict_indices` returns a sampler's order without side effects."""

import inspect
import itertools

import pytest
import torch
from torch.utils import data

from fastload import BlockShuffleSampler
from fastload.samplers.block_shuffle import create_block_sampler
from fastload.samplers.lookahead import predict_indices

DATASET = range(5000)
SAMPLERS = {
    "random": lambda generator: data.RandomSampler(DATASET, generator=generator),
    "replacement": lambda generator: data.RandomSampler(DATASET, True, 70, generator),
    "subset": lambda generator: data.SubsetRandomSampler([5, 9, 2, 77], generator),
    "weighted": lambda generator: data.WeightedRandomSampler([1, 2, 3], 50, generator=generator),
    "distributed": lambda _: data.DistributedSampler(DATASET, 3, 1),
    "sequential": lambda _: data.SequentialSampler(DATASET),
    "blocks": lambda _: BlockShuffleSampler(DATASET),
    "block shuffle adapter": lambda generator: create_block_sampler(
        data.RandomSampler(DATASET, generator=generator), False, DATASET, None
    ),
}


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("sampler_name", SAMPLERS)
def test_prediction_matches_the_order_and_consumes_no_random_numbers(sampler_name, has_generator):
    batch_sampler = data.BatchSampler(
        SAMPLERS[sampler_name](torch.Generator() if has_generator else None), 7, False
    )
    rng_state = torch.get_rng_state()
    predicted_indices = [
        index for chunk in predict_indices(batch_sampler, True).chunks for index in chunk.indices.tolist()
    ]
    assert torch.equal(rng_state, torch.get_rng_state())
    assert predicted_indices == list(itertools.chain(*batch_sampler))


def test_sampler_subclass_is_not_predicted():
    class CustomSampler(data.RandomSampler):
        pass

    assert predict_indices(CustomSampler(DATASET), False) is None


@pytest.mark.parametrize("sampler_name", ["random", "subset", "weighted", "distributed"])
def test_prediction_reuses_the_samplers_index_list(sampler_name, monkeypatch):
    if sampler_name == "subset" and "tolist" not in inspect.getsource(data.SubsetRandomSampler.__iter__):
        pytest.skip("this torch's SubsetRandomSampler makes no list")
    batch_sampler = data.BatchSampler(SAMPLERS[sampler_name](None), 3, False)
    prediction, iterator = predict_indices(batch_sampler, True), iter(batch_sampler)
    first_batch = next(iterator)
    prediction.reuse_index_list(iterator)
    with monkeypatch.context() as patch:
        patch.delattr(torch, "randperm"), patch.delattr(torch, "multinomial")
        predicted_indices = [index for chunk in prediction.chunks for index in chunk.indices.tolist()]
    assert predicted_indices == list(itertools.chain(first_batch, *iterator))
