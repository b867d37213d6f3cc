"""Contract 18: when verification runs, what it stores, and that it has no side effect."""

import itertools
import json
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torchvision import datasets
from torchvision import transforms as T

from fastload import FastDataLoader
from fastload.image import native
from fastload.image.ops.color import EqualizeOp
from fastload.verification import journal, libraries, verifier
from fastload.verification.isolation import UnsupportedRngError, isolate_calls
from fastload.verification.verifier import PROBATION_USE_COUNT, FastPathVerifier, get_verifier
from tests.helpers.library_mutation import edit_function, set_validated, start_new_job
from tests.helpers.oracle import assert_same_batches, get_counters, seed_all

pytestmark = [pytest.mark.fork, pytest.mark.usefixtures("allow_fallback")]


def create_dataset(photo_directory):
    steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()]
    return datasets.ImageFolder(photo_directory, T.Compose(steps))


def count_checks(use_count, run_library=lambda: 1):
    """Uses a fast path whose result is 1. Returns how many of the uses were checked."""
    example_verifier, check_count = get_verifier("example", ("PIL",)), 0
    for _ in range(use_count):
        if example_verifier.is_check_due():
            check_count += 1
            example_verifier.check_result(lambda: 1, run_library)
    return check_count


@pytest.fixture
def read_self_test_keys(monkeypatch, tmp_path):
    """Returns a function that lists the self-tests that have run, in any process."""
    log_path, put = tmp_path / "log", journal.VerificationJournal.put
    log_path.touch()

    def put_and_log(self, key, value):
        if key.endswith(":passed"):
            with log_path.open("a") as file:
                print(key, file=file)
        put(self, key, value)

    monkeypatch.setattr(journal.VerificationJournal, "put", put_and_log)
    return lambda: log_path.read_text().split()


def test_each_self_test_runs_once_for_an_environment(photo_directory, monkeypatch, read_self_test_keys):
    set_validated(monkeypatch, True)
    list(FastDataLoader(create_dataset(photo_directory), 2, num_workers=4))
    keys = read_self_test_keys()
    assert len(keys) == len(set(keys)) > 3
    start_new_job(monkeypatch)
    list(FastDataLoader(create_dataset(photo_directory), 2, num_workers=4))
    assert read_self_test_keys() == keys


