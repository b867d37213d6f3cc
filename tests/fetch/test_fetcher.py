"""The fast paths for tensors, rows and custom datasets produce the same batches as torch."""

import copy
import itertools
import pickle

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from fastload import FastDataLoader
from tests.helpers.oracle import assert_same, assert_same_batches, assert_same_run, get_counters, run_epochs
from tests.helpers.sample_data import (
    NumpyRowDataset,
    Pair,
    RandomDataset,
    create_edge_case_files,
    write_image_folder,
)


def create_tensor_dataset(row_count, dtype=torch.float32):
    return data.TensorDataset(torch.randn(3, row_count).t().to(dtype), torch.arange(row_count))


TENSOR_DATASETS = {
    "tensors": lambda: create_tensor_dataset(20),
    "split": lambda: data.random_split(create_tensor_dataset(20), [15, 5])[0],
    "negative indices": lambda: data.Subset(create_tensor_dataset(20), np.arange(-9, 9)),
    "labelled indices": lambda: data.Subset(create_tensor_dataset(9), pandas.Series(range(9))[::-1]),
    "concat": lambda: data.Subset(
        create_tensor_dataset(9) + create_tensor_dataset(8) + create_tensor_dataset(3), torch.arange(2, 19)
    ),
    "mixed dtypes": lambda: create_tensor_dataset(9) + create_tensor_dataset(9, torch.float16),
    "stack": lambda: data.StackDataset(
        create_tensor_dataset(9),
        data.StackDataset(a=create_tensor_dataset(9), b=create_tensor_dataset(4) + create_tensor_dataset(5)),
    ),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("name", TENSOR_DATASETS)
def test_vectorized_batches_match_torch(name, num_workers):
    is_shuffled = name != "mixed dtypes"

    def run_script(loader_class):
        loader = loader_class(TENSOR_DATASETS[name](), 4, is_shuffled, num_workers=num_workers)
        return run_epochs(loader, 1 + is_shuffled)

    assert_same_run(run_script)


@pytest.mark.fork
@pytest.mark.parametrize("num_workers", [0, 2])
def test_mid_epoch_mutation_takes_effect_as_in_torch(num_workers):
    def run_script(loader_class):
        dataset, batches = create_tensor_dataset(20), []
        loader = loader_class(dataset, 4, True, num_workers=num_workers)
        for batch in (batch for _ in range(2) for batch in loader):
            batches.append(batch)
            dataset.tensors[1].add_(100)
        return batches

    assert_same_run(run_script)


@pytest.mark.fork
def test_tensor_dataset_starts_no_workers():
    loader = FastDataLoader(create_tensor_dataset(20), 4, num_workers=2)
    assert iter(loader)._workers == [] and len(list(loader)) == 5
    assert get_counters(loader)["batches_gathered"] == 5 and "Batch gather: on" in str(loader.report())


@pytest.mark.fork
def test_memory_mapped_tensors_use_workers(tmp_path):
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(20, 2))
    for array, num_workers in ((mapped, 1), (np.array(mapped), 0)):
        loader = FastDataLoader(data.TensorDataset(torch.from_numpy(array)), 4, num_workers=1)
        assert len(iter(loader)._workers) == num_workers


def test_tensor_dataset_uses_workers_when_the_start_method_is_not_fork():
    torch.multiprocessing.set_start_method("forkserver", force=True)
    try:
        assert len(iter(FastDataLoader(create_tensor_dataset(20), 4, num_workers=1))._workers) == 1
    finally:
        torch.multiprocessing.set_start_method("fork", force=True)


COLUMNS = [
    [NumpyRowDataset(3)[n] for n in range(3)],
    [Pair(np.eye(2)[::1].T, np.float16(n)) for n in range(3)],
    [np.zeros(2, np.float64), np.ones(2, np.int8)],
    [np.float32(1), np.float64(2)],
    [np.array(1), np.array(2)],
    [np.zeros((0, 2))] * 2,
    [np.uint16(1)] * 2,
    [np.float64(1.5), 2.5],
    [np.ones(2), torch.ones(2, dtype=torch.float64)],
]


@pytest.mark.parametrize("rows", COLUMNS)
def test_fast_collation_matches_default_collate(rows):
    assert_same(next(iter(FastDataLoader(rows, len(rows)))), data.default_collate(rows))


@pytest.mark.parametrize(
    "shapes", [[(2,), (1,), (3,)], [(2, 3), (2, 4)], [(2,), ()], [(2, 1), (2,)], [(1, 2, 3), (1, 3, 2)]]
)
def test_ragged_rows_fail_as_in_torch(shapes):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(FastDataLoader([(np.zeros(shape), 0) for shape in shapes], 3))


