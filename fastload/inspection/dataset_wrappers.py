"""Resolves indices through Subset and ConcatDataset to the underlying datasets."""

import bisect
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from fastload.inspection import patch_detection
from fastload.verification.verifier import are_results_equal, get_verifier

_WRAPPER_TYPES: Any = (Subset, ConcatDataset)
_FETCH_METHOD_NAMES = ("__getitem__", "__getitems__", "__len__")


def is_unmodified_wrapper(dataset: Any, wrapper_class: type) -> bool:
    """Returns whether `dataset` is a `wrapper_class` that overrides none of its fetch methods."""
    dataset_type = type(dataset)
    if dataset_type is wrapper_class or not isinstance(dataset, wrapper_class):
        return dataset_type is wrapper_class
    return all(
        getattr(dataset_type, name, None) is getattr(wrapper_class, name, None)
        for name in _FETCH_METHOD_NAMES
    )


def _run_unwrap_self_test() -> bool:
    letters: Any = ["abc", "de", "fghi"]
    concatenated: Any = ConcatDataset([letters[0], Subset(letters[1], [1, 0, 1]), letters[2]])
    nested, indices = Subset(Subset(concatenated, range(9, -1, -1)), [7, 0, 4, 6, 9, 3]), [2, 0, 1, 5, 3, 4]
    return are_results_equal(
        lambda: (
            [
                [
                    child[inner_index]
                    for child, inner_index in (resolve_index(nested, index) for index in indices)
                ]
            ]
            * 2
        ),
        lambda: [[nested[index] for index in indices], nested.__getitems__(indices)],
    )


def can_unwrap_dataset(dataset: object) -> bool:
    """Returns whether `resolve_index` can replace the index lookup of the wrappers around `dataset`."""
    if not isinstance(dataset, _WRAPPER_TYPES):
        return True
    is_unpatched = all(map(patch_detection.is_unpatched_class, _WRAPPER_TYPES))
    verifier = get_verifier("unwrapping Subset and ConcatDataset", ("torch",))
    return is_unpatched and verifier.passes_self_test(_run_unwrap_self_test)


def get_leaf_datasets(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset) and is_unmodified_wrapper(dataset, Subset):
        return get_leaf_datasets(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and is_unmodified_wrapper(dataset, ConcatDataset):
        return [leaf for child in dataset.datasets for leaf in get_leaf_datasets(child)]
    return [dataset]


def resolve_index(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Returns `(inner, inner_index)` such that `inner[inner_index]` is `dataset[index]`.

    Unwrapping stops at a wrapper that would reject `index` or handle it specially.
    """
    while isinstance(dataset, _WRAPPER_TYPES) and not isinstance(index, list):
        if is_unmodified_wrapper(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        elif is_unmodified_wrapper(dataset, ConcatDataset) and index >= 0:
            dataset_index = bisect.bisect_right(dataset.cumulative_sizes, index)
            start = dataset.cumulative_sizes[dataset_index - 1] if dataset_index else 0
            dataset, index = dataset.datasets[dataset_index], index - start if dataset_index else index
        else:
            break
    return dataset, index
