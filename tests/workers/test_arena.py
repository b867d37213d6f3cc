"""Tests that a batch in shared memory stays valid for as long as user code references it."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.system import resources
from fastload.workers import worker_loop
from tests.helpers.oracle import assert_same, wait_until
from tests.helpers.sample_data import LargeSampleDataset, RandomDataset


def retain_in_autograd_graph(batch):
    weight = torch.ones(batch.shape[1], requires_grad=True)
    loss = (batch * weight).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def create_retainer(get_reference, read=torch.as_tensor):
    def retain_batch(batch):
        retained = get_reference(batch)
        return lambda: read(retained)

    return retain_batch


RETAINERS = {
    "itself": create_retainer(lambda batch: batch),
    "view": create_retainer(lambda batch: batch[0, 5:]),
    "detach": create_retainer(torch.Tensor.detach),
    "data": create_retainer(lambda batch: batch.data),
    "numpy": create_retainer(torch.Tensor.numpy),
    "dlpack": create_retainer(torch.from_dlpack),
    "storage": create_retainer(torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "autograd": retain_in_autograd_graph,
}


def get_arena_bytes():
    total = 0
    for name in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{name}"
        if os.path.exists(path) and "fastload" in os.readlink(path):
            total += os.stat(path).st_blocks * 512
    return total


@pytest.mark.parametrize("retainer_name", RETAINERS)
def test_retained_batch_is_never_overwritten(retainer_name):
    loader = FastDataLoader(LargeSampleDataset(60), shuffle=True, num_workers=2)
    retained = [
        (RETAINERS[retainer_name](batch), index.item())
        for _ in range(3)
        for batch, index in loader
        if index % 7 == 0
    ]
    loader.close()
    assert len(retained) == 27
    for read, index in retained:
        assert (read() == index).all()


def test_memory_is_recycled():
    initial_bytes = get_arena_bytes()
    loader = FastDataLoader(LargeSampleDataset(400), 4, num_workers=2)
    for _ in range(3):
        for _ in loader:
            assert get_arena_bytes() - initial_bytes < 20 * 4 * 80_000


def test_retaining_every_batch_uses_few_descriptors():
    initial_count = len(os.listdir("/proc/self/fd"))
    retained = list(FastDataLoader(LargeSampleDataset(1000), num_workers=2))
    assert len(os.listdir("/proc/self/fd")) - initial_count < 40
    assert all((batch == index).all() for batch, index in retained)


def test_a_forked_child_keeps_the_batch_that_it_inherited():
    batches = iter(FastDataLoader(LargeSampleDataset(80), num_workers=1))
    batch, _ = next(batches)
    read_descriptor, write_descriptor = os.pipe()
    if (child_pid := os.fork()) == 0:
        os.read(read_descriptor, 1)
        os._exit(int(batch.numpy().any()))
    del batch
    assert all((batch == index).all() for batch, index in batches)
    os.write(write_descriptor, b"!")
    assert os.waitpid(child_pid, 0)[1] == 0


def test_a_batch_can_be_another_loaders_dataset():
    outer = iter(FastDataLoader(LargeSampleDataset(80), 8, num_workers=1))
    inner = iter(FastDataLoader(next(outer)[0], num_workers=1, prefetch_factor=1))
    assert sum(1 for _ in outer) == 9
    assert [row.unique().item() for row in inner] == list(range(8))


def test_a_worker_keeps_the_batch_that_was_swapped_out_of_its_dataset():
    outer = iter(FastDataLoader(LargeSampleDataset(400), 8, num_workers=1))
    rows = next(outer)[0]
    inner = iter(FastDataLoader(rows, num_workers=1, prefetch_factor=1))
    rows.set_(torch.zeros(rows.shape))
    assert sum(1 for _ in outer) == 49
    assert [row.unique().item() for row in inner] == list(range(8))


class CachingDataset(RandomDataset):
    """Returns the same tensor object each time that an index is fetched."""

    def __getitem__(self, index):
        return vars(self).setdefault(f"table{index}", default_collate([torch.ones(20_000)] * 2))


def test_tensor_retained_by_worker_is_not_recycled():
    loader = FastDataLoader(CachingDataset(30), None, num_workers=1, persistent_workers=True)
    for _ in range(3):
        assert all((batch == 1).all() for batch in list(loader))


class BufferingDataset(IterableDataset):
    def __iter__(self):
        yield from [default_collate([torch.ones(20_000)] * 2) for _ in range(20)]


def test_user_fork_preserves_unsent_batches():
    for step, batch in enumerate(FastDataLoader(BufferingDataset(), None, num_workers=1)):
        assert (batch == 1).all()
        if step == 2:
            list(DataLoader([1, 2], num_workers=1))


def test_a_numpy_view_survives_share_memory():
    retained = []
    for batch, index in FastDataLoader(LargeSampleDataset(30), num_workers=1):
        retained.append((batch.numpy(), index.item(), batch.share_memory_()))
    assert all((array == index).all() for array, index, _ in retained)


def test_released_batches_are_freed_though_another_loader_forked_meanwhile():
    initial_bytes = get_arena_bytes()
    train_loader, other_loader = (
        FastDataLoader(LargeSampleDataset(400), num_workers=1),
        FastDataLoader([1, 2], num_workers=1),
    )
    retained = list(train_loader)
    list(other_loader)
    del retained
    assert get_arena_bytes() - initial_bytes < 40 * 80_000


def test_memfd_is_used_when_python_has_no_binding_for_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(resources.create_anonymous_file()) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:")
        assert not os.get_inheritable(file.fileno())


def test_arena_works_without_memfd(monkeypatch):
    monkeypatch.setattr(resources, "_create_memfd", lambda: -1)
    retained = list(FastDataLoader(LargeSampleDataset(30), 2, num_workers=2))
    assert [batch[:, -1].tolist() for batch, _ in retained] == [[n, n + 1] for n in range(0, 30, 2)]


@pytest.mark.parametrize(
    "arguments", [{}, {"prefetch_factor": 1}, {"prefetch_factor": 3}, {"in_order": False}]
)
@pytest.mark.parametrize("size", [2, 4, 5, 6, 18])
def test_deferred_batch_is_built_before_defer_timeout(photo_directory, monkeypatch, arguments, size):
    monkeypatch.setattr(worker_loop, "_MIN_DEFERRED_BATCH_BYTES", 0)
    monkeypatch.setattr(worker_loop, "_MAX_DEFER_SECONDS", 600)
    dataset = ImageFolder(
        photo_directory, transforms.Compose([transforms.CenterCrop(9), transforms.ToTensor()])
    )
    loader = FastDataLoader(dataset, size, num_workers=2, timeout=120, **arguments)
    next(iter(loader))
    for _ in range(2):
        assert_same(
            *(
                sorted(compared_loader, key=lambda batch: batch[0].sum())
                for compared_loader in (loader, DataLoader(dataset, size))
            )
        )


def test_overlapping_workers_do_not_accumulate_leases():
    initial_count = len(os.listdir("/proc/self/fd"))
    loader = FastDataLoader(LargeSampleDataset(8), num_workers=1, persistent_workers=False)
    batches = iter(loader)
    for _ in range(40):
        batch, index = next(batches)
        batches = iter(loader)  # forks while the previous worker is alive
        assert (batch == index).all()
    wait_until(lambda: len(os.listdir("/proc/self/fd")) - initial_count < 30)
