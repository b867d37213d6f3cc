import os
import pickle
import shutil
from pathlib import Path

import pytest
from torchvision import datasets, transforms

from fastload import FastDataLoader, ImageFolder
from fastload.storage.sources.disk_cache import get_disk_cache
from tests.helpers.oracle import assert_same


@pytest.fixture
def root(photo_directory, tmp_path):
    root = shutil.copytree(photo_directory, tmp_path / "images")
    for name in ("class0/deep/é.png", "class0/deep-er/b.jpg", "class0/deep/er/a.JPG", "class1/notes.txt"):
        (root / name).parent.mkdir(exist_ok=True)
        shutil.copy(root / "class0/0000.JPEG", root / name)
    (root / "class0-linked").symlink_to(root / "class2")
    return root


def assert_matches_torchvision(root, **arguments):
    actual, expected = ImageFolder(root, **arguments), datasets.ImageFolder(root, **arguments)
    for name in ("samples", "imgs", "targets", "classes", "class_to_idx", "root", "extensions"):
        assert getattr(actual, name) == getattr(expected, name)
    return actual, expected


def test_dataset_matches_torchvision(root):
    transform = transforms.Compose([transforms.CenterCrop(30), transforms.ToTensor()])
    actual, expected = assert_matches_torchvision(str(root), transform=transform, target_transform=float)
    assert_same(
        [actual[-1], list(FastDataLoader(actual, 4, num_workers=1))],
        [expected[-1], list(FastDataLoader(expected, 4))],
    )
    assert pickle.loads(pickle.dumps(actual)).samples[2:5] == expected.samples[2:5]
    assert_matches_torchvision(root, is_valid_file=lambda path: path.endswith("txt"), allow_empty=True)


def test_samples_can_be_edited_between_epochs(root):
    dataset = ImageFolder(root, transforms.ToTensor())
    loader = FastDataLoader(dataset, num_workers=1)
    list(loader)
    dataset.samples[0] = (dataset.samples[0][0], 77)
    del dataset.samples[2:]
    assert [label.item() for _, label in loader] == [77, 0]


def test_listing_cache_is_used_and_invalidated_by_changes(root, monkeypatch):
    ImageFolder(root)
    with monkeypatch.context() as patch:
        scanned_paths, scandir = set(), os.scandir
        patch.setattr(os, "scandir", lambda path: scanned_paths.add(str(path)) or scandir(path))
        ImageFolder(root)
        assert scanned_paths == {str(root)}
    for change in (
        lambda: shutil.copy(root / "class0/0000.JPEG", root / "class0/deep/er/new.jpg"),
        lambda: (root / "class0/deep/er/new.jpg").rename(root / "class0/deep/er/old.jpg"),
        lambda: (root / "class1/0001.JPEG").unlink(),
        lambda: (root / "class1").rename(root / "zebra"),
    ):
        change()
        assert_matches_torchvision(root)


def test_corrupt_or_unwritable_cache_causes_rescan(root, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(tmp_path / "cache"))
    ImageFolder(root)
    (entry,) = get_disk_cache().iter_entries()
    cache = Path(get_disk_cache().get_entry_path(entry.name))
    cache.write_bytes(cache.read_bytes()[:-9] + b"damaged!!")
    assert_matches_torchvision(root)
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(cache))
    assert_matches_torchvision(root)


def test_hidden_entries_are_skipped_with_one_warning(root):
    expected = ImageFolder(root)
    for name in (".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg", "class1/._a.jpg", "class1/.thumbs/a.jpg"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    with pytest.warns(UserWarning, match="Skipped 4 hidden") as caught:
        assert ImageFolder(root).samples == expected.samples
    assert len(caught) == 1


def test_missing_classes_and_files_raise_as_in_torchvision(tmp_path):
    with pytest.raises(FileNotFoundError, match="Couldn't find any class folder"):
        ImageFolder(tmp_path)
    (tmp_path / "cats").mkdir()
    with pytest.raises(FileNotFoundError, match="Found no valid file for the classes cats"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, allow_empty=True).targets == []
