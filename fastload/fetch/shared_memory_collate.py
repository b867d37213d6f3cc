"""Allocates the large tensors of a worker's custom `collate_fn` in shared memory, to avoid a copy."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastload.fetch_context import AllocateFn, ExponentialBackoff
from fastload.image.batch_plan import TensorLayout
from fastload.system import fallback
from fastload.system.batch_tree import BatchTree
from fastload.tracing.lazy_tensor import is_plain_tensor

_MIN_SHARED_TENSOR_BYTES = 256 << 10
_CALL_OVERHEAD_BYTES = 32 << 10  # intercepting one torch call costs as much as copying this many bytes
_FILL_VALUES_BY_NAME = {"empty": None, "zeros": 0, "ones": 1, "full": None}
# The tensor factory functions, and the fill value of each.
_FILL_VALUES_BY_FUNCTION: dict[Any, int | None] = {
    getattr(torch, name): fill_value for name, fill_value in _FILL_VALUES_BY_NAME.items()
}
_FILL_VALUES_BY_FUNCTION |= {
    getattr(torch.Tensor, f"new_{name}"): fill_value for name, fill_value in _FILL_VALUES_BY_NAME.items()
}
_JOIN_FUNCTIONS = (torch.stack, torch.cat)
_RESIZE_FUNCTIONS = (torch.Tensor.resize_, torch.Tensor.resize_as_)


class SharedMemoryCollateMode(TorchFunctionMode):
    """Intercepts the torch calls of `collate_fn`, and backs off if that costs more than it saves."""

    def __init__(self, allocate: AllocateFn) -> None:
        super().__init__()
        self._allocate, self._backoff = allocate, ExponentialBackoff(1024)
        self._shared_addresses: set[int] = set()
        self._saved_bytes = 0
        self._is_enabled = True

    def run_collate_fn(self, collate_fn: Callable[[Any], BatchTree], samples: Any) -> BatchTree:
        if not self._is_enabled or not self._backoff.should_attempt():
            return collate_fn(samples)
        self._saved_bytes = 0
        self._shared_addresses.clear()
        with self:
            batch = collate_fn(samples)
        if self._saved_bytes > 0:
            self._backoff.reset()
        else:
            self._backoff.increase_delay()
        return batch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        self._saved_bytes -= _CALL_OVERHEAD_BYTES
        if function in _FILL_VALUES_BY_FUNCTION or function in _JOIN_FUNCTIONS:
            create_tensor = (
                self._create_filled_tensor if function in _FILL_VALUES_BY_FUNCTION else self._join_tensors
            )
            with fallback.suppress_and_log("allocating a shared tensor, so the original torch call runs"):
                if (result := create_tensor(function, args, kwargs)) is not None:
                    return result
        if function in _RESIZE_FUNCTIONS:
            self._unshare_storage(args[0])
        elif is_plain_tensor(out := kwargs.get("out")) and not out.numel():
            self._unshare_storage(out)  # torch resizes an empty `out`
        return function(*args, **kwargs)

    def _unshare_storage(self, tensor: torch.Tensor) -> None:
        """Moves `tensor` and its views from shared memory, which cannot grow, to one private storage."""
        if not is_plain_tensor(tensor):
            return
        if (address := tensor.untyped_storage().data_ptr()) not in self._shared_addresses:
            return
        self._shared_addresses.remove(address)
        private_storage = tensor.untyped_storage().clone()
        # torch has no list of a storage's tensors. The search is slow, so later batches are not intercepted.
        self._is_enabled = False
        for view in gc.get_objects():
            if is_plain_tensor(view) and view.untyped_storage().data_ptr() == address:
                view.data = view.new_empty(0).set_(
                    private_storage, view.storage_offset(), view.shape, view.stride()
                )

    def _allocate_shared_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        if math.prod(shape) * dtype.itemsize < _MIN_SHARED_TENSOR_BYTES:
            return None
        tensor = self._allocate(shape, dtype)
        self._saved_bytes += tensor.nbytes
        self._shared_addresses.add(tensor.data_ptr())
        return tensor

    def _create_filled_tensor(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.Tensor | None:
        source_tensor = args[0] if function.__name__.startswith("new_") else torch.empty(0)
        if (
            type(source_tensor) is not torch.Tensor
            or torch.device(kwargs.get("device") or source_tensor.device).type != "cpu"
        ):
            return None
        if (
            not kwargs.keys() <= {"dtype", "device", "size", "fill_value"}
            or source_tensor.layout is not torch.strided
        ):
            return None
        if source_tensor.is_quantized or source_tensor.is_nested:
            return None
        # On the meta device, the call computes the shape and dtype without allocating.
        self_argument = (
            [torch.empty(0, dtype=source_tensor.dtype, device="cpu")]
            if args and args[0] is source_tensor
            else []
        )
        meta_tensor = function(*self_argument, *args[len(self_argument) :], **{**kwargs, "device": "meta"})
        if (out := self._allocate_shared_tensor(meta_tensor.shape, meta_tensor.dtype)) is None:
            return None
        fill_value = (
            kwargs.get("fill_value", args[-1])
            if function.__name__.endswith("full")
            else _FILL_VALUES_BY_FUNCTION[function]
        )
        return out if fill_value is None else out.fill_(fill_value)

    def _join_tensors(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.Tensor | None:
        tensors, axis = (*args, kwargs.get("dim", 0))[:2]
        if not kwargs.keys() <= {"dim"} or axis != 0 or not all(map(is_plain_tensor, tensors)):
            return None
        first = tensors[0]
        if (
            sum(tensor.nbytes for tensor in tensors) < _MIN_SHARED_TENSOR_BYTES
            or len({tensor.dtype for tensor in tensors}) > 1
        ):
            return None
        # For other strides, torch may use the channels-last memory format for the result.
        if first.ndim > 3 and first.stride() != TensorLayout.create_contiguous(tuple(first.shape)).strides:
            return None
        is_stack = function is torch.stack
        if len({(tensor.ndim, tensor.shape[not is_stack :]) for tensor in tensors}) > 1:
            return None
        shape = (len(tensors), *first.shape) if is_stack else (sum(map(len, tensors)), *first.shape[1:])
        result: torch.Tensor = function(tensors, out=self._allocate_shared_tensor(shape, first.dtype))
        return result
