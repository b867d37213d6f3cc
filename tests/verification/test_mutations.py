"""Contract 18: a library that passes every self-test but differs on one input in twenty changes no batch."""

import io
import logging

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image, ImageEnhance, ImageFilter, ImageOps, JpegImagePlugin, PngImagePlugin
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

from fastload import FastDataLoader
from fastload.image import native
from fastload.image.ops.base import OPERATIONS_BY_NAME
from tests.helpers.fake_cuda import simulate_training
from tests.helpers.library_mutation import (
    corrupt_sometimes,
    edit_function,
    mutate_results,
    set_validated,
    skip_self_tests,
)
from tests.helpers.oracle import assert_same, assert_same_batches, get_counters
from tests.helpers.sample_data import create_image, encode_image, write_image_folder

pytestmark = pytest.mark.fork

SAMPLE_COUNT = 120
F = T.functional


@pytest.fixture(autouse=True)
def only_real_uses_are_checked(allow_fallback, monkeypatch):
    skip_self_tests(monkeypatch)


@pytest.fixture(scope="module")
def jpegs():
    return [encode_image(create_image(70, 66, seed), quality=90) for seed in range(SAMPLE_COUNT)]


@pytest.fixture(scope="module")
def jpeg_directory(tmp_path_factory, jpegs):
    return write_image_folder(tmp_path_factory.mktemp("jpegs"), jpegs)


class EncodedImageDataset:
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        result = self.transform(Image.open(io.BytesIO(self.files[index])))
        return result if isinstance(result, torch.Tensor) else F.pil_to_tensor(result)


def get_fallbacks(loader):
    return loader.report().to_dict()["fallbacks"]


def create_enhance_mutation(enhancer):
    return Image, "blend", lambda image: enhancer(image).enhance(1.5)


def shear_image(image):
    return image.transform(
        image.size, Image.Transform.AFFINE, (1, 0.2, 0, 0, 1, 0), Image.Resampling.BILINEAR
    )


def resize_tensor(image):
    tensor = F.pil_to_tensor(image)[None]
    return torch.nn.functional.interpolate(tensor, (40, 50), mode="bilinear", antialias=True)[0]


# For each operation: the library function that defines it, and a transform that uses it.
MUTATIONS = {
    "affine": (Image.Image, "transform", shear_image),
    "autocontrast": (ImageOps, "autocontrast", lambda image: ImageOps.autocontrast(image)),
    "brightness": create_enhance_mutation(ImageEnhance.Brightness),
    "contrast": create_enhance_mutation(ImageEnhance.Contrast),
    "crop": (Image.Image, "crop", lambda image: image.crop((3, 4, 50, 60))),
    "equalize": (ImageOps, "equalize", lambda image: ImageOps.equalize(image)),
    "flip": (Image.Image, "transpose", ImageOps.mirror),
    "gaussian_blur": (Image.Image, "filter", lambda image: image.filter(ImageFilter.GaussianBlur(1.3))),
    "grey": (Image.Image, "convert", lambda image: image.convert("L")),
    "hue": (T._functional_pil, "adjust_hue", lambda image: F.adjust_hue(image, 0.2)),
    "look_up": (Image.Image, "point", ImageOps.invert),
    "pad": (ImageOps, "expand", lambda image: ImageOps.expand(image, 3)),
    "resize": (Image.Image, "resize", lambda image: image.resize((40, 50)).crop((2, 2, 38, 48))),
    "saturation": create_enhance_mutation(ImageEnhance.Color),
    "sharpness": create_enhance_mutation(ImageEnhance.Sharpness),
    "tensor_blur": (F, "gaussian_blur", lambda image: F.gaussian_blur(image, [3, 3])),
    "tensor_resize": (torch.nn.functional, "interpolate", resize_tensor),
    "to_rgb": (T._functional_pil, "to_grayscale", lambda image: F.rgb_to_grayscale(image, 3)),
}


def test_every_operation_has_a_mutation():
    assert MUTATIONS.keys() == OPERATIONS_BY_NAME.keys()


@pytest.mark.parametrize("operation_name", MUTATIONS)
def test_a_mutated_operation_changes_no_batch(jpegs, monkeypatch, operation_name):
    owner, function_name, transform = MUTATIONS[operation_name]
    mutate_results(monkeypatch, owner, function_name)
    loader = assert_same_batches(EncodedImageDataset(jpegs, transform), 8)
    assert any("a sample differs" in reason for reason in get_fallbacks(loader).values())


@pytest.mark.parametrize("operation_name", MUTATIONS)
def test_a_mutated_operation_changes_no_batch_on_the_gpu(jpegs, fake_cuda, monkeypatch, operation_name):
    monkeypatch.setattr("fastload.iterator.iterator.find_mismatch", lambda run: None)
    owner, function_name, transform = MUTATIONS[operation_name]
    mutate_results(monkeypatch, owner, function_name)
    dataset = EncodedImageDataset(jpegs, transform)
    loader = FastDataLoader(dataset, 8, gpu_decode=True)
    assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 8)))
    assert get_fallbacks(loader) and not fake_cuda.data_races


