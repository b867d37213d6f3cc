"""Compares an installed fastload with torch on a hand-written Dataset. tests/install.sh runs it."""

import argparse
import sys
from pathlib import Path

import numpy as np
import PIL
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import fastload
from fastload.image import native
from fastload.image.gpu.kernel_source import get_kernel_source

IMAGE_COUNT = 32


class PhotoDataset(Dataset):
    def __init__(self, paths):
        self.paths = paths
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


def write_photos():
    generator = np.random.default_rng(0)
    paths = [Path(f"{index}.jpg") for index in range(IMAGE_COUNT)]
    for path in paths:
        pixels = generator.integers(0, 256, (24, 32, 3), np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(path, quality=90)
    return paths


def load_epoch(loader):
    torch.manual_seed(0)
    return list(loader)


def assert_ran_natively(report):
    counters = report["counters"]
    assert counters["native"].get("decode", 0) >= IMAGE_COUNT, f"expected {IMAGE_COUNT} decodes: {counters}"
    assert not counters["pillow"], f"Pillow ran operations: {counters['pillow']}"
    assert not counters["forced"], f"calls forced pixels: {counters['forced']}"
    assert not report["fallbacks"], f"fast paths fell back: {report['fallbacks']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native", action="store_true", help="expect the C extension to run every operation")
    expects_native = parser.parse_args().native
    assert Path(fastload.__file__).is_relative_to(sys.prefix), f"{fastload.__file__} is outside {sys.prefix}"
    assert expects_native == native.IS_COMPILED, f"IS_COMPILED is {native.IS_COMPILED}"
    assert "KERNEL(entropy)" in get_kernel_source()

    dataset = PhotoDataset(write_photos())
    arguments = {"batch_size": 8, "shuffle": True, "num_workers": 2}
    loader = fastload.FastDataLoader(dataset, **arguments)
    expected = load_epoch(DataLoader(dataset, **arguments))
    torch.testing.assert_close(load_epoch(loader), expected, rtol=0, atol=0)
    report = loader.report().to_dict()
    if expects_native:
        assert_ran_natively(report)
    print(f"Batches equal torch's on Pillow {PIL.__version__}. Native: {report['counters']['native']}")


if __name__ == "__main__":
    main()
