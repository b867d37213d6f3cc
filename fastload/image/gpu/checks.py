"""Compares rows that the GPU computed from real files with the library's result, before delivery."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastload.image.ops.base import ImageOperation
from fastload.image.pixels import open_jpeg, to_pixels
from fastload.image.tensor_plan import as_uint_array
from fastload.verification.verifier import FastPathVerifier, get_verifier

OperationKey = tuple[str, Hashable]  # an operation's name and variant

DECODE_OPERATION_KEY: OperationKey = ("decoding", None)  # every row uses it


def get_operation_key(operation: ImageOperation) -> OperationKey:
    return operation.name, operation.get_variant_key()


def get_gpu_verifier(key: OperationKey) -> FastPathVerifier:
    """Returns the verifier of one operation's kernel. It always has a probation, since CI has no GPU."""
    return get_verifier(f"gpu_decode's {key[0]}", ("PIL", "torch"), key[1], needs_probation=True)


def compute_reference_pixels(jpeg: bytes, operations: Sequence[ImageOperation]) -> np.ndarray:
    """Returns the (C, H, W) pixels that Pillow and torch give for a file and its operations."""
    image = open_jpeg(jpeg)
    for operation in operations:
        image = operation.run_pillow(image)
    return to_pixels(image)


class CheckedRow(NamedTuple):
    """One row of a field that the GPU computed, selected for verification."""

    jpeg_index: int
    actual: torch.Tensor  # an asynchronous copy to the host, which completes before that of the error flags
    compute_expected: Callable[[], np.ndarray]  # returns the library's result as unsigned integers


def verify_rows(
    rows_by_verifier: Mapping[FastPathVerifier, Sequence[CheckedRow]], error_flags: np.ndarray
) -> bool:
    """Returns whether each verifier's rows match, skipping the JPEGs that `error_flags` marks as corrupt."""

    def check_rows(verifier: FastPathVerifier, rows: list[CheckedRow]) -> bool:
        return verifier.check_result(
            lambda: [as_uint_array(row.actual) for row in rows],
            lambda: [row.compute_expected() for row in rows],
            use_count=len(rows),
        )

    return all(
        check_rows(verifier, [row for row in rows if not error_flags[row.jpeg_index]])
        for verifier, rows in rows_by_verifier.items()
    )
