"""Packs at URLs, against the same pack on a local disk."""

import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import fsspec
import pytest
from torch.utils.data import DataLoader, DistributedSampler, Subset

import fastload
from fastload import FastDataLoader, PackedImageFolder
from fastload.cli.main import main
from fastload.storage.sources.byte_ranges import BLOCK_BYTES
from tests.helpers.oracle import assert_same, find_cyclic_garbage_types, get_counters, run_epochs, seed_all
from tests.storage.remote.loading import CROP_TRANSFORM, load_epochs


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("store", ["s3", "ranges"], indirect=True)
@pytest.mark.parametrize(
    ("loader_class", "workers"), [(FastDataLoader, 0), (FastDataLoader, 2), (DataLoader, 2)]
)
def test_batches_match_local_copy_and_each_byte_is_fetched_once(store, large_pack, loader_class, workers):
    store.upload_directory(large_pack)
    dataset = store.open_pack(CROP_TRANSFORM)
    dataset[0]  # the event loop runs before the fork
    local = PackedImageFolder(large_pack, CROP_TRANSFORM)
    assert_same(
        load_epochs(dataset, 2, loader_class, num_workers=workers),
        load_epochs(local, 2, loader_class, num_workers=workers),
    )
    sizes = store.proxy.get_response_sizes(".shard")
    assert sum(sizes) == next(large_pack.glob("*.shard")).stat().st_size
    assert loader_class is DataLoader or (len(sizes) < 24 and max(sizes) >= 4 * BLOCK_BYTES)


def test_later_epochs_and_loaders_fetch_no_data(store, large_pack):
    store.upload_directory(large_pack)
    loader = FastDataLoader(store.open_pack(CROP_TRANSFORM), 16, True, num_workers=2)
    list(loader)
    assert loader.report().to_dict()["cache_hit_rate"] < 0.1
    store.proxy.requests.clear()
    list(loader)
    assert not store.proxy.requests
    assert "Node cache: on: hit rate 100%" in str(loader.report())
    assert get_counters(loader)["images_shortcut"] == 800
    load_epochs(store.open_pack(CROP_TRANSFORM))
    assert not store.proxy.get_response_sizes(".shard")


def test_unpickled_pack_sends_no_request(store, small_pack):
    store.upload_directory(small_pack)
    samples = list(dataset := store.open_pack())
    store.proxy.requests.clear()
    assert_same(list(pickle.loads(pickle.dumps(dataset))), samples)
    assert not store.proxy.requests


def test_forkserver_workers_match_local_copy(store, small_pack):
    store.upload_directory(small_pack)
    arguments = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    options = {**store.storage_options, "key": "a", "secret": "b"}  # the fork server has an older environment
    dataset = PackedImageFolder(f"{store.url}/data", CROP_TRANSFORM, storage_options=options)
    assert_same(
        load_epochs(dataset, **arguments),
        load_epochs(PackedImageFolder(small_pack, CROP_TRANSFORM), num_workers=1),
    )


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
@pytest.mark.parametrize("cache_fraction", [0, 0.1, 0.5, 2])
@pytest.mark.parametrize("block_shuffle", [None, False])
def test_rank_fetches_only_its_partition_with_any_cache_size(
    store, large_pack, disk_cache_directory, monkeypatch, cache_fraction, block_shuffle
):
    store.upload_directory(large_pack)
    monkeypatch.setenv(
        "FASTLOAD_CACHE_BYTES", str(max_bytes := int(cache_fraction * get_directory_size(large_pack)))
    )
    local = PackedImageFolder(large_pack, CROP_TRANSFORM)
    sampler = DistributedSampler(local, 2, 1)
    arguments = {"sampler": sampler, "num_workers": 2, "block_shuffle": block_shuffle}
    expected, actual = load_epochs(local, **arguments)[0], []
    seed_all(0)
    for batch in FastDataLoader(store.open_pack(CROP_TRANSFORM), 8, **arguments):
        actual.append(batch)
        assert (
            sum(
                entry.disk_bytes
                for entry in fastload.storage.sources.disk_cache.get_disk_cache().iter_entries()
            )
            <= max_bytes
        )
    assert_same(actual, expected)
    # If the dataset fits in the cache, whole blocks are fetched, since a uniform shuffle's next epoch needs
    # them.
    max_fraction = 1 if cache_fraction > 1 and block_shuffle is False else 0.5 * 1.15
    assert sum(store.proxy.get_response_sizes(".shard")) <= max_fraction * get_directory_size(large_pack)


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
def test_data_larger_than_cache_is_fetched_in_large_ranges(store, large_pack, monkeypatch):
    store.upload_directory(large_pack)
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "22MB")
    arguments = {"num_workers": 1, "readahead_bytes": 16_000_000}
    assert_same(
        load_epochs(store.open_pack(CROP_TRANSFORM), **arguments),
        load_epochs(PackedImageFolder(large_pack, CROP_TRANSFORM), **arguments),
    )
    sizes = store.proxy.get_response_sizes(".shard")
    assert sum(size for size in sizes if size >= BLOCK_BYTES) > 0.6 * sum(sizes)


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
def test_pack_is_prefetched_inside_dataset_wrappers(store, small_pack, monkeypatch):
    store.upload_directory(small_pack)
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "0")
    local = PackedImageFolder(small_pack, CROP_TRANSFORM)
    seed_all(0)
    loader = FastDataLoader(Subset(store.open_pack(CROP_TRANSFORM) + local, range(9, 30)), 8, True)
    assert_same(run_epochs(loader, 1), load_epochs(Subset(local + local, range(9, 30))))
    assert get_counters(loader)["reads_preloaded"] == 9


