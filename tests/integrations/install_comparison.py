"""Compares a library's loader with and without `install()`."""

from pathlib import Path

import fastload
from tests.helpers.oracle import assert_same, get_rng_states, seed_all
from tests.integrations.iterator_checks import count_fastload_batches

EPOCH_COUNT = 3


def assert_same_under_install(create_loader, describe_batch, is_supported=True):
    """Returns the epochs and the loader of the `install()` run. `describe_batch` gives comparable values."""
    runs, loaders = [], []
    for set_patch_state in (fastload.install, fastload.uninstall):
        set_patch_state()
        try:
            seed_all(0)
            loaders.append(create_loader())
            runs.append(
                [
                    ([describe_batch(batch) for batch in loaders[-1]], get_rng_states())
                    for _ in range(EPOCH_COUNT)
                ]
            )
        finally:
            fastload.uninstall()
    assert_same(*runs)
    assert [bool(count_fastload_batches(loader)) for loader in loaders] == [is_supported, False]
    return [batches for batches, _ in runs[0]], loaders[0]


class SharedFileCountingCollate:
    """Returns the collated batch, and the number of torch's /dev/shm files that collation mapped."""

    def __init__(self, collate_fn):
        self.collate_fn = collate_fn

    def __call__(self, samples):
        before = self._count_mapped_files()
        return self.collate_fn(samples), self._count_mapped_files() - before

    @staticmethod
    def _count_mapped_files():
        return Path("/proc/self/maps").read_text().count("/dev/shm/torch_")
