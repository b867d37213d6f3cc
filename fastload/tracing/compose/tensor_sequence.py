"""A sequence of torchvision v2 transforms that crop, resize and flip a lazy uint8 tensor, then convert it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops.base import ImageOperation, ImageShape
from fastload.image.ops.geometry import BICUBIC, BILINEAR, FLIP_LEFT_RIGHT, CropOp, ResizeOp, TransposeOp
from fastload.image.ops.tensor import TensorResizeOp
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import LookupTable, TensorPlan, create_level_ramp, get_identity_table
from fastload.system.compat.pillow_private import ImageInfo
from fastload.tracing import layouts
from fastload.tracing.compose import transform_rules
from fastload.tracing.compose.image_sequence import (
    TransformSequence,
    apply_transforms_eagerly,
    build_lookup_table,
)
from fastload.tracing.compose.transform_rules import TorchvisionTransform
from fastload.tracing.lazy_tensor import LazyTensor, get_tensor_plans, is_image_type
from fastload.tracing.trace import BatchTrace, call_without_tracing

_V2_MODULE = "torchvision.transforms.v2"


def get_tensor_transform_role(transform: TorchvisionTransform) -> str:
    """Returns G for a supported geometric transform, P for pointwise arithmetic, and ? for any other."""
    role, name = transform_rules.get_transform_role(transform), type(transform).__name__
    if role == "P" or not type(transform).__module__.startswith(_V2_MODULE):
        return role if role == "P" else "?"
    if name in ("RandomResizedCrop", "Resize"):
        is_supported = transform.antialias is True and transform_rules.get_resample_filter(
            transform, is_v2=True
        ) in (
            BILINEAR,
            BICUBIC,
        )
    else:
        is_supported = name == "CenterCrop" or (
            name == "RandomCrop" and not (transform.padding or transform.pad_if_needed)
        )
    return "G" if role == "F" or (role != "?" and is_supported) else "?"


class _GeometryPlan(NamedTuple):
    """Replaces an ImagePlan while the rules run. It keeps the operation order, which determines strides."""

    shape: ImageShape
    operations: tuple[ImageOperation, ...] = ()

    def append_operation(self, operation: ImageOperation) -> "_GeometryPlan":
        return _GeometryPlan(operation.get_output_shape(self.shape), (*self.operations, operation))

    def with_crop(self, top: int, left: int, height: int, width: int) -> "_GeometryPlan":
        return self.append_operation(CropOp(top, left, height, width))


def _apply_with_torchvision(operation: ImageOperation, tensor: torch.Tensor, size: Sequence[int] = ()) -> Any:
    """Applies `operation` with torchvision's function. `size` overrides the output size of a resize."""
    functional = sys.modules[f"{_V2_MODULE}.functional"]
    if type(operation) is CropOp:
        return functional.crop(tensor, operation.top, operation.left, operation.height, operation.width)
    if type(operation) is ResizeOp:
        return functional.resize(tensor, list(size or (operation.height, operation.width)), operation.filter)
    assert type(operation) is TransposeOp
    return (functional.hflip if operation.method == FLIP_LEFT_RIGHT else functional.vflip)(tensor)


def _append_geometry(
    plan: ImagePlan, layout: TensorLayout | None, geometry_plan: _GeometryPlan
) -> tuple[ImagePlan, TensorLayout | None]:
    """Returns `plan` with `geometry_plan` appended, and the layout that the eager result would have."""
    for operation in geometry_plan.operations:
        if type(operation) is CropOp:
            plan = plan.with_crop(operation.top, operation.left, operation.height, operation.width)
            layout = layout and TensorLayout(plan.shape, layout.strides) if min(plan.shape[1:]) > 1 else None
            continue
        key = (ResizeOp, operation.filter) if type(operation) is ResizeOp else operation
        plan = plan.append_operation(
            TensorResizeOp(operation.height, operation.width, operation.filter)
            if type(operation) is ResizeOp
            else operation
        )
        probe_function = functools.partial(call_without_tracing, _apply_to_probe, operation)
        layout = layout and layouts.infer_result_layout(
            key, probe_function, layout, torch.uint8, plan.shape[1:]
        )
    return plan, layout


def _apply_to_probe(operation: ImageOperation, tensor: torch.Tensor) -> Any:
    return _apply_with_torchvision(operation, tensor, layouts.PROBE_OUTPUT_SIZE)


