"""Tests resizes and torchvision's blur through a loader, using the counters to check which path ran."""

import io
from collections import Counter

import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

from fastload.image import native
from fastload.image.ops import tensor
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.operation_strategies import IS_PILLOW_SIMD
from tests.helpers.oracle import assert_same_batches, get_counters
from tests.helpers.sample_data import create_image, encode_image

HEIGHT, WIDTH = 200, 300
JPEG_BYTES = encode_image(create_image(HEIGHT, WIDTH))
needs_native_resize = pytest.mark.skipif(
    IS_PILLOW_SIMD or not native.IS_COMPILED, reason="needs native resizes"
)


def run_transform(transform, sample_count=2):
    return get_counters(
        assert_same_batches(
            CallableDataset(lambda _: transform(Image.open(io.BytesIO(JPEG_BYTES))), sample_count),
            sample_count,
        )
    )


CROP_BOX = 30, 20, 45, 40
SMALL_REGION_TRANSFORMS = {
    **{
        resample.name: lambda image, resample=resample: image.resize((150, 90), resample).crop(CROP_BOX)
        for resample in map(Image.Resampling, range(6))
    },
    "rotation": lambda image: image.transpose(Image.Transpose.ROTATE_90).crop(CROP_BOX),
    "flip and two resizes": lambda image: (
        image.transpose(0).resize((200, 250)).resize((150, 90)).crop(CROP_BOX)
    ),
    "box": lambda image: image.resize((9, 9), box=(30.5, 20, 60, 61.2)),
    "reducing_gap with no effect": lambda image: image.resize((150, 90), reducing_gap=2).crop(CROP_BOX),
}


@needs_native_resize
@pytest.mark.parametrize("name", SMALL_REGION_TRANSFORMS)
def test_only_the_cropped_region_is_decoded(name):
    counters = run_transform(lambda image: T.functional.to_tensor(SMALL_REGION_TRANSFORMS[name](image)))
    assert counters["views_stacked"] == 2 and not counters["pillow"]
    assert counters["pixels_needed"] < 2 * HEIGHT * WIDTH / 10


@needs_native_resize
def test_resize_shared_by_crops_runs_once():
    counters = run_transform(
        lambda image: [T.functional.to_tensor(crop) for crop in T.FiveCrop(60)(image.resize((80, 70)))]
    )
    assert (counters["views_stacked"], counters["native"]["resize"]) == (10, 2)


def test_effective_reducing_gap_falls_back_to_pillow():
    counters = run_transform(lambda image: T.functional.to_tensor(image.resize((75, 90), reducing_gap=2)))
    assert [row["call"] for row in counters["forced"]] == ["Image.resize"]


@pytest.mark.parametrize("version", [T, v2])
def test_image_stays_lazy_through_torchvision_blur(monkeypatch, version):
    monkeypatch.setattr(tensor, "_blur_counts", Counter())
    counters = run_transform(
        version.Compose([version.RandomCrop(24), version.GaussianBlur((5, 9)), version.PILToTensor()]), 20
    )
    assert counters["views_stacked"] == 20 and not counters["forced"]
    assert counters["native"].get("tensor_blur", 0) == (4 if native.IS_COMPILED else 0)


@pytest.mark.parametrize("version", [T, v2])
def test_untraced_blur_matches_torchvision_result_or_error(version):
    def apply_blurs(image):
        small, blur = image.crop((0, 0, 9, 4)), version.functional.gaussian_blur
        for size, sigma, error in ((9, 1, RuntimeError), (4, 1, ValueError), (3, 0, ValueError)):
            with pytest.raises(error):
                blur(small.copy(), size, sigma)
        with torch.autocast("cpu"):
            rounded = blur(image.crop((0, 0, 30, 30)), 3)
        return list(
            map(T.functional.pil_to_tensor, (rounded, blur(small.convert("L"), 3), blur(small, [1, 3])))
        )

    run_transform(apply_blurs)
