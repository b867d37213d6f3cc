import mmap
import os
import subprocess
import sys

import pytest

from fastload.system import file_io, resources

SCRIPT_WITHOUT_POSIX_CALLS = """
import os, sys
import torch, torchvision
from torchvision import datasets, transforms

sys.modules["fcntl"] = None
del os.pread, os.preadv, os.pwrite, os.posix_fadvise, os.posix_fallocate

import fastload
from fastload.cli.main import main

source, output_directory = sys.argv[1:]
transform = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])
numbers = torch.utils.data.TensorDataset(torch.arange(300))
fastload.pack(numbers, f"{output_directory}/numbers", workers=2)
pairs = [(fastload.PackedDataset(f"{output_directory}/numbers"), numbers)]
for name, cls in (("pack", fastload.PackedImageFolder), ("lmdb", fastload.LMDBImageFolder)):
    path = f"{output_directory}/{name}"
    assert main(["pack", source, path, "--format", name]) == 0 and main(["verify", path]) == 0
    pairs.append((cls(path, transform), datasets.ImageFolder(source, transform)))
for packed, original in pairs:
    expected = list(torch.utils.data.DataLoader(original, 4))
    for num_workers in (0, 2):
        loader = fastload.FastDataLoader(packed, 4, num_workers=num_workers, decode_cache_bytes=0)
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
assert sorted(os.listdir(output_directory)) == ["lmdb", "numbers", "pack"]
"""


def test_packs_are_written_and_read_without_posix_calls(photo_directory, tmp_path):
    command = [sys.executable, "-c", SCRIPT_WITHOUT_POSIX_CALLS, str(photo_directory), str(tmp_path)]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("offset", [0, 1, mmap.ALLOCATIONGRANULARITY + 3, 69_999, 70_000, 90_000])
@pytest.mark.parametrize("length", [0, 1, 5000, 100_000])
def test_read_at_offset_without_pread(tmp_path, monkeypatch, offset, length):
    (tmp_path / "data").write_bytes(data := os.urandom(70_000))
    descriptor = file_io.OwnedDescriptor(str(tmp_path / "data"))
    monkeypatch.delattr(os, "pread")
    assert file_io.read_at_offset(descriptor.fd, length, offset) == data[offset : offset + length]


def test_map_shared_file_writes_through_and_opens_no_descriptor():
    with open(resources.create_anonymous_file(), "r+b", buffering=0) as file:
        file.truncate(8192)
        descriptors = set(os.listdir("/proc/self/fd"))
        mapping = file_io.map_shared_file(file.fileno(), 8192)
        assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
        mapping[5000:5004] = b"data"
        assert os.pread(file.fileno(), 4, 5000) == b"data"
