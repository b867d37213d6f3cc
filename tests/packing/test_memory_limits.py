"""Packing uses bounded memory, and checks size limits before it copies data."""

import multiprocessing
import os
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from fastload import PackedDataset, PackedImageFolder, pack
from fastload.packing import external_sort, image_records, memory_limits
from fastload.packing.image_files import LabeledImageFiles
from tests.helpers.sample_data import create_image, encode_image, write_image_folder


@pytest.mark.parametrize(
    "create_sample",
    [
        lambda: np.broadcast_to(np.uint8(0), 2**31),
        lambda: torch.zeros(1).expand(2**29),
        lambda: [np.broadcast_to(np.uint8(0), 2**28)] * 8,
        lambda: [bytearray(2**21)] * 1024,
        lambda: ["a" * 2**20] * 65,
    ],
    ids=["an array", "a tensor", "several arrays", "bytearrays", "strings"],
)
def test_oversized_sample_is_rejected_before_copying(tmp_path, create_sample):
    tracemalloc.start()
    try:
        with pytest.raises(TypeError, match=r"2 GB|64 MB"):
            pack([create_sample()], tmp_path / "pack", skip_bad=True)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_oversized_file_is_rejected_before_reading(tmp_path, monkeypatch):
    os.truncate(write_image_folder(tmp_path / "data", [b""]) / "class0/0000.JPEG", 2**32)
    monkeypatch.setattr(LabeledImageFiles, "read_file", lambda *_: pytest.fail("it was read"))
    with pytest.raises(ValueError, match="4 GB"):
        pack(tmp_path / "data", tmp_path / "pack")


def test_memory_error_propagates_despite_skip_bad(tmp_path):
    class OutOfMemoryDataset(list):
        def __getitem__(self, index):
            raise MemoryError

    with pytest.raises(MemoryError):
        pack(OutOfMemoryDataset([0]), tmp_path / "pack", skip_bad=True)


@pytest.fixture
def inflight_tracker(monkeypatch):
    """Returns a function to call when a sample starts, and the in-flight sample count at each write."""
    started_count, inflight_counts, original_add_record = (
        multiprocessing.Value("i"),
        [],
        external_sort.ExternalSorter.add_record,
    )

    def record_start():
        with started_count.get_lock():
            started_count.value += 1

    def add_and_record(*arguments):
        inflight_counts.append(started_count.value - len(inflight_counts))
        original_add_record(*arguments)

    monkeypatch.setattr(external_sort.ExternalSorter, "add_record", add_and_record)
    return record_start, inflight_counts


@pytest.mark.filterwarnings("ignore:The dataset consumes")  # PIDs look random
@pytest.mark.parametrize("sample", [bytes(100_000), Image.new("L", (125, 100))], ids=["bytes", "pixels"])
def test_large_samples_limit_the_active_worker_count(tmp_path, monkeypatch, inflight_tracker, sample):
    monkeypatch.setattr(memory_limits, "MAX_INFLIGHT_RECORD_BYTES", 250_000)
    monkeypatch.setattr(memory_limits, "get_pixel_budget_bytes", lambda workers: 250_000)
    monkeypatch.setattr("fastload.packing.worker_pool.MAX_CHUNK_SAMPLES", 1)
    record_start, inflight_counts = inflight_tracker

    class LargeSampleDataset(list):
        def __getitem__(self, index):
            record_start()
            return sample, os.getpid()

    pack(LargeSampleDataset(range(40)), tmp_path / "pack", workers=8)
    assert len({pid for _, pid in PackedDataset(tmp_path / "pack")}) == 2 and max(inflight_counts) <= 4


def test_large_files_limit_read_ahead(tmp_path, monkeypatch, inflight_tracker):
    root = write_image_folder(tmp_path / "data", [data := encode_image(create_image(40, 40), "BMP")] * 40)
    monkeypatch.setattr(memory_limits, "MAX_INFLIGHT_RECORD_BYTES", 2 * len(data))
    monkeypatch.setattr(image_records, "_get_reader_count", lambda source: 32)
    record_start, inflight_counts = inflight_tracker
    monkeypatch.setattr(LabeledImageFiles, "read_file", lambda *_: record_start() or data)
    pack(root, tmp_path / "pack", workers=8)
    assert len(PackedImageFolder(tmp_path / "pack")) == 40 and max(inflight_counts) <= 4


def test_large_images_limit_concurrent_decodes(tmp_path, monkeypatch):
    root = write_image_folder(tmp_path / "data", [encode_image(create_image(100, 100), "PNG")] * 16)
    monkeypatch.setattr(
        memory_limits,
        "get_pixel_budget_bytes",
        lambda workers: 2 * memory_limits.estimate_decode_bytes((100, 100)),
    )
    barrier, active_calls, counts, original_encode_jpeg = (
        threading.Barrier(2, timeout=30),
        [],
        [],
        image_records.ImageTranscoder.encode_jpeg,
    )

    def encode_and_count(self, image):
        active_calls.append(None)
        barrier.wait()
        result = original_encode_jpeg(self, image)
        counts.append(len(active_calls))
        active_calls.pop()
        return result

    monkeypatch.setattr(image_records.ImageTranscoder, "encode_jpeg", encode_and_count)
    pack(root, tmp_path / "pack", workers=8, max_side=50)
    assert max(counts) == 2


def test_bucket_batches_use_actual_record_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(external_sort, "_BATCH_BYTES", 5000)
    sorter = external_sort.ExternalSorter(tmp_path / "buckets", np.ones(30, np.int64))
    for position in reversed(range(30)):
        sorter.add_record(position, bytes([position]) * 2000)
    batches = list(map(list, sorter.drain_sorted_batches()))
    assert batches == [
        [(index, bytes([index]) * 2000) for index in (first, first + 1)] for first in range(0, 30, 2)
    ]
