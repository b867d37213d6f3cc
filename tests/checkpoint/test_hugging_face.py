"""A Hugging Face IterableDataset resumes in the saved run's order, and keeps the epoch from `set_epoch`."""

import itertools
import warnings

import pytest
from torch.utils import data

from fastload import ResumableDataLoader
from tests.helpers import iterable_datasets
from tests.helpers.iterable_datasets import extract_batches, iterate_with_states, round_trip_state

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error:.*does not repeat")
WORKER_OPTIONS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


class DelegatingDataset(data.IterableDataset):
    """Forwards each call to a Hugging Face IterableDataset."""

    def __init__(self, hf_dataset):
        self.hf_dataset = hf_dataset

    def set_epoch(self, epoch):
        self.hf_dataset.set_epoch(epoch)

    def state_dict(self):
        return {"hf_dataset": self.hf_dataset.state_dict()}

    def load_state_dict(self, state):
        self.hf_dataset.load_state_dict(state["hf_dataset"])

    def __iter__(self):
        return iter(self.hf_dataset)


class DeferredLoadDataset(DelegatingDataset):
    """Loads the state only when it is next iterated."""

    pending_state = None

    def load_state_dict(self, state):
        self.pending_state = state

    def __iter__(self):
        state, self.pending_state = self.pending_state, None
        if state:
            super().load_state_dict(state)
        yield from self.hf_dataset


def build_loader(wrapper=None, is_shuffled=True, **options):
    hf_dataset = iterable_datasets.create_hugging_face_dataset(is_shuffled)
    return ResumableDataLoader(wrapper(hf_dataset) if wrapper else hf_dataset, 6, **options)


def read_epoch(loader, epoch):
    loader.dataset.set_epoch(epoch)
    return [batch["x"].tolist() for batch in loader]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("wrapper", [None, DelegatingDataset])
@pytest.mark.parametrize("options", WORKER_OPTIONS, ids=str)
def test_dataset_resumes_within_and_after_a_later_epoch(options, wrapper, is_shuffled):
    steps = list(iterate_with_states(build_loader(wrapper, is_shuffled, **options), 3))
    first_end, second_end, _ = (index for index, (batch, _) in enumerate(steps) if batch is None)
    for index in (first_end + 1, first_end + 5, second_end):
        resumed = build_loader(wrapper, is_shuffled, **options)
        resumed.load_state_dict(round_trip_state(steps[index][1]))
        assert extract_batches(iterate_with_states(resumed, 3)) == extract_batches(steps[index + 1 :]), index


@pytest.mark.parametrize("next_epoch", [0, 2, 3])
@pytest.mark.parametrize("wrapper", [None, DelegatingDataset, DeferredLoadDataset])
@pytest.mark.parametrize("options", WORKER_OPTIONS[::2], ids=str)
def test_set_epoch_overrides_a_state_saved_between_epochs(options, wrapper, next_epoch):
    loader, resumed = (build_loader(wrapper, **options) for _ in range(2))
    read_epoch(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert read_epoch(resumed, next_epoch) == read_epoch(loader, next_epoch)
    hf_dataset = resumed.dataset.hf_dataset if wrapper else resumed.dataset
    assert hf_dataset.epoch == next_epoch and "load_state_dict" not in vars(hf_dataset)


def test_the_state_of_an_unfinished_earlier_epoch_does_not_change_the_epoch():
    loader, resumed = build_loader(), build_loader()
    list(itertools.islice(loader, 4))
    loader.dataset.set_epoch(1)
    iterator = iter(loader)
    resumed.load_state_dict(loader.state_dict())
    with warnings.catch_warnings(action="ignore"):  # epoch 0 cannot be replayed after set_epoch(1)
        assert read_epoch(resumed, 1) == [batch["x"].tolist() for batch in iterator]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_only_states_from_state_dict_are_loaded(monkeypatch, is_shuffled):
    loaded_states, original_load = [], datasets.IterableDataset.load_state_dict

    def record_state(hf_dataset, state):
        loaded_states.append(state)
        original_load(hf_dataset, state)

    monkeypatch.setattr(datasets.IterableDataset, "load_state_dict", record_state)
    loader, resumed = (build_loader(is_shuffled=is_shuffled) for _ in range(2))
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert [len(list(resumed)) for _ in range(2)] == [4, 8]
    assert loaded_states and all(
        state.keys() == loader.dataset.state_dict().keys() for state in loaded_states
    )
