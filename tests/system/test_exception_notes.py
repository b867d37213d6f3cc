"""An exception reaches the script as it was raised, with its context in a note."""

import pytest

from fastload import FastDataLoader
from fastload.system.exception_notes import format_error
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.oracle import assert_same_run


@pytest.mark.parametrize("fetch_threads", [1, 2])
@pytest.mark.parametrize("error_type", [ValueError, KeyError, OSError])
def test_args_and_message_match_torch(error_type, fetch_threads):
    def raise_error(index):
        raise error_type(f"images/{index}.jpg")

    def script(Loader):
        with pytest.raises(error_type) as caught:
            list(Loader(CallableDataset(raise_error), batch_size=2))
        return caught.value.args, str(caught.value)

    assert_same_run(script, fetch_threads=fetch_threads)


def test_reused_exception_has_one_index_note():
    error = ValueError("unreadable")
    error.add_note("from the dataset")

    def raise_error(index):
        raise error

    iterator = iter(FastDataLoader(CallableDataset(raise_error)))
    for index in range(3):
        with pytest.raises(ValueError, match="unreadable"):
            next(iterator)
        assert format_error(error) == f"unreadable (from the dataset) (while fetching dataset index {index})"
