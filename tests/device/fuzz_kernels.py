"""Fuzzes the header parser and the CPU kernel emulator. Each input must match Pillow, or be rejected.

bash tests/sanitized.sh .venv/bin/python 1200    # runs for 1200 seconds under the sanitizers
"""

import contextlib
import functools
import itertools
import sys
import time
import warnings
from collections import Counter
from unittest import mock

import numpy as np

from fastload.image.gpu import builder
from fastload.image.gpu.program import GpuProgram
from fastload.image.jpeg.header import read_header
from fastload.image.ops import color, geometry
from fastload.image.plan import ImagePlan
from tests.device.plan_runner import run_plan_on_device, run_plan_with_pillow
from tests.helpers.cpu_kernel_emulator import THREAD_ORDERS, CpuKernelEmulator
from tests.helpers.sample_data import create_image, encode_image

MAX_PIXEL_COUNT = 300_000  # limits Pillow's decode time for a corrupt header
GUARD_BYTES = 64


@functools.cache
def create_seed_files():
    files = []
    for index, (size, sampling, restart_interval) in enumerate(
        itertools.product([(8, 8), (37, 3), (45, 61), (90, 120)], [0, 1, 2, "gray"], [0, 0, 1, 3])
    ):
        image = create_image(*size, index).convert("L" if sampling == "gray" else "RGB")
        options = {
            "quality": (5, 50, 75, 94, 100)[index % 5],
            "optimize": index % 3 == 0 and index % 5 < 4,
        }
        files.append(
            encode_image(
                image,
                subsampling=sampling != "gray" and sampling,
                restart_marker_blocks=restart_interval,
                **options,
            )
        )
    return files


def mutate_jpeg(rng, file):
    """Corrupts the scan, the tables, or the frame's size and sampling factors."""
    header, data = read_header(file), bytearray(file)
    for _ in range(rng.choice([1, 1, 1, 2, 5, 30])):
        table = rng.choice(header.table_offsets)
        regions = [(header.scan_offset, len(data))] * 4 + [(table, table + 16), (table, table + 64)] * 2
        regions += (header.size_offset, header.size_offset + 8), (0, header.scan_offset)
        low, high = regions[rng.integers(len(regions))]
        offset, mutation_type = min(rng.integers(low, max(high, low + 1)), len(data) - 1), rng.integers(10)
        if mutation_type < 4:
            data[offset] ^= 1 << rng.integers(8)
        elif mutation_type < 7:
            data[offset] = rng.choice([0, 1, 0x12, 0x21, 0xD0, 0xFE, 0xFF, rng.integers(256)])
        elif mutation_type == 7:
            del data[offset : min(offset + rng.choice([1, 9, 300]), len(data) - 2)]
        elif mutation_type == 8:
            filler = [b"\xff\x00", b"\xfe", b"\x00", b"\x55"][rng.integers(4)]
            data[offset:offset] = filler * int(rng.choice([1, 40, 700]))
        else:
            data[offset : offset + 20] = rng.bytes(20).replace(b"\xff", b"\x7f")
    return bytes(data)


def create_random_plan(rng, file, header):
    plan = ImagePlan.from_jpeg(file, header)
    if rng.integers(2) or header.height * header.width > MAX_PIXEL_COUNT:
        top, left = (int(rng.integers(side)) for side in plan.shape[1:])
        plan = plan.with_crop(top, left, min(40, header.height - top), min(40, header.width - left))
    if not rng.integers(4):
        size = rng.integers(1, 50, 2).tolist()
        plan = plan.append_operation(geometry.ResizeOp(*size, int(rng.choice([0, 2, 3])))).append_operation(
            color.EqualizeOp()
        )
    return plan


@contextlib.contextmanager
def guard_scratch_memory():
    """Adds guard bytes between scratch buffers. They share one allocation, which hides overruns from ASan."""
    reserve, guard_offsets, run_on_device = (
        builder.GpuProgramBuilder._reserve_scratch,
        [],
        GpuProgram.run_on_device,
    )

    def reserve_with_guards(self, sizes):
        offsets = reserve(self, [size + GUARD_BYTES for size in sizes])
        guard_offsets[:] = [offset + size for offset, size in zip(offsets or (), sizes, strict=False)]
        return offsets

    def run_and_check_guards(self, device, inputs, scratch):
        launch_result = run_on_device(self, device, inputs, scratch)
        assert all(
            (scratch.numpy()[offset : offset + GUARD_BYTES] == 0xA5).all() for offset in guard_offsets
        ), "a kernel wrote past the end of its scratch buffer"
        return launch_result

    with (
        mock.patch.object(builder.GpuProgramBuilder, "_reserve_scratch", reserve_with_guards),
        mock.patch.object(GpuProgram, "run_on_device", run_and_check_guards),
    ):
        yield


def run_fuzz_case(rng):
    original = create_seed_files()[rng.integers(len(create_seed_files()))]
    file, device = mutate_jpeg(rng, original), CpuKernelEmulator(THREAD_ORDERS[rng.integers(3)])
    header = read_header(file)
    if header is None or header.has_metadata:
        # The kernels must not crash, even on a file that the parser rejects.
        if len(file) > read_header(original).scan_offset:
            run_plan_on_device(device, create_random_plan(rng, file, read_header(original)))
        return "no header"
    plan = create_random_plan(rng, file, header)
    pixels = run_plan_on_device(device, plan)
    if header.height * header.width > MAX_PIXEL_COUNT:
        return "too large to compare"
    expected = run_plan_with_pillow(plan)  # must not raise
    assert pixels is None or np.array_equal(pixels, expected), "the pixels differ from Pillow's"
    return "flagged" if pixels is None else "identical"


def run_fuzzer(seed, case_count=None, seconds=np.inf):
    outcome_counts, deadline = Counter(), time.monotonic() + seconds
    with guard_scratch_memory(), warnings.catch_warnings(action="ignore"):
        for index in itertools.islice(itertools.count(), case_count):
            try:
                outcome_counts[run_fuzz_case(np.random.default_rng([seed, index]))] += 1
            except Exception as error:
                error.add_note(f"in input {index} of seed {seed}")
                raise
            if time.monotonic() > deadline:
                break
    return outcome_counts


if __name__ == "__main__":
    print("seed", seed := time.time_ns() % 1_000_000, flush=True)
    print(dict(run_fuzzer(seed, seconds=float(sys.argv[1]))))
