"""A drop-in PyTorch DataLoader that yields the same batches faster."""

from fastload.checkpoint import ResumableDataLoader
from fastload.integrations.install import install, report, uninstall
from fastload.loader import FastDataLoader
from fastload.packing.writer import pack
from fastload.samplers.block_shuffle import BlockShuffleSampler
from fastload.storage.datasets.image_folder import ImageFolder
from fastload.storage.datasets.packed import LMDBImageFolder, PackedDataset, PackedImageFolder

DataLoader = FastDataLoader

__all__ = [
    "BlockShuffleSampler",
    "DataLoader",
    "FastDataLoader",
    "ImageFolder",
    "LMDBImageFolder",
    "PackedDataset",
    "PackedImageFolder",
    "ResumableDataLoader",
    "install",
    "pack",
    "report",
    "uninstall",
]
