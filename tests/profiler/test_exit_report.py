"""Tests the report that `fastload run` prints when the script exits."""

import subprocess
import sys

import pytest

from tests.helpers.sample_data import create_image, encode_image

SCRIPT = """
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

steps = transforms.Compose([transforms.RandomCrop(900), transforms.ToTensor()])
loader = DataLoader(datasets.ImageFolder(".", steps))
for _ in range(3):
    list(loader)
"""


@pytest.mark.timeout(240)
def test_exit_report_shows_final_decode_cache_usage(tmp_path):
    (tmp_path / "class").mkdir()
    (tmp_path / "class" / "a.jpg").write_bytes(encode_image(create_image(1000, 1000)))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "fastload", "run", "--decode-cache-bytes", "64000000", "train.py"]
    stderr = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "Decode cache: on" in stderr and "; 0 MB of" not in stderr
