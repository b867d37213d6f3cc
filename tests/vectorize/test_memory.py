"""A vectorized fetch allocates in proportion to a batch, and keeps no array after the epoch."""

import random
import tracemalloc
import warnings
import weakref

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from fastload import FastDataLoader
from tests.helpers.oracle import assert_same, get_counters, limit_examples
from tests.vectorize.body_generator import NUMERIC_COLUMNS, generate_body
from tests.vectorize.dataset_builder import BATCH_SIZE, ROW_COUNT, compile_dataset, count_vectorized_batches

pytestmark = pytest.mark.timeout(120)
MAX_EXTRA_BYTES = 1 << 20
LARGE_COLUMN_BYTES = 4 << 20
VIEW_TEMPLATES = [
    "#",
    "#.reshape(-1, *#.shape[1:])",
    "np.asarray(#)",
    "torch.as_tensor(#)",
    "#[None].squeeze(0)",
    "[#, #][0]",
]


def measure_peak_bytes(loader):
    """Returns the peak allocation of an epoch, which excludes torch's and Arrow's own allocators."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore"):
            for _ in loader:
                pass
    except Exception:  # many generated bodies raise, as they do under torch
        pass
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak_bytes


def assert_bounded_allocation(dataset, batch_size=BATCH_SIZE):
    """Compares the peak allocation with torch's, and returns the number of vectorized batches."""
    options = {"batch_size": batch_size, "sampler": range(2 * batch_size)}
    measure_peak_bytes(FastDataLoader(dataset, **options))  # runs the imports and self-tests
    loader = FastDataLoader(dataset, **options)
    actual, expected = measure_peak_bytes(loader), measure_peak_bytes(DataLoader(dataset, **options))
    assert actual <= expected + MAX_EXTRA_BYTES
    return get_counters(loader)["batches_gathered"]


