"""Determines the state of every fast path by loading small datasets and running the self-tests."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from fastload.image import native, png
from fastload.image.jpeg import turbojpeg_decoder
from fastload.image.ops.base import OPERATIONS_BY_NAME
from fastload.image.pixels import make_test_pixels, to_image
from fastload.loader import FastDataLoader
from fastload.system import fallback
from fastload.system.content_hash import compute_content_hash
from fastload.tracing.copying import create_scratch_trace
from fastload.tracing.hook import HOOKS_BY_TARGET
from fastload.verification.verifier import list_verifiers

_SAMPLE_COUNT, _ROW_COUNT = 6, 256


class FastPathState(NamedTuple):
    """A fast path's state, as `fastload doctor` prints it."""

    description: str
    is_failure: bool = False  # it is off although its requirements are met


class _FastPathProbe(NamedTuple):
    """A dataset that must use a fast path."""

    name: str
    module_name: str  # the required library
    counter_path: str  # the entry of the report's counters that proves that the fast path ran
    create_dataset: Callable[[], Any]
    disabled_reason: str = ""  # why it is expected to be off in this environment
    batch_size: int = _SAMPLE_COUNT


class _SingleFileDataset(Dataset[Any]):
    """Loads one file for every sample, as a hand-written Dataset would."""

    def __init__(self, load: Callable[[str], Any], path: Path) -> None:
        self.load, self.path = load, str(path)

    def __len__(self) -> int:
        return _SAMPLE_COUNT

    def __getitem__(self, index: int) -> Any:
        return self.load(self.path)


# Vectorization traces only user code, so these classes are compiled under a module name outside fastload.
_ROW_DATASETS_SOURCE = """
class ArrayRows:
    def __init__(self, table): self.table = table
    def __len__(self): return len(self.table)
    def __getitem__(self, index): return self.table[index, :2], self.table[index, 2]
class FrameRows(ArrayRows):
    def __getitem__(self, index): return self.table.iloc[index]["a"]
"""


