"""The dataset properties that a block shuffle needs: storage order, sample size and labels."""

import errno
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fastload.inspection.dataset_wrappers import get_leaf_datasets, is_unmodified_wrapper, resolve_index
from fastload.prefetch.locator import SampleLocator
from fastload.storage.datasets.packed import get_record_store
from fastload.storage.sources import local_files
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.system import fallback

_SIZE_PROBE_SAMPLES = 16


def should_block_shuffle_by_default(dataset: Any) -> bool:
    """Returns whether every leaf of `dataset` is a pack or an LMDB database that fastload wrote."""
    return all(
        (store := get_record_store(leaf)) is not None and store.is_native_format
        for leaf in get_leaf_datasets(dataset)
    )


def is_preshuffled(dataset: Any) -> bool:
    """Returns whether every block is a random sample of `dataset`, which is false for a concatenation."""
    leaf, *others = get_leaf_datasets(dataset)
    return not others and should_block_shuffle_by_default(leaf) and get_stored_order(leaf) is not None


def _compute_subset_order(indices: np.ndarray, parent_order: np.ndarray | None) -> np.ndarray:
    if parent_order is not None:
        storage_positions = np.empty(len(parent_order), np.int64)
        storage_positions[parent_order] = np.arange(len(parent_order))
        indices = storage_positions[indices]
    return np.argsort(indices, kind="stable")


def get_stored_order(dataset: Any) -> np.ndarray | None:
    """Returns the indices of `dataset` in storage order, or None if that is 0, 1, 2, ..."""
    if (store := get_record_store(dataset)) is not None:
        positions = dataset._get_store_indices()
        return (
            store.get_stored_order()
            if positions is None
            else _compute_subset_order(positions, store.get_stored_order())
        )
    if is_unmodified_wrapper(dataset, Subset):
        return _compute_subset_order(np.asarray(dataset.indices, np.int64), get_stored_order(dataset.dataset))
    if is_unmodified_wrapper(dataset, ConcatDataset):
        orders = [get_stored_order(part) for part in dataset.datasets]
        if any(order is not None for order in orders):
            bounds = itertools.pairwise([0, *dataset.cumulative_sizes])
            parts = [
                np.arange(start, end) if order is None else start + order.astype(np.int64)
                for order, (start, end) in zip(orders, bounds, strict=False)
            ]
            return np.concatenate(parts)
    return None


def get_subset_indices(dataset: Any) -> list[np.ndarray]:
    """Returns the indices of every Subset in `dataset`, which `random_split` may change between runs."""
    if is_unmodified_wrapper(dataset, Subset):
        return [np.asarray(dataset.indices), *get_subset_indices(dataset.dataset)]
    parts = dataset.datasets if is_unmodified_wrapper(dataset, ConcatDataset) else ()
    return [indices for part in parts for indices in get_subset_indices(part)]


class MeanSampleSize(NamedTuple):
    """The mean size of a sample on storage and in the page cache."""

    stored_bytes: float
    cached_bytes: float


def _measure_sample_size(dataset: Any, is_distributed: bool) -> MeanSampleSize | None:
    def get_file_size(path: str) -> int:
        try:
            directory = getattr(path, "source", None)
            return (
                directory.get_file_size(path)
                if isinstance(directory, RemoteDirectory)
                else local_files.get_file_size_with_retries(path)
            )
        except OSError:
            if is_distributed:
                raise
            return 0  # a single rank skips the file: saved states depend on the resulting order

    stored_bytes = cached_bytes = measured_count = 0
    if (locator := SampleLocator(dataset)).search_attributes(has_locality=True, get_file_size=get_file_size):
        for index in np.linspace(0, len(dataset) - 1, _SIZE_PROBE_SAMPLES, dtype=np.int64).tolist():
            previous_bytes = stored_bytes
            for path, offset, length in locator(index):
                if length is None:
                    file_size = get_file_size(os.fsdecode(path))
                    if is_distributed and not file_size and not os.path.lexists(path):
                        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
                size = max(0, file_size - offset) if length is None else length
                stored_bytes += size
                cached_bytes += local_files.round_up_to_pages(size) if length is None else size
            measured_count += stored_bytes > previous_bytes
    return (
        MeanSampleSize(stored_bytes / measured_count, cached_bytes / measured_count)
        if measured_count
        else None
    )


def estimate_sample_size(dataset: Any, is_distributed: bool) -> MeanSampleSize | None:
    """Returns the mean size of a few samples, or None if it cannot be measured.

    If `is_distributed`, an OSError is raised, since ranks with different estimates would miss samples.
    """
    failure = None
    with fallback.suppress_and_log("measuring sample sizes"):  # a user's byte_ranges may raise anything
        try:
            return _measure_sample_size(dataset, is_distributed)
        except OSError as error:
            failure = error
            raise
    if failure and is_distributed:
        failure.add_note(
            "With readahead_bytes set, the block shuffle depends on the sizes of a few files, on which all "
            "ranks must agree. Make the file readable, omit readahead_bytes, or pass a BlockShuffleSampler."
        )
        raise failure
    return None


def read_labels(dataset: Any, indices: Sequence[int]) -> list[int] | None:
    """Returns the integer labels of `indices` from `targets` or `labels`, or None. Fetches no sample."""
    labels = []
    try:
        for index in indices:
            leaf, leaf_index = resolve_index(dataset, index)
            column: Any = leaf.targets if hasattr(leaf, "targets") else leaf.labels
            labels.append(int(column[leaf_index]))
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):
        return None
    return labels
