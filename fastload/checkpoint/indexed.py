"""Resumes the known sampler types, whose order is a pure function of a few integers."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from fastload.checkpoint import reshard
from fastload.checkpoint.base import (
    AnyDataLoader,
    BaseCheckpointer,
    count_samples,
    create_epoch_seeds,
    get_inner_sampler,
    get_rank_and_world_size,
)
from fastload.checkpoint.reshard import EpochSegment, ShuffleSpec, ShuffleType
from fastload.checkpoint.state import (
    EpochShape,
    ResumePosition,
    compute_order_key,
    create_mismatch_error,
    decode_state,
    encode_state,
    has_matching_contents,
    has_matching_settings,
)
from fastload.iterator.epoch_order import (
    EpochOrder,
    ProgressListener,
    create_epoch_order,
    is_block_shuffle_enabled,
)
from fastload.options import LoaderOptions
from fastload.samplers import dataset_layout
from fastload.samplers.block_shuffle import BlockShuffleSampler
from fastload.samplers.cloning import INDEX_SEQUENCE_TYPES, RANDOM_SAMPLER_TYPES, generate_seed
from fastload.samplers.lookahead import SamplerSuffix
from fastload.samplers.permutation import derive_seed
from fastload.samplers.replay.digest import compute_digest
from fastload.samplers.wrappers import get_index_sampler, unwrap_torch_batch_sampler
from fastload.workers.protocol import TaskResult

_EPOCH_SEEDED_SAMPLER_TYPES = (data.DistributedSampler, BlockShuffleSampler)
KNOWN_SAMPLER_TYPES = (
    *INDEX_SEQUENCE_TYPES,
    *RANDOM_SAMPLER_TYPES,
    *_EPOCH_SEEDED_SAMPLER_TYPES,
    data.SequentialSampler,
)


class IndexedCheckpointer(BaseCheckpointer):
    """Stores the position as a batch count.

    The state is identical on every rank, and can be loaded with a different world size or batch size.
    """

    def create_initial_seed(self, loader: AnyDataLoader) -> int:
        sampler = get_inner_sampler(loader)
        # All ranks need the same seed, and their global RNGs may differ.
        if isinstance(sampler, _EPOCH_SEEDED_SAMPLER_TYPES):
            return derive_seed(sampler.seed)
        return generate_seed(getattr(sampler, "generator", None) or loader.generator)

    def save_state(self, loader: AnyDataLoader, position: ResumePosition) -> dict[str, Any]:
        shape = _get_epoch_shape(loader)
        order = compute_order_key(shape.order, position.contents_digest if position.is_mid_epoch else None)
        return encode_state(position, shape._replace(batches=_count_batches(loader, position), order=order))

    def load_state(
        self, loader: AnyDataLoader, state: Mapping[str, Any], current_position: ResumePosition
    ) -> ResumePosition:
        position, saved = decode_state(state)
        if position.is_mid_epoch:
            _adapt_position(loader, position, saved)
        if isinstance(sampler := get_inner_sampler(loader), _EPOCH_SEEDED_SAMPLER_TYPES):
            sampler.set_epoch(position.epoch)  # after a rollback, its epoch may be later
        return position

    def create_epoch_order(self, loader: AnyDataLoader, position: ResumePosition) -> EpochOrder:
        sampler = get_inner_sampler(loader)
        if not position.is_mid_epoch:
            position.epoch = max(position.epoch, getattr(sampler, "epoch", 0))
        order, shuffle = _create_full_epoch_order(loader, position, sampler)
        if position.remaining_indices is None:
            position.shuffle, position.contents_digest = shuffle, _compute_contents_digest(loader, shuffle)
        else:
            order = order._replace(sampler=_wrap_in_batch_sampler(loader, position.remaining_indices))
        group_rank, _ = get_rank_and_world_size() or (0, 1)
        generator, seeds = create_epoch_seeds(loader, position, getattr(sampler, "rank", group_rank))
        remaining_sampler = SamplerSuffix(order.sampler, position.batch)
        listener = _BatchCountListener(position, _count_batches(loader, position))
        return order._replace(
            sampler=remaining_sampler, generator=generator, batch_seeds=seeds, listener=listener
        )


class _BatchCountListener(ProgressListener):
    """Advances `position` by one batch per result, and ends its epoch after `batch_count` batches."""

    def __init__(self, position: ResumePosition, batch_count: int) -> None:
        self._position, self._batch_count = position, batch_count

    def record_result(self, result: TaskResult) -> None:
        self._position.batch, self._position.is_loaded = self._position.batch + 1, False
        if self._position.batch == self._batch_count:
            self._position.end_epoch()


def count_remaining_batches(loader: AnyDataLoader, position: ResumePosition) -> int:
    return _count_batches(loader, position) - position.batch


def _compute_settings_hash(loader: AnyDataLoader, sampler: Any) -> int:
    options = LoaderOptions.from_loader(loader)
    names = ("seed", "shuffle", "block_size", "window", "replacement")
    budget_bytes = is_block_shuffle_enabled(loader.dataset, options) and options.readahead_bytes
    return derive_seed(
        type(sampler).__name__, *(getattr(sampler, name, None) for name in names), budget_bytes
    )


def _can_have_rank_local_data(loader: AnyDataLoader) -> bool:
    """Returns whether ranks may have different data or indices while loading one rank's state."""
    return (get_rank_and_world_size() or (0, 1))[1] > getattr(get_inner_sampler(loader), "num_replicas", 1)


