"""Datasets and images for the tests. They live in a module so that spawned workers can import them."""

import io
import os
import random
import signal
import time
from collections import namedtuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = namedtuple("Pair", "left right")


def create_image(height, width, seed=0):
    """Returns a photo-like image: smooth shapes with noise."""
    generator = np.random.default_rng(seed)
    coarse = generator.integers(0, 256, (height // 9 + 2, width // 9 + 2, 3), dtype=np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + generator.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8))


def encode_image(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_image_folder(root, files, class_count=3):
    for index, data in enumerate(files):
        directory = root / f"class{index % class_count}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index:04}.JPEG").write_bytes(data)
    return root


def create_edge_case_files():
    image = create_image(70, 90)
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "cmyk": encode_image(image.convert("CMYK")),
        "grey": encode_image(image.convert("L")),
        "progressive": encode_image(image, progressive=True),
        "one pixel": encode_image(create_image(1, 1)),
        "very wide": encode_image(create_image(3, 4000)),
        "very tall": encode_image(create_image(2000, 5)),
        "png": encode_image(image, "PNG"),
        "png with alpha": encode_image(image.convert("RGBA"), "PNG"),
        "palette": encode_image(image.convert("P"), "PNG"),
        "rotated": encode_image(image, exif=exif),
        "restart markers": encode_image(image, restart_marker_rows=1),
        "rgb coded": encode_image(image, keep_rgb=True),
        "trailing bytes": encode_image(image) + b"trailer",
    }


def create_damaged_jpeg():
    """Returns a JPEG whose scan ends halfway, which Pillow decodes without a warning."""
    file = encode_image(create_image(64, 64), quality=90)
    return file[: len(file) // 2].rstrip(b"\xff") + b"\xff\xd9"


def generate_random_numbers():
    return random.random(), float(np.random.rand()), torch.rand(2)


class RandomDataset(Dataset):
    """Each sample has random numbers from every global RNG, and its worker's info."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        info = get_worker_info()
        worker = (info.id, info.num_workers, info.seed, info.dataset is self) if info else (-1,)
        return {
            "index": index,
            "draws": generate_random_numbers(),
            "worker": worker,
            "pair": Pair(str(index), np.ones(3)),
        }


class BatchedFetchDataset(RandomDataset):
    def __getitems__(self, indices):
        return [(index, len(indices), torch.rand(1)) for index in indices]


class LargeSampleDataset(RandomDataset):
    """Samples are large enough to be sent through the arena."""

    def __getitem__(self, index):
        return torch.full((20_000,), float(index)), index


class UnevenIterableDataset(IterableDataset):
    """Each worker yields a different number of samples."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        for number in range(self.count // (worker + 1)):
            yield worker, number, generate_random_numbers()


class FaultyDataset(RandomDataset):
    """Hangs, dies, exits or raises at `fault_index`, according to `fault`."""

    marker_path = None  # a file to create just before the "sleep" fault

    def __init__(self, count, fault_index, fault):
        self.count, self.fault_index, self.fault = count, fault_index, fault

    def __getitem__(self, index):
        if index == self.fault_index:
            if self.fault == "sleep":
                if self.marker_path:
                    self.marker_path.touch()
                time.sleep(600)
            elif self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.fault == "exit":
                os._exit(3)
            else:
                raise self.fault("bad sample")
        return index


def reseed_worker(worker_id):
    np.random.seed(torch.initial_seed() % 1000 + worker_id)


def identity(value):
    return value


try:
    torch.as_tensor([np.True_])
    BoolType = np.bool_
except TypeError:  # torch 2.6 cannot collate the booleans of a recent numpy
    BoolType = bool


class NumpyRowDataset(RandomDataset):
    def __getitem__(self, index):
        return (
            np.full(3, index, np.float32),
            np.int64(index),
            {"name": str(index), "flag": BoolType(index % 2)},
        )
