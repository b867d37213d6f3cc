"""Runs a script with torch's DataLoader and with fastload's, and compares everything that it observes."""

import dataclasses
import gc
import os
import random
import time
from collections.abc import Mapping

import numpy as np
import torch
from hypothesis import settings
from PIL import Image
from torch.utils.data import DataLoader

import fastload
from fastload import FastDataLoader


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        if expected.is_nested:
            return assert_same(actual.unbind(), expected.unbind())
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        if expected.layout is torch.strided and expected.numel():
            assert actual.is_contiguous() or not expected.is_contiguous()  # or `.view` would fail
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Image.Image):
        assert (actual.mode, actual.info) == (expected.mode, expected.info)
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected


def limit_examples(count):
    """Returns Hypothesis settings for `count` examples, scaled by the EXAMPLES_PERCENT variable."""
    return settings(max_examples=max(1, count * int(os.environ.get("EXAMPLES_PERCENT", 100)) // 100))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_rng_states():
    return hash(random.getstate()), np.random.get_state()[1:3], torch.get_rng_state()


def assert_same_run(script, seed=0, **fastload_options):
    """Checks that `script(Loader)` returns the same under both loaders, and returns fastload's result."""
    runs = []
    for loader_class in (lambda *a, **k: FastDataLoader(*a, **k, **fastload_options), DataLoader):
        seed_all(seed)
        runs.append((script(loader_class), get_rng_states()))
    assert_same(*runs)
    return runs[0][0]


def run_epochs(loader, epoch_count=3):
    return [list(loader) for _ in range(epoch_count)]


def wait_until(condition, timeout_seconds=120):
    """Polls `condition` and returns its first truthy result. Raises TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{condition!r} was still false after {timeout_seconds} seconds")
        time.sleep(0.02)
    return result


def get_counters(loader):
    return fastload.report(loader).to_dict()["counters"]


def get_materializing_calls(loader):
    return {row["call"] for row in get_counters(loader)["forced"]}


def assert_same_batches(dataset, *arguments, epoch_count=1, **keywords):
    """Checks fastload's epochs against torch's, and returns the fastload loader for its counters."""
    loaders = []

    def script(Loader):
        loaders.append(Loader(dataset() if callable(dataset) else dataset, *arguments, **keywords))
        return run_epochs(loaders[-1], epoch_count)

    assert_same_run(script)
    return loaders[0]


def find_cyclic_garbage_types(function):
    """Returns the fastload types that `function()` leaves in reference cycles."""
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        function()
        gc.collect()
        return {type(value) for value in gc.garbage if str(type(value).__module__).startswith("fastload.")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
