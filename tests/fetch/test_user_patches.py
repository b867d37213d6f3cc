"""Fast paths yield to the collate functions and loaders that a script registers or replaces."""

import builtins
import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torch.utils.data._utils import collate
from torchvision import datasets, transforms

from fastload.inspection import patch_detection
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.oracle import assert_same_batches, assert_same_run
from tests.helpers.sample_data import create_image, encode_image, write_image_folder


class LabeledRowDataset:
    def __init__(self):
        self.features, self.names = np.arange(512.0).reshape(256, 2), np.array(["a", "b"] * 128, object)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.names[index], index


def reverse_column(column, *, collate_fn_map=None):
    return list(column)[::-1]


def patch_collate_map(key, function):
    return lambda: mock.patch.dict(collate.default_collate_fn_map, {key: function})


def create_image_folder(directory):
    write_image_folder(
        directory, [encode_image(create_image(40, 40, seed).convert("L")) for seed in range(8)]
    )
    transform = transforms.Compose([transforms.CenterCrop(32), transforms.ToTensor()])
    return datasets.ImageFolder(directory, transform)


def assert_same_with_patch(dataset, create_patch, unpatched_batch_count):
    def script(Loader):
        loader = Loader(dataset, batch_size=len(dataset) // 4)
        batches = list(loader)
        iterator = iter(loader) if unpatched_batch_count else None
        batches += [next(iterator) for _ in range(unpatched_batch_count)]
        with create_patch():
            batches += list(iterator or loader)
        return batches, list(loader)

    assert_same_run(script)


COLLATE_PATCHES = {
    "str": patch_collate_map(str, reverse_column),
    "tensor": patch_collate_map(torch.Tensor, reverse_column),
    "builtin function for tensors": patch_collate_map(torch.Tensor, collate.collate_str_fn),
    "builtin function for tuples": patch_collate_map(tuple, collate.collate_str_fn),
    "builtin function for integers": patch_collate_map(int, collate.collate_float_fn),
    "new map": lambda: mock.patch.object(collate, "default_collate_fn_map", {object: reverse_column}),
    "collate": lambda: mock.patch.object(collate, "collate", reverse_column),
    "stack": lambda: mock.patch.object(
        torch, "stack", lambda tensors, *_, **__: torch.cat([tensor[None] for tensor in tensors[::-1]])
    ),
}
DATASETS = {
    "tensors": lambda _: TensorDataset(torch.arange(256.0)),
    "rows": lambda _: LabeledRowDataset(),
    "images": create_image_folder,
}


@pytest.mark.parametrize("unpatched_batch_count", [0, 1])
@pytest.mark.parametrize("dataset_name", DATASETS)
@pytest.mark.parametrize("patch_name", COLLATE_PATCHES)
def test_registered_collate_function_runs(tmp_path, patch_name, dataset_name, unpatched_batch_count):
    dataset = DATASETS[dataset_name](tmp_path)
    assert_same_with_patch(dataset, COLLATE_PATCHES[patch_name], unpatched_batch_count)


def redirect_open(old_paths, new_path):
    original_open = builtins.open

    def open_redirected(path, *arguments, **keywords):
        return original_open(new_path if path in old_paths else path, *arguments, **keywords)

    return mock.patch("builtins.open", open_redirected)


@pytest.mark.parametrize("name", ["library function", "user function", "open"])
def test_patched_image_loader_runs(tmp_path, name):
    dataset = create_image_folder(tmp_path)
    paths = [path for path, _ in dataset.samples]
    patches = {
        "library function": lambda: mock.patch.object(datasets.folder, "pil_loader", Image.open),
        "user function": lambda: mock.patch.object(
            datasets.folder, "pil_loader", lambda _: Image.open(paths[0])
        ),
        "open": lambda: redirect_open(paths, paths[0]),
    }
    assert_same_with_patch(dataset, patches[name], 1)


@pytest.mark.parametrize("name", ["defaults", "open", "read_array"])
def test_patched_numpy_load_runs(tmp_path, monkeypatch, name):
    np.save(old_path := str(tmp_path / "old.npy"), np.zeros(2))
    np.save(new_path := str(tmp_path / "new.npy"), np.ones(2))

    def load_sample(index):
        array = np.load(old_path)
        return type(array).__name__, array.tolist(), "weights_only" in torch.load.__code__.co_varnames

    @contextlib.contextmanager
    def change_defaults():
        with monkeypatch.context() as context:
            context.setattr(np.load, "__defaults__", ("r", *np.load.__defaults__[1:]))
            yield

    patches = {
        "defaults": change_defaults,
        "open": lambda: redirect_open([old_path], new_path),
        "read_array": lambda: mock.patch.object(np.lib.format, "read_array", lambda *_, **__: np.ones(2)),
    }
    dataset = CallableDataset(load_sample, 64)
    assert_same_batches(dataset, 16)
    with patches[name]():
        assert_same_batches(dataset, 16)


def test_installed_libraries_count_as_unpatched():
    assert patch_detection.has_unpatched_open() and patch_detection.has_unpatched_collate(int)
    assert patch_detection.NUMPY_LOAD_DETECTOR.find_patched_name() is None
    assert patch_detection.TORCH_LOAD_DETECTOR.find_patched_name() is None
