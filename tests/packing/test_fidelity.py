"""A pack stores its samples exactly. Where that is impossible, `pack` raises or warns."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, ImageSequence
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder

from fastload import PackedDataset, PackedImageFolder, pack
from fastload.storage.formats import sample_codec
from tests.helpers.oracle import assert_same
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.packing.round_trip import IMAGE_MODES, create_image_in_mode, describe_value, pack_and_open

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def encode_animation(format, count=14):
    """Encodes `count` frames. By default, a TIFF or PNG is too large to be stored for a single frame."""
    first, *others = (create_image(64, 64, seed) for seed in range(count))
    if format == "GIF":  # palette quantization is slow
        first, *others = (frame.convert("L") for frame in (first, *others))
    return encode_image(first, format, save_all=True, append_images=others, lossless=True, method=0)


def get_frames(image):
    return image.tell(), [frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_every_frame_is_preserved(tmp_path, format):
    (path := tmp_path / "file").write_bytes(data := encode_animation(format))

    def iter_images():
        yield Image.open(path)
        yield Image.open(io.BytesIO(data))
        (loaded := Image.open(path)).load()
        yield loaded

    for source in (iter_images(), list(iter_images())):
        actual = pack_and_open(source, tmp_path / "pack")
        assert list(map(get_frames, actual)) == [get_frames(Image.open(path))] * 3


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_current_frame_and_other_frames_are_preserved(tmp_path, format):
    (tmp_path / "file").write_bytes(encode_animation(format, 2))
    (image := Image.open(tmp_path / "file")).seek(1)
    actual = pack_and_open([image], tmp_path / "pack")[0]
    assert describe_value(actual) == describe_value(image) and get_frames(actual) == get_frames(image)


@pytest.mark.parametrize("modify_image", [lambda image: image.seek(3), lambda image: image.thumbnail((9, 9))])
def test_dropped_frames_warn(tmp_path, modify_image):
    modify_image(image := Image.open(io.BytesIO(encode_animation("TIFF"))))
    with pytest.warns(UserWarning, match="Only the current frame"):
        assert pack_and_open([image], tmp_path / "pack")[0].tobytes() == image.tobytes()
    assert pack_and_open([image.copy()], tmp_path / "pack")[0].tobytes() == image.tobytes()


def replace_file(path, data):
    path.with_suffix(".new").write_bytes(data)
    os.replace(path.with_suffix(".new"), path)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize(
    ("write_file", "is_opened_early"),
    [(replace_file, False), (replace_file, True), (Path.write_bytes, False)],
)
def test_a_file_is_stored_as_it_was_when_opened(tmp_path, format, is_opened_early, write_file):
    files = [encode_image(create_image(12, 12, seed), format) for seed in range(3)]

    def write_and_open(data):
        write_file(tmp_path / "file", data)
        return Image.open(tmp_path / "file")

    source = (list(map(write_and_open, files)) for _ in range(1))
    (actual,) = pack_and_open(list(source) if is_opened_early else source, tmp_path / "pack")
    assert describe_value(actual) == describe_value([Image.open(io.BytesIO(data)) for data in files])


def test_a_tv_tensor_keeps_its_attributes_and_its_shape(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 8))
    image = tv_tensors.Image(torch.ones(3, 4, 4))
    image.path, boxes.scores = "a.jpg", [0.5]
    sample = [
        image,
        boxes,
        tv_tensors.wrap(torch.ones(4), like=boxes),
        tv_tensors.wrap(image[0, 0], like=image),
    ]
    assert describe_value(pack_and_open([sample], tmp_path / "pack")[0]) == describe_value(sample)


@pytest.mark.parametrize("create_tensor", [tv_tensors.Mask, torch.clone])
def test_unsupported_tensor_attribute_is_rejected(tmp_path, create_tensor):
    (value := create_tensor(torch.ones(2, 2))).path = tmp_path
    with pytest.raises(TypeError, match="'path'"):
        pack([value], tmp_path / "pack")


@pytest.mark.parametrize("mode", IMAGE_MODES)
def test_multi_strip_image_round_trips(mode, monkeypatch):
    monkeypatch.setattr(sample_codec, "_STRIP_PIXELS", 50)
    image = create_image_in_mode(mode, 23, 13)
    assert describe_value(sample_codec.decode_sample(sample_codec.encode_sample(image))) == describe_value(
        image
    )


def create_image_folder_subclass(get_sample):
    class CustomImageFolder(ImageFolder):
        def __getitem__(self, index):
            return get_sample(self, self.loader(self.samples[index][0]), self.targets[index])

    return CustomImageFolder


def halve_pixels(image):
    return np.asarray(image) / 2


def halve_pixels_by_keyword(image):
    return {"image": halve_pixels(image)}


@pytest.mark.parametrize(
    ("get_sample", "transform"),
    [
        (lambda self, image, label: (self.transform(image), label), halve_pixels),
        (
            lambda self, image, label: (self.transform(image=np.array(image))["image"], label),
            halve_pixels_by_keyword,
        ),
        (lambda self, image, label: self.transforms(image, label), halve_pixels),
        (lambda self, image, label: ((self.transform or transforms.ToTensor())(image), label), halve_pixels),
    ],
    ids=["always", "by keyword", "as a pair", "with a default"],
)
def test_a_subclass_is_packed_before_its_transform(photo_directory, tmp_path, get_sample, transform):
    pack(source := create_image_folder_subclass(get_sample)(photo_directory, transform), tmp_path / "pack")
    assert_same(list(PackedImageFolder(tmp_path / "pack", halve_pixels)), list(source))
    assert source.transform is source.transforms.transform is transform


def create_dataset_with_augment_attribute(root):
    source = create_image_folder_subclass(lambda self, image, label: (self.augment(image), label))(root)
    source.augment = halve_pixels
    return source


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda root: create_image_folder_subclass(
            lambda self, image, label: (self.transform(image) + 1, label)
        )(root, halve_pixels),
        lambda root: create_image_folder_subclass(lambda self, image, label: {"x": self.transform(image)})(
            root, halve_pixels
        ),
        lambda root: create_image_folder_subclass(lambda self, image, label: (halve_pixels(image), label))(
            root, halve_pixels
        ),
        lambda root: ImageFolder(root, halve_pixels) + ImageFolder(root, halve_pixels),
        create_dataset_with_augment_attribute,
    ],
    ids=["its result is used", "no label", "by a closure", "joined", "under another name"],
)
def test_transform_that_cannot_be_removed_warns(photo_directory, tmp_path, create_dataset):
    with pytest.warns(UserWarning, match="Cannot remove the transform"):
        pack(source := create_dataset(photo_directory), tmp_path / "pack")
    assert_same(list(PackedDataset(tmp_path / "pack")), list(source))


def load_rgb(path):
    return Image.open(path).convert("RGB")


@pytest.mark.parametrize("options", [{"max_side": 75}, {"quality": 50}])
def test_lossy_options_give_the_same_pack_for_rgb_loader_and_directory(tmp_path, options):
    files = [
        encode_image(create_image(50 + number, 60, number), "PNG" if number % 5 else "JPEG")
        for number in range(33)
    ]
    root = write_image_folder(tmp_path / "data", files)
    pack(ImageFolder(root, halve_pixels, loader=load_rgb), tmp_path / "own", workers=2, **options)
    pack(root, tmp_path / "folder", **options)
    from_loader, from_directory = (
        PackedImageFolder(tmp_path / name, np.asarray) for name in ("own", "folder")
    )
    assert_same(list(from_loader), list(from_directory))
    assert (
        from_loader.samples == from_directory.samples
        and from_loader._store.get_summary() == from_directory._store.get_summary()
    )


def test_max_side_applies_to_the_custom_loader_output(photo_directory, tmp_path):
    source = ImageFolder(photo_directory, loader=lambda path: ImageOps.invert(load_rgb(path)))
    pack(source, tmp_path / "pack", max_side=75)
    for (actual, _), (expected, _) in zip(PackedImageFolder(tmp_path / "pack"), source, strict=True):
        error = np.abs(
            np.asarray(actual, int) - expected.resize(actual.size, Image.Resampling.LANCZOS)
        ).mean()
        assert (max(actual.size) == 75 and error < 20) if max(expected.size) > 75 else error == 0


def test_max_side_drops_a_path_and_rejects_a_box(photo_directory, tmp_path):
    with pytest.warns(UserWarning, match="are dropped"):
        pack(
            create_image_folder_subclass(lambda _, *pair: (*pair, "a.jpg"))(photo_directory),
            tmp_path / "pack",
            max_side=9,
        )
    assert max(PackedImageFolder(tmp_path / "pack")[0][0].size) == 9
    with pytest.raises(ValueError, match="boxes or masks"):
        pack(
            create_image_folder_subclass(lambda _, *pair: (*pair, [0, 0, 5, 5]))(photo_directory),
            tmp_path / "b",
            max_side=9,
            skip_bad=True,
        )