class TensorTransformSequence(TransformSequence):
    """A TransformSequence on tensors, which creates one lazy tensor instead of one for each operator."""

    def __init__(self, transforms: Sequence[TorchvisionTransform]) -> None:
        self.transforms, self.returns_tensors = transforms, False  # False, because it accepts no Pillow image
        rules = [transform_rules.build_rule(transform) for transform in transforms]
        self._geometry_rules: list[Callable[[Any], Any]] = [rule for rule in rules if rule]
        self._apply_conversion = functools.partial(
            call_without_tracing, apply_transforms_eagerly, transforms[len(self._geometry_rules) :]
        )
        self._conversion_cache: dict[tuple[type, int], tuple[LookupTable, type[torch.Tensor]] | None] = {}

    @staticmethod
    def supports_input(value: Any) -> bool:
        tensor_plans = get_tensor_plans(value) if is_image_type(type(value)) and value.ndim == 3 else None
        return bool(tensor_plans and tensor_plans[0].to_uint8_plan())

    def create_example_input(self, trace: BatchTrace, plan: ImagePlan, info: ImageInfo) -> torch.Tensor:
        channels, height, width = plan.shape
        strides = (
            (1, width * channels, channels) if channels > 1 and height > width else (height * width, width, 1)
        )
        return LazyTensor(
            trace, [TensorPlan(plan, get_identity_table(channels))], TensorLayout(plan.shape, strides)
        ).create_tensor()

    def run_example(self, trace: BatchTrace, plan: ImagePlan, info: ImageInfo) -> Any:
        return self.apply_to_tensor(trace, self.create_example_input(trace, plan, info))

    def apply_to_tensor(self, trace: BatchTrace, tensor: torch.Tensor) -> Any:
        """Applies the transforms to `tensor`, for which `supports_input` must be true."""
        (tensor_plan,), layout = get_tensor_plans(tensor) or [], TensorLayout.from_tensor(tensor)
        geometry_plan, eager_transforms = (
            _GeometryPlan(tensor_plan.shape),
            self.transforms[len(self._geometry_rules) :],
        )
        conversion = self._get_conversion(type(tensor), tensor_plan.shape[0])
        for index, rule in enumerate(self._geometry_rules):
            if callable(result := rule(geometry_plan)):  # unsupported, such as an oversized crop
                conversion, eager_transforms = None, [result, *self.transforms[index + 1 :]]
                break
            geometry_plan = result
        plan, geometry_layout = _append_geometry(
            tensor_plan.to_uint8_plan() or tensor_plan.plan, layout, geometry_plan
        )
        if (
            conversion
            and geometry_layout
            and (result_layout := self._infer_result_layout(geometry_layout, type(tensor)))
        ):
            trace.counters.steps_shortcut += len(self.transforms)
            trace.counters.images_shortcut += 1
            trace.cost_model.record_bypassed_transforms(len(self.transforms))
            return LazyTensor(trace, [TensorPlan(plan, conversion[0])], result_layout).create_tensor(
                conversion[1]
            )
        for operation in geometry_plan.operations:
            tensor = _apply_with_torchvision(operation, tensor)
        return apply_transforms_eagerly(eager_transforms, tensor)

    def _infer_result_layout(
        self, layout: TensorLayout, tensor_type: type[torch.Tensor]
    ) -> TensorLayout | None:
        return layouts.infer_result_layout(
            (self, tensor_type),
            lambda probe: self._apply_conversion(probe.as_subclass(tensor_type)),
            layout,
            torch.uint8,
        )

    def _get_conversion(
        self, tensor_type: type[torch.Tensor], channels: int
    ) -> tuple[LookupTable, type[torch.Tensor]] | None:
        """Returns the lookup table and the result type, or None. A uint8 result gets None, as it may alias
        the input.
        """
        if (tensor_type, channels) not in self._conversion_cache:
            conversion = build_lookup_table(
                self._apply_conversion,
                torch.from_numpy(create_level_ramp(channels)).as_subclass(tensor_type),
                channels,
            )
            self._conversion_cache[tensor_type, channels] = (
                conversion if conversion and conversion[0].dtype is not torch.uint8 else None
            )
        return self._conversion_cache[tensor_type, channels]
