"""The datasets and transforms that the benchmarks share."""

import glob

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_training_transform():
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def create_validation_transform():
    return transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def create_randaugment_transform():
    crop, flip, to_tensor, normalize = create_training_transform().transforms
    return transforms.Compose(
        [crop, flip, transforms.RandAugment(), to_tensor, normalize, transforms.RandomErasing()]
    )


def create_face_transform():
    return transforms.Compose(
        [
            transforms.Grayscale(),
            transforms.RandomCrop(128),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5], [0.5]),
        ]
    )


class PreloadedTensorDataset(Dataset):
    """Costs nothing to fetch, so only collation and transfer are measured."""

    def __init__(self, count):
        self.count = count
        self.images = torch.randn(16, 3, 224, 224)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.images[index % len(self.images)], index


class NumpyRowDataset(Dataset):
    """Five small numpy fields per sample."""

    def __init__(self, count):
        rng = np.random.default_rng(0)
        self.features = rng.random((count, 32), dtype=np.float32)
        self.categories = rng.integers(0, 100, (count, 8))
        self.history = rng.random((count, 16), dtype=np.float32)
        self.weights = rng.random(count, dtype=np.float32)
        self.labels = rng.integers(0, 2, count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (
            self.features[index],
            self.categories[index],
            self.history[index],
            self.weights[index],
            self.labels[index],
        )


class SentenceDataset(Dataset):
    """Ragged Python objects, for `collate_fn=list`."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"text": f"sentence {index} " * 8, "tokens": list(range(index % 50))}


class HandwrittenImageDataset(Dataset):
    """A typical handwritten image dataset."""

    def __init__(self, root, transform):
        self.paths = sorted(glob.glob(f"{root}/*/*"))
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class Hdf5RowDataset(Dataset):
    """Opens its file in each worker. Samples carry tuples of strings."""

    def __init__(self, root):
        self.path, self.file = f"{root}/data.h5", None
        with h5py.File(self.path) as file:
            self.labels = file["labels"][:]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
            self.images = self.file["images"]
        return torch.from_numpy(self.images[index]), self.labels[index], (f"scan {index}", "left")


def create_tensor_transform():
    """Returns what torchvision recommends for speed: v2 transforms on uint8 tensors."""
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*steps, v2.Normalize(MEAN, STD), v2.ToPureTensor()])


def decode_to_tensor(path):
    return decode_image(path, "RGB")


class TwoImageDataset(ImageFolder):
    """Each sample has a labeled image and an unlabeled one, selected by `unlabeled_indices`."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, super().__getitem__(self.unlabeled_indices[index])[0]


def create_two_image_dataset(root):
    dataset = TwoImageDataset(root, create_training_transform())
    dataset.unlabeled_indices = np.random.permutation(len(dataset))
    return dataset


def create_cifar_transform():
    crop, flip = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    return transforms.Compose([crop, flip, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


class HandwrittenCifarDataset(Dataset):
    def __init__(self, count):
        self.data = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
        self.targets = [number % 10 for number in range(count)]
        self.transform, self.target_transform = create_cifar_transform(), None

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def create_cifar_dataset(count):
    """Returns torchvision's CIFAR10 with random pixels, without a download."""
    dataset = CIFAR10.__new__(CIFAR10)
    vars(dataset).update(vars(HandwrittenCifarDataset(count)))
    return dataset


def create_timm_dataset(root):
    from timm.data import create_dataset

    return create_dataset("", str(root), is_training=True)


def create_tensor_dataset(count):
    return TensorDataset(*map(torch.from_numpy, vars(NumpyRowDataset(count)).values()))


def create_million_photo_dataset(root):
    dataset = ImageFolder(root, create_training_transform())
    dataset.samples = [(path, label) for _ in range(334) for path, label in dataset.samples]
    dataset.imgs, dataset.targets = dataset.samples, dataset.targets * 334
    return dataset
