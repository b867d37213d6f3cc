"""Enqueues copies of host tensors to a GPU, directly from a worker's memory or through a staging buffer.

Ownership:
- A staging buffer is filled sequentially, and is overwritten only after the host has seen its last copy
  complete. It is never exposed to the user.
- The caller must not release a worker's block until the host has seen the copy from it complete.
"""

import ctypes
from collections import deque
from dataclasses import dataclass

import torch

from fastload.device.cuda import CudaDevice
from fastload.device.pinned_memory import PinnedMemoryRegistry

_STAGING_BUFFER_COUNT = 2
_MIN_BUFFER_BYTES = 1 << 20  # so that many small batches share one synchronization
_ALIGNMENT_BYTES = 256
_MAX_COALESCED_TENSOR_BYTES = 64 * 1024


@dataclass
class _StagingBuffer:
    memory: torch.Tensor | None = None
    used_bytes: int = 0
    last_copy_event: torch.cuda.Event | None = None


def _get_dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the strides that `tensor.to(device)` would have."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def _is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` occupies one contiguous byte range, in any axis order."""
    return _get_dense_strides(tensor) == tensor.stride() and not (tensor.is_conj() or tensor.is_neg())


def _create_tensor_at_offset(memory: torch.Tensor, byte_offset: int, template: torch.Tensor) -> torch.Tensor:
    """Returns a tensor like `template` in the storage of `memory`, at `byte_offset`.

    It is not a view, because views share autograd's version counter.
    """
    tensor = torch.empty(0, dtype=template.dtype, device=memory.device)
    return tensor.set_(
        memory.untyped_storage(),
        byte_offset // template.itemsize,
        template.shape,
        _get_dense_strides(template),
    )


def _copy_to_staging_buffer(tensor: torch.Tensor, memory: torch.Tensor, byte_offset: int) -> None:
    if _is_dense(tensor):
        # `copy_` would use every core.
        ctypes.memmove(memory.data_ptr() + byte_offset, tensor.data_ptr(), tensor.nbytes)
    else:
        _create_tensor_at_offset(memory, byte_offset, tensor).copy_(tensor)


def _get_aligned_size(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class TensorUploader:
    """Copies tensors to a GPU. Call `finish_upload` after each `upload_tensors`, even a failed one."""

    def __init__(self, cuda: CudaDevice, registry: PinnedMemoryRegistry) -> None:
        self._cuda, self._registry = cuda, registry
        self._buffers = deque(_StagingBuffer() for _ in range(_STAGING_BUFFER_COUNT))
        self._uses_worker_memory = False

    def upload_tensors(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the device copies of `tensors`, and the device allocation that contains each copy."""
        device_tensors, allocations = list(tensors), list(tensors)
        # Small tensors share one copy per dtype, because torch.save rejects a storage with mixed dtypes.
        groups: dict[object, list[int]] = {}
        for index, tensor in enumerate(tensors):
            if tensor.nbytes <= _MAX_COALESCED_TENSOR_BYTES:
                groups.setdefault(tensor.dtype, []).append(index)
            elif (pinned := self._registry.get_pinned_view(tensor, _is_dense(tensor))) is not None:
                self._uses_worker_memory = True
                allocations[index] = self._cuda.copy_to_device(pinned)
                device_tensors[index] = _create_tensor_at_offset(allocations[index], 0, tensor)
            else:
                groups[index] = [index]
        if not groups:
            return device_tensors, allocations
        memory, end = self._reserve_staging_memory(
            sum(_get_aligned_size(tensors[index]) for group in groups.values() for index in group)
        )
        for group in groups.values():
            start, offsets = end, []
            for index in group:
                _copy_to_staging_buffer(tensors[index], memory, end)
                offsets.append(end - start)
                end += _get_aligned_size(tensors[index])
            allocation = self._cuda.copy_to_device(memory[start:end])
            for index, offset in zip(group, offsets, strict=True):
                device_tensors[index], allocations[index] = (
                    _create_tensor_at_offset(allocation, offset, tensors[index]),
                    allocation,
                )
        return device_tensors, allocations

    def finish_upload(self, event: torch.cuda.Event) -> bool:
        """Ends an upload. `event` must follow its copies. Returns whether any copy reads a worker's block."""
        self._buffers[0].last_copy_event = event
        uses_worker_memory, self._uses_worker_memory = self._uses_worker_memory, False
        return uses_worker_memory

    def _reserve_staging_memory(self, byte_count: int) -> tuple[torch.Tensor, int]:
        buffer = self._buffers[0]
        if buffer.memory is None or buffer.used_bytes + byte_count > len(buffer.memory):
            buffer = self._buffers[-1]
            if buffer.last_copy_event is not None:
                self._cuda.wait_on_host(buffer.last_copy_event)
            if buffer.memory is None or len(buffer.memory) < byte_count:
                size = max(_MIN_BUFFER_BYTES, 1 << byte_count.bit_length())  # torch would round it up anyway
                buffer.memory = self._cuda.allocate_pinned(size)
            self._buffers.rotate()
            buffer.used_bytes = 0
        buffer.used_bytes += byte_count
        return buffer.memory, buffer.used_bytes - byte_count
