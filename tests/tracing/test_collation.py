"""Values stay lazy through a custom `collate_fn`, tensor crops and numpy. The counters show what ran."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset, default_collate
from torchvision import transforms as T
from torchvision.transforms import v2

from fastload import FastDataLoader
from fastload.fetch.shared_memory_collate import SharedMemoryCollateMode
from fastload.image.cpu_backend import CpuBackend
from fastload.image.ops.geometry import BILINEAR
from fastload.image.ops.tensor import TensorResizeOp
from tests.helpers.oracle import assert_same, assert_same_batches, assert_same_run, get_counters
from tests.helpers.transform_pipelines import HandwrittenImageDataset, count_operation_runs

TO_NORMALIZED_TENSOR = T.Compose([T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])])


def assert_same_batches_and_strides(dataset, *arguments, **keywords):
    """Asserts that the batches and their strides match torch's, and returns fastload's counters."""
    loaders = []

    def script(Loader):
        loaders.append(Loader(dataset, *arguments, **keywords))
        return [(batch, batch.stride()) for batch in loaders[-1]]

    assert_same_run(script)
    return get_counters(loaders[0])


def collate_with_copy(images):
    batch = torch.zeros(len(images), 3, 100, 100)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


def collate_with_assignment(images):
    batch = images[0].new_full((len(images), 3, 100, 100), -1, dtype=torch.bfloat16)
    for index, image in enumerate(images):
        batch[index, :, : image.shape[1], : image.shape[2]] = image
    return batch


def crop_images(images):
    return [image[:, 5:45, :50] for image in images]


COLLATE_FUNCTIONS = {
    "stack, half": lambda images: torch.stack(crop_images(images)).half(),
    "stack, contiguous, float": lambda images: torch.stack(crop_images(images)).contiguous().float(),
    "stack, channels last": lambda images: torch.stack(crop_images(images)).to(
        memory_format=torch.channels_last
    ),
    "stack, arithmetic": lambda images: torch.stack(crop_images(images)).mul_(2) - torch.ones(1, 3, 1, 1),
    "stack of stacks": lambda images: torch.stack(
        [torch.stack(crop_images(images[start::2])) for start in (0, 1)]
    ),
    "default_collate": lambda images: default_collate(crop_images(images)).half(),
    "cat": lambda images: torch.cat([image.contiguous()[None] for image in crop_images(images)]),
    "cat of channels": lambda images: torch.cat(crop_images(images)),
    "zeros, copy_": collate_with_copy,
    "new_full, assignment": collate_with_assignment,
    "pad": lambda images: torch.stack([F.pad(x, (0, 99 - x.shape[2], 0, 99 - x.shape[1])) for x in images]),
}


@pytest.mark.parametrize(
    ("name", "num_workers"),
    [*((name, 0) for name in COLLATE_FUNCTIONS), ("default_collate", 1), ("zeros, copy_", 1)],
)
def test_each_tensor_is_written_once(photo_directory, name, num_workers):
    counters = assert_same_batches_and_strides(
        HandwrittenImageDataset(photo_directory, TO_NORMALIZED_TENSOR),
        6,
        collate_fn=COLLATE_FUNCTIONS[name],
        num_workers=num_workers,
    )
    assert not counters["forced"]
    assert (
        counters["views_stacked"]
        == count_operation_runs(counters, "to_tensor")
        == count_operation_runs(counters, "decode")
        == 18
    )


def test_images_opened_in_collate_fn_stay_lazy(photo_directory):
    samples = HandwrittenImageDataset(photo_directory, T.Compose([T.CenterCrop(50), TO_NORMALIZED_TENSOR]))
    counters = assert_same_batches_and_strides(
        range(18), 6, collate_fn=lambda rows: torch.stack([samples[index] for index in rows])
    )
    assert not counters["forced"] and counters["views_stacked"] == 18


def test_unused_values_are_never_computed(photo_directory):
    def make_sample(image):
        return (
            TO_NORMALIZED_TENSOR(image.crop((0, 0, 16, 16))),
            TO_NORMALIZED_TENSOR(image.resize((9, 9))),
            image,
        )

    def collate(samples):
        return torch.stack([sample[0] for sample in samples]).roll(1, 0)

    counters = assert_same_batches_and_strides(
        HandwrittenImageDataset(photo_directory, make_sample), 6, collate_fn=collate
    )
    assert counters["pixels_needed"] == 18 * 16 * 16 and not count_operation_runs(counters, "resize")


def test_field_computed_in_parallel_is_computed_once(photo_directory, monkeypatch):
    monkeypatch.setattr(CpuBackend, "thread_count", 2)
    counters = assert_same_batches_and_strides(
        HandwrittenImageDataset(photo_directory, lambda x: TO_NORMALIZED_TENSOR(x.resize((60, 70)))),
        6,
        collate_fn=collate_with_copy,
    )
    assert count_operation_runs(counters, "resize") == count_operation_runs(counters, "decode") == 18


class SelfBatchingDataset(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        for start in range(0, len(self.samples), 6):
            batch = torch.stack([self.samples[start + index] for index in range(6)])
            yield batch


@pytest.mark.parametrize("num_workers", [0, 1])
def test_self_batching_iterable_dataset_stays_lazy(photo_directory, num_workers):
    counters = assert_same_batches_and_strides(
        SelfBatchingDataset(
            HandwrittenImageDataset(photo_directory, T.Compose([T.CenterCrop(50), TO_NORMALIZED_TENSOR]))
        ),
        None,
        num_workers=num_workers,
    )
    assert (
        not counters["forced"]
        and counters["views_stacked"] == count_operation_runs(counters, "to_tensor") == 18
    )


def test_tensors_stacked_within_a_sample_stay_lazy(photo_directory):
    crop = T.Compose([T.RandomCrop(20), TO_NORMALIZED_TENSOR])
    counters = assert_same_batches_and_strides(
        HandwrittenImageDataset(photo_directory, lambda image: torch.stack([crop(image), crop(image)])), 6
    )
    assert not counters["forced"] and (
        counters["views_stacked"],
        count_operation_runs(counters, "decode"),
    ) == (36, 18)


TO_FLOAT = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
TENSOR_TRANSFORMS = {
    "resized crop": [v2.RandomResizedCrop(24, (0.1, 0.2)), v2.RandomHorizontalFlip()],
    "bicubic": [v2.CenterCrop(25), v2.Resize(40, v2.InterpolationMode.BICUBIC)],
    "blur": [v2.RandomCrop(20), v2.GaussianBlur(5)],
    "pad": [v2.RandomCrop(20), v2.Pad(3, fill=9), v2.Pad(2, padding_mode="reflect")],
}


@pytest.mark.parametrize("name", TENSOR_TRANSFORMS)
def test_geometric_transforms_on_a_tensor_stay_lazy(photo_directory, name):
    counters = assert_same_batches_and_strides(
        HandwrittenImageDataset(
            photo_directory, v2.Compose([v2.ToImage(), *TENSOR_TRANSFORMS[name], *TO_FLOAT])
        ),
        6,
    )
    assert not counters["forced"] and counters["views_stacked"] == 18
    assert counters["pixels_needed"] < 18 * 60 * 55 / 2


def test_eager_resize_materializes_only_the_crop(photo_directory):
    transform = T.Compose([TO_NORMALIZED_TENSOR, T.CenterCrop(20), T.Resize(9)])
    assert (
        assert_same_batches_and_strides(HandwrittenImageDataset(photo_directory, transform), 6)[
            "pixels_needed"
        ]
        == 18 * 20 * 20
    )


def test_tracing_resumes_at_the_resize_of_a_real_tensor(photo_directory):
    if not TensorResizeOp(9, 9, BILINEAR).can_run_natively((3, 9, 9)):
        pytest.skip("the native tensor resize is unavailable")
    transform = v2.Compose([v2.Resize((80, 80)), *TO_FLOAT])

    def make_sample(image):
        tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return transform(tensor), tensor.zero_().sum()

    counters = get_counters(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 6))
    assert (
        not counters["forced"]
        and counters["views_stacked"] == count_operation_runs(counters, "to_bytes") == 18
    )
    assert count_operation_runs(counters, "contiguous") > 0


def test_numpy_conversion_keeps_the_image_lazy(photo_directory):
    def make_sample(image):
        resized = image.resize((20, 10))
        return (
            np.concatenate([resized, resized.transpose(0)], axis=2),
            np.array(resized),
            np.asarray(resized).flags.writeable,
        )

    counters = get_counters(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 6))
    assert not counters["forced"] and (
        count_operation_runs(counters, "to_bytes"),
        count_operation_runs(counters, "resize"),
    ) == (72, 18)


LARGE_SHAPE = (4, 300, 300)


def resize_with_views(new_length):
    tensor = torch.zeros(100_000)
    views = [tensor[:5], tensor.detach()[2:8:2], *tensor[:4].chunk(2)]
    tensor.resize_(new_length).fill_(1)
    return torch.cat(views)


OUTPUT_FACTORIES = {
    "zeros": (True, lambda rows: torch.zeros(*LARGE_SHAPE)),
    "ones": (True, lambda rows: torch.ones(size=LARGE_SHAPE, dtype=torch.bool)),
    "full": (True, lambda rows: torch.full(LARGE_SHAPE, 7)),
    "new_full": (True, lambda rows: rows[0].double().new_full(LARGE_SHAPE, fill_value=0.1)),
    "stack": (True, torch.stack),
    "cat": (True, torch.cat),
    "small": (False, lambda rows: torch.zeros(9)),
    "with a gradient": (False, lambda rows: torch.zeros(LARGE_SHAPE, requires_grad=True)),
    "channels last": (False, lambda rows: torch.cat([torch.stack(rows).mT[None].permute(0, 3, 1, 2)] * 2)),
    "mixed": (False, lambda rows: torch.stack([rows[0], rows[1].double()])),
    "grown": (False, lambda rows: torch.zeros(LARGE_SHAPE).resize_(9, 300, 300)[:4]),
    "views of a shrunk tensor": (False, lambda rows: resize_with_views(10)),
    "views of a grown tensor": (False, lambda rows: resize_with_views(200_000)),
    "grown view": (False, lambda rows: torch.ones(LARGE_SHAPE)[1].resize_(9, 300, 300)[:3]),
    "grown as out": (False, lambda rows: torch.cat(rows * 2, out=torch.empty(LARGE_SHAPE)[:0])),
}


@pytest.mark.parametrize("name", OUTPUT_FACTORIES)
def test_large_output_is_allocated_in_shared_memory(name):
    (is_shared, create_output), rows, blocks = OUTPUT_FACTORIES[name], list(torch.rand(LARGE_SHAPE)), []

    def allocate(shape, dtype):
        memory = np.full(np.prod(shape) * dtype.itemsize, 1, np.uint8)
        blocks.append(memory)
        return torch.from_numpy(memory).view(dtype).view(shape)

    actual, expected = (
        SharedMemoryCollateMode(allocate).run_collate_fn(create_output, rows),
        create_output(rows),
    )
    assert_same((actual, actual.stride()), (expected, expected.stride()))
    assert (actual.data_ptr() in [block.ctypes.data for block in blocks]) == is_shared


def test_large_output_raises_the_same_error_as_torch():
    loader = FastDataLoader(
        range(2), 2, num_workers=1, collate_fn=lambda _: torch.full(LARGE_SHAPE, 300, dtype=torch.uint8)
    )
    with pytest.raises(RuntimeError, match="overflow"):
        list(loader)
