"""Fine-tunes a pretrained ResNet-18 with timm's recipe, using torch's DataLoader and then fastload's.

    python examples/finetune.py [DIRECTORY] [--steps 8]

DIRECTORY has one subdirectory of images per class. If it is omitted, images are generated. The exit status is
1 unless the losses are equal at every step. Requires timm, and downloads the weights from Hugging Face.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timm.data import Mixup, create_dataset, create_transform
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2

import fastload

MODEL = "resnet18.a1_in1k"


def train_model(DataLoader, directory, options):
    """Returns each step's loss, and the seconds spent waiting for batches."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    augment = create_transform(
        options.size, is_training=True, auto_augment="rand-m7-mstd0.5-inc1", interpolation="random"
    )
    dataset = create_dataset("", directory, transform=augment)
    class_count = len(dataset.reader.class_to_idx)
    model = timm.create_model(MODEL, pretrained=True, num_classes=class_count)
    optimizer = create_optimizer_v2(model, "lamb", lr=1e-3, weight_decay=0.01)
    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=class_count)
    criterion = BinaryCrossEntropy(smoothing=0)

    loader = DataLoader(
        dataset, options.batch_size, shuffle=True, num_workers=options.workers, drop_last=True
    )

    if not len(loader):
        sys.exit(f"{directory} has {len(dataset)} images, fewer than --batch-size {options.batch_size}")
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    losses, wait_seconds, start = [], 0.0, time.perf_counter()
    for images, labels in itertools.islice(epochs, options.steps):
        wait_seconds += time.perf_counter() - start
        images, targets = mixup(images, labels)
        loss = criterion(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        start = time.perf_counter()
    return losses, wait_seconds


def generate_images(root):
    """Writes four classes of random images under `root`, each class with its own tint."""
    generator = np.random.default_rng(0)
    for label, tint in enumerate(generator.integers(0, 128, (4, 3))):
        Path(root, f"class{label}").mkdir()
        for index in range(32):
            image = Image.fromarray((generator.integers(0, 128, (30, 40, 3)) + tint).astype(np.uint8))
            image.resize((500, 375)).save(f"{root}/class{label}/{index}.jpg", quality=90)
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?")
    for name, default in {"steps": 8, "batch-size": 16, "size": 224, "workers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.batch_size % 2:
        parser.error(f"--batch-size must be even for mixup, got {options.batch_size}")
    if options.directory and not Path(options.directory).is_dir():
        parser.error(f"{options.directory} is not a directory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or generate_images(temporary_directory)
        torch_losses, torch_wait = train_model(torch.utils.data.DataLoader, directory, options)
        # The loader class is the only difference.
        fastload_losses, fastload_wait = train_model(fastload.DataLoader, directory, options)
    print(f"{'Step':4} {'torch':>12} {'fastload':>12}")
    for step, (torch_loss, fastload_loss) in enumerate(zip(torch_losses, fastload_losses, strict=True), 1):
        print(f"{step:4} {torch_loss:12.8f} {fastload_loss:12.8f}")
    print(f"Waited for batches: {torch_wait:.2f} s with torch, {fastload_wait:.2f} s with fastload")
    print("The losses are equal." if fastload_losses == torch_losses else "The losses DIFFER.")
    return int(fastload_losses != torch_losses)


if __name__ == "__main__":
    sys.exit(main())
