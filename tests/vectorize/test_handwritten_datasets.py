"""Common patterns of custom `__getitem__` methods are vectorized, and match torch."""

import collections

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

from fastload import FastDataLoader
from tests.helpers.oracle import assert_same_batches, find_cyclic_garbage_types, get_counters
from tests.vectorize.dataset_builder import (
    ROW_COUNT,
    ColumnDataset,
    compile_dataset,
    count_vectorized_batches,
    observe_epoch,
)

pytestmark = pytest.mark.timeout(120)
TO_TENSOR_BODY = "return torch.tensor(self.floats[i]), torch.tensor(self.labels[i], dtype=torch.long)"


@pytest.mark.parametrize(
    "body",
    [
        "return self.floats[i], self.labels[i]",
        "return self.tensor[i], self.longs[i]",
        TO_TENSOR_BODY,
        "return torch.tensor(self.doubles[self.labels[i]], dtype=torch.float32), self.names[i]",
        "a, b, c, d = self.lists[i]\nreturn a, b, self.ints[i]",
        "return self.fortran[i : i + 8], self.fortran[i + 4 : i + 12, -1]",
        "window = torch.from_numpy(self.tokens[i : i + 9].astype(np.int64))\nreturn window[:-1], window[1:]",
        "return {key: torch.as_tensor(column[i]) for key, column in self.fields.items()}",
        "row = self.frame.iloc[i]\nreturn torch.tensor(row[self.inputs].to_numpy(np.float32)), row['c']",
        "return self.frame.loc[i, 'd'], torch.FloatTensor(self.numbers.iloc[i, :2].values)",
        "if torch.is_tensor(i):\n i = i.tolist()\nreturn self.floats[i]",
        "x = self.floats[i]\nreturn self.transform(x) if self.transform else x",
        "return self.double_value(torch.from_numpy(self.cube[i]).permute(2, 0, 1).float() / 255) - 1",
        "return torch.LongTensor(self.records[i]['x']), self.records[i]['y']",
        "ids = same = [101]\nids += self.lists[i]\nmore = ids + self.lists[i]\nreturn same, more",
        "ids = self.longs[i : i + 8]\nreturn ids.ne(0), self.tensor[i].sub(self.scale).div(255)",
    ],
)
def test_common_bodies_are_vectorized(body):
    assert count_vectorized_batches(body) >= 2  # the first batch may run eagerly, to emit warnings


@pytest.mark.parametrize(
    "body",
    [
        "return torch.tensor(self.ragged[i])",
        "return torch.tensor(self.mixed[i])",
        "return torch.tensor(self.with_nan[i]).long()",
        "return torch.tensor(int(self.with_nan[i]))",
        "return torch.tensor(self.with_overflow[i].astype(np.float32))",
        "return torch.tensor(self.tensor[i + 17])",
    ],
)
def test_only_the_batch_with_an_irregular_row_falls_back(body):
    assert count_vectorized_batches(body, shuffle=False) in (1, 2)


@pytest.mark.parametrize(
    "indices", [[-1, -2, 5] * 50, list(np.arange(150)), torch.arange(150), [3, 1000] * 75]
)
def test_negative_non_int_and_out_of_range_indices_match_torch(indices):
    count_vectorized_batches(TO_TENSOR_BODY, shuffle=False, sampler=indices)


@pytest.mark.parametrize(
    "mutate_dataset",
    [
        lambda dataset: dataset.floats.__imul__(2),
        lambda dataset: setattr(dataset, "floats", dataset.floats[::-1].astype(np.float64)),
        lambda dataset: setattr(dataset, "scale", dataset.scale + 1),
        lambda dataset: setattr(dataset, "transform", lambda x: x + np.random.rand()),
        lambda dataset: setattr(type(dataset), "double_value", lambda self, value: value - 1),
        lambda dataset: dataset.ints.reverse(),
        lambda dataset: dataset.frame.__setitem__("c", dataset.frame["c"] + 1),
        lambda dataset: dataset.frame.iloc.__setitem__((slice(None), 2), 7),
        lambda dataset: dataset.inputs.reverse(),
    ],
)
def test_mutation_between_batches_matches_torch(mutate_dataset):
    body = (
        "x = self.double_value(self.floats[i]) * self.scale\n"
        "cells = self.frame.iloc[i][self.inputs].to_numpy(dtype=np.float32)\n"
        "return self.transform(x) if self.transform else x, self.ints[i], cells"
    )
    assert count_vectorized_batches(body, mutate_dataset)


