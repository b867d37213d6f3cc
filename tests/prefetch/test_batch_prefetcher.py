"""Custom datasets on a network mount, which is simulated by patching `local_files.is_on_network`."""

import builtins
import io
import os
import random
import shutil

import numpy as np
import pandas
import pytest
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision import transforms

from fastload import FastDataLoader
from fastload.storage.sources import local_files
from tests.helpers.oracle import assert_same_batches, get_counters, wait_until
from tests.helpers.sample_data import create_image, encode_image

pytestmark = pytest.mark.fork
SAMPLE_COUNT = 40
CROP = transforms.Compose([transforms.RandomCrop(12), transforms.ToTensor()])
ROOT = ""
NAMES = [f"img_{number:05}.jpg" for number in range(1, SAMPLE_COUNT + 1)][::-1]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    for number in range(1, SAMPLE_COUNT + 1):
        (tmp_path / f"img_{number:05}.jpg").write_bytes(encode_image(create_image(16, 16, number)))
        (tmp_path / f"masks{number % 3}").mkdir(exist_ok=True)
        (tmp_path / f"masks{number % 3}/img_{number:05}.png").write_bytes(
            encode_image(create_image(16, 16, -~number), "PNG")
        )
    monkeypatch.setitem(globals(), "ROOT", str(tmp_path))
    monkeypatch.setattr(local_files, "is_on_network", lambda _: True)
    monkeypatch.setattr(local_files, "has_network_mount", lambda: True)
    return tmp_path


class FixedLengthDataset(Dataset):
    def __len__(self):
        return SAMPLE_COUNT


class NumberedPathDataset(FixedLengthDataset):
    def __getitem__(self, index):
        return CROP(Image.open(f"{ROOT}/img_{index + 1:05}.jpg"))


class GlobalListDataset(FixedLengthDataset):
    def __getitem__(self, index):
        with open(os.path.join(ROOT, NAMES[index]), "rb") as file:
            return CROP(Image.open(file).convert("RGB")), file.name, file.mode, type(file).__name__


class ImageMaskDataset(FixedLengthDataset):
    def __init__(self):
        numbers = np.random.default_rng(0).permutation(SAMPLE_COUNT) + 1
        self.parts = {"table": pandas.DataFrame({"id": numbers, "fold": numbers % 3})}

    def __getitem__(self, index):
        number, fold = self.parts["table"].iloc[index]
        mask = Image.open(f"{ROOT}/masks{fold}/img_{number:05}.png")
        return CROP(Image.open(f"{ROOT}/img_{number:05}.jpg")), np.array(mask), mask.filename


class SubsetWrapperDataset(FixedLengthDataset):
    def __init__(self):
        self.inner = Subset(
            GlobalListDataset(), [7 * number % SAMPLE_COUNT for number in range(SAMPLE_COUNT)]
        )

    def __getitem__(self, index):
        return self.inner[index]


class RandomPairDataset(NumberedPathDataset):
    def __getitem__(self, index):
        return super().__getitem__(index), super().__getitem__(random.randrange(SAMPLE_COUNT))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset_cls", "files_per_sample"),
    [(NumberedPathDataset, 1), (GlobalListDataset, 1), (ImageMaskDataset, 2), (SubsetWrapperDataset, 1)],
)
def test_paths_are_inferred_and_prefetched(dataset_cls, files_per_sample, workers):
    loader = assert_same_batches(dataset_cls(), 10, True, num_workers=workers)
    assert get_counters(loader)["reads_preloaded"] >= files_per_sample * (SAMPLE_COUNT - 7 * max(1, workers))
    assert get_counters(loader)["views_stacked"] == SAMPLE_COUNT
    assert builtins.open is io.open


def test_unpredictable_file_is_opened_normally():
    assert (
        get_counters(assert_same_batches(RandomPairDataset(), 10, True))["reads_preloaded"]
        >= SAMPLE_COUNT // 2
    )


def test_readahead_uses_inferred_paths(monkeypatch):
    requested_paths = []
    monkeypatch.setattr(local_files, "measure_read_latency", lambda *_: 0.002)
    monkeypatch.setattr(
        local_files, "read_into_page_cache", lambda extent: requested_paths.append(extent.path)
    )
    batches = iter(FastDataLoader(NumberedPathDataset(), 4))
    next(batches)
    assert wait_until(lambda: sorted(requested_paths) == [f"{ROOT}/{name}" for name in NAMES[::-1][4:]])


def test_missing_file_raises_inside_getitem(root):
    class ErrorCatchingDataset(NumberedPathDataset):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index), "found"
            except FileNotFoundError as error:
                return super().__getitem__(0), str(error)

    (root / "img_00017.jpg").unlink()
    assert_same_batches(ErrorCatchingDataset(), 10)


def test_file_rewritten_by_dataset_is_reread():
    class RewritingDataset(NumberedPathDataset):
        def __getitem__(self, index):
            shutil.copy(f"{ROOT}/masks1/img_00001.png", f"{ROOT}/new")
            os.replace(f"{ROOT}/new", f"{ROOT}/img_{index + 1:05}.jpg")
            return super().__getitem__(index)

    assert_same_batches(RewritingDataset(), 20)


def test_prefetched_file_supports_fileno():
    class DescriptorDataset(FixedLengthDataset):
        def __getitem__(self, index):
            with open(os.path.join(ROOT, NAMES[index]), "rb") as file:
                file.seek(100)
                start = os.read(file.fileno(), 8)
                return start, os.fstat(file.fileno()).st_ino, file.read(), open.__name__

    assert 0 < get_counters(assert_same_batches(DescriptorDataset(), 10))["reads_preloaded"] <= 10


def test_partially_read_files_are_not_prefetched(root):
    class PartialReadDataset(FixedLengthDataset):
        def __getitem__(self, index):
            with open(os.path.join(ROOT, NAMES[index]), "rb") as file:
                return file.read(4000)

    for name in NAMES:
        os.truncate(root / name, 4 << 20)
    assert not get_counters(assert_same_batches(PartialReadDataset(), 10))["reads_preloaded"]


@pytest.mark.parametrize("budget", [0, 2000])
def test_prefetching_respects_readahead_bytes(monkeypatch, budget):
    results, read_whole_file = [], local_files.read_whole_file
    monkeypatch.setattr(
        local_files, "read_whole_file", lambda *arguments: results.append(read_whole_file(*arguments))
    )
    list(FastDataLoader(NumberedPathDataset(), 10, readahead_bytes=budget))
    assert not any(results)


def test_already_patched_open_is_not_hooked(monkeypatch):
    opened, builtin_open = [], open
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *args, **kwargs: opened.append(path) or builtin_open(path, *args, **kwargs),
    )
    loader = FastDataLoader(NumberedPathDataset(), 10)
    list(loader)
    assert len([path for path in opened if str(path).endswith(".jpg")]) == SAMPLE_COUNT
    assert not get_counters(loader)["reads_preloaded"]
