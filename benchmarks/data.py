"""Generates the benchmarks' datasets once, under the temporary directory."""

import io
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import trange

import fastload

DATA_DIRECTORY = Path(tempfile.gettempdir()) / f"fastload-benchmarks-{os.getuid()}"


def generate_jpeg(seed, height, width, quality, subsampling):
    """Returns a JPEG of multi-scale noise, which compresses about as well as a photograph."""
    rng = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128.0)
    for scale, strength in ((96, 90), (24, 45), (6, 24), (2, 10)):
        coarse = rng.integers(0, 256, (height // scale + 2, width // scale + 2, 3), dtype=np.uint8)
        smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
        pixels += (np.asarray(smooth) / 127.5 - 1) * strength
    file = io.BytesIO()
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.save(file, "JPEG", quality=quality, subsampling=subsampling)
    return file.getvalue()


def add_jpeg_comment(jpeg, number):
    """Makes `jpeg` unique by adding `number` as a comment, so that copies miss the decode cache."""
    start = 4 + int.from_bytes(jpeg[4:6])  # after the first segment, which identifies the format
    return jpeg[:start] + b"\xff\xfe\x00\x0a%08d" % number + jpeg[start:]


def build_once(name, write_data):
    """Returns the path of `name`. If it is missing, `write_data` builds it, and it is renamed atomically."""
    path, staging_directory = DATA_DIRECTORY / name, DATA_DIRECTORY / "unfinished"
    if not path.exists():
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        write_data(staging_directory / name)
        (staging_directory / name).rename(path)
    return path


def _build_image_folder(name, count, images_per_class, create_files):
    def write_data(root):
        files = create_files()
        for index in trange(count, desc=f"Writing {name}", leave=False, disable=None):
            directory = root / f"class{index // images_per_class:05}"
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{index:07}.jpg").write_bytes(add_jpeg_comment(files[index % len(files)], index))

    return build_once(name, write_data)


def prepare_photos(count=3000, source=None):
    """Returns an ImageFolder root of copies of the JPEGs under `source`, or of ImageNet-sized images."""
    if source is None:
        sizes = [(375, 500), (500, 375), (333, 500)]
        return _build_image_folder(
            f"generated-{count}",
            count,
            30,
            lambda: [generate_jpeg(seed, *sizes[seed % 3], 92, "4:4:4") for seed in range(min(count, 60))],
        )
    paths = sorted(path for path in Path(source).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"There are no JPEG files under {source}")
    source_hash = zlib.crc32(os.fsencode(Path(source).resolve()))
    return _build_image_folder(
        f"photos-{source_hash:08x}-{count}", count, 30, lambda: [path.read_bytes() for path in paths[:count]]
    )


def prepare_faces(count=20_000):
    """Returns an ImageFolder root of 144x144 JPEGs of about 5 kB, 45 per class."""
    return _build_image_folder(
        f"faces-{count}", count, 45, lambda: [generate_jpeg(n, 144, 144, 85, "4:2:0") for n in range(499)]
    )


def prepare_pack(directory, create_source=Path, **options):
    """Packs `create_source(directory)`, and returns a directory that contains the pack as `images`."""

    def write_data(root):
        root.mkdir()
        fastload.pack(create_source(directory), root / "images", **options)

    return build_once("-".join(map(str, [directory.name, "packed", *options.values()])), write_data)


def prepare_hdf5(count=20_000):
    """Returns a directory with one HDF5 file of `count` samples, each 3x64x64 bytes."""
    import h5py  # imported lazily, so that the GPU benchmark runs without it

    def write_data(root):
        root.mkdir()
        with h5py.File(root / "data.h5", "w") as file:
            file["images"] = np.random.default_rng(0).integers(0, 256, (count, 3, 64, 64), np.uint8)
            file["labels"] = np.arange(count) // 45

    return build_once(f"hdf5-{count}", write_data)
