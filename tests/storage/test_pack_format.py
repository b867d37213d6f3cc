"""A corrupt pack raises a clear error, and never returns wrong pixels."""

import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastload import PackedImageFolder, pack
from fastload.storage.formats import index as index_format
from fastload.storage.formats import pack as pack_format
from tests.helpers.oracle import assert_same, limit_examples


@pytest.fixture(scope="module")
def original_pack(photo_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "pack"
    pack(photo_directory, path)
    return path


@pytest.fixture
def pack_copy(original_pack, tmp_path):
    return shutil.copytree(original_pack, tmp_path / "copy")


def get_shard_path(path):
    return next(path.glob("*.shard"))


def read_pack_contents(path):
    dataset = PackedImageFolder(path, np.asarray)
    return (
        list(dataset),
        dataset.targets,
        dataset.classes,
        list(dataset.samples),
        dataset._store.get_stored_order(),
    )


@limit_examples(400)
@given(st.booleans(), st.booleans(), st.floats(0, 1, exclude_max=True), st.integers(0, 8))
def test_any_bit_flip_or_truncation_raises(
    original_pack, tmp_path_factory, in_index, is_large, offset_fraction, bit
):
    path = shutil.copytree(original_pack, tmp_path_factory.getbasetemp() / "mutant", dirs_exist_ok=True)
    file = path / "index" if in_index else get_shard_path(path)
    data = bytearray(file.read_bytes())
    offset = int(offset_fraction * len(data))
    data[offset:] = [] if bit == 8 else [data[offset] ^ 1 << bit, *data[offset + 1 :]]
    file.write_bytes(data)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=str(path)):
        patch.setattr(index_format, "_MAX_EAGER_VERIFY_BYTES", 0 if is_large else 1 << 30)
        read_pack_contents(path)


def test_corrupt_record_raises_and_other_records_are_readable(pack_copy):
    _, offset, _ = PackedImageFolder(pack_copy).byte_ranges(4)[0]
    with open(get_shard_path(pack_copy), "r+b") as file:
        file.seek(offset + 700)
        file.write(b"oops")
    dataset = PackedImageFolder(pack_copy)
    assert dataset[3][1] == 0
    with pytest.raises(ValueError, match=rf"Sample 4 \(class0/0012.JPEG\) in {get_shard_path(pack_copy)}"):
        dataset[4]


def test_missing_shard_raises(pack_copy):
    shard_path = get_shard_path(pack_copy)
    shard_path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard_path} is missing"):
        PackedImageFolder(pack_copy)


def test_newer_format_version_raises(pack_copy):
    data = bytearray((pack_copy / "index").read_bytes())
    struct.pack_into("<I", data, 8, 3)
    (pack_copy / "index").write_bytes(data)
    with pytest.raises(ValueError, match="format version 3, and this fastload reads up to 2"):
        PackedImageFolder(pack_copy)


def test_non_pack_path_raises(photo_directory):
    for path in (photo_directory, photo_directory / "class0/0000.JPEG"):
        with pytest.raises(ValueError, match="is not a fastload pack"):
            PackedImageFolder(path)


def test_multiple_shards_match_single_shard(original_pack, photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("fastload.packing.external_sort._BUCKET_BYTES", 5000)
    monkeypatch.setattr(pack_format, "_TARGET_SHARD_BYTES", 5000)
    monkeypatch.setattr("fastload.storage.sources.byte_ranges._MAX_OPEN_FILES", 2)
    pack(photo_directory, tmp_path / "pack")
    assert len(list(tmp_path.glob("pack/*.shard"))) > 4
    assert_same(read_pack_contents(tmp_path / "pack"), read_pack_contents(original_pack))
