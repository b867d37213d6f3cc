"""Tests for zip and tar sources, and for shard patterns."""

import bz2
import functools
import gzip
import http.server
import os
import subprocess
import threading
import zipfile

import fsspec
import psutil
import pytest
from torchvision.datasets import ImageFolder

from fastload import PackedImageFolder, pack
from fastload.storage.sources.object_store import ObjectStore
from tests.helpers.oracle import assert_same
from tests.packing.source_writers import (
    encode_tar,
    encode_unique_image,
    pack_and_read,
    write_directory,
    write_tar,
    write_zip,
)

IMAGE_FILES = {
    f"{name}/{n}.png": encode_unique_image(10 * label + n)
    for label, name in enumerate(["cat", "dog"])
    for n in range(3)
}


def create_tar(directory):
    subprocess.run(["tar", "-czf", f"{directory}.tgz", "-C", directory.parent, directory.name], check=True)
    return f"{directory}.tgz"


def create_zip_with_links(directory):
    """Writes a zip that preserves symlinks, as `zip -y` does."""
    with zipfile.ZipFile(f"{directory}.zip", "w") as archive:
        for path in directory.rglob("*"):
            if path.is_symlink():
                (info := zipfile.ZipInfo(str(path.relative_to(directory)))).external_attr = 0o120777 << 16
                archive.writestr(info, os.readlink(path))
            else:
                archive.write(path, path.relative_to(directory))
    return f"{directory}.zip"


@pytest.mark.parametrize("create_archive_fn", [create_tar, create_zip_with_links])
def test_links_resolve_as_on_a_file_system(tmp_path, create_archive_fn):
    root = write_directory(
        tmp_path / "data",
        {**IMAGE_FILES, "cat/young/9.png": encode_unique_image(9), ".blobs/ab12": encode_unique_image(77)},
    )
    (root / "bee").symlink_to("cat/young")
    (root / "ant").symlink_to("bee/")
    (root / "dog/8.png").symlink_to("../.blobs/ab12")
    os.link(root / "cat/0.png", root / "dog/7.png")
    expected = [(image, label - 1) for image, label in ImageFolder(root, allow_empty=True)]
    (root / "eel").symlink_to("/mnt/eel")
    (root / "cat/up").symlink_to("..")
    _, messages = pack_and_read(create_archive_fn(root), tmp_path / "pack")
    assert_same(list(PackedImageFolder(tmp_path / "pack")), expected)
    assert any("links" in message and "cat/up" in message and "eel" in message for message in messages)


def test_link_outside_the_archive_is_unreadable(tmp_path):
    (write_directory(tmp_path / "data", IMAGE_FILES) / "cat/9.png").symlink_to("/mnt/9.png")
    with pytest.raises(ValueError, match=r"link to /mnt/9\.png"):
        pack(create_tar(tmp_path / "data"), tmp_path / "pack")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_later_member_overwrites_earlier_in_concatenated_tars(tmp_path, compress):
    parts = [IMAGE_FILES, {"cat/0.png": encode_unique_image(99), "eel/0.png": encode_unique_image(98)}]
    (tmp_path / "a.tar").write_bytes(b"".join(compress(encode_tar(part)) for part in parts))
    samples, (message,) = pack_and_read(tmp_path / "a.tar", tmp_path / "pack")
    assert [image.getpixel((0, 0))[0] for image, _ in samples] == [99, 1, 2, 10, 11, 12, 98]
    assert "replaced" in message and "'cat/0.png'" in message


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_data_after_the_end_marker_warns(tmp_path, mode):
    (tmp_path / "a.tar").write_bytes(encode_tar(IMAGE_FILES, mode) + b"signature" * 99)
    samples, (message,) = pack_and_read(tmp_path / "a.tar", tmp_path / "pack")
    assert len(samples) == 6 and "after the end marker" in message


