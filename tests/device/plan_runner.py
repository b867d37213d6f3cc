"""Runs image plans on a device without a loader, and in Pillow."""

import io

import numpy as np
import torch
from PIL import JpegImagePlugin

from fastload.fetch_context import FetchContext
from fastload.image.gpu.builder import GpuProgramBuilder
from fastload.image.gpu.offload import GpuOffload
from fastload.image.pixels import to_pixels
from fastload.image.tensor_plan import LookupTable, TensorPlan, create_level_ramp
from fastload.metrics.counters import FetchCounters

IDENTITY_LOOKUP_TABLES = {
    channels: LookupTable(torch.from_numpy(create_level_ramp(channels))) for channels in (1, 3)
}


def run_plan_with_pillow(plan):
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(plan.source.data))
    for operation in plan.operations:
        image = operation.run_pillow(image)
    return to_pixels(image)


def build_program(plans, counters):
    """Returns the `GpuProgram` of `plans`, which share a source and shape. None if any needs the CPU."""
    plan = plans[0]
    offload = GpuOffload(counters)
    builder = GpuProgramBuilder(offload, FetchContext().allocate)
    offload.try_add_source(plan.source)
    tensor_plans = [TensorPlan(row_plan, IDENTITY_LOOKUP_TABLES[plan.shape[0]]) for row_plan in plans]
    field = builder.add_field(tensor_plans, plan.shape, torch.uint8)
    return None if builder.finalize_program() else field.work


def run_plan_on_device(device, plan):
    """Returns the kernels' uncorrected pixels, or None if the image was rejected or flagged."""
    batch = run_plans(device, [plan])
    return None if batch is None else batch[0]


def run_plans(device, plans):
    """Returns the stacked results of `plans`, or None if their image was rejected or flagged."""
    if (program := build_program(plans, FetchCounters())) is None:
        return None
    with device.use_copy_stream():
        data = device.allocate_pinned(len(program.inputs[0])).copy_(program.inputs[0])
        scratch = device.empty([program.scratch_bytes], torch.uint8)
        (field,), flags = program.run_on_device(device, [device.copy_to_device(data)], scratch)
        pixels = device.copy_to_host(field)
        device.wait_on_host(device.record_event())
    return None if flags.any() else np.array(pixels.numpy())