@pytest.mark.parametrize("store", ["s3", "ranges"], indirect=True)
def test_replaced_pack_is_detected(store, small_pack, photo_directory, tmp_path):
    store.upload_directory(small_pack)
    list(store.open_pack())
    fastload.pack(photo_directory, tmp_path / "other", quality=30)
    store.upload_directory(tmp_path / "other")
    assert_same(list(store.open_pack()), list(PackedImageFolder(tmp_path / "other")))


def test_corrupt_cache_entries_are_refetched(store, small_pack, disk_cache_directory):
    store.upload_directory(small_pack)
    samples = list(store.open_pack())
    for corrupt in (lambda data: data[:900] + b"oops" + data[904:], lambda data: data[:50]):
        for path in disk_cache_directory.glob("*/*-*"):
            path.write_bytes(corrupt(path.read_bytes()))
        assert_same(list(store.open_pack()), samples)


def test_corrupt_store_is_detected_despite_valid_cache(store, small_pack, capsys):
    url, shard = store.upload_directory(small_pack), next(small_pack.glob("*.shard"))
    list(store.open_pack())
    store.put_object(f"data/{shard.name}", shard.read_bytes()[:900] + b"oops" + shard.read_bytes()[904:])
    assert main(["verify", url, "--storage-options", f'{{"endpoint_url": "{store.proxy.url}"}}']) == 1
    assert "1 of the 18 samples" in capsys.readouterr().err
    assert main(["cache", "--clear"]) == 0 and "entries: 0" in capsys.readouterr().out
    with pytest.raises(ValueError, match=rf"Sample \d+ .* in {url}/.* fails its checksum"):
        list(store.open_pack())


def test_the_cache_may_be_deleted_in_mid_epoch(store, large_pack, disk_cache_directory):
    store.upload_directory(large_pack)
    seed_all(0)
    actual = []
    for number, batch in enumerate(FastDataLoader(store.open_pack(CROP_TRANSFORM), 8, True, num_workers=2)):
        actual.append(batch)
        if number % 20 == 0:
            shutil.rmtree(disk_cache_directory, ignore_errors=True)
    assert_same([actual], load_epochs(PackedImageFolder(large_pack, CROP_TRANSFORM), num_workers=2))


