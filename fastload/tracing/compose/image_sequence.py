"""A sequence of known torchvision transforms as a function on ImagePlans, and its self-tests."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastload.image.ops.base import ImageShape
from fastload.image.pixels import make_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import LookupTable, create_level_ramp
from fastload.image.wide_examples import generate_images
from fastload.metrics.call_site_profile import PLAN_REQUEST_RECORDER
from fastload.system import fallback
from fastload.system.compat.pillow_private import ImageInfo
from fastload.system.content_hash import compute_content_hash
from fastload.tracing import lazy_image, lazy_tensor
from fastload.tracing.compose import transform_rules
from fastload.tracing.compose.transform_rules import TorchvisionTransform
from fastload.tracing.copying import create_scratch_trace
from fastload.tracing.trace import BatchTrace
from fastload.verification.isolation import isolate_calls
from fastload.verification.verifier import are_results_equal

_UNIFORM_RESOLUTION = 2.0**-24  # the spacing of torch's float32 uniform random numbers
_WIDE_TEST_IMAGE_COUNT = 24  # for each of RGB and grayscale


def apply_transforms_eagerly(transforms: Sequence[TorchvisionTransform], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def build_lookup_table(
    convert: Callable[[Any], Any], level_ramp: Any, channels: int
) -> tuple[LookupTable, type[torch.Tensor]] | None:
    """Returns the lookup table and result type of the pointwise `convert` on `level_ramp`, or None."""
    with fallback.suppress_and_log(f"compiling a Compose for images with {channels} channels"):
        levels = convert(level_ramp)
        is_table = levels.shape == (channels, 2, 256) and not levels.is_complex()
        if is_table and lazy_tensor.is_image_type(type(levels)):
            return LookupTable(levels.as_subclass(torch.Tensor)), type(levels)
    return None


def _count_info_drops(plan: ImagePlan) -> int:
    return sum(operation.drops_info for operation in plan.operations)


class TransformSequence:
    """Produces the same result as `transforms`, and consumes the same random numbers.

    The conversion to a tensor and the pointwise transforms after it become a lookup table.
    """

    def __init__(self, transforms: Sequence[TorchvisionTransform]) -> None:
        self.transforms = transforms
        rules = [(index, transform_rules.build_rule(transform)) for index, transform in enumerate(transforms)]
        self._indexed_rules = [(index, rule) for index, rule in rules if rule]
        self._tensor_transforms = [transforms[index] for index, rule in rules if not rule]
        self.returns_tensors = bool(self._tensor_transforms)
        self._conversions_by_channel_count = {
            channels: self._build_conversion(channels) for channels in (1, 3) if self.returns_tensors
        }

    def _build_conversion(self, channels: int) -> tuple[LookupTable, type[torch.Tensor]] | None:
        """Returns the lookup table and the result type, or None if the transforms must run eagerly."""
        for transform in self.transforms:
            channels = getattr(transform, "num_output_channels", channels)
        return build_lookup_table(
            functools.partial(apply_transforms_eagerly, self._tensor_transforms),
            to_image(create_level_ramp(channels)),
            channels,
        )

    def create_example_input(self, trace: BatchTrace, plan: ImagePlan, info: ImageInfo) -> Any:
        """Returns a lazy value on which the self-test runs the transforms."""
        return lazy_image.create_lazy_image(trace, plan, info)

    def run_example(self, trace: BatchTrace, plan: ImagePlan, info: ImageInfo) -> Any:
        return self.apply_to_plan(trace, plan, info)

    def apply_to_plan(
        self,
        trace: BatchTrace,
        input_plan: ImagePlan,
        info: ImageInfo,
        real_image: Image.Image | None = None,
        is_collate_only: bool = False,
    ) -> Any:
        """Applies the transforms to the image that `input_plan` and `info` describe.

        If `real_image` is passed, `input_plan` supplies only its shape. If `is_collate_only` is true, only
        fastload's collation sees the result, which may then be a bare LazyTensor instead of a tensor.
        """
        conversion = self._conversions_by_channel_count.get(input_plan.shape[0])
        if self.returns_tensors and conversion is None:
            return apply_transforms_eagerly(
                self.transforms, real_image or lazy_image.create_lazy_image(trace, input_plan, info)
            )
        plan, eager_transforms = input_plan, None
        for index, rule in self._indexed_rules:
            if PLAN_REQUEST_RECORDER.remaining_count:
                PLAN_REQUEST_RECORDER.transform_name = type(self.transforms[index]).__name__
            if not isinstance(result := rule(plan), ImagePlan):
                eager_transforms = [result, *self.transforms[index + 1 :]]
                break
            plan = result
        PLAN_REQUEST_RECORDER.transform_name = ""
        if (
            info
            and (eager_transforms or not conversion)
            and _count_info_drops(plan) != _count_info_drops(input_plan)
        ):
            info = {}
        if real_image is not None:
            plan = lazy_image.create_plan_from_copy(trace, real_image, plan.operations)
        if eager_transforms:
            return apply_transforms_eagerly(eager_transforms, lazy_image.create_lazy_image(trace, plan, info))
        trace.counters.steps_shortcut += len(self.transforms)
        trace.cost_model.record_bypassed_transforms(len(self.transforms))
        if conversion is None:
            return lazy_image.create_lazy_image(trace, plan, info)
        trace.counters.images_shortcut += 1
        if PLAN_REQUEST_RECORDER.remaining_count:
            PLAN_REQUEST_RECORDER.transform_name = type(self._tensor_transforms[0]).__name__
        lazy = lazy_tensor.LazyTensor.from_image_plan(trace, plan, conversion[0])
        return (
            lazy if is_collate_only and conversion[1] is torch.Tensor else lazy.create_tensor(conversion[1])
        )


def _generate_test_cases(sequence: TransformSequence) -> Iterator[tuple[TransformSequence, ImageShape]]:
    """Yields `sequence` with several image shapes, then single transforms at their boundary cases."""
    side = max(int(np.max(getattr(transform, "size", 9))) for transform in sequence.transforms)
    for shape in (3, side + 41, side + 8), (3, side + 3, 2 * side + 5), (1, side + 10, side), (3, 7, 12):
        yield sequence, shape
    for transform in sequence.transforms:
        if type(transform).__name__ == "CenterCrop":  # a half-pixel offset can round up or down
            yield from (
                (TransformSequence([transform]), (3, transform.size[0] + excess, transform.size[1] + excess))
                for excess in (1, 3)
            )
        for margin in (-_UNIFORM_RESOLUTION, 0, _UNIFORM_RESOLUTION) if hasattr(transform, "p") else ():
            boundary_transform = copy.copy(transform)
            with isolate_calls():  # peek at the next random number without consuming it
                boundary_transform.p = max(
                    0.0, torch.rand(1, dtype=torch.float32, device="cpu").item() + margin
                )
            yield TransformSequence([boundary_transform]), (3, 7, 12)


def _describe_lazy_value(value: object) -> object:
    """Describes a lazy `value` by its plan, without computing pixels."""
    if (image := lazy_image.get_lazy_image(value)) and isinstance(value, Image.Image):
        return image.plan.operations, value.info
    if isinstance(value, torch.Tensor) and (tensor_plans := lazy_tensor.get_tensor_plans(value)):
        descriptions = [
            (row.plan.operations, row.table.value_bytes, row.erased_regions) for row in tensor_plans
        ]
        return descriptions, type(value), value.dtype, value.stride()
    return value


def _run_test_cases(
    sequence: TransformSequence, is_compiled: bool, describe: Callable[[object], object]
) -> list[object]:
    results = []
    with create_scratch_trace() as trace:
        for case, shape in _generate_test_cases(sequence):
            # Overlapping rows build an image of any size from a small random buffer.
            pixels = np.lib.stride_tricks.as_strided(make_test_pixels(1, 9, sum(shape)), shape, (5, 7, 1))
            plan, info = ImagePlan.from_pixels(pixels), {"comment": b"self-test"}
            try:
                if is_compiled:
                    results.append(describe(case.run_example(trace, plan, info)))
                else:
                    results.append(
                        describe(
                            apply_transforms_eagerly(
                                case.transforms, case.create_example_input(trace, plan, info)
                            )
                        )
                    )
            except (ValueError, TypeError, RuntimeError) as error:  # such as a crop larger than the image
                results.append(type(error))
    return results


def passes_quick_test(sequence: TransformSequence) -> bool:
    """Compares `sequence` with its eager transforms. Pixels are compared only if the plans differ."""
    run_compiled, run_eagerly = (
        functools.partial(_run_test_cases, sequence, is_compiled) for is_compiled in (True, False)
    )
    return any(
        are_results_equal(functools.partial(run_compiled, describe), functools.partial(run_eagerly, describe))
        for describe in (_describe_lazy_value, lambda value: value)
    )


def passes_wide_test(sequence: TransformSequence) -> bool:
    """Compares pixels on images of many sizes, with the probability of each optional transform set to 1."""
    transforms = list(map(copy.copy, sequence.transforms))
    for transform in transforms:
        if 0 < getattr(transform, "p", 0) < 1:
            transform.p = 1.0
    always_applied = type(sequence)(transforms)

    def run_examples(is_compiled: bool) -> list[object]:
        results: list[object] = []
        for channel_count in (3, 1):
            for pixels in itertools.islice(generate_images(channel_count, 8), _WIDE_TEST_IMAGE_COUNT):
                run_example = _run_compiled if is_compiled else _run_eagerly
                try:
                    results.append(
                        compute_content_hash(run_example(always_applied, ImagePlan.from_pixels(pixels)), True)
                    )
                except (ValueError, TypeError, RuntimeError) as error:  # such as a crop larger than the image
                    results.append(type(error))
        return results

    return are_results_equal(lambda: run_examples(is_compiled=True), lambda: run_examples(is_compiled=False))


def _run_compiled(sequence: TransformSequence, plan: ImagePlan) -> object:
    with create_scratch_trace() as trace:
        return sequence.run_example(trace, plan, {})


def _run_eagerly(sequence: TransformSequence, plan: ImagePlan) -> object:
    with create_scratch_trace() as trace:
        real_input = sequence.create_example_input(trace, plan, {})
    return apply_transforms_eagerly(sequence.transforms, real_input)
