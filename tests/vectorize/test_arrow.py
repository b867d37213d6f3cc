"""Batches of a Hugging Face Dataset are read directly from its Arrow buffers."""

import datasets
import numpy as np
import pytest

from tests.vectorize.dataset_builder import ROW_COUNT, count_vectorized_batches

pytestmark = pytest.mark.timeout(120)


def create_dataset(**extra_columns):
    rng = np.random.default_rng(0)
    columns = {
        "ids": rng.integers(0, 99, (ROW_COUNT, 5), np.int32),
        "grid": rng.random((ROW_COUNT, 2, 3)).tolist(),
        "flag": rng.random(ROW_COUNT) > 0.5,
        "score": rng.random(ROW_COUNT, np.float32),
    }
    return datasets.Dataset.from_dict(columns | extra_columns)


@pytest.mark.parametrize("format_type", ["torch", "numpy", None])
@pytest.mark.parametrize(
    "prepare_dataset",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.shuffle(seed=1),
        lambda dataset: datasets.concatenate_datasets(
            [dataset.select(range(100, ROW_COUNT)), dataset.select(range(100))]
        ),
        lambda dataset: dataset.cast_column("ids", datasets.List(datasets.Value("int8"), length=5)),
    ],
)
def test_each_format_is_vectorized_after_shuffle_concatenation_or_cast(format_type, prepare_dataset):
    assert count_vectorized_batches(lambda: prepare_dataset(create_dataset()).with_format(format_type)) == 3


@pytest.mark.parametrize("num_workers", [0, 2])
def test_saved_dataset_with_strings_is_vectorized(tmp_path, num_workers):
    create_dataset(text=[f"row {index}" for index in range(ROW_COUNT)]).save_to_disk(tmp_path, num_shards=3)

    def load_dataset():
        return datasets.load_from_disk(tmp_path).with_format(
            "torch", ["ids", "flag"], output_all_columns=True
        )

    assert count_vectorized_batches(load_dataset, num_workers=num_workers) == 3


@pytest.mark.parametrize("format_type", ["torch", "numpy", None])
def test_formatted_columns_precede_unformatted_columns(format_type):
    assert (
        count_vectorized_batches(
            lambda: create_dataset().with_format(format_type, ["score", "grid"], output_all_columns=True)
        )
        == 3
    )


@pytest.mark.parametrize("irregular_value", [None, [1], [1, None], []])
def test_missing_or_ragged_value_falls_back(irregular_value):
    assert (
        count_vectorized_batches(
            lambda: create_dataset(
                irregular_value=[[1, 2]] * (ROW_COUNT - 1) + [irregular_value]
            ).with_format("torch")
        )
        < 3
    )


def test_transform_disables_vectorization():
    assert not count_vectorized_batches(
        lambda: create_dataset().with_transform(lambda batch: {"ids": np.array(batch["ids"]) + 1})
    )


def test_format_can_change_between_batches():
    assert count_vectorized_batches(
        lambda: create_dataset().with_format("torch"), lambda dataset: dataset.set_format("numpy", ["ids"])
    )


@pytest.mark.parametrize("format_type", ["torch", "numpy", None])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float32", "float64"])
def test_each_dtype_and_nesting_depth_is_vectorized(format_type, shape, dtype):
    feature = datasets.Value(dtype)
    for _ in shape:
        feature = datasets.List(feature)
    values = (np.random.default_rng(0).random((ROW_COUNT, *shape)) * 99 - 0.5).round(1).clip(0).astype(dtype)
    dataset = datasets.Dataset.from_dict({"x": values.tolist()}, datasets.Features(x=feature))
    assert count_vectorized_batches(lambda: dataset.with_format(format_type)) == 3


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_sliced_booleans_and_an_index_out_of_range_match_torch(is_shuffled):
    def build_dataset():
        masks = np.random.default_rng(0).random((ROW_COUNT, 11)) > 0.5
        dataset = create_dataset(mask=masks.tolist()).select(range(3, ROW_COUNT))
        return dataset.shuffle(seed=0, writer_batch_size=50) if is_shuffled else dataset

    assert count_vectorized_batches(build_dataset, shuffle=False, sampler=range(ROW_COUNT)) == 2
