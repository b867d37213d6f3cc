"""Every file of a tree is packed or reported as skipped, whatever the container format."""

import re
import shutil

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from fastload import PackedImageFolder, pack
from tests.helpers.oracle import assert_same, limit_examples
from tests.packing.source_writers import (
    encode_tar,
    encode_unique_image,
    pack_and_read,
    write_directory,
    write_tar,
    write_zip,
)

CLASSES = ["cat", "dog", "St. Bernard", "été", "a*b", "x::y", "it's", "100%", "[new]", "a?b", "#1", "猫"]
STEMS = ["{n}", "cat.{n}", "2021.03.{n:02}", "{n}_jpg.rf.a{n}f", "a b ({n})", "*{n}", "v1.2::{n}", "é{n}"]
EXTRA_FILE_NAMES = ["README.txt", "LICENSE", "meta.json", ".DS_Store", "._0.png", "notes.v2.md", "old.zip"]


def count_skipped_files(messages):
    return sum(int(match[1]) for message in messages if (match := re.match(r"Skipped (\d+) file", message)))


def iter_source_formats(files, root, random):
    """Yields `files` as a directory, a zip, tars in two orders, two concatenated tars, and a URL."""
    shuffled = dict(random.sample(sorted(files.items()), len(files)))
    yield write_directory(root / "folder", files)
    yield write_zip(root / "tree.zip", shuffled)
    yield write_tar(root / "sorted.tar", dict(sorted(files.items())))
    yield write_tar(root / "mixed.tar.gz", {f"./{name}": data for name, data in shuffled.items()})
    halves = [dict(list(shuffled.items())[start::2]) for start in (0, 1)]
    (root / "joined.tar").write_bytes(b"".join(map(encode_tar, halves)))
    yield root / "joined.tar"
    store = fsspec.filesystem("memory")
    for name, data in files.items():
        store.pipe_file(f"/{root.name}/{name}", data)
    yield f"memory://{root.name}"


@st.composite
def generate_class_trees(draw):
    """Generates all the files, and the subset that ImageFolder reads."""
    classes = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True))
    images = {}
    for name in classes:
        stem, subdirectory = draw(st.sampled_from(STEMS)), draw(st.sampled_from(["", "", "more/", "a.b/"]))
        for n in range(draw(st.integers(3, 6))):
            extension = draw(st.sampled_from(["png", "PNG", "bmp"]))
            images[f"{name}/{subdirectory * (n % 2)}{stem.format(n=n)}.{extension}"] = encode_unique_image(
                len(images)
            )
    prefixes = st.sampled_from(["", *(f"{name}/" for name in classes)])
    extra_files = draw(
        st.lists(st.tuples(prefixes, st.sampled_from(EXTRA_FILE_NAMES)).map("".join), max_size=4)
    )
    extra_files += draw(st.lists(st.sampled_from(["preview.png", "backup.tar"])))
    return {**images, **dict.fromkeys(extra_files, encode_unique_image(999))}, images


@limit_examples(25)
@given(generate_class_trees(), st.randoms(use_true_random=False))
def test_class_directories_in_every_container_format(tmp_path_factory, tree, random):
    (files, images), root = tree, tmp_path_factory.mktemp("tree")
    expected = ImageFolder(write_directory(root / "clean", images))
    for source in iter_source_formats(files, root, random):
        samples, messages = pack_and_read(source, root / "pack")
        assert_same([(image.convert("RGB"), label) for image, label in samples], list(expected))
        assert PackedImageFolder(root / "pack").class_to_idx == expected.class_to_idx
        assert len(samples) + count_skipped_files(messages) == len(files)


@st.composite
def generate_grouped_trees(draw):
    """Generates the files, and the expected sample keys."""
    stem, directory = draw(st.sampled_from(STEMS)), draw(st.sampled_from(["", "part.1/"]))
    keys = sorted(directory + stem.format(n=n) for n in range(draw(st.integers(4, 9))))
    files = {f"{key}.png": encode_unique_image(n) for n, key in enumerate(keys)} | {
        f"{key}.txt": key.encode() for key in keys
    }
    extra_files = draw(
        st.lists(st.sampled_from(["README.txt", "LICENSE", ".DS_Store", "._0.png"]), max_size=3)
    )
    return files | dict.fromkeys(extra_files, b"stray"), keys


