"""Large fields are uploaded directly from a worker's memory. The tests run against `FakeCuda`."""

import ctypes
import gc
import os

import pytest
import torch
from torch.utils.data import DataLoader

from fastload import FastDataLoader
from fastload.device import pinned_memory
from fastload.system import resources
from fastload.workers import segment
from tests.device.collate_functions import collate_channels_last
from tests.helpers.fake_cuda import disable_host_waits, simulate_training
from tests.helpers.oracle import assert_same, wait_until
from tests.helpers.sample_data import LargeSampleDataset, RandomDataset

FIELD_BYTES = 2 * 20_000 * 4


def flatten_batches(batches):
    return [field for batch in batches for field in batch]


def assert_transfers_match_torch(fake_cuda, loader):
    assert_same(
        simulate_training(fake_cuda, loader), flatten_batches(DataLoader(loader.dataset, loader.batch_size))
    )


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_large_fields_are_not_staged(fake_cuda, start_method):
    assert_transfers_match_torch(
        fake_cuda,
        FastDataLoader(
            LargeSampleDataset(40), 2, num_workers=2, multiprocessing_context=start_method, device="cuda"
        ),
    )
    assert fake_cuda.direct_upload_sizes == [FIELD_BYTES] * 20 and not fake_cuda.data_races


def raise_driver_error(*_):
    raise RuntimeError("CUDA reports CUDA_ERROR_INVALID_VALUE")


def get_fallback_reasons(loader):
    return " ".join(loader.report().to_dict()["fallbacks"].values())


@pytest.mark.parametrize("cause", ["was refused: CUDA reports", "share of the free memory"])
def test_failed_registration_falls_back_to_staging_and_is_reported(
    fake_cuda, monkeypatch, allow_fallback, cause
):
    attempts = []
    fake_cuda.register_host_memory = lambda *arguments: raise_driver_error(attempts.append(arguments))
    if "memory" in cause:
        monkeypatch.setattr(resources, "get_available_memory", lambda: 32 << 20)
    assert_transfers_match_torch(
        fake_cuda, loader := FastDataLoader(LargeSampleDataset(40), 2, num_workers=1, device="cuda")
    )
    assert (
        len(attempts) == ("refused" in cause)
        and not fake_cuda.direct_upload_sizes
        and not fake_cuda.data_races
    )
    assert cause in get_fallback_reasons(loader)


def collate_non_dense(rows):
    return [collate_channels_last(rows)[0][:, :, :, :90]]


@pytest.mark.parametrize("collate_fn", [collate_channels_last, collate_non_dense])
def test_only_a_non_dense_field_is_staged_and_reported(fake_cuda, allow_fallback, collate_fn):
    loader = FastDataLoader(LargeSampleDataset(8), 2, num_workers=1, collate_fn=collate_fn, device="cuda")
    expected = [
        field.clone()
        for field in flatten_batches(DataLoader(LargeSampleDataset(8), 2, collate_fn=collate_fn))
    ]
    actual = simulate_training(fake_cuda, loader)
    assert_same(actual, expected)
    assert actual[0].is_contiguous(memory_format=torch.channels_last) and not fake_cuda.data_races
    is_staged = collate_fn is collate_non_dense
    assert (
        len(fake_cuda.direct_upload_sizes) == (0 if is_staged else 4)
        and ("not dense" in get_fallback_reasons(loader)) == is_staged
    )


def test_a_mapping_that_cannot_be_unregistered_stays_mapped(fake_cuda, monkeypatch, caplog):
    monkeypatch.setattr(pinned_memory, "_retained_mappings", [])
    fake_cuda.unregister_host_memory = raise_driver_error
    simulate_training(
        fake_cuda, loader := FastDataLoader(LargeSampleDataset(4), 2, num_workers=1, device="cuda")
    )
    loader.close()
    assert wait_until(lambda: gc.collect() is None or pinned_memory._retained_mappings)
    assert [mapping.data_ptr() for mapping in pinned_memory._retained_mappings] == list(
        fake_cuda.registered_ranges
    )
    assert "Could not unpin" in caplog.text


