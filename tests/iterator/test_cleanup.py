"""Tests that a finished loop leaves no processes, pipes or locks that torch's DataLoader would release."""

import fcntl
import gc
import multiprocessing
import os
import select
import subprocess
import sys

import psutil
import pytest
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.workers import pool_cache
from tests.helpers.oracle import find_cyclic_garbage_types
from tests.helpers.sample_data import FaultyDataset, LargeSampleDataset

pytestmark = pytest.mark.usefixtures("long_shutdown_timeouts")


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def create_image_folder(directory):
    return ImageFolder(directory, transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()]))


def run_full_epoch(directory, **arguments):
    for _ in (loader := FastDataLoader(create_image_folder(directory), 4, **arguments)):
        pass
    return loader


def break_after_first_batch(directory, **arguments):
    for _ in (loader := FastDataLoader(create_image_folder(directory), 2, **arguments)):
        break
    return loader


def create_failing_scenario(fault, error, **options):
    def run_scenario(directory, **arguments):
        with pytest.raises(error) as caught:
            for _ in (loader := FastDataLoader(FaultyDataset(40, 3, fault), 2, **arguments, **options)):
                pass
        return loader, caught  # retains the traceback, as a notebook does

    return run_scenario


def keep_iterator_after_worker_death(directory, **arguments):
    batches = iter(FastDataLoader(FaultyDataset(40, 3, "die"), 2, **arguments))
    with pytest.raises(RuntimeError, match="killed"):
        list(batches)
    return batches


EXIT_SCENARIOS = {
    "the last batch": run_full_epoch,
    "a break": break_after_first_batch,
    "an error": create_failing_scenario(KeyError, KeyError),
    "an error, with a transfer thread": create_failing_scenario(KeyError, KeyError, device="cuda"),
    "a dead worker": create_failing_scenario("die", RuntimeError),
    "a timeout": create_failing_scenario("sleep", RuntimeError, timeout=1),
    "a dead worker, whose iterator is held": keep_iterator_after_worker_death,
}


@pytest.mark.parametrize(
    ("scenario", "start_method_name"),
    [
        *((scenario, "fork") for scenario in EXIT_SCENARIOS),
        ("the last batch", "forkserver"),
        ("a break", "forkserver"),
    ],
)
def test_loop_exit_releases_pipes_locks_and_child_processes(
    photo_directory, tmp_path, fake_cuda, scenario, start_method_name
):
    initial_children, (reader, writer) = set(multiprocessing.active_children()), os.pipe()
    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        retained_objects = EXIT_SCENARIOS[scenario](
            photo_directory, num_workers=2, multiprocessing_context=start_method_name
        )
    os.close(writer)
    with open(tmp_path / "lock") as file, open(reader, "rb") as pipe:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert select.select([pipe], [], [], 0)[0] and pipe.read() == b""
    assert retained_objects and set(multiprocessing.active_children()) <= initial_children


@pytest.mark.parametrize("start_method_name", ["fork", "forkserver"])
def test_cached_resources_do_not_grow_with_loader_count(photo_directory, start_method_name):
    process, loaders, footprints = psutil.Process(), [], []
    for _ in range(8):
        loaders.append(
            run_full_epoch(photo_directory, num_workers=1, multiprocessing_context=start_method_name)
        )
        footprints.append((process.num_fds(), len(process.children(recursive=True))))
    assert all(last <= baseline for last, baseline in zip(footprints[-1], footprints[3], strict=True))
    assert len(list(loaders[0])) == 5


def test_worker_limit_evicts_least_recently_used_cache(monkeypatch):
    monkeypatch.setattr(pool_cache, "_MAX_CACHED_WORKERS", 3)
    loaders = [FastDataLoader(LargeSampleDataset(8), 2, num_workers=2) for _ in range(3)]
    for loader in loaders:
        list(loader)
    assert [len(loader._fastload.pool_cache._arenas) for loader in loaders] == [0, 2, 2]


def test_traceback_keeps_locals_of_dataset_frames():
    with pytest.raises(KeyError) as caught:
        list(FastDataLoader(FaultyDataset(9, 3, KeyError)))
    assert caught.traceback[-1].locals["index"] == 3


LOCK_ON_IMPORT_SCRIPT = """
import fcntl, torch, fastload
file = open(__file__)
fcntl.flock(file, fcntl.LOCK_SH)
if __name__ == "__main__":
    file.close()
    list(loader := fastload.FastDataLoader([1, 2], num_workers=1, multiprocessing_context="spawn"))
    fcntl.flock(open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


def test_spawned_worker_with_file_lock_is_not_cached(tmp_path):
    (tmp_path / "script.py").write_text(LOCK_ON_IMPORT_SCRIPT)
    assert subprocess.run([sys.executable, tmp_path / "script.py"], check=False).returncode == 0


@pytest.mark.parametrize("num_workers", [0, 2])
def test_iterator_has_no_reference_cycles(photo_directory, num_workers):
    loader = FastDataLoader(create_image_folder(photo_directory), 2, True, num_workers=num_workers)
    assert not find_cyclic_garbage_types(lambda: (list(loader), next(iter(loader)), list(loader)))
