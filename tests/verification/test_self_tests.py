"""Contract 14: if a library behaves differently, the batches still match torch's, and the report says why."""

import functools
import logging
import random

import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

from fastload import FastDataLoader
from fastload.fetch.strategies import builtin_datasets
from fastload.image.ops import color
from fastload.system import fallback
from tests.helpers.library_mutation import edit_function
from tests.helpers.oracle import assert_same_batches, assert_same_run, get_counters
from tests.helpers.sample_data import NumpyRowDataset, RandomDataset, UnevenIterableDataset

pytestmark = pytest.mark.fork


@pytest.fixture
def edit_library(monkeypatch, allow_fallback):
    """Edits a library's function as another release might, so that it still counts as unpatched."""
    return functools.partial(edit_function, monkeypatch)


def create_transform(version):
    steps = [version.RandomResizedCrop(24), version.RandomHorizontalFlip(), version.RandomGrayscale(0.5)]
    return version.Compose(
        [*steps, version.PILToTensor(), version.ConvertImageDtype(torch.float32), version.Normalize([0], [2])]
    )


def get_fallbacks(loader):
    return loader.report().to_dict()["fallbacks"]


FLIP_CONDITION = "torch.rand(1) < self.p"
TRANSFORM_EDITS = {
    "flip with two random numbers": (
        T,
        T.RandomHorizontalFlip,
        "forward",
        FLIP_CONDITION,
        "torch.rand(2)[1] < self.p",
    ),
    "flip with Python's generator": (
        T,
        T.RandomHorizontalFlip,
        "forward",
        FLIP_CONDITION,
        "random.random() < self.p",
    ),
    "flip with another probability": (
        T,
        T.RandomHorizontalFlip,
        "forward",
        FLIP_CONDITION,
        FLIP_CONDITION + " * 0.999",
    ),
    "flip on the other axis": (T, T.RandomHorizontalFlip, "forward", "hflip", "vflip"),
    "an unused random number": (
        T,
        T.RandomGrayscale,
        "forward",
        FLIP_CONDITION,
        f"({FLIP_CONDITION}, torch.rand(1))[0]",
    ),
    "a crop with swapped corners": (T, T.RandomResizedCrop, "forward", "i, j, h, w =", "j, i, h, w ="),
    "arithmetic that is not pointwise": (
        T,
        T.Normalize,
        "forward",
        "(tensor, self",
        "(tensor.roll(1, 2), self",
    ),
    "random arithmetic": (T, T.Normalize, "forward", "return F", "return torch.rand(1) + F"),
    "inverted probability in v2": (v2, v2.RandomHorizontalFlip.__base__, "forward", ">= self.p", "< self.p"),
}


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("edit_name", TRANSFORM_EDITS)
def test_changed_transform_runs_eagerly(
    photo_directory, edit_library, monkeypatch, caplog, edit_name, worker_count
):
    version, *edit = TRANSFORM_EDITS[edit_name]
    monkeypatch.setitem(T.RandomHorizontalFlip.forward.__globals__, "random", random)
    edit_library(*edit)
    loader = assert_same_batches(
        datasets.ImageFolder(photo_directory, create_transform(version)),
        6,
        epoch_count=2,
        num_workers=worker_count,
    )
    (name,) = get_fallbacks(loader)
    assert name.startswith("compiled Compose for") and f"Fell back from {name}" in str(loader.report())
    assert not get_counters(loader)["images_shortcut"] and caplog.text.count(name) == 1


DATASET_FOLDER_EDITS = {
    "another label": (datasets.DatasetFolder, "__getitem__", "return sample, target", "return sample, 9"),
    "labels from targets": (
        datasets.DatasetFolder,
        "__getitem__",
        "self.samples[index]",
        "self.samples[index][0], self.targets[index]",
    ),
    "a random number": (
        datasets.DatasetFolder,
        "__getitem__",
        "self.loader(path)",
        "self.loader(path); __import__('random').random()",
    ),
    "a grayscale loader": (datasets.folder, "pil_loader", 'convert("RGB")', 'convert("L")'),
}


@pytest.mark.parametrize("edit_name", DATASET_FOLDER_EDITS)
def test_changed_dataset_folder_is_not_bypassed(photo_directory, edit_library, edit_name):
    edit_library(*DATASET_FOLDER_EDITS[edit_name])
    dataset = datasets.ImageFolder(photo_directory, create_transform(T))
    dataset.targets.reverse()
    assert list(get_fallbacks(assert_same_batches(dataset, 6))) == ["reading DatasetFolder directly"]


@pytest.mark.parametrize("wrapper", [data.Subset, data.ConcatDataset])
def test_wrapper_with_changed_indexing_is_not_unwrapped(photo_directory, edit_library, wrapper):
    if wrapper is data.Subset:
        edit_library(wrapper, "__getitems__", "self.indices[idx]", "self.indices[-1 - idx]")
    else:
        edit_library(wrapper, "__getitem__", "[sample_idx]", "[-1 - sample_idx]")
    for inner_dataset in (
        datasets.ImageFolder(photo_directory, create_transform(T)),
        data.TensorDataset(torch.arange(18)),
        RandomDataset(18),
    ):
        loader = assert_same_batches(
            data.Subset(data.ConcatDataset([inner_dataset, inner_dataset]), range(9, 30)), 6
        )
        assert "unwrapping Subset and ConcatDataset" in get_fallbacks(loader)


