"""Serializes objects between processes as a pickle, with tensor and array data stored out of band.

Large data is sent in arena blocks, without a copy if it was allocated there. Small data is sent inline.
Shapes, strides and aliasing between fields are preserved.
"""

import ctypes
import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from fastload.system import batch_tree
from fastload.system.compat import torch_private
from fastload.workers.allocator import MIN_BLOCK_BYTES, ArenaAllocator
from fastload.workers.segment import SharedMemoryBlock, SharedMemorySegment

_PICKLE_PROTOCOL = 4  # as in torch's queues; protocol 5 would keep read-only arrays read-only
_ALIGNMENT_BYTES = 16  # the size of the widest dtype
_NUMBER_TYPES = frozenset({int, float})
_LEASE_ATTRIBUTE = "_fastload_lease"
_TENSOR_PAYLOAD_PREFIX = b"T"  # no plain pickle starts with this byte

# A tensor's span index and dtype, followed by its offset, shape and strides within that span.
_TensorMetadata = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]


def _resolve_tensor_placeholder(tensor_index: int) -> torch.Tensor:
    """Marks an out-of-band tensor in the pickle. `_BatchUnpickler` replaces it with a lookup."""
    raise pickle.UnpicklingError("this pickle can only be read by fastload.workers.serialization.deserialize")


