"""Builds a dataset from the source of its `__getitem__`, and compares an epoch over it with torch's."""

import random
import textwrap
import warnings

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from fastload import FastDataLoader
from fastload.system.content_hash import compute_content_hash
from tests.helpers.oracle import get_counters, get_rng_states, seed_all

ROW_COUNT, BATCH_SIZE = 384, 128


class ColumnDataset(Dataset):
    """Holds one column of each type that datasets commonly store."""

    scale, transform, mode, width = 0.5, None, "train", 4

    def __init__(self):
        rng, row_count = np.random.default_rng(0), ROW_COUNT + 16
        self.floats, self.doubles = (
            rng.standard_normal((row_count, 6), np.float32),
            rng.random((row_count, 6)),
        )
        self.fortran, self.cube = (
            np.asfortranarray(self.doubles),
            rng.integers(0, 256, (row_count, 3, 4, 2), "u1"),
        )
        self.labels, self.shorts = rng.integers(0, 9, row_count), rng.integers(-300, 300, row_count, np.int16)
        self.tokens, self.flags = rng.integers(0, 60_000, row_count, np.uint16), self.labels > 3
        self.with_nan = np.where(np.arange(row_count) == 200, np.nan, rng.random(row_count) * 9)
        self.with_overflow = np.where(np.arange(row_count) == 77, 1e300, 1.0)
        self.tensor, self.longs = torch.from_numpy(self.floats.copy()), torch.from_numpy(self.labels.copy())
        self.ints, self.reals, self.lists = (
            self.labels.tolist(),
            self.with_nan.tolist(),
            self.cube[:, 0, :, 0].tolist(),
        )
        self.mixed = [1.5 if index == 300 else index for index in range(row_count)]
        self.ragged = [[1] * (3 if index == 140 else 2) for index in range(row_count)]
        self.names = [f"row {index}" for index in range(row_count)]
        self.records = [{"x": row, "y": label} for row, label in zip(self.lists, self.ints, strict=True)]
        self.fields = {"ids": self.lists, "label": self.longs}
        self.frame = pd.DataFrame(
            {"a": self.floats[:, 0], "b": self.with_nan, "c": self.labels, "d": self.names}
        )
        self.numbers, self.inputs = self.frame[["a", "b", "c"]], ["a", "c"]
        self.log, self.calls = [], 0

    def __len__(self):
        return ROW_COUNT

    def double_value(self, value):
        return value * 2


def compile_dataset(body):
    namespace = {
        "np": np,
        "torch": torch,
        "random": random,
        "ColumnDataset": ColumnDataset,
        "__name__": "script",
    }
    source = "class ScriptDataset(ColumnDataset):\n def __getitem__(self, i):\n" + textwrap.indent(body, "  ")
    exec(compile(source, "script.py", "exec"), namespace)
    return namespace["ScriptDataset"]()


def observe_epoch(loader_class, dataset, after_batch=None, **options):
    """Runs one epoch. Returns the loader, and a record of its batches, errors, warnings and side effects."""
    seed_all(0)
    loader, results = loader_class(dataset, **{"batch_size": BATCH_SIZE, "shuffle": True} | options), []
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("default")
        batches = iter(loader)
        for _ in range(len(loader)):
            try:
                results.append(compute_content_hash(next(batches), with_strides=True))
            except Exception as error:
                results.append(type(error))
            if after_batch:
                after_batch(dataset)
    # torch emits each UserWarning only once per process.
    warning_messages = {
        str(warning.message) for warning in caught_warnings if warning.category is RuntimeWarning
    }
    state = {
        name: value for name, value in getattr(dataset, "__dict__", {}).items() if name in _MUTABLE_ATTRIBUTES
    }
    return loader, (results, warning_messages, compute_content_hash([state, get_rng_states()]))


_MUTABLE_ATTRIBUTES = ("log", "calls", "floats", "doubles", "tensor", "lists", "records")


def count_vectorized_batches(body_or_factory, after_batch=None, **options):
    """Asserts that an epoch matches torch's, and returns the number of vectorized batches."""
    (loader, actual), (_, expected) = (
        observe_epoch(
            loader_class,
            compile_dataset(body_or_factory) if isinstance(body_or_factory, str) else body_or_factory(),
            after_batch,
            **options,
        )
        for loader_class in (FastDataLoader, DataLoader)
    )
    assert actual == expected
    return get_counters(loader)["batches_gathered"]
