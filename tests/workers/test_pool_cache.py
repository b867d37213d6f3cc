"""Tests that workers are reused only when that cannot change a batch."""

import os
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fastload
from fastload import FastDataLoader
from tests.helpers.oracle import assert_same_run
from tests.helpers.sample_data import RandomDataset, create_image, encode_image, write_image_folder

OFFSET = 0


class GlobalStateDataset(Dataset):
    scale = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.scale, OFFSET, os.environ.get("FASTLOAD_TEST", "")


def run_epoch_and_get_pids(loader):
    batches = iter(loader)
    pids = [worker.pid for worker in batches._workers]
    list(batches)
    return pids


def create_subset(root):
    steps = [transforms.RandomCrop(40), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return Subset(ImageFolder(root, transforms.Compose(steps)), np.arange(8))


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_unchanged_builtin_dataset_reuses_spawned_workers(photo_directory, method):
    loader = FastDataLoader(create_subset(photo_directory), 2, num_workers=1, multiprocessing_context=method)
    assert run_epoch_and_get_pids(loader) == run_epoch_and_get_pids(loader) == run_epoch_and_get_pids(loader)


def test_packed_dataset_with_tensor_indices_reuses_workers(photo_directory, tmp_path):
    fastload.pack(photo_directory, tmp_path / "pack")
    steps = v2.Compose([v2.RandomCrop(40, 2), v2.RandAugment(), v2.ToImage(), v2.ToDtype(torch.float32)])
    dataset = fastload.PackedImageFolder(tmp_path / "pack", steps) + fastload.ImageFolder(
        photo_directory, steps
    )
    dataset = Subset(dataset, torch.arange(10, 26))
    loader = FastDataLoader(dataset, 2, num_workers=1, multiprocessing_context="forkserver")
    assert run_epoch_and_get_pids(loader) == run_epoch_and_get_pids(loader)


@pytest.mark.parametrize(
    "arguments", [{"persistent_workers": False}, {"collate_fn": list}, {"multiprocessing_context": "fork"}]
)
def test_ineligible_arguments_start_new_workers(photo_directory, arguments):
    loader = FastDataLoader(
        create_subset(photo_directory),
        2,
        num_workers=1,
        **{"multiprocessing_context": "forkserver", **arguments},
    )
    assert run_epoch_and_get_pids(loader) != run_epoch_and_get_pids(loader)


def test_report_explains_why_workers_are_not_reused():
    list(loader := FastDataLoader(RandomDataset(2), num_workers=1, multiprocessing_context="forkserver"))
    reason = "the worker state cannot be proved unchanged, since it references RandomDataset"
    assert f"Kept workers: off: {reason}" in str(loader.report())


def test_workers_see_changed_attribute_global_and_environment(monkeypatch):
    def run_loader(loader_class):
        loader, epochs = loader_class(GlobalStateDataset(), 2, num_workers=2), []
        for epoch in range(3):
            loader.dataset.scale = epoch
            monkeypatch.setitem(globals(), "OFFSET", epoch)
            monkeypatch.setenv("FASTLOAD_TEST", str(epoch))
            epochs.append(list(loader))
        return epochs

    assert_same_run(run_loader)


CHANGES = {
    "a patched Pillow": lambda _, patch: patch.setattr(Image.Image, "convert", lambda x, _: x.getchannel(0)),
    "a step's attribute": lambda subset, _: setattr(subset.dataset.transform.transforms[1], "p", 1.0),
    "a new step": lambda subset, _: subset.dataset.transform.transforms.append(
        transforms.Normalize(0.5, 2.0)
    ),
    "a new transform": lambda subset, _: setattr(
        subset.dataset.transform, "transforms", [transforms.CenterCrop(9), transforms.ToTensor()]
    ),
    "a label": lambda subset, _: subset.dataset.samples.__setitem__(3, (subset.dataset.samples[3][0], 99)),
    "indices in place": lambda subset, _: subset.indices.__iadd__(5),
    "a target transform": lambda subset, _: setattr(subset.dataset, "target_transform", float),
    "a patched method": lambda _, patch: patch.setattr(
        transforms.RandomHorizontalFlip, "forward", lambda _, x: x.rotate(9)
    ),
    "a patched function": lambda _, patch: patch.setattr(
        transforms.functional, "hflip", lambda x: x.rotate(9)
    ),
}


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("change", CHANGES)
def test_workers_see_changed_builtin_dataset(photo_directory, change, method):
    def run_loader(loader_class):
        loader = loader_class(
            create_subset(photo_directory), 2, True, num_workers=1, multiprocessing_context=method
        )
        with pytest.MonkeyPatch.context() as patch:
            first_epoch = list(loader)
            CHANGES[change](loader.dataset, patch)
            return first_epoch, list(loader), list(loader)

    assert_same_run(run_loader)


def test_workers_see_changed_class_attribute(photo_directory):
    def run_loader(loader_class):
        steps = v2.Compose([v2.RandAugment(), v2.Resize((9, 9)), v2.PILToTensor()])
        loader = loader_class(ImageFolder(photo_directory, steps), 18, num_workers=1)
        with pytest.MonkeyPatch.context() as patch:
            first_epoch = list(loader)
            patch.setattr(
                v2.RandAugment, "_AUGMENTATION_SPACE", dict([*v2.RandAugment._AUGMENTATION_SPACE.items()][:3])
            )
            return first_epoch, list(loader)

    assert_same_run(run_loader)


class OffsetTransform:
    def __new__(cls, label):
        return label + OFFSET


def test_workers_see_global_read_by_transform_class(photo_directory, monkeypatch):
    def run_loader(loader_class):
        dataset, epochs = create_subset(photo_directory), []
        dataset.dataset.target_transform = OffsetTransform
        loader = loader_class(dataset, 2, num_workers=1)
        for epoch in range(2):
            monkeypatch.setitem(globals(), "OFFSET", epoch)
            epochs.append(list(loader))
        return epochs

    assert_same_run(run_loader)


def test_workers_see_tensor_changed_through_numpy():
    def run_loader(loader_class):
        values = np.zeros((6, 2))
        loader = loader_class(TensorDataset(torch.from_numpy(values)), 2, num_workers=2)
        first_epoch = list(loader)
        values += 1
        return first_epoch, list(loader)

    assert_same_run(run_loader)


def test_workers_see_rewritten_file(tmp_path):
    def run_loader(loader_class):
        write_image_folder(tmp_path, [encode_image(create_image(50, 50, n)) for n in range(8)])
        loader = loader_class(create_subset(tmp_path), 2, num_workers=2)
        first_epoch = list(loader)
        write_image_folder(tmp_path, [encode_image(create_image(60, 50, n)) for n in range(8)])
        return first_epoch, list(loader)

    assert_same_run(run_loader)


def test_persistent_workers_warn_once_of_changed_attribute():
    loader = FastDataLoader(RandomDataset(4), num_workers=1, persistent_workers=True)
    list(loader)
    loader.dataset.count = 3
    with pytest.warns(UserWarning, match="'count' has changed"):
        list(loader)
    loader.dataset.count = 2
    with warnings.catch_warnings(action="error"):
        list(loader)
