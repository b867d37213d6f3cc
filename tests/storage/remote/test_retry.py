import collections
import logging
import pickle
import threading
import traceback

import pytest
import s3fs

import fastload
from benchmarks.proxy import FAULTS
from fastload import FastDataLoader, PackedImageFolder
from fastload.storage.sources import clients, object_store, s3
from fastload.system.process_state import ProcessLocal
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS, FakeClock
from tests.helpers.oracle import assert_same
from tests.storage.remote.loading import CROP_TRANSFORM, load_epochs

pytestmark = pytest.mark.fork


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(clients, "_POLL_SECONDS", 0.01)
    return FakeClock(monkeypatch, clients)


def set_short_timeouts(monkeypatch):
    """Use only if every request should fail: on a busy machine, a valid request may exceed these timeouts."""
    monkeypatch.setattr(object_store, "_INITIAL_READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(object_store, "_RETRY_TIMEOUT_SECONDS", 0.3)
    # An idle connection keeps the timeout that it was created with.
    monkeypatch.setattr(s3, "_idle_connections", ProcessLocal(dict))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("store", "layout"), [("s3", "pack"), ("ranges", "pack"), ("s3", "image_folder")], indirect=["store"]
)
def test_transient_fault_does_not_change_batches(
    store, small_pack, photo_directory, monkeypatch, layout, fault
):
    # The timeout doubles on each attempt, so a slow response eventually succeeds.
    monkeypatch.setattr(object_store, "_INITIAL_READ_TIMEOUT_SECONDS", 0.5)
    store.upload_directory(small_pack if layout == "pack" else photo_directory)
    request_counts = collections.Counter()

    def fail_first_attempts(method, target):
        """On S3 a read fails twice, so that s3fs meets the fault too."""
        request_counts[key := (method, target)] += 1
        return (
            fault
            if request_counts[key]
            <= 1 + (store.server_type == "s3" and "?" not in target and method == "GET")
            else None
        )

    store.proxy.select_fault = fail_first_attempts
    local = (
        PackedImageFolder(small_pack, CROP_TRANSFORM)
        if layout == "pack"
        else fastload.ImageFolder(photo_directory, CROP_TRANSFORM)
    )
    arguments = {"num_workers": 1, "batch_size": 18}
    remote = (store.open_pack if layout == "pack" else store.open_image_folder)(CROP_TRANSFORM)
    assert_same(load_epochs(remote, **arguments), load_epochs(local, **arguments))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("store", ["s3", "ranges"], indirect=True)
def test_persistent_fault_error_names_url_and_sample(store, small_pack, monkeypatch, fault):
    url = store.upload_directory(small_pack)
    dataset = store.open_pack(CROP_TRANSFORM)
    set_short_timeouts(monkeypatch)
    store.proxy.select_fault = lambda *_: fault
    with pytest.raises(
        OSError, match=rf"(?s){url}/\S+\.shard could not be read.*sample 0 \(class0/0000.JPEG\)"
    ):
        list(FastDataLoader(dataset, 4, num_workers=1))
    store.proxy.select_fault = lambda *_: None


@pytest.mark.parametrize("store", ["s3", "ranges"], indirect=True)
def test_permission_error_is_not_retried(store, small_pack):
    url = store.upload_directory(small_pack)
    requests = []
    store.proxy.select_fault = lambda *request: requests.append(request) or "403"
    with pytest.raises(PermissionError, match=f"{url}/index may not be read"):
        store.open_pack()
    assert len(requests) <= 2


def test_skip_bad_does_not_skip_network_errors(store, photo_directory, tmp_path, monkeypatch):
    url = store.upload_directory(photo_directory)
    monkeypatch.setattr(object_store, "_RETRY_TIMEOUT_SECONDS", 0)
    # The libraries' own retries would take a minute.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    store.proxy.select_fault = lambda _, target: "500" if "0004.JPEG" in target else None
    with pytest.raises(OSError, match=r"0004\.JPEG could not be read"):
        fastload.pack(url, tmp_path / "pack", skip_bad=True, storage_options=store.storage_options)


@pytest.mark.parametrize("store", ["s3", "ranges"], indirect=True)
def test_credentials_do_not_leak_to_cache_logs_or_errors(
    store, small_pack, disk_cache_directory, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG, "fastload")
    caplog.set_level(logging.DEBUG, "fsspec")
    url, options = store.upload_directory(small_pack), None
    if store.server_type == "s3":
        options = {**store.storage_options, "key": "hush-key", "secret": "hush-secret", "token": "hush-token"}
    else:
        url = url.replace("://", "://me:hush-word@") + "?signature=hush%2Bquery"
    loader = FastDataLoader(dataset := PackedImageFolder(url, CROP_TRANSFORM, storage_options=options), 4)
    list(loader)
    assert store.server_type == "s3" or all(
        "signature=hush%2Bquery" in request.target for request in store.proxy.requests
    )
    outputs = [repr(dataset), str(loader.report()), repr(dataset.byte_ranges(0))]
    set_short_timeouts(monkeypatch)
    for fault in ("403", "404", "500", "reset"):
        store.proxy.select_fault = lambda *_, fault=fault: fault
        with pytest.raises(OSError) as caught:
            PackedImageFolder(url, storage_options=options)
        outputs += [*traceback.format_exception(caught.value), str(pickle.dumps(caught.value))]
    outputs += [f"{path} {path.is_file() and path.read_bytes()}" for path in disk_cache_directory.rglob("*")]
    assert "hush" not in "".join([*outputs, caplog.text])


def test_password_with_slash_is_not_in_error():
    with pytest.raises(ValueError, match="storage_options") as caught:
        PackedImageFolder("s3://key:hush/word@bucket/x")
    assert "hush" not in str(caught.value)


def test_long_upload_is_not_restarted(store, photo_directory, clock):
    uploads = []

    def delay_first_request(method, target):
        if method == "PUT" and target.endswith(".shard"):
            uploads.append(target)
            if len(uploads) == 1:
                clock.advance_while_polled(3 * LONG_TIMEOUT_SECONDS)

    store.proxy.select_fault = delay_first_request
    fastload.pack(photo_directory, f"{store.url}/data", storage_options=store.storage_options)
    assert len(uploads) == 1


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
def test_large_ranges_on_slow_link_do_not_time_out(store, large_pack, clock):
    store.upload_directory(large_pack)
    dataset, requests, link_lock = store.open_pack(CROP_TRANSFORM), [], threading.Lock()

    def delay_first_request(*request):
        with link_lock:
            if not requests:
                clock.advance_while_polled(LONG_TIMEOUT_SECONDS + 0.7)
            requests.append(request)

    store.proxy.select_fault = delay_first_request
    list(FastDataLoader(dataset, 8, True))
    assert len(requests) == len(store.proxy.get_response_sizes(".shard"))
    assert sum(store.proxy.get_response_sizes(".shard")) == next(large_pack.glob("*.shard")).stat().st_size


@pytest.mark.parametrize("store", ["plain"], indirect=True)
def test_stalled_index_page_raises(store, photo_directory, monkeypatch, clock):
    def stall_listing(_, target):
        if target.endswith("class1/"):
            clock.tick_seconds = LONG_TIMEOUT_SECONDS
            return "stall"

    store.upload_directory(photo_directory / "class1", "data/class1")
    monkeypatch.setattr(object_store, "_RETRY_TIMEOUT_SECONDS", 0)
    store.proxy.select_fault = stall_listing
    with pytest.raises(OSError, match="class1 could not be listed"):
        store.open_image_folder()
