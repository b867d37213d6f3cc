"""Selections from a DataFrame whose result depends on the version or the options of pandas."""

import numpy as np
import pandas as pd
import pytest

from tests.vectorize.dataset_builder import ROW_COUNT, compile_dataset, count_vectorized_batches

pytestmark = pytest.mark.timeout(120)
needs_python_scalars = pytest.mark.skipif(
    "python_scalars" not in dir(pd.options.future), reason="needs the option future.python_scalars"
)
SCALAR_EXPRESSIONS = [
    "self.frame.iloc[i, 0]",
    "self.frame.at[i, 'a'] * 0.1",
    "self.frame['a'][i], self.frame['c'].iloc[i]",
    "self.numbers.iloc[i]['a']",
    "self.frame.iloc[i]['a']",
    "self.frame['a'].values[i]",
    "torch.tensor(self.frame.loc[i, 'b'])",
]


@pytest.mark.parametrize(
    "selection", ["iloc[i, :2]", "iloc[i, 2:]", "iloc[i, [2, 3]]", "loc[i, 'c':]", "iloc[i].iloc[2:]"]
)
@pytest.mark.parametrize("conversion", ["to_numpy(copy=True)", "to_numpy(np.float64)", "to_numpy(np.int64)"])
def test_a_column_slice_of_a_mixed_frame_has_the_dtype_and_rounding_of_pandas(selection, conversion):
    """pandas 3.0 casts the whole row to its common dtype and then slices it. 3.1 slices first."""

    def build_dataset():
        dataset = compile_dataset(f"return self.frame.{selection}.{conversion}")
        integers = np.arange(ROW_COUNT) + (np.arange(ROW_COUNT) == 200) * (2**53 + 1)
        floats = dataset.floats[:ROW_COUNT]
        dataset.frame = pd.DataFrame({"a": floats[:, 0], "b": floats[:, 1], "c": integers, "d": -integers})
        return dataset

    assert count_vectorized_batches(build_dataset, shuffle=False)


@needs_python_scalars
@pytest.mark.parametrize("expression", SCALAR_EXPRESSIONS)
def test_cells_follow_the_python_scalars_option(expression):
    with pd.option_context("future.python_scalars", True):
        assert count_vectorized_batches(f"return {expression}") >= 2


@needs_python_scalars
def test_the_python_scalars_option_may_change_between_batches():
    def build_dataset():
        pd.set_option("future.python_scalars", False)
        return compile_dataset("return self.frame.iloc[i, 0]")

    with pd.option_context("future.python_scalars", False):
        assert count_vectorized_batches(build_dataset, lambda _: pd.set_option("future.python_scalars", True))


def count_batches_with_missing_row(expression, target_dtype, other_dtype, missing_index, **options):
    def build_dataset():
        dataset = compile_dataset(f"return {expression}")
        is_missing = np.arange(ROW_COUNT) == missing_index
        target = pd.Series(np.arange(ROW_COUNT) % 2).astype(target_dtype)
        other = pd.Series(np.arange(ROW_COUNT) % 2).astype(bool if target_dtype is bool else int)
        other = other.astype(other_dtype)
        dataset.frame = pd.DataFrame(
            {"target": target.mask(is_missing), "other": other}
            if target_dtype is float
            else {"target": target, "other": other.mask(is_missing)}
        )
        return dataset

    return count_vectorized_batches(build_dataset, shuffle=False, **options)


@pytest.mark.parametrize("missing_index", [0, 200])
@pytest.mark.parametrize(
    ("target_dtype", "other_dtype"),
    [(int, "category"), (bool, "category"), (int, "Int64"), (float, "Int64"), (float, "int64[pyarrow]")],
)
@pytest.mark.parametrize(
    "expression",
    ["self.frame.iloc[i]['target']", "float(self.frame.loc[i].target)", "self.frame.iloc[i, :].iloc[0]"],
)
def test_a_missing_value_changes_the_row_as_in_pandas(expression, target_dtype, other_dtype, missing_index):
    batch_count = count_batches_with_missing_row(expression, target_dtype, other_dtype, missing_index)
    assert batch_count == 2 or not missing_index


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_missing_value_changes_a_row_of_a_window_as_in_pandas(num_workers):
    expression = "self.frame.iloc[i // 2 : i // 2 + 2].iloc[0]['target']"
    assert count_batches_with_missing_row(expression, int, "category", 100, num_workers=num_workers) == 2


def test_a_cell_lookup_ignores_missing_values_in_other_columns():
    assert count_batches_with_missing_row("self.frame.loc[i, 'target']", int, "category", 200) == 3


def test_a_sparse_row_is_not_vectorized():
    assert not count_batches_with_missing_row("self.frame.iloc[i]['target']", float, "Sparse[int]", 200)
