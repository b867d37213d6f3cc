"""A lazy value behaves like a real one if the dataset edits a related buffer, or uses another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional, v2

from fastload import FastDataLoader
from fastload.system.compat import torch_private
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.oracle import assert_same_batches, get_counters
from tests.helpers.sample_data import create_image, encode_image

pytestmark = pytest.mark.filterwarnings("ignore:The given (NumPy array|buffer) is not writable")

EXPORTS = {
    "asarray": lambda image: torch.from_numpy(np.asarray(image)),
    "tobytes": lambda image: torch.frombuffer(image.tobytes(), dtype=torch.uint8),
    "array interface": lambda image: torch.frombuffer(image.__array_interface__["data"], dtype=torch.uint8),
    "pil_to_tensor": functional.pil_to_tensor,
    "numpy": lambda image: functional.pil_to_tensor(image).numpy(),
}
IMPORTS = {
    "fromarray": lambda array: functional.to_tensor(Image.fromarray(array)),
    "mapped fromarray": lambda array: functional.to_tensor(Image.fromarray(array.reshape(160, -1))),
    "frombuffer": lambda array: functional.to_tensor(
        Image.frombuffer("L", (480, 160), array, "raw", "L", 0, 1)
    ),
    "to_dtype": lambda array: v2.functional.to_dtype(torch.from_numpy(array).permute(2, 0, 1), scale=True),
    "resize": lambda array: v2.functional.resize(torch.from_numpy(array).permute(2, 0, 1), [160, 96]),
}


@pytest.fixture
def open_image(tmp_path):
    (path := tmp_path / "image.jpg").write_bytes(encode_image(create_image(200, 200, 0)))
    return lambda mode="RGB": Image.open(path).convert(mode).resize((160, 160))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", EXPORTS)
def test_editing_exported_pixels_leaves_image_unchanged(open_image, name, mode):
    def create_sample(index):
        image = open_image(mode)
        EXPORTS[name](image)[:] = 0
        second_export = EXPORTS[name](image)
        second_export[:1] = 255
        return second_export, functional.pil_to_tensor(image), np.array(image.rotate(90))

    assert get_counters(assert_same_batches(CallableDataset(create_sample), 3))["images_deferred"] > 0


@pytest.mark.parametrize("name", IMPORTS)
def test_editing_source_array_leaves_result_unchanged(open_image, name):
    def create_sample(index):
        result = IMPORTS[name](array := np.array(open_image()))
        array[:] = 0
        return result

    assert_same_batches(CallableDataset(create_sample), 3)


def test_other_thread_reads_tensor_while_it_is_detached(open_image, monkeypatch):
    """The reader starts after the tensor has its storage, and before it stops dispatching to Python."""
    tensors, futures, has_started = [], [], threading.Event()
    remove_python_dispatch = torch_private.remove_python_dispatch

    def read_tensor(tensor):
        has_started.set()
        return tensor.numpy().copy()

    def start_reader_and_remove(tensor):
        if tensors and tensor is tensors[0] and not futures:
            futures.append(executor.submit(read_tensor, tensor))
            has_started.wait()
        remove_python_dispatch(tensor)

    def create_sample(index):
        tensors.append(functional.to_tensor(open_image()))
        return tensors[-1]

    monkeypatch.setattr(torch_private, "remove_python_dispatch", start_reader_and_remove)
    with ThreadPoolExecutor(1) as executor:
        list(FastDataLoader(CallableDataset(create_sample, 1)))
    np.testing.assert_array_equal(futures[0].result(), functional.to_tensor(open_image()))


def test_tracing_stops_after_other_thread_reads_tensor(open_image):
    def create_sample(index):
        tensor = functional.to_tensor(open_image())
        return tensor, executor.submit(tensor.mean).result()

    with ThreadPoolExecutor(1) as executor:
        assert get_counters(assert_same_batches(CallableDataset(create_sample), 2))["images_deferred"] == 2
