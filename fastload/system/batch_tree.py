"""Traverses batches as trees of nested containers, with tensors and other values as leaves."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch

BatchTree: TypeAlias = Any  # any value that a dataset or a collate_fn returns
FieldNames = Collection[Hashable]  # identifies top-level fields by key, attribute name or position
ChildItems = list[tuple[Hashable, BatchTree]]

_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_PLAIN_CONTAINER_TYPES = (list, tuple, dict)
_TUPLE_METHODS = ("__init__", "__iter__", "__len__", "__getitem__")


def is_plain_container(node: BatchTree) -> bool:
    """Returns whether `node` is a list, tuple, dict or namedtuple whose construction runs no user code."""
    cls = type(node)
    if cls in _PLAIN_CONTAINER_TYPES or not issubclass(cls, tuple):
        return cls in _PLAIN_CONTAINER_TYPES
    is_namedtuple = cls.__bases__ == (tuple,) and hasattr(cls, "_fields")
    return is_namedtuple and vars(cls).keys().isdisjoint(_TUPLE_METHODS)


def get_children(node: BatchTree) -> ChildItems:
    """Returns the (position, key or attribute name, child) pairs of `node`, or [] for a non-container."""
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    is_dataclass = dataclasses.is_dataclass(node) and not isinstance(node, type)
    if is_dataclass or (hasattr(type(node), "pin_memory") and not isinstance(node, torch.Tensor)):
        state: Any = object.__getstate__(node)  # `__dict__`, or a tuple of `__dict__` and the slots
        parts = state if type(state) is tuple else [state]
        return [item for part in parts for item in (part or {}).items()]
    return []


def get_key_aliases(node: BatchTree, key: Hashable) -> set[Hashable]:
    """Returns all identifiers of the child at `key`, including a negative index and a namedtuple field."""
    if isinstance(node, list | tuple) and isinstance(key, int):
        return {key, key - len(node), *getattr(node, "_fields", ())[key : key + 1]}
    return {key}


def _rebuild_container(node: BatchTree, items: ChildItems) -> BatchTree:
    if isinstance(node, tuple):
        values = [value for _, value in items]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        try:
            return type(node)(dict(items))  # type: ignore[call-arg]
        except TypeError:
            return dict(items)
    clone = copy.copy(node)  # the dataset may return the same object again, so it must not be mutated
    assign: Any = operator.setitem if isinstance(clone, list | MutableMapping) else object.__setattr__
    for key, value in items:
        assign(clone, key, value)
    return clone


def is_default_leaf(node: BatchTree) -> bool:
    return not is_plain_container(node)


def map_leaves(
    tree: BatchTree,
    map_fn: Callable[[BatchTree], BatchTree],
    is_leaf: Callable[[BatchTree], bool] = is_default_leaf,
    skipped_fields: FieldNames = (),
    map_skipped_fn: Callable[[BatchTree], BatchTree] | None = None,
    _ancestor_ids: tuple[int, ...] = (),
) -> BatchTree:
    """Returns `tree` with each leaf replaced by `map_fn(leaf)`. Unchanged containers are not rebuilt.

    The top-level fields in `skipped_fields` are passed to `map_skipped_fn` instead, or left unchanged if that
    is None.
    """
    if type(tree) in _SCALAR_TYPES or id(tree) in _ancestor_ids:
        return tree
    if not skipped_fields and is_leaf(tree):
        return map_fn(tree)
    items, is_changed, ancestors = [], False, (*_ancestor_ids, id(tree))
    for key, child in get_children(tree):
        if skipped_fields and not get_key_aliases(tree, key).isdisjoint(skipped_fields):
            mapped_child = map_skipped_fn(child) if map_skipped_fn else child
        else:
            mapped_child = map_leaves(child, map_fn, is_leaf, _ancestor_ids=ancestors)
        items.append((key, mapped_child))
        is_changed = is_changed or mapped_child is not child
    return _rebuild_container(tree, items) if is_changed else tree


def get_leaves(
    tree: BatchTree, is_leaf: Callable[[BatchTree], bool] = is_default_leaf, skipped_fields: FieldNames = ()
) -> list[BatchTree]:
    """Returns the leaves of `tree` in the order in which `map_leaves` visits them."""
    leaves = []

    def collect_leaf(leaf: BatchTree) -> BatchTree:
        leaves.append(leaf)
        return leaf

    map_leaves(tree, collect_leaf, is_leaf, skipped_fields)
    return leaves


def zip_leaves(
    trees: Sequence[BatchTree],
    combine: Callable[[Sequence[BatchTree], bool], BatchTree],
    marked_fields: FieldNames | bool = (),
) -> BatchTree:
    """Merges `trees` into one tree, as torch's collation does: a tuple of columns becomes a list.

    Recursion continues while all nodes are plain containers of the same type and length. Each resulting
    column is passed to `combine`, with a flag that is True inside the top-level fields in `marked_fields`.
    """
    first_tree = trees[0]
    if not is_plain_container(first_tree) or len(set(map(type, trees))) > 1 or len(set(map(len, trees))) > 1:
        return combine(trees, bool(marked_fields))
    is_dict, fields = type(first_tree) is dict, []
    for key in first_tree if is_dict else range(len(first_tree)):
        is_marked = marked_fields is True or bool(
            marked_fields and not get_key_aliases(first_tree, key).isdisjoint(marked_fields)
        )
        # Unlike zip, this allocates no object per row, which would trigger garbage collection. A column of
        # strings is returned unchanged, so its type must match torch's.
        column = (list if is_dict else tuple)(map(operator.itemgetter(key), trees))
        is_leaf = not isinstance(column[0], _PLAIN_CONTAINER_TYPES)
        fields.append(combine(column, is_marked) if is_leaf else zip_leaves(column, combine, is_marked))
    if is_dict:
        return dict(zip(first_tree, fields, strict=True))
    return fields if type(first_tree) in _PLAIN_CONTAINER_TYPES else type(first_tree)(*fields)
