"""Tests that each recommendation is given only where it can help, and that following it has its effect."""

import itertools
import os
import re
from multiprocessing.process import BaseProcess

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import fastload
from fastload import FastDataLoader
from fastload.metrics import timings
from fastload.profiler.recommendations import is_startup_recommendation
from fastload.system import resources
from tests.helpers.fake_clock import advance_perf_counter, simulate_blocking_call, simulate_cpu_work
from tests.helpers.fake_storage import FakeSlowDisk
from tests.helpers.oracle import get_counters
from tests.helpers.sample_data import RandomDataset, create_image, encode_image, write_image_folder
from tests.profiler.simulated_timings import create_cpu_bound_report, simulate_transfer_cost

pytestmark = pytest.mark.usefixtures("wait_for_simulated_work")
CROP_TRANSFORM = T.Compose([T.RandomResizedCrop(16, (0.02, 0.05)), T.ToTensor()])
STORAGE_FIXES = ("block_shuffle", "fastload pack", "byte_ranges")


def run_epoch(dataset, batch_size=4, shuffle=True, **arguments):
    loader = FastDataLoader(dataset, batch_size, shuffle, **arguments)
    list(loader)
    return loader


def get_advice(loader):
    return "\n".join(loader.report().to_dict()["advice"])


def get_cpu_bound_advice(loader):
    return "\n".join(create_cpu_bound_report(loader).to_dict()["advice"])


def get_last_epoch(loader):
    return loader.report().to_dict()["epochs"][-1]


class BlockingDataset(RandomDataset):
    def __getitem__(self, index):
        simulate_blocking_call()
        return index


class BlockingIterableDataset(IterableDataset):
    def __iter__(self):
        return map(BlockingDataset(12).__getitem__, range(12))


def open_with_blocking(path):
    simulate_blocking_call()
    return Image.open(path).convert("RGB")


@pytest.mark.parametrize("scenario", ["no files", "iterable", "cached files"])
def test_no_storage_fix_is_recommended_without_disk_reads(photo_directory, scenario, monkeypatch):
    monkeypatch.setattr(timings, "get_disk_read_bytes", int)  # a lazy import may read from the real disk
    datasets = {
        "no files": BlockingDataset(12),
        "iterable": BlockingIterableDataset(),
        "cached files": ImageFolder(photo_directory, CROP_TRANSFORM, loader=open_with_blocking),
    }
    loader = run_epoch(datasets[scenario], shuffle=scenario != "iterable")
    assert loader.report().bottleneck == "storage" and "num_workers=" in get_advice(loader)
    assert not [fix for fix in STORAGE_FIXES if fix in str(loader.report())]


def test_more_workers_reduce_blocked_time_per_worker():
    before = run_epoch(BlockingDataset(32), 2, num_workers=2)
    workers = int(re.search(r"num_workers=(\d+)", get_advice(before))[1])
    after = run_epoch(BlockingDataset(32), 2, num_workers=workers)
    assert get_last_epoch(after)["storage"] / workers < get_last_epoch(before)["storage"] / 2


def test_one_worker_per_cpu_is_recommended(monkeypatch):
    monkeypatch.setattr(resources, "get_usable_cpu_count", lambda: 3)

    class CpuBoundDataset(RandomDataset):
        def __getitem__(self, index):
            simulate_cpu_work(100)  # far longer than a worker takes to start
            return os.getpid()

    assert "num_workers=3" in get_advice(run_epoch(CpuBoundDataset(24), num_workers=1))
    adjusted_loader = run_epoch(CpuBoundDataset(24), num_workers=3)
    assert len(set(torch.cat(list(adjusted_loader)).tolist())) == 3 and "num_workers=3" not in get_advice(
        adjusted_loader
    )


@pytest.fixture(scope="module")
def face_directory(tmp_path_factory):
    return write_image_folder(
        tmp_path_factory.mktemp("faces"), [encode_image(create_image(24, 24))] * 200, class_count=1
    )


def test_block_shuffle_and_pack_are_recommended_for_small_files_on_an_hdd(
    face_directory, monkeypatch, tmp_path
):
    """On an HDD, a block shuffle seeks less, and a pack leaves one file to read."""
    fastload.pack(face_directory, tmp_path / "pack")
    disk, dataset = (
        FakeSlowDisk(monkeypatch),
        Subset(ImageFolder(face_directory, CROP_TRANSFORM, loader=open_with_blocking), range(96)),
    )

    def measure_seek_fraction(**options):
        disk.cached_paths.clear()
        disk.requests.clear()
        monkeypatch.setattr(disk, "get_position", lambda path: int(os.path.basename(path)[:4]))
        loader = run_epoch(dataset, 2, num_workers=4, readahead_bytes=32 * 4096, **options)
        positions = list(map(disk.get_position, disk.requests))
        return loader, np.mean([after != before + 1 for before, after in itertools.pairwise(positions)])

    (shuffled, before), (block_shuffled, after) = (
        measure_seek_fraction(),
        measure_seek_fraction(block_shuffle=True),
    )
    assert "block_shuffle=True" in get_advice(shuffled) and "fastload pack" in get_advice(shuffled)
    assert after < before and "block_shuffle" not in get_advice(block_shuffled)
    pack = fastload.PackedImageFolder(tmp_path / "pack", CROP_TRANSFORM)
    assert len({path for index in range(200) for path, _, _ in pack.byte_ranges(index)}) == 1


