"""Tests that batches of any structure are unchanged after a worker sends them."""

import dataclasses
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from fastload import FastDataLoader
from tests.helpers.oracle import assert_same, assert_same_batches
from tests.helpers.sample_data import Pair, create_image, identity


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    names: list


def create_batches(row_count):
    table = torch.arange(row_count * 6.0).view(row_count, 6)
    array = table.numpy().copy()
    return {
        "nested": {"a": [Pair(table, "x"), (None, b"y")], "b": OrderedDict(c=defaultdict(list, d=[1.5]))},
        "ragged": [torch.ones(size) for size in (0, 1, row_count, 3 * row_count)],
        "strided": [table.t(), table[::2, 1:4], table[3], table[:1].expand(4, 6), table[0, 0]],
        "dtypes": [table.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex128, torch.int8)],
        "channels last": torch.rand(2, 3, row_count, 2).contiguous(memory_format=torch.channels_last),
        "conjugate": table.to(torch.complex64).conj(),
        "sparse": [table.to_sparse(), table.to_sparse_csr()],
        "jagged": torch.nested.nested_tensor([table, table[:2]]),
        "gradient": [table.clone().requires_grad_(), torch.nn.Parameter(table.clone())],
        "arrays": [array, array.T, array[::2], np.array(["a", "bc"]), np.float32(2)],
        "uncommon dtypes": [
            np.zeros(row_count, "M8[s]"),
            np.zeros(row_count, [("a", "i4"), ("b", "f8")]),
            np.array([{}, 1], object),
        ],
        "subclass": tv_tensors.Mask(table),
        "objects": [Graph(table, ["a"] * row_count), create_image(20, 30), "text" * row_count, {1, 2}],
    }


def send_through_worker(value):
    (received,) = FastDataLoader([value], None, num_workers=1, collate_fn=identity)
    return received


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant)")
@pytest.mark.parametrize("size", [5, 50_000], ids=["inline", "arena"])
def test_all_batch_types_round_trip(size):
    sent = create_batches(size)
    for name, value in send_through_worker(sent).items():
        assert_same([name, value], [name, sent[name]])


def test_a_subclass_keeps_its_attributes():
    boxes = send_through_worker(tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(7, 9)))
    assert (boxes.format.value, boxes.canvas_size, boxes.tolist()) == ("XYWH", (7, 9), [[1, 2, 3, 4]])


@pytest.mark.parametrize("size", [5, 50_000])
def test_aliasing_between_fields_is_preserved(size):
    base = torch.zeros(size)
    base, view, clone = send_through_worker((base, base[1:], base.clone()))
    base += 1
    assert view.all() and not clone.any()


def test_separate_storages_over_one_array_are_copied():
    array = np.zeros(4)
    first, second = send_through_worker((torch.from_numpy(array), torch.from_numpy(array)))
    first += 1
    assert not second.any()


def test_an_unpicklable_batch_raises():
    with pytest.raises(Exception, match="lambda"):
        send_through_worker(lambda: None)


def test_empty_tensors_next_to_large_tensors_use_no_block():
    """This occurs in a detection batch when an image has no boxes."""
    rows = [(torch.full((3, 64, 64), float(index)), torch.zeros(index % 2, 4)) for index in range(40)]
    assert_same_batches(rows, 2, epoch_count=2, num_workers=2, collate_fn=list)
