"""The decode cache for ImagePlans: later epochs decode nothing, and return torch's batches."""

import os
import random

import pytest
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastload
from fastload import FastDataLoader
from fastload.cache import factory
from fastload.prefetch.readahead import compute_default_budget
from tests.cache.cached_epochs import (
    HEIGHT,
    IMAGE_COUNT,
    TRAINING_TRANSFORM,
    WIDTH,
    run_cached_epochs,
)
from tests.helpers.oracle import assert_same_run, get_counters, run_epochs
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.helpers.transform_pipelines import HandwrittenImageDataset, count_operation_runs

pytestmark = pytest.mark.cached

VALIDATION_TRANSFORM = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_file_is_decoded_only_in_the_first_two_epochs(image_directory, num_workers):
    report = run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM), num_workers=num_workers)
    assert (
        count_operation_runs(report["counters"], "decode")
        == report["counters"]["decode_cache_hits"]
        == 2 * IMAGE_COUNT
    )
    assert (
        report["decode_cache"]["hit_rate"] == 1
        and report["decode_cache"]["bytes"] == IMAGE_COUNT * 3 * HEIGHT * WIDTH
    )
    assert report["fast_paths"]["Decode cache"].startswith("on: hit rate 100%")


def test_single_epoch_stores_nothing(image_directory):
    report = run_cached_epochs(ImageFolder(image_directory, VALIDATION_TRANSFORM), 1)
    assert report["decode_cache"]["bytes"] == 0 and "second time" in report["fast_paths"]["Decode cache"]


@pytest.mark.parametrize(
    ("transforms", "stored_pixel_count", "resize_count"),
    [
        (VALIDATION_TRANSFORM.transforms, 32 * 32, 2),
        ([T.Resize(60), T.RandomCrop(9), T.RandomHorizontalFlip(), T.ToTensor()], 60 * 80, 2),
        (
            [
                lambda x: x.resize((random.randint(20, 900), random.randint(20, 900))),
                T.CenterCrop(9),
                T.ToTensor(),
            ],
            HEIGHT * WIDTH,
            6,
        ),
    ],
    ids=["whole plan", "a resize", "random resizes"],
)
def test_deterministic_prefix_is_cached(image_directory, transforms, stored_pixel_count, resize_count):
    report = run_cached_epochs(ImageFolder(image_directory, T.Compose(transforms)), 6)
    assert report["decode_cache"]["bytes"] == IMAGE_COUNT * 3 * stored_pixel_count
    assert count_operation_runs(report["counters"], "resize") == resize_count * IMAGE_COUNT


def test_transform_change_between_epochs_takes_effect(image_directory):
    def script(Loader):
        loader, epochs = Loader(dataset := ImageFolder(image_directory), 3), []
        for side in (20, 20, 20, 30, 30, 20):
            dataset.transform = T.Compose([T.Resize(side), T.ToTensor()])
            epochs.append(list(loader))
        return epochs

    assert_same_run(script)


def test_file_rewritten_with_the_same_size_and_mtime_is_decoded_again(image_directory):
    path = next(image_directory.glob("*/*"))
    versions = [encode_image(create_image(HEIGHT, WIDTH, seed)).ljust(30_000, b"\0") for seed in (98, 99)]

    def script(Loader):
        loader, epochs = Loader(ImageFolder(image_directory, VALIDATION_TRANSFORM), 3), []
        for version in (0, 0, 0, 1, 1, 1, 0):
            path.write_bytes(versions[version])
            os.utime(path, (1, 1))
            epochs.append(list(loader))
        return epochs

    assert_same_run(script)


def test_in_place_edit_does_not_change_the_entry(image_directory):
    def make_sample(image):
        image.paste("red", (corner := random.randrange(99), corner, corner + 9, corner + 9))
        return T.functional.pil_to_tensor(image).sub_(1)

    assert (
        run_cached_epochs(HandwrittenImageDataset(image_directory, make_sample))["counters"][
            "decode_cache_hits"
        ]
        == 2 * IMAGE_COUNT
    )


