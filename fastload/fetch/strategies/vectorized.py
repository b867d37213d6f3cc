"""Fetches a whole batch with vectorized operations where possible, and otherwise row by row."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from torch.utils.data import TensorDataset, default_collate

from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies.base import FetchStrategy, GetItemStrategy
from fastload.fetch_context import (
    AllocateFn,
    ExponentialBackoff,
    FetchContext,
    Index,
    allocate_unshared_tensor,
)
from fastload.image.batch_plan import BatchPlan
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.system import batch_tree, fallback
from fastload.system.batch_tree import BatchTree
from fastload.system.compat import torch_private
from fastload.tracing.trace import BatchTrace
from fastload.vectorize import torch_datasets
from fastload.vectorize.base import BatchIndices, VectorizedDataset
from fastload.vectorize.traced_dataset import IndexTypeChangedError
from fastload.vectorize.values import VectorizationError
from fastload.verification.libraries import filter_imported_modules
from fastload.verification.verifier import (
    PROBATION_USE_COUNT,
    FastPathVerifier,
    are_results_equal,
    get_verifier,
)

ResultT = TypeVar("ResultT")

_SELF_TEST_ROW_COUNT, _SAMPLED_CHECK_ROW_COUNT = 3, 16
_VERIFIED_LIBRARIES = ("torch", "numpy", "pandas", "pyarrow", "datasets")
_MAX_BACKOFF_BATCHES = 256
_TRACE_AMORTIZATION_BATCHES = 8
_MAX_FALLBACK_REASONS = 16
# The copy of a dataset is filled in blocks, to bound the temporary arrays and index lists.
_COPY_BLOCK_BYTES, _INDEX_BYTES_PER_ROW = 1 << 20, 64
_FIRST_COPY_BLOCK_ROW_COUNT, _STRING_COPY_BLOCK_ROW_COUNT = 16, 256  # a string's size is known only once read
_FIRST_ROW_INDICES = BatchIndices(np.zeros(1, np.int64), int)


def _try_vectorized_call(
    context: FetchContext, function: Callable[..., ResultT], *args: Any
) -> ResultT | None:
    """Returns `function(*args)`, or None if it raises. A row-by-row fetch then reproduces any real error."""
    try:
        return function(*args)
    except fallback.FallbackError:
        raise
    except Exception as error:
        _record_fallback_reason(context, error)
        return None


def _record_fallback_reason(context: FetchContext, error: Exception) -> None:
    fallback.logger.debug("Fetching row by row: %r", error)
    reason = (
        str(error)
        if isinstance(error, VectorizationError)
        else f"a sample may raise or warn ({type(error).__name__})"
    )
    if reason in context.counters.row_by_row or len(context.counters.row_by_row) < _MAX_FALLBACK_REASONS:
        context.counters.row_by_row[reason] += 1


def try_vectorize_dataset(
    dataset: object, context: FetchContext, example_indices: BatchIndices = _FIRST_ROW_INDICES
) -> VectorizedDataset | None:
    """Returns None if `dataset` must be fetched row by row. Later epochs retry with exponential backoff."""
    if not context.vectorize_backoff.should_attempt():
        return None
    if (
        vectorized := _try_vectorized_call(
            context, torch_datasets.vectorize_dataset, dataset, example_indices
        )
    ) and vectorized.min_batch_size > 1 << 16:
        _record_fallback_reason(
            context,
            VectorizationError("its samples are too large or too cheap to benefit from vectorization"),
        )
        vectorized = None
    if not vectorized:
        context.vectorize_backoff.increase_delay()
    return vectorized


def _convert_string_columns(node: BatchTree, container_type: type = list) -> BatchTree:
    """Converts string arrays to the containers that torch uses: a tuple within a sequence, else a list."""
    node_type = type(node)
    if node_type is list:
        return [_convert_string_columns(child, tuple) for child in node]
    if node_type is dict:
        return {key: _convert_string_columns(child) for key, child in node.items()}
    if node_type is np.ndarray:
        return container_type(node.tolist())
    return node_type(*_convert_string_columns(list(node))) if issubclass(node_type, tuple) else node


def _get_verifier(vectorized: VectorizedDataset) -> FastPathVerifier:
    return get_verifier(
        "vectorized fetch",
        filter_imported_modules(_VERIFIED_LIBRARIES),
        (vectorized.self_test_key, vectorized.sample_signature),
    )


def _fetch_vectorized_batch(vectorized: VectorizedDataset, indices: list[Index]) -> BatchTree:
    return _convert_string_columns(
        vectorized.fetch_batch(BatchIndices.from_sequence(indices), allocate_unshared_tensor)
    )


def _fetch_reference_batch(dataset: object, indices: list[Index]) -> BatchTree:
    """Fetches `indices` as torch does. This has no side effects for rows that were vectorized."""
    return default_collate(cast(Any, torch_private.create_torch_fetcher(dataset, False)(indices)))


def _run_self_test(vectorized: VectorizedDataset, dataset: object, indices: Sequence[Index]) -> bool:
    rows = list(indices[:_SELF_TEST_ROW_COUNT])
    self_test = functools.partial(
        are_results_equal,
        lambda: _fetch_vectorized_batch(vectorized, rows),
        lambda: _fetch_reference_batch(dataset, rows),
    )
    return _get_verifier(vectorized).passes_self_test(self_test, depends_on_job=True)


def _verify_batch(
    verifier: FastPathVerifier, vectorized: VectorizedDataset, dataset: object, indices: Sequence[Index]
) -> bool:
    """Compares all of `indices` during probation, and a few of them in a sampled check."""
    step = 1 if verifier.is_on_probation() else -(-len(indices) // _SAMPLED_CHECK_ROW_COUNT)
    rows = list(indices)[::step]
    return verifier.check_result(
        lambda: _fetch_vectorized_batch(vectorized, rows),
        lambda: _fetch_reference_batch(dataset, rows),
        use_count=len(rows),
    )


class _CopiedDataset(VectorizedDataset):
    """An in-memory copy of all of a dataset's samples, collated."""

    def __init__(self, collated_samples: BatchTree) -> None:
        self._collated_samples = collated_samples

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        rows = torch_datasets.to_index_tensor(indices)
        return batch_tree.zip_leaves(
            [self._collated_samples], lambda column, _: torch_datasets.select_rows(column[0], rows, allocate)
        )


