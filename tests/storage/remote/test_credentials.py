"""Credentials that expire, are temporarily unavailable, or were never valid."""

import json
import pickle

import pytest

from fastload.storage.sources import clients, object_store, s3
from fastload.storage.sources.object_store import ObjectStore
from fastload.storage.sources.urls import resolve_location
from tests.helpers.oracle import assert_same
from tests.storage.remote.loading import CROP_TRANSFORM, load_epochs
from tests.storage.remote.s3_responses import build_s3_error

pytestmark = pytest.mark.fork


@pytest.fixture
def aws_files(store, tmp_path, monkeypatch):
    """The directory of botocore's `config` and `credentials` files, its only sources of keys."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("FASTLOAD_CACHE_BYTES", "0")
    return tmp_path


def rotate_access_key(store, aws_files, key):
    """Writes `key` to the credentials file, and makes `store` reject every other key."""
    (aws_files / "credentials").write_text(
        f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n"
    )
    store.proxy.override_response = lambda head: (
        f"Credential={key}/" not in head and build_s3_error(head, 400, "ExpiredToken")
    )


def test_renewed_token_is_used(store, aws_files, small_pack):
    store.upload_directory(small_pack)
    rotate_access_key(store, aws_files, "first")
    expected = load_epochs(dataset := store.open_pack(CROP_TRANSFORM))
    rotate_access_key(store, aws_files, "second")
    assert_same(load_epochs(dataset), expected)
    rotate_access_key(store, aws_files, "third")
    assert len(store.open_pack()) == len(dataset)


def test_transient_credential_process_failure_is_retried(store, aws_files, small_pack, monkeypatch):
    store.upload_directory(small_pack)
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"})
    call_log, script_path = aws_files / "calls", aws_files / "helper"
    script_path.write_text(
        f"echo >> {call_log}; case $(wc -l < {call_log}) in [2-6]) exit 1;; esac; echo '{keys}'"
    )
    (aws_files / "config").write_text(f"[default]\ncredential_process = sh {script_path}\n")
    dataset = store.open_pack()
    monkeypatch.setattr(clients, "_shared_clients", [])  # as in a worker that was spawned
    assert_same(pickle.loads(pickle.dumps(dataset))[0], dataset[0])
    assert len(call_log.read_text()) == 7


def test_route_is_kept_when_credentials_file_is_deleted(store, aws_files, monkeypatch):
    store.put_object("file", b"data")
    rotate_access_key(store, aws_files, "first")
    monkeypatch.setattr(s3, "_ROUTE_TTL_SECONDS", 0)
    bucket = ObjectStore(resolve_location(store.url, store.storage_options))
    bucket.get_route_entry()
    (aws_files / "credentials").unlink()
    clients.get_client(bucket, bucket.url).is_invalidated = True
    assert bucket.read_range("file", 0, 4) == b"data"


def test_missing_credentials_raise_without_retry(store, aws_files, caplog):
    caplog.set_level("DEBUG", "fastload")
    with pytest.raises(PermissionError, match="NoCredentialsError"):
        store.open_pack()
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("store", ["ranges"], indirect=True)
@pytest.mark.parametrize(
    ("denied_suffix", "count", "expected_attempts"),
    [("", 20, None), ("", 1000, object_store._MAX_AUTH_ATTEMPTS), ("secret", 1000, 2)],
    ids=["all temporarily", "all permanently", "one file"],
)
def test_permission_error_is_retried_only_if_all_requests_are_denied(
    store, monkeypatch, denied_suffix, count, expected_attempts
):
    monkeypatch.setattr(object_store, "_INITIAL_BACKOFF_SECONDS", 1e-4)
    for name in ("open", "secret"):
        store.put_object(name, b"data")
    directory, requested_names = ObjectStore(resolve_location(store.url)), []
    directory.stat_object("open")

    def deny_request(_, target):
        requested_names.append(target.rpartition("/")[2])
        return "403" if target.endswith(denied_suffix) and len(requested_names) <= count else None

    store.proxy.select_fault = deny_request
    if expected_attempts is None:
        assert directory.read_range("secret", 0, 4) == b"data"
        return
    with pytest.raises(PermissionError, match="secret may not be read"):
        directory.read_range("secret", 0, 4)
    assert requested_names.count("secret") == expected_attempts


def test_list_only_permission_is_not_treated_as_expiry(store):
    store.put_object("data/a/1.jpg", b"data")
    dataset, requested_names = store.open_image_folder(), []
    store.proxy.select_fault = lambda _, target: (
        None if "list-type" in target else requested_names.append(target) or "403"
    )
    with pytest.raises(PermissionError, match=r"1\.jpg may not be read"):
        dataset[0]
    assert len(requested_names) == 3  # the direct request, s3fs's, and one with reloaded credentials
