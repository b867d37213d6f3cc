"""ImageFolders at URLs, compared with the same directory on a local disk."""

import os
import pickle
import threading
import zipfile

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets

import fastload
from fastload import FastDataLoader
from fastload.storage.sources.index_pages import parse_index_page
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS
from tests.helpers.oracle import assert_same, get_counters, run_epochs, seed_all
from tests.helpers.sample_data import create_image, encode_image
from tests.storage.remote.loading import CROP_TRANSFORM, load_epochs
from tests.storage.remote.s3_responses import KEYS_PER_PAGE


@pytest.mark.parametrize("store", ["s3", "plain"], indirect=True)
@pytest.mark.parametrize(
    ("loader_class", "workers"), [(FastDataLoader, 0), (FastDataLoader, 2), (DataLoader, 1)]
)
def test_batches_match_local_copy_and_each_file_is_fetched_once(
    store, large_photo_directory, loader_class, workers
):
    store.upload_directory(large_photo_directory)
    expected = load_epochs(
        datasets.ImageFolder(large_photo_directory, CROP_TRANSFORM), 2, DataLoader, num_workers=workers
    )
    assert_same(
        load_epochs(store.open_image_folder(CROP_TRANSFORM), 2, loader_class, num_workers=workers), expected
    )
    assert len(store.proxy.get_response_sizes(".JPEG")) == 23


@pytest.mark.parametrize("store", ["s3", "plain"], indirect=True)
def test_listing_matches_local_copy(store, tmp_path):
    names = [
        "a b/é #1?.jpg",
        "a b/deep/x+y%20.PNG",
        "a b/notes.txt",
        "a-c/1.jpg",
        "std::x/a::b.png",
        "potter's wheel/http tom&jerry 12:30.jpg",
        "https/http.jpg",
        "a-c/._1.jpg",
        ".git/x.jpg",
    ]
    for number, name in enumerate(names):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(encode_image(create_image(8, 8, number)))
    url = store.upload_directory(tmp_path / "data")
    if store.server_type == "s3":
        store.put_object("data/a-c/", b"")  # a directory marker, as the S3 console creates
    with pytest.warns(UserWarning, match="Skipped 2 hidden"):
        remote, local = store.open_image_folder(), fastload.ImageFolder(tmp_path / "data")
    assert remote.class_to_idx == local.class_to_idx and remote.root == url
    assert remote.samples == [(path.replace(str(local.root), url), label) for path, label in local.samples]
    assert_same(list(pickle.loads(pickle.dumps(remote))), list(local))


def test_index_page_links_resolve_as_in_browser():
    page = """
        <a href="?C=N;O=D">Name</a> <a href="../">Up</a> <a href="./">Here</a> <a href="#top">Top</a>
        <A HREF="it's/">it's/</A> <a href='./12:30.png'>x</a> <a href=bare.png>x
        <a href="a&amp;b.png?get">x</a>
        <a href="/my%20set/whole.png">x</a> <a href="https://host/my set/sub/">x</a> <a href="told">told/</a>
        <a href="http://other/my%20set/far.png">x</a> <a href="sub/deep.png">x</a> <a href="a%2Fb.png">x</a>
        <!-- <a href="gone.png">x</a> --> <a href="http://[your-host]/x">x</a> <a href="%FF.png">x
    """
    files = dict.fromkeys(["12:30.png", "bare.png", "a&b.png", "whole.png", "\udcff.png"], False)
    assert parse_index_page(page, "http://host/my%20set/") == {
        **files,
        "it's": True,
        "sub": True,
        "told": True,
    }


def test_keys_with_empty_components_are_normalized(store, tmp_path):
    keys = ["cat/2.png", "cat//1.png", "/cat/3.png", "//owl///deep/1.png", "dog/./1.png", "dog/why?.png"]
    for number, key in enumerate(keys):
        (path := tmp_path / "data" / key.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_image(create_image(8, 8, number)))
        store.put_object(f"what?/{key}", path.read_bytes())
    store.put_object("what?/cat", b"")  # a directory marker, as some tools create
    remote = fastload.ImageFolder(url := f"{store.url}/what?", storage_options=store.storage_options)
    local = fastload.ImageFolder(tmp_path / "data")
    assert remote.samples == [(path.replace(str(local.root), url), label) for path, label in local.samples]
    assert_same(list(pickle.loads(pickle.dumps(remote))), list(local))
    store.put_object("what?/cat//2.png", b"collides with cat/2.png")
    with pytest.raises(ValueError, match=r"'cat//2\.png' in .* Rename or delete"):
        fastload.ImageFolder(url, storage_options=store.storage_options)


@pytest.mark.parametrize("store", ["plain"], indirect=True)
def test_http_file_gets_one_head_request_per_dataset(store, servers):
    store.put_object("data/a/1.bmp", encode_image(Image.new("RGB", (8, 8), "red"), "BMP"))
    dataset = store.open_image_folder(np.array)
    store.proxy.requests.clear()
    load_epochs(dataset, num_workers=1)
    load_epochs(dataset, num_workers=1)
    assert [request.method for request in store.proxy.requests] == ["HEAD", "GET"]
    store.put_object("data/a/1.bmp", encode_image(Image.new("RGB", (8, 8), "blue"), "BMP"))
    os.utime(servers.directory / store.name / "data/a/1.bmp", (0, 0))
    assert store.open_image_folder()[0][0].getpixel((0, 0)) == (0, 0, 255)


