"""FakeCuda, a replacement for `fastload.device.cuda.CudaDevice` that simulates CUDA's ordering rules.

It simulates the worst case that CUDA allows:
- Work runs as late as possible: when the host waits for it, or for later work that depends on it.
- The allocator reuses a freed block immediately on the same stream, and never blocks the host.
- The host and each stream have a vector clock. Two accesses to a block that no chain of waits orders are a
  data race, even if the result is correct.
- Memory is initialized to garbage, and a device-to-host copy completes only when the host waits for it.

Kernels run in the CPU kernel emulator, and only from a thread that has entered the CUDA context.
"""

import contextlib
import itertools
import math
import sys
import threading
import weakref
from collections import deque

import numpy as np
import torch

from fastload.device import transfer
from tests.helpers import cpu_kernel_emulator

UNINITIALIZED_BYTE = 0xA5
DEVICE_LAG_KERNELS = 8  # how many kernels the device runs behind the host


def merge_clocks(clock, other):
    for name, time in other.items():
        clock[name] = max(clock.get(name, 0), time)


class FakeStream:
    def __init__(self, fake_cuda):
        self.fake_cuda, self.clock, self.pending_work, self.completed_count = fake_cuda, {}, deque(), 0

    def enqueue_work(self, work=lambda: None):
        """Returns an event: the stream, and its clock after the work."""
        merge_clocks(self.clock, self.fake_cuda.host_clock)
        self.clock[self] = self.clock.get(self, 0) + 1
        self.pending_work.append((dict(self.clock), work))
        return self, dict(self.clock)

    def run_until(self, timestamp):
        while self.completed_count < timestamp:
            clock, work = self.pending_work.popleft()
            self.completed_count += 1
            for other, required_timestamp in clock.items():
                if other is not self:
                    other.run_until(required_timestamp)
            work()


class FakeMemoryBlock:
    def __init__(self, size, stream):
        self.memory, self.stream = np.full(size, UNINITIALIZED_BYTE, np.uint8), stream
        self.accesses, self.recorded_streams, self.free_events = {}, set(), []


