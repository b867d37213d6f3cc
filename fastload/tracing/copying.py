"""Copies lazy values, so that verification can read their pixels and leave the originals lazy."""

import math
from typing import Any

import torch
from PIL import Image

from fastload.image.batch_plan import TensorLayout
from fastload.image.cpu_backend import CpuBackend
from fastload.image.plan import ImagePlan
from fastload.metrics.counters import FetchCounters
from fastload.tracing import lazy_image as images
from fastload.tracing.lazy_tensor import LazyTensor
from fastload.tracing.trace import LAZY_ATTRIBUTE, BatchTrace


def create_scratch_trace() -> BatchTrace:
    """Returns a trace that uses no cache, and whose work appears in no report."""
    return BatchTrace(FetchCounters(), CpuBackend())


def copy_into_trace(value: Any, trace: BatchTrace) -> Any:
    """Returns a lazy copy of a lazy image or tensor, owned by `trace`, or any other `value` itself."""
    if lazy_image := images.get_lazy_image(value):
        image = object.__new__(type(value))
        vars(image).update(vars(value), info=dict(value.info))
        images.LazyImage(trace, lazy_image.plan, image)
        return image
    if (
        isinstance(value, torch.Tensor)
        and (lazy_tensor := vars(value).get(LAZY_ATTRIBUTE))
        and lazy_tensor.is_pending
    ):
        return LazyTensor(trace, list(lazy_tensor.rows), lazy_tensor.layout).create_tensor(
            type(value), TensorLayout.from_tensor(value)
        )
    return value


def evaluate_copy(value: Any) -> Any:
    """Returns a copy of a lazy image or tensor that has real pixels, or any other `value` itself."""
    with create_scratch_trace() as trace:
        return copy_into_trace(value, trace)


def count_pixels(value: object) -> int:
    """Returns height times width for an image, an ImagePlan or a tensor, and 0 for any other `value`."""
    if isinstance(value, Image.Image):
        return value.height * value.width
    return math.prod(value.shape[-2:]) if isinstance(value, ImagePlan | torch.Tensor) else 0
