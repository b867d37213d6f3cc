"""Tests on a real GPU. `torch.cuda._sleep` stalls a stream, to expose any missing synchronization."""

import os
import time

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastload
from benchmarks.data import prepare_photos as benchmark_photos
from benchmarks.recipes import RECIPES
from fastload import FastDataLoader
from fastload.device.cuda import CudaDevice
from fastload.device.transfer_thread import TransferThread
from tests.device.collate_functions import collate_channels_last
from tests.helpers.oracle import assert_same, get_counters, seed_all, wait_until
from tests.helpers.sample_data import (
    LargeSampleDataset,
    create_damaged_jpeg,
    create_edge_case_files,
    identity,
    write_image_folder,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STALL_CYCLES = 20_000_000


@pytest.mark.parametrize("stalled_stream", ["copy stream", "consumer"])
@pytest.mark.parametrize("uses_side_stream", [False, True])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_stalled_stream_changes_no_batch(monkeypatch, stalled_stream, uses_side_stream, worker_count):
    if stalled_stream == "copy stream":
        upload = CudaDevice.copy_to_device
        monkeypatch.setattr(
            CudaDevice, "copy_to_device", lambda *a: torch.cuda._sleep(STALL_CYCLES) or upload(*a)
        )
    observed = []
    with torch.cuda.stream(torch.cuda.Stream() if uses_side_stream else None):
        for values, index in FastDataLoader(LargeSampleDataset(60), num_workers=worker_count, device="cuda"):
            if stalled_stream == "consumer":
                torch.cuda._sleep(STALL_CYCLES)
            observed.append(torch.stack([values.min(), values.max(), index[0].float()]))
    torch.cuda.synchronize()
    assert torch.stack(observed).tolist() == [[index] * 3 for index in range(60)]


def test_images_converted_on_the_device_match_torch(photo_directory):
    steps = T.Compose(
        [T.RandomCrop(40), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.4] * 3, [0.2] * 3)]
    )
    dataset = ImageFolder(photo_directory, steps)
    seed_all(0)
    actual = [images.cpu() for images, _ in FastDataLoader(dataset, 4, num_workers=2, device="cuda")]
    seed_all(0)
    assert_same(actual, [images for images, _ in DataLoader(dataset, 4, num_workers=2)])


def test_packed_sparse_empty_and_scalar_leaves():
    leaves = [
        pack_sequence([torch.ones(3), torch.ones(2)]),
        torch.eye(3).to_sparse(),
        torch.empty(0),
        torch.tensor(2),
    ]
    ((packed, *others),) = FastDataLoader([leaves], None, collate_fn=identity, device="cuda")
    assert (
        packed.data.is_cuda
        and packed.batch_sizes.is_cpu
        and all(tensor.cuda() is tensor for tensor in others)
    )
    assert_same([tensor.cpu() for tensor in others], leaves[1:])


@pytest.mark.parametrize("dataset", [LargeSampleDataset(8), TensorDataset(torch.ones(8, 2), torch.arange(8))])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_pin_memory_without_device_keeps_batches_on_the_host(dataset, worker_count):
    for batch in FastDataLoader(dataset, 2, num_workers=worker_count, pin_memory=True):
        assert all(field.is_pinned() and field.is_cpu for field in batch)


def test_large_fields_are_uploaded_from_worker_memory(monkeypatch):
    registered, register = [], CudaDevice.register_host_memory
    monkeypatch.setattr(CudaDevice, "register_host_memory", lambda *a: register(*a) or registered.append(a))
    loader = FastDataLoader(LargeSampleDataset(400), 4, num_workers=2, device="cuda")
    for _ in range(3):  # each epoch forks new workers while their arenas are registered
        assert_same(
            [values.cpu() for values, _ in loader],
            [values for values, _ in DataLoader(LargeSampleDataset(400), 4)],
        )
    assert len(registered) == 2


def test_a_channels_last_field_keeps_its_values_and_strides():
    loader = FastDataLoader(
        LargeSampleDataset(8), 2, num_workers=1, collate_fn=collate_channels_last, device="cuda"
    )
    expected = DataLoader(LargeSampleDataset(8), 2, collate_fn=collate_channels_last)
    assert_same([images.cpu() for (images,) in loader], [images for (images,) in expected])


def test_many_loaders_take_no_more_memory_than_one():
    reserved = []
    for _ in range(12):
        list(map(len, FastDataLoader(LargeSampleDataset(640), 64, device="cuda")))
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1] + (20 << 20)


