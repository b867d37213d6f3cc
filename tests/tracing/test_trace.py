"""Tracing has no effect that user code can observe."""

import contextlib
import inspect
import os
import random
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import _functional_pil, functional, v2

from benchmarks import recipes
from fastload import FastDataLoader
from fastload.image import cpu_backend
from fastload.image.ops import color
from fastload.tracing import trace
from tests.helpers.oracle import (
    assert_same,
    assert_same_batches,
    assert_same_run,
    get_counters,
    get_materializing_calls,
)
from tests.helpers.sample_data import RandomDataset, create_image, encode_image, write_image_folder
from tests.helpers.transform_pipelines import HandwrittenImageDataset, assert_all_traced, count_operation_runs

UNPATCHED_NUMPY = torch.Tensor.numpy


def create_pipeline(*extra_transforms, version=T):
    transforms = [version.RandomResizedCrop(32), version.RandomHorizontalFlip(), *extra_transforms]
    return version.Compose([*transforms, version.ToTensor(), version.Normalize([0.5], [0.2])])


def test_transform_loads_its_input_image(tmp_path):
    """`thumbnail` would decode an unloaded image at a reduced scale."""
    write_image_folder(tmp_path, [encode_image(create_image(256, 256, n)) for n in range(4)])
    transform = create_pipeline()

    class ThumbnailDataset(HandwrittenImageDataset):
        def __getitem__(self, index):
            image = Image.open(self.paths[index])
            tensor = transform(image)
            state = type(image).__name__, image.fp is None, image.draft("L", (9, 9)) is None
            image.thumbnail((32, 32))
            return tensor, np.array(image), state

    assert get_counters(assert_same_batches(ThumbnailDataset(tmp_path, None), 4))["images_shortcut"] > 0


@pytest.mark.parametrize(
    "prepare_image", [lambda image: image, lambda image: Image.fromarray(np.array(image))]
)
def test_mutating_input_image_does_not_change_transform_result(photo_directory, prepare_image):
    transform = create_pipeline()

    def make_sample(image):
        tensor = transform(image := prepare_image(image))
        image.paste("red", (0, 0, 99, 99))
        return tensor, transform(image)

    assert (
        get_counters(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 6))[
            "views_stacked"
        ]
        == 36
    )


def test_mutating_uint8_tensor_does_not_change_its_conversion():
    class BufferReusingDataset(RandomDataset):
        buffer = torch.zeros(3, 80, 80, dtype=torch.uint8)

        def __getitem__(self, index):
            return v2.functional.to_dtype(self.buffer.fill_(index), scale=True)

    assert get_counters(assert_same_batches(BufferReusingDataset(4), 4, num_workers=1))["views_stacked"] == 4
    # Without a worker the batch is not transferred, so the tensor is not copied.
    assert get_counters(assert_same_batches(BufferReusingDataset(4), 4))["views_stacked"] == 0


def test_a_cached_image_is_decoded_once(photo_directory):
    class CachingDataset(HandwrittenImageDataset):
        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = Image.open(self.paths[index]).convert("RGB")
            return self.make_sample(self.cache[index])

    def create_dataset():
        caching_dataset = CachingDataset(photo_directory, create_pipeline())
        caching_dataset.cache = {}
        return caching_dataset

    loader = assert_same_batches(create_dataset, 6, True, epoch_count=3)
    assert count_operation_runs(get_counters(loader), "decode") == 18
    assert all(
        vars(image).keys() == vars(create_image(1, 1)).keys() for image in loader.dataset.cache.values()
    )


