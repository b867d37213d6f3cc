"""Packs samples, reads them back, and describes them for comparison."""

import numpy as np
import torch
from PIL import Image

from fastload import PackedDataset, pack
from tests.helpers.sample_data import create_image

IMAGE_MODES = ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"]


def create_image_in_mode(mode, height, width):
    return create_image(height, width).convert("L" if mode in ("I;16", "I", "F") else "RGB").convert(mode)


def describe_value(value):
    """Returns a bit-exact description of `value`, so that NaNs and signed zeros are compared too."""
    if isinstance(value, dict):
        return type(value), describe_value(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [describe_value(item) for item in value]
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes(), value.getpalette(), value.info
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, repr(value.tolist()), value.requires_grad, vars(value)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


def pack_and_open(source, path, **options):
    pack(source, path, overwrite=True, **options)
    return PackedDataset(path)
