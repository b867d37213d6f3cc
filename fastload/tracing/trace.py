"""The trace of one batch, which tracks the batch's lazy values and materializes them."""

import functools
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, Self, TypeVar

import numpy as np

from fastload.cache.memoize import CacheableCall
from fastload.fetch_context import AllocateFn, allocate_unshared_tensor
from fastload.image.cpu_backend import CpuBackend, WorkItem
from fastload.image.gpu.offload import GpuOffload
from fastload.image.plan import ImagePlan
from fastload.metrics.call_site_profile import PLAN_REQUEST_RECORDER
from fastload.metrics.call_sites import DECODE_LABEL
from fastload.metrics.counters import CpuDecodeReason, FetchCounters, MaterializationReason, MaterializingCall
from fastload.system import patch_registry
from fastload.system.process_state import register_after_fork
from fastload.tracing.cost_model import CostModel

ReturnT = TypeVar("ReturnT")

LAZY_ATTRIBUTE = "_fastload_lazy"  # the attribute of a lazy image or tensor that holds its LazyValue
_LIBRARY_MODULE_PATTERN = re.compile(r"(fastload|torch|PIL|numpy)\b|torchvision\..*(functional|tv_tensors)")
# Above this many bytes of sources, the plans run early and their results replace the sources.
_MAX_RETAINED_BYTES = 4 << 20


class _TracingState(threading.local):
    trace: "BatchTrace | None" = None


tracing_state = _TracingState()  # the patches are active only in a thread that has a trace
register_after_fork(vars(tracing_state).clear)


def call_without_tracing(function: Callable[..., ReturnT], *arguments: Any) -> ReturnT:
    """Calls `function` with tracing suspended in this thread, so that the patches have no effect."""
    trace, tracing_state.trace = tracing_state.trace, None
    try:
        return function(*arguments)
    finally:
        tracing_state.trace = trace


def get_trace_lock() -> AbstractContextManager[object]:
    """Returns the lock of this thread's trace. While it is held, no other thread can materialize a value."""
    return trace.lock if (trace := tracing_state.trace) else nullcontext()


def _find_user_caller() -> str:
    """Returns the name of the innermost user function or transform on the stack, for the report."""
    # A patched call is not told who made it, so only the stack has the name. It is used only as a label.
    frame: FrameType | None = sys._getframe(1)
    while frame and _LIBRARY_MODULE_PATTERN.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == "torchvision.transforms.v2._transform":
        return type(frame.f_locals.get("self")).__name__  # every v2 transform runs through its base class
    return frame.f_code.co_qualname if frame else ""


class LazyValue:
    """The state that a lazy image or tensor holds instead of pixels. It has that object's lifetime."""

    __slots__ = ("__weakref__", "trace")
    is_tensor = False  # False for an image
    is_output = False  # True for part of the batch, which is expected to be computed when the trace ends

    def __init__(self, trace: "BatchTrace", plans: Iterable[ImagePlan]) -> None:
        self.trace = trace
        trace.lazy_value_refs.append(reference := weakref.ref(self))
        for plan in plans:
            plan.source.lazy_value_refs.append(reference)

    def get_plans(self) -> list[ImagePlan]:
        """Returns the ImagePlan of each image in this value."""
        raise NotImplementedError

    def replace_plans(self, plans: Iterator[ImagePlan]) -> None:
        """Replaces each plan with the next item of `plans`, which must produce the same pixels."""
        raise NotImplementedError

    def get_field_key(self) -> Hashable:
        """Returns a key that is usually equal for values in the same field of a batch's samples."""
        raise NotImplementedError

    @property
    def is_pending(self) -> bool:
        """Whether the pixels are still needed and have not been computed."""
        raise NotImplementedError

    def create_work_items(self) -> list[WorkItem]:
        """Returns the work items that compute this value's pixels."""
        raise NotImplementedError

    def finish_materialization(self) -> None:
        """Completes the value after the items from `create_work_items` have run."""

    def detach_from_trace(self) -> None:
        """Turns the materialized value into a regular image or tensor."""
        raise NotImplementedError