def test_reopened_archive_is_listed_again(tmp_path):
    for classes in (["cat"], ["cat", "owl"]):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name in classes:
                archive.writestr(f"train/{name}/1.jpg", encode_image(create_image(8, 8)))
        assert fastload.ImageFolder(f"zip://train::file://{tmp_path}/all.zip").classes == classes


def test_listing_follows_pagination(store):
    for number in range(KEYS_PER_PAGE + 5):
        store.put_object(f"data/a/{number}.jpg", b"")
    assert len(store.open_image_folder()) == KEYS_PER_PAGE + 5
    assert any("continuation-token" in request.target for request in store.proxy.requests)


def test_batch_files_are_fetched_concurrently(store, photo_directory):
    store.upload_directory(photo_directory)
    barrier = threading.Barrier(9, timeout=LONG_TIMEOUT_SECONDS)
    loader = FastDataLoader(store.open_image_folder(CROP_TRANSFORM), 9)
    store.proxy.select_fault = lambda *_: (barrier.wait() and None) or None
    list(loader)
    assert not barrier.broken and get_counters(loader)["reads_preloaded"] == 18
    assert get_counters(loader)["images_shortcut"] == 18


def test_block_shuffle_with_budget_matches_local_copy(store, photo_directory):
    store.upload_directory(photo_directory)
    options = {"block_shuffle": True, "readahead_bytes": 30_000, "batch_size": 1}
    assert_same(
        load_epochs(store.open_image_folder(CROP_TRANSFORM), **options),
        load_epochs(fastload.ImageFolder(photo_directory, CROP_TRANSFORM), **options),
    )


def test_subclass_with_custom_loader_is_prefetched(store, photo_directory):
    class IndexedImageFolder(fastload.ImageFolder):
        def __getitem__(self, index):
            return CROP_TRANSFORM(self.loader(self.samples[index][0])), index

    url = store.upload_directory(photo_directory)
    seed_all(0)
    loader = FastDataLoader(
        IndexedImageFolder(url, loader=datasets.folder.pil_loader, storage_options=store.storage_options),
        8,
        True,
    )
    assert_same(run_epochs(loader, 1), load_epochs(IndexedImageFolder(photo_directory)))
    assert get_counters(loader)["reads_preloaded"] == 18


@pytest.mark.parametrize("size", [(8, 8), (9, 9), (7, 7)], ids=["as large", "larger", "smaller"])
def test_replaced_file_is_detected(store, size):
    store.put_object("data/a/1.bmp", encode_image(Image.new("RGB", (8, 8), "red"), "BMP"))
    store.put_object("data/a/2.bmp", encode_image(Image.new("RGB", (8, 8), "red"), "BMP"))
    old_dataset = store.open_image_folder(np.asarray)
    old_dataset[0]
    new_image = Image.new("RGB", size, "blue")
    for name in "12":
        store.put_object(f"data/a/{name}.bmp", encode_image(new_image, "BMP"))
    assert_same([old_dataset[1][0], store.open_image_folder(np.asarray)[0][0]], [np.asarray(new_image)] * 2)


@pytest.mark.parametrize("options", [{}, {"config_kwargs": {}}], ids=["direct requests", "through s3fs"])
def test_restored_file_is_not_read_from_stale_cache(store, options):
    red, blue = (encode_image(Image.new("RGB", (8, 8), color), "BMP") for color in ("red", "blue"))
    store.storage_options.update(options)
    store.put_object("data/a/1.bmp", red)
    old_dataset = store.open_image_folder()
    store.put_object("data/a/1.bmp", blue)
    old_dataset[0]
    store.put_object("data/a/1.bmp", red)
    assert store.open_image_folder()[0][0].getpixel((0, 0)) == (255, 0, 0)
    store.open_image_folder()[0]
    assert len(store.proxy.get_response_sizes(".bmp")) == 2


def test_corrupt_cache_entries_are_refetched(store, photo_directory, disk_cache_directory):
    store.upload_directory(photo_directory)
    samples = list(store.open_image_folder())
    for path in disk_cache_directory.glob("*/" + "?" * 32):
        path.write_bytes(path.read_bytes()[:700] + b"oops" + path.read_bytes()[704:])
    assert_same(list(store.open_image_folder()), samples)
    assert len(store.proxy.get_response_sizes(".JPEG")) == 36


def test_corrupt_or_missing_file_is_named_and_can_be_replaced(store, photo_directory):
    url = store.upload_directory(photo_directory)
    store.put_object("data/class0/0000.JPEG", b"no image")
    dataset = store.open_image_folder(CROP_TRANSFORM)
    store.client.delete_object(Bucket=store.name, Key="data/class0/0003.JPEG")
    for index, name in enumerate(["0000", "0003"]):
        with pytest.raises(OSError, match=f"{url}/class0/{name}.JPEG"):
            list(FastDataLoader(dataset, 4, sampler=[index, 5]))
    assert len(list(FastDataLoader(dataset, 6, on_error="replace"))) == 3


def test_missing_directory_raises(store):
    with pytest.raises(FileNotFoundError, match=f"{store.url}/data"):
        store.open_image_folder()
