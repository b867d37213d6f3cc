"""Contract 7: tests the real prefetcher and loader against `FakeCuda`."""

import dataclasses
import gc
import inspect
import itertools
import threading
from collections import Counter, OrderedDict

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fastload
from fastload import FastDataLoader
from fastload.device import transfer, uploader
from fastload.device.cuda import CudaDevice
from fastload.system.compat import torch_private
from tests.helpers.fake_cuda import FakeCuda, FakeStream, simulate_training
from tests.helpers.oracle import assert_same, seed_all, wait_until
from tests.helpers.sample_data import FaultyDataset, LargeSampleDataset, Pair, RandomDataset, identity
from tests.helpers.transform_pipelines import HandwrittenImageDataset

ACTIVE_FAKE_CUDA = None


@pytest.fixture(autouse=True)
def small_staging_buffers(monkeypatch):
    """Makes every scenario reuse its staging buffers."""
    monkeypatch.setattr(uploader, "_MIN_BUFFER_BYTES", 0)


def flatten_batches(batches):
    return [field for batch in batches for field in batch]


@dataclasses.dataclass(frozen=True)
class FrozenSample:
    values: torch.Tensor
    name: str


class CustomMovableBatch:
    def __init__(self, values):
        self.hidden, self.was_pinned = {"deep": [values]}, False

    def pin_memory(self):
        self.was_pinned = True
        return self

    def to(self, device):
        values = self.hidden["deep"][0]
        self.hidden["deep"][0] = ACTIVE_FAKE_CUDA.copy_to_device(
            ACTIVE_FAKE_CUDA.copy_to_pinned(values.view(torch.uint8))
        ).view(values.dtype)
        return self


class PinOnlyBatch:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values

    def pin_memory(self):
        raise AssertionError("its tensors go through the staging buffers")


def create_tensor_dataset():
    return TensorDataset(torch.arange(60.0)[:, None].repeat(1, 9), torch.arange(60))


