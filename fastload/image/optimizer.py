"""Rewrites a sequence of operations to produce the same pixels with less work."""

import functools
import math

from fastload.image.ops.base import ImageOperation, ImageShape
from fastload.image.ops.geometry import CropOp, ResampleOp, ResizeOp
from fastload.image.plan import ImagePlan, ImageSource


def optimize_operations(
    operations: tuple[ImageOperation, ...], shape: ImageShape
) -> tuple[ImageOperation, ...]:
    """Restricts each native resize to the output that is cropped from it, and to the input that needs.

    This is deferred until a plan runs, because a resize that several crops share is cheaper to compute once.
    """
    for index in reversed(range(len(operations))):
        if not isinstance(resize := operations[index], ResampleOp):
            continue
        suffix = operations[index + 1 :]
        if suffix and type(output_crop := suffix[0]) is CropOp:
            suffix = suffix[1:]
        elif type(resize) is ResizeOp and resize.box:
            output_crop = CropOp(0, 0, resize.height, resize.width)
        else:
            continue
        prefix_plan = functools.reduce(
            ImagePlan.append_operation, operations[:index], ImagePlan(ImageSource(None), (), shape)
        )
        verifier = resize.get_verifier(prefix_plan.shape[0])
        if resize.can_run_natively(prefix_plan.shape) and not verifier.is_on_probation(
            math.prod(prefix_plan.shape[1:])
        ):
            input_crop, planned_resize = resize.plan_passes(prefix_plan.shape).crop_output(output_crop)
            prefix_plan = prefix_plan.with_crop(
                input_crop.top, input_crop.left, input_crop.height, input_crop.width
            )
            return *optimize_operations(prefix_plan.operations, shape), planned_resize, *suffix
    return operations
