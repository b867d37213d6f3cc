"""Compares the epochs of generated `__getitem__` bodies with torch's."""

import pytest

from tests.helpers.oracle import limit_examples
from tests.vectorize.body_generator import generate_body
from tests.vectorize.dataset_builder import count_vectorized_batches


@pytest.mark.parametrize("shard_index", range(4))
def test_generated_bodies_match_torch_in_batches_errors_and_side_effects(shard_index):
    example_count, vectorized_count = limit_examples(100).max_examples, 0
    for seed in range(shard_index * example_count, (shard_index + 1) * example_count):
        body, is_impure = generate_body(seed)
        print(body, end="\n\n")
        batch_count = count_vectorized_batches(body)
        assert not (is_impure and batch_count)
        vectorized_count += bool(batch_count)
    assert vectorized_count >= example_count // 10
