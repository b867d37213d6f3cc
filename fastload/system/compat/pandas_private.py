"""All uses of private pandas APIs. This module does not import pandas."""

from typing import Any


def get_blocks(table: Any) -> list[tuple[Any, list[int]]]:
    """Returns the arrays that back a DataFrame or Series, each with the positions of its columns."""
    if table.ndim == 1:
        return [(table._mgr.blocks[0].values, [0])]
    return [(block.values, block.mgr_locs.as_array.tolist()) for block in table._mgr.blocks]


def get_internal_objects(table: Any) -> list[object]:
    """Returns internals of `table`. Any edit but an in-place array write replaces at least one of them."""
    manager = table._mgr
    return [*manager.axes, *manager.blocks, *(block.values for block in manager.blocks)]
