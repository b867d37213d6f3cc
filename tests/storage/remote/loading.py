"""Loads the batches that the remote tests compare."""

from torchvision import transforms

from fastload import FastDataLoader
from tests.helpers.oracle import run_epochs, seed_all

CROP_TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def load_epochs(dataset, epoch_count=1, loader_class=FastDataLoader, batch_size=8, **arguments):
    seed_all(0)
    return run_epochs(
        loader_class(dataset, batch_size, **{"shuffle": "sampler" not in arguments, **arguments}), epoch_count
    )