def create_large_dataset(body):
    dataset = compile_dataset(body)
    for name in NUMERIC_COLUMNS:
        if f"self.{name}" in body:
            column = getattr(dataset, name)
            large = np.concatenate([np.asarray(column)] * (LARGE_COLUMN_BYTES // column.nbytes))
            large = np.asfortranarray(large) if name == "fortran" else large
            setattr(dataset, name, torch.from_numpy(large) if torch.is_tensor(column) else large)
    return dataset


@pytest.mark.parametrize("shard_index", range(4))
def test_generated_bodies_allocate_in_proportion_to_a_batch(shard_index):
    example_count, vectorized_count = max(12, limit_examples(50).max_examples), 0
    for seed in range(shard_index * example_count, (shard_index + 1) * example_count):
        (body, _), rng = generate_body(seed), random.Random(seed)
        for name in NUMERIC_COLUMNS:
            body = body.replace(
                f"self.{name}[", rng.choice(VIEW_TEMPLATES).replace("#", f"self.{name}") + "["
            )
        print(body, end="\n\n")
        vectorized_count += bool(assert_bounded_allocation(create_large_dataset(body)))
        count_vectorized_batches(body)
    assert vectorized_count


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize(
    "expression",
    [
        "self.tokens.reshape(-1, 16)[i].astype(np.int64)",
        "torch.from_numpy(self.tokens).view(-1, 16)[i].long()",
        "np.asarray(self.tokens).reshape(16, -1).T[i].copy()",
        "torch.as_tensor(self.tokens.view(np.int32))[i : i + 4]",
    ],
)
def test_a_view_of_a_whole_memmap_is_vectorized_without_a_copy(tmp_path, mode, expression):
    np.arange(LARGE_COLUMN_BYTES).astype(np.int16).tofile(tmp_path / "tokens.bin")

    def build_dataset():
        dataset = compile_dataset(f"return {expression}")
        dataset.tokens = np.memmap(tmp_path / "tokens.bin", np.int16, mode)
        return dataset

    assert assert_bounded_allocation(build_dataset())
    assert count_vectorized_batches(build_dataset) >= 2


@pytest.mark.parametrize(
    "mutate_dataset",
    [
        lambda dataset: dataset.floats.__imul__(2),
        lambda dataset: setattr(dataset, "floats", dataset.floats[::-1]),
    ],
)
@pytest.mark.parametrize("view", ["reshape(-1, 3)", "astype(np.float64)", "T.reshape(-1, 3)"])
def test_a_call_on_a_whole_array_reflects_later_changes(view, mutate_dataset):
    count_vectorized_batches(f"return self.floats.{view}[i]", mutate_dataset)


@pytest.mark.parametrize(
    "expression",
    [
        "self.shards[i % 2][i // 2]",
        "self.shards[i % 2][0, :4]",
        "self.wide[i, [0, 2]]",
        "(self.wide * 2)[i, 0]",
        "self.wide.astype(np.int16)[i, 0]",
        "self.long_list[i:][0]",
    ],
)
def test_a_large_intermediate_value_is_not_copied_for_each_sample(expression):
    dataset = compile_dataset(f"return {expression}")
    dataset.wide, dataset.long_list = np.ones((64, 1 << 16), np.uint8), [0] * (1 << 16)
    dataset.shards = [dataset.wide, dataset.wide]
    assert_bounded_allocation(dataset, batch_size=32)


def test_a_shuffled_arrow_table_is_read_without_a_copy():
    row_count = 1 << 19
    table = datasets.Dataset.from_dict({"flag": np.arange(row_count) % 3 == 0}).shuffle(seed=0)
    assert assert_bounded_allocation(table) == 2


@pytest.mark.fork
@pytest.mark.parametrize("first_long_index", [0, ROW_COUNT - 100])
@pytest.mark.parametrize("source", ["pandas", "arrow", "memory-mapped arrow"])
def test_strings_count_towards_the_limit_of_the_copy(tmp_path, monkeypatch, source, first_long_index):
    monkeypatch.setattr("fastload.iterator.executor_factory._MAX_DATASET_COPY_BYTES", 1 << 20)
    columns = {"text": ["x" * (20_000 if index >= first_long_index else 1) for index in range(ROW_COUNT)]}
    if source == "pandas":
        dataset = compile_dataset("return self.frame.iloc[i]['text']")
        dataset.frame = pd.DataFrame(columns, dtype="string[pyarrow]")
    else:
        dataset = datasets.Dataset.from_dict(columns)
    if source == "memory-mapped arrow":
        dataset.save_to_disk(tmp_path)
        dataset = datasets.load_from_disk(tmp_path)
    loader = FastDataLoader(dataset, BATCH_SIZE, num_workers=2)
    batches = iter(loader)
    assert len(batches._workers) == 2
    assert_same(list(batches), list(DataLoader(dataset, BATCH_SIZE)))
    assert get_counters(loader)["batches_gathered"] == 3


@pytest.mark.fork
def test_short_strings_need_no_workers(monkeypatch):
    dataset = compile_dataset("return self.frame.iloc[i]['d'], self.floats[i]")
    monkeypatch.setattr("os.fork", None)
    assert_same(list(FastDataLoader(dataset, 128, num_workers=2)), list(DataLoader(dataset, 128)))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("is_exhausted", [True, False])
@pytest.mark.parametrize(
    "wrap_dataset", [lambda dataset: dataset, lambda dataset: ConcatDataset([Subset(dataset, range(256))])]
)
def test_the_loader_keeps_no_array_after_an_epoch(wrap_dataset, is_exhausted, num_workers):
    dataset = compile_dataset("return self.floats[i], self.frame.iloc[i]['a']")
    loader = FastDataLoader(wrap_dataset(dataset), BATCH_SIZE, num_workers=num_workers)
    for _ in range(4):
        batches, batch_count = iter(loader), get_counters(loader)["batches_gathered"]
        assert_same(next(batches), next(iter(DataLoader(loader.dataset, BATCH_SIZE))))
        assert get_counters(loader)["batches_gathered"] > batch_count
        if is_exhausted:
            list(batches)
        else:
            del batches
        dataset.floats.resize((len(dataset.floats) + 1, 6))  # raises if anything else references it
        references = weakref.ref(dataset.floats), weakref.ref(dataset.frame)
        dataset.floats, dataset.frame = dataset.floats + 1, dataset.frame.copy()
        assert [reference() for reference in references] == [None, None]


def test_the_loader_keeps_no_tensor_of_a_tensor_dataset():
    dataset = TensorDataset(torch.arange(ROW_COUNT))
    loader, reference = FastDataLoader(dataset, BATCH_SIZE), weakref.ref(dataset.tensors[0])
    assert_same(list(loader), list(DataLoader(dataset, BATCH_SIZE)))
    dataset.tensors = (torch.zeros(ROW_COUNT),)
    assert reference() is None
    assert get_counters(loader)["batches_gathered"] == 3
