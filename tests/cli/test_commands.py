"""Tests the `pack`, `info`, `verify`, `unpack` and `bench` commands."""

import os

import numpy as np
import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from fastload import PackedImageFolder, pack
from fastload.cli.main import main
from fastload.packing.image_files import LabeledImageFiles
from tests.helpers.oracle import assert_same


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("format", ["pack", "lmdb"])
def test_pack_and_unpack_round_trip(large_photo_directory, tmp_path, capsys, format):
    assert run_command("pack", large_photo_directory, tmp_path / "pack", "--format", format) == 0
    assert run_command("info", tmp_path / "pack") == run_command("verify", tmp_path / "pack") == 0
    assert "samples: 23" in capsys.readouterr().out
    assert run_command("unpack", tmp_path / "pack", tmp_path / "out") == 0
    assert_same(
        list(ImageFolder(tmp_path / "out", np.asarray)), list(ImageFolder(large_photo_directory, np.asarray))
    )
    assert run_command("unpack", tmp_path / "pack", tmp_path / "out") == 1


def test_unpack_preserves_table_labels(photo_directory, tmp_path):
    (tmp_path / "rows.csv").write_text(
        f"{photo_directory}/class1/0001.JPEG,7\n{photo_directory}/class0/0000.JPEG,3\n"
    )
    run_command("pack", tmp_path / "rows.csv", tmp_path / "pack")
    run_command("unpack", tmp_path / "pack", tmp_path / "out")
    run_command("pack", tmp_path / "out/labels.csv", tmp_path / "again")
    assert PackedImageFolder(tmp_path / "again").targets == [7, 3]


def test_unpack_preserves_subset_labels(photo_directory, tmp_path):
    pack(Subset(ImageFolder(photo_directory), [0, 17]), tmp_path / "pack")
    run_command("unpack", tmp_path / "pack", tmp_path / "out")
    assert (tmp_path / "out/labels.csv").read_text().splitlines()[2] == "class2/0017.JPEG,2,class2"


def test_pack_rejects_destination_inside_source(photo_directory, capsys):
    assert run_command("pack", photo_directory, photo_directory / "class0/0000.JPEG", "--overwrite") == 1
    assert "outside the source" in capsys.readouterr().err


def test_verify_lists_corrupt_records(photo_directory, tmp_path, capsys):
    pack(photo_directory, tmp_path / "pack")
    with open(next(tmp_path.glob("pack/*.shard")), "r+b") as file:
        file.seek(900)
        file.write(b"oops")
    assert run_command("verify", tmp_path / "pack") == 1
    output = capsys.readouterr()
    assert "fails its checksum" in output.out and "1 of the 18 samples" in output.err


@pytest.mark.parametrize("name", ["../escaped.jpg", "{root}/escaped.jpg", "link/escaped.jpg"])
def test_unpack_rejects_paths_outside_destination(photo_directory, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(LabeledImageFiles, "get_relative_names", lambda _: [name.format(root=tmp_path)] * 18)
    pack(photo_directory, tmp_path / "pack")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path)
    assert run_command("unpack", tmp_path / "pack", tmp_path / "out", "--overwrite") == 1
    assert "outside" in capsys.readouterr().err and sorted(os.listdir(tmp_path)) == ["out", "pack"]


def test_invalid_path_prints_one_line_error(photo_directory, capsys):
    for path in (photo_directory, photo_directory / "missing", photo_directory / "class0/0000.JPEG"):
        assert run_command("info", path) == 1
        error = capsys.readouterr().err
        assert str(path) in error and error.count("\n") == 1


def test_bench_prints_throughput_and_recommendation(photo_directory, capsys):
    assert run_command("bench", photo_directory, "--rounds", 1, "--batch-size", 6, "--workers", 1) == 0
    output = capsys.readouterr().out
    assert "18 of 18 images" in output and "not cached" in output and "Recommended: FastDataLoader" in output
    assert "first epoch" in output and "later epochs" in output
