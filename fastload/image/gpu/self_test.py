"""Compares the kernels with the installed Pillow, on a few generated JPEGs and every operation."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from PIL import Image

from fastload.device.deferred_field import DeferredField
from fastload.fetch_context import allocate_unshared_tensor
from fastload.image.gpu.builder import GpuProgramBuilder
from fastload.image.gpu.checks import compute_reference_pixels
from fastload.image.gpu.offload import GpuOffload
from fastload.image.jpeg.header import read_header
from fastload.image.ops.base import OPERATIONS_BY_NAME
from fastload.image.ops.geometry import NEAREST
from fastload.image.pixels import encode_jpeg, get_self_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import ErasedRegion, LookupTable, TensorPlan, as_uint_array, create_level_ramp
from fastload.image.wide_examples import generate_images
from fastload.metrics.counters import FetchCounters
from fastload.verification.verifier import get_verifier

_WIDE_TEST_IMAGE_COUNT = 16  # for each variant of each operation

# Computes the fields on the device, and copies them to the host.
RunOnDeviceFn = Callable[[list[DeferredField], FetchCounters], list[torch.Tensor]]


def _create_jpeg_plan(file: bytes) -> ImagePlan:
    header = read_header(file)
    assert header, "Pillow writes baseline files"
    return ImagePlan.from_jpeg(file, header)


def _encode_440_jpeg(image: Image.Image) -> bytes:
    """Returns a 4:4:0 JPEG, which Pillow cannot write, by transposing the header of a 4:2:2 file."""
    file = bytearray(encode_jpeg(image, subsampling=1))
    header = read_header(bytes(file))
    assert header, "Pillow writes baseline files"
    struct.pack_into(">HHBBB", file, header.size_offset, image.width, image.height, 3, 1, 0x12)
    return bytes(file)


def _generate_quick_cases() -> Iterator[tuple[str, ImagePlan]]:
    image = to_image(get_self_test_pixels())
    unaligned_image = image.resize((150, 101), NEAREST)
    files = [encode_jpeg(unaligned_image, quality=90, subsampling=sampling) for sampling in range(3)]
    files += [
        encode_jpeg(unaligned_image, restart_marker_blocks=3),
        encode_jpeg(unaligned_image.convert("L")),
    ]
    files += [encode_jpeg(image.crop((0, 0, 3, 20))), _encode_440_jpeg(unaligned_image)]
    for file in files:
        yield "decoding", _create_jpeg_plan(file)
    plan = _create_jpeg_plan(encode_jpeg(image, quality=100, subsampling=0))
    for name, operation_type in OPERATIONS_BY_NAME.items():
        channels = max(operation_type.supported_channel_counts)
        for example in operation_type.create_examples(channels):
            if example.get_gpu_instruction((channels, *plan.shape[1:])) is not None:
                yield name, plan.with_channels(channels).append_operation(example)


def _generate_wide_cases() -> Iterator[tuple[str, ImagePlan]]:
    for name, operation_type in OPERATIONS_BY_NAME.items():
        channel_count = max(operation_type.supported_channel_counts)
        examples = operation_type.create_examples(channel_count)
        for example in {example.get_variant_key(): example for example in examples}.values():
            rng = np.random.default_rng(0)
            for pixels in itertools.islice(generate_images(3), _WIDE_TEST_IMAGE_COUNT):
                plan = _create_jpeg_plan(encode_jpeg(to_image(pixels), quality=95))
                plan = plan.with_channels(channel_count)
                operation = example.randomize_parameters(plan.shape, rng)
                if operation.get_gpu_instruction(plan.shape) is not None:
                    yield name, plan.append_operation(operation)


def find_mismatch(run_on_device: RunOnDeviceFn) -> str | None:
    """Returns the name of a case that the kernels get wrong, or None. Every process runs the quick cases."""
    if name := _find_mismatched_case(_generate_quick_cases(), run_on_device):
        return name
    is_exact = get_verifier("gpu_decode", ("PIL", "torch")).passes_self_test(
        lambda: True, wide_test=lambda: _find_mismatched_case(_generate_wide_cases(), run_on_device) is None
    )
    return None if is_exact else "result on varied images"


def _find_mismatched_case(
    all_cases: Iterable[tuple[str, ImagePlan]], run_on_device: RunOnDeviceFn
) -> str | None:
    # The builder does not encode an operation that failed its verification on the CPU.
    cases = [
        (name, plan)
        for name, plan in all_cases
        if not any(
            operation.get_verifier(channel_count).failure_reason
            for operation in plan.operations
            for channel_count in operation.supported_channel_counts
        )
    ]
    counters = FetchCounters()
    offload = GpuOffload(counters)
    builder = GpuProgramBuilder(offload, allocate_unshared_tensor, should_check_results=False)
    tables = {
        channel_count: LookupTable(torch.from_numpy(create_level_ramp(channel_count) * np.float32(0.1)))
        for channel_count in (1, 3)
    }
    slices = slice(0, 1), slice(1, 3), slice(0, 2)
    erased_region = ErasedRegion(slices, torch.ones(1, 2, 2, dtype=torch.float32, device="cpu"))
    tensor_plans = [
        TensorPlan(plan, tables[plan.shape[0]], (erased_region,) if min(plan.shape[1:]) >= 3 else ())
        for _, plan in cases
    ]
    for source in {tensor_plan.plan.source for tensor_plan in tensor_plans}:
        offload.try_add_source(source)
    fields = [
        builder.add_field([tensor_plan], tensor_plan.plan.shape, torch.float32)
        for tensor_plan in tensor_plans
    ]
    cpu_work_items = builder.finalize_program()
    assert not cpu_work_items, "the GPU must support every self-test case"
    results = run_on_device(fields, counters)
    if counters.images_on_host:
        return "decoding"
    for (name, _), tensor_plan, result in zip(cases, tensor_plans, results, strict=True):
        expected = np.empty(tensor_plan.plan.shape, np.uint32)
        tensor_plan.write_pixels(
            compute_reference_pixels(tensor_plan.plan.source.data, tensor_plan.plan.operations), expected
        )
        if not np.array_equal(as_uint_array(result)[0], expected):
            return name
    return None
