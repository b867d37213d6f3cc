"""Tests for directories, archives and shards as common tools write them."""

import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import webdataset
from timm.data import ImageDataset
from torchvision.datasets import ImageFolder

from fastload import PackedDataset, PackedImageFolder, pack
from fastload.cli.main import main
from tests.helpers.oracle import assert_same
from tests.helpers.sample_data import create_image, encode_image, write_image_folder


@pytest.mark.parametrize("root_prefix", ["", "data", "download/train"])
@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_of_class_directories(photo_directory, tmp_path, archive_format, root_prefix):
    root = shutil.copytree(photo_directory, tmp_path / "tree" / root_prefix)
    shutil.copytree(root / "class1", root / "class0/deeper")
    (root / "class1").rename(root / "été")
    expected = ImageFolder(root)
    (tmp_path / "tree/README.txt").write_text("Thank you")
    shutil.copytree(photo_directory / "class0", tmp_path / "tree/__MACOSX/class0")
    pack(shutil.make_archive(tmp_path / "images", archive_format, tmp_path / "tree"), tmp_path / "pack")
    packed = PackedImageFolder(tmp_path / "pack")
    assert_same(list(packed), list(expected))
    assert packed.class_to_idx == expected.class_to_idx
    assert [str(root / name) for name, _ in packed.samples] == [path for path, _ in expected.samples]


def test_a_tar_with_links_and_dotted_names(tmp_path):
    (tmp_path / "pets/cat").mkdir(parents=True)
    (tmp_path / "pets/dog").mkdir()
    for number in range(3):
        (tmp_path / f"pets/cat/cat.{number}.jpg").write_bytes(encode_image(create_image(9, 9, number)))
        os.link(tmp_path / f"pets/cat/cat.{number}.jpg", tmp_path / f"pets/dog/dog.{number}.jpg")
    subprocess.run(["tar", "-cf", "pets.data", "./pets"], cwd=tmp_path, check=True)
    pack(tmp_path / "pets.data", tmp_path / "pack")
    assert_same(list(PackedImageFolder(tmp_path / "pack")), list(ImageFolder(tmp_path / "pets")))


def test_windows_zip_without_directory_entries(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("top\\b\\1.jpg", "top\\a\\1.jpg"):
            archive.writestr(name, encode_image(create_image(9, 9)))
    pack(tmp_path / "a.zip", tmp_path / "pack")
    assert list(PackedImageFolder(tmp_path / "pack").samples) == [("a/1.jpg", 0), ("b/1.jpg", 1)]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_is_rejected(photo_directory, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "images", archive_format, photo_directory)
    for size in range(os.path.getsize(archive) // 2 // 512 * 512, 20_000, -512):
        os.truncate(archive, size)
        with pytest.raises(ValueError, match="truncated or damaged"):
            pack(archive, tmp_path / "pack")


def create_shard_sample(number):
    return {
        "__key__": f"part/{number:04}",
        "jpg": create_image(20, 30, number),
        "seg.png": create_image(20, 30, number).convert("L"),
        "txt": f"café {number}",
        "cls": number,
        "json": {"size": [1, 2.5], "tags": None},
        "npy": np.arange(number),
        "wav": b"RIFF",
    }


@pytest.mark.parametrize("source_type", ["folder", "braces", "star", "list", "one"])
def test_webdataset_shards_match_the_webdataset_reader(tmp_path, source_type):
    (directory := tmp_path / "shards").mkdir()
    with webdataset.ShardWriter(f"{directory}/train-%03d.tar", maxcount=4, verbose=0) as writer:
        for number in range(10):
            writer.write(create_shard_sample(number))
    shards = sorted(map(str, directory.iterdir()))[: 1 if source_type == "one" else None]
    sources = {
        "folder": directory,
        "braces": f"{directory}/train-{{000..002}}.tar",
        "star": f"{directory}/*.tar",
    }
    pack({**sources, "list": shards, "one": shards[0]}[source_type], tmp_path / "pack")
    expected = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    for actual, reference in zip(PackedDataset(tmp_path / "pack"), expected, strict=True):
        assert actual.keys() == create_shard_sample(0).keys() and actual["seg.png"].mode == "L"
        images = {name: actual[name].convert("RGB") for name in ("jpg", "seg.png")}
        assert_same({**actual, **images}, {name: reference[name] for name in actual})


@pytest.mark.parametrize("is_zipped", [False, True])
def test_flat_directory_has_one_class(photo_directory, tmp_path, is_zipped):
    flat = photo_directory / "class1"
    pack(shutil.make_archive(tmp_path / "flat", "zip", flat) if is_zipped else flat, tmp_path / "pack")
    assert list(PackedImageFolder(tmp_path / "pack").samples) == [
        (name, 0) for name in sorted(os.listdir(flat))
    ]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_timm_image_dataset(large_photo_directory, tmp_path, mode):
    source = ImageDataset(str(large_photo_directory), input_img_mode=mode)
    pack(source, tmp_path / "pack")
    packed = PackedImageFolder(tmp_path / "pack")
    assert_same(list(packed), [source[index] for index in range(len(source))])
    assert packed.class_to_idx == source.reader.class_to_idx
    assert packed._store.get_summary()["format version"] == (1 if mode == "RGB" else 2)


def test_empty_class_requires_allow_empty(photo_directory, tmp_path, capsys):
    (shutil.copytree(photo_directory, tmp_path / "data") / "aardvark").mkdir()
    arguments = ["pack", str(tmp_path / "data"), str(tmp_path / "pack")]
    assert main(arguments) == 1 and "aardvark. Pass --allow-empty" in capsys.readouterr().err
    assert main([*arguments, "--allow-empty"]) == 0
    assert "samples: 18\nclasses: 4\nfirst classes: aardvark, class0," in capsys.readouterr().out
    assert (
        PackedImageFolder(tmp_path / "pack").targets
        == ImageFolder(tmp_path / "data", allow_empty=True).targets
    )


def test_split_directories_and_unclassified_images_warn(tmp_path):
    for split in ("train", "val", "test"):
        write_image_folder(tmp_path / "data" / split, [encode_image(create_image(9, 9))] * 3)
    (tmp_path / "data/stray.jpg").write_bytes(encode_image(create_image(9, 9)))
    with pytest.warns(UserWarning) as caught:
        pack(tmp_path / "data", tmp_path / "pack")
    assert "stray.jpg" in str(caught[0].message) and "look like splits" in str(caught[1].message)


def test_table_options_are_rejected_for_a_directory(photo_directory, tmp_path):
    with pytest.raises(ValueError, match="--label-column"):
        pack(photo_directory, tmp_path / "pack", label_column="breed")


def test_duplicate_and_underscore_keys_are_preserved(tmp_path):
    keys = ["a", "b", "a", "__x9Qk"]
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number, key in enumerate(keys):
            writer.write({"__key__": key, "cls": number, "txt": key})
    pack(tmp_path / "a.tar", tmp_path / "pack")
    assert [
        (packed_sample["__key__"], packed_sample["cls"]) for packed_sample in PackedDataset(tmp_path / "pack")
    ] == [(key, n) for n, key in enumerate(keys)]


@pytest.mark.parametrize(
    ("directories", "message"),
    [(["images"], "labels.csv, pack that file"), (["train_images", "test_images"], "splits")],
)
def test_kaggle_layout_warns(photo_directory, tmp_path, directories, message):
    for name in directories:
        shutil.copytree(photo_directory / "class0", tmp_path / "data" / name)
    (tmp_path / "data/labels.csv").touch()
    with pytest.warns(UserWarning, match=message):
        pack(tmp_path / "data", tmp_path / "pack")
