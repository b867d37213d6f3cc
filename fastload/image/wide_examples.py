"""Generates the inputs of the wide self-tests, which run when a library's fingerprint is not validated."""

from collections.abc import Iterator

import numpy as np

_RANDOM_IMAGE_COUNT = 96
_COLOR_CUBE_SLICE_COUNT = 64


def generate_images(channel_count: int, min_side: int = 1) -> Iterator[np.ndarray]:
    """Yields (C, H, W) images of many sizes, each with its own range and distribution of levels."""
    rng = np.random.default_rng(0)
    for index in range(_RANDOM_IMAGE_COUNT):
        height, width = (min_side + 2 ** rng.uniform(0, 9 if index % 8 == 0 else 7, 2)).astype(int) - 1
        low, high = np.sort(rng.integers(0, 256, (2, channel_count, 1, 1)), axis=0)
        if index % 4 == 0:
            low, high = 0 * low, 0 * high + 255
        fractions = rng.random((channel_count, height, width), np.float32) ** rng.choice([1, 1, 3, 0.3])
        yield np.minimum(low + fractions * (high - low + 1), 255).astype(np.uint8)


def generate_color_cube() -> Iterator[np.ndarray]:
    """Yields RGB images that together contain all 2**24 colors."""
    for colors in np.arange(1 << 24, dtype="<u4").reshape(_COLOR_CUBE_SLICE_COUNT, 512, -1):
        yield np.ascontiguousarray(colors[..., None].view(np.uint8)[..., :3].transpose(2, 0, 1))


def generate_level_ranges(channel_count: int) -> Iterator[np.ndarray]:
    """Yields images whose channels have every level between a minimum and a maximum.

    RGB images cover every (minimum, maximum) pair. Gray images need three times as many calls, so they cover
    every 16th.
    """
    levels = np.arange(256, dtype=np.uint8)
    pairs = np.stack(np.triu_indices(256, 1), -1).astype(np.uint8)[:: 1 if channel_count == 3 else 16]
    for ranges in pairs.reshape(-1, channel_count, 1, 2):
        yield levels.clip(ranges[..., :1], ranges[..., 1:])
