"""Contract 11: the kernels match Pillow for any thread order, or flag the image.

They run on the CPU kernel emulator, and also on a GPU if there is one.
"""

import dataclasses
import shutil
import struct
import subprocess

import numpy as np
import PIL
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastload.device.cuda import CudaDevice
from fastload.image.gpu import program
from fastload.image.gpu.kernel_source import get_kernel_source
from fastload.image.jpeg.header import read_header
from fastload.image.ops import color, geometry, tensor
from fastload.image.pixels import to_image
from fastload.image.plan import ImagePlan
from tests.device import fuzz_kernels
from tests.device.plan_runner import run_plan_on_device, run_plan_with_pillow, run_plans
from tests.helpers.color_inputs import BLEND_FACTORS, generate_range_images
from tests.helpers.cpu_kernel_emulator import THREAD_ORDERS, CpuKernelEmulator
from tests.helpers.operation_strategies import (
    FILL_COLORS,
    MARGINS,
    OPERATION_STRATEGIES,
    PIXEL_VALUES,
    SIDE_LENGTHS,
)
from tests.helpers.oracle import limit_examples
from tests.helpers.sample_data import create_image, encode_image

pytestmark = pytest.mark.skipif("post" in PIL.__version__, reason="Pillow-SIMD fails the self-test")
EMULATORS = (
    list(map(CpuKernelEmulator, THREAD_ORDERS))
    if shutil.which("g++") or not torch.cuda.is_available()
    else []
)
needs_emulator = pytest.mark.skipif(not EMULATORS, reason="needs g++")
DEVICES = [*EMULATORS, *([CudaDevice(torch.device("cuda", 0))] if torch.cuda.is_available() else [])]


def create_jpeg_plan(file):
    return ImagePlan.from_jpeg(file, read_header(file))


def assert_matches_pillow(plan):
    expected = run_plan_with_pillow(plan)
    for device in DEVICES:
        np.testing.assert_array_equal(run_plan_on_device(device, plan), expected, strict=True)


def generate_crop(data, shape):
    top, left = data.draw(st.integers(0, shape[1] - 1)), data.draw(st.integers(0, shape[2] - 1))
    return top, left, data.draw(st.integers(1, shape[1] - top)), data.draw(st.integers(1, shape[2] - left))


@limit_examples(400)
@given(
    size=st.tuples(*[st.integers(1, 20) | st.integers(1, 130)] * 2),
    sampling=st.sampled_from([0, 1, 2, "4:4:0", "gray"]),
    restart_interval=st.sampled_from([0, 0, 1, 2, 5, 1000]),
    quality=st.integers(1, 100),
    optimize=st.booleans(),
    trailer=st.sampled_from([b"", b"", b"\xff\xd8\xff\xd0\x00\xff\xd9" * 40]),
    data=st.data(),
)
def test_any_crop_of_any_jpeg(size, sampling, restart_interval, quality, optimize, trailer, data):
    image = create_image(*size).convert("L" if sampling == "gray" else "RGB")
    options = {
        "quality": quality,
        "optimize": optimize and quality < 95,
        "restart_marker_blocks": restart_interval,
    }
    file = bytearray(
        encode_image(image, subsampling={"gray": 0, "4:4:0": 1}.get(sampling, sampling), **options)
    )
    if sampling == "4:4:0":  # the same blocks, with a transposed header
        struct.pack_into(">HHBBB", file, read_header(bytes(file)).size_offset, size[1], size[0], 3, 1, 0x12)
    plan = create_jpeg_plan(bytes(file) + trailer)
    assert_matches_pillow(
        plan.with_crop(*generate_crop(data, plan.shape)) if data.draw(st.booleans()) else plan
    )


@pytest.mark.parametrize(
    "options", ["-sample 1x2", "-sample 2x1 -restart 1", "-grayscale -sample 2x2 -optimize"]
)
def test_files_encoded_by_cjpeg(options):
    source = encode_image(create_image(101, 75), "PPM")
    try:
        file = subprocess.check_output(["cjpeg", *options.split()], input=source)
    except FileNotFoundError:
        pytest.skip("needs cjpeg")
    assert_matches_pillow(create_jpeg_plan(file))


EDGE_CASE_IMAGES = {
    "constant, so Huffman decoding never resynchronizes": lambda: Image.new(
        "RGB", (1500, 1100), (9, 99, 199)
    ),
    "maximum contrast": lambda: to_image(
        np.random.default_rng(0).integers(0, 2, (3, 64, 64), np.uint8) * 255
    ),
    "scan exceeds the minimum chunk size": lambda: create_image(400, 500),
    "very wide": lambda: create_image(3, 4000),
    "very tall": lambda: create_image(2000, 5),
}


@pytest.mark.parametrize("quality", [1, 100])
@pytest.mark.parametrize("name", EDGE_CASE_IMAGES)
def test_edge_case_images(name, quality):
    assert_matches_pillow(create_jpeg_plan(encode_image(EDGE_CASE_IMAGES[name](), quality=quality)))


GPU_OPERATION_STRATEGIES = {
    **OPERATION_STRATEGIES,
    "pad by mirroring": st.builds(
        geometry.PadOp, *MARGINS, st.sampled_from(["edge", "reflect", "symmetric"]), FILL_COLORS
    ),
    "resize a box": OPERATION_STRATEGIES["resize"].map(
        lambda resize: dataclasses.replace(resize, box=(0.1, 0, 1, 0.7))
    ),
    "grey": st.just(color.GrayscaleOp()),
    "look_up": st.builds(lambda seed: color.LookupOp(np.random.default_rng(seed).bytes(768)), PIXEL_VALUES),
}


