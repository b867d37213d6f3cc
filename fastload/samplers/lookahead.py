"""Predicts an epoch's index order by iterating a clone of the sampler."""

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, SubsetRandomSampler

from fastload.samplers.block_order import BlockOrder, IndexChunk, InterleavedBlockOrder
from fastload.samplers.cloning import INDEX_SEQUENCE_TYPES, clone_batch_sampler, clone_sampler

_CHUNK_SAMPLES = 4096
_LIST_ITERATOR_TYPE: type = type(iter([]))


class IndexPrediction(NamedTuple):
    """The indices that a sampler is about to yield, in chunks."""

    chunks: Iterator[IndexChunk]
    max_displacement: int  # the maximum distance between a sample's position and its read position
    # Call this with the real iterator, after its first `next()`.
    reuse_index_list: Callable[[Any], None] = lambda _: None


class BlockOrderProvider:
    """Interface of a sampler whose next epoch is a BlockOrder."""

    def peek_order(self) -> BlockOrder | InterleavedBlockOrder:
        """Returns the order that iterating now would yield, without consuming random numbers."""
        raise NotImplementedError


class SamplerSuffix:
    """Yields the items of `sampler` after the first `skip_count`."""

    def __init__(self, sampler: Any, skip_count: int) -> None:
        self.sampler, self.skip_count = sampler, skip_count

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.sampler, self.skip_count, None)

    def __len__(self) -> int:
        return len(self.sampler)


def _split_into_chunks(indices: Iterable[Any]) -> Iterator[IndexChunk]:
    iterator, offset = iter(indices), 0
    while (chunk := np.fromiter(itertools.islice(iterator, _CHUNK_SAMPLES), np.int64)).size:
        yield IndexChunk(chunk, np.arange(offset, offset + len(chunk)))
        offset += len(chunk)


def _skip_samples(chunks: Iterator[IndexChunk], count: int) -> Iterator[IndexChunk]:
    remaining_count = count
    for indices, read_positions in chunks:
        yield IndexChunk(indices[remaining_count:], read_positions[remaining_count:] - count)
        remaining_count = max(0, remaining_count - len(indices))


def _find_iterated_lists(iterator: Any, depth: int = 8) -> Iterator[list[Any]]:
    """Yields the lists that a chain of suspended generators is iterating over."""
    if type(iterator) is _LIST_ITERATOR_TYPE:
        yield from (referent for referent in gc.get_referents(iterator) if type(referent) is list)
    elif depth and isinstance(iterator, GeneratorType | enumerate | itertools.islice):
        for inner in {id(referent): referent for referent in gc.get_referents(iterator)}.values():
            yield from _find_iterated_lists(inner, depth - 1)


class _LookaheadSampler:
    """Yields a sampler's order from the real sampler's index list if it is found, and otherwise from `clone`.

    torch's samplers build a list of the whole epoch, which can take seconds and hundreds of MB.
    """

    def __init__(self, clone: Any) -> None:
        self._clone = clone
        self._order: Iterable[Any] = clone

    def reuse_index_list(self, iterator: Any) -> None:
        index_lists = list(_find_iterated_lists(iterator))
        if (
            index_lists
            and all(index_list is index_lists[0] for index_list in index_lists)
            and len(index_lists[0]) == len(self._clone)
        ):
            is_subset = type(self._clone) is SubsetRandomSampler  # its list holds offsets into `indices`
            self._order = (
                map(self._clone.indices.__getitem__, index_lists[0]) if is_subset else index_lists[0]
            )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)


def predict_indices(sampler: Any, is_batched: bool) -> IndexPrediction | None:
    """Returns a lazily computed prediction of the order of `sampler`, or None if its type is unknown.

    Call it immediately before the sampler's first index is requested.
    """
    sampler, skip_count = (
        (sampler.sampler, sampler.skip_count) if type(sampler) is SamplerSuffix else (sampler, 0)
    )
    if is_batched and type(sampler) is BatchSampler:
        sampler, skip_count, is_batched = sampler.sampler, skip_count * sampler.batch_size, False
    lookahead_samplers: list[_LookaheadSampler] = []

    def create_lookahead_sampler(inner: Any) -> Any:
        if isinstance(inner, BlockOrderProvider):
            return inner.peek_order()
        if (clone := clone_sampler(inner)) is None or type(clone) in INDEX_SEQUENCE_TYPES:
            return clone
        lookahead_samplers.append(_LookaheadSampler(clone))
        return lookahead_samplers[0]

    clone = (
        clone_batch_sampler(sampler, create_lookahead_sampler)
        if is_batched
        else create_lookahead_sampler(sampler)
    )
    if clone is None:
        return None
    if isinstance(clone, BlockOrder):
        return IndexPrediction(_skip_samples(clone.iter_chunks(), skip_count), clone.max_displacement)
    suffix = SamplerSuffix(clone, skip_count)
    chunks = _split_into_chunks(itertools.chain.from_iterable(suffix) if is_batched else suffix)
    return (
        IndexPrediction(chunks, 0, lookahead_samplers[0].reuse_index_list)
        if lookahead_samplers
        else IndexPrediction(chunks, 0)
    )
