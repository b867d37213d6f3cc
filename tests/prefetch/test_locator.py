import os
from pathlib import Path

import numpy as np
import pandas
import pytest
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder

import fastload
from fastload.prefetch.locator import SampleLocator


class AttributeDataset(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 18


def find_byte_ranges(dataset, index, has_locality=False, budget=1 << 30):
    locator = SampleLocator(dataset)
    assert locator.search_attributes(has_locality, lambda: budget)
    return locator(index)


DATASET_FACTORIES = {
    "list": lambda root, paths, names: AttributeDataset(captions=["a cat"] * 18, images=paths),
    "paths": lambda root, paths, names: AttributeDataset(images=tuple(map(Path, paths))),
    "array": lambda root, paths, names: AttributeDataset(images=np.array(paths, bytes)),
    "relative": lambda root, paths, names: AttributeDataset(mode="train", root=root, names=names),
    "rows": lambda root, paths, names: AttributeDataset(root=str(root), rows=[(0, name) for name in names]),
    "records": lambda root, paths, names: AttributeDataset(
        rows=[{"label": "cat", "file": path} for path in paths]
    ),
    "stems": lambda root, paths, names: AttributeDataset(
        root=root, ids=[name.removesuffix(".JPEG") for name in names]
    ),
    "frame": lambda root, paths, names: AttributeDataset(
        root=root, table=pandas.DataFrame({"y": 0, "x": names}, range(5, 23))
    ),
    "wrapper": lambda root, paths, names: AttributeDataset(inner=ImageFolder(root)),
    "subclass": lambda root, paths, names: type("Subclass", (ImageFolder,), {})(root),
    "fastload": lambda root, paths, names: fastload.ImageFolder(root),
    "nested": lambda root, paths, names: Subset(ImageFolder(root) + ImageFolder(root), range(18, 36)),
}


@pytest.mark.parametrize("layout", DATASET_FACTORIES)
def test_sample_paths_are_found(photo_directory, layout):
    paths = [path for path, _ in ImageFolder(photo_directory).samples]
    dataset = DATASET_FACTORIES[layout](
        photo_directory, paths, [os.path.relpath(path, photo_directory) for path in paths]
    )
    assert find_byte_ranges(dataset, 7) == [(paths[7], 0, None)]


def test_array_file_needs_locality_or_sufficient_budget(tmp_path):
    path = tmp_path / "data.h5"
    path.write_bytes(bytes(1800))
    assert (
        find_byte_ranges(AttributeDataset(path=path), 3)
        == find_byte_ranges(AttributeDataset(path=path), 3, True, 10)
        == [(str(path), 300, 100)]
    )
    assert not SampleLocator(AttributeDataset(path=path)).search_attributes(False, lambda: 10)


def test_numbers_and_text_are_not_files():
    assert not SampleLocator(AttributeDataset(rows=np.zeros((18, 2)), labels=list(range(18)))).has_candidates
    assert not SampleLocator(AttributeDataset(texts=["no\0path"] * 18)).search_attributes(False)
