import json
import unicodedata
import warnings

import fsspec
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fastload import PackedImageFolder, pack
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.options import PackSourceOptions
from fastload.packing.sources.class_indices import apply_class_indices
from fastload.packing.sources.table.labels import assign_class_indices
from tests.packing.table_sources import write_and_read_table

NAMES = ["zèbre", "bee, wild", "ant"]
FILES = {
    "plain": "\n".join(NAMES).encode(),
    "notepad": "# Our classes\r\nzèbre \r\nbee, wild\r\n\r\nant\r\n".encode("utf-8-sig"),
    "powershell": "\r\n".join(NAMES).encode("utf-16"),
    "pandas": pd.Series(NAMES).to_csv(index=False, header=False).encode(),
    "json": json.dumps(NAMES, indent=1).encode(),
    "class_to_idx": json.dumps({"ant": 2, "zèbre": 0, "bee, wild": 1}).encode(),
}


def renumber_labels(cells, classes, **options):
    files = apply_class_indices(
        LabeledImageFiles(cells, *assign_class_indices(cells), "."),
        PackSourceOptions(classes=classes, **options),
    )
    return files.labels, list(files.class_to_idx)


@pytest.mark.parametrize(
    "classes", [["c", "b", "a"], np.array(["c", "b", "a"]), {"a": 2, "b": 1, "c": 0}, "c, b,a"]
)
def test_split_with_a_missing_class_preserves_other_indices(classes):
    assert renumber_labels(["a", "c", "a"], classes) == ([2, 0, 2], ["c", "b", "a"])


@pytest.mark.parametrize("file_format", FILES)
def test_classes_from_a_file(tmp_path, file_format):
    (tmp_path / "classes.txt").write_bytes(FILES[file_format])
    cells = ["ant", unicodedata.normalize("NFD", "zèbre")]
    assert renumber_labels(cells, str(tmp_path / "classes.txt")) == ([2, 0], NAMES)


def test_classes_from_a_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{url}/classes", FILES["plain"])
    assert renumber_labels(["ant"], f"{url}/classes") == ([2], NAMES)
    for name in ("ant", "bee"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "1.png")
    pack(tmp_path, f"{url}/train.pack")
    assert renumber_labels(["bee"], f"{url}/train.pack") == ([1], ["ant", "bee"])


def test_the_encoding_option_does_not_apply_to_a_classes_file(tmp_path):
    (tmp_path / "classes.txt").write_text("黒\n助\n", "utf-8")
    assert renumber_labels(["助"], tmp_path / "classes.txt", encoding="cp932") == ([1], ["黒", "助"])
    (tmp_path / "classes.txt").write_text("黒\n助\n", "cp932")
    with pytest.raises(ValueError, match="save it with the encoding UTF-8"):
        renumber_labels(["助"], tmp_path / "classes.txt", encoding="cp932")


@pytest.mark.parametrize("header", [None, "label"])
def test_classes_file_with_a_header_is_rejected(tmp_path, header):
    pd.Series(NAMES, name=header).to_csv(tmp_path / "classes.csv", index=False)
    with pytest.raises(ValueError, match="could be a header"):
        renumber_labels(["ant"], tmp_path / "classes.csv")


@pytest.mark.parametrize(("format", "subpath"), [("pack", ""), ("lmdb", ""), ("lmdb", "data.mdb")])
def test_classes_from_another_pack(tmp_path, format, subpath):
    for name in ("train/ant", "train/bee", "train/cat", "val/ant", "val/cat"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "1.png")
    pack(tmp_path / "train", tmp_path / "first", format=format)
    pack(tmp_path / "val", tmp_path / "second", classes=tmp_path / "first" / subpath)
    val = PackedImageFolder(tmp_path / "second")
    assert (val.targets, val.classes) == ([0, 2], ["ant", "bee", "cat"])


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        ("1,2,3", [2, 0]),
        (range(1, 4), [2, 0]),
        (["001", "002", "003"], [2, 0]),
        ({"1": 1, "2": 2, "3": 3}, [3, 1]),
        (["ant", "bee", "cat", "dog"], [3, 1]),
        (["0", "1", "A", "B"], [3, 1]),
    ],
)
def test_integer_labels_match_names_first_and_then_indices(classes, labels):
    assert renumber_labels(["3", "1"], classes)[0] == labels


@pytest.mark.parametrize(
    ("cells", "classes", "error", "message"),
    [
        (["ant", "Bee"], ["ant", "bee"], ValueError, "lacks: 'Bee'. Its classes are 'ant', 'bee'"),
        (["0", "1"], "1,2", ValueError, "lacks: '0'"),
        (["0", "1"], ["1", "other"], ValueError, "lacks: '0'"),
        (["1", "2"], ["ant", "bee"], ValueError, "label 2, but .* from 0 to 1"),
        (["ant"], ["ant", "bee", "ant"], ValueError, "class 'ant' more than once"),
        (["ant"], {"ant": 0, "bee": 0}, ValueError, "index 0 more than once"),
        (["ant"], "ant,,bee", ValueError, "empty name"),
        (["ant"], [], ValueError, "is empty"),
        (["ant"], {"ant", "bee"}, TypeError, "ordered sequence"),
        (["ant"], {0: "ant"}, TypeError, "each name to an integer"),
        (["ant"], "nowhere.txt", FileNotFoundError, "nowhere.txt"),
    ],
)
def test_invalid_classes_are_rejected(cells, classes, error, message):
    with pytest.raises(error, match=message):
        renumber_labels(cells, classes)


def test_classes_option_suppresses_label_warnings(tmp_path):
    with warnings.catch_warnings(action="error"):
        assert write_and_read_table(tmp_path, "a.jpg,1\nb.jpg,2\nc.jpg,3\n", classes="1,2,3").labels == [
            0,
            1,
            2,
        ]
