"""Decides which batches are traced."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from torch.utils.data import get_worker_info

from fastload.fetch_context import ExponentialBackoff, FetchContext
from fastload.image import native
from fastload.image.cpu_backend import CpuBackend
from fastload.image.gpu.offload import GpuOffload
from fastload.inspection.object_graph import find_raw_memory_reader, traverse_object_graph
from fastload.metrics.counters import MaterializationReason, MaterializingCall
from fastload.system import fallback

# Importing these modules registers their patches.
from fastload.tracing import stack_ops, tensor_patches  # noqa: F401
from fastload.tracing.cost_model import CostModel
from fastload.tracing.decoders import registry  # noqa: F401
from fastload.tracing.hooks import gaussian_blur, interpolate, pillow, torchvision_functions  # noqa: F401
from fastload.tracing.trace import BatchTrace

# Limits how many Compose objects are compiled, because a dataset may create one for each sample. Each batch
# adds 1 to the budget.
_INITIAL_COMPILATION_BUDGET = 32
_MISSING_EXTENSION_MESSAGE = (
    "it was not built, so image loading speeds up by about 1.3x instead of 3x. "
    "Install a C compiler and reinstall fastload"
)


class BatchTracer:
    """Creates each batch's BatchTrace, and backs off if the dataset does not benefit from tracing."""

    def __init__(
        self, dataset: object, cpu_backend: CpuBackend, backoff: ExponentialBackoff, is_disabled: bool
    ) -> None:
        self._dataset, self._cpu_backend, self._backoff = dataset, cpu_backend, backoff
        self._has_inspected_dataset = self.has_traced = False
        self.is_disabled = is_disabled  # also set for code that cannot accept a lazy tensor
        self.uses_all_tensors = False  # true for the default collation, where computing early wastes no work
        self._remaining_compilations, self._cost_model = _INITIAL_COMPILATION_BUDGET, CostModel()

    def create_trace(
        self, context: FetchContext, decodes_on_gpu: bool
    ) -> AbstractContextManager[BatchTrace] | None:
        """Returns a context manager that traces one batch, or None if the batch should run eagerly."""
        if self.is_disabled or not self._backoff.should_attempt():
            return None
        if not self._has_inspected_dataset:
            self._has_inspected_dataset = True
            if path := find_raw_memory_reader(traverse_object_graph(self._dataset)):
                context.counters.forced[MaterializingCall(path, MaterializationReason.RAW_MEMORY)] += 1
                self.is_disabled = True
        return None if self.is_disabled else self._trace_batch(context, decodes_on_gpu)

    @contextlib.contextmanager
    def _trace_batch(self, context: FetchContext, decodes_on_gpu: bool) -> Iterator[BatchTrace]:
        counters, start = context.counters, time.process_time()
        with BatchTrace(
            counters, self._cpu_backend, GpuOffload(counters) if decodes_on_gpu else None
        ) as trace:
            trace.remaining_compilations, trace.cost_model = self._remaining_compilations, self._cost_model
            trace.should_copy_tensors = decodes_on_gpu or get_worker_info() is not None
            trace.uses_background_threads = self.uses_all_tensors and not decodes_on_gpu
            yield trace
        self.is_disabled = trace.should_disable_tracing
        self._remaining_compilations = trace.remaining_compilations + 1
        if trace.enabled_hooks or trace.has_sources:
            self.has_traced = True
            if native.IS_MISSING and counters.images_deferred:
                fallback.record_fallbacks({"the C extension": _MISSING_EXTENSION_MESSAGE})
            counters.fetch_seconds += time.process_time() - start
        if self._cost_model.is_unprofitable() and not decodes_on_gpu:
            counters.forced[MaterializingCall("tracing", MaterializationReason.UNPROFITABLE)] += 1
            self._backoff.increase_delay(to_maximum=True)
        elif trace.has_sources or (trace.enabled_hooks and decodes_on_gpu):
            self._backoff.reset()
        else:
            self._backoff.increase_delay()