def _rebuild_array(data: torch.Tensor, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return data.numpy().view(dtype).reshape(shape, order=order)


def _create_tensor_on_storage(
    storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


class _BatchPickler(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PICKLE_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, torch.Tensor):
            if not torch_private.is_dense_cpu_tensor(value) or value_type is torch.nn.Parameter:
                return NotImplemented  # torch reduces it to storages, which are handled below
            if value_type is not torch.Tensor:
                return torch_private.reduce_tensor_subclass(value, _PICKLE_PROTOCOL)
            self.tensors.append(value.resolve_conj().resolve_neg())
            return _resolve_tensor_placeholder, (len(self.tensors) - 1,)
        if value_type is np.ndarray:
            if value.nbytes >= MIN_BLOCK_BYTES and value.dtype.kind in "biufc" and value.dtype.isnative:
                order = "F" if np.isfortran(value) else "C"
                array_bytes = np.require(value.ravel(order), requirements="W").view(np.uint8)
                return _rebuild_array, (torch.from_numpy(array_bytes), value.dtype, value.shape, order)
        elif value_type is torch.TypedStorage or value_type is torch.UntypedStorage:
            storage, dtype = torch_private.unwrap_storage(value)
            if storage.device.type == "cpu":
                return torch_private.wrap_storage, (_create_tensor_on_storage(storage, torch.uint8), dtype)
        return NotImplemented


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, get_tensor: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._get_tensor = get_tensor

    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(module, name)
        return self._get_tensor if resolved is _resolve_tensor_placeholder else resolved


def _get_byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last_offset + 1) * tensor.itemsize


class _TensorSerializer:
    """Assigns each tensor's bytes to a span, which is either inline bytes or an index into `blocks`."""

    def __init__(self, allocator: ArenaAllocator | None) -> None:
        self._allocator = allocator
        self.blocks: list[SharedMemoryBlock] = []
        self.spans: list[bytes | int] = []
        self.tensor_metadata: dict[int, _TensorMetadata] = {}

    def add_tensors(self, tensors_by_index: dict[int, torch.Tensor]) -> None:
        """Adds tensors that share one storage."""
        storage = next(iter(tensors_by_index.values())).untyped_storage()
        block = self._allocator.find_unsent_block(storage.data_ptr()) if self._allocator else None
        if block is not None and block.location.nbytes == storage.nbytes() and block not in self.blocks:
            return self._add_span(tensors_by_index, self._add_block(block), 0)
        if not storage.nbytes():  # an empty block would have the same address as the next block
            return self._add_span(tensors_by_index, b"", 0)
        ranges = [_get_byte_range(tensor) for tensor in tensors_by_index.values()]
        start = min(start for start, _ in ranges) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
        end = max(end for _, end in ranges)
        if end - start > 2 * sum(tensor.nbytes for tensor in tensors_by_index.values()) + _ALIGNMENT_BYTES:
            # The tensors are small views of a large storage, so copy them instead of sending all of it.
            for tensor_index, tensor in tensors_by_index.items():
                self.add_tensors({tensor_index: tensor.clone()})
            return None
        if end - start < MIN_BLOCK_BYTES and storage.data_ptr() and end <= storage.nbytes():
            return self._add_span(
                tensors_by_index, ctypes.string_at(storage.data_ptr() + start, end - start), start
            )
        data = _create_tensor_on_storage(storage, torch.uint8, start, (end - start,)).numpy()
        if self._allocator is None:
            return self._add_span(tensors_by_index, data.tobytes(), start)
        block = self._allocator.allocate_block(data.nbytes)
        block.as_array()[:] = data
        return self._add_span(tensors_by_index, self._add_block(block), start)

    def _add_block(self, block: SharedMemoryBlock) -> int:
        self.blocks.append(block)
        return len(self.blocks) - 1

    def _add_span(self, tensors_by_index: dict[int, torch.Tensor], span: bytes | int, start: int) -> None:
        span_index = len(self.spans)
        for tensor_index, tensor in tensors_by_index.items():
            offset = int(tensor.storage_offset()) - start // tensor.itemsize
            self.tensor_metadata[tensor_index] = (
                span_index,
                tensor.dtype,
                offset,
                tuple(tensor.shape),
                tensor.stride(),
            )
        self.spans.append(span)


def serialize(
    value: object, allocator: ArenaAllocator | None = None
) -> tuple[bytes, list[SharedMemoryBlock]]:
    """Returns the payload for `value` and the blocks it refers to. Without `allocator`, all is inline."""
    if type(value) is list and _NUMBER_TYPES.issuperset(map(type, value)):  # fast path for a batch's indices
        return pickle.dumps(value, _PICKLE_PROTOCOL), []
    file = io.BytesIO()
    pickler = _BatchPickler(file)
    pickler.dump(value)
    if not pickler.tensors:
        return file.getvalue(), []
    tensors_by_storage: dict[int, dict[int, torch.Tensor]] = {}
    for tensor_index, tensor in enumerate(pickler.tensors):
        if not tensor.numel():
            tensor = torch.empty_like(tensor)
        tensors_by_storage.setdefault(torch_private.get_storage_id(tensor.untyped_storage()), {})[
            tensor_index
        ] = tensor
    serializer = _TensorSerializer(allocator)
    for tensors_by_index in tensors_by_storage.values():
        serializer.add_tensors(tensors_by_index)
    payload = pickle.dumps((file.getvalue(), serializer.spans, serializer.tensor_metadata))
    return _TENSOR_PAYLOAD_PREFIX + payload, serializer.blocks


def _load_storage(span: bytes | int, blocks: Sequence[SharedMemoryBlock]) -> torch.UntypedStorage:
    if isinstance(span, int):
        storage = torch.from_numpy(blocks[span].as_array()).untyped_storage()
        # share_memory_() replaces a storage's memory, while a NumPy view may still point into the block.
        vars(storage)[_LEASE_ATTRIBUTE] = blocks[span]
        return storage
    storage = torch.UntypedStorage(len(span), device="cpu")
    ctypes.memmove(storage.data_ptr(), span, len(span))
    return storage


def find_pinnable_segment(tensor: torch.Tensor) -> SharedMemorySegment | None:
    """Returns the segment that backs a deserialized `tensor`, if it can be pinned for direct GPU copies."""
    block: SharedMemoryBlock | None = vars(storage := tensor.untyped_storage()).get(_LEASE_ATTRIBUTE)
    if block is None or not block.segment.is_pinnable or storage.data_ptr() != block.address:
        return None
    return block.segment


def deserialize(payload: bytes, blocks: Sequence[SharedMemoryBlock] = ()) -> Any:
    if not payload.startswith(_TENSOR_PAYLOAD_PREFIX):
        return pickle.loads(payload)
    structure, spans, tensor_metadata = pickle.loads(memoryview(payload)[1:])
    storages = [_load_storage(span, blocks) for span in spans]
    tensors = {
        tensor_index: _create_tensor_on_storage(storages[span], *layout)
        for tensor_index, (span, *layout) in tensor_metadata.items()
    }
    return _BatchUnpickler(structure, tensors.__getitem__).load()


def find_unpicklable_path(value: Any, error_message: str, max_depth: int = 8) -> str:
    """Returns the path in `value`, such as "[0]['key']", that fails to pickle with `error_message`."""
    if isinstance(value, dict | list | tuple) and not hasattr(value, "_fields"):
        children = [(f"[{key!r}]", item) for key, item in batch_tree.get_children(value)]
    else:
        members = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
        children = [(f".{name}", item) for name, item in members.items()]
    for accessor, item in children if max_depth else ():
        try:
            _BatchPickler(io.BytesIO()).dump(item)
        except Exception as error:
            # A child may fail only in this check. A lock, for example, can be pickled only while a process is
            # being spawned.
            child_path = find_unpicklable_path(item, error_message, max_depth - 1)
            if child_path or str(error) == error_message:
                return accessor + child_path
    return ""
