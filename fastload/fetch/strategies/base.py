"""The FetchStrategy interface, and the two strategies that call the dataset exactly as torch does."""

from collections.abc import Callable, Sequence, Sized
from typing import Any

from fastload.fetch import error_policy
from fastload.fetch.config import FetchConfig
from fastload.fetch_context import NO_ROW, FetchContext, Index, get_row_indices
from fastload.metrics.loader_metrics import SampleFailure
from fastload.prefetch.batch_prefetcher import BatchPrefetcher
from fastload.system import fallback
from fastload.system.batch_tree import BatchTree
from fastload.tracing.trace import BatchTrace

FetchSampleFn = Callable[[Index], BatchTree]


class FetchStrategy:
    """Fetches a batch's samples in order, consuming the same random numbers as the dataset does."""

    is_traced = True  # the fetching thread runs code that may call Pillow
    is_reusable = False  # True if it detects changes to the dataset, and so is valid in later epochs

    def __init__(self, config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher) -> None:
        self._config, self._dataset = config, config.dataset
        self._context, self._batch_prefetcher = context, batch_prefetcher

    def fetch_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> Any:
        """Returns the argument for `collate_fn`, which is usually a list of samples."""
        raise NotImplementedError

    def release_references(self) -> None:
        """Drops every reference to the dataset's attributes. The strategy remains usable."""


class GetItemStrategy(FetchStrategy):
    """Calls `dataset[index]` for each index, and adds the sample's index and path to any exception."""

    def fetch_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> Any:
        try:
            return self._fetch_all_samples(indices, trace)
        except Exception as error:
            if not self._config.should_replace_failures:
                self._add_index_to_error(error, indices)
                raise
        return error_policy.fetch_with_replacements(
            list(indices), self._fetch_sample, self._config, self._context
        )

    def _fetch_all_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> Any:
        dataset, current_row, samples = self._dataset, self._context.current_row, []
        fetch = self._create_fast_fetch_fn(trace) if trace else None
        if self._batch_prefetcher.is_active:
            fetch = self._batch_prefetcher.wrap_fetch(fetch or self._fetch_sample)
        for row, index in enumerate(indices):
            current_row[0] = row
            samples.append(fetch(index) if fetch else dataset[index])
        return samples

    def _create_fast_fetch_fn(self, trace: BatchTrace) -> FetchSampleFn | None:
        """Returns a faster equivalent of `dataset[index]` for this batch, or None."""
        return None

    def _fetch_sample(self, index: Index) -> BatchTree:
        return self._dataset[index]

    def _add_index_to_error(self, error: Exception, indices: Sequence[Index]) -> None:
        """Adds the current sample to `error`. Traced operations cannot fail, so no earlier one caused it."""
        if isinstance(indices, Sized):
            # A failure here must not hide the user's exception.
            with fallback.suppress_and_log("adding the sample's index to an exception"):
                failed_indices = get_row_indices(indices, self._context.current_row[0])
                error_policy.add_sample_to_error(error, self._dataset, failed_indices)
                if isinstance(error, StopIteration):
                    formatted_indices = ", ".join(map(str, failed_indices))
                    self._context.events.append(SampleFailure(formatted_indices, "StopIteration", False))


class GetItemsStrategy(GetItemStrategy):
    """Calls `dataset.__getitems__` once for the batch."""

    def _fetch_all_samples(self, indices: Sequence[Index], trace: BatchTrace | None) -> Any:
        self._context.current_row[0] = NO_ROW
        return self._dataset.__getitems__(indices)

    def _fetch_sample(self, index: Index) -> BatchTree:
        return self._dataset.__getitems__([index])[0]
