"""Writes a dict of file name to bytes in each container format that `pack` reads."""

import io
import tarfile
import warnings
import zipfile

from PIL import Image

from fastload import PackedDataset, pack
from tests.helpers.sample_data import encode_image


def encode_unique_image(number, format="PNG"):
    """Encodes an image whose pixels are unique to `number`."""
    return encode_image(Image.new("RGB", (2, 2), (number % 256, number // 256, 0)), format)


def write_directory(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def encode_tar(files, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write_tar(path, files):
    path.write_bytes(encode_tar(files, "w:gz" if path.suffix == ".gz" else "w"))
    return path


def pack_and_read(source, destination, **options):
    """Packs `source`, and returns the pack's samples and the warning messages."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        pack(source, destination, overwrite=True, workers=1, **options)
    return list(PackedDataset(destination)), [str(warning.message) for warning in caught]