class BatchTrace:
    """A context manager in which this thread's calls to Pillow and torchvision return lazy values.

    No lazy value outlives the trace: those that are still alive on exit are materialized.
    """

    def __init__(
        self, counters: FetchCounters, cpu_backend: CpuBackend, offload: GpuOffload | None = None
    ) -> None:
        self.counters = counters
        self.offload = offload  # None unless `gpu_decode` is enabled
        self.lazy_value_refs: list[weakref.ref[LazyValue]] = []
        self.enabled_hooks: dict[object, bool] = {}  # whether each hook called so far may trace
        self.patched_names: dict[object, str | None] = {}  # the result of each decoder's PatchDetector
        self.cost_model = CostModel()
        self.has_sources = False  # also set by any other fast path that makes tracing worthwhile
        self.array_read_count = 0
        self.remaining_compilations = 1  # how many more transforms may be compiled
        # Copying a real tensor to trace its conversion is worthwhile only if the batch will be transferred.
        self.should_copy_tensors = True
        self.uses_background_threads = False  # whether idle cores compute the tensors of earlier samples
        self.is_collating = False  # whether a custom `collate_fn` is running on the lazy values
        self.allocate: AllocateFn = allocate_unshared_tensor  # for tensors that are likely to be in the batch
        self.has_stacked_fields = False  # whether the batch has plans that run after the trace ends
        self.should_disable_tracing = False  # whether later batches must run eagerly
        self.cpu_backend = cpu_backend
        self._patch_groups = [patch_registry.IMAGE_PATCHES]  # the groups that this trace has acquired
        self._retained_bytes = self._precomputed_value_count = self._started_value_count = 0
        self._computed_field_keys: set[Hashable] = set()
        self._locks_by_pid: dict[int, threading.RLock] = {}

    def __enter__(self) -> Self:
        patch_registry.IMAGE_PATCHES.acquire()
        self._outer_trace, tracing_state.trace = tracing_state.trace, self
        return self

    def __exit__(self, *exception: object) -> None:
        self.close("the end of the batch", MaterializationReason.NOT_STACKED)

    def close(self, call_name: str, reason: MaterializationReason) -> None:
        """Materializes every live value and releases the patches. Later calls do nothing."""
        if not self._patch_groups:
            return
        tracing_state.trace = self._outer_trace
        try:
            self.materialize_all(call_name, reason)
        except BaseException:  # after Ctrl-C, values that the dataset has cached still need their pixels
            self.materialize_all(call_name, reason)
            raise
        finally:
            while self._patch_groups:
                self._patch_groups.pop().release()

    def patch_tensors(self) -> None:
        """Acquires the tensor patches. Call it before creating a lazy tensor."""
        if patch_registry.TENSOR_PATCHES not in self._patch_groups:
            patch_registry.TENSOR_PATCHES.acquire()
            self._patch_groups.append(patch_registry.TENSOR_PATCHES)

    def register_source(self, plan: ImagePlan) -> ImagePlan:
        """Accounts for the new source of `plan`, and returns `plan`."""
        if self._retained_bytes > _MAX_RETAINED_BYTES:
            self._precompute_uint8()
        elif self.uses_background_threads and self.cpu_backend.thread_count > 1:
            self._start_background_work()
        source = plan.source
        if PLAN_REQUEST_RECORDER.remaining_count and source.pixels is None:
            PLAN_REQUEST_RECORDER.record_request(DECODE_LABEL, math.prod(plan.shape))
        if not (self.offload and self.offload.try_add_source(source)):
            self._retained_bytes += len(source.data) + (0 if source.pixels is None else source.pixels.nbytes)
        self.counters.images_deferred += 1
        self.cost_model.record_source(plan)
        self.has_sources = True
        return plan

    def should_use_cache(self, decoder_name: str) -> bool:
        """Returns whether this call to `decoder_name` should go through `decode_with_cache`."""
        return bool(self.cpu_backend.memoizer and self.cpu_backend.memoizer.should_memoize(decoder_name))

    def decode_with_cache(self, call: CacheableCall) -> Any:
        """Returns the result of `call`, from the decode cache if it is stored there."""
        assert self.cpu_backend.memoizer, "should_use_cache() must return True first"
        result, is_profitable = call_without_tracing(self.cpu_backend.memoizer.run_call, call, self.counters)
        if is_profitable:
            self.has_sources = True  # so the next batch is traced too
            self.cost_model.record_cached_decode()
        return result

    def materialize_value(self, value: LazyValue, call_name: str, reason: MaterializationReason) -> None:
        """Computes `value` now, because `call_name` needs its pixels. It is thread-safe."""
        with self.lock:
            if not value.is_pending:
                return
            if tracing_state.trace is not self:
                reason = MaterializationReason.OTHER_THREAD
                # torch's kernels take no lock, so they can overlap with the tensor's `detach_from_trace`.
                self.should_disable_tracing |= value.is_tensor
            self.counters.forced[MaterializingCall(call_name, reason, _find_user_caller())] += 1
            self.cost_model.record_materialization(value.get_plans())
            self.compute_pixels(value, value.create_work_items(), is_last_use=True)
            value.finish_materialization()

    def compute_pixels(
        self, value: LazyValue, work_items: Sequence[WorkItem], is_last_use: bool = False
    ) -> None:
        """Runs `work_items`, which use the plans of `value`, without materializing `value`.

        `is_last_use` means that `value` will not need these plans again.
        """
        with self.lock:
            shared_prefixes = {
                prefix
                for item in work_items
                for prefix in self._find_shared_prefixes(item.plan, value, is_last_use)
            }
            reason = CpuDecodeReason.COLLATE_FN if self.is_collating else CpuDecodeReason.MATERIALIZED
            self._run_work_items(work_items, [*shared_prefixes, *self._find_same_field_plans(value)], reason)

    def materialize_all(self, call_name: str, reason: MaterializationReason) -> None:
        """Turns every live value into a regular image or tensor. The trace stays usable."""
        if not self.lazy_value_refs:
            return
        with self.lock:
            if pending := list(self._iter_pending_values()):
                if non_output_count := sum(not value.is_output for value in pending):
                    self.counters.forced[MaterializingCall(call_name, reason)] += non_output_count
                work_items = [item for value in pending for item in value.create_work_items()]
                self._run_work_items(
                    work_items,
                    [item.plan for item in work_items] if self.has_stacked_fields else [],
                    CpuDecodeReason.NOT_STACKED,
                )
                for value in pending:
                    value.finish_materialization()
            for reference in self.lazy_value_refs:
                if live_value := reference():
                    live_value.detach_from_trace()
            self.lazy_value_refs = []
            self._retained_bytes = self._precomputed_value_count = self._started_value_count = 0

    @property
    def lock(self) -> threading.RLock:
        """Guards the lazy values, which the dataset may pass to other threads."""
        # Each process has its own lock, because a fork can copy a lock while it is held.
        pid = os.getpid()
        return self._locks_by_pid.get(pid) or self._locks_by_pid.setdefault(pid, threading.RLock())

    def _iter_pending_values(self, start_index: int = 0) -> Iterator[LazyValue]:
        return (
            value
            for reference in self.lazy_value_refs[start_index:]
            if (value := reference()) and value.is_pending
        )

    def _find_shared_prefixes(self, plan: ImagePlan, value: LazyValue, is_last_use: bool) -> set[ImagePlan]:
        """Returns the prefixes of `plan` that live values share, so that each is computed only once."""
        source, cost_model, remaining_plan = plan.source, self.cost_model, plan.resume_from_checkpoint()
        cost_model.has_reread_source |= source.was_read and remaining_plan.source is source
        source.was_read = True
        # Checkpointing a full decode, or a prefix that only `value` uses, is not worthwhile until some source
        # has had to be read twice.
        users = {user for reference in source.lazy_value_refs if (user := reference()) and user.is_pending}
        users -= {value} if is_last_use or not cost_model.has_reread_source else set()
        prefixes = {
            plan.find_common_prefix(other_plan)
            for user in users
            for other_plan in user.get_plans()
            if other_plan.source is source
        }
        min_length = max(
            len(plan.operations) - len(remaining_plan.operations), 0 if cost_model.has_reread_source else 1
        )
        return {plan._replace(operations=prefix) for prefix in prefixes if len(prefix) >= min_length}

    def _find_same_field_plans(self, value: LazyValue) -> list[ImagePlan]:
        """Returns the other plans in `value`'s field, to compute in parallel before `collate_fn` asks."""
        if (
            not self.is_collating
            or self.cpu_backend.thread_count < 2
            or (field_key := value.get_field_key()) in self._computed_field_keys
        ):
            return []
        self._computed_field_keys.add(field_key)
        peers = (
            other
            for other in self._iter_pending_values()
            if other is not value and other.get_field_key() == field_key
        )
        return [plan for peer in peers for plan in peer.get_plans()]

    def _run_work_items(
        self, work_items: Sequence[WorkItem], checkpoint_plans: Iterable[ImagePlan], reason: CpuDecodeReason
    ) -> None:
        uncomputed_plans = (plan for plan in checkpoint_plans if not plan.is_computed)
        work_items = [
            *work_items,
            *(WorkItem(plan, functools.partial(self._save_checkpoint, plan)) for plan in uncomputed_plans),
        ]
        if self.offload:
            self.offload.fall_back_to_cpu((item.plan.source for item in work_items), reason)
        call_without_tracing(self.cpu_backend.run_work_items, work_items, self.counters)

    def _save_checkpoint(self, plan: ImagePlan, pixels: np.ndarray) -> None:
        plan.save_checkpoint(pixels)
        self._retained_bytes += pixels.nbytes

    def _start_background_work(self) -> None:
        """Submits the plans added since the last call, except those whose source may get more plans."""
        with self.lock:
            values = list(self._iter_pending_values(self._started_value_count))
            self._started_value_count = len(self.lazy_value_refs)
            unfinished_sources = {
                plan.source for value in values if not value.is_tensor for plan in value.get_plans()
            }
            plans = (
                plan
                for value in values
                for plan in value.get_plans()
                if plan.source not in unfinished_sources
            )
            if ready_plans := list(dict.fromkeys(plans)):  # on small images, this scan alone costs 10%
                self.uses_background_threads = self.cpu_backend.start_background_work(ready_plans)

    def _precompute_uint8(self) -> None:
        with self.lock:
            gpu_sources = self.offload.sources if self.offload else ()
            pending = self._iter_pending_values(self._precomputed_value_count)
            values = [
                value
                for value in pending
                if not any(plan.source in gpu_sources for plan in value.get_plans())
            ]
            self._retained_bytes, self._precomputed_value_count = 0, len(self.lazy_value_refs)
            plans = [plan for value in values for plan in value.get_plans()]
            precomputed_plans = iter(
                call_without_tracing(self.cpu_backend.precompute_uint8, plans, self.counters)
            )
            for value in values:
                value.replace_plans(precomputed_plans)
