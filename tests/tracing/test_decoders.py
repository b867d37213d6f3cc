"""Tracing preserves the results and errors of the torchvision, torchcodec and OpenCV decoders."""

import functools
import pickle

import cv2
import numpy as np
import pytest
import torch
import torchvision.io

from fastload import FastDataLoader
from fastload.image import native
from fastload.image.cpu_backend import CpuBackend
from fastload.image.jpeg.header import read_header
from fastload.metrics.counters import FetchCounters
from fastload.tracing.decoders import images
from fastload.tracing.trace import BatchTrace
from tests.helpers.image_files import count_traced_decodes, create_jpeg_cases, create_png_cases, flip_bit
from tests.helpers.oracle import assert_same, assert_same_batches, get_counters, get_materializing_calls

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("allow_small_pngs"),
]
needs_c_extension = pytest.mark.skipif(not native.IS_COMPILED, reason="needs the C extension")

COLOR_JPEGS = {"420", "422", "444", "upright", "second picture", "a segment that Pillow refuses"}
COLOR_PNGS = {"rgb", "gamma", "late text", "bad late text"}
EXIF_ROTATED = {"turned", "cut EXIF", "eXIf", "late eXIf"}
# torchvision 0.29 itself crashes with a segmentation fault on these.
CRASH_TORCHVISION = {"bad checksum", "bad checksum of the rows", "bad filter", "bad last filter"}
CRASH_TORCHVISION |= {"too few rows", "short window", "a chunk among the rows"}
UPRIGHT_FILES = {*COLOR_JPEGS, *COLOR_PNGS, "grey"}


def as_tensor(data):
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def decode_with_strides(decode, data):
    image = decode(data)
    return image, image is not None and (image.stride() if torch.is_tensor(image) else image.strides)


def find_natively_decoded(decode, excluded=()):
    files = [
        (name, data)
        for name, data in [*create_jpeg_cases().items(), *create_png_cases().items()]
        if name not in excluded
    ]
    return {
        name
        for name, data in files
        if count_traced_decodes(functools.partial(decode_with_strides, decode, data))
    }


@pytest.mark.parametrize(
    ("mode", "applies_exif", "expected"),
    [
        ("UNCHANGED", False, {*UPRIGHT_FILES, *EXIF_ROTATED, "scan stops early"}),
        ("RGB", True, {*UPRIGHT_FILES, "alpha", "scan stops early"}),
        ("GRAY", False, {"grey"}),
    ],
)
def test_torchvision_decode_image_matches_on_every_file(mode, applies_exif, expected):
    actual = find_natively_decoded(
        lambda data: torchvision.io.decode_image(as_tensor(data), mode, applies_exif), CRASH_TORCHVISION
    )
    assert actual == expected


def test_torchvision_decoders_accept_only_their_formats(tmp_path):
    for data, is_jpeg in (create_jpeg_cases()["420"], True), (create_png_cases()["rgb"], False):
        (path := tmp_path / "file").write_bytes(data)
        file = as_tensor(data)
        assert count_traced_decodes(functools.partial(torchvision.io.read_image, str(path))) == 1
        assert (
            count_traced_decodes(functools.partial(torchvision.io.decode_jpeg, [file, file])) == 2 * is_jpeg
        )
        assert count_traced_decodes(functools.partial(torchvision.io.decode_png, file)) != is_jpeg
        assert not count_traced_decodes(functools.partial(torchvision.io.decode_image, file, "RGB_ALPHA"))
        for unsupported_input in (
            file[None],
            file.float(),
            file.repeat_interleave(2)[::2],
            str(tmp_path / "missing"),
        ):
            assert not count_traced_decodes(functools.partial(torchvision.io.decode_image, unsupported_input))


def test_corrupt_scan_matches_torchvision():
    data = create_jpeg_cases()["420"]
    for offset in range(read_header(data).scan_offset, len(data), 401):
        count_traced_decodes(
            functools.partial(torchvision.io.decode_image, as_tensor(flip_bit(data, offset)))
        )


@pytest.mark.parametrize(
    "options", [{}, {"mode": "UNCHANGED"}, {"mode": "RGB_ALPHA"}, {"output_dtype": torch.uint16}]
)
def test_torchcodec_decode_image_matches_on_every_file(options):
    decoders = pytest.importorskip("torchcodec.decoders")
    assert find_natively_decoded(functools.partial(decoders.decode_image, **options)) >= COLOR_JPEGS


@needs_c_extension
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (cv2.IMREAD_COLOR, {*UPRIGHT_FILES, "alpha"}),
        (cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION, {*UPRIGHT_FILES, *EXIF_ROTATED, "alpha"}),
        (cv2.IMREAD_UNCHANGED, UPRIGHT_FILES | EXIF_ROTATED),
        (cv2.IMREAD_GRAYSCALE, {"grey"}),
        (cv2.IMREAD_REDUCED_COLOR_2, set()),
    ],
)
def test_opencv_imdecode_matches_on_every_file(flags, expected):
    if not images._is_native_decode_faster(1 << 20, 1):
        expected = expected & create_png_cases().keys()
    assert find_natively_decoded(lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), flags)) == expected


@needs_c_extension
def test_imread_accepts_the_same_arguments_as_opencv(tmp_path):
    (path := tmp_path / "a.png").write_bytes(create_png_cases()["rgb"])
    assert (
        count_traced_decodes(
            lambda: [cv2.imread(str(path)), cv2.imread(path, flags=-1), cv2.imread(str(path)).base]
        )
        == 3
    )
    with BatchTrace(FetchCounters(), CpuBackend()):
        patched_imread = cv2.imread
    assert_same(
        [patched_imread(path), pickle.loads(pickle.dumps(patched_imread))(path)], [cv2.imread(path)] * 2
    )
    for arguments in [str(tmp_path / "missing.png")], [str(path), 1.5], [bytes(path)], [None], []:
        assert not count_traced_decodes(lambda: cv2.imread(*arguments))  # noqa: B023


def test_monkeypatched_decoder_is_not_replaced(monkeypatch):
    monkeypatch.setattr(cv2, "imdecode", lambda data, flags: "patched")
    assert not count_traced_decodes(
        lambda: cv2.imdecode(np.frombuffer(create_png_cases()["rgb"], np.uint8), 1)
    )


class DecodingDataset:
    def __init__(self, decode, data):
        self.decode, self.data = decode, data

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.decode(self.data)


@needs_c_extension
def test_loader_decodes_natively_in_every_batch():
    tensor_dataset = DecodingDataset(
        lambda data: torchvision.io.decode_image(as_tensor(data)).flip(-1) / 255,
        create_jpeg_cases()["upright"],
    )
    counters = get_counters(assert_same_batches(tensor_dataset, 2))
    assert counters["native"]["decode"] == counters["views_stacked"] == 6 and not counters["forced"]
    array_dataset = DecodingDataset(
        lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), 1), create_png_cases()["rgb"]
    )
    assert get_counters(assert_same_batches(array_dataset, 2))["native"]["decode_png"] == 6


def test_tracing_backs_off_when_full_images_are_materialized():
    dataset = DecodingDataset(
        lambda data: torchvision.io.decode_image(as_tensor(data)).numpy()[0, 0], create_jpeg_cases()["420"]
    )
    loader = FastDataLoader(torch.utils.data.ConcatDataset([dataset] * 16), 32)
    list(loader)
    assert get_counters(loader)["images_deferred"] == 64 and "tracing" in get_materializing_calls(loader)
