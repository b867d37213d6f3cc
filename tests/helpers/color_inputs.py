"""Exhaustive inputs for the color operations, shared by the tests of the CPU and GPU kernels."""

import itertools

import numpy as np

BLEND_FACTORS = [-0.5, 0.1, 0.5, 0.75, 1.3, 1.5]


def generate_range_images():
    """Yields (3, 1, 256) arrays. Each (minimum, maximum) pair has a channel with every level between them."""
    pairs = itertools.combinations_with_replacement(range(256), 2)
    channels = [np.arange(256).clip(low, high).astype(np.uint8) for low, high in pairs]
    for index in range(0, len(channels), 3):
        yield np.stack((channels[index : index + 3] * 3)[:3])[:, None]
