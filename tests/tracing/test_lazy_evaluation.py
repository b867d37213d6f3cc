"""Lazy evaluation copies and recomputes no more than eager calls do, and returns the same results."""

import gc
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from fastload import FastDataLoader
from fastload.image import cpu_backend
from fastload.image.tensor_plan import LookupTable
from fastload.tracing import lazy_image
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.oracle import assert_same_batches, assert_same_run, get_counters, get_materializing_calls
from tests.helpers.sample_data import create_image
from tests.helpers.transform_pipelines import HandwrittenImageDataset, count_operation_runs

SMALL_REGION_TRANSFORMS = {
    "a crop": [T.RandomCrop(16), T.RandomHorizontalFlip()],
    "a padded crop": [T.RandomCrop(16, padding=4)],
    "a grayscale crop": [T.Grayscale(), T.CenterCrop(16)],
    "a resized crop": [T.RandomResizedCrop(16, (0.001, 0.002))],
    "a nearest resize": [T.Resize(16, T.InterpolationMode.NEAREST)],
    "a warp": [lambda image: image.transform((16, 16), 0, (1, 0.2, 9, 0, 1, 9), 2)],
}


@pytest.mark.parametrize("name", SMALL_REGION_TRANSFORMS)
def test_small_region_of_a_real_image_is_copied_alone(monkeypatch, name):
    image, transform, copied_sizes = (
        create_image(400, 500),
        T.Compose([*SMALL_REGION_TRANSFORMS[name], T.ToTensor()]),
        [],
    )
    to_pixels = lazy_image.to_pixels
    monkeypatch.setattr(
        lazy_image,
        "to_pixels",
        lambda copied_image: copied_sizes.append(copied_image.size) or to_pixels(copied_image),
    )
    assert (
        get_counters(assert_same_batches(CallableDataset(lambda _: transform(image)), 6))["views_stacked"]
        == 6
    )
    assert max(map(np.prod, copied_sizes)) < 1000


@pytest.mark.parametrize("keeps_base", [True, False])
def test_materialized_images_share_their_common_prefix(photo_directory, keeps_base):
    def make_sample(image):
        base = image.resize((40, 40)).filter(ImageFilter.GaussianBlur(1))
        crops = (base.crop((left, 0, left + 9, 9)) for left in range(5))
        if not keeps_base:
            crops, base = list(crops), None
        return [np.array(crop) for crop in crops]

    counters = get_counters(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 6))
    assert [count_operation_runs(counters, name) for name in ("decode", "resize", "gaussian_blur")] == [
        18
    ] * 3


def test_lookup_table_count_is_bounded():
    image = create_image(8, 8)

    def create_sample(_):
        return (
            T.functional.to_tensor(image) * random.randint(1, 15)
            + random.randint(1, 15)
            - random.randint(1, 15)
        )

    assert_same_batches(CallableDataset(create_sample, 600), 50)
    assert sum(type(value) is LookupTable for value in gc.get_objects()) < 1000


def set_requires_grad(image):
    image.requires_grad = True
    return image


@pytest.mark.parametrize("enable_grad", [lambda x: x.requires_grad_(), set_requires_grad])
@pytest.mark.parametrize(
    "access_memory", [lambda x: x.data.clamp_(0, 0.9), lambda x: x.tolist(), lambda x: x.data_ptr()]
)
def test_a_tensor_keeps_its_gradient_and_hooks(photo_directory, enable_grad, access_memory):
    def make_sample(image):
        x = enable_grad(T.functional.to_tensor(image.resize((8, 8))))
        x.register_hook(lambda grad: grad * 2)
        (x * x).sum().backward()
        access_memory(x)
        (x * 3).sum().backward()
        return x.grad

    assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 6)


ARRAY_LAYOUTS = {
    "clips": lambda array: array.reshape(2, 4, 5, 3).transpose(0, 3, 1, 2),
    "images": lambda array: array.reshape(8, 5, 3).transpose(2, 0, 1),
    "volumes": lambda array: array.reshape(2, 2, 2, 5, 3).transpose(0, 4, 1, 2, 3),
    "flipped": lambda array: array.reshape(12, 10)[::-1],
    "fields of records": lambda array: np.zeros(5, "u1,f4")["f1"],
}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("shape", ARRAY_LAYOUTS)
def test_arrays_match_torch_strides_and_errors(shape, num_workers):
    def script(Loader):
        try:
            rows = [ARRAY_LAYOUTS[shape](np.random.rand(120)) for _ in range(3)]
            return [(batch, batch.stride()) for batch in Loader(rows, 3, num_workers=num_workers)]
        except ValueError:
            return "ValueError"

    assert_same_run(script)


def test_vectorized_clips_match_torch_strides():
    clips = TensorDataset(torch.rand(4, 2, 4, 5, 3).permute(0, 1, 4, 2, 3))
    assert_same_run(lambda Loader: [batch.stride() for (batch,) in Loader(clips, 2)])