def _create_transform(module_name: str) -> Any:
    transforms = sys.modules[module_name]
    transform_list = [
        transforms.RandomResizedCrop(64),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
    return transforms.Compose(transform_list)


def _list_probes(directory: Path) -> Iterator[_FastPathProbe]:
    (directory / "class").mkdir()
    jpeg_path, png_path, npy_path = directory / "class/a.jpg", directory / "a.png", directory / "a.npy"
    for path in (jpeg_path, png_path):
        to_image(make_test_pixels(3, 120, 160)).save(path, quality=95)
    np.save(npy_path, table := make_test_pixels(1, _ROW_COUNT, 3)[0])
    modules, v1, v2 = sys.modules, "torchvision.transforms", "torchvision.transforms.v2"
    png_disabled_reason = "" if png.is_available() else "deflate or pyspng is not installed"

    def load_with_pillow(path: str) -> Any:
        return np.array(Image.open(path).convert("RGB").resize((64, 64)))

    def load_with_torchcodec(path: str) -> Any:
        return modules["torchcodec.decoders"].decode_image(path)

    yield _FastPathProbe(
        "Pillow: JPEG files", "PIL", "native.decode", lambda: _SingleFileDataset(load_with_pillow, jpeg_path)
    )
    yield _FastPathProbe(
        "Pillow: PNG files",
        "PIL",
        "native.decode_png",
        lambda: _SingleFileDataset(load_with_pillow, png_path),
        png_disabled_reason,
    )
    for module_name in (v1, v2):
        yield _FastPathProbe(
            f"{module_name}: Compose over ImageFolder",
            "torchvision",
            "images_shortcut",
            lambda name=module_name: modules["torchvision.datasets"].ImageFolder(  # type: ignore[misc]
                directory, _create_transform(name)
            ),
        )
    yield _FastPathProbe(
        "torchvision: decode_image",
        "torchvision",
        "native.decode",
        lambda: _SingleFileDataset(modules["torchvision.io"].read_image, jpeg_path),
    )
    has_image_decoders = hasattr(modules.get("torchcodec.decoders"), "decode_image")
    yield _FastPathProbe(
        "torchcodec: decode_image",
        "torchcodec",
        "native.decode",
        lambda: _SingleFileDataset(load_with_torchcodec, jpeg_path),
        "" if has_image_decoders else "this torchcodec has no image decoders",
    )
    yield _FastPathProbe(
        "OpenCV: imread",
        "cv2",
        "native.decode_png",
        lambda: _SingleFileDataset(lambda path: modules["cv2"].imread(path), png_path),
        png_disabled_reason or ("" if native.IS_COMPILED else "it needs the C extension"),
    )
    yield _FastPathProbe(
        "numpy: load", "numpy", "native.read_npy", lambda: _SingleFileDataset(np.load, npy_path)
    )
    row_datasets: dict[str, Any] = {"__name__": "doctor"}
    exec(_ROW_DATASETS_SOURCE, row_datasets)
    columns = {"a": table[:, 0].astype(np.int64), "b": table[:, 1].astype(np.int64)}
    create_by_module: dict[str, Callable[[], Any]] = {
        "torch": lambda: Subset(TensorDataset(torch.from_numpy(table)), range(_ROW_COUNT)),
        "numpy": lambda: row_datasets["ArrayRows"](table),
        "pandas": lambda: row_datasets["FrameRows"](modules["pandas"].DataFrame(columns)),
        "datasets": lambda: modules["datasets"].Dataset.from_dict(columns).with_format("torch"),
    }
    for module_name, create_dataset in create_by_module.items():
        yield _FastPathProbe(
            f"{module_name}: rows", module_name, "batches_gathered", create_dataset, "", _ROW_COUNT // 2
        )


def _run_probe(probe: _FastPathProbe) -> FastPathState:
    if sys.modules.get(probe.module_name) is None:
        return FastPathState(f"unused: {probe.module_name} is not available")
    if probe.disabled_reason:
        return FastPathState(f"off: {probe.disabled_reason}")
    dataset, digests = probe.create_dataset(), []
    loader = FastDataLoader(dataset, probe.batch_size, decode_cache_bytes=0)
    for compared_loader in (DataLoader(dataset, probe.batch_size), loader):
        torch.manual_seed(0)
        digests.append(compute_content_hash(list(compared_loader), with_strides=True))
    if digests[0] != digests[1]:
        return FastPathState("WRONG: the batches differ from torch's", is_failure=True)
    report = loader.report().to_dict()
    counters = report["counters"]
    if functools.reduce(lambda values, key: values.get(key, 0), probe.counter_path.split("."), counters):
        return FastPathState("on")
    reasons = [
        *report["fallbacks"].values(),
        *counters["row_by_row"],
        *(entry["reason"] for entry in counters["forced"]),
    ]
    return FastPathState(f"off: {reasons[0] if reasons else 'it did not run'}", is_failure=True)


def _run_self_tests() -> None:
    """Runs the self-test of every operation, hook and JPEG library, unless the journal has its result."""
    turbojpeg_decoder.get_decoder()
    for operation_type in OPERATIONS_BY_NAME.values():
        for channel_count in operation_type.supported_channel_counts:
            for example in operation_type.create_examples(channel_count):
                example.can_run_natively((channel_count, 48, 48))
    with create_scratch_trace() as trace:
        for hook in HOOKS_BY_TARGET.values():
            if hook.module_name in sys.modules:
                hook.is_enabled(trace)


def check_fast_paths(directory: Path) -> dict[str, FastPathState]:
    """Returns the state of each fast path by name. `directory` receives a few small files."""
    os.environ.pop("FASTLOAD_STRICT", None)  # a fallback is reported, and must not end the command
    extension_state = "on" if native.IS_COMPILED else "off: FASTLOAD_KERNEL is 0"
    missing_state = "off: it was not built. Reinstall with a C compiler available"
    states = {
        "the C extension": FastPathState(missing_state, True)
        if native.IS_MISSING
        else FastPathState(extension_state)
    }
    for probe in _list_probes(directory):
        try:
            states[probe.name] = _run_probe(probe)
        except Exception as error:
            states[probe.name] = FastPathState(f"off: it raised {error!r}", is_failure=True)
    _run_self_tests()
    failures = fallback.drain_unreported()
    for verifier in sorted(list_verifiers(), key=lambda verifier: verifier.name):
        states[verifier.name] = FastPathState("on")
        if verifier.failure_reason:
            failures = {**failures, verifier.name: verifier.failure_reason}
    return states | {
        name: FastPathState(f"off: {reason}", is_failure=True) for name, reason in failures.items()
    }