def test_a_field_that_stays_on_the_host_is_not_in_registered_memory(fake_cuda):
    loader = FastDataLoader([(torch.ones(30_000),) * 2] * 4, num_workers=1, device="cuda", keep_on_host=[0])
    host_fields = [batch[0] for batch in loader]
    assert len(fake_cuda.direct_upload_sizes) == 4 and all(
        fake_cuda.find_registration(field) is None for field in host_fields
    )


@pytest.mark.parametrize("should_wait", [True, False])
def test_freed_segment_is_unregistered_after_its_copies_complete(fake_cuda, should_wait):
    if not should_wait:
        fake_cuda.wait_on_host = lambda _: None
    loader = FastDataLoader(LargeSampleDataset(4), 2, num_workers=1, device="cuda")
    list(loader)
    assert len(fake_cuda.registered_ranges) == 1
    loader.close()
    assert wait_until(lambda: gc.collect() is None or not fake_cuda.registered_ranges)
    assert ("memory was unregistered before its copy ran" in fake_cuda.data_races) != should_wait


class FailingTransferLeaf:
    def to(self, device):
        raise KeyError(device)


@pytest.mark.parametrize("should_wait", [True, False])
def test_a_batch_that_fails_to_start_holds_its_blocks_until_they_are_read(fake_cuda, should_wait):
    if not should_wait:
        disable_host_waits(fake_cuda, "_enqueue_on_copy_stream")
    with pytest.raises(KeyError):
        list(
            FastDataLoader([[torch.ones(30_000), FailingTransferLeaf()]], None, num_workers=1, device="cuda")
        )
    assert len(fake_cuda.direct_upload_sizes) == 1 and any(fake_cuda.pending_reads.values()) != should_wait


def test_forked_child_does_not_unregister(fake_cuda):
    loader = FastDataLoader(LargeSampleDataset(4), 2, num_workers=1, device="cuda")
    list(loader)
    if (child := os.fork()) == 0:
        try:
            del loader
            gc.collect()
        finally:
            os._exit(10 * len(fake_cuda.registered_ranges) + len(pinned_memory._retained_mappings))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11


def test_close_frees_an_arena_inherited_by_other_workers(fake_cuda):
    first, second = (FastDataLoader(LargeSampleDataset(8), 2, num_workers=1, device="cuda") for _ in range(2))
    simulate_training(fake_cuda, first)
    (arena,) = first._fastload.pool_cache._arenas
    with open(os.dup(arena._segments[0].descriptor)) as file:
        active_iterator = iter(second)
        first.close()
        assert os.fstat(file.fileno()).st_blocks == 0 and len(list(active_iterator)) == 4


class ShrinkingSampleDataset(RandomDataset):
    """The first two samples are far larger than the others, so their pages become unused."""

    def __getitem__(self, index):
        return (torch.full((1_000_000 if index < 2 else 20_000,), float(index)),)


@pytest.mark.fork
@pytest.mark.parametrize("keeps_pages", [True, False])
def test_registered_pages_are_never_discarded(fake_cuda, monkeypatch, keeps_pages):
    """A GPU would keep reading discarded pages. Here, the end of the second batch would become zeros."""
    if not keeps_pages:
        discard = segment.SharedMemorySegment.discard_pages

        monkeypatch.setattr(
            segment.SharedMemorySegment,
            "discard_pages",
            lambda self, offset, size, *_, **__: discard(self, offset, size, True),
        )
    loader = FastDataLoader(ShrinkingSampleDataset(60), num_workers=1, device="cuda")
    simulate_training(fake_cuda, loader)
    (address,) = fake_cuda.registered_ranges
    assert (ctypes.c_float.from_address(address + 7_900_000).value == 1) == keeps_pages


def test_changing_device_to_cuda_creates_a_new_arena(fake_cuda):
    loader = FastDataLoader(LargeSampleDataset(8), 2, num_workers=1, persistent_workers=False)
    retained_batches = list(loader)
    loader.device = "cuda"
    assert_transfers_match_torch(fake_cuda, loader)
    assert len(fake_cuda.direct_upload_sizes) == 4 and not fake_cuda.data_races
    assert_same(flatten_batches(retained_batches), flatten_batches(DataLoader(LargeSampleDataset(8), 2)))