def test_block_shuffle_is_not_recommended_for_small_files_on_an_ssd(face_directory, monkeypatch):
    FakeSlowDisk(monkeypatch).latency_seconds = 1e-4
    loader = run_epoch(
        Subset(ImageFolder(face_directory, CROP_TRANSFORM, loader=open_with_blocking), range(48)),
        2,
        num_workers=2,
    )
    assert "fastload pack" in get_advice(loader) and "block_shuffle" not in get_advice(loader)


def test_byte_ranges_enables_read_ahead(face_directory, monkeypatch):
    disk, read = FakeSlowDisk(monkeypatch), itertools.count(step=100_000)
    monkeypatch.setattr(timings, "get_disk_read_bytes", lambda: next(read))

    class ByteRangeDataset(BlockingDataset):
        def byte_ranges(self, index):
            return [(f"{face_directory}/class0/{index:04}.JPEG", 0, None)]

    assert "byte_ranges" in get_advice(run_epoch(BlockingDataset(24))) and not disk.requests
    assert "byte_ranges" not in get_advice(run_epoch(ByteRangeDataset(24))) and disk.requests


@pytest.fixture(scope="module")
def large_image_directory(tmp_path_factory):
    return write_image_folder(
        tmp_path_factory.mktemp("large"), [encode_image(create_image(900, 1000), quality=95)] * 12
    )


@pytest.mark.parametrize(
    ("expected_text", "options"), [("`fastload pack`", {}), ("--max-side 512", {"max_side": 512})]
)
def test_recommended_pack_decodes_fewer_pixels(large_image_directory, tmp_path, expected_text, options):
    directory_loader = run_epoch(ImageFolder(large_image_directory, CROP_TRANSFORM))
    fastload.pack(large_image_directory, tmp_path / "pack", **options)
    pack_loader = run_epoch(fastload.PackedImageFolder(tmp_path / "pack", CROP_TRANSFORM))
    assert expected_text in get_cpu_bound_advice(directory_loader)
    assert "fastload pack" not in get_cpu_bound_advice(pack_loader)
    assert (
        get_counters(pack_loader)["pixels_decoded"] < 0.3 * get_counters(directory_loader)["pixels_decoded"]
    )


@pytest.mark.parametrize("scenario", ["small images", "no crop", "other formats"])
def test_pack_is_not_recommended_if_it_saves_no_decoding(photo_directory, tmp_path, scenario):
    files = [encode_image(create_image(300, 300), "PNG" if scenario == "other formats" else "JPEG")] * 12
    resize_transform = T.Compose([T.Resize(16), T.ToTensor()])
    root = photo_directory if scenario == "small images" else write_image_folder(tmp_path, files)
    loader = run_epoch(ImageFolder(root, resize_transform if scenario == "no crop" else CROP_TRANSFORM))
    assert "pack" not in get_cpu_bound_advice(loader)


def test_faster_sampler_reduces_sampling_time():
    def generate_slow_batches():
        for index in range(12):
            simulate_cpu_work(100)
            yield [index]

    slow, fast = (
        run_epoch(range(12), 1, False, batch_sampler=batches, num_workers=1)
        for batches in (generate_slow_batches(), [[index] for index in range(12)])
    )
    assert "a faster sampler" in get_advice(slow)
    assert get_last_epoch(fast)["sampling"] < get_last_epoch(slow)["sampling"]


def test_smaller_batches_reduce_transfer_time(monkeypatch):
    simulate_transfer_cost(monkeypatch)

    class ConstantImageDataset(RandomDataset):
        def __init__(self, dtype):
            self.count, self.image = 48, torch.ones(3, 600, 600, dtype=dtype)

        def __getitem__(self, index):
            return self.image

    wide, narrow = (
        run_epoch(ConstantImageDataset(dtype), num_workers=1) for dtype in (torch.float64, torch.uint8)
    )
    assert "smaller batches in bytes" in get_advice(wide)
    assert get_last_epoch(narrow)["transfer"] < get_last_epoch(wide)["transfer"]


@pytest.fixture
def slow_process_start(monkeypatch):
    start = BaseProcess.start
    monkeypatch.setattr(BaseProcess, "start", lambda process: advance_perf_counter(1000) or start(process))


def test_persistent_workers_start_once(slow_process_start):

    class PidDataset(RandomDataset):
        def __getitem__(self, index):
            return os.getpid()

    def run_training_step(batch):
        advance_perf_counter(20)
        return int(batch)

    def collect_pids(**options):
        loader = FastDataLoader(PidDataset(40), num_workers=1, **options)
        return {run_training_step(pid) for _ in range(2) for pid in loader}, get_advice(loader)

    (restarted, before), (persistent, after) = collect_pids(), collect_pids(persistent_workers=True)
    assert "persistent_workers=True" in before and "persistent_workers" not in after
    assert (len(restarted), len(persistent)) == (2, 1)


@pytest.mark.parametrize("batches", [1, 5])
def test_partial_epoch_gets_no_startup_recommendation(slow_process_start, batches):
    loader = FastDataLoader(range(1000), num_workers=2)
    for _ in zip(range(batches), loader, strict=False):
        pass
    assert not any(map(is_startup_recommendation, loader.report().to_dict()["advice"]))
    list(loader := FastDataLoader(range(batches), num_workers=2))
    assert any(map(is_startup_recommendation, loader.report().to_dict()["advice"]))
