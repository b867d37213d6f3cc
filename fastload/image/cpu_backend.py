"""Runs image plans on the CPU. Plans with the same source share its decode and their common prefix."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np
from PIL import Image

from fastload.cache.memoize import DecodeMemoizer
from fastload.cache.store import DecodeCache
from fastload.image import native
from fastload.image.decode import decode_source
from fastload.image.ops.base import ImageOperation, ImageShape
from fastload.image.ops.geometry import CropOp, PlannedResizeOp
from fastload.image.optimizer import optimize_operations
from fastload.image.pixels import copy_pixels, get_image_shape, to_image, to_pixels
from fastload.image.plan import ImagePlan, ImageSource
from fastload.image.prefix_cache import CacheLookup
from fastload.metrics.call_sites import ACTIVE_PLAN_STATE
from fastload.metrics.counters import FetchCounters
from fastload.system.thread_pool import ThreadPool

_MAX_THREADS = 8
_MIN_THREADED_IMAGE_BYTES = 40_000  # smaller images spend most of their time holding the GIL

# Receives a plan's (C, H, W) result, which is valid only during the call.
PixelSink = Callable[[np.ndarray], None]
_ArrayOrImage = np.ndarray | Image.Image  # whichever the last operation returned
_PlanBranch = tuple[tuple[ImageOperation, ...], PixelSink]  # the remaining operations, and their sink
_SourceJob = tuple[ImageSource, list[_PlanBranch]]


class WorkItem(NamedTuple):
    """A plan, and the `sink` that receives its result."""

    plan: ImagePlan
    sink: PixelSink


def _group_by_source(work_items: Iterable[WorkItem]) -> deque[_SourceJob]:
    jobs: dict[ImageSource, list[_PlanBranch]] = {}
    for plan, sink in work_items:
        plan = plan.resume_from_checkpoint() if plan.source.checkpoints else plan
        jobs.setdefault(plan.source, []).append((plan.operations, sink))
    return deque(jobs.items())


def _should_use_threads(plan: ImagePlan) -> bool:
    return max(math.prod(plan.shape), math.prod(plan.source.shape)) >= _MIN_THREADED_IMAGE_BYTES


class CpuBackend:
    """Runs image plans on the CPU.

    `get_thread_count` returns the number of threads that may be used now, including the calling thread.
    """

    def __init__(
        self, cache: DecodeCache | None = None, get_thread_count: Callable[[], int] = lambda: 1
    ) -> None:
        self.cache, self._get_thread_count = cache, get_thread_count
        self.memoizer = DecodeMemoizer(cache) if cache else None  # for decoders that return no plan
        self._thread_pool = ThreadPool(_MAX_THREADS, "fastload-pixels")
        self._background_jobs: deque[_SourceJob] = deque()
        self._background_futures: list[Future[FetchCounters]] = []

    @property
    def thread_count(self) -> int:
        return min(self._get_thread_count(), _MAX_THREADS)

    def run_work_items(self, work_items: Sequence[WorkItem], counters: FetchCounters) -> None:
        if self._background_futures:
            futures, self._background_futures = self._background_futures, []
            self._finish_jobs(self._background_jobs, futures, counters)
        jobs = _group_by_source(work_items)
        thread_count = (
            min(self.thread_count, len(jobs))
            if len(jobs) > 1 and _should_use_threads(work_items[0].plan)
            else 1
        )
        self._finish_jobs(
            jobs,
            [self._thread_pool.submit(self._drain_jobs_in_thread, jobs) for _ in range(thread_count - 1)],
            counters,
        )

    def start_background_work(self, plans: Sequence[ImagePlan]) -> bool:
        """Starts computing checkpoints of `plans` on other threads. `run_work_items` waits for them.

        Returns whether any background work has been started since the last `run_work_items` call.
        """
        if pending_plans := [plan for plan in plans if _should_use_threads(plan) and not plan.is_computed]:
            self._background_jobs += _group_by_source(
                WorkItem(plan, plan.save_checkpoint) for plan in pending_plans
            )
            running_count = sum(not future.done() for future in self._background_futures)
            for _ in range(min(len(self._background_jobs), max(2, self.thread_count) - 1 - running_count)):
                if future := self._thread_pool.try_submit(self._drain_jobs_in_thread, self._background_jobs):
                    self._background_futures.append(future)
            if not self._background_futures:  # no thread could be started
                self._background_jobs.clear()
        return bool(self._background_futures)

    def _drain_jobs(self, jobs: deque[_SourceJob], counters: FetchCounters) -> int:
        """Runs `jobs` until the queue is empty, and returns the number that this call ran."""
        job_count = 0
        while True:
            try:
                source, branches = jobs.popleft()  # atomic, so threads can share the queue
            except IndexError:
                return job_count
            _run_source_job(source, branches, self.cache, counters)
            job_count += 1

    def _drain_jobs_in_thread(self, jobs: deque[_SourceJob]) -> FetchCounters:
        counters = FetchCounters()
        counters.runs_on_spare_cores = self._drain_jobs(jobs, counters)
        return counters

    def _finish_jobs(
        self, jobs: deque[_SourceJob], futures: list[Future[FetchCounters]], counters: FetchCounters
    ) -> None:
        try:
            self._drain_jobs(jobs, counters)
        finally:
            if futures:
                jobs.clear()
                wait(futures)  # the threads write to memory that the caller may free
        for future in futures:
            counters.merge_from(future.result())

    def precompute_uint8(self, plans: Sequence[ImagePlan], counters: FetchCounters) -> list[ImagePlan]:
        """Runs `plans`, and returns plans that hold the uint8 results.

        This releases the original sources, which may be larger than the results.
        """
        computed_plans = list(plans)

        def store_result(index: int, pixels: np.ndarray) -> None:
            computed_plans[index] = ImagePlan.from_pixels(copy_pixels(pixels))

        indices = [index for index, plan in enumerate(plans) if plan.operations]
        self.run_work_items(
            [WorkItem(plans[index], functools.partial(store_result, index)) for index in indices], counters
        )
        return computed_plans


def _run_source_job(
    source: ImageSource, branches: list[_PlanBranch], cache: DecodeCache | None, counters: FetchCounters
) -> None:
    if source.data and cache and not cache.is_inactive:
        lookup = CacheLookup(cache, source, [operations for operations, _ in branches], counters)
        if lookup.entry:
            remaining_branches = [
                (operations[len(lookup.prefix_operations) :], sink) for operations, sink in branches
            ]
            if _run_on_region(lookup.shape, lookup.read_pixels, remaining_branches, counters):
                return
        elif lookup.should_store:
            branches = [(lookup.prefix_operations, lookup.store_pixels), *branches]
    if source.pixels is None:
        _run_on_region(source.shape, lambda crop: decode_source(source, crop, counters), branches, counters)
    else:
        _run_branches(source.pixels, branches, counters)


def _run_on_region(
    shape: ImageShape,
    read_region: Callable[[CropOp | None], np.ndarray | None],
    branches: list[_PlanBranch],
    counters: FetchCounters,
) -> bool:
    """Reads only the region that `branches` need, and runs them. Returns False if `read_region` fails."""
    if len(branches) == 1:
        ((operations, sink),) = branches
        branches = [(optimize_operations(operations, shape), sink)]
    crops = [crop for operations, _ in branches if operations and type(crop := operations[0]) is CropOp]
    region = CropOp.compute_bounding_crop(crops) if len(crops) == len(branches) else None
    if (pixels := read_region(region)) is None:
        return False
    if region:
        relative_crops = (
            CropOp(crop.top - region.top, crop.left - region.left, crop.height, crop.width) for crop in crops
        )
        branches = [
            ((crop, *operations[1:]), sink)
            for crop, (operations, sink) in zip(relative_crops, branches, strict=True)
        ]
    _run_branches(pixels, branches, counters)
    return True


def _run_branches(image: _ArrayOrImage, branches: list[_PlanBranch], counters: FetchCounters) -> None:
    while len(branches) > 1:
        branches_by_operation: dict[ImageOperation, list[_PlanBranch]] = {}
        for operations, sink in branches:
            if operations:
                branches_by_operation.setdefault(operations[0], []).append((operations, sink))
            else:
                _run_operations(image, (), sink, counters)
        if not branches_by_operation:
            return
        *other_groups, branches = branches_by_operation.values()
        for group in other_groups:
            _run_branches(image, group, counters)
        if len(branches) > 1:
            image = _apply_operation(image, branches[0][0][0], counters)
            branches = [(operations[1:], sink) for operations, sink in branches]
    _run_operations(image, *branches[0], counters)


def _run_operations(
    image: _ArrayOrImage, operations: tuple[ImageOperation, ...], sink: PixelSink, counters: FetchCounters
) -> None:
    for operation in optimize_operations(operations, _get_shape(image)):
        if operation.is_copy_only and type(image) is np.ndarray and native.IS_COMPILED:
            image = operation.run_native(image)
            counters.native[operation.name] += 1
        else:
            image = _apply_operation(image, operation, counters)
    sink(_as_pixels(image))


def _as_pixels(image: _ArrayOrImage) -> np.ndarray:
    return image if isinstance(image, np.ndarray) else to_pixels(image)


def _get_shape(image: _ArrayOrImage) -> ImageShape:
    return image.shape if isinstance(image, np.ndarray) else get_image_shape(image)


def _apply_operation(
    image: _ArrayOrImage, operation: ImageOperation, counters: FetchCounters
) -> _ArrayOrImage:
    ACTIVE_PLAN_STATE.operation = operation.name
    if operation.can_run_natively(_get_shape(image)) and _passes_check(
        operation, pixels := _as_pixels(image)
    ):
        counters.native[operation.name] += 1
        return operation.run_native(pixels)
    counters.pillow[operation.name] += 1
    if operation.reference_library != "PIL":
        return operation.run_reference(_as_pixels(image))
    return operation.run_pillow(to_image(image) if isinstance(image, np.ndarray) else image)


def _passes_check(operation: ImageOperation, pixels: np.ndarray) -> bool:
    """Returns whether the native result may be used, comparing it with the library's if a check is due."""
    if type(operation) is PlannedResizeOp:
        return True  # it has no reference, so `optimize_operations` creates none during probation
    channel_count, height, width = pixels.shape
    verifier = operation.get_verifier(channel_count)
    return not verifier.is_check_due(height * width) or verifier.check_result(
        lambda: operation.run_native(pixels), lambda: operation.run_reference(pixels), height * width
    )
