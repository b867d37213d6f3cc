"""Tests on FUSE mounts with simulated network latency. They need root, fuse3 and libfuse3-dev."""

import contextlib
import os
import struct
import subprocess
from pathlib import Path

import pytest
from timm.data import ImageDataset
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import fastload
from benchmarks.workloads import HandwrittenImageDataset
from fastload import FastDataLoader
from fastload.storage.sources import local_files
from tests.helpers.oracle import assert_same, get_counters, seed_all
from tests.helpers.sample_data import create_image, encode_image, write_image_folder

SLOWDISK = Path(__file__).parents[2] / "benchmarks/slowdisk/slowdisk"
CROP = transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()])
SAMPLE_COUNT = 300


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mounted")
    write_image_folder(
        root / "files", [encode_image(create_image(20, 20, n)) + bytes(30_000) for n in range(SAMPLE_COUNT)]
    )
    fastload.pack(root / "files", root / "pack")
    fastload.pack(root / "files", root / "lmdb", format="lmdb")
    return root


@contextlib.contextmanager
def mount_slow_disk(mount_type, directory):
    """Yields the mount's path, and a function that returns its read count and bytes read."""
    command = [
        "bash",
        SLOWDISK,
        mount_type,
        directory,
        "sh",
        "-c",
        'echo "$SLOW_DATA" "$SLOW_STATS"; timeout 600 head -1',
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        if not (line := process.stdout.readline()):
            pytest.skip("FUSE cannot be mounted here")
        path, stats = map(Path, line.split())
        try:
            yield path, lambda: struct.unpack("<3Q", stats.read_bytes())[::2]
        finally:
            print(file=process.stdin, flush=True)


DATASETS = {
    "image_folder": lambda root: datasets.ImageFolder(root / "files", CROP),
    "handwritten": lambda root: HandwrittenImageDataset(root / "files", CROP),
    "timm": lambda root: ImageDataset(str(root / "files"), transform=CROP),
    "pack": lambda root: fastload.PackedImageFolder(root / "pack", CROP),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("mount_type", ["nfs", "fuse", "direct"])
def test_each_byte_is_transferred_once(root, mount_type, name, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", str(tmp_path))
    seed_all(0)
    expected = list(
        (FastDataLoader if name == "pack" else DataLoader)(DATASETS[name](root), 10, True, num_workers=2)
    )
    with mount_slow_disk(mount_type, root) as (mount, get_read_stats):
        loader = FastDataLoader(DATASETS[name](mount), 10, True, num_workers=2)
        seed_all(0)
        assert_same(list(loader), expected)
        read_count, nbytes = get_read_stats()
        assert nbytes <= 1.15 * sum(map(os.path.getsize, root.glob("files/*/*")))
        status = loader.report().to_dict()["fast_paths"]["Read-ahead"]
        if mount_type == "nfs":
            assert "network mount" in status
        elif name == "pack":
            assert "disk cache" in status and read_count < SAMPLE_COUNT / 2
        else:
            assert status.startswith("off: this mount keeps no pages")
        assert name == "pack" or get_counters(loader)["reads_preloaded"] >= SAMPLE_COUNT - 10


def test_lmdb_raises_on_mount_without_mmap(root):
    with (
        mount_slow_disk("direct", root) as (mount, _),
        pytest.raises(ValueError, match="cannot map files into memory"),
    ):
        fastload.LMDBImageFolder(mount / "lmdb")


def test_mount_type_is_not_cached_by_device_number(root, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    try:
        assert not local_files.is_on_network(tmp_path)
    finally:
        subprocess.run(["umount", tmp_path], check=True)
    with mount_slow_disk("nfs", root) as (mount, _):
        assert local_files.is_on_network(mount)
