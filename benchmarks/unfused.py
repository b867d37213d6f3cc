"""Workloads with no Pillow call to trace, where only transfer and collation can be faster."""

import glob
import os

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torchvision.datasets import ImageFolder

from benchmarks import workloads


class AlbumentationsDataset(Dataset):
    """The ImageNet training transforms in OpenCV and albumentations, as in Kaggle notebooks."""

    def __init__(self, root):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations
        import cv2

        cv2.setNumThreads(0)
        self.paths, self.cv2 = sorted(glob.glob(f"{root}/*/*")), cv2
        crop, flip = albumentations.RandomResizedCrop((224, 224)), albumentations.HorizontalFlip()
        self.transform = albumentations.Compose(
            [crop, flip, albumentations.Normalize(), albumentations.ToTensorV2()]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.cv2.cvtColor(self.cv2.imread(self.paths[index]), self.cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], index


def create_tensor_image_folder(root):
    return ImageFolder(root, workloads.create_tensor_transform(), loader=workloads.decode_to_tensor)


class TokenizedTextDataset(Dataset):
    """Tokenizes text per sample. Downloads the tokenizer from Hugging Face."""

    def __init__(self, count):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
        self.texts = [
            f"Review {number}: the plot wanders, but the acting holds up. " * 6 for number in range(count)
        ]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        tokens = self.tokenizer(self.texts[index], padding="max_length", truncation=True, max_length=128)
        return torch.tensor(tokens["input_ids"]), torch.tensor(tokens["attention_mask"]), index % 2


class CsvIterableDataset(IterableDataset):
    """Parses lines of text."""

    def __init__(self, count):
        self.lines = [",".join(str(number * step % 97) for step in range(32)) for number in range(count)]

    def __iter__(self):
        worker = get_worker_info()
        for line in self.lines[worker.id :: worker.num_workers] if worker else self.lines:
            values = np.array(line.split(","), np.float32)
            yield values[1:], int(values[0])
