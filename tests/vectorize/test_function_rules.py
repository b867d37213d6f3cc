"""A call is vectorized only if its rule models every argument."""

import pytest

from tests.vectorize.dataset_builder import count_vectorized_batches

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(
    "expression",
    [
        "self.numbers.iloc[i].to_numpy(np.float32, False, 0.0)",
        "self.numbers.iloc[i].to_numpy(np.float32, na_value=0.0)",
        "self.numbers.iloc[i : i + 2].to_numpy(None, True, -1.0)",
        "self.numbers.iloc[i].astype('Float64').values",
        "self.fortran[i : i + 2].astype(np.int64, 'K', 'same_value')",
        "self.fortran[i : i + 2].flatten('F')",
        "self.fortran[i : i + 2].flatten(b'K')",
        "np.reshape(self.fortran[i : i + 2], -1, b'A')",
        "self.floats[i], int('11', base=2)",
        "self.floats[i], len(list(self.fields.keys(1)))",
        "self.tensor[i].add(1, alpha=2)",
    ],
)
def test_an_argument_that_is_not_modeled_prevents_vectorization(expression):
    assert not count_vectorized_batches(f"return {expression}")


@pytest.mark.parametrize(
    "expression",
    [
        "self.numbers.iloc[i].to_numpy('f', True)",
        "self.doubles[i].astype('float32', copy=False)",
        "self.tensor[i].to('cpu', torch.float64).view(2, 3).squeeze(dim=0).flatten(0, 1)",
        "np.concatenate([self.floats[i], np.full(2, 1.5, np.float32)], 0)",
        "torch.cat([self.tensor[i], torch.zeros(2, dtype=torch.float32)], dim=0)",
        "np.roll(self.cube[i], 1, axis=0).transpose(2, 0, 1).copy()",
    ],
)
def test_modeled_arguments_are_vectorized(expression):
    assert count_vectorized_batches(f"return {expression}") >= 2