@pytest.mark.parametrize(
    ("mode", "offset"), [("w:gz", -6), ("w:bz2", -3), ("w:xz", -30), ("w", 2 * 1024 + 5)]
)
def test_checksum_mismatch_is_rejected(tmp_path, mode, offset):
    data = bytearray(encode_tar(IMAGE_FILES, mode))
    data[offset] ^= 0x10
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(ValueError, match="truncated or damaged"):
        pack(tmp_path / "a.tar", tmp_path / "pack", skip_bad=True)


def test_unordered_compressed_shard_is_not_decompressed_per_sample(tmp_path):
    files = {f"{n:03}.{field}": os.urandom(10_000) for field in ("bin", "raw") for n in range(100)}
    # Warm up first, since lazy imports also count as reads.
    pack_and_read([write_tar(tmp_path / "warm.tar", {"a.bin": b""})], tmp_path / "pack")
    shard, initial_read_bytes = (
        write_tar(tmp_path / "a.tar.gz", files),
        psutil.Process().io_counters().read_chars,
    )
    samples, _ = pack_and_read([shard], tmp_path / "pack")
    assert psutil.Process().io_counters().read_chars - initial_read_bytes < 12 * shard.stat().st_size
    assert [sample["raw"] for sample in samples] == list(files.values())[100:]


def write_windows_zip(path, names, encoding):
    """Writes a zip whose names are in the code page `encoding`, which zipfile cannot do itself."""
    encoded = [name.encode(encoding) for name in names]
    placeholders = [chr(65 + n) * len(name) for n, name in enumerate(encoded)]
    with zipfile.ZipFile(path, "w") as archive:
        for n, name in enumerate(placeholders):
            (info := zipfile.ZipInfo(name)).create_system = 0
            archive.writestr(info, encode_unique_image(n))
    data = path.read_bytes()
    for placeholder, name in zip(placeholders, encoded, strict=True):
        data = data.replace(placeholder.encode(), name)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [("cp932", ["ソファ", "ソース", "猫"]), ("cp437", ["café", "zèbre"]), ("utf-8", ["é", "猫"])],
)
def test_zip_names_in_a_code_page(tmp_path, encoding, classes):
    source = write_windows_zip(tmp_path / "a.zip", [f"{name}/1.png" for name in classes], encoding)
    if encoding != "utf-8":
        with pytest.raises(ValueError, match=r"file name that is not valid UTF-8.*--encoding"):
            pack(source, tmp_path / "pack")
    assert not pack_and_read(source, tmp_path / "pack", encoding=None if encoding == "utf-8" else encoding)[1]
    assert PackedImageFolder(tmp_path / "pack").classes == classes


@pytest.mark.parametrize(("name", "is_rejected"), [("cat/0.png", True), ("video.mp4", False)])
def test_deflate64_is_rejected_only_for_packed_files(tmp_path, name, is_rejected):
    with zipfile.ZipFile(write_zip(tmp_path / "a.zip", IMAGE_FILES | {"video.mp4": b""}), "a") as archive:
        archive.getinfo(name).compress_type = 9
        archive.comment = b"so that the directory is written again"
    if is_rejected:
        with pytest.raises(ValueError, match=r"Deflate64.*Extract it"):
            pack(tmp_path / "a.zip", tmp_path / "pack", skip_bad=True)
    else:
        assert len(pack_and_read(tmp_path / "a.zip", tmp_path / "pack")[0]) == 6


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("{root}/[x]/a-*.tar", ["a-08", "a-09", "a-10"]),
        ("{root}/*/?-09.tar", ["a-09", "b-09"]),
        ("{root}/[x]/{{b,a}}-{{09..09}}.tar", ["b-09", "a-09"]),
        ("{root}/[x]/b-09.tar::{root}/[x]/a-{{09..10}}.tar", ["b-09", "a-09", "a-10"]),
        ("{root}/[x]/c*::1.tar", ["c*::1"]),
    ],
)
def test_shard_patterns_expand_in_order(tmp_path, pattern, keys, is_remote):
    if is_remote and "c*" in pattern:
        pattern = "{root}/[x]/c*1.tar"  # in a URL, fsspec parses :: as a protocol chain
    names = ["a-08", "a-09", "a-10", "b-09", "c*::1", ".a-hidden"]
    files = {f"[x]/{name}.tar": encode_tar({f"{name}.txt": b""}) for name in names}
    root = f"memory://{tmp_path.name}" if is_remote else write_directory(tmp_path / "shards", files)
    for name, data in files.items() if is_remote else ():
        fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/{name}", data)
    assert [
        sample["__key__"] for sample in pack_and_read(pattern.format(root=root), tmp_path / "pack")[0]
    ] == keys


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("a-{0..1}.tar", FileNotFoundError, r"no shard at .*a-1\.tar"),
        ("b-*.tar", FileNotFoundError, r"no shard at .*b-\*\.tar"),
        ("a-{3..1}.tar", ValueError, r"range \{3\.\.1\} must be in ascending order"),
        ("a-{0..99999999999}.tar", ValueError, "at most 1,000,000"),
    ],
)
def test_pattern_with_missing_shard_fails_early(tmp_path, pattern, error, message):
    write_tar(tmp_path / "a-0.tar", {"a.txt": b""})
    with pytest.raises(error, match=message):
        pack(f"{tmp_path}/{pattern}", tmp_path / "pack")