def append_if_supported(plan, operation):
    """Appends `operation` if the GPU supports it, adapting the channel count as tracing would."""
    if type(operation) in (color.HueOp, color.SaturationOp, color.GrayscaleOp):
        plan = plan.with_channels(3)
    if type(operation) is color.LookupOp:
        operation = color.LookupOp(operation.tables[: 256 * plan.shape[0]])
    may_be_unsupported = type(operation) in (geometry.PadOp, tensor.TensorResizeOp)
    is_unsupported = may_be_unsupported and operation.get_gpu_instruction(plan.shape) is None
    return plan if is_unsupported else plan.append_operation(operation)


def generate_jpeg_plan(data):
    image = create_image(data.draw(SIDE_LENGTHS), data.draw(SIDE_LENGTHS)).convert(
        data.draw(st.sampled_from(["RGB", "RGB", "L"]))
    )
    return create_jpeg_plan(
        encode_image(image.point(lambda level: level // 2 + 40) if data.draw(st.booleans()) else image)
    )


@pytest.mark.parametrize("name", GPU_OPERATION_STRATEGIES)
@limit_examples(40)
@given(data=st.data())
def test_each_operation_matches_pillow(name, data):
    assert_matches_pillow(
        append_if_supported(generate_jpeg_plan(data), data.draw(GPU_OPERATION_STRATEGIES[name]))
    )


def create_ramp_plan():
    """Returns a (3, 1, 256) plan with every level. Constant blocks are lossless at quality 100."""
    blocks = np.arange(256, dtype=np.uint8).repeat(8)[None, None].repeat(8, axis=1)
    plan = create_jpeg_plan(encode_image(to_image(blocks), quality=100)).append_operation(
        geometry.ResizeOp(1, 256, geometry.NEAREST)
    )
    assert run_plan_with_pillow(plan).ravel().tolist() == list(range(256))
    return plan.with_channels(3)


def check_level_images(operation, level_images):
    """Compares `operation` with Pillow on (3, 1, 256) arrays, which lookup tables produce from the ramp."""
    ramp = create_ramp_plan()
    for start in range(0, len(level_images), 1024):
        batch = level_images[start : start + 1024]
        plans = [
            ramp.append_operation(color.LookupOp(pixels.tobytes())).append_operation(operation)
            for pixels in batch
        ]
        expected = np.stack([operation.run_reference(pixels) for pixels in batch])
        np.testing.assert_array_equal(run_plans(DEVICES[-1], plans), expected, strict=True)


def test_autocontrast_matches_for_every_minimum_and_maximum():
    check_level_images(color.AutocontrastOp(), list(generate_range_images()))


@pytest.mark.parametrize("factor", BLEND_FACTORS)
@pytest.mark.parametrize("operation_class", [color.BrightnessOp, color.ContrastOp, color.SaturationOp])
def test_blending_rounds_as_pillow_does(operation_class, factor):
    check_level_images(operation_class(factor), list(generate_range_images())[::300])


@limit_examples(150)
@given(st.data())
def test_chains_of_operations(data):
    plan = generate_jpeg_plan(data)
    for name in data.draw(
        st.lists(st.sampled_from([*GPU_OPERATION_STRATEGIES, "crop", "flip"]), min_size=2, max_size=6)
    ):
        plan = (
            plan.append_operation(geometry.CropOp(*generate_crop(data, plan.shape)))
            if name == "crop"
            else append_if_supported(plan, data.draw(GPU_OPERATION_STRATEGIES[name]))
        )
    assert_matches_pillow(plan)


@pytest.mark.parametrize(
    "operation",
    [
        geometry.PadOp(30, 0, 0, 0, "reflect"),
        geometry.PadOp(0, 0, 32_000, 0),
    ],
    ids=repr,
)
def test_unsupported_operation_is_rejected(operation):
    assert (
        run_plan_on_device(
            DEVICES[0], create_jpeg_plan(encode_image(create_image(20, 20))).append_operation(operation)
        )
        is None
    )


@needs_emulator
def test_corrupt_file_matches_pillow_or_is_rejected():
    outcome_counts = fuzz_kernels.run_fuzzer(seed=0, case_count=2500)
    assert min(outcome_counts[outcome] for outcome in ("no header", "flagged", "identical")) > 200


@needs_emulator
def test_emulator_detects_a_missing_barrier(monkeypatch):
    taps = "canvas.spare + line * pitch);\n"
    assert get_kernel_source().count(f"{taps}    BARRIER;") == 1
    monkeypatch.setattr(
        program, "get_kernel_source", lambda: get_kernel_source().replace(f"{taps}    BARRIER;", taps)
    )
    # Zeroed memory keeps the kernel from crashing when it reads taps too early.
    monkeypatch.setattr(CpuKernelEmulator, "empty", lambda _, shape, dtype: torch.zeros(shape, dtype=dtype))
    plan = create_jpeg_plan(encode_image(create_image(40, 40))).append_operation(
        geometry.ResizeOp(25, 25, geometry.BILINEAR)
    )
    matches_pillow = [
        np.array_equal(run_plan_on_device(CpuKernelEmulator(order), plan), run_plan_with_pillow(plan))
        for order in THREAD_ORDERS
    ]
    assert matches_pillow == [True, False, False]
