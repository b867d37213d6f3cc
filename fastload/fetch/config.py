"""FetchConfig: the settings that determine a batch's contents, given its indices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from fastload.cache.factory import get_decode_cache
from fastload.cache.store import DecodeCache
from fastload.fetch_context import NO_ROW, Index, get_row_indices
from fastload.options import LoaderOptions
from fastload.samplers.cloning import INDEX_SEQUENCE_TYPES
from fastload.samplers.wrappers import get_unbatched_sampler
from fastload.system.batch_tree import BatchTree, FieldNames
from fastload.vectorize.base import VectorizedDataset


def _get_explicit_indices(loader: DataLoader[Any]) -> tuple[Index, ...]:
    sampler = get_unbatched_sampler(loader)
    indices = getattr(sampler, "indices", sampler)
    return tuple(get_row_indices(indices, NO_ROW)) if type(indices) in INDEX_SEQUENCE_TYPES else ()


@dataclass
class FetchConfig:
    """The loader settings that a fetcher needs. It references neither the loader nor its sampler."""

    dataset: Any
    collate_fn: Callable[[Any], BatchTree]
    worker_init_fn: Callable[[int], None] | None = None
    is_batched: bool = True
    drop_last: bool = False
    is_resumable: bool = False
    should_replace_failures: bool = False  # on_error="replace"
    fetch_threads: int = 1
    worker_readahead_bytes: int | None = None  # each worker's share of readahead_bytes
    replacement_indices: tuple[Index, ...] = ()  # the sampler's explicit index list, if it has one
    keep_on_host: FieldNames | None = None  # None unless the batch is delivered on a GPU
    uses_gpu: bool = False  # for delivery, or only for decoding
    # The states of the dataset's own generators, if every worker will start from the same states.
    generator_states: dict[str, bytes] = field(default_factory=dict)
    can_stack_in_arena: bool = False  # workers may intercept torch's stacking, whose self-test has passed
    cpu_count: int = 1  # this rank's share, for all its workers
    decode_cache: DecodeCache | None = None
    # An in-memory copy of the dataset's samples, which is read instead of starting workers.
    dataset_copy: VectorizedDataset | None = None

    @classmethod
    def from_loader(cls, loader: DataLoader[Any], options: LoaderOptions) -> Self:
        should_replace, budget_bytes = options.on_error == "replace", options.readahead_bytes
        cache = get_decode_cache(options.decode_cache_bytes)
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            is_batched=loader.batch_sampler is not None,
            drop_last=loader.drop_last,
            is_resumable=getattr(loader, "_is_resumable", False),
            should_replace_failures=should_replace,
            fetch_threads=options.fetch_threads or 1,
            worker_readahead_bytes=budget_bytes and budget_bytes // max(1, loader.num_workers),
            replacement_indices=_get_explicit_indices(loader) if should_replace else (),
            keep_on_host=options.keep_on_host if options.has_cuda_device else None,
            uses_gpu=options.uses_gpu,
            decode_cache=cache if isinstance(cache, DecodeCache) else None,
        )

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)