def test_keyboard_interrupt_materializes_cached_images(photo_directory, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    cache = []
    dataset = HandwrittenImageDataset(
        photo_directory, lambda image: cache.append(image) or create_pipeline()(image)
    )
    list(FastDataLoader(dataset, 18))
    expected, cache[:] = list(cache), []
    monkeypatch.setattr(cpu_backend, "decode_source", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(FastDataLoader(dataset, 18))
    assert_same(cache, expected)


def test_corrupt_file_raises_inside_getitem(tmp_path):
    valid_file = encode_image(create_image(80, 80))
    table_offset = valid_file.index(b"\xff\xc4") + 5
    bad_huffman_table = valid_file[:table_offset] + b"\x03" + valid_file[table_offset + 1 :]
    write_image_folder(
        tmp_path,
        [
            valid_file,
            valid_file[:-99],
            bad_huffman_table,
            valid_file[:900] + b"\xff\xc0" + valid_file[900:],
            valid_file[:30],
        ],
    )
    transform = create_pipeline()

    class ErrorSkippingDataset(HandwrittenImageDataset):
        def __getitem__(self, index):
            try:
                return transform(Image.open(self.paths[index])), False
            except OSError:
                return torch.rand(3, 32, 32), True

    loader = assert_same_batches(ErrorSkippingDataset(tmp_path, None), 5)
    assert next(iter(loader))[1].sum() == 4


PATCHES = {
    "a method": (Image.Image, "transpose", lambda image, method: image.rotate(20)),
    "a method that calls the original": (
        Image.Image,
        "resize",
        lambda image, *a, resize=Image.Image.resize, **k: ImageOps.invert(resize(image, *a, **k)),
    ),
    "an enhancer": (ImageEnhance.Brightness, "enhance", lambda self, factor: self.image),
    "a filter's weights": (ImageFilter.SMOOTH, "filterargs", ((3, 3), 9, 0, (1,) * 9)),
    "open": (Image, "open", lambda file, open=Image.open: open(file).rotate(9)),
    "a Pillow kernel of torchvision's": (_functional_pil, "hflip", lambda image: image.rotate(30)),
    "one builtin function for another": (functional, "hflip", functional.vflip),
    "a conversion": (functional, "to_tensor", lambda image: functional.pil_to_tensor(image) / 200),
    "a random function": (torch, "rand", torch.zeros),
    "a transform's method": (T.RandomHorizontalFlip, "forward", lambda self, image: image),
}
PIPELINES = {
    "known": create_pipeline,
    "traced": lambda: create_pipeline(T.ColorJitter(0.5), T.RandomAdjustSharpness(2, 1)),
}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("patch", PATCHES)
def test_monkeypatch_between_epochs_takes_effect(photo_directory, patch, pipeline, num_workers):
    def script(Loader):
        loader = Loader(ImageFolder(photo_directory, PIPELINES[pipeline]()), 9, num_workers=num_workers)
        before = list(loader)
        with mock.patch.object(*PATCHES[patch]):
            during = list(loader)
        return before, during, list(loader)

    assert_same_run(script)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("patched_indices", [(4, 5), (1,)], ids=["after compilation", "during compilation"])
def test_monkeypatch_within_one_sample_takes_effect(photo_directory, patch, pipeline, patched_indices):
    transform = PIPELINES[pipeline]()

    class PatchingDataset(HandwrittenImageDataset):
        def __getitem__(self, index):
            with (
                mock.patch.object(*PATCHES[patch])
                if index % 6 in patched_indices
                else contextlib.nullcontext()
            ):
                return transform(Image.open(self.paths[index]).convert("RGB"))

    assert_same_batches(PatchingDataset(photo_directory, None), 9)


def test_report_names_monkeypatched_function(photo_directory):
    with mock.patch.object(*PATCHES["an enhancer"]):
        loader = assert_same_batches(ImageFolder(photo_directory, create_pipeline()), 9)
    assert "PIL.ImageEnhance.Brightness.enhance" in get_materializing_calls(loader)
    assert "Fused transforms: off" in str(loader.report())


def test_hook_with_mismatching_result_falls_back(photo_directory, monkeypatch, allow_fallback):
    """Simulates a torchvision release that shifts the hue differently."""
    monkeypatch.setattr(color, "HueOp", lambda shift, Hue=color.HueOp: Hue((shift + 1) % 256))
    loader = assert_same_batches(ImageFolder(photo_directory, create_pipeline(T.ColorJitter(hue=0.3))), 9)
    assert get_materializing_calls(loader) == {"_functional_pil.adjust_hue"}


def test_mismatching_native_operation_falls_back_to_pillow(photo_directory, monkeypatch, allow_fallback):
    monkeypatch.setattr(color.BrightnessOp, "run_native", lambda self, pixels: pixels)
    loader = assert_same_batches(ImageFolder(photo_directory, create_pipeline(T.ColorJitter(0.5))), 9)
    assert get_counters(loader)["pillow"]["brightness"] == 18


def test_patches_are_removed_after_each_batch(photo_directory):
    def get_patchable_state():
        owners = (
            Image.Image,
            ImageFile.ImageFile,
            Image,
            functional,
            T.Compose,
            torch.Tensor,
            torch.utils.dlpack,
        )
        members = [
            (name, member)
            for owner in owners
            for name, member in vars(owner).items()
            if name != "_initialized"
        ]
        return [
            (name, id(member), inspect.isfunction(member) and (member.__code__, dict(vars(member))))
            for name, member in members
        ]

    failing_dataset = ImageFolder(photo_directory, create_pipeline(), lambda label: 1 / (label - 2))
    before, batches = get_patchable_state(), iter(FastDataLoader(failing_dataset, 12))
    next(batches)
    assert get_patchable_state() == before
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert get_patchable_state() == before


def test_other_threads_are_not_traced(photo_directory):
    def make_sample(image):
        results = []
        thread = threading.Thread(
            target=lambda: results.append(create_pipeline()(Image.open(dataset.paths[0])))
        )
        thread.start()
        thread.join()
        return vars(results[0])

    dataset = HandwrittenImageDataset(photo_directory, make_sample)
    assert list(FastDataLoader(dataset, None)) == [{}] * 18


def test_loaders_in_several_threads(photo_directory):
    dataset = ImageFolder(photo_directory, T.Compose([T.Resize((20, 20)), ImageOps.equalize, T.ToTensor()]))
    loaders, results = [FastDataLoader(dataset, 2) for _ in range(3)], []
    threads = [threading.Thread(target=lambda x=loader: results.append(list(x))) for loader in loaders]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert_same(results, [list(torch.utils.data.DataLoader(dataset, 2))] * 3)
    assert [get_counters(loader)["views_stacked"] for loader in loaders] == [18] * 3


@pytest.mark.parametrize("inner_workers", [0, 1])
def test_loader_nested_in_dataset_matches_torch(photo_directory, inner_workers):
    def script(Loader):
        def make_sample(image):
            tensor = create_pipeline()(image)
            return next(iter(Loader([tensor, tensor], 2, num_workers=inner_workers))), tensor

        return list(
            Loader(
                torch.utils.data.Subset(HandwrittenImageDataset(photo_directory, make_sample), range(4)), 2
            )
        )

    assert_same_run(script)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_transform",
    [lambda: torch.jit._script.script(T.Normalize([0.1], [2.0])), lambda: torch.Tensor.numpy],
)
def test_transform_that_reads_raw_memory_gets_real_tensors(photo_directory, create_transform):
    loader = assert_same_batches(
        ImageFolder(photo_directory, T.Compose([create_pipeline(), create_transform()])), 9
    )
    assert get_materializing_calls(loader) == {"ImageFolder.transform.transforms[1]"}


def test_compiled_code_gets_real_tensors(photo_directory):
    def backend(graph, examples):
        # Bypasses the dispatcher, as a compiled kernel does.
        return lambda x: graph(torch.from_numpy(UNPATCHED_NUMPY(x)))

    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    loader = assert_same_batches(
        HandwrittenImageDataset(photo_directory, lambda image: compiled(create_pipeline()(image))), 9
    )
    assert get_materializing_calls(loader) == {"torch.compile"}


def test_a_transform_that_is_a_property_is_read_for_each_sample(photo_directory):
    class RandomTransformDataset(ImageFolder):
        transform = property(lambda self: random.choice(choices), lambda self, value: None)

    choices = [create_pipeline(), create_pipeline(T.RandomVerticalFlip())]
    assert (
        get_counters(assert_same_batches(RandomTransformDataset(photo_directory), 9))["views_stacked"] == 18
    )


@pytest.mark.parametrize("pipeline", ["torchvision-preset", "torchvision-v2-preset", "resnet50-evaluation"])
def test_inference_mode_loses_no_fast_path(photo_directory, pipeline):
    with torch.inference_mode():
        assert_all_traced(
            assert_same_batches(ImageFolder(photo_directory, recipes.RECIPES[pipeline]()), 9), 18
        )


def test_large_sources_are_released_before_the_batch_ends(photo_directory, monkeypatch):
    monkeypatch.setattr(trace, "_MAX_RETAINED_BYTES", 5000)
    transform, retained_sources = create_pipeline(), []

    def make_sample(image):
        if current := trace.tracing_state.trace:
            plans = [plan for lazy in current.lazy_value_refs if lazy() for plan in lazy().get_plans()]
            retained_sources.append({plan.source for plan in plans if plan.source.data})
        return transform(image), transform(image)

    loader = assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 18)
    assert max(map(len, retained_sources)) <= 4 and count_operation_runs(get_counters(loader), "decode") == 18