def test_memmap_is_vectorized(tmp_path):
    def build_dataset():
        dataset = compile_dataset("return torch.from_numpy(self.tokens[i : i + 8].astype(np.int64))")
        dataset.tokens.tofile(tmp_path / "tokens.bin")
        dataset.tokens = np.memmap(tmp_path / "tokens.bin", np.uint16, "r")
        return dataset

    assert count_vectorized_batches(build_dataset) == 3


@pytest.mark.parametrize("num_workers", [0, 2])
def test_subset_and_concat_dataset_are_vectorized(num_workers):
    def build_dataset():
        halves = torch.utils.data.random_split(
            compile_dataset(TO_TENSOR_BODY), [0.5, 0.5], torch.Generator().manual_seed(1)
        )
        return ConcatDataset([halves[1], Subset(compile_dataset(TO_TENSOR_BODY), np.arange(ROW_COUNT // 2))])

    assert count_vectorized_batches(build_dataset, num_workers=num_workers) == 3


@pytest.mark.fork
def test_no_workers_start_and_the_epoch_reads_a_copy(monkeypatch):
    def mutate_dataset(dataset):
        dataset.floats += 1

    _, expected = observe_epoch(DataLoader, compile_dataset(TO_TENSOR_BODY), mutate_dataset, num_workers=2)
    monkeypatch.setattr("os.fork", None)
    assert (
        observe_epoch(FastDataLoader, compile_dataset(TO_TENSOR_BODY), mutate_dataset, num_workers=2)[1]
        == expected
    )


class WorkerIdDataset(ColumnDataset):
    def __getitem__(self, index):
        return self.floats[index], get_worker_info().id


def test_dataset_that_calls_get_worker_info_runs_in_workers():
    assert not get_counters(assert_same_batches(WorkerIdDataset, 128, num_workers=2))["batches_gathered"]


def test_report_names_the_line_that_prevented_vectorization():
    loader, _ = observe_epoch(FastDataLoader, compile_dataset("x = self.floats[i]\nreturn np.sort(x)"))
    assert "script.py:4: it calls sort" in str(loader.report())


@pytest.mark.parametrize(
    "window", ["self.series.iloc[i : i + 4]", "self.series.iloc[i : i + 4].astype('f4')"]
)
def test_torch_raises_for_a_window_of_a_series_without_label_0(window):
    def build_dataset():
        dataset = compile_dataset(f"return torch.tensor({window}, dtype=torch.float32)")
        dataset.series = dataset.frame["a"].set_axis(dataset.frame.index - 3)
        return dataset

    assert not count_vectorized_batches(build_dataset, shuffle=False)


class TokenizerOutput(collections.UserDict):
    def __getitem__(self, key):
        return self.data[key]


@pytest.mark.parametrize(
    "body",
    [
        "return {key: torch.tensor(column[i]) for key, column in self.encodings.items()}",
        "return self.frame.loc[i, self.features].to_numpy(np.float32)",
        "return self.numbers.iloc[i][self.features].to_numpy(copy=True)",
    ],
)
def test_tokenizer_mapping_and_column_index_are_vectorized(body):
    def build_dataset():
        dataset = compile_dataset(body)
        dataset.encodings, dataset.features = TokenizerOutput(ids=dataset.lists), dataset.frame.columns[:2]
        return dataset

    assert count_vectorized_batches(build_dataset) >= 2


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "body",
    [
        TO_TENSOR_BODY,
        "return np.sort(self.floats[i])",
        "return self.with_nan[i] + self.frame.a[i]",
        "import os\nreturn 1",
    ],
)
def test_epoch_creates_no_reference_cycles(body, num_workers):
    dataset = compile_dataset(body)
    assert not find_cyclic_garbage_types(lambda: list(FastDataLoader(dataset, 128, num_workers=num_workers)))