def _compute_contents_digest(loader: AnyDataLoader, shuffle: ShuffleSpec) -> int | None:
    """Returns a digest of the index and weight arrays that determine the order, or None if none do."""
    if _can_have_rank_local_data(loader):
        return None
    sampler, is_sampler_defined = (
        get_inner_sampler(loader),
        shuffle.shuffle_type == ShuffleType.SAMPLER_DEFINED,
    )
    arrays: list[Any] = [*dataset_layout.get_subset_indices(loader.dataset)]
    if shuffle.shuffle_type == ShuffleType.BLOCKS or (
        is_sampler_defined and is_block_shuffle_enabled(loader.dataset, LoaderOptions.from_loader(loader))
    ):
        arrays.append(dataset_layout.get_stored_order(loader.dataset))
    if type(sampler) in INDEX_SEQUENCE_TYPES:
        arrays.append(sampler)
    arrays += [
        getattr(sampler, name)
        for name in ("indices", "weights")
        if type(sampler) in RANDOM_SAMPLER_TYPES and hasattr(sampler, name)
    ]
    return compute_digest(arrays) if arrays else None


def _get_epoch_shape(loader: AnyDataLoader) -> EpochShape:
    sampler = get_inner_sampler(loader)
    return EpochShape(
        samples=count_samples(loader),
        batches=len(loader),
        batch_size=getattr(get_index_sampler(loader), "batch_size", 0),
        ranks=getattr(sampler, "num_replicas", 1),
        order=_compute_settings_hash(loader, sampler),
    )


def _wrap_in_batch_sampler(loader: AnyDataLoader, sampler: Any, batch_size: int | None = None) -> Any:
    if type(index_sampler := get_index_sampler(loader)) is not data.BatchSampler:
        return sampler
    return data.BatchSampler(sampler, batch_size or index_sampler.batch_size, index_sampler.drop_last)


def _count_batches(loader: AnyDataLoader, position: ResumePosition) -> int:
    return len(
        loader
        if position.remaining_indices is None
        else _wrap_in_batch_sampler(loader, position.remaining_indices)
    )


def _create_full_epoch_order(
    loader: AnyDataLoader, position: ResumePosition, sampler: Any, batch_size: int | None = None
) -> tuple[EpochOrder, ShuffleSpec]:
    if isinstance(sampler, _EPOCH_SEEDED_SAMPLER_TYPES):
        sampler = copy.copy(sampler)
        sampler.set_epoch(position.epoch)
    elif isinstance(sampler, RANDOM_SAMPLER_TYPES):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(derive_seed(position.seed, position.epoch))
    order = create_epoch_order(
        loader, _wrap_in_batch_sampler(loader, sampler, batch_size), LoaderOptions.from_loader(loader)
    )
    return order, reshard.describe_shuffle(
        sampler, unwrap_torch_batch_sampler(order.sampler), count_samples(loader)
    )


