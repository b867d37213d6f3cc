"""Saved states contain the results of `compute_digest`, so those must never change."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image

from fastload.samplers.replay.digest import compute_digest

SAMPLES = {
    "builtins": lambda: [1, 2.5, "a", b"b", None, (True, {"key": 3})],
    "tensor": lambda: torch.arange(24).reshape(2, 3, 4),
    "bfloat16 tensor": lambda: torch.arange(4, dtype=torch.bfloat16),
    "sparse tensor": lambda: torch.eye(3).to_sparse(),
    "nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "arrays": lambda: [np.arange(3, dtype=np.int32), np.array(["a", 1], object), np.float32(2)],
    "image": lambda: Image.new("RGB", (3, 2), (1, 2, 3)),
    "mapping and class": lambda: collections.OrderedDict(cls=int),
}
# The released values for seed=7, with include_pixels=True and with include_pixels=False.
EXPECTED_DIGESTS = {
    "builtins": (9717901215972375688, 9717901215972375688),
    "tensor": (776793579218475791, 7993285888167324821),
    "bfloat16 tensor": (5732856044619405050, 5732856044619405050),
    "sparse tensor": (4364733291185290046, 4364733291185290046),
    "nested tensor": (9414723106840015576, 9414723106840015576),
    "arrays": (2825522756239693803, 2825522756239693803),
    "image": (14509461747528386266, 12938647911961413101),
    "mapping and class": (6293290762390854163, 6293290762390854163),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", SAMPLES)
def test_digest_returns_the_released_value(name):
    sample = SAMPLES[name]()
    actual = compute_digest(sample, 7), compute_digest(sample, 7, include_pixels=False)
    assert actual == EXPECTED_DIGESTS[name]
