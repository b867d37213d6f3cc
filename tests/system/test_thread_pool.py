import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader, PackedImageFolder, pack
from fastload.system.thread_pool import ThreadPool, map_in_order
from tests.helpers.fake_cuda import simulate_training
from tests.helpers.oracle import assert_same, assert_same_run, run_epochs
from tests.helpers.sample_data import RandomDataset

CROP = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])


@pytest.fixture
def no_threads(monkeypatch):
    """Makes fastload's threads fail to start, except the one that a worker requires."""
    start_thread = threading.Thread.start

    def start_or_raise(thread):
        if thread.name.startswith("fastload") and thread.name != "fastload-listener":
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_raise)


@pytest.mark.fork
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"fetch_threads": 3}])
def test_images_load_without_threads(no_threads, large_photo_directory, num_workers, options):
    dataset = ImageFolder(large_photo_directory, CROP)
    assert_same_run(
        lambda Loader: run_epochs(Loader(dataset, 8, True, num_workers=num_workers), 2), **options
    )


@pytest.mark.fork
@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_are_transferred_without_threads(no_threads, fake_cuda, num_workers):
    dataset = TensorDataset(torch.arange(40.0))
    context = "fork" if num_workers else None
    loader = FastDataLoader(
        dataset, 4, num_workers=num_workers, multiprocessing_context=context, device="cuda"
    )
    actual = simulate_training(fake_cuda, loader)
    assert_same(actual, [values for (values,) in DataLoader(dataset, 4)])
    assert fake_cuda.upload_sizes


def test_tasks_larger_than_the_socket_buffer_are_sent_without_threads(no_threads):
    options = {"sampler": [["x" * (1 << 20)], ["y" * (1 << 20)]], "batch_size": None, "num_workers": 1}
    assert_same_run(lambda Loader: list(Loader(KeyLengthDataset(2), **options)))


class KeyLengthDataset(RandomDataset):
    def __getitem__(self, keys):
        return len(keys[0])


def test_a_pack_is_written_without_threads(no_threads, photo_directory, tmp_path):
    pack(photo_directory, tmp_path / "data")
    loader = FastDataLoader(PackedImageFolder(tmp_path / "data", CROP), 4)
    assert_same(list(loader), list(DataLoader(ImageFolder(photo_directory, CROP), 4)))


def test_a_pool_without_threads_runs_only_required_work_and_retains_nothing(no_threads):
    pool, calls, argument = ThreadPool(2, "fastload-test"), [], torch.zeros(1)
    assert pool.try_submit(calls.append, "optional") is None
    pool.submit(calls.append, "required").result()
    assert calls == ["required"]
    reference = weakref.ref(argument)
    assert pool.submit(len, argument).result() == 1
    del argument
    assert reference() is None
    assert list(map_in_order(abs, range(-9, 0), 2)) == list(range(9, 0, -1))
