"""File-per-sample datasets whose samples are more than an image and a label, with their transforms."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision.transforms import functional

from benchmarks import data, workloads

BOX_COUNT, IMAGE_SIZE = 6, 320
TRAINING_TRANSFORM = workloads.create_training_transform()


class FilePerSampleDataset(Dataset):
    def __init__(self, root, transform=None):
        self.root, self.transform = Path(root), transform
        self.names = sorted(path.stem for path in (self.root / self.SUBDIRECTORY).iterdir())

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        sample = self.load_sample(self.names[index])
        return self.transform(sample) if self.transform else sample


class Detection(FilePerSampleDataset):
    """One JPEG and one PNG mask per sample, and all boxes in one JSON file, as in COCO."""

    SUBDIRECTORY = "images"

    def __init__(self, root, transform=None):
        super().__init__(root, transform)
        self.boxes = json.loads((self.root / "boxes.json").read_text())

    def load_sample(self, name):
        image = Image.open(self.root / f"images/{name}.jpg").convert("RGB")
        return image, {
            "boxes": torch.tensor(self.boxes[name]),
            "mask": Image.open(self.root / f"masks/{name}.png"),
        }

    @staticmethod
    def transform_sample(sample):
        image, target = sample
        boxes = target["boxes"] * IMAGE_SIZE / torch.tensor(image.size * 2)
        mask = target["mask"].resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.NEAREST)
        return (
            functional.to_tensor(functional.resize(image, [IMAGE_SIZE, IMAGE_SIZE])),
            boxes,
            functional.pil_to_tensor(mask),
        )

    @staticmethod
    def write_files(root, photos):
        rng, boxes = np.random.default_rng(0), {}
        (root / "masks").mkdir()
        for photo in photos:
            mask = Image.new("L", Image.open(shutil.copy(photo, root / "images")).size)
            corners = np.sort(rng.random((BOX_COUNT, 2, 2)), axis=1) * mask.size
            boxes[photo.stem] = corners.reshape(BOX_COUNT, 4).tolist()
            for number, box in enumerate(boxes[photo.stem], 1):
                ImageDraw.Draw(mask).ellipse(box, number)
            mask.save(root / f"masks/{photo.stem}.png")
        (root / "boxes.json").write_text(json.dumps(boxes))


class Captions(FilePerSampleDataset):
    SUBDIRECTORY = "images"

    def load_sample(self, name):
        caption = (self.root / f"captions/{name}.txt").read_text()
        return Image.open(self.root / f"images/{name}.jpg").convert("RGB"), caption

    @staticmethod
    def transform_sample(sample):
        return TRAINING_TRANSFORM(sample[0]), sample[1]

    @staticmethod
    def write_files(root, photos):
        (root / "captions").mkdir()
        for photo in photos:
            shutil.copy(photo, root / "images")
            (root / f"captions/{photo.stem}.txt").write_text(
                f"A photograph of thing {photo.stem}, seen from one side."
            )


class Arrays(FilePerSampleDataset):
    """50,000 .npy files of 4 kB each."""

    SUBDIRECTORY = "arrays"

    def load_sample(self, name):
        return np.load(f"{self.root}/arrays/{name}.npy"), int(name) % 10

    transform_sample = None

    @staticmethod
    def write_files(root, _):
        rng = np.random.default_rng(0)
        for number in range(50_000):
            np.save(root / f"arrays/{number:05}.npy", rng.random(1000, np.float32))


DATASET_CLASSES = {
    dataset_class.__name__.lower(): dataset_class for dataset_class in (Detection, Captions, Arrays)
}


def get_dataset_class(directory):
    return DATASET_CLASSES[Path(directory).name.partition("-")[0]]


def create_data_builder(dataset_class):
    def prepare_data(source):
        photos = data.prepare_photos(3000, source)

        def write_data(root):
            (root / dataset_class.SUBDIRECTORY).mkdir(parents=True)
            dataset_class.write_files(root, sorted(photos.glob("*/*")))

        return data.build_once(f"{dataset_class.__name__.lower()}-{photos.name}", write_data)

    return prepare_data


def prepare_caption_shards(directory):
    import webdataset

    def write_data(root):
        root.mkdir()
        with webdataset.ShardWriter(f"{root}/%02d.tar", maxcount=250, verbose=0) as writer:
            for name in Captions(directory).names:
                files = {"jpg": f"images/{name}.jpg", "txt": f"captions/{name}.txt"}
                writer.write(
                    {"__key__": name, **{key: (directory / file).read_bytes() for key, file in files.items()}}
                )

    return data.build_once(f"{directory.name}-tars", write_data)


def create_caption_shard_loader(root, batch_size, num_workers, **_):
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, Path(root).iterdir())), shardshuffle=12)
    samples = shards.shuffle(500).decode("pil").to_tuple("jpg", "txt").map(Captions.transform_sample)
    return torch.utils.data.DataLoader(samples, batch_size, num_workers=num_workers, persistent_workers=True)