def test_commands_accept_urls(store, photo_directory, small_pack, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.proxy.url)
    monkeypatch.chdir(tmp_path)
    source, url = store.upload_directory(photo_directory, "images"), f"{store.url}/packed"
    assert main(["pack", source, url]) == main(["info", url]) == main(["verify", url]) == 0
    assert "samples: 18" in capsys.readouterr().out
    assert_same(list(PackedImageFolder(Path(url))), list(PackedImageFolder(small_pack)))  # Path drops a slash
    assert main(["pack", source, url]) == 1 and "--overwrite" in capsys.readouterr().err
    assert main(["unpack", url, f"{store.url}/again"]) == main(["unpack", url, "here"]) == 0
    for directory in (f"{store.url}/again", "here"):
        assert_same(list(fastload.ImageFolder(directory)), list(fastload.ImageFolder(photo_directory)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "here"]


def test_table_source_accepts_url(store, photo_directory, tmp_path):
    store.upload_directory(photo_directory)
    store.put_object("data/rows.csv", b"class1/0001.JPEG,7\n./class0/0000.JPEG,3\n")
    fastload.pack(
        f"{store.url}/data/rows.csv", tmp_path / "pack", storage_options={"s3": store.storage_options}
    )
    assert PackedImageFolder(tmp_path / "pack").samples == [("class1/0001.JPEG", 7), ("class0/0000.JPEG", 3)]


@pytest.mark.parametrize("failing_suffix", [".shard", "index"])
def test_pack_upload_is_atomic(store, photo_directory, failing_suffix):
    def upload_pack(**options):
        fastload.pack(photo_directory, f"{store.url}/data", storage_options=store.storage_options, **options)

    def deny_upload(method, target):
        return "403" if method == "PUT" and target.endswith(failing_suffix) else None

    store.proxy.select_fault, allow_all = deny_upload, store.proxy.select_fault
    with pytest.raises(PermissionError):
        upload_pack()
    with pytest.raises((FileNotFoundError, ValueError), match="pack"):
        store.open_pack()
    store.proxy.select_fault = allow_all
    upload_pack()
    samples, store.proxy.select_fault = list(store.open_pack()), deny_upload
    with pytest.raises(PermissionError):
        upload_pack(quality=20, overwrite=True)
    assert_same(list(store.open_pack()), samples)
    store.proxy.select_fault = allow_all
    upload_pack(quality=40, overwrite=True)
    assert len(store.list_keys()) == 2


def test_destination_is_validated_before_packing(store, photo_directory, monkeypatch):
    monkeypatch.delattr("fastload.packing.writer._collect_image_records")
    store.put_object("notes/diary.txt", b"mine")
    for url, options, error, message in [
        ("s3://no-such-bucket/x", {}, FileNotFoundError, "no such bucket"),
        (f"{store.url}/notes", {"overwrite": True}, FileExistsError, "diary.txt"),
        (f"{store.url}/db", {"format": "lmdb"}, ValueError, "LMDB works only on a local disk"),
        (f"{store.proxy.url}/x", {}, ValueError, "HTTP is only read"),
        ("nonsense://x/y", {}, ValueError, "Protocol not known"),
    ]:
        with pytest.raises(error, match=message):
            fastload.pack(photo_directory, url, storage_options={"s3": store.storage_options}, **options)
    assert store.list_keys() == ["notes/diary.txt"]


def test_errors_name_the_missing_resource(store, small_pack, monkeypatch):
    store.put_object("half/index", (small_pack / "index").read_bytes())
    store.put_object("db/data.mdb", b"x")
    for url, error, message in [
        ("s3://no-such-bucket/x", FileNotFoundError, "s3://no-such-bucket/x.*no such bucket"),
        (f"{store.url}/nothing", FileNotFoundError, f"no pack.*{store.url}/nothing"),
        (f"{store.url}/half", FileNotFoundError, r"shard s3://.*\.shard is missing"),
        (f"{store.url}/db", ValueError, "maps its file into memory"),
    ]:
        with pytest.raises(error, match=message):
            PackedImageFolder(url, storage_options=store.storage_options)
    with pytest.raises(ValueError, match="maps its file into memory"):
        fastload.LMDBImageFolder(f"{store.url}/db")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        PackedImageFolder("gs://bucket/x")


@pytest.mark.parametrize("store", ["plain"], indirect=True)
def test_server_without_range_support_raises(store, small_pack):
    store.upload_directory(small_pack)
    with pytest.raises(ValueError, match="range of bytes"):
        store.open_pack()


@pytest.mark.fork
def test_blocking_clients_match_local_copy(photo_directory, small_pack, tmp_path):
    fastload.pack(photo_directory, "memory://packs/small")
    archive = shutil.make_archive(tmp_path / "packs", "zip", small_pack.parent, small_pack.name)
    expected = load_epochs(PackedImageFolder(small_pack, CROP_TRANSFORM), num_workers=2)
    for url in ("memory://packs/small", f"zip://small::file://{archive}", f"file://{small_pack}"):
        assert_same(load_epochs(PackedImageFolder(url, CROP_TRANSFORM), num_workers=2), expected)
    fsspec.filesystem("memory").rm("packs", recursive=True)


def test_pack_reads_remote_shards_and_archive(store, photo_directory, tmp_path):
    options = {"storage_options": store.storage_options}
    for number in range(2):
        (tmp_path / f"{number}.cls").write_text(str(number))
        with tarfile.open(tmp_path / "shard.tar", "w") as shard:
            shard.add(tmp_path / f"{number}.cls", f"{number}.cls")
        store.put_object(f"shards/{number}.tar", (tmp_path / "shard.tar").read_bytes())
    for source in ("shards", "shards/{0..1}.tar"):
        fastload.pack(f"{store.url}/{source}", f"{store.url}/samples", overwrite=True, **options)
        ((batch,),) = load_epochs(fastload.PackedDataset(f"{store.url}/samples", **options), shuffle=False)
        assert batch["cls"].tolist() == [0, 1]
    store.put_object(
        "images.zip", Path(shutil.make_archive(tmp_path / "images", "zip", photo_directory)).read_bytes()
    )
    fastload.pack(f"{store.url}/images.zip", tmp_path / "pack", **options)
    assert_same(list(PackedImageFolder(tmp_path / "pack")), list(fastload.ImageFolder(photo_directory)))


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
def test_iterator_creates_no_reference_cycles(store, large_pack):
    store.upload_directory(large_pack)
    loader = FastDataLoader(store.open_pack(CROP_TRANSFORM), 8, True, num_workers=2)
    assert not find_cyclic_garbage_types(lambda: (next(iter(loader)), list(loader)))