def test_rows_with_a_missing_field_fail_as_in_torch():
    with pytest.raises(RuntimeError, match="equal size"):
        list(FastDataLoader([(1, 2), (1, 2, 3)], 2))


class CustomImageDataset(RandomDataset):
    def __init__(self, paths, transform, should_convert=True):
        self.count, self.paths, self.transforms_by_split, self.should_convert = (
            len(paths),
            paths,
            {"train": transform},
            should_convert,
        )

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            image = image.convert("RGB") if self.should_convert else image
            first_tensor = self.transforms_by_split["train"](image)
        transform_type = type(self.transforms_by_split["train"])
        return (
            first_tensor,
            self.transforms_by_split["train"](image),
            np.asarray(image).sum().item(),
            transform_type is v1.Compose,
        )


def create_compose(transforms_module):
    return transforms_module.Compose(
        [
            transforms_module.RandomResizedCrop(40),
            transforms_module.RandomHorizontalFlip(),
            transforms_module.ToTensor(),
            transforms_module.Normalize([0.5], [0.5]),
        ]
    )


@pytest.mark.parametrize("transforms_module", [v1, v2])
@pytest.mark.parametrize("should_convert", [True, False])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_compose_in_a_custom_dataset_is_fused_and_keeps_its_type(
    photo_directory, tmp_path, transforms_module, should_convert, num_workers
):
    edge_case_directory = write_image_folder(tmp_path, create_edge_case_files().values())
    dataset = CustomImageDataset(
        sorted([*photo_directory.glob("*/*"), *edge_case_directory.glob("*/*")]),
        create_compose(transforms_module),
        should_convert,
    )
    assert_same_run(lambda loader_class: list(loader_class(dataset, None, num_workers=num_workers)))
    loader = FastDataLoader(dataset)
    list(itertools.islice(loader, 5))
    assert (
        get_counters(loader)["views_stacked"] == 10
        and type(dataset.transforms_by_split["train"]) is transforms_module.Compose
    )


def test_no_op_transform_returns_the_original_image(photo_directory):
    transform = v1.Compose(
        [v1.RandomHorizontalFlip(0), lambda image: (image.filename, image.getpixel((0, 0)))]
    )
    assert_same_run(
        lambda loader_class: list(
            loader_class(CustomImageDataset(sorted(photo_directory.glob("*/*")), transform, False))
        )
    )


def test_getitem_can_mutate_and_copy_its_compose(photo_directory):
    class MutatingDataset(CustomImageDataset):
        def __getitem__(self, index):
            compose = self.transforms_by_split["train"]
            compose.transforms[0].size = (30 + index, 40)
            compose.transforms[1].p = index % 2
            image = Image.open(self.paths[index])
            return compose(image), copy.deepcopy(compose)(image), pickle.loads(pickle.dumps(compose))(image)

    assert_same_run(
        lambda loader_class: list(
            loader_class(
                MutatingDataset(sorted(photo_directory.glob("*/*")), create_compose(v1)), 6, collate_fn=list
            )
        ),
    )


@pytest.mark.parametrize("dataset_class", [datasets.CIFAR10, datasets.FashionMNIST])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_cifar_and_mnist_use_the_compiled_compose(dataset_class, num_workers):
    dataset = dataset_class.__new__(dataset_class)
    pixels = torch.randint(256, (10, 32, 32, 3), dtype=torch.uint8)
    dataset.data = pixels.numpy() if dataset_class is datasets.CIFAR10 else pixels[..., 0]
    dataset.targets, dataset.target_transform = list(range(10)), None
    dataset.transform = v1.Compose([v1.RandomCrop(32, padding=4), *create_compose(v1).transforms[1:]])
    counters = get_counters(assert_same_batches(dataset, 4, True, num_workers=num_workers, epoch_count=3))
    assert counters["images_shortcut"] == counters["views_stacked"] == 30


def test_multithreaded_cpu_backend_matches_torch_without_workers(large_photo_directory, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    dataset = datasets.ImageFolder(
        large_photo_directory, v1.Compose([v1.RandomResizedCrop(128), v1.ToTensor()])
    )
    assert_same_run(lambda loader_class: run_epochs(loader_class(dataset, 12, True)))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.int64, torch.int32)])
def test_a_concatenation_of_two_dtypes_is_stacked_as_in_torch(dtypes, num_workers):
    parts = [torch.utils.data.TensorDataset(torch.ones(3, 2, dtype=dtype)) for dtype in dtypes]
    dataset = torch.utils.data.Subset(parts[0] + parts[1], range(6))
    assert_same_run(lambda loader_class: list(loader_class(dataset, 4, num_workers=num_workers)))
