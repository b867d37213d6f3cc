"""Tests, with real processes, the faults for which torch's DataLoader hangs or gives no diagnostic."""

import io
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import warnings
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset, SubsetRandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.soak import run_soak_test
from fastload import FastDataLoader, LMDBImageFolder, PackedImageFolder, pack
from fastload.workers import monitor
from fastload.workers.executors import multiprocess
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS, FakeClock
from tests.helpers.oracle import assert_same_batches, wait_until
from tests.helpers.sample_data import FaultyDataset, LargeSampleDataset, RandomDataset, UnevenIterableDataset


def write_script(tmp_path, text):
    header = "import os, time, torch\nfrom fastload import FastDataLoader\n"
    header += "from tests.helpers.sample_data import *\n"
    header += "torch.multiprocessing.set_start_method('fork', force=True)\n"
    (tmp_path / "script.py").write_text(header + textwrap.dedent(text))
    return [sys.executable, str(tmp_path / "script.py")]


@pytest.fixture(autouse=True)
def set_python_path(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


def test_error_names_unpicklable_batch_field():
    with pytest.raises(Exception, match=r"batch\[0\]\['callback'\] cannot be pickled"):
        list(FastDataLoader([{"x": 1, "callback": lambda: 0}], num_workers=1, collate_fn=list))


def test_works_with_small_dev_shm_and_low_descriptor_limit(tmp_path):
    command = write_script(tmp_path, """
        for collate in (None, torch.stack):
            images = [torch.ones(3, 224, 224)] * 320
            for batch in FastDataLoader(images, 32, num_workers=2, collate_fn=collate):
                assert batch.all()
        assert len(list(FastDataLoader(LargeSampleDataset(1000), num_workers=2))) == 1000
    """)  # fmt: skip
    small_shm_prefix = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*small_shm_prefix, "true"], check=False).returncode:
        small_shm_prefix = []
    assert (
        subprocess.run(
            [*small_shm_prefix, "sh", "-c", 'ulimit -n 256; exec "$@"', "-", *command], check=False
        ).returncode
        == 0
    )


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_exit_when_parent_is_killed(tmp_path, method):
    command = write_script(tmp_path, f"""
        class HoldsTheGil(RandomDataset):
            def __getitem__(self, index):
                return np.zeros(50_000) if index != 2 else sum(range(10**15))

        if __name__ == "__main__":
            batches = iter(FastDataLoader(HoldsTheGil(99), num_workers=2, multiprocessing_context="{method}"))
            print(len([next(batches), next(batches)]), flush=True)
            time.sleep(600)
    """)  # fmt: skip
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 2
    wait_until(lambda: all(map(has_exited, children)))


@pytest.mark.filterwarnings("ignore:The dataset's")
@pytest.mark.parametrize("persistent", [None, True])
def test_a_killed_worker_is_described_and_the_next_epoch_works(persistent):
    loader = FastDataLoader(FaultyDataset(12, 7, "die"), 3, num_workers=2, persistent_workers=persistent)
    with pytest.raises(
        RuntimeError, match=r"SIGKILL.*out of memory.*index 7, in the batch of indices \[6, 7, 8\]"
    ):
        list(loader)
    loader.dataset.fault_index = None
    assert len(list(loader)) == 4


def test_the_loader_works_after_ctrl_c(tmp_path):
    command = write_script(tmp_path, """
        loader = FastDataLoader(LargeSampleDataset(400), 2, num_workers=2, persistent_workers=True)
        for _ in range(3):
            try:
                for batch in loader:
                    os.killpg(0, signal.SIGINT)
            except KeyboardInterrupt:
                assert [index[0].item() for _, index in loader] == list(range(0, 400, 2))
    """)  # fmt: skip
    result = subprocess.run(
        command, start_new_session=True, capture_output=True, check=False, preexec_fn=restore_default_sigint
    )
    assert result.returncode == 0, result.stderr


def restore_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


STALL_PATTERN = r"(?s)Worker 1 .* fetching index 3.*sample_data\.py.* in __getitem__"


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch, multiprocess)


