"""Tests that a DataLoader subclass can use the names of fastload's options for its own attributes."""

import copy
import dataclasses

import pytest
import torch

from fastload import FastDataLoader
from fastload.options import LoaderOptions
from tests.helpers.sample_data import FaultyDataset

ROWS = torch.arange(4.0)


def create_subclass(name, value, definition_style):
    signature = "def __init__(self, rows):"
    source = {
        "before": f"{signature} self.{name} = value; Base.__init__(self, rows, 2)",
        "after": f"{signature} Base.__init__(self, rows, 2); self.{name} = value",
        "class": f"{name} = value\n{signature} Base.__init__(self, rows, 2)",
        "property": f"{name} = property(lambda _: value)\n{signature} Base.__init__(self, rows, 2)",
    }[definition_style]
    members = {}
    namespace = {"Base": FastDataLoader, "value": value}
    exec(f"{source}\ndef get_value(self): return self.{name}", namespace, members)
    return type("CustomLoader", (FastDataLoader,), members)


@pytest.mark.parametrize("definition_style", ["before", "after", "class", "property"])
@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(LoaderOptions)])
def test_subclass_attribute_is_preserved_and_sets_no_option(name, definition_style):
    for value in ("meta", True):
        loader = create_subclass(name, value, definition_style)(ROWS)
        for candidate in (loader, copy.deepcopy(loader)):
            assert candidate.get_value() == value and LoaderOptions.from_loader(candidate) == LoaderOptions()
            assert torch.equal(torch.cat(list(candidate)), ROWS)


def test_subclass_can_forward_or_assign_options():
    class ForwardingLoader(FastDataLoader):
        def __init__(self, rows, device):
            self.device = device
            super().__init__(rows, 2, device=device)

    class AssigningLoader(FastDataLoader):
        def __init__(self, rows):
            super().__init__(rows, 2)
            self.on_error = "replace"

    loader = ForwardingLoader(ROWS, "meta")
    assert next(iter(loader)).is_meta and len(list(AssigningLoader(FaultyDataset(8, 1, OSError)))) == 4
    for candidate in (loader, AssigningLoader(ROWS), FastDataLoader(ROWS)):
        candidate.device = "cpu" if candidate is loader else "meta"
        assert next(iter(candidate)).device.type == candidate.device
