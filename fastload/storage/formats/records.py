"""The interface of a record store, common to all storage formats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

CODEC_ORIGINAL, CODEC_TILED_JPEG, CODEC_SAMPLE = 0, 1, 2


class StoredRecord(NamedTuple):
    """Holds one stored sample, not yet decoded."""

    data: bytes | np.ndarray  # an image file, (H, W, C) pixels, or an encoded sample
    label: Any
    codec: int = CODEC_ORIGINAL


class RecordStore:
    """Reads records by index. It is read-only, thread-safe and fork-safe, and is pickled as its path."""

    path: str
    identity: object  # equal for two stores only if they hold the same records
    is_native_format = False
    is_labeled = True  # each sample is a pair of an image and a label

    def __len__(self) -> int:
        raise NotImplementedError

    def read_record(self, index: int) -> StoredRecord:
        raise NotImplementedError

    def get_labels(self) -> list[Any]:
        return [self.read_record(index).label for index in range(len(self))]

    def get_class_to_idx(self) -> dict[str, int]:
        return {str(label): label for label in sorted({x for x in self.get_labels() if type(x) is int})}

    def get_sample_name(self, index: int) -> str:
        """Returns the sample's original relative path, or a name generated from `index`."""
        return f"{index:09}"

    def get_stored_order(self) -> np.ndarray | None:
        return None

    def get_byte_ranges(self, index: int) -> Sequence[tuple[str, int, int]]:
        return []

    def get_unindexed_file_path(self) -> str | None:
        """Returns the path of the records' file if their offsets are unknown, otherwise None."""
        return None

    def get_summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def verify_metadata(self) -> None:
        """Verifies everything except the records, and raises ValueError if it is damaged."""

    def __reduce__(self) -> Any:
        location, *other_args = self._get_init_args()
        return _reopen_store, (type(self), location, self.identity, *other_args)

    def _get_init_args(self) -> tuple[Any, ...]:
        """Returns the constructor arguments that reopen this store."""
        return (self.path,)


def _reopen_store(store_cls: Any, path: Any, identity: object, *args: Any) -> RecordStore:
    store: RecordStore = store_cls(path, *args)
    if store.identity != identity:
        raise ValueError(f"{path} has been rewritten since this dataset was opened")
    return store