def _iter_candidate_samplers(loader: AnyDataLoader, world_size: int) -> Iterator[Any]:
    """Yields the samplers that a run with `world_size` may have used, to match a saved settings hash."""
    sampler, dataset = get_inner_sampler(loader), loader.dataset
    if world_size == getattr(sampler, "num_replicas", 1):
        yield sampler
        return
    shared_settings = {
        name: getattr(sampler, name) for name in ("seed", "drop_last") if hasattr(sampler, name)
    }
    if isinstance(sampler, BlockShuffleSampler):
        for settings in (
            {**shared_settings, "block_size": sampler.block_size, "window": sampler.window},
            shared_settings,
        ):
            yield BlockShuffleSampler(dataset, num_replicas=world_size, rank=0, **settings)
    is_shuffled = getattr(sampler, "shuffle", type(sampler) is data.RandomSampler)
    yield data.DistributedSampler(dataset, world_size, 0, is_shuffled, **shared_settings)
    if world_size == 1:
        yield (data.RandomSampler if is_shuffled else data.SequentialSampler)(dataset)  # type: ignore[arg-type]


def _adapt_position(loader: AnyDataLoader, position: ResumePosition, saved_shape: EpochShape) -> None:
    """Validates a mid-epoch `position` against `loader`, and updates it in place.

    Starts a new EpochSegment if the world size or batch size differs from `saved_shape`.
    """
    shape = _get_epoch_shape(loader)
    _, shuffle = _create_full_epoch_order(loader, position, get_inner_sampler(loader))
    if has_matching_settings(saved_shape.order, shape.order):
        shape = shape._replace(order=saved_shape.order)
    segment = EpochSegment(saved_shape.ranks, max(1, saved_shape.batch_size), position.batch)
    is_reshaped = (saved_shape.ranks, saved_shape.batch_size) != (shape.ranks, shape.batch_size)
    required_matches = {
        "samples": True,
        "ranks": ShuffleType.SAMPLER_DEFINED
        in (shuffle.shuffle_type, (position.shuffle or shuffle).shuffle_type),
        "order": saved_shape.ranks == shape.ranks,  # another world size may use another sampler
        "batch_size": type(loader.batch_sampler) in INDEX_SEQUENCE_TYPES
        or (shuffle.shuffle_type == ShuffleType.SAMPLER_DEFINED and not saved_shape.batch_size),
        "batches": not position.segments and not is_reshaped,
    }
    for name, is_required in required_matches.items():
        if is_required and getattr(saved_shape, name) != getattr(shape, name):
            raise create_mismatch_error(name, getattr(saved_shape, name), getattr(shape, name))
    if position.shuffle is None:
        # `migrate_state` cannot supply a missing shuffle: it depends on the loader, and a partial load by
        # torch.distributed.checkpoint leaves it missing in a state of the current version too.
        samplers = _iter_candidate_samplers(loader, saved_shape.ranks)
        matching_samplers = (
            candidate
            for candidate in samplers
            if has_matching_settings(saved_shape.order, _compute_settings_hash(loader, candidate))
        )
        if (sampler := next(matching_samplers, None)) is None:
            raise create_mismatch_error("order", saved_shape.order, shape.order)
        position.shuffle = _create_full_epoch_order(loader, position, sampler, segment.batch_size)[1]
    position.contents_digest = _compute_contents_digest(loader, position.shuffle)
    if not (
        _can_have_rank_local_data(loader)
        or has_matching_contents(saved_shape.order, position.contents_digest)
    ):
        raise ValueError(
            "This loader cannot resume in mid-epoch, since its data is stored in another order, or a Subset "
            "or the sampler has other indices or weights than in the saved run. Resuming would repeat some "
            "samples and skip others. Use the same data and indices, or a state saved between epochs."
        )
    if position.batch and (is_reshaped or (not position.segments and position.shuffle != shuffle)):
        position.segments, position.batch = (*position.segments, segment), 0
    if position.segments:
        position.remaining_indices = _compute_remaining_indices(
            loader, position, position.shuffle, shape.ranks
        )
        if position.batch >= _count_batches(loader, position):  # too few samples remain for a full batch
            position.end_epoch()


def _compute_remaining_indices(
    loader: AnyDataLoader, position: ResumePosition, shuffle: ShuffleSpec, world_size: int
) -> list[Any]:
    if shuffle.shuffle_type == ShuffleType.SAMPLER_DEFINED:
        order, _ = _create_full_epoch_order(
            loader, position, get_inner_sampler(loader), position.segments[0].batch_size
        )
        consumed_count = sum(segment.batch_count * segment.batch_size for segment in position.segments)
        return list(SamplerSuffix(unwrap_torch_batch_sampler(order.sampler), consumed_count))
    shards = reshard.reshard_remaining_indices(position.segments, shuffle, loader.dataset, world_size)
    return shards[getattr(get_inner_sampler(loader), "rank", 0)].tolist()  # type: ignore[no-any-return]