@limit_examples(15)
@given(generate_grouped_trees(), st.randoms(use_true_random=False))
def test_paired_files_in_every_container_format(tmp_path_factory, tree, random):
    (files, keys), root = tree, tmp_path_factory.mktemp("tree")
    for source in iter_source_formats(files, root, random):
        samples, messages = pack_and_read(source, root / "pack")
        actual = [(sample["__key__"], sample["txt"], sample["png"].getpixel((0, 0))[0]) for sample in samples]
        assert sorted(actual) == [(key, key, n) for n, key in enumerate(keys)]
        assert 2 * len(samples) + count_skipped_files(messages) == len(files)


def create_paired_files(keys):
    return {
        f"{key}.{field}": data
        for key in keys
        for field, data in (("png", encode_unique_image(1)), ("cls", b"1"))
    }


@pytest.mark.parametrize("write_source", [write_directory, write_zip, write_tar])
def test_shards_with_a_preview_image(tmp_path, write_source):
    files = {
        f"{shard}.tar": encode_tar(create_paired_files(f"{shard}{n}" for n in range(4))) for shard in "ab"
    }
    source = write_source(tmp_path / "source", {**files, "preview.png": encode_unique_image(0)})
    samples, (message,) = pack_and_read(source, tmp_path / "pack")
    assert len(samples) == 8 and "'preview.png'" in message and "--kind images" in message
    samples, (message,) = pack_and_read(source, tmp_path / "pack", kind="images")
    assert len(samples) == 1 and "Skipped 2 files" in message and "--kind shards" in message


def test_backup_tar_is_not_detected_as_a_shard(tmp_path):
    images = {f"{n}.png": encode_unique_image(n) for n in range(5)}
    source = write_directory(tmp_path / "flat", {**images, "backup.tar": encode_tar(images)})
    samples, (message,) = pack_and_read(source, tmp_path / "pack")
    assert [label for _, label in samples] == [0] * 5 and "'backup.tar'" in message


@pytest.mark.parametrize(
    ("write_source", "kind", "other_kind"),
    [(write_directory, "images", "shards"), (write_tar, "shards", "images")],
)
def test_ambiguous_layout_warning_names_the_other_kind(tmp_path, write_source, kind, other_kind):
    source = write_source(
        tmp_path / "source", create_paired_files(f"{name}/{n}" for name in ("cat", "dog") for n in range(3))
    )
    types = {"images": tuple, "shards": dict}
    samples, messages = pack_and_read(source, tmp_path / "pack")
    assert [type(sample) for sample in samples] == [
        types[kind]
    ] * 6 and f"pass --kind {other_kind}" in messages[0]
    samples, messages = pack_and_read(source, tmp_path / "pack", kind=other_kind)
    assert [type(sample) for sample in samples] == [types[other_kind]] * 6 and "--kind" not in "".join(
        messages
    )


@pytest.mark.parametrize(
    "fields", [["0.png", "1.png", "2.png", "cls"], ["left.png", "right.png"], ["0.png", "1.png"]]
)
def test_dotted_fields_are_grouped_consistently_across_shards(tmp_path, fields):
    shards = [
        write_tar(
            tmp_path / f"{number}.tar",
            {
                f"{key}.{field}": b"1" if field == "cls" else encode_unique_image(1)
                for key in keys
                for field in fields
            },
        )
        for number, keys in enumerate(["abc", "d"])
    ]
    samples, messages = pack_and_read(shards, tmp_path / "pack")
    assert [list(sample) for sample in samples] == [["__key__", *fields]] * 4 and not messages


def test_serial_numbers_after_a_dot_are_not_fields(tmp_path):
    shard = write_tar(
        tmp_path / "a.tar",
        {f"{name}.{n}.png": encode_unique_image(n) for name in ("cat", "dog") for n in range(9)},
    )
    samples, messages = pack_and_read([shard], tmp_path / "pack")
    assert len(samples) == 18 and "'cat.0'" in messages[-1]


def test_unpaired_file_is_packed_with_a_warning(tmp_path):
    samples, (message,) = pack_and_read(
        write_tar(tmp_path / "a.tar", create_paired_files("abc") | {"d.cls": b"2"}), tmp_path / "pack"
    )
    assert samples[-1] == {"__key__": "d", "cls": 2} and "'a.tar/d.cls'" in message


def test_parent_of_the_dataset_root_warns(photo_directory, tmp_path):
    shutil.copytree(photo_directory, tmp_path / "download/train")
    with pytest.warns(
        UserWarning, match="one class, 'train'. If its subdirectories are the classes, pack .*/train"
    ):
        pack(tmp_path / "download", tmp_path / "pack")