@pytest.fixture
def create_stalled_iterator(tmp_path, monkeypatch, clock):
    """Returns a factory for an iterator whose next batch hangs. The fake clock starts once it does."""
    monkeypatch.setattr(monitor, "_STACK_DUMP_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)

    def create_iterator(tick_seconds, **arguments):
        dataset = FaultyDataset(8, 3, "sleep")
        dataset.marker_path = tmp_path / "asleep"
        batches = iter(FastDataLoader(dataset, 2, num_workers=2, **arguments))
        next(batches)
        wait_until(dataset.marker_path.exists, LONG_TIMEOUT_SECONDS)
        clock.tick_seconds = tick_seconds
        return batches

    return create_iterator


def test_timeout_error_includes_worker_index_and_stack(create_stalled_iterator):
    with pytest.raises(RuntimeError, match=STALL_PATTERN):
        list(create_stalled_iterator(tick_seconds=1, timeout=2))


def test_long_stall_warns(create_stalled_iterator):
    with (
        pytest.raises(RuntimeWarning, match=STALL_PATTERN),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
    ):
        list(create_stalled_iterator(tick_seconds=61))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_an_error_names_its_index(num_workers, error):
    with pytest.raises(error, match="dataset index 2"):
        list(FastDataLoader(Subset(FaultyDataset(9, 5, error), range(3, 9)), 4, num_workers=num_workers))


@pytest.fixture
def corrupt_dataset(photo_directory, tmp_path):
    root = shutil.copytree(photo_directory, tmp_path / "images")
    dataset = ImageFolder(root, transforms.Compose([transforms.CenterCrop(20), transforms.ToTensor()]))
    os.truncate(dataset.samples[5][0], 900)
    return dataset


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_truncated_jpeg_names_its_index_and_path(corrupt_dataset, num_workers):
    with pytest.raises(OSError, match=rf"(?s){corrupt_dataset.samples[5][0]}.*dataset index 5"):
        list(FastDataLoader(corrupt_dataset, 4, num_workers=num_workers))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stop_iteration_in_getitem_warns(num_workers):
    with pytest.warns(RuntimeWarning, match="StopIteration at index 5"):
        assert len(list(FastDataLoader(FaultyDataset(9, 5, StopIteration), 2, num_workers=num_workers))) == 2


@pytest.mark.fork
def test_shared_open_file_warns():
    dataset = RandomDataset(2)
    with (
        open(__file__) as dataset.handle,
        pytest.warns(RuntimeWarning, match=r"RandomDataset\.handle is an open file"),
    ):
        iter(FastDataLoader(dataset, num_workers=2))


@pytest.mark.fork
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_hdf5_over_shared_file_object_warns(tmp_path, is_in_memory, recwarn):
    h5py, dataset = pytest.importorskip("h5py"), RandomDataset(2)
    with h5py.File(io.BytesIO() if is_in_memory else open(tmp_path / "rows.h5", "w+b"), "w") as file:
        dataset.rows = file.create_dataset("rows", data=[1, 2])
        list(FastDataLoader(dataset, num_workers=2))
    assert (
        any("RandomDataset.rows is an open file" in str(warning.message) for warning in recwarn)
        != is_in_memory
    )


@pytest.mark.filterwarnings("error:.*open file")
@pytest.mark.parametrize("pack_format", ["pack", "lmdb"])
def test_packed_datasets_do_not_warn_of_open_files(photo_directory, tmp_path, pack_format):
    pack(photo_directory, tmp_path / "data", format=pack_format)
    dataset = (PackedImageFolder if pack_format == "pack" else LMDBImageFolder)(
        tmp_path / "data", transforms.ToTensor()
    )
    assert dataset[0][1] == 0 and len(list(FastDataLoader(dataset, num_workers=1))) == 18


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_error_names_unpicklable_dataset_attribute():
    dataset = RandomDataset(2)
    # Picklable while a worker is being started.
    dataset.lock = multiprocessing.get_context("forkserver").Lock()
    dataset.steps = transforms.Compose([transforms.ToTensor(), (step for step in ())])
    with pytest.raises(TypeError, match=r"dataset\.steps\.transforms\[1\] cannot be pickled"):
        iter(FastDataLoader(dataset, num_workers=1, multiprocessing_context="forkserver"))


class GeneratorDataset(RandomDataset):
    def __init__(self, generator, uses_generator):
        self.count, self.steps, self.uses_generator = (
            4,
            [SimpleNamespace(generator=generator)],
            uses_generator,
        )

    def __getitem__(self, index):
        generator = self.steps[0].generator
        if isinstance(generator, torch.Generator):
            return torch.rand(1, generator=generator)
        return generator.random() if self.uses_generator else index


def reseed_dataset_generator(_):
    torch.utils.data.get_worker_info().dataset.steps[0].generator.seed(torch.initial_seed())


class SelfSeedingDataset(GeneratorDataset):
    def __getitem__(self, index):
        generator = self.steps[0].generator
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(index + 1)
        return super().__getitem__(index)


class ClassGeneratorDataset(RandomDataset):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


GENERATOR_CASES = {
    "a class's": (lambda: ClassGeneratorDataset(4), {}, True),
    **{
        f"seeded in place, {generator_class.__module__}": (
            lambda generator_class=generator_class: SelfSeedingDataset(generator_class(), True),
            {},
            False,
        )
        for generator_class in (random.Random, np.random.RandomState)
    },
    "seeded in place, torch": (
        lambda: SelfSeedingDataset(torch.Generator(), True),
        {"multiprocessing_context": "fork"},
        False,
    ),
    "numpy's": (lambda: GeneratorDataset(np.random.default_rng(0), True), {}, True),
    "numpy's legacy one": (lambda: GeneratorDataset(np.random.RandomState(0), True), {}, True),
    "Python's": (lambda: GeneratorDataset(random.Random(0), True), {}, True),
    "torch's": (
        lambda: GeneratorDataset(torch.Generator(), True),
        {"num_workers": 1, "multiprocessing_context": "fork"},
        True,
    ),
    "unused": (lambda: GeneratorDataset(random.Random(0), False), {}, False),
    "reseeded": (
        lambda: GeneratorDataset(random.Random(0), True),
        {"worker_init_fn": reseed_dataset_generator},
        False,
    ),
    "one persistent worker": (
        lambda: GeneratorDataset(random.Random(0), True),
        {"num_workers": 1, "persistent_workers": True},
        False,
    ),
}


@pytest.mark.parametrize("name", GENERATOR_CASES)
def test_repeating_generator_warns_once_and_changes_no_batch(name):
    create_dataset, arguments, should_warn = GENERATOR_CASES[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_batches(create_dataset, epoch_count=2, **{"num_workers": 2, **arguments})
    assert sum(".generator is a random" in str(warning.message) for warning in caught) == should_warn


def test_timeout_applies_when_stopped_worker_cannot_receive_task(clock):
    batches = iter(FastDataLoader(range(10**6), 100_000, num_workers=1, timeout=2, prefetch_factor=1))
    first = next(batches)
    os.kill(batches._workers[0].pid, signal.SIGSTOP)
    clock.tick_seconds = 1
    with pytest.raises(RuntimeError, match="timed out after 2"):
        received = [first]
        received.extend(batches)
    clock.tick_seconds = 0
    os.kill(batches._workers[0].pid, signal.SIGCONT)
    assert torch.equal(torch.cat([*received, *batches]), torch.arange(10**6))


def test_repeatedly_abandoned_iterators_leak_no_resources():
    process, loader = psutil.Process(), FastDataLoader(LargeSampleDataset(50), 2, num_workers=1)
    next(iter(loader))
    descriptor_count, children, thread_count = (
        process.num_fds(),
        len(process.children()),
        process.num_threads(),
    )
    for _ in range(30):
        next(iter(loader))
    wait_until(lambda: process.num_fds() < descriptor_count + 15 and len(process.children()) <= children + 1)
    wait_until(lambda: process.num_threads() <= thread_count + 1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_replace_keeps_batch_sizes_and_logs_once(corrupt_dataset, num_workers, caplog):
    loader = FastDataLoader(corrupt_dataset, 4, num_workers=num_workers, on_error="replace")
    for _ in range(2):
        images = torch.cat([images for images, _ in loader])
        assert torch.equal(images, torch.stack([corrupt_dataset[6 if n == 5 else n][0] for n in range(18)]))
    assert len(caplog.records) == 1 and corrupt_dataset.samples[5][0] in caplog.text
    assert [row["index"] for row in loader.report().to_dict()["replaced"]] == [5]


def test_replacement_prefers_indices_from_sampler():
    dataset = FaultyDataset(1000, 3, OSError)
    (batch,) = FastDataLoader(dataset, 4, sampler=SubsetRandomSampler(range(4)), on_error="replace")
    assert set(batch.tolist()) == {0, 1, 2}
    unbatched_runs = [
        list(FastDataLoader(dataset, None, sampler=[3, 4, 9], on_error="replace")) for _ in range(2)
    ]
    assert unbatched_runs[0] == unbatched_runs[1] and unbatched_runs[0][0] in (4, 9)


def test_replace_rejects_high_failure_rate_and_iterable_datasets():
    class MostlyFailingDataset(RandomDataset):
        def __getitem__(self, index):
            return 1 // (index % 4 == 0)

    with pytest.raises(RuntimeError, match="failure rate of 25%"):
        list(FastDataLoader(MostlyFailingDataset(100), 8, on_error="replace"))
    with pytest.raises(ValueError, match="map-style"):
        FastDataLoader(UnevenIterableDataset(3), on_error="replace")


@pytest.mark.fork
def test_short_soak_leaks_no_descriptors():
    counts, early_usage, late_usage = run_soak_test(epochs=48, seed=1, loaders=12)
    assert len(counts) == 4 and late_usage["descriptors"] < early_usage["descriptors"] + 30