def create_image_dataset(root):
    steps = [transforms.RandomCrop(40), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return ImageFolder(
        root, transforms.Compose([*steps, transforms.Normalize([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])])
    )


def collate_indices_twice(rows):
    return [torch.tensor([row["index"] for row in rows]) for _ in range(2)]


SCENARIOS = {
    "workers": lambda _: (LargeSampleDataset(60), {"num_workers": 2}),
    "workers, small fields": lambda _: (
        RandomDataset(60),
        {"num_workers": 2, "collate_fn": collate_indices_twice},
    ),
    "no workers": lambda _: (LargeSampleDataset(60), {}),
    "vectorized": lambda _: (create_tensor_dataset(), {}),
    "vectorized, with workers": lambda _: (create_tensor_dataset(), {"num_workers": 2}),
    "images": lambda root: (create_image_dataset(root), {"num_workers": 1}),
}


def run_scenario(fake_cuda, scenario, photo_directory, uses_side_streams=False):
    dataset, arguments = SCENARIOS[scenario](photo_directory)
    seed_all(0)
    loader = FastDataLoader(dataset, 2, True, **arguments, device="cuda")
    streams = [FakeStream(fake_cuda), FakeStream(fake_cuda)] if uses_side_streams else None
    actual = simulate_training(fake_cuda, itertools.chain(loader, loader, loader), streams=streams)
    seed_all(0)
    reference_loader = DataLoader(dataset, 2, True, **arguments)
    return actual, flatten_batches(itertools.chain(reference_loader, reference_loader, reference_loader))


@pytest.mark.parametrize("uses_side_streams", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_batch_is_transferred_without_a_data_race(
    fake_cuda, photo_directory, scenario, uses_side_streams
):
    assert_same(*run_scenario(fake_cuda, scenario, photo_directory, uses_side_streams))
    assert not fake_cuda.data_races
    assert len(fake_cuda.pinned_buffer_sizes) == 2 and len(fake_cuda.blocks) < 40


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_next_batch_sees_edit_to_tensor_dataset_without_workers(fake_cuda, monkeypatch, options):
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch_private, "pin_batch", identity)

    def iterate_and_edit(loader):
        for batch in loader:
            yield batch
            loader.dataset.tensors[0].numpy()[:] += 1

    expected = flatten_batches(iterate_and_edit(DataLoader(create_tensor_dataset(), 10)))
    batches = iterate_and_edit(FastDataLoader(create_tensor_dataset(), 10, **options))
    assert_same(
        simulate_training(fake_cuda, batches) if "device" in options else flatten_batches(batches), expected
    )


@pytest.mark.parametrize("removed_method", ["wait_on_host", "wait_on_stream", "record_stream"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_fake_cuda_detects_each_missing_synchronization(fake_cuda, photo_directory, scenario, removed_method):
    setattr(fake_cuda, removed_method, lambda *_: None)
    run_scenario(fake_cuda, scenario, photo_directory)
    # The host has already waited for a direct copy.
    is_covered = (scenario, removed_method) == ("workers", "wait_on_stream")
    assert bool(fake_cuda.data_races) != is_covered


@pytest.mark.parametrize("removed", [False, True])
def test_tensors_inside_a_custom_object_are_synchronized(fake_cuda, removed, monkeypatch):
    monkeypatch.setitem(globals(), "ACTIVE_FAKE_CUDA", fake_cuda)
    if removed:
        fake_cuda.record_stream = lambda *_: None
    loader = FastDataLoader(
        range(40),
        1,
        num_workers=1,
        collate_fn=lambda rows: CustomMovableBatch(torch.tensor(rows)),
        device="cuda",
    )
    actual = simulate_training(fake_cuda, loader, lambda batch: batch.hidden["deep"] * batch.was_pinned)
    assert (
        bool(fake_cuda.data_races)
        if removed
        else (torch.cat(actual).tolist(), fake_cuda.data_races) == (list(range(40)), [])
    )


@pytest.mark.parametrize("scenario", ["workers", "vectorized, with workers"])
def test_prefetch_runs_on_another_thread_with_bounded_depth(fake_cuda, scenario):
    dataset, arguments = SCENARIOS[scenario](None)
    batches = iter(FastDataLoader(dataset, 2, **arguments, device="cuda"))
    next(batches)
    assert wait_until(lambda: len(fake_cuda.upload_sizes) >= 2 * 3)
    assert len(fake_cuda.upload_sizes) <= 2 * 4 and threading.current_thread() not in fake_cuda.upload_threads


def test_images_are_transferred_as_uint8(fake_cuda, photo_directory):
    next(iter(FastDataLoader(create_image_dataset(photo_directory), 4, device="cuda")))
    assert 4 * 3 * 40 * 40 in fake_cuda.upload_sizes and max(fake_cuda.upload_sizes) < 2 * 4 * 3 * 40 * 40


@pytest.mark.parametrize("worker_count", [0, 1])
def test_nested_images_are_transferred_as_uint8(fake_cuda, photo_directory, worker_count):
    transform = create_image_dataset(photo_directory).transform
    dataset = HandwrittenImageDataset(
        photo_directory,
        lambda image: {
            "id": 1,
            "views": [transform(image), Pair("x", transform(image))],
            "kept": transform(image),
        },
    )
    arguments = {"batch_size": 18, "num_workers": worker_count}
    seed_all(0)
    (batch,) = FastDataLoader(dataset, **arguments, device="cuda", keep_on_host=["kept"])
    seed_all(0)
    (expected,) = DataLoader(dataset, **arguments)
    actual_fields, expected_fields = (
        [sample_batch["views"][0], sample_batch["views"][1].right] for sample_batch in (batch, expected)
    )
    assert_same(
        [simulate_training(fake_cuda, [actual_fields]), batch["kept"]], [expected_fields, expected["kept"]]
    )
    assert [size // 1000 for size in sorted(fake_cuda.upload_sizes)[-2:]] == [18 * 3 * 40 * 40 // 1000] * 2


def test_recommended_device_option_starts_the_prefetcher(fake_cuda, monkeypatch):
    loaders = (
        FastDataLoader(LargeSampleDataset(202), 2),
        FastDataLoader(LargeSampleDataset(202), 2, device="cuda"),
    )
    for loader in loaders:
        assert not fake_cuda.upload_sizes
        list(loader)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert ['Try device="cuda"' in str(loader.report()) for loader in loaders] == [True, False]
    assert fake_cuda.upload_sizes


def test_any_batch_structure_is_transferred(fake_cuda):
    values = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    sample = OrderedDict(
        a=[Pair(values, "text")], b=FrozenSample(values[..., ::2], "x"), c=PinOnlyBatch(values + 1), d=None
    )
    (batch,) = FastDataLoader([sample], None, collate_fn=identity, device="cuda")
    fields = [batch["a"][0].left, batch["b"].values, batch["c"].values]
    assert_same(simulate_training(fake_cuda, [fields]), [values, values[..., ::2], values + 1])
    assert (type(batch), batch["a"][0].right, batch["b"].name, batch["d"]) == (OrderedDict, "text", "x", None)
    assert fields[0].stride() == values.stride() and len(fake_cuda.upload_sizes) == 1
    assert sample["a"][0].left is values
    fields[0].add_(1)
    assert fields[1]._version < fields[0]._version


def test_tensor_in_two_fields_is_copied_twice(fake_cuda):
    ((first, second),) = FastDataLoader([[torch.ones(3)] * 2], None, collate_fn=identity, device="cuda")
    assert first.data_ptr() != second.data_ptr()


def test_keep_on_host(fake_cuda, photo_directory):
    pixels, labels = next(
        iter(FastDataLoader(create_image_dataset(photo_directory), 2, device="cuda", keep_on_host=[0]))
    )
    assert (
        pixels.dtype is torch.float32
        and not fake_cuda.is_on_device(pixels)
        and fake_cuda.is_on_device(labels)
    )
    batch = next(iter(FastDataLoader(RandomDataset(2), device="cuda", keep_on_host="index")))
    assert not fake_cuda.is_on_device(batch["index"]) and fake_cuda.is_on_device(batch["draws"][0])
    with pytest.raises(ValueError, match=r"keep_on_host names \['indx'\]"):
        next(iter(FastDataLoader(RandomDataset(2), device="cuda", keep_on_host=["indx"])))


def test_memory_does_not_grow_when_shapes_vary(fake_cuda):
    loader = FastDataLoader(
        [[torch.ones(1 + 997 * n % 9000)] for n in range(50)], num_workers=1, device="cuda"
    )
    simulate_training(fake_cuda, loader)
    buffers = list(fake_cuda.pinned_buffer_sizes)
    simulate_training(fake_cuda, itertools.chain(*[loader] * 5))
    assert (
        fake_cuda.pinned_buffer_sizes == buffers and len(fake_cuda.blocks) < 70 and not fake_cuda.data_races
    )


def test_early_exit_error_empty_loader_and_concurrent_iterators(fake_cuda):
    loader = FastDataLoader(LargeSampleDataset(20), 2, num_workers=2, device="cuda")
    simulate_training(fake_cuda, itertools.islice(loader, 2))
    with pytest.raises(KeyError):
        list(FastDataLoader(FaultyDataset(9, 4, KeyError), num_workers=1, device="cuda"))
    assert list(FastDataLoader([], num_workers=1, device="cuda")) == []
    actual = simulate_training(fake_cuda, zip(loader, loader, strict=True), flatten_batches)
    assert_same(
        actual, flatten_batches(batch for batch in DataLoader(LargeSampleDataset(20), 2) for _ in range(2))
    )
    assert not fake_cuda.data_races
    gc.collect()  # the KeyError's traceback holds its iterator in a cycle
    assert wait_until(lambda: all(thread.name != "fastload-transfer" for thread in threading.enumerate()))


def test_loaders_share_one_stream_and_one_set_of_buffers(fake_cuda, monkeypatch):
    created_devices = []
    monkeypatch.setattr(transfer, "CudaDevice", lambda device: created_devices.append(device) or fake_cuda)
    loaders = [FastDataLoader(LargeSampleDataset(8), 2, device="cuda") for _ in range(5)]
    simulate_training(fake_cuda, itertools.chain(*loaders))
    assert len(fake_cuda.pinned_buffer_sizes) == 2
    for loader in loaders:
        loader.close()
    simulate_training(fake_cuda, FastDataLoader(LargeSampleDataset(8), 2, device="cuda"))
    assert (
        created_devices == [torch.device("cuda", 0)]
        and len(fake_cuda.pinned_buffer_sizes) == 4
        and not fake_cuda.data_races
    )


def test_a_small_batch_makes_few_calls(fake_cuda, monkeypatch):
    monkeypatch.setattr(uploader, "_MIN_BUFFER_BYTES", 1 << 20)
    calls = Counter()
    for name in (name for name in vars(CudaDevice) if not name.startswith("_") and name != "use_copy_stream"):
        method = getattr(fake_cuda, name)
        setattr(
            fake_cuda,
            name,
            lambda *arguments, name=name, method=method: calls.update([name]) or method(*arguments),
        )
    columns = [torch.rand(100, 8) for _ in range(4)]
    assert len(list(FastDataLoader(TensorDataset(*columns, torch.arange(100)), device="cuda"))) == 100
    once_per_batch = {"record_event": 100, "current_stream": 100, "wait_on_stream": 100}
    once_per_dtype = {"copy_to_device": 200, "record_stream": 200}
    once = {"allocate_pinned": 1, "copy_to_pinned": 1}
    assert calls == {**once, **once_per_batch, **once_per_dtype}


@pytest.mark.parametrize("removed", [None, "host wait", "batch retention"])
def test_user_prefetcher_is_safe_after_install(fake_cuda, monkeypatch, removed):
    if removed == "host wait":
        fake_cuda.wait_on_host = lambda _: None
        monkeypatch.setattr(uploader, "_MIN_BUFFER_BYTES", 1 << 23)  # so that the buffer is never reused
    if removed == "batch retention":
        monkeypatch.setattr(transfer, "_RETAINED_BATCH_COUNT", 0)
    fastload.install(device="cuda")
    try:
        side_stream, reads, batches = FakeStream(fake_cuda), [], iter(DataLoader(LargeSampleDataset(40), 2))
        while (batch := next(batches, None)) is not None:
            with fake_cuda.use_stream(side_stream):
                reads.append(fake_cuda.read_tensor(batch[0]))
            del batch  # as apex's prefetcher does after converting it
            fake_cuda.run_until_event(fake_cuda.default_stream.enqueue_work())
            fake_cuda.wait_on_stream(fake_cuda.default_stream, reads[-1][0])
    finally:
        fastload.uninstall()
    fake_cuda.run_until_event(reads[-1][0])
    assert bool(fake_cuda.data_races) == bool(removed)
    if not removed:
        assert_same(
            [values_read[0] for _, values_read in reads],
            [values for values, _ in DataLoader(LargeSampleDataset(40), 2)],
        )


@pytest.mark.parametrize(
    ("rank", "gpu_count", "current_index", "device", "should_warn"),
    [
        (1, 2, 0, "cuda", True),
        (1, 2, 1, "cuda", False),
        (0, 2, 0, "cuda", False),
        (1, 2, 0, "cuda:1", False),
        (1, 1, 0, "cuda", False),  # each rank may see a GPU of its own
        (2, 2, 0, "cuda", False),  # there are more ranks than GPUs
    ],
)
def test_ranks_that_would_share_a_gpu_are_warned(
    fake_cuda, monkeypatch, recwarn, rank, gpu_count, current_index, device, should_warn
):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_index)
    monkeypatch.setattr(torch_private, "count_gpus_without_driver", lambda: gpu_count)
    list(FastDataLoader(range(2), device=device))
    assert any("torch.cuda.set_device" in str(warning.message) for warning in recwarn) == should_warn


def test_fake_cuda_matches_the_cuda_device_interface():
    for name, method in vars(CudaDevice).items():
        if not name.startswith("_"):
            assert list(inspect.signature(method).parameters) == list(
                inspect.signature(getattr(FakeCuda, name)).parameters
            )


def test_other_devices_get_a_plain_copy():
    for device in ("cpu", "meta"):
        batch = next(
            iter(FastDataLoader(RandomDataset(2), num_workers=1, device=device, keep_on_host=["index"]))
        )
        assert (batch["pair"].right.device.type, batch["index"].device.type) == (device, "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_an_error_when_the_loader_is_built():
    with pytest.raises(RuntimeError, match="device='cuda' is not available"):
        FastDataLoader([], device="cuda")
    with pytest.raises(ValueError, match="but got 'gpu'"):
        FastDataLoader([], device="gpu")