class GrowingSampleDataset(LargeSampleDataset):
    def __getitem__(self, index):
        time.sleep(0.7 if index < 4 else 0)
        return torch.ones(1 << 18 + min(index, 6))


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_cuda_graph_can_be_captured_during_an_epoch(monkeypatch, options):
    transferred_ids, apply_step = set(), TransferThread._apply_step

    def apply_and_record_step(self, step, item):
        result = apply_step(self, step, item)
        transferred_ids.add(item.task_id)
        return result

    monkeypatch.setattr(TransferThread, "_apply_step", apply_and_record_step)
    static, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    batches = iter(FastDataLoader(GrowingSampleDataset(12), num_workers=1, **options))
    next(batches)
    with torch.cuda.graph(graph):
        static.add_(1)
        # Two slow batches arrive during the capture, and the transfer thread must allocate for each.
        assert wait_until(lambda: len(transferred_ids) >= 3)
    graph.replay()
    assert static[0].item() == 2 and len(list(batches)) == 11


def test_user_prefetcher_is_safe_after_install(monkeypatch):
    upload, side_stream, observed = CudaDevice.copy_to_device, torch.cuda.Stream(), []
    monkeypatch.setattr(
        CudaDevice, "copy_to_device", lambda *a: torch.cuda._sleep(STALL_CYCLES) or upload(*a)
    )
    fastload.install(device="cuda")
    try:
        for values, _ in DataLoader(LargeSampleDataset(30)):
            with torch.cuda.stream(side_stream):
                min_value = values.min()
                torch.cuda._sleep(3 * STALL_CYCLES)
                observed.append(torch.stack([min_value, values.max()]))
            del values, _
            torch.cuda.current_stream().wait_stream(side_stream)
    finally:
        fastload.uninstall()
    assert torch.stack(observed).tolist() == [[index] * 2 for index in range(30)]


def check_gpu_decode_epoch(directory, recipe, worker_count, device):
    """Compares each batch of an epoch with torch's, and returns the loader's counters."""
    dataset = ImageFolder(directory, RECIPES[recipe]())
    seed_all(0)
    expected = iter(list(DataLoader(dataset, 32, True, num_workers=worker_count)))
    seed_all(0)
    loader = FastDataLoader(dataset, 32, True, num_workers=worker_count, device=device, gpu_decode=True)
    for batch in loader:
        assert all(field.is_cuda if device else field.is_pinned() for field in tree_leaves(batch))
        assert_same(tree_map(torch.Tensor.cpu, batch), next(expected))
    assert next(expected, None) is None
    return get_counters(loader)


@pytest.mark.filterwarnings("error:gpu_decode is off")
@pytest.mark.parametrize(("worker_count", "device"), [(4, "cuda"), (0, None)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_gpu_decode_matches_torch(recipe, worker_count, device):
    """Uses generated images, or the JPEGs in the directory that the PHOTOS variable names."""
    if recipe.startswith("timm"):
        pytest.importorskip("timm")
    directory = benchmark_photos(256 if worker_count else 64, os.environ.get("PHOTOS"))
    assert check_gpu_decode_epoch(directory, recipe, worker_count, device)["images_on_gpu"] > 32


@pytest.mark.filterwarnings("error:gpu_decode is off")
@pytest.mark.parametrize("device", ["cuda", None])
def test_unsupported_and_corrupt_files_fall_back_to_the_cpu(tmp_path, device):
    directory = write_image_folder(tmp_path, [*create_edge_case_files().values(), create_damaged_jpeg()])
    counters = check_gpu_decode_epoch(directory, "torchvision-preset", 2, device)
    assert [counters["images_on_gpu"], *(row["count"] for row in counters["images_on_host"])] == [7, 6, 1]


@pytest.mark.filterwarnings("error:gpu_decode is off")
@pytest.mark.parametrize("device", ["cuda", None])
def test_overlapping_batches_are_corrected_on_a_stalled_stream(
    monkeypatch, photo_directory, tmp_path, device
):
    """The stall lets workers run ahead, so each batch is enqueued before the previous flags are read."""
    upload, files = CudaDevice.copy_to_device, [path.read_bytes() for path in photo_directory.glob("*/*")]
    monkeypatch.setattr(
        CudaDevice, "copy_to_device", lambda *a: torch.cuda._sleep(5 * STALL_CYCLES) or upload(*a)
    )
    directory = write_image_folder(tmp_path, [*files, create_damaged_jpeg()] * 10)
    assert check_gpu_decode_epoch(directory, "torchvision-preset", 4, device)["images_on_gpu"] == 180


def test_device_memory_does_not_grow():
    loader, peaks = FastDataLoader(LargeSampleDataset(200), 4, num_workers=2, device="cuda"), []
    for _ in range(6):
        for _ in loader:
            torch.cuda.synchronize()
        peaks.append(torch.cuda.memory_reserved())
    assert peaks[-1] <= peaks[0] + (4 << 20)