def test_several_tensors_of_one_image_share_an_entry(image_directory):
    report = run_cached_epochs(
        HandwrittenImageDataset(
            image_directory,
            lambda image: [TRAINING_TRANSFORM(image), TRAINING_TRANSFORM(image), VALIDATION_TRANSFORM(image)],
        )
    )
    assert report["counters"]["decode_cache_hits"] == 2 * IMAGE_COUNT


def test_cache_passes_to_a_loader_that_replaces_another(image_directory):
    for _ in range(3):
        loader = FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3)
        list(loader)
    assert get_counters(loader)["decode_cache_hits"] == IMAGE_COUNT


def test_cache_stays_within_capacity_and_evicts_nothing(image_directory):
    report = run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM), 5, cache_bytes=150_000)
    assert report["counters"]["decode_cache_hits"] == 3 * 2 and report["decode_cache"]["bytes"] < 150_000
    assert "decode_cache_bytes" in report["fast_paths"]["Decode cache"]


def test_cache_is_inactive_for_data_far_above_capacity(tmp_path):
    sizes = [(400, 500)] * 3 + [(60, 60)]
    directory = write_image_folder(
        tmp_path, [encode_image(create_image(*size, n)) for n, size in enumerate(sizes)]
    )
    report = run_cached_epochs(ImageFolder(directory, TRAINING_TRANSFORM), cache_bytes=50_000)
    assert report["decode_cache"]["bytes"] == 0 and "too few" in report["fast_paths"]["Decode cache"]
    assert report["counters"]["decode_cache_misses"] <= 5


def test_zero_capacity_disables_the_cache_also_after_install(image_directory):
    assert (
        run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM), cache_bytes=0)["fast_paths"][
            "Decode cache"
        ]
        == "off: decode_cache_bytes=0"
    )
    fastload.install(decode_cache_bytes=0)
    try:
        run_epochs(loader := fastload.loader.DataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3))
        assert count_operation_runs(get_counters(loader), "decode") == 3 * IMAGE_COUNT
    finally:
        fastload.uninstall()


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), ("1G", TypeError), (True, TypeError)])
def test_invalid_capacity_raises(value, error):
    with pytest.raises(error, match="decode_cache_bytes"):
        FastDataLoader([0], decode_cache_bytes=value)


def test_capacity_is_required_without_a_local_disk(image_directory, monkeypatch):
    monkeypatch.setenv("FASTLOAD_CACHE_DIR", "/dev/shm")
    assert (
        "give decode_cache_bytes"
        in run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM))["fast_paths"]["Decode cache"]
    )
    assert (
        run_cached_epochs(ImageFolder(image_directory, TRAINING_TRANSFORM), cache_bytes=1 << 20)[
            "decode_cache"
        ]["hit_rate"]
        == 1
    )


def test_read_ahead_budget_excludes_cached_bytes(image_directory, monkeypatch):
    monkeypatch.setattr(factory.resources, "get_available_memory", lambda: 1 << 30)
    before = compute_default_budget()
    run_epochs(loader := FastDataLoader(ImageFolder(image_directory, TRAINING_TRANSFORM), 3), 2)
    assert before - compute_default_budget() == loader.report().to_dict()["decode_cache"]["bytes"] > 0
    loader.close()
    assert compute_default_budget() == before


def test_truncated_file_raises_in_every_epoch(image_directory):
    path = sorted(image_directory.glob("*/*"))[0]
    path.write_bytes(path.read_bytes()[:-900])
    loader = FastDataLoader(
        HandwrittenImageDataset(image_directory, lambda image: TRAINING_TRANSFORM(image)), 3
    )
    for _ in range(3):
        with pytest.raises(OSError, match="truncated"):
            list(loader)
    with pytest.raises(OSError, match="truncated"):
        Image.open(path).load()
