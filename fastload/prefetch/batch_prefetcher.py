"""Starts the reads of the current and the next batch concurrently, on storage where each is a round trip.

The dataset still runs one sample at a time, in order, and consumes the prefetched bytes. This handles packs,
remote directories, ImageFolders and custom datasets: a `SampleLocator` predicts what each index will read.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager

import numpy as np

from fastload.fetch_context import FetchContext, ImagePrefetchEvent, Index, OpenedFilesEvent
from fastload.inspection.dataset_wrappers import get_leaf_datasets
from fastload.prefetch import open_hook, path_inference
from fastload.prefetch.locator import SampleLocator
from fastload.storage.sources import inflight_reads, local_files
from fastload.storage.sources.inflight_reads import ReadRequest, SourceName
from fastload.system import fallback, resources
from fastload.system.batch_tree import BatchTree
from fastload.system.thread_pool import ThreadPool

_THREAD_COUNT = 32
_MAX_FILE_BYTES, _DEFAULT_BUDGET_BYTES = 16 << 20, 1 << 30
_PROBE_SAMPLE_COUNT = 8  # samples to observe before concluding that no image is on slow storage
_MAX_INFERENCE_ATTEMPTS = 8
_MIN_READ_BYTES = 200  # reading the I/O counter is itself counted as a read
_MAX_UNUSED_READ_FRACTION, _MIN_READS_TO_EVALUATE = 0.25, 128  # of the reads that were started
_NULL_CONTEXT = contextlib.nullcontext()


def take_prefetched_file(path: str) -> bytes | None:
    """Returns the prefetched contents of `path`. On None, the caller reads it and gets any I/O error."""
    if not (future := inflight_reads.pop_read(path)) or not (result := future.result()):
        return None
    with contextlib.suppress(OSError):
        # The dataset itself may have rewritten the file.
        if local_files.get_stat_signature(os.stat(path)) == result[1]:
            return bytes(result[0])
    return None


class BatchPrefetcher:
    """Prefetches for one fetcher, from `start_prefetching` until the dataset shows no high-latency reads."""

    def __init__(self, dataset: object, budget_bytes: int | None, context: FetchContext) -> None:
        self._dataset, self._context, self._locator = dataset, context, SampleLocator(dataset)
        self._budget_bytes, self._is_lookahead_enabled = (
            budget_bytes or _DEFAULT_BUDGET_BYTES,
            budget_bytes != 0,
        )
        self._thread_pool = ThreadPool(_THREAD_COUNT, "fastload-reader")
        self.is_active = False  # whether any of the next four flags is set
        self._should_read_sources = self._should_read_files = False
        self._is_probing_storage = self._is_inferring_paths = False
        self._upcoming_batches: deque[Sequence[Index]] = deque()
        self._remaining_indices: deque[Index] = deque()  # of the current batch
        self._read_keys: list[Hashable] = []  # of the reads started for the current batch
        self._next_read_keys: list[Hashable] | None = None  # likewise for the next batch, once it is known
        self._paths_by_index: dict[int, list[str]] = {}
        self._opened_paths: list[str] = []  # opened by the current sample
        self._has_unpredicted_open = False  # whether one of those paths was not prefetched
        self._has_sources = False
        self._sample_count = self._started_read_count = self._unused_read_count = 0
        self._bytes_read = self._bytes_read_at_open = 0

    def start_prefetching(self, example_paths: Sequence[str] = ()) -> None:
        """Starts prefetching, for a fetch strategy that fetches one sample at a time.

        `example_paths` holds one file path for each leaf dataset that is a local builtin ImageFolder.
        """
        is_on_mount = any(map(local_files.is_on_network, example_paths))
        if is_on_mount or inflight_reads.high_latency_sources:
            with fallback.fall_back_on_error("concurrent reads"):
                self._should_read_sources = self._locator.search_attributes(has_locality=False)
        self._set_file_prefetch(is_on_mount)
        is_all_known = example_paths and len(example_paths) == len(get_leaf_datasets(self._dataset))
        self._is_probing_storage = (
            self._is_lookahead_enabled and self._context.may_read_files and not is_all_known
        )
        self.is_active = self._should_read_sources or self._should_read_files or self._is_probing_storage

    def enqueue_batch(self, indices: Sequence[Index]) -> None:
        """Registers a later batch. `prefetch_batch` must get the same `indices` object. It is thread-safe."""
        if self._is_lookahead_enabled and self.is_active:
            self._upcoming_batches.append(indices)

    def prefetch_batch(self, indices: Sequence[Index]) -> AbstractContextManager[None]:
        """Returns a context manager that starts the reads for `indices`, and cancels unused ones on exit."""
        return (
            self._run_batch_reads(indices) if self.is_active and isinstance(indices, Sized) else _NULL_CONTEXT
        )

    def wrap_fetch(self, fetch: Callable[[Index], BatchTree]) -> Callable[[Index], BatchTree]:
        """Wraps `fetch`, which is called for each sample of the current batch in order."""
        return functools.partial(self._fetch_sample, fetch) if self._remaining_indices else fetch

    def __del__(self) -> None:
        for key in self._next_read_keys or ():
            inflight_reads.cancel_read(key)

    @contextlib.contextmanager
    def _run_batch_reads(self, indices: Sequence[Index]) -> Iterator[None]:
        is_expected = bool(self._upcoming_batches) and self._upcoming_batches[0] is indices
        if is_expected:
            self._upcoming_batches.popleft()
        is_started = is_expected and self._next_read_keys is not None
        self._read_keys, self._next_read_keys, self._remaining_indices = (
            self._next_read_keys or [],
            None,
            deque(indices),
        )
        if not is_started:
            self._read_keys += self._start_reads(indices)
        try:
            yield
        finally:
            self._remaining_indices.clear()
            self._finish_batch()

    def _fetch_sample(self, fetch: Callable[[Index], BatchTree], index: Index) -> BatchTree:
        self._remaining_indices.popleft()
        self._sample_count += 1
        if self._next_read_keys is None and self._upcoming_batches:
            self._next_read_keys = self._start_reads(self._upcoming_batches[0])
        if self._is_probing_storage:
            return self._fetch_and_probe_storage(fetch, index)
        if not (self._is_inferring_paths or self._should_read_files):
            return fetch(index)
        self._opened_paths, self._has_unpredicted_open = [], False
        with open_hook.intercept_open(self._on_open):
            sample = fetch(index)
        if self._is_inferring_paths and self._has_unpredicted_open:
            self._record_example(index)
        if self._sample_count >= _PROBE_SAMPLE_COUNT and not self._paths_by_index:
            self._is_inferring_paths = False
        return sample

    def _fetch_and_probe_storage(self, fetch: Callable[[Index], BatchTree], index: Index) -> BatchTree:
        """Fetches without patching `open`, and enables path inference only if the storage may be slow."""
        thread_bytes, disk_bytes = resources.get_thread_read_bytes(), resources.get_disk_read_bytes()
        sample = fetch(index)
        # The counter is 0 on systems without I/O accounting.
        has_read = not thread_bytes or resources.get_thread_read_bytes() - thread_bytes > _MIN_READ_BYTES
        if has_read and (resources.get_disk_read_bytes() > disk_bytes or local_files.has_network_mount()):
            self._is_probing_storage, self._is_inferring_paths = False, True
        elif not has_read and self._sample_count == 1:
            self._is_probing_storage = self._context.may_read_files = False
        elif self._sample_count >= _PROBE_SAMPLE_COUNT:
            self._is_probing_storage = False
        return sample

    def _start_reads(self, indices: Sequence[Index]) -> list[Hashable]:
        keys = []
        max_file_bytes = min(_MAX_FILE_BYTES, self._budget_bytes // max(1, 2 * len(indices)))
        with fallback.suppress_and_log("finding a batch's bytes"):  # an index may have any type
            for index in indices if self._should_read_sources or self._should_read_files else ():
                for name, offset, length in self._locator(index):
                    request = None
                    if isinstance(name, SourceName):
                        self._has_sources = True
                        request = name.source.create_read_request(name, offset, length)
                    elif self._should_read_files and length is None:
                        request = ReadRequest(
                            name, functools.partial(local_files.read_whole_file, name, max_file_bytes)
                        )
                    if request and inflight_reads.start_read(request, self._thread_pool):
                        keys.append(request.key)
        self._started_read_count += len(keys)
        return keys

    def _on_open(self, path: str) -> open_hook.PrefetchedFile | None:
        if (
            self._is_inferring_paths
            and not self._has_unpredicted_open
            and not inflight_reads.is_started(path)
        ):
            self._has_unpredicted_open, self._bytes_read_at_open = True, resources.get_thread_read_bytes()
        self._opened_paths.append(path)
        data = take_prefetched_file(path)
        return None if data is None else open_hook.PrefetchedFile(path, data, self._disable_file_prefetch)

    def _set_file_prefetch(self, is_enabled: bool) -> None:
        if is_enabled != self._should_read_files:
            self._should_read_files = is_enabled
            self._context.events.append(ImagePrefetchEvent(is_enabled))

    def _disable_file_prefetch(self) -> None:
        """Stops prefetching files, for when it would only double the I/O."""
        self._set_file_prefetch(False)
        self._is_inferring_paths = False

    def _record_example(self, index: Index) -> None:
        """Records the paths that sample `index` opened, and infers a template after every few examples."""
        if not isinstance(index, int | np.integer):
            return
        self._is_inferring_paths = False  # restored below if inference should continue
        with fallback.fall_back_on_error("learning which files a sample opens"):
            # Skip a sample that opened a predicted file as well: its other files, such as a randomly chosen
            # second image, do not follow from `index`.
            if not (
                self._should_read_files
                and any(path in self._opened_paths for path, _, _ in self._locator(int(index)))
            ):
                self._paths_by_index[int(index)] = self._opened_paths
                self._bytes_read += resources.get_thread_read_bytes() - self._bytes_read_at_open
                attempt_count, remainder = divmod(len(self._paths_by_index), path_inference.MIN_EXAMPLE_COUNT)
                if not remainder and not (
                    self._infer_path_template() and attempt_count < _MAX_INFERENCE_ATTEMPTS
                ):
                    return
            self._is_inferring_paths = True

    def _infer_path_template(self) -> bool:
        """Fits a template to the examples. Returns False if their files are not worth prefetching."""
        self._context.events.append(OpenedFilesEvent(dict(self._paths_by_index)))
        # A sample may read only a small part of its file, as with a whole-slide or multi-frame image.
        size = sum(
            local_files.get_file_size(path) for paths in self._paths_by_index.values() for path in set(paths)
        )
        if not local_files.is_on_network(self._opened_paths[0]) or (
            self._bytes_read_at_open and 2 * self._bytes_read < size
        ):
            return False
        if self._locator.infer_from_examples(self._paths_by_index):
            self._set_file_prefetch(True)
            self._read_keys += self._start_reads(self._remaining_indices)
            if self._next_read_keys is not None:
                self._next_read_keys += self._start_reads(self._upcoming_batches[0])
        return True

    def _finish_batch(self) -> None:
        unused_count = sum(map(inflight_reads.cancel_read, self._read_keys))
        self._context.counters.reads_preloaded += len(self._read_keys) - unused_count
        self._unused_read_count += unused_count
        if (
            self._started_read_count >= _MIN_READS_TO_EVALUATE
            and self._unused_read_count > _MAX_UNUSED_READ_FRACTION * self._started_read_count
        ):
            self._disable_file_prefetch()  # for example, the dataset caches its images in memory
            self._should_read_sources = False
        if not self._has_sources and self._sample_count >= _PROBE_SAMPLE_COUNT:
            self._should_read_sources = False
        self.is_active = (
            self._should_read_sources
            or self._should_read_files
            or self._is_probing_storage
            or self._is_inferring_paths
        )
