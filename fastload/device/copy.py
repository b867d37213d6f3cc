"""Moves the leaves of a batch to a device: tensors, and other objects with a `to` method."""

import contextlib
import copy

import torch

from fastload.device.deferred_field import DeferredField
from fastload.system import batch_tree
from fastload.system.batch_tree import BatchTree, FieldNames


def is_movable(value: object) -> bool:
    return type(value) is DeferredField or callable(getattr(type(value), "to", None))


def move_to_device(value: BatchTree, device: torch.device, non_blocking: bool) -> BatchTree:
    """Calls `value.to(device)`, which may not accept `non_blocking`, and may modify `value` in place."""
    if not isinstance(value, torch.Tensor | tuple):
        with contextlib.suppress(TypeError):
            value = copy.copy(value)  # the dataset may keep the original
    try:
        moved = value.to(device, non_blocking=True) if non_blocking else value.to(device)
    except TypeError as error:
        if not non_blocking or "non_blocking" not in str(error):
            raise
        moved = value.to(device)
    return value if moved is None else moved


def validate_keep_on_host(batch: BatchTree, keep_on_host: FieldNames) -> None:
    """Raises ValueError if `keep_on_host` names a field that `batch` does not have."""
    keys = [key for key, _ in batch_tree.get_children(batch)] if keep_on_host else []
    if unknown_names := set(keep_on_host).difference(
        *(batch_tree.get_key_aliases(batch, key) for key in keys)
    ):
        raise ValueError(
            f"keep_on_host names {sorted(unknown_names, key=str)}, but the batch is a {type(batch).__name__} "
            f"with the fields {keys}"
        )


def move_batch(batch: BatchTree, device: torch.device, keep_on_host: FieldNames) -> BatchTree:
    """Copies `batch` to `device` synchronously, except the fields in `keep_on_host`."""
    validate_keep_on_host(batch, keep_on_host)
    return batch_tree.map_leaves(
        batch, lambda leaf: move_to_device(leaf, device, False), is_movable, keep_on_host
    )
