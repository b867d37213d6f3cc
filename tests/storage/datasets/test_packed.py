"""A pack or an LMDB file behaves like the ImageFolder that it was created from."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader, LMDBImageFolder, PackedImageFolder, pack
from tests.helpers.oracle import assert_same, run_epochs, seed_all

DATASET_CLASSES = {"pack": PackedImageFolder, "lmdb": LMDBImageFolder}
GOLDEN = Path(__file__).parents[2] / "golden"
TRAIN_TRANSFORM = transforms.Compose(
    [transforms.RandomResizedCrop(40), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


@pytest.fixture(scope="module", params=DATASET_CLASSES)
def open_dataset(request, large_photo_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "images"
    pack(large_photo_directory, path, format=request.param)
    return lambda *arguments: DATASET_CLASSES[request.param](path, *arguments)


def test_samples_match_source(open_dataset, large_photo_directory):
    actual, expected = open_dataset(np.asarray, float), ImageFolder(large_photo_directory, np.asarray, float)
    assert_same([*actual, actual[-1]], [*expected, expected[-1]])
    assert (actual.targets, actual.classes, actual.class_to_idx) == (
        expected.targets,
        expected.classes,
        expected.class_to_idx,
    )
    assert [(str(large_photo_directory / name), label) for name, label in actual.samples] == expected.samples
    assert len(pickle.dumps(open_dataset())) < 1000


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}]
)
def test_batches_match_image_folder(open_dataset, large_photo_directory, arguments):
    seed_all(0)
    actual = run_epochs(
        FastDataLoader(open_dataset(TRAIN_TRANSFORM), 4, True, **arguments, block_shuffle=False), 8
    )
    seed_all(0)
    workers = arguments.get("num_workers", 0)
    assert_same(
        actual,
        run_epochs(
            DataLoader(ImageFolder(large_photo_directory, TRAIN_TRANSFORM), 4, True, num_workers=workers), 8
        ),
    )


def test_two_datasets_share_one_path_in_torch_loader(open_dataset):
    assert len(
        list(DataLoader(open_dataset(TRAIN_TRANSFORM) + open_dataset(TRAIN_TRANSFORM), 2, num_workers=2))
    ) == len(open_dataset())


def test_block_shuffle_follows_stored_order(tmp_path, photo_directory):
    rows = "".join(f"{photo_directory}/class0/0000.JPEG,{label}\n" for label in range(2000))
    (tmp_path / "rows.csv").write_text(rows)
    pack(tmp_path / "rows.csv", tmp_path / "pack")
    full_dataset = PackedImageFolder(tmp_path / "pack", lambda _: 0)
    budget = 160 * full_dataset.byte_ranges(0)[0][2]  # which gives blocks of 20, in a window of 80
    # For any seed, 160 consecutive samples come from at most 160 + 80 + 20 stored positions, which span 14
    # blocks. A uniform shuffle would touch about 80 of the full dataset's 100, and 48 of the subset's 50.
    for indices in (range(2000), range(0, 2000, 2)):
        dataset = full_dataset if len(indices) == len(full_dataset) else Subset(full_dataset, indices)
        stored_order = sorted(indices, key=lambda index: full_dataset.byte_ranges(index)[0][1])
        block_by_index = {index: position // 20 for position, index in enumerate(stored_order)}
        seen = torch.cat([y for _, y in FastDataLoader(dataset, 10, True, readahead_bytes=budget)]).tolist()
        assert sorted(seen) == list(indices)
        assert (
            max(
                len(set(map(block_by_index.get, seen[start : start + 160])))
                for start in range(0, len(seen), 10)
            )
            <= 14
        )


def test_decompression_bomb_limit_is_enforced(open_dataset, monkeypatch):
    loader = FastDataLoader(open_dataset(TRAIN_TRANSFORM))
    next(iter(loader))  # run the self-tests now, since the limit would reject their image too
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        next(iter(loader))


@pytest.mark.parametrize("format", DATASET_CLASSES)
def test_version_1_still_opens(format, tmp_path):
    """Never regenerate these: every release must read them."""
    dataset = DATASET_CLASSES[format](
        shutil.copytree(GOLDEN / f"v1.{format}", tmp_path / "copy"), transforms.PILToTensor()
    )
    assert (dataset.classes, dataset.targets) == (["flat", "ramp"], [0, 1, 1])
    assert [name for name, _ in dataset.samples] == ["flat/red.png", "ramp/grey.jpg", "ramp/tiled.jpg"]
    assert dataset[0][0].tolist() == [[[255, 255]], [[0, 0]], [[0, 0]]]
    dataset.transform = transforms.Compose([transforms.CenterCrop(2), transforms.PILToTensor()])
    assert [int(images.sum()) for images, _ in FastDataLoader(dataset)] == [510, 1542, 1045]


def keep_every_third(dataset):
    dataset.samples = dataset.samples[::-3]
    dataset.targets = [label for _, label in dataset.samples]


def replace_labels(dataset):
    dataset.targets = np.array(dataset.targets)
    dataset.imgs = dataset.samples = [(path, 7 - label) for path, label in dataset.samples]


def edit_in_place(dataset):
    dataset.targets = torch.tensor(dataset.targets)
    dataset.samples[2] = (dataset.samples[5][0], 9)


def shorten_in_place(dataset):
    assert len(dataset.targets) == len(dataset.imgs)
    del dataset.samples[:4]


@pytest.mark.parametrize("edit", [keep_every_third, replace_labels, edit_in_place, shorten_in_place])
def test_edits_to_samples_match_image_folder(open_dataset, large_photo_directory, edit):
    results = []
    for dataset in (open_dataset(TRAIN_TRANSFORM), ImageFolder(large_photo_directory, TRAIN_TRANSFORM)):
        edit(dataset)
        seed_all(0)
        results.append(
            list(FastDataLoader(pickle.loads(pickle.dumps(dataset)), 4, True, block_shuffle=False))
        )
        assert sum(len(labels) for _, labels in FastDataLoader(dataset, 4, True)) == len(dataset.samples)
    assert_same(*results)


def test_edits_to_targets_change_labels(open_dataset):
    dataset = open_dataset(TRAIN_TRANSFORM)
    dataset.targets[1] = 8
    assert [dataset[index][1] for index in range(3)] == [0, 8, 0]
    dataset.targets = torch.arange(len(dataset))
    dataset.imgs = dataset.samples
    assert torch.cat([labels for _, labels in FastDataLoader(dataset, 5)]).tolist() == list(
        range(len(dataset))
    )
    dataset.targets = [1, 2]
    with pytest.warns(UserWarning, match="2 labels for 23 samples"):
        dataset[0]


def test_sample_paths_must_be_inside_root(open_dataset):
    dataset = open_dataset()
    dataset.samples = [(Path(dataset.root, dataset.samples[4][0]), 1), ("elsewhere.jpg", 0)]
    assert dataset[0][0] == open_dataset()[4][0]
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        dataset[1]
