import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from fastload import LMDBImageFolder, PackedImageFolder, pack
from tests.helpers.oracle import assert_same
from tests.helpers.sample_data import create_image, encode_image, write_image_folder

DATASET_CLASSES = {"pack": PackedImageFolder, "lmdb": LMDBImageFolder}


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def run_in_subprocess(function):
    if (pid := os.fork()) == 0:
        try:
            function()
        except OSError:
            os._exit(2)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("format", DATASET_CLASSES)
def test_output_is_independent_of_worker_count(large_photo_directory, tmp_path, format):
    for workers in (1, 5):
        pack(large_photo_directory, tmp_path / str(workers), format=format, workers=workers)
    assert read_files(tmp_path / "1") == read_files(tmp_path / "5")


def test_large_jpegs_are_tiled_with_little_growth_and_no_external_program(
    large_photo_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    pack(large_photo_directory, tmp_path / "pack")
    assert PackedImageFolder(tmp_path / "pack")._store.get_summary()["tiled JPEGs"] == 10
    assert sum(map(len, read_files(tmp_path / "pack").values())) < 1.05 * sum(
        path.stat().st_size for path in large_photo_directory.glob("*/*")
    )


def test_missing_c_extension_warns(large_photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("fastload.image.native.IS_COMPILED", False)
    with pytest.warns(UserWarning, match="C compiler"):
        pack(large_photo_directory, tmp_path / "pack")
    assert_same(
        list(PackedImageFolder(tmp_path / "pack", np.asarray)),
        list(ImageFolder(large_photo_directory, np.asarray)),
    )


def test_max_side_downscales_only_larger_images(large_photo_directory, tmp_path):
    pack(large_photo_directory, tmp_path / "pack", max_side=300)
    for (actual, _), (expected, _) in zip(
        PackedImageFolder(tmp_path / "pack"), ImageFolder(large_photo_directory), strict=True
    ):
        assert max(actual.size) == 300 if max(expected.size) > 300 else actual.tobytes() == expected.tobytes()


def test_a_subset_keeps_its_order_and_classes(photo_directory, tmp_path):
    source = Subset(ImageFolder(photo_directory, np.asarray), [17, 2, 3])
    pack(source, tmp_path / "pack", shuffle=False)
    dataset = PackedImageFolder(tmp_path / "pack", np.asarray)
    assert_same(list(dataset), list(source))
    assert dataset.classes == source.dataset.classes
    assert sorted(range(3), key=dataset.byte_ranges) == [0, 1, 2]


@pytest.mark.parametrize("format", DATASET_CLASSES)
def test_corrupt_image_raises_unless_skip_bad(photo_directory, tmp_path, format):
    source = shutil.copytree(photo_directory, tmp_path / "source")
    corrupt_path = source / "class1/0004.JPEG"
    os.truncate(corrupt_path, 900)
    with pytest.raises(ValueError, match=f"{corrupt_path} cannot be read.*--skip-bad"):
        pack(source, tmp_path / "pack", format=format)
    assert os.listdir(tmp_path) == ["source"]
    with pytest.warns(UserWarning, match=str(corrupt_path)):
        assert list(pack(source, tmp_path / "pack", format=format, skip_bad=True)) == [str(corrupt_path)]
    corrupt_path.unlink()
    assert_same(
        list(DATASET_CLASSES[format](tmp_path / "pack", np.asarray)), list(ImageFolder(source, np.asarray))
    )


def test_overwrite_is_required_and_replaces_only_a_pack(photo_directory, large_photo_directory, tmp_path):
    pack(large_photo_directory, tmp_path / "pack", format="lmdb")
    with pytest.raises(FileExistsError, match="--overwrite"):
        pack(photo_directory, tmp_path / "pack")
    pack(photo_directory, tmp_path / "pack", overwrite=True)
    assert len(PackedImageFolder(tmp_path / "pack")) == 18 and len(read_files(tmp_path / "pack")) == 2
    with pytest.raises(FileExistsError, match="not part of a pack"):
        pack(photo_directory, tmp_path, overwrite=True)


@pytest.mark.parametrize("format", DATASET_CLASSES)
def test_kill_at_any_step_leaves_a_valid_pack(photo_directory, tmp_path, format):
    def pack_until_killed(step):
        calls = iter(range(step))

        def wrap_with_kill(call):
            return lambda *a, **k: call(*a, **k) if next(calls, None) is not None else os.kill(os.getpid(), 9)

        for name in ("fsync", "rename", "replace", "unlink"):
            setattr(os, name, wrap_with_kill(getattr(os, name)))
        pack(photo_directory, tmp_path / "pack", format=format, overwrite=True)

    lengths = []
    for step in range(50):
        pack(Subset(ImageFolder(photo_directory), [0, 1]), tmp_path / "pack", format=format, overwrite=True)
        exit_code = run_in_subprocess(lambda step=step: pack_until_killed(step))
        lengths.append(len(list(DATASET_CLASSES[format](tmp_path / "pack"))))
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0 and lengths == sorted(lengths) and set(lengths) == {2, 18}


@pytest.mark.parametrize("format", DATASET_CLASSES)
def test_full_disk_preserves_the_previous_pack(photo_directory, large_photo_directory, tmp_path, format):
    def pack_with_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        pack(large_photo_directory, tmp_path / "pack", format=format, overwrite=True)

    pack(photo_directory, tmp_path / "pack", format=format)
    before = read_files(tmp_path / "pack")
    assert run_in_subprocess(pack_with_file_size_limit) == 2
    assert read_files(tmp_path / "pack") == before and os.listdir(tmp_path) == ["pack"]


@pytest.mark.parametrize("arguments", [{"format": "tar"}, {"quality": 101}, {"max_side": 0}, {"workers": 0}])
def test_invalid_arguments_are_rejected(photo_directory, tmp_path, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        pack(photo_directory, tmp_path / "pack", **arguments)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("options", [{"max_side": 20}, {"quality": 50}])
def test_reencoding_preserves_orientation_and_icc_profile(tmp_path, format, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode_image(create_image(20, 40), format, exif=exif, icc_profile=b"profile")
    pack(write_image_folder(tmp_path / "data", [file]), tmp_path / "pack", **options)
    image, _ = PackedImageFolder(tmp_path / "pack", ImageOps.exif_transpose)[0]
    assert image.height == 2 * image.width and image.info["icc_profile"] == b"profile"


def test_removed_target_transform_warns(photo_directory, tmp_path):
    with pytest.warns(UserWarning, match="target_transform"):
        pack(ImageFolder(photo_directory, target_transform=float), tmp_path / "pack")


def test_destination_can_be_a_mount_point(photo_directory, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", disk], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    try:
        (disk / "lost+found").mkdir()
        for overwrite in (False, True):
            pack(photo_directory, disk, overwrite=overwrite)
        assert len(list(PackedImageFolder(disk))) == 18 and len(os.listdir(disk)) == 3
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