@pytest.mark.parametrize("stays_on_gpu", [False, True])
def test_rows_that_only_the_kernels_get_wrong_are_replaced(
    jpegs, fake_cuda, monkeypatch, caplog, stays_on_gpu
):
    monkeypatch.setattr("fastload.iterator.iterator.find_mismatch", lambda run: None)
    launch = fake_cuda.launch_kernel

    def corrupt_rows(out):
        for row in out:
            row.copy_(corrupt_sometimes(row))

    def launch_with_faults(source, name, grid, *pointers):
        launch(source, name, grid, *pointers)
        if name == "transform":
            fake_cuda.run_function(corrupt_rows, pointers[-1])

    monkeypatch.setattr(fake_cuda, "launch_kernel", launch_with_faults)
    dataset = EncodedImageDataset(jpegs, ImageOps.mirror)
    loader = FastDataLoader(
        dataset, 8, num_workers=2, gpu_decode=True, device="cuda" if stays_on_gpu else None
    )
    actual = simulate_training(fake_cuda, loader, lambda batch: [batch]) if stays_on_gpu else list(loader)
    assert_same(actual, list(torch.utils.data.DataLoader(dataset, 8)))
    assert list(get_fallbacks(loader)) == ["gpu_decode's flip"] and not fake_cuda.data_races
    assert caplog.text.count("gpu_decode") == 1
    assert get_counters(loader)["images_on_gpu"] < SAMPLE_COUNT


@pytest.mark.skipif(not native.IS_COMPILED, reason="no operation is native")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_mismatch_disables_one_operation_and_warns_once(jpegs, monkeypatch, caplog, worker_count):
    mutate_results(monkeypatch, ImageOps, "equalize")
    dataset = EncodedImageDataset(jpegs, lambda image: ImageOps.equalize(ImageOps.mirror(image)))
    with caplog.at_level(logging.WARNING, "fastload"):
        loader = assert_same_batches(dataset, 8, epoch_count=2, num_workers=worker_count)
    (record,) = caplog.records
    assert "native equalize" in record.message and f"Pillow {Image.__version__}" in record.message
    assert get_counters(loader)["native"]["decode"] == 2 * SAMPLE_COUNT and not get_counters(loader)["forced"]


def corrupt_loaded_file(monkeypatch, image_class):
    def load_end(image):
        original_load_end(image)
        tile, image.tile = image.tile, []
        image.im = corrupt_sometimes(image._new(image.im)).im
        image.tile = tile

    original_load_end = image_class.load_end
    source = "def load_end(self): _MUTATION[0](self)"
    exec(source, namespace := vars(__import__(image_class.__module__, fromlist=["_"])), definitions := {})
    monkeypatch.setitem(namespace, "_MUTATION", (load_end,))
    monkeypatch.setattr(image_class, "load_end", definitions["load_end"], raising=False)


def test_a_mutated_jpeg_decoder_changes_no_batch(jpegs, jpeg_directory, monkeypatch):
    corrupt_loaded_file(monkeypatch, JpegImagePlugin.JpegImageFile)
    assert "reading JPEG files" in get_fallbacks(
        assert_same_batches(EncodedImageDataset(jpegs, lambda image: image), 8)
    )
    loader = assert_same_batches(datasets.ImageFolder(jpeg_directory, T.PILToTensor()), 8)
    assert "reading DatasetFolder directly" in get_fallbacks(loader)


def test_a_mutated_png_decoder_changes_no_batch(allow_small_pngs, monkeypatch):
    files = []
    for seed in range(SAMPLE_COUNT):
        create_image(40, 44, seed).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    corrupt_loaded_file(monkeypatch, PngImagePlugin.PngImageFile)
    dataset = EncodedImageDataset(files, lambda image: image)
    assert "reading PNG files" in get_fallbacks(assert_same_batches(dataset, 8))


def test_a_mutated_torchvision_decoder_changes_no_batch(jpegs, monkeypatch):
    set_validated(monkeypatch, False)  # as for a new build, since this edit is to compiled code
    operator = torch.ops.image.decode_jpeg
    monkeypatch.setattr(operator, "_op", lambda *a, run=operator._op: corrupt_sometimes(run(*a)))

    class TorchvisionDecodeDataset(EncodedImageDataset):
        def __getitem__(self, index):
            return torchvision.io.decode_jpeg(
                torch.frombuffer(bytearray(self.files[index]), dtype=torch.uint8)
            )

    loader = assert_same_batches(TorchvisionDecodeDataset(jpegs, None), 8)
    assert list(get_fallbacks(loader)) == ["decoding JPEG files for torchvision.decode_jpeg"]


