import gc
import os
import warnings

import pytest
from torch.utils.data import DataLoader

from fastload import FastDataLoader
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.sample_data import LargeSampleDataset

pytestmark = pytest.mark.fork


def count_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def descriptor(tmp_path):
    (tmp_path / "video.bin").write_bytes(bytes(10_000))
    with open(tmp_path / "video.bin", "rb") as file:
        yield file.fileno()


def test_reading_an_inherited_descriptor_warns_once(descriptor):
    dataset = CallableDataset(lambda _: len(os.read(descriptor, 1)), 500)
    with pytest.warns(RuntimeWarning, match=r"video\.bin is an open file") as records:
        assert sum(FastDataLoader(dataset, num_workers=2)) == 500
    assert sum("open file" in str(record.message) for record in records) == 1


def test_positional_reads_and_the_training_loops_reads_do_not_warn(descriptor):
    dataset = CallableDataset(lambda index: len(os.pread(descriptor, 1, index)), 200)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*open file")
        for _ in FastDataLoader(dataset, num_workers=2):
            os.read(descriptor, 1)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_more_idle_loaders_hold_no_more_descriptors(num_workers):
    loaders, counts = [], []
    for _ in range(2):
        for _ in range(4):
            loaders.append(FastDataLoader(LargeSampleDataset(4), 2, num_workers=num_workers))
            list(loaders[-1])
        counts.append(count_descriptors())
    assert counts[1] <= counts[0]


def test_a_worker_needs_one_descriptor_more_than_under_torch():
    def count_added_descriptors(loader_class, num_workers):
        initial_count = count_descriptors()
        options = {"num_workers": num_workers, "persistent_workers": True}
        loader = loader_class(LargeSampleDataset(8), 2, **options)
        assert sum(1 for _ in loader) == 4
        return count_descriptors() - initial_count

    list(FastDataLoader(LargeSampleDataset(2), num_workers=1))
    actual, expected = (
        count_added_descriptors(cls, 2) - count_added_descriptors(cls, 1)
        for cls in (FastDataLoader, DataLoader)
    )
    assert actual <= expected + 1