@pytest.mark.parametrize(
    ("files", "options", "error", "message"),
    [
        ({"cat/1.gif": b""}, {}, FileNotFoundError, r"no image.*'cat/1\.gif'.*--kind shards"),
        ({"train/0.tar": b"", "val/0.tar": b""}, {}, ValueError, "several directories, 'train', 'val'"),
        ({"a.png": b""}, {"kind": "table"}, ValueError, "Pass the table file"),
        ({"a.png": b""}, {"kind": "folder"}, ValueError, "kind must be one of"),
        ({"a.png": b""}, {"encoding": "japanese"}, ValueError, "not a known encoding"),
        (
            create_paired_files("ab"),
            {"classes": ["a"], "kind": "shards"},
            ValueError,
            "only to labeled image files",
        ),
    ],
)
def test_error_message_names_the_cause(tmp_path, files, options, error, message):
    with pytest.raises(error, match=message):
        pack(write_directory(tmp_path / "source", files), tmp_path / "pack", **options)


@pytest.mark.parametrize("infix", ["{n:04}", "{key}{n}f"])
def test_frames_are_grouped_with_their_json_file(tmp_path, infix):
    fields = {key: ["json", *(f"{infix.format(key=key, n=n)}.bin" for n in range(20))] for key in "abcd"}
    shards = [
        write_tar(tmp_path / f"{keys}.tar", {f"{key}.{field}": b"1" for key in keys for field in fields[key]})
        for keys in ("a", "bcd")
    ]
    for source, keys in [(shards, "abcd"), (shards[1], "bcd")]:
        samples, messages = pack_and_read(source, tmp_path / "pack")
        assert [list(sample)[1:] for sample in samples] == [fields[key] for key in keys] and not messages


def test_text_file_in_each_class_directory_does_not_merge_its_images(tmp_path):
    fields = ["txt", *(f"{n}.png" for n in range(6))]
    files = {
        f"{name}/{name}.{field}": encode_unique_image(1) for name in ("ant", "bee", "cat") for field in fields
    }
    assert len(pack_and_read(write_tar(tmp_path / "a.tar", files), tmp_path / "pack")[0]) == 18


def test_image_named_like_a_license_is_packed(tmp_path):
    shard = write_tar(
        tmp_path / "a.tar", create_paired_files("abc") | {"license-plate.png": encode_unique_image(2)}
    )
    assert pack_and_read(shard, tmp_path / "pack")[0][-1]["__key__"] == "license-plate"


def create_class_files(*names):
    return {f"{name}/{n}.png": encode_unique_image(n) for name in names for n in range(2)}


@pytest.mark.parametrize(
    ("write_source", "files", "advice"),
    [
        (
            write_directory,
            create_class_files("seg_pred", "seg_test", "seg_train"),
            "such as .*source/seg_test",
        ),
        (
            write_zip,
            create_class_files("data/test", "data/train"),
            "extract the archive and .* such as data/test",
        ),
        (
            write_directory,
            create_class_files("test", "train") | {"sample.csv": b"", "train.csv": b""},
            "labels in train.csv",
        ),
        (
            write_directory,
            create_class_files("images") | {"val_annotations.txt": b""},
            "one class.*val_annotations",
        ),
    ],
)
def test_non_class_directories_warn_with_advice(tmp_path, write_source, files, advice):
    assert re.search(
        advice, pack_and_read(write_source(tmp_path / "source", files), tmp_path / "pack")[1][-1]
    )


def test_class_names_ending_in_train_are_not_splits(tmp_path):
    source = write_directory(tmp_path / "source", create_class_files("bullet_train", "freight_train"))
    assert not pack_and_read(source, tmp_path / "pack")[1]


def test_annotations_in_a_separate_directory(tmp_path):
    source = write_directory(
        tmp_path / "source", create_class_files("images") | {"labels/0.txt": b"", "labels/1.txt": b""}
    )
    with pytest.raises(FileNotFoundError, match=r"labels/0\.txt.*pack a Dataset"):
        pack(source, tmp_path / "pack")
    assert "share a key with no other file" in pack_and_read(source, tmp_path / "pack", kind="shards")[1][0]


def test_max_side_error_for_grouped_files_suggests_kind_images(tmp_path):
    source = write_directory(tmp_path / "source", create_paired_files("abc"))
    with pytest.raises(ValueError, match="--kind images"):
        pack_and_read(source, tmp_path / "pack", max_side=1)
    assert len(pack_and_read(source, tmp_path / "pack", max_side=1, kind="images")[0]) == 3