CROP_CALL = "i, j, h, w = self.get_params(img, self.scale, self.ratio)"
STEP_EDITS = {
    "other parameters": (T, T.RandomResizedCrop, "forward", CROP_CALL, f"{CROP_CALL}; h -= h % 20 == 0"),
    "an extra random number": (
        T,
        T.RandomResizedCrop,
        "forward",
        CROP_CALL,
        f"{CROP_CALL}; h % 20 or torch.rand(1)",
    ),
    "Python's generator": (
        *(T, T.RandomResizedCrop, "forward", CROP_CALL),
        f"{CROP_CALL}; h % 20 or __import__('random').random()",
    ),
    "numpy's generator in get_params": (
        *(T, T.RandomResizedCrop, "get_params", "return i, j, h, w"),
        "return i, j, h - (h % 20 == 0 and __import__('numpy').random.randint(2)), w",
    ),
    "another probability": (T, T.RandomHorizontalFlip, "forward", "< self.p", "< self.p - 0.05"),
    "another probability in v2": (
        v2,
        v2.RandomHorizontalFlip.__base__,
        "forward",
        ">= self.p",
        ">= self.p + 0.05",
    ),
    "arithmetic that depends on the content": (
        *(T, T.Normalize, "forward", "return F"),
        "return int(tensor.shape[1] > 2 and tensor.sum() % 20 < 1) + F",
    ),
    "a Compose that skips a step": (
        *(T, T.Compose, "__call__", "img = t(img)"),
        "img = img if 'Flip' in str(t) and sum(img.tobytes()) % 20 == 0 else t(img)",
    ),
}


@pytest.mark.parametrize("is_hand_written", [False, True])
@pytest.mark.parametrize("edit_name", STEP_EDITS)
def test_a_mutated_transform_changes_no_batch(jpegs, jpeg_directory, monkeypatch, edit_name, is_hand_written):
    module, *edit = STEP_EDITS[edit_name]
    edit_function(monkeypatch, *edit)
    steps = [module.RandomResizedCrop(24), module.RandomHorizontalFlip(), module.ToTensor()]
    transform = module.Compose([*steps, module.Normalize([0.5], [0.2])])
    dataset = (
        EncodedImageDataset(jpegs, transform)
        if is_hand_written
        else datasets.ImageFolder(jpeg_directory, transform)
    )
    assert any(name.startswith("compiled Compose") for name in get_fallbacks(assert_same_batches(dataset, 8)))


@pytest.mark.parametrize("dataset_class", [datasets.CIFAR10, datasets.MNIST])
def test_a_mutated_built_in_dataset_changes_no_batch(monkeypatch, dataset_class):
    edit_function(
        monkeypatch,
        dataset_class,
        "__getitem__",
        "return img, target",
        "return img, target + index % 20 // 19",
    )
    dataset, pixels = object.__new__(dataset_class), np.zeros((SAMPLE_COUNT, 8, 8, 3), np.uint8)
    dataset.data = pixels if dataset_class is datasets.CIFAR10 else torch.from_numpy(pixels[..., 0])
    dataset.targets, dataset.transform, dataset.target_transform = [0] * SAMPLE_COUNT, T.ToTensor(), None
    loader = assert_same_batches(dataset, 8)
    assert list(get_fallbacks(loader)) == [f"reading {dataset_class.__name__} directly"]


class DataFrameDataset:
    def __init__(self):
        self.frame = pd.DataFrame({"value": np.arange(1, 641)})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[index]["value"]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_mutated_dataframe_changes_no_batch(monkeypatch, worker_count):
    def change_value(value):
        return -value if isinstance(value, np.integer) and value % 20 == 0 else value

    mutate_results(monkeypatch, pd.Series, "__getitem__", change_value)
    loader = assert_same_batches(DataFrameDataset(), 64, num_workers=worker_count)
    assert list(get_fallbacks(loader)) == ["vectorized fetch"]


@pytest.mark.parametrize("module", [T, v2])
def test_a_mutated_compose_around_unknown_steps_changes_no_batch(jpegs, monkeypatch, module):
    name, loop = ("__call__", "for t in") if module is T else ("forward", "for transform in")
    value = "img" if module is T else "inputs[0]"
    condition = f"if len(self.transforms) > 2 and sum({value}.tobytes()) % 20 == 0: torch.rand(1)"
    edit_function(monkeypatch, module.Compose, name, loop, f"{condition}\n    {loop}")
    transform = module.Compose([module.RandomResizedCrop(24), module.RandAugment(), module.PILToTensor()])
    assert "compiled Compose for part of a pipeline" in get_fallbacks(
        assert_same_batches(EncodedImageDataset(jpegs, transform), 8)
    )


def test_a_mutation_that_depends_on_metadata_changes_no_batch(jpeg_directory, monkeypatch):
    source = "if self.info and sum(self.tobytes()) % 20 == 0: self = self.transpose(0)\n    if box is None"
    edit_function(monkeypatch, Image.Image, "crop", "if box is None", source)
    dataset = datasets.ImageFolder(jpeg_directory, T.Compose([T.CenterCrop(24), T.ToTensor()]))
    assert get_fallbacks(assert_same_batches(dataset, 8))


def test_a_mutation_of_point_with_a_function_changes_no_batch(jpegs, monkeypatch):
    source = "if callable(lut) and sum(self.tobytes()) % 20 == 0: self = self.transpose(0)\n    self.load()"
    edit_function(monkeypatch, Image.Image, "point", "self.load()", source)
    loader = assert_same_batches(
        EncodedImageDataset(jpegs, lambda image: image.point(lambda level: level // 2)), 8
    )
    assert "tracing Image.point" in get_fallbacks(loader)