@pytest.mark.parametrize("cache_directory", ["/proc/read-only", "relative"])
def test_without_a_cache_directory_each_self_test_runs_once_for_a_job(
    photo_directory, monkeypatch, tmp_path, read_self_test_keys, cache_directory
):
    set_validated(monkeypatch, True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", cache_directory)
    assert_same_batches(create_dataset(photo_directory), 2, epoch_count=2, num_workers=4)
    keys = read_self_test_keys()
    assert len(keys) == len(set(keys)) > 3 and not (tmp_path / "relative").exists()


def test_a_temporary_journal_is_deleted_with_its_job(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/read-only")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    job_journal = journal.VerificationJournal.create_for_job()
    job_journal.put("key", 1)
    assert journal.VerificationJournal(job_journal.address).get("key") == 1
    del job_journal
    assert not list(tmp_path.iterdir())


def test_with_no_writable_directory_batches_are_still_fast(photo_directory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/read-only")
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", "/proc/read-only")
        assert verifier.prepare_for_workers().path == ""
    loader = assert_same_batches(create_dataset(photo_directory), 6, num_workers=1)
    assert get_counters(loader)["images_shortcut"] == 18


def test_corrupt_journal_lines_are_skipped():
    journal.get_default_path().parent.mkdir()
    journal.get_default_path().write_bytes(b'["a", 1]\n\xff\x00\n[[], 2]\n7\n["b", 2]\n["c", ')
    job_journal = journal.VerificationJournal.create_for_job()
    job_journal.put("d", 4)
    reopened = journal.VerificationJournal(job_journal.address)
    assert [reopened.get(key) for key in "abcd"] == [1, 2, None, 4]


def test_a_large_journal_keeps_only_its_mismatches():
    journal.get_default_path().parent.mkdir()
    records = [["a:failure", "differs"], ["b", "x" * 300_000]]
    journal.get_default_path().write_text("".join(f"{json.dumps(record)}\n" for record in records))
    job_journal = journal.VerificationJournal.create_for_job()
    assert "b" not in job_journal and job_journal.get("a:failure") == "differs"


def test_probation_is_shared_between_jobs_and_then_ends(monkeypatch):
    set_validated(monkeypatch, False)
    assert count_checks(100) == 100
    start_new_job(monkeypatch)
    assert count_checks(1000) == PROBATION_USE_COUNT - 100
    start_new_job(monkeypatch)
    assert count_checks(1000) == 0
    assert get_verifier("example", ("PIL",)).is_check_due(pixel_count=500 * 375)


def test_a_check_runs_no_user_code_twice(photo_directory, monkeypatch):
    set_validated(monkeypatch, False)
    calls = []

    class FinalizedImageFolder(datasets.ImageFolder):
        def __del__(self):
            calls.append("__del__")

    def transform(image):
        return T.functional.to_tensor(image.resize((9, 9)).point(lambda level: calls.append(level) or level))

    dataset = FinalizedImageFolder(photo_directory, transform)
    list(FastDataLoader(dataset, 6))
    assert calls == 18 * list(range(256))


def test_a_validated_fingerprint_has_no_probation_and_no_wide_test(monkeypatch):
    set_validated(monkeypatch, True)
    assert get_verifier("example", ("PIL",)).passes_self_test(lambda: True, wide_test=lambda: False)
    assert count_checks(1000) == 0


def test_sampled_checks_continue_within_their_cpu_share(monkeypatch):
    set_validated(monkeypatch, True)
    monkeypatch.setattr(verifier, "MAX_SAMPLING_INTERVAL", 2000)
    clock = {"seconds": 0.0}
    for name in ("process_time", "thread_time"):
        monkeypatch.setattr(verifier.time, name, lambda: clock["seconds"])

    def run_library():
        clock["seconds"] += 0.1
        return 1

    check_counts = []
    for _ in range(1000):  # each iteration is one second of other work
        clock["seconds"] += 1
        check_counts.append(count_checks(1000, run_library))
    assert sum(check_counts[-100:]) > 0 and 0.1 * sum(check_counts) <= 0.01 * clock["seconds"]


def test_a_sampled_mismatch_persists_across_jobs(monkeypatch, caplog):
    set_validated(monkeypatch, True)
    monkeypatch.setattr(verifier, "MAX_SAMPLING_INTERVAL", 2000)
    count_checks(verifier.MAX_SAMPLING_INTERVAL + 1, run_library=lambda: 2)
    assert caplog.text.count("a sample differs from the result of Pillow") == 1
    start_new_job(monkeypatch)
    assert not get_verifier("example", ("PIL",)).passes_self_test(lambda: True)


def test_a_mismatch_that_does_not_repeat_disables_nothing():
    example_verifier = get_verifier("example", ("PIL",))
    assert not example_verifier.check_result(lambda: -1, itertools.count().__next__)
    assert not example_verifier.failure_reason


def test_an_error_disables_a_fast_path_for_one_job(monkeypatch):
    example_verifier = get_verifier("example", ("PIL",))
    assert (
        not example_verifier.check_result(lambda: 1, lambda: 1 / 0)
        and "ZeroDivisionError" in example_verifier.failure_reason
    )
    start_new_job(monkeypatch)
    assert not get_verifier("example", ("PIL",)).failure_reason


def test_sampled_checks_change_no_batch_and_no_counter(photo_directory, monkeypatch):
    set_validated(monkeypatch, True)
    expected = get_counters(assert_same_batches(create_dataset(photo_directory), 6))
    start_new_job(monkeypatch)
    monkeypatch.setattr(FastPathVerifier, "is_check_due", lambda *_: True)
    actual = get_counters(assert_same_batches(create_dataset(photo_directory), 6))
    assert sum(path_verifier.check_count for path_verifier in verifier.list_verifiers()) >= 2 * 18
    assert all(actual[name] == expected[name] for name in expected if not name.endswith("seconds"))


@pytest.mark.skipif(not native.IS_COMPILED, reason="no operation is native")
def test_the_wide_self_test_finds_a_difference_on_large_images(monkeypatch):
    edit_function(monkeypatch, ImageOps, "equalize", "step // 2", "(step // 2 + (step > 32))")
    assert EqualizeOp()._passes_quick_test(3) and not EqualizeOp().can_run_natively((3, 8, 8))


def test_an_edited_file_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.__file__", str(tmp_path / "__init__.py"))
    fingerprints = set()
    for name, content in [("ImageOps.py", "a"), ("ImageOps.py", "b"), ("_imaging.abi3.so", "c")]:
        (tmp_path / name).write_text(content)
        libraries.compute_fingerprint.cache_clear()
        fingerprints.add(libraries.compute_fingerprint("PIL"))
    assert len(fingerprints) == 3 and not any(fingerprint.is_validated for fingerprint in fingerprints)


def test_only_third_party_patches_change_the_fingerprint(photo_directory, monkeypatch):
    def compute_fingerprints(image=None):
        libraries.compute_fingerprint.cache_clear()
        return repr([libraries.compute_fingerprint(name) for name in libraries.filter_imported_modules()])

    expected = compute_fingerprints()
    loader = FastDataLoader(
        datasets.ImageFolder(photo_directory, compute_fingerprints), 1, sampler=[0], num_workers=1
    )
    assert next(iter(loader))[0] == (expected,)
    monkeypatch.setattr(torch.utils.data.Subset, "__getitem__", lambda self, index: index)
    assert compute_fingerprints() != expected


def sample_each_generator():
    return torch.rand(1, dtype=torch.float64).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("is_validated", [False, True])
def test_verification_does_not_affect_random_numbers_of_other_threads(
    photo_directory, monkeypatch, is_validated
):
    """Another thread consumes random numbers during every comparison."""
    set_validated(monkeypatch, is_validated)
    actual, compute_digest = [], verifier.compute_content_hash

    def hash_with_concurrent_rng_use(*arguments, **keywords):
        thread = threading.Thread(target=lambda: actual.append(sample_each_generator()))
        thread.start()
        thread.join()
        return compute_digest(*arguments, **keywords)

    monkeypatch.setattr(verifier, "compute_content_hash", hash_with_concurrent_rng_use)
    steps = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor()])
    loader = FastDataLoader(datasets.ImageFolder(photo_directory, steps), 6, generator=torch.Generator())
    seed_all(0)
    list(loader)
    seed_all(0)
    assert len(actual) > 10 and actual == [sample_each_generator() for _ in actual]
    assert get_counters(loader)["images_shortcut"] == 18


def test_isolated_call_reads_the_next_random_numbers_without_consuming_them():
    with isolate_calls():
        actual = [torch.rand(2), torch.empty(2).uniform_(), torch.randperm(9)]
    assert all(map(torch.equal, actual, [torch.rand(2), torch.empty(2).uniform_(), torch.randperm(9)]))
    original_function = random.random
    with isolate_calls(block_other_rngs=True), pytest.raises(UnsupportedRngError, match=r"random\.random"):
        random.random()
    assert random.random is original_function


def test_only_the_isolated_threads_warnings_are_ignored():
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        with isolate_calls():
            warnings.warn("isolated", stacklevel=1)
            thread = threading.Thread(target=warnings.warn, args=["other thread"])
            thread.start()
            thread.join()
        assert warnings.filters == filters
    assert [str(warning.message) for warning in caught] == ["other thread"]
