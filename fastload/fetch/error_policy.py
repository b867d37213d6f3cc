"""Handles a sample that cannot be fetched: identifies it in the error, or fetches a replacement."""

import operator
from collections.abc import Callable, Iterator

from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchContext, Index
from fastload.metrics.loader_metrics import SampleFailure
from fastload.prefetch.locator import find_sample_paths
from fastload.samplers.permutation import derive_seed
from fastload.system.batch_tree import BatchTree
from fastload.system.exception_notes import add_error_context, format_error

_MAX_RANDOM_REPLACEMENT_ATTEMPTS = 20


def _get_paths_missing_from_error(error: Exception, dataset: object, index: Index) -> list[str]:
    message = format_error(error).partition("(while fetching ")[0]  # that note is about to be replaced
    return [path for path in find_sample_paths(dataset, index) if path not in message]


def add_sample_to_error(error: Exception, dataset: object, indices: list[Index]) -> None:
    """Adds the failed sample's index and file paths to `error`, or all `indices` if there are several."""
    if len(indices) == 1:
        description = ", ".join(
            [*_get_paths_missing_from_error(error, dataset, indices[0]), f"dataset index {indices[0]!r}"]
        )
    else:
        description = f"one of the dataset indices {indices}"
    add_error_context(error, f"fetching {description}")


def _iter_replacement_indices(indices: list[Index], row: int, config: FetchConfig) -> Iterator[Index]:
    """Yields the batch's other indices first, so that replacements usually come from the sampler."""
    yield from indices[row + 1 :] + indices[:row]
    if type(_to_hashable_index(indices[row])) is int and hasattr(config.dataset, "__len__"):
        candidates = config.replacement_indices or range(len(config.dataset))
        for attempt in range(_MAX_RANDOM_REPLACEMENT_ATTEMPTS):
            yield candidates[derive_seed(int(indices[row]), attempt) % len(candidates)]


def fetch_with_replacements(
    indices: list[Index],
    fetch_sample: Callable[[Index], BatchTree],
    config: FetchConfig,
    context: FetchContext,
) -> list[BatchTree]:
    """Fetches `indices` one at a time, replacing each sample that raises with the next readable one."""
    errors: dict[str, Exception] = {}  # keyed by `repr(index)`, since an index may be unhashable
    samples = []

    def add_sample(index: Index) -> bool:
        if repr(index) not in errors:
            try:
                samples.append(fetch_sample(index))
            except Exception as error:
                errors[repr(index)] = error
        return repr(index) not in errors

    for row, index in enumerate(indices):
        context.current_row[0] = row
        if not add_sample(index):
            error = errors[repr(index)]
            message_parts = [
                f"{type(error).__name__}: {format_error(error)}",
                *_get_paths_missing_from_error(error, config.dataset, index),
            ]
            context.events.append(SampleFailure(_to_hashable_index(index), " ".join(message_parts), True))
            if not any(map(add_sample, _iter_replacement_indices(indices, row, config))):
                error.add_note(
                    f"on_error='replace' found no readable replacement for dataset index {index!r}"
                )
                raise error
    return samples


def _to_hashable_index(index: Index) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return str(index)
