"""Registers workers' shared memory with CUDA, so that the GPU reads a batch without a staging copy.

Ownership:
- The registered memory is a second mapping of the segment. A field that stays on the host uses the first
  mapping, so it is not pinned for the user, and their own `.cuda()` has read it by the time it returns.
- When the segment is finalized, the mapping is unregistered and only then unmapped. The code that starts a
  copy must keep a reference to the field, and so to its block and segment, until the host has seen that copy
  complete.
- A mapping that may still be registered is never unmapped. CUDA would treat a later mapping at the same
  address as pinned, and read the old pages.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from fastload.device.cuda import CudaDevice
from fastload.system import fallback, resources

_PINNED_MEMORY_DIVISOR = 4  # all local ranks together may pin up to 1/4 of the available memory
_retained_mappings: list[torch.Tensor] = []  # inherited through a fork, or failed to unregister


class PinnableSegment(Protocol):
    """The attributes of a shared-memory segment that pinning needs."""

    descriptor: int
    size: int
    address: int


FindSegmentFn = Callable[[torch.Tensor], PinnableSegment | None]


def _unregister_mapping(cuda: CudaDevice, mapping: torch.Tensor, pid: int) -> None:
    if os.getpid() == pid:
        try:
            cuda.unregister_host_memory(mapping.data_ptr())
            return
        except RuntimeError as error:
            fallback.logger.warning(
                "Could not unpin %d MiB of workers' memory: %s", len(mapping) >> 20, error
            )
    _retained_mappings.append(mapping)


def _record_staging_fallback(reason: str) -> None:
    fallback.record_fallbacks({"copying to the GPU straight from workers' memory": reason})


class PinnedMemoryRegistry:
    """Pins each segment on its first upload, up to this rank's share of the available memory."""

    def __init__(self, cuda: CudaDevice, find_segment: FindSegmentFn) -> None:
        self._cuda, self._find_segment = cuda, find_segment
        self._mappings = weakref.WeakKeyDictionary[PinnableSegment, torch.Tensor | None]()

    def get_pinned_view(self, tensor: torch.Tensor, is_dense: bool) -> torch.Tensor | None:
        """Returns the bytes of `tensor` in pinned memory, or None if it needs a staging copy."""
        if (segment := self._find_segment(tensor)) is None:
            return None
        if not is_dense:
            _record_staging_fallback("a large field is not dense in memory; call .contiguous() on it")
            return None
        if segment not in self._mappings:
            self._mappings[segment] = self._register_segment(segment)
        if (mapping := self._mappings[segment]) is None:
            return None
        offset = tensor.data_ptr() - segment.address
        return mapping[offset : offset + tensor.nbytes]

    def _register_segment(self, segment: PinnableSegment) -> torch.Tensor | None:
        pinned_bytes = sum(len(mapping) for mapping in list(self._mappings.values()) if mapping is not None)
        max_pinned_bytes = (resources.get_available_memory() + pinned_bytes) // (
            _PINNED_MEMORY_DIVISOR * resources.get_local_world_size()
        )
        if pinned_bytes + segment.size > max_pinned_bytes:
            _record_staging_fallback(
                f"pinning would exceed this rank's share of the free memory, {max_pinned_bytes >> 20} MiB"
            )
            return None
        try:
            mapping = torch.frombuffer(mmap.mmap(segment.descriptor, segment.size), dtype=torch.uint8)
            self._cuda.register_host_memory(mapping.data_ptr(), segment.size)
        except ImportError:  # `CudaDevice.bind_current_thread` has already reported it
            return None
        except (OSError, RuntimeError) as error:
            _record_staging_fallback(f"registering {segment.size >> 20} MiB was refused: {error}")
            return None
        weakref.finalize(segment, _unregister_mapping, self._cuda, mapping, os.getpid()).atexit = False
        return mapping
