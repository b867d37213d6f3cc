"""Controls what `load_state_dict` does to a Hugging Face `IterableDataset`. Nothing here imports datasets.

datasets 5.0 ignores a state of another epoch, and applies any other state to every later iteration.
datasets 5.3 calls `set_epoch` with the state's epoch, and applies the state to one iteration.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def select_iterable_datasets(objects: Iterable[object]) -> list[Any]:
    """Returns the instances of `datasets.IterableDataset` in `objects`."""
    dataset_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return [
        candidate for candidate in objects if dataset_class and issubclass(type(candidate), dataset_class)
    ]


def discard_loaded_state(dataset: Any) -> None:
    """Makes the next iteration of `dataset` start at its first example. No public method does that."""
    if getattr(dataset, "_starting_state_dict", None) is not None:
        dataset._starting_state_dict = None


def _load_state_of_current_epoch(dataset: Any, state_dict: Mapping[str, Any]) -> None:
    if state_dict.get("epoch") == dataset.epoch:
        type(dataset).load_state_dict(dataset, state_dict)


@contextlib.contextmanager
def preserve_epochs(iterable_datasets: Iterable[Any]) -> Iterator[None]:
    """Makes `iterable_datasets` ignore states of other epochs, even if a wrapping dataset loads them.

    Restoring the epoch afterwards would be a race, since all workers read it from one shared tensor.
    """
    unguarded_datasets = [dataset for dataset in iterable_datasets if "load_state_dict" not in vars(dataset)]
    for dataset in unguarded_datasets:
        dataset.load_state_dict = functools.partial(_load_state_of_current_epoch, dataset)
    try:
        yield
    finally:
        for dataset in unguarded_datasets:
            del dataset.load_state_dict
