"""Patches the functions that access a lazy tensor without going through torch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fastload.image import native
from fastload.image.batch_plan import TensorLayout
from fastload.image.tensor_plan import as_uint_array
from fastload.metrics.counters import MaterializationReason
from fastload.system import patch_registry
from fastload.system.monkeypatch import AttributePatch, CodePatch
from fastload.tracing.lazy_tensor import (
    MIN_LAZY_ELEMENTS,
    get_pending_tensor,
    is_image_type,
    is_plain_tensor,
    materialize_tensor,
)
from fastload.tracing.tensor_ops import trace_assignment
from fastload.tracing.trace import get_trace_lock, tracing_state


def _wrap_setitem(original: Callable[..., None]) -> Callable[..., None]:
    def set_item(tensor: torch.Tensor, index: object, value: object) -> None:
        with get_trace_lock():
            is_traced = trace_assignment(tensor, index, value)
        if not is_traced:
            materialize_tensor(tensor, "Tensor.__setitem__", MaterializationReason.UNSUPPORTED_ARGUMENTS)
            original(tensor, index, value)

    return set_item


def _wrap_as_subclass(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Keeps a tensor lazy while torchvision's v2 transforms wrap and unwrap it."""

    def as_subclass(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
        with get_trace_lock():
            if (lazy := get_pending_tensor(tensor)) and is_image_type(cls):
                return lazy.create_tensor(cls, TensorLayout.from_tensor(tensor))
        materialize_tensor(tensor, "Tensor.as_subclass", MaterializationReason.UNSUPPORTED_ARGUMENTS)
        return original(tensor, cls)

    return as_subclass


def _wrap_contiguous(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Converts an interleaved image from numpy to planar layout in C. torch copies it a byte at a time."""

    def contiguous(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        if (
            (trace := tracing_state.trace)
            and not (arguments or keywords)
            and is_plain_tensor(tensor)
            and native.IS_COMPILED
        ):
            is_image = (
                tensor.dtype is torch.uint8 and tensor.ndim == 3 and tensor.numel() >= MIN_LAZY_ELEMENTS
            )
            if is_image and len(tensor) == 3 and tensor.stride()[::2] == (1, 3) and min(tensor.shape) > 1:
                trace.counters.native["contiguous"] += 1
                native.copy_into(
                    as_uint_array(tensor),
                    as_uint_array(out := torch.empty(tensor.shape, dtype=torch.uint8, device="cpu")),
                )
                return out
        return original(tensor, *arguments, **keywords)

    return contiguous


def _wrap_with_materialization(name: str, original: Callable[..., object] | None) -> Any:
    if original is None:  # this torch version lacks the function
        return None

    def materialize_and_call(*arguments: object, **keywords: object) -> object:
        for value in (*arguments, *keywords.values()):
            materialize_tensor(value, name)
        return original(*arguments, **keywords)

    return staticmethod(materialize_and_call) if name == "_make_subclass" else materialize_and_call


class _RequiresGradSetter:
    """Materializes a tensor before `requires_grad` is set, because autograd would not track it afterwards.

    It compares equal to the original, which subclasses such as torchvision's look for in
    `__torch_function__`.
    """

    def __init__(self, original: Callable[..., None]) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    def __call__(self, tensor: torch.Tensor, requires_grad: bool = True) -> None:
        if requires_grad:
            materialize_tensor(tensor, "requires_grad_")
        return self._original(tensor, requires_grad)

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Callable[..., None]:
        return self if tensor is None else functools.partial(self, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _wrap_data_property(original: Any) -> property:
    return property(
        _wrap_with_materialization("data", original.__get__),
        _wrap_with_materialization("data", original.__set__),
    )


def _wrap_requires_grad_property(original: Any) -> property:
    return property(original.__get__, _RequiresGradSetter(original.__set__))


def _wrap_dynamo_callback(original: Callable[[object], object]) -> Callable[[object], object]:
    """Closes the trace before compiled code runs, which reads raw memory and cannot trace the patches."""

    def start_compiled_code(callback: object) -> object:
        # A `callback` of None disables compilation.
        while callback is not None and (trace := tracing_state.trace):
            trace.should_disable_tracing = True
            trace.close("torch.compile", MaterializationReason.RAW_MEMORY)
        return original(callback)

    return start_compiled_code


patch_registry.IMAGE_PATCHES.register_replacement(
    "torch._dynamo.eval_frame:_callback_from_stance", CodePatch, _wrap_dynamo_callback
)
patch_registry.TENSOR_PATCHES.register_replacement("torch:Tensor.__setitem__", AttributePatch, _wrap_setitem)
patch_registry.TENSOR_PATCHES.register_replacement(
    "torch:Tensor.as_subclass", AttributePatch, _wrap_as_subclass
)
patch_registry.TENSOR_PATCHES.register_replacement(
    "torch:Tensor.contiguous", AttributePatch, _wrap_contiguous
)
patch_registry.TENSOR_PATCHES.register_replacement("torch:Tensor.data", AttributePatch, _wrap_data_property)
patch_registry.TENSOR_PATCHES.register_replacement(
    "torch:Tensor.requires_grad", AttributePatch, _wrap_requires_grad_property
)
patch_registry.TENSOR_PATCHES.register_replacement(
    "torch:Tensor.requires_grad_", AttributePatch, _RequiresGradSetter
)
for _target in patch_registry.MATERIALIZING_TARGETS:
    _replace = functools.partial(_wrap_with_materialization, _target.replace(":", ".").rpartition(".")[2])
    patch_registry.TENSOR_PATCHES.register_replacement(_target, AttributePatch, _replace)
