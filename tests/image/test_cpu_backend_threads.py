"""Plans run on the CPUs that the workers do not use, and the batches do not change."""

import threading

import pytest
import torch
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from fastload import FastDataLoader
from fastload.image import cpu_backend
from fastload.system import resources
from fastload.workers import worker_loop
from tests.helpers.oracle import assert_same_batches, get_counters
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.helpers.transform_pipelines import HandwrittenImageDataset, count_operation_runs

TRANSFORM = T.Compose([T.RandomResizedCrop(120), T.ColorJitter(0.4), T.ToTensor()])


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_image_folder(
        tmp_path_factory.mktemp("spare"), [encode_image(create_image(150, 170, n)) for n in range(12)]
    )


@pytest.fixture
def use_three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.fork
@pytest.mark.parametrize(
    ("cpu_count", "worker_count", "is_batch_needed", "uses_spare_cores"),
    [(4, 1, True, True), (2, 2, True, False), (4, 1, False, False)],
)
def test_worker_uses_spare_cpus_while_the_training_loop_waits(
    image_directory, monkeypatch, cpu_count, worker_count, is_batch_needed, uses_spare_cores
):
    monkeypatch.setattr(resources, "get_rank_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(worker_loop._WorkerLoop, "_is_batch_needed", lambda _: is_batch_needed)
    # The fetching thread leaves every job to the pool's threads, however slowly they start.
    finish_jobs = cpu_backend.CpuBackend._finish_jobs
    monkeypatch.setattr(
        cpu_backend.CpuBackend,
        "_finish_jobs",
        lambda self, jobs, futures, fetch_counters: (
            cpu_backend.wait(futures),
            finish_jobs(self, jobs, futures, fetch_counters),
        ),
    )
    counters = get_counters(
        assert_same_batches(ImageFolder(image_directory, TRANSFORM), 6, True, num_workers=worker_count)
    )
    assert (
        bool(counters["runs_on_spare_cores"]) == uses_spare_cores
        and count_operation_runs(counters, "decode") == 12
    )


def test_sample_is_computed_while_the_next_is_traced(image_directory, use_three_threads, monkeypatch):
    decode_semaphore, decode, was_previous_decoded = threading.Semaphore(0), cpu_backend.decode_source, []
    monkeypatch.setattr(
        cpu_backend, "decode_source", lambda *arguments: (decode(*arguments), decode_semaphore.release())[0]
    )

    def make_sample(image):
        # waits for the previous sample's decode
        was_previous_decoded.append(len(was_previous_decoded) == 0 or decode_semaphore.acquire(timeout=60))
        return TRANSFORM(image), TRANSFORM(image)

    list(loader := FastDataLoader(HandwrittenImageDataset(image_directory, make_sample), 12))
    assert was_previous_decoded == [True] * 12 and count_operation_runs(get_counters(loader), "decode") == 12


def test_materialized_and_mutated_tensors_with_background_work(image_directory, use_three_threads):
    previous_tensors = []

    def make_sample(image):
        for tensor in previous_tensors:
            tensor.mul_(0.5)[:, 3:9] = 1
        previous_tensors[:] = [TRANSFORM(image)]
        return previous_tensors[0], TRANSFORM(image).exp() if torch.rand(1) < 0.3 else TRANSFORM(image)

    assert_same_batches(
        lambda: previous_tensors.clear() or HandwrittenImageDataset(image_directory, make_sample),
        5,
        epoch_count=2,
    )


def test_error_in_a_background_thread_propagates(image_directory, use_three_threads, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(cpu_backend, "decode_source", raise_memory_error)
    with pytest.raises(MemoryError):
        list(FastDataLoader(ImageFolder(image_directory, TRANSFORM), 6))


@pytest.mark.parametrize(
    ("environment", "expected_count"),
    [
        ({}, 32),
        ({"LOCAL_WORLD_SIZE": 4}, 8),
        ({"SLURM_CPUS_PER_TASK": 8, "SLURM_NTASKS_PER_NODE": 4}, 8),
        ({"SLURM_CPUS_PER_TASK": 8, "SLURM_NTASKS": 8, "SLURM_NNODES": 2, "WORLD_SIZE": 8}, 8),
        ({"SLURM_CPUS_PER_TASK": 16, "SLURM_NTASKS_PER_NODE": 1, "LOCAL_WORLD_SIZE": 4}, 4),
    ],
)
def test_cpu_count_per_rank(monkeypatch, environment, expected_count):
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(resources, "_iter_cgroup_directories", lambda _: [])
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert resources.get_rank_cpu_count() == expected_count
