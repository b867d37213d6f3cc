"""A Compose of known transforms returns torchvision's result, whether it is compiled or traced."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import InterpolationMode, _functional_pil, v2

from fastload import FastDataLoader
from tests.helpers.oracle import (
    assert_same,
    assert_same_batches,
    assert_same_run,
    get_counters,
    get_rng_states,
    limit_examples,
    run_epochs,
    seed_all,
)
from tests.helpers.sample_data import create_edge_case_files, create_image, encode_image, write_image_folder

FILTERS = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
SIDES = st.integers(20, 80)
SIZES = SIDES | st.tuples(SIDES, SIDES)


def resize_transforms(T):
    return st.builds(T.RandomResizedCrop, SIZES, interpolation=FILTERS) | st.builds(
        T.Resize, SIZES, interpolation=FILTERS
    )


def crop_and_flip_transforms(T):
    return st.one_of(
        st.builds(T.CenterCrop, SIZES),
        st.builds(
            T.RandomCrop,
            SIZES,
            padding=st.sampled_from([None, 3, (2, 5), (1, 2, 3, 4)]),
            pad_if_needed=st.booleans(),
            fill=st.sampled_from([0, 200, (1, 2, 3)]),
            padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
        ),
        st.builds(T.RandomHorizontalFlip),
        st.builds(T.RandomVerticalFlip, st.just(0.7)),
    )


def other_transforms(T):
    return st.one_of(
        st.builds(T.Grayscale, st.sampled_from([1, 3])),
        st.just(T.ColorJitter(0.4, 0.4)),
        st.just(T.ColorJitter(saturation=0.5)),
        st.just(T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1), T.RandomVerticalFlip()], 0.8)),
        st.just(T.RandomApply([T.Grayscale()])),
        st.just(T.RandomGrayscale(0.5)),
        st.just(T.RandAugment()),
        st.just(T.Lambda(lambda image: image)),
    )


def conversion_sequences(T):
    normalize = T.Normalize([0.4], [0.3])
    choices = [
        [],
        [T.ToTensor()],
        [T.ToTensor(), normalize, T.RandomErasing()],
        [T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.1), inplace=True)],
        [T.PILToTensor()],
        [T.PILToTensor(), T.RandomHorizontalFlip(), T.ConvertImageDtype(torch.float16), normalize],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])],
        [v2.ToImage(), v2.RandomResizedCrop(30), v2.CenterCrop(21), v2.ToDtype(torch.bfloat16)],
    ]
    return st.sampled_from(choices)


def pipelines(T):
    transforms = st.lists(
        resize_transforms(T) | crop_and_flip_transforms(T) | other_transforms(T), max_size=4
    )
    return st.builds(
        lambda start, end: T.Compose([*start, *end] or [T.ToTensor()]), transforms, conversion_sequences(T)
    )


def get_result_or_error(run, seed):
    seed_all(seed)
    try:
        return run(), get_rng_states()
    except (ValueError, RuntimeError, TypeError) as error:
        return type(error)


@pytest.fixture(scope="module")
def image_paths(photo_directory, tmp_path_factory):
    edge_case_directory = write_image_folder(
        tmp_path_factory.mktemp("odd"), create_edge_case_files().values()
    )
    return sorted(photo_directory.glob("*/*"))[:6] + sorted(edge_case_directory.glob("*/*"))


@pytest.mark.cached
@pytest.mark.parametrize("has_custom_loader", [False, True])
@limit_examples(250)
@given(transform=pipelines(v1) | pipelines(v2), file_index=st.integers(0, 18), seed=st.integers(0, 99))
def test_pipelines_match_torchvision_bit_for_bit(image_paths, transform, file_index, seed, has_custom_loader):
    dataset = ImageFolder(
        image_paths[0].parents[1],
        transform,
        loader=(lambda path: pil_loader(path)) if has_custom_loader else pil_loader,
    )
    dataset.samples = [(image_paths[file_index], 0)] * 3
    actual, expected = (
        get_result_or_error(lambda Loader=loader_class: list(Loader(dataset, None)), seed)
        for loader_class in (FastDataLoader, DataLoader)
    )
    assert_same(actual, expected)


GEOMETRY_SEQUENCES = st.lists(resize_transforms(v2) | crop_and_flip_transforms(v2), min_size=1, max_size=4)
TENSOR_CONVERSIONS = [
    [v2.ToDtype(torch.float32, True), v2.Normalize([0.4], [0.3], True)],
    [v2.ToPureTensor()],
]
TENSOR_CONVERSIONS += [[v2.ToDtype({tv_tensors.Image: torch.half, "others": None})]]


@limit_examples(60)
@given(GEOMETRY_SEQUENCES, st.sampled_from(TENSOR_CONVERSIONS), st.integers(0, 18), st.integers(0, 99))
def test_tensor_pipelines_match_torchvision_strides(image_paths, geometry, conversion, file_index, seed):
    convert = [v2.ToImage(), v2.PILToTensor(), lambda image: v2.functional.to_image(image).contiguous()][
        seed % 3
    ]
    dataset = ImageFolder(image_paths[0].parents[1], v2.Compose([convert, *geometry, *conversion]))
    dataset.samples = [(image_paths[file_index], 0)] * 4
    actual, expected = (
        get_result_or_error(
            lambda Loader=loader_class: [(x, x.stride()) for x, _ in Loader(dataset, None)], seed
        )
        for loader_class in (FastDataLoader, DataLoader)
    )
    assert_same(actual, expected)


def test_standard_tensor_pipeline_is_compiled(photo_directory):
    transforms = [v2.ToImage(), v2.RandomResizedCrop(48), v2.RandomHorizontalFlip(), *TENSOR_CONVERSIONS[0]]
    counters = get_counters(assert_same_batches(ImageFolder(photo_directory, v2.Compose(transforms)), 6))
    assert counters["steps_shortcut"] == 18 * len(transforms) and counters["views_stacked"] == 18


def create_training_pipeline(T):
    return T.Compose(
        [T.RandomResizedCrop(48), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.5])]
    )


@pytest.mark.parametrize("T", [v1, v2])
def test_standard_pipeline_is_compiled(photo_directory, T):
    counters = get_counters(assert_same_batches(ImageFolder(photo_directory, create_training_pipeline(T)), 4))
    assert counters["images_shortcut"] == counters["views_stacked"] == 18 and not counters["forced"]


def create_self_supervised_pipeline(T, middle):
    jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.6)
    leading_transforms = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.3)]
    return T.Compose([*leading_transforms, middle, T.ToTensor(), T.Normalize([0.5], [0.5])])


@pytest.mark.parametrize("T", [v1, v2])
def test_known_transforms_around_an_unknown_one_are_compiled(photo_directory, T):
    def script(Loader):
        observed = []
        transform = create_self_supervised_pipeline(
            T, lambda image: observed.append((type(image), dict(image.info))) or image
        )
        loaders.append(Loader(ImageFolder(photo_directory, transform), 6))
        return list(loaders[-1]), observed

    loaders = []
    _, observed = assert_same_run(script)
    assert {bool(info) for _, info in observed} == {True, False}
    assert get_counters(loaders[0])["steps_shortcut"] == 18 * 6 and not get_counters(loaders[0])["forced"]


@pytest.mark.parametrize("edit", ["an attribute", "the list", "a function"])
def test_transform_can_modify_later_transforms(photo_directory, edit, monkeypatch):
    def script(Loader):
        calls = itertools.count()

        def modify_pipeline(image):
            if next(calls) == 5:
                if edit == "an attribute":
                    transform.transforms[-1].mean = [0.1]
                elif edit == "the list":
                    transform.transforms[-1] = v1.Normalize([0.9], [0.1])
                else:
                    monkeypatch.setattr(v1.functional, "normalize", lambda tensor, *_: tensor * 3)
            return image

        transform = create_self_supervised_pipeline(v1, modify_pipeline)
        batches = list(Loader(ImageFolder(photo_directory, transform), 9))
        monkeypatch.undo()
        return batches

    assert_same_run(script)


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("change", ["another rounding", "a swapped function", "other input types"])
def test_modified_color_jitter_runs_eagerly(photo_directory, monkeypatch, allow_fallback, T, change):
    jitter = T.ColorJitter(0.4, hue=0.3)
    if change == "another rounding":  # simulates another release, so it must count as unpatched
        scope = dict(vars(_functional_pil), original=_functional_pil.adjust_hue)
        monkeypatch.setattr(
            _functional_pil,
            "adjust_hue",
            eval("lambda img, hue_factor: original(img, hue_factor * 0.9)", scope),
        )
    elif change == "a swapped function":
        monkeypatch.setattr(v1.functional, "adjust_brightness", v1.functional.adjust_contrast)
    else:
        jitter._transformed_types = (torch.Tensor,)
    assert_same_batches(
        ImageFolder(photo_directory, T.Compose([T.RandomResizedCrop(24), jitter, T.ToTensor()])), 9
    )


@pytest.mark.parametrize(
    "transform", [create_training_pipeline(v1), lambda image: create_training_pipeline(v1)(image)]
)
def test_a_registered_opener_is_never_bypassed(photo_directory, monkeypatch, transform):
    opener, accepts = Image.OPEN["JPEG"]
    monkeypatch.setitem(Image.OPEN, "JPEG", (lambda *arguments: opener(*arguments).rotate(30), accepts))
    assert_same_batches(ImageFolder(photo_directory, transform), 9)


def test_transform_receives_the_info_of_each_file(tmp_path):
    save_options = [{}, {"dpi": (72, 72)}, {"dpi": (300, 72)}, {"comment": "one"}, {"comment": "two"}] * 2
    directory = write_image_folder(
        tmp_path, [encode_image(create_image(20, 20), **options) for options in save_options]
    )

    def describe_image(image):
        description = repr((type(image), image.format, image.info))
        image.info["edited"] = True
        return description

    assert_same_batches(ImageFolder(directory, describe_image), 4, epoch_count=2)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_edge_case_files_match_torch(tmp_path, num_workers):
    dataset = ImageFolder(
        write_image_folder(tmp_path, create_edge_case_files().values()), create_training_pipeline(v1)
    )
    assert_same_run(lambda Loader: run_epochs(Loader(dataset, 4, True, num_workers=num_workers)))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_truncated_jpeg_raises_with_its_path(tmp_path, num_workers):
    write_image_folder(tmp_path, [encode_image(create_image(200, 200))[:-300]])
    dataset = ImageFolder(tmp_path, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))
    with pytest.raises(OSError, match=r"(?s)image file is truncated.*0000\.JPEG"):
        list(FastDataLoader(dataset, num_workers=num_workers))


def test_subclass_with_the_same_name_runs_eagerly(photo_directory):
    class RandomResizedCrop(v1.RandomResizedCrop):
        def forward(self, image):
            return super().forward(image).rotate(30)

    dataset = ImageFolder(photo_directory, v1.Compose([RandomResizedCrop(40), v1.ToTensor()]))
    assert_same_run(lambda Loader: list(Loader(dataset, 4)))


def test_an_overridden_getitem_or_loader_is_never_bypassed(photo_directory):
    class IndexedImageFolder(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    rotated = ImageFolder(
        photo_directory, create_training_pipeline(v1), loader=lambda path: pil_loader(path).rotate(30)
    )
    for dataset in (IndexedImageFolder(photo_directory, create_training_pipeline(v1)), rotated):
        before = dict(vars(dataset))
        assert_same_run(lambda Loader: list(Loader(dataset, 4)))  # noqa: B023
        assert vars(dataset) == before


def test_images_of_unequal_size_fail_to_collate_as_in_torch(photo_directory):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(FastDataLoader(ImageFolder(photo_directory, v1.ToTensor()), 4))


def test_mid_epoch_transform_change_takes_effect_without_workers(photo_directory):
    def script(Loader):
        dataset, batches = ImageFolder(photo_directory, create_training_pipeline(v1)), []
        for batch in Loader(dataset, 4):
            batches.append(batch)
            dataset.transform.transforms[3].mean[0] += 0.1
        return batches

    assert_same_run(script)