@pytest.mark.filterwarnings("ignore")
def test_torch_compiled_transform_matches_torch(photo_directory):
    def create_dataset():
        torch.compiler.reset()
        transform = v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])
        compiled = torch.compile(transform, backend="eager")
        return HandwrittenImageDataset(photo_directory, lambda image: compiled(image.resize((8, 8))))

    assert get_materializing_calls(assert_same_batches(create_dataset, 6)) == {"torch.compile"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_torch_compiled_loop_over_a_loader_matches_torch(photo_directory, num_workers):
    def sum_batches(loader):
        batches = iter(loader)
        return next(batches)[0] + sum(images.sum() for images, _ in batches)

    def script(Loader):
        torch.compiler.reset()
        loader = Loader(
            ImageFolder(photo_directory, T.Compose([T.RandomCrop(8), T.ToTensor()])),
            6,
            num_workers=num_workers,
        )
        return (
            torch.compile(sum_batches, backend="eager")(loader)
            if Loader is not torch.utils.data.DataLoader
            else sum_batches(loader)
        )

    assert_same_run(script)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="None, True and False are immortal from Python 3.12")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_private_torch_calls_do_not_decrement_singleton_refcounts(num_workers):
    image, transform = Image.new("RGB", (8, 8)), T.Compose([T.RandomCrop(4), T.ToTensor()])

    class RefcountDataset(list):
        def __getitem__(self, index):
            return transform(image), [sys.getrefcount(value) for value in (None, True, False)]

    loader = FastDataLoader(RefcountDataset(range(2000)), num_workers=num_workers)
    counts = np.array(
        [
            [*map(int, worker_counts), *map(sys.getrefcount, (None, True, False))]
            for _, worker_counts in loader
        ]
    )
    assert (counts[-500:].max(0) > counts[:500].min(0) - 500).all()


def test_torch_profiler_sees_no_tensor_without_storage(photo_directory, capfd):
    transform = T.Compose([T.Resize((8, 8)), T.ToTensor(), T.Lambda(lambda x: x), T.Normalize([0.5], [0.2])])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True):
        assert_same_batches(ImageFolder(photo_directory, transform), 6)
    assert "RecordFunction" not in capfd.readouterr().err


def test_two_loaders_compute_pixels_concurrently(photo_directory, monkeypatch):
    """If computing pixels held a process-wide lock, the second loader would never reach the barrier."""
    barrier, decode = threading.Barrier(2, timeout=120), cpu_backend.decode_source
    loaders = [
        FastDataLoader(HandwrittenImageDataset(photo_directory, lambda image: int(np.array(image).sum())), 1)
        for _ in range(2)
    ]
    next(iter(loaders[0]))
    synchronized_thread_ids = set()

    def wait_and_decode(*arguments):
        # Each thread waits once, because a sampled check may decode the image a second time.
        if threading.get_ident() not in synchronized_thread_ids:
            synchronized_thread_ids.add(threading.get_ident())
            barrier.wait()
        return decode(*arguments)

    monkeypatch.setattr(cpu_backend, "decode_source", wait_and_decode)
    thread = threading.Thread(target=lambda: next(iter(loaders[0])))
    thread.start()
    next(iter(loaders[1]))
    thread.join()
    assert not barrier.broken


ADDRESS_LIMIT_SCRIPT = """
import resource, torch
from fastload import FastDataLoader
torch.set_num_threads(1)
rows = [torch.ones(3, 224, 224)] * 768
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (600 << 20),) * 2)
loader = FastDataLoader(rows, 64, num_workers=6)
print([sum(int(batch[-1, -1, -1, -1]) for batch in loader) for _ in range(2)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_live_batches_are_mapped_under_an_address_space_limit():
    process = subprocess.run([sys.executable, "-c", ADDRESS_LIMIT_SCRIPT], capture_output=True, text=True)
    assert process.stdout.strip() == "[12, 12]", process.stderr


@pytest.mark.parametrize(
    ("side", "transform_image", "is_profitable"),
    [
        (28, lambda image: T.functional.to_tensor(image).view(-1), False),
        (32, lambda image: T.functional.to_tensor(image) * 2 - 1, False),
        (32, T.Compose([T.RandomCrop(28), T.ToTensor(), T.Normalize([0.5], [0.5])]), True),
        (224, lambda image: T.functional.to_tensor(image) * 2 - 1, True),
    ],
)
def test_tracing_backs_off_where_it_costs_more_than_it_saves(side, transform_image, is_profitable):
    image = create_image(side, side)
    loader = assert_same_batches(CallableDataset(lambda _: transform_image(image), 160), 32)
    assert get_counters(loader)["images_deferred"] == (160 if is_profitable else 64)
    assert ("tracing" in get_materializing_calls(loader)) != is_profitable