class MinimalHttpHandler(http.server.SimpleHTTPRequestHandler):
    """Ignores Range, and sends no Content-Length."""

    def send_header(self, name, value):
        if name != "Content-Length":
            super().send_header(name, value)


def test_archive_from_server_without_range_support(tmp_path):
    write_tar(tmp_path / "a.tar", IMAGE_FILES)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(MinimalHttpHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        samples, _ = pack_and_read(f"http://127.0.0.1:{server.server_port}/a.tar", tmp_path / "pack")
        server.shutdown()
    assert [label for _, label in samples] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("write_source", [write_tar, write_zip])
def test_leading_parent_components_are_stripped(tmp_path, write_source):
    source = write_source(
        tmp_path / "source", {f"../../pets/{name}": data for name, data in IMAGE_FILES.items()}
    )
    samples, messages = pack_and_read(source, tmp_path / "pack")
    assert [label for _, label in samples] == [0, 0, 0, 1, 1, 1] and not messages


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.7z", "Extract"), ("a.csv.gz", "Extract"), ("a.xlsx", "as CSV"), ("a.parquet", "a Dataset")],
)
def test_unsupported_format_is_rejected_with_advice(tmp_path, name, advice):
    (tmp_path / name).write_bytes(bytes(9))
    with pytest.raises(ValueError, match=advice):
        pack(tmp_path / name, tmp_path / "pack")


def test_bzip2_is_detected_by_signature_at_any_level(tmp_path):
    (tmp_path / "a.tbz2").write_bytes(bz2.compress(encode_tar(IMAGE_FILES), 1))
    assert len(pack_and_read(tmp_path / "a.tbz2", tmp_path / "pack")[0]) == 6


def test_pipe_command_is_rejected_without_echoing_it(tmp_path):
    with pytest.raises(ValueError, match="Pass the shard URL") as caught:
        pack("pipe:fetch --token secret a-{0..1}.tar", tmp_path / "pack")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("pattern", ["", "*.tar"])
def test_shard_whose_object_key_differs_from_its_listed_name(tmp_path, monkeypatch, pattern):
    """As in S3, where out//0.tar is listed as 0.tar in out."""
    store, original_list_directory = fsspec.filesystem("memory"), ObjectStore.list_directory
    store.pipe_file(f"/{tmp_path.name}/key", encode_tar({"a.txt": b"1"}))

    def list_with_renamed_key(object_store, name):
        object_store._key_normalizer.keys_by_name["0.tar"] = "key"
        return {"0.tar": original_list_directory(object_store, name)["key"]}

    monkeypatch.setattr(ObjectStore, "list_directory", list_with_renamed_key)
    assert pack_and_read(f"memory://{tmp_path.name}/{pattern}", tmp_path / "pack")[0][0]["txt"] == "1"
