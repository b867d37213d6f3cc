"""BlockOrder shards the samples equally, bounds their displacement, and is stable across releases."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastload.samplers import block_order
from fastload.samplers.block_order import BlockOrder
from fastload.samplers.permutation import permute_indices
from tests.helpers.oracle import limit_examples


@limit_examples(300)
@given(st.integers(0, 400), st.integers(1, 60), st.integers(1, 500), st.integers(1, 9), st.booleans())
def test_ranks_get_equal_shards_that_cover_the_dataset(
    sample_count, block_size, window, world_size, drop_last
):
    orders = [
        BlockOrder(sample_count, block_size, window, 3, rank, world_size, drop_last)
        for rank in range(world_size)
    ]
    shards = [list(order) for order in orders]
    assert {len(shard) for shard in shards} == {len(orders[0])}
    indices = list(itertools.chain(*shards))
    assert set(indices) <= set(range(sample_count))
    assert len(set(indices)) == (sample_count // world_size * world_size if drop_last else sample_count)
    assert len(indices) < sample_count + world_size


@limit_examples(100)
@given(st.integers(1, 3000), st.integers(1, 9), st.integers(1, 3000))
def test_order_is_independent_of_chunk_size_and_within_max_displacement(sample_count, block_size, window):
    order = BlockOrder(sample_count, block_size, window, 1)
    expected_indices, default_chunk_samples = list(order), block_order._MIN_CHUNK_SAMPLES
    block_order._MIN_CHUNK_SAMPLES = 7
    try:
        assert list(order) == expected_indices
        read_positions = np.concatenate([chunk.read_positions for chunk in order.iter_chunks()])
    finally:
        block_order._MIN_CHUNK_SAMPLES = default_chunk_samples
    assert np.abs(read_positions - np.arange(sample_count)).max() <= order.max_displacement


def test_the_order_is_the_same_in_every_release():
    assert list(BlockOrder(14, 3, 6, 0)) == [11, 9, 10, 5, 2, 1, 0, 4, 3, 12, 13, 8, 6, 7]


def test_blocks_are_split_only_at_shard_boundaries():
    blocks_by_rank = [{index // 10 for index in BlockOrder(10_000, 10, 200, 5, rank, 4)} for rank in range(4)]
    assert sum(map(len, blocks_by_rank)) == 1000


def test_block_is_consumed_within_one_window():
    position = np.argsort(list(BlockOrder(50_000, 20, 2000, 2))).reshape(-1, 20)
    assert np.ptp(position, axis=1).max() < 2400


def test_permutations_are_approximately_uniform():
    permutations = [tuple(permute_indices(np.arange(3), 3, seed)) for seed in range(900)]
    assert all(110 < permutations.count(order) < 190 for order in itertools.permutations(range(3)))


def test_large_order_is_computed_lazily():
    first_indices = list(itertools.islice(BlockOrder(10**13, 64, 65536, 0, 7, 1024), 1000))
    assert len(set(first_indices)) == 1000