def test_changed_tensor_dataset_is_not_vectorized(edit_library):
    edit_library(data.TensorDataset, "__getitem__", "tensor[index]", "tensor[index] + 1")
    loader = assert_same_batches(data.TensorDataset(torch.arange(8)), 4)
    assert list(get_fallbacks(loader)) == ["vectorized fetch"]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_changed_tensor_collation_is_used(edit_library, worker_count):
    edit_library(data._utils.collate, "collate_tensor_fn", "out=out)", "out=out) + 1")
    assert list(get_fallbacks(assert_same_batches(RandomDataset(8), 4, num_workers=worker_count))) == [
        "fast collation"
    ]


def test_conversion_that_consumes_random_numbers_runs_eagerly(photo_directory, edit_library):
    edit_library(T.functional, "pil_to_tensor", "img = img.view(", "torch.rand(1); img = img.view(")
    loader = assert_same_batches(datasets.ImageFolder(photo_directory, create_transform(T)), 6)
    assert get_fallbacks(loader) and not get_counters(loader)["images_shortcut"]


def test_changed_array_collation_is_used(edit_library):
    edit_library(data._utils.collate, "collate_numpy_array_fn", "as_tensor(b)", "as_tensor(b).double()")
    assert list(get_fallbacks(assert_same_batches(NumpyRowDataset(8), 4))) == ["fast collation"]


@pytest.mark.parametrize(
    ("class_name", "old", "new"),
    [
        ("_MapDatasetFetcher", "in possibly_batched_index]", "in possibly_batched_index[::-1]]"),
        ("_IterableDatasetFetcher", "self.drop_last and", ""),
    ],
)
def test_changed_fetcher_falls_back_to_the_torch_iterator(edit_library, class_name, old, new):
    edit_library(getattr(data._utils.fetch, class_name), "fetch", old, new)
    with pytest.warns(UserWarning, match="fetches samples in another way"):
        assert_same_batches(RandomDataset(7), 2)
        assert_same_batches(UnevenIterableDataset(7), 2)


def test_workers_use_the_installed_torch_seeding(edit_library):
    edit_library(
        data._utils.worker, "_worker_loop", "seed = base_seed + worker_id", "seed = base_seed + 7 * worker_id"
    )
    assert not get_fallbacks(assert_same_batches(RandomDataset(8), 2, num_workers=2))


@pytest.mark.parametrize(
    "name", ["_base_seed", "_pin_memory", "_IterableDataset_len_called", "_num_yielded", "_sampler_iter"]
)
def test_missing_iterator_attribute_falls_back_to_the_torch_iterator(monkeypatch, name):
    iterator_class, original_init = (
        data.dataloader._BaseDataLoaderIter,
        data.dataloader._BaseDataLoaderIter.__init__,
    )

    def init_without_attribute(iterator, loader):
        original_init(iterator, loader)
        if not isinstance(loader, data.DataLoader):  # torch's own iterators would use the renamed attribute
            delattr(iterator, name)

    monkeypatch.setattr(iterator_class, "__init__", init_without_attribute)
    with pytest.warns(UserWarning, match=f"lacks {name}"):
        assert_same_run(lambda loader_class: list(loader_class(RandomDataset(4), 2, True)))


def test_self_tests_modify_neither_rngs_nor_user_objects(photo_directory, allow_fallback):
    steps = T.Compose([T.Resize(9), T.CenterCrop(9), T.RandomHorizontalFlip(0.0), T.ToTensor()])
    settings = [dict(vars(step)) for step in steps.transforms]
    loader = assert_same_batches(datasets.ImageFolder(photo_directory, steps), 6)
    assert get_counters(loader)["images_shortcut"] == 18 and not get_fallbacks(loader)
    assert [vars(step) for step in steps.transforms] == settings


@pytest.mark.parametrize("worker_count", [0, 1])
def test_fallback_raises_in_strict_mode(photo_directory, allow_fallback, monkeypatch, worker_count):
    monkeypatch.setenv("FASTLOAD_STRICT", "1")
    monkeypatch.setattr(color.BrightnessOp, "run_native", lambda self, pixels: pixels)
    dataset = datasets.ImageFolder(
        photo_directory, T.Compose([T.CenterCrop(9), T.ColorJitter(0.5), T.ToTensor()])
    )
    with pytest.raises(fallback.FallbackError, match="native brightness"):
        list(FastDataLoader(dataset, 9, num_workers=worker_count))


def test_a_self_test_that_raises_is_logged_and_reported(photo_directory, allow_fallback, monkeypatch, caplog):
    monkeypatch.setattr(builtin_datasets, "_run_reader_self_test", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING, "fastload"):
        loader = assert_same_batches(datasets.ImageFolder(photo_directory, create_transform(T)), 6)
    assert "ZeroDivisionError" in get_fallbacks(loader)["reading DatasetFolder directly"]
    assert "ZeroDivisionError" in caplog.text