def _copy_samples(
    vectorized: VectorizedDataset, row_count: int, index_type: type, max_bytes: int
) -> BatchTree | None:
    """Returns all samples, collated, or None as soon as their projected size exceeds `max_bytes`."""
    collated_samples, columns, start, copied_bytes = None, list[Any](), 0, 0
    block_row_count = _FIRST_COPY_BLOCK_ROW_COUNT
    max_block_row_count = max(1, _COPY_BLOCK_BYTES // (vectorized.row_bytes + _INDEX_BYTES_PER_ROW))

    def allocate_column(leaf: Any) -> Any:
        shape = (row_count, *leaf.shape[1:])
        return (
            np.empty(shape, object)
            if type(leaf) is np.ndarray
            else allocate_unshared_tensor(shape, leaf.dtype)
        )

    while start < row_count:
        stop = min(row_count, start + min(block_row_count, max_block_row_count))
        block = vectorized.fetch_batch(
            BatchIndices(np.arange(start, stop), index_type), allocate_unshared_tensor
        )
        leaves = batch_tree.get_leaves(block)
        string_leaves = [leaf for leaf in leaves if type(leaf) is np.ndarray]
        copied_bytes += sum(leaf.nbytes for leaf in leaves)
        copied_bytes += sum(sum(map(str.__sizeof__, leaf)) for leaf in string_leaves)
        if copied_bytes * row_count > max_bytes * stop:
            return None
        if not start:
            collated_samples = batch_tree.map_leaves(block, allocate_column)
            columns = batch_tree.get_leaves(collated_samples)
        for column, leaf in zip(columns, leaves, strict=True):
            if (column.dtype, column.shape[1:]) != (leaf.dtype, leaf.shape[1:]):
                raise VectorizationError("the samples differ in type or shape")
            column[start:stop] = leaf
        start, block_row_count = stop, _STRING_COPY_BLOCK_ROW_COUNT if string_leaves else row_count
    return collated_samples


def try_copy_dataset(
    dataset: Any, context: FetchContext, max_bytes: int, get_index_type: Callable[[int], type | None]
) -> VectorizedDataset | None:
    """Returns an in-memory copy of `dataset` if reading it is equivalent to using forked workers, else None.

    Computing every sample now proves that none raises, warns, consumes random numbers or depends on its
    process. `get_index_type(row_count)` returns the type of the sampler's indices, or None unless all are
    known to be less than `row_count`.
    """

    def create_copy(vectorized: VectorizedDataset) -> VectorizedDataset | None:
        row_count = len(dataset)
        index_type = get_index_type(row_count) if vectorized.has_user_code else int
        if not (index_type and 0 < row_count * vectorized.row_bytes <= max_bytes):
            return None
        if index_type is not int:
            vectorized = torch_datasets.vectorize_dataset(
                dataset, _FIRST_ROW_INDICES._replace(index_type=index_type)
            )
        if vectorized.get_warning_categories() is not None or not vectorized.has_private_memory():
            return None
        if (collated_samples := _copy_samples(vectorized, row_count, index_type, max_bytes)) is None:
            return None
        self_test_indices = [
            BatchIndices(np.array([row]), index_type).get_first_index()
            for row in (row_count - 1, 0, row_count // 2)
        ]
        if not _run_self_test(vectorized, dataset, self_test_indices):
            return None
        # Verify now, since later batches come from the copy and the dataset may change.
        rows = np.unique(np.linspace(0, row_count - 1, PROBATION_USE_COUNT, dtype=np.int64))
        if (verifier := _get_verifier(vectorized)).is_check_due(0, -(-row_count // _SAMPLED_CHECK_ROW_COUNT)):
            checked_indices = [
                BatchIndices(rows[row:], index_type).get_first_index() for row in range(len(rows))
            ]
            if not _verify_batch(verifier, vectorized, dataset, checked_indices):
                return None
        return _CopiedDataset(collated_samples)

    vectorized = try_vectorize_dataset(dataset, context)
    return _try_vectorized_call(context, create_copy, vectorized) if vectorized else None


class VectorizedStrategy(FetchStrategy):
    """Fetches whole batches, and uses `fallback_strategy` for any that might raise, warn or differ."""

    is_traced, is_reusable = False, True

    def __init__(
        self,
        config: FetchConfig,
        context: FetchContext,
        batch_prefetcher: BatchPrefetcher,
        vectorized: VectorizedDataset,
        fallback_strategy: GetItemStrategy,
    ) -> None:
        super().__init__(config, context, batch_prefetcher)
        self._fallback_strategy = fallback_strategy
        self._retry_backoff, self._rebuild_backoff = (
            ExponentialBackoff(_MAX_BACKOFF_BATCHES),
            ExponentialBackoff(_MAX_BACKOFF_BATCHES),
        )
        self._consecutive_failures = 0
        self._warned_key: object = None  # identifies the computation whose warnings were emitted
        self._set_vectorized_dataset(vectorized)
        context.may_read_files = False

    def _set_vectorized_dataset(self, vectorized: VectorizedDataset) -> None:
        self._vectorized: VectorizedDataset | None = vectorized
        self._verifier = None if type(vectorized) is _CopiedDataset else _get_verifier(vectorized)
        self._batch_count = 0
        self._warning_categories = vectorized.get_warning_categories()

    def release_references(self) -> None:
        # A TensorDataset's tensors are looked up for each batch. Otherwise, the next batch traces again.
        if not (self._config.dataset_copy or type(self._dataset) is TensorDataset):
            self._vectorized, self._rebuild_backoff = None, ExponentialBackoff(_MAX_BACKOFF_BATCHES)

    def fetch_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> Any:
        return self._fallback_strategy.fetch_samples(indices, trace)

    def fetch_batch(self, indices: Sequence[Index]) -> BatchPlan | None:
        """Returns the batch for `indices`, or None if it must be fetched with `fetch_samples`."""
        if self._retry_backoff.should_attempt():
            try:
                batch = self._fetch_or_rebuild(indices)
            except fallback.FallbackError:
                raise
            except Exception as error:
                _record_fallback_reason(self._context, error)
                self._consecutive_failures += 1
                if self._consecutive_failures > 1 and not self._config.dataset_copy:
                    self._retry_backoff.increase_delay()
            else:
                if batch is not None:
                    self._context.counters.batches_gathered += 1
                    return BatchPlan(batch)
        return None

    def _fetch_or_rebuild(self, sampler_indices: Sequence[Index]) -> BatchTree | None:
        indices = BatchIndices.from_sequence(sampler_indices)
        may_rebuild = self._rebuild_backoff.should_attempt()
        # After repeated failures, trace again: the traced sample may have been the outlier.
        is_stale = not (self._vectorized and self._vectorized.is_up_to_date())
        if is_stale or (self._consecutive_failures > 1 and may_rebuild and not self._config.dataset_copy):
            if not may_rebuild:
                return None
            self._rebuild_vectorized_dataset(indices)
        try:
            return self._fetch_and_verify(sampler_indices, indices)
        except IndexTypeChangedError:
            if not may_rebuild:
                raise
        self._rebuild_vectorized_dataset(indices)
        return self._fetch_and_verify(sampler_indices, indices)

    def _fetch_and_verify(self, sampler_indices: Sequence[Index], indices: BatchIndices) -> BatchTree | None:
        vectorized = self._vectorized
        assert vectorized
        if len(sampler_indices) < vectorized.min_batch_size:
            raise VectorizationError("the batch is too small to benefit from vectorization")
        batch = vectorized.fetch_batch(indices, self._context.allocate)
        if self._warning_categories is not None and self._should_emit_warnings(
            vectorized.self_test_key, self._warning_categories
        ):
            return None
        if verifier := self._verifier:
            if not (verifier.is_verified or _run_self_test(vectorized, self._dataset, sampler_indices)):
                raise VectorizationError(verifier.failure_reason)
            if verifier.is_check_due() and not _verify_batch(
                verifier, vectorized, self._dataset, sampler_indices
            ):
                raise VectorizationError(
                    verifier.failure_reason or "a batch could not be compared with the dataset's samples"
                )
        self._batch_count, self._consecutive_failures = self._batch_count + 1, 0
        self._retry_backoff.reset()
        return _convert_string_columns(batch)

    def _should_emit_warnings(self, self_test_key: str, categories: set[type[Warning]]) -> bool:
        """Returns True for the first batch, and later only if a warning filter repeats `categories`."""
        key = self_test_key, categories
        is_first, self._warned_key = self._warned_key != key, key
        repeated_categories = tuple(
            warning_filter[2]
            for warning_filter in warnings.filters
            if warning_filter[0] in ("always", "all", "error")
        )
        return is_first or any(issubclass(category, repeated_categories) for category in categories)

    def _rebuild_vectorized_dataset(self, example_indices: BatchIndices) -> None:
        if self._batch_count >= _TRACE_AMORTIZATION_BATCHES:
            self._rebuild_backoff.reset()
        self._batch_count = 0
        self._rebuild_backoff.increase_delay()
        self._vectorized = None  # in case this raises
        self._set_vectorized_dataset(torch_datasets.vectorize_dataset(self._dataset, example_indices))