class FakeCuda:
    device = torch.device("cpu")

    def __init__(self):
        self.host_clock, self.data_races, self.blocks, self.free_blocks = {}, [], {}, []
        self.lock = threading.RLock()
        self.copy_stream, self.default_stream = FakeStream(self), FakeStream(self)
        self.thread_state = threading.local()
        self.pinned_buffer_sizes, self.upload_sizes, self.upload_threads = [], [], set()
        self.registered_ranges, self.direct_upload_sizes, self.pending_reads = {}, [], {}
        self.pinned_storages = weakref.WeakSet()
        self.launches, self.thread_orders = [], itertools.cycle(cpu_kernel_emulator.THREAD_ORDERS)
        self.max_allocation_bytes, self.context_entry_count = math.inf, 0

    @property
    def active_stream(self):
        return getattr(self.thread_state, "stream", self.default_stream)

    @contextlib.contextmanager
    def use_stream(self, stream):
        previous_stream, self.thread_state.stream = self.active_stream, stream
        try:
            yield
        finally:
            self.thread_state.stream = previous_stream

    def _allocate_block(self, nbytes):
        if nbytes > self.max_allocation_bytes:
            raise torch.OutOfMemoryError(
                f"FakeCuda is out of memory: {nbytes} bytes exceed max_allocation_bytes"
            )
        size = 1 << (nbytes - 1).bit_length()
        for block in list(self.free_blocks):
            is_done = all(stream.completed_count >= clock[stream] for stream, clock in block.free_events)
            if len(block.memory) == size and block.stream is self.active_stream and is_done:
                self.free_blocks.remove(block)
                for _, clock in block.free_events:  # the allocator has queried these events
                    merge_clocks(self.host_clock, clock)
                break
        else:
            block = FakeMemoryBlock(size, self.active_stream)
            self.blocks[block.memory.ctypes.data] = block
        owner = block.memory[:nbytes]
        weakref.finalize(owner, self._release_block, block).atexit = False
        return torch.from_numpy(owner), block

    def _release_block(self, block):
        with self.lock:
            block.free_events = [stream.enqueue_work() for stream in block.recorded_streams]
            block.recorded_streams = set()
            self.free_blocks.append(block)

    def _get_block(self, tensor):
        return self.blocks[tensor.untyped_storage().data_ptr()]

    def _create_alias(self, tensor):
        """Returns a view of `tensor` that does not keep its block allocated, like a kernel's pointer."""
        storage = torch.from_numpy(self._get_block(tensor).memory).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def _enqueue_kernel(self, work, blocks):
        stream, clock = event = self.active_stream.enqueue_work(work)
        for block in blocks:
            if any(clock.get(other, 0) < time for other, time in block.accesses.items()):
                self.data_races.append("device memory was used by two streams with no order between them")
            block.accesses[stream] = clock[stream]
        return event

    def read_tensor(self, tensor):
        """Enqueues a read of `tensor` on the current stream. Returns its event and a list for the result."""
        with self.lock:
            results, alias = [], self._create_alias(tensor)
            return self._enqueue_kernel(
                lambda: results.append(alias.clone()), [self._get_block(tensor)]
            ), results

    def run_until_event(self, event):
        """Advances the device to `event` without synchronizing the host."""
        with self.lock:
            event[0].run_until(event[1][event[0]])

    def is_pinned(self, tensor):
        return tensor.untyped_storage() in self.pinned_storages

    def find_registration(self, tensor):
        return next(
            (
                address
                for address, size in list(self.registered_ranges.items())
                if 0 <= tensor.data_ptr() - address < size
            ),
            None,
        )

    # The interface of fastload.device.cuda.CudaDevice

    def bind_current_thread(self):
        self.thread_state.stream = self.copy_stream

    def use_copy_stream(self):
        return self.use_stream(self.copy_stream)

    def empty(self, shape, dtype):
        with self.lock:
            return self._allocate_block(math.prod(shape) * dtype.itemsize)[0].view(dtype).view(shape)

    def allocate_pinned(self, nbytes):
        self.pinned_buffer_sizes.append(nbytes)
        return self.copy_to_pinned(torch.full([nbytes], UNINITIALIZED_BYTE, dtype=torch.uint8))

    def copy_to_pinned(self, tensor):
        pinned = tensor if self.is_pinned(tensor) else tensor.clone()
        self.pinned_storages.add(pinned.untyped_storage())
        return pinned

    def register_host_memory(self, address, size):
        self.registered_ranges[address] = size

    def unregister_host_memory(self, address):
        if self.pending_reads.get(address):
            self.data_races.append("memory was unregistered before its copy ran")
        del self.registered_ranges[address]

    def is_on_device(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.blocks

    def copy_to_device(self, pinned):
        with self.lock:
            tensor, block = self._allocate_block(len(pinned))
            source, source_snapshot = pinned.numpy(), pinned.numpy().copy()
            self.upload_sizes.append(len(pinned))
            self.upload_threads.add(threading.current_thread())
            if (registration := self.find_registration(pinned)) is not None:
                self.direct_upload_sizes.append(len(pinned))
            elif not self.is_pinned(pinned):
                self.data_races.append("a copy from memory that is not pinned blocks the host")
            self.pending_reads[registration] = self.pending_reads.get(registration, 0) + 1

            def copy():
                if not np.array_equal(source, source_snapshot):
                    self.data_races.append("host memory was rewritten before its copy ran")
                block.memory[: len(source)] = source
                self.pending_reads[registration] -= 1

            self._enqueue_kernel(copy, [block])
            return tensor

    def copy_to_host(self, tensor):
        with self.lock:
            pinned = self.copy_to_pinned(torch.full([tensor.nbytes], UNINITIALIZED_BYTE, dtype=torch.uint8))
            pinned = pinned.view(tensor.dtype).view(tensor.shape)
            self.run_function(lambda source: pinned.data.copy_(source), tensor)
            return pinned

    def run_function(self, function, *tensors):
        with self.lock:
            aliases = list(map(self._create_alias, tensors))
            self._enqueue_kernel(lambda: function(*aliases), map(self._get_block, tensors))

    @contextlib.contextmanager
    def use_context(self):
        self.thread_state.has_context = True
        self.context_entry_count += 1
        try:
            yield
        finally:
            self.thread_state.has_context = False

    def launch_kernel(self, source, kernel, grid, *pointers):
        if not getattr(self.thread_state, "has_context", False):
            raise RuntimeError("CUDA reports CUDA_ERROR_INVALID_CONTEXT")
        self.launches.append((kernel, grid, [pointer.dtype for pointer in pointers]))
        order = next(self.thread_orders)
        self.run_function(
            lambda *aliases: cpu_kernel_emulator.launch_kernel(source, kernel, grid, aliases, order),
            *pointers,
        )

    def record_event(self):
        with self.lock:
            return self.copy_stream.enqueue_work()

    def wait_on_host(self, event):
        with self.lock:
            self.run_until_event(event)
            merge_clocks(self.host_clock, event[1])

    def current_stream(self):
        return self.active_stream

    def wait_on_stream(self, stream, event):
        with self.lock:
            merge_clocks(stream.clock, event[1])

    def record_stream(self, stream, tensor):
        with self.lock:
            self._get_block(tensor).recorded_streams.add(stream)


def simulate_training(fake_cuda, batches, get_fields=lambda batch: batch, streams=None):
    """Launches a kernel on each field of each batch, then drops the batch. Returns the values read."""
    launched, batches = [], iter(batches)
    for stream in itertools.cycle(streams or [fake_cuda.default_stream]):
        with fake_cuda.use_stream(stream):
            if (batch := next(batches, None)) is None:
                break
            launched += [fake_cuda.read_tensor(field) for field in get_fields(batch)]
        del batch
        for event, _ in launched[-2 * DEVICE_LAG_KERNELS : -DEVICE_LAG_KERNELS]:
            fake_cuda.run_until_event(event)
    for event, _ in launched:
        fake_cuda.run_until_event(event)
    return [results[0] for _, results in launched]


def disable_host_waits(fake_cuda, function_name):
    """Makes `wait_on_host` a no-op when it is called from `function_name`."""
    wait = fake_cuda.wait_on_host
    fake_cuda.wait_on_host = lambda event: sys._getframe(1).f_code.co_name == function_name or wait(event)


def install_fake_cuda(monkeypatch):
    """Makes every loader use a new FakeCuda, and returns it."""
    fake_cuda = FakeCuda()
    monkeypatch.setattr(transfer, "CudaDevice", lambda _: fake_cuda)
    monkeypatch.setattr(transfer, "_device_states", {})
    monkeypatch.setattr(transfer, "_prefetchers", weakref.WeakValueDictionary())
    for name, value in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    return fake_cuda