def test_tracing_resumes_after_samples_without_images(photo_directory):
    class SparseImageDataset(HandwrittenImageDataset):
        def __getitem__(self, index):
            return torch.rand(3, 32, 32) if index < 9 else super().__getitem__(index)

    assert (
        get_counters(assert_same_batches(SparseImageDataset(photo_directory, create_pipeline()), 1))[
            "views_stacked"
        ]
        > 0
    )


THREADED_SCRIPT = """
import os, sys, threading, torch
from torchvision import datasets, transforms as T
from benchmarks import recipes
from fastload import FastDataLoader
torch.set_num_threads(3)
steps = T.Compose([T.Resize((150, 150)), T.ToTensor()])
batches = iter(FastDataLoader(datasets.ImageFolder(sys.argv[1], steps), 6))
next(batches)
assert any(thread.name.startswith("fastload-pixels") for thread in threading.enumerate())

def finish_epoch():
    print(len(list(batches)), flush=True)

if pid := os.fork():
    os.waitpid(pid, 0)
    threading.Thread(target=lambda: (threading.main_thread().join(), finish_epoch())).start()
else:
    finish_epoch()
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_pixel_threads_survive_fork_and_main_thread_exit(photo_directory):
    process = subprocess.run(
        [sys.executable, "-c", THREADED_SCRIPT, photo_directory], capture_output=True, text=True
    )
    assert process.stdout.split() == ["2", "2"], process.stderr
