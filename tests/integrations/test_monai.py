"""Tests MONAI's loaders, which seed its transforms and collate its metadata."""

import numpy as np
import pytest
from torch.utils.data._utils.collate import default_collate_fn_map

import fastload
from fastload.system.content_hash import compute_content_hash
from tests.integrations.install_comparison import SharedFileCountingCollate, assert_same_under_install

KEYS = ["image", "label"]


@pytest.fixture(autouse=True)
def monai():
    """Imports MONAI lazily, since it is slow. Afterwards, removes its entry from torch's collate registry."""
    yield (module := pytest.importorskip("monai"))
    default_collate_fn_map.pop(module.data.MetaTensor, None)


@pytest.fixture(scope="module")
def volume_paths(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0)
    for case in range(4):
        np.save(directory / f"image{case}.npy", rng.random((20, 20, 20), np.float32))
        np.save(directory / f"label{case}.npy", rng.integers(0, 2, (20, 20, 20), np.uint8))
    return [{key: str(directory / f"{key}{case}.npy") for key in KEYS} for case in range(4)]


def create_two_patch_transform(monai):
    transforms = monai.transforms
    return transforms.Compose(
        [
            transforms.LoadImaged(KEYS, reader="NumpyReader"),
            transforms.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
            transforms.RandCropByPosNegLabeld(KEYS, "label", (16, 16, 16), num_samples=2),
            transforms.RandFlipd(KEYS, 0.5, 0),
            transforms.RandGaussianNoised("image", 1.0),
        ]
    )


def describe_batch(value):
    """Converts MetaTensors to plain values, omitting the `id` of each applied transform."""
    if hasattr(value, "applied_operations"):
        return type(value), value.as_tensor(), value.stride(), describe_batch(vars(value))
    if isinstance(value, dict):
        return {key: describe_batch(item) for key, item in sorted(value.items()) if key != "id"}
    return list(map(describe_batch, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("loader", "dataset"),
    [("DataLoader", "Dataset"), ("DataLoader", "CacheDataset"), ("ThreadDataLoader", "CacheDataset")],
)
def test_batches_metadata_and_rng_states_match_monai(monai, volume_paths, loader, dataset, workers):
    def create_loader():
        volumes = getattr(monai.data, dataset)(volume_paths, create_two_patch_transform(monai))
        return getattr(monai.data, loader)(volumes, batch_size=2, shuffle=True, num_workers=workers)

    epochs, _ = assert_same_under_install(create_loader, describe_batch)
    images = [batch["image"] for batches in epochs for batch in batches]
    assert {(cls, pixels.shape) for cls, pixels, *_ in images} == {
        (monai.data.MetaTensor, (4, 1, 16, 16, 16))
    }
    assert len({compute_content_hash(row) for _, pixels, *_ in images for row in pixels}) == 4 * len(images)


def test_persistent_workers_preserve_generator_state(monai, volume_paths):
    def create_loader():
        volumes = monai.data.Dataset(volume_paths, create_two_patch_transform(monai))
        return monai.data.DataLoader(volumes, batch_size=2, num_workers=2, persistent_workers=True)

    assert_same_under_install(create_loader, describe_batch)


def test_thread_workers_fall_back_to_torch(monai, volume_paths):
    def create_loader():
        volumes = monai.data.Dataset(volume_paths, create_two_patch_transform(monai))
        return monai.data.ThreadDataLoader(volumes, batch_size=2, num_workers=1, use_thread_workers=True)

    _, loader = assert_same_under_install(create_loader, describe_batch, is_supported=False)
    assert "not processes" in str(fastload.report(loader))


def test_collation_creates_no_file_in_dev_shm(monai, volume_paths):
    volumes, collate = (
        monai.data.Dataset(volume_paths, create_two_patch_transform(monai)),
        monai.data.list_data_collate,
    )
    loader = fastload.DataLoader(volumes, 2, num_workers=1, collate_fn=SharedFileCountingCollate(collate))
    assert [file_count for _, file_count in loader] == [0, 0]
