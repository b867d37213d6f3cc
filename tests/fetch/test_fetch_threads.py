"""`fetch_threads` runs `__getitem__` calls concurrently, and preserves order, errors and grad mode."""

import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from fastload import FastDataLoader, ResumableDataLoader
from tests.helpers.oracle import assert_same, assert_same_run, get_counters, run_epochs
from tests.helpers.sample_data import FaultyDataset, UnevenIterableDataset


class BarrierDataset(Dataset):
    """Creates its client in the first call. Later calls return only when four run concurrently."""

    def __init__(self):
        self.client, self.running = None, []

    def __len__(self):
        return 13

    def __getitem__(self, index):
        if self.client is None:
            time.sleep(0.05)
            assert self.client is None
            self.client = threading.Barrier(4, timeout=120)
        else:
            self.running.append(index)
            assert len(self.running) <= 4
            time.sleep(0.01 * self.client.wait())
            self.running.remove(index)
        return index


@pytest.mark.parametrize("num_workers", [0, 1])
def test_calls_run_concurrently_and_order_is_preserved(num_workers):
    (batch,) = FastDataLoader(BarrierDataset(), 13, num_workers=num_workers, fetch_threads=4)
    assert batch.tolist() == list(range(13))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_deterministic_transforms_match_torch_and_stay_fused(large_photo_directory, num_workers):
    transform = transforms.Compose(
        [transforms.Resize((40, 40)), transforms.CenterCrop(32), transforms.ToTensor()]
    )
    dataset = datasets.ImageFolder(large_photo_directory, transform)
    assert_same_run(
        lambda loader_class: run_epochs(loader_class(dataset, 8, True, num_workers=num_workers)),
        fetch_threads=5,
    )
    list(loader := FastDataLoader(dataset, 8, num_workers=num_workers, fetch_threads=5))
    assert get_counters(loader)["samples_threaded"] == 23 and get_counters(loader)["native"]["decode"] >= 10


def test_an_error_names_its_sample_and_may_be_replaced():
    with pytest.raises(ValueError, match=r"(?s)bad sample.*dataset index 5"):
        list(FastDataLoader(FaultyDataset(8, 5, ValueError), 8, fetch_threads=3))
    (batch,) = FastDataLoader(FaultyDataset(8, 5, ValueError), 8, fetch_threads=3, on_error="replace")
    assert batch.tolist() == [0, 1, 2, 3, 4, 6, 6, 7]


def test_threads_inherit_the_callers_grad_mode():
    class GradModeDataset(FaultyDataset):
        def __getitem__(self, index):
            return torch.is_grad_enabled()

    with torch.no_grad():
        assert_same(
            list(FastDataLoader(GradModeDataset(4, 0, 0), 4, fetch_threads=2)),
            list(DataLoader(GradModeDataset(4, 0, 0), 4)),
        )


@pytest.mark.parametrize("fetch_threads", [None, 2])
def test_report_recommends_fetch_threads_for_a_blocking_dataset(fetch_threads):
    class BlockingDataset(FaultyDataset):
        def __getitem__(self, index):
            time.sleep(0.01)
            return index

    list(loader := FastDataLoader(BlockingDataset(24, 0, 0), 4, fetch_threads=fetch_threads))
    assert ("Try fetch_threads=16" in str(loader.report())) == (fetch_threads is None)
    assert "interleave" in str(loader.report())


@pytest.mark.parametrize(
    ("loader_class", "dataset", "fetch_threads", "error_type"),
    [
        (FastDataLoader, [], 0, ValueError),
        (FastDataLoader, [], True, TypeError),
        (FastDataLoader, [], 2.5, TypeError),
        (FastDataLoader, UnevenIterableDataset(3), 2, ValueError),
        (ResumableDataLoader, [1], 2, ValueError),
    ],
)
def test_invalid_fetch_threads_raises(loader_class, dataset, fetch_threads, error_type):
    with pytest.raises(error_type, match="fetch_threads"):
        loader_class(dataset, fetch_threads=fetch_threads)
