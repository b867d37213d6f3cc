"""Tests that every patch is registered and documented, and that `open` is patched only for slow reads."""

import builtins
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastload
from fastload import FastDataLoader
from fastload.storage.sources import local_files
from fastload.system import patch_registry, resources
from fastload.system.monkeypatch import PatchGroup

PATCH_GROUPS = [group for group in vars(patch_registry).values() if isinstance(group, PatchGroup)]


def test_docs_list_every_patch():
    documented_words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/patches.md").read_text()))
    assert {
        re.split("[:.]", target)[-1] for group in PATCH_GROUPS for target in group.targets
    } <= documented_words


def test_only_monkeypatch_module_replaces_code():
    sources = Path(fastload.__file__).parent.rglob("*.py")
    assert [
        path.name for path in sources if re.search(r"__code__ =[^=]|builtins\.open =", path.read_text())
    ] == ["monkeypatch.py"]


class OpenPatchProbeDataset:
    def __init__(self, load, paths):
        self.load, self.paths = load, paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.load(self.paths[index])
        return builtins.open is io.open


@pytest.mark.fork
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("load", "has_mount", "is_patched"),
    [
        (str, True, False),
        (lambda path: np.array(Image.open(path)), False, False),
        (lambda path: np.array(Image.open(path)), True, True),
    ],
    ids=["no files", "images in memory", "images that may be on a mount"],
)
def test_open_is_patched_only_where_reads_may_be_slow(
    photo_directory, monkeypatch, load, has_mount, is_patched, num_workers
):
    monkeypatch.setattr(local_files, "has_network_mount", lambda: has_mount)
    monkeypatch.setattr(resources, "get_disk_read_bytes", lambda: 0)
    is_open_unpatched = list(
        FastDataLoader(
            OpenPatchProbeDataset(load, sorted(photo_directory.rglob("*.JPEG"))),
            None,
            num_workers=num_workers,
        )
    )
    assert all(is_open_unpatched) != is_patched and all(is_open_unpatched[8:])
