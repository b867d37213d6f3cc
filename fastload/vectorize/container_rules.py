"""Batching rules for Python lists, tuples and dicts. Items may have any type, so each one is checked."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fastload.vectorize.cast_rules import create_cast
from fastload.vectorize.program import (
    ProgramRecorder,
    get_array_layout,
    is_vectorizable_tensor,
    wrap_invariant,
)
from fastload.vectorize.values import (
    SCALAR_DTYPES,
    BatchedValue,
    InvariantValue,
    NumpyArray,
    NumpyDType,
    TracedValue,
    VectorizationError,
    get_dtype,
    get_example,
    is_constant,
    view_as_array,
)

SEQUENCE_TYPES = (list, tuple)
CONTAINER_TYPES = (list, tuple, dict, str)
_MAX_ITEM_COUNT = 4096  # for an invariant container that is read in full, and for a slice
_OBJECT_COST_BYTES = 256  # reading one object costs about as much as copying this many bytes
_get_tensor_metadata = operator.attrgetter("dtype", "shape", "requires_grad", "is_cpu", "layout")


def _require_all_equal(read: Callable[[Any], object], items: list[Any], expected: object) -> None:
    if operator.countOf(map(read, items), expected) != len(items):
        raise VectorizationError("the samples' values differ in type, length or shape")


def add_object_read_step(
    recorder: ProgramRecorder, example: Any, read: Callable[..., list[Any]], *inputs: BatchedValue
) -> BatchedValue:
    """Adds a step that reads an object for each sample, and packs them into an array if they are numeric."""
    item_type, saved_microseconds = type(example), -0.02
    pack: Callable[[list[Any]], Any]
    if item_type in SCALAR_DTYPES:
        pack = _create_scalar_packer(SCALAR_DTYPES[item_type])
    elif item_type is np.ndarray or (item_type is torch.Tensor and is_vectorizable_tensor(example)):
        get_dtype(example)
        pack, saved_microseconds = _create_array_packer(example), -0.8
        recorder.program.has_untracked_arrays = True
    elif item_type in CONTAINER_TYPES:
        pack = list
    else:
        raise VectorizationError(f"values of type {item_type.__name__} are not batched")

    def read_objects(*columns: Any) -> Any:
        items = read(*columns)
        _require_all_equal(type, items, item_type)
        return pack(items)

    recorder.program.row_bytes += _OBJECT_COST_BYTES // 2
    return recorder.add_step(example, read_objects, *inputs, saved_microseconds=saved_microseconds)


def _create_scalar_packer(dtype: NumpyDType) -> Callable[[list[Any]], NumpyArray]:
    return lambda items: np.fromiter(items, dtype, len(items))


def _create_array_packer(example: Any) -> Callable[[list[Any]], NumpyArray]:
    """Returns a function that stacks items. Strides must match, since `view` and `from_numpy` check them."""
    if type(example) is np.ndarray:
        layout = get_array_layout(example)

        def pack_arrays(items: list[Any]) -> NumpyArray:
            _require_all_equal(get_array_layout, items, layout)
            return np.array(items)

        return pack_arrays
    metadata, strides = _get_tensor_metadata(example), example.stride()

    def pack_tensors(items: list[Any]) -> NumpyArray:
        _require_all_equal(_get_tensor_metadata, items, metadata)
        _require_all_equal(torch.Tensor.stride, items, strides)
        return view_as_array(torch.stack(items))

    return pack_tensors


def _split_key(key: TracedValue, is_hashed: bool) -> tuple[list[BatchedValue], Callable[..., Iterable[Any]]]:
    """Returns the batched parts of `key`, and a function that builds each sample's key from their columns."""
    if is_constant(key):
        return [], lambda: itertools.repeat(key)
    if type(key) is slice:
        parts = [_split_key(part, is_hashed) for part in (key.start, key.stop, key.step)]

        def create_slices(*columns: Any) -> Iterable[slice]:
            column_iterator = iter(columns)
            return map(
                slice,
                *(
                    create_keys(*itertools.islice(column_iterator, len(part_inputs)))
                    for part_inputs, create_keys in parts
                ),
            )

        return [part_input for part_inputs, _ in parts for part_input in part_inputs], create_slices
    key_type = type(key.example) if type(key) is BatchedValue else None
    if key_type is str:
        return [key], iter
    if key_type in SCALAR_DTYPES or (key_type is torch.Tensor and not is_hashed and not key.example.ndim):
        return [key], np.ndarray.tolist
    raise VectorizationError("this key type is not batched")


def _copy_slice(sequence: Any, key: slice) -> Any:
    if len(items := sequence[key]) > _MAX_ITEM_COUNT:
        raise VectorizationError(f"it copies a slice of more than {_MAX_ITEM_COUNT} items")
    return items


def get_item(
    recorder: ProgramRecorder, container: InvariantValue | BatchedValue, key: TracedValue
) -> TracedValue:
    """Returns `container[key]`."""
    example = container.example
    parts, create_keys = _split_key(key, is_hashed=type(example) is dict)
    read_item: Callable[[Any, Any], Any] = _copy_slice if type(key) is slice else operator.getitem
    if type(container) is BatchedValue:

        def read_items(items: list[Any], *columns: Any) -> list[Any]:
            return list(map(read_item, items, create_keys(*columns)))

        return add_object_read_step(recorder, example[get_example(key)], read_items, container, *parts)
    if not parts:
        if type(key) is slice:
            return get_guarded_items(recorder, example)[key]
        return wrap_invariant(recorder.guards.guard_identity(operator.getitem, example, key))

    def read(*columns: Any) -> list[Any]:
        keys = list(create_keys(*columns))
        if read_item is _copy_slice:
            return list(map(read_item, itertools.repeat(example), keys))
        # A single call lets the CPU overlap the cache misses of many scattered objects.
        return list(operator.itemgetter(*keys)(example)) if len(keys) > 1 else [example[keys[0]]]

    recorder.program.has_column_reads = True
    return add_object_read_step(recorder, example[get_example(key)], read, *parts)


def _get_item_ids(container: Iterable[object]) -> list[int]:
    return list(map(id, container))


def get_guarded_items(recorder: ProgramRecorder, container: Any) -> Any:
    """Returns the items of an invariant list or tuple, or the keys of an invariant dict, and guards them."""
    if len(container) > _MAX_ITEM_COUNT:
        raise VectorizationError(f"it reads an entire container of more than {_MAX_ITEM_COUNT} items")
    recorder.guards.guard_equality(_get_item_ids, container)
    recorder.guards.guard_identity(_keep_alive, tuple(container))
    return (tuple if type(container) is tuple else list)(map(wrap_invariant, container))


def _keep_alive(items: object) -> object:
    """Returns `items`. A guard on this function keeps them alive, so that their ids are not reused."""
    return items


def get_length(recorder: ProgramRecorder, batched: BatchedValue) -> int:
    size = len(batched.example)
    recorder.add_check(lambda items: _require_all_equal(len, items, size), batched)
    return size


def get_keys(recorder: ProgramRecorder, batched: BatchedValue) -> list[str]:
    """Returns the keys of the dict `batched`, and checks that every sample has them in the same order."""
    names = list(batched.example)
    if not all(type(name) in (str, int) for name in names):
        raise VectorizationError("this key type is not batched")
    recorder.add_check(lambda items: _require_all_equal(list, items, names), batched)
    return names


def convert_to_array(
    recorder: ProgramRecorder, batched: BatchedValue, convert: Callable[[Any], Any]
) -> BatchedValue:
    """Converts lists of numbers, or lists of such lists. The numbers must all be of one type."""
    levels, leaf = [], batched.example
    while type(leaf) in SEQUENCE_TYPES and leaf:
        levels.append((len(leaf), type(leaf[0])))
        leaf = leaf[0]
    if (source_dtype := SCALAR_DTYPES.get(type(leaf))) is None:
        raise VectorizationError(f"lists of {type(leaf).__name__} are not batched")
    shape = [size for size, _ in levels]

    def flatten(items: list[Any]) -> NumpyArray:
        for size, item_type in levels:
            _require_all_equal(len, items, size)
            items = list(itertools.chain.from_iterable(items))
            _require_all_equal(type, items, item_type)
        return np.fromiter(items, source_dtype, len(items)).reshape(-1, *shape)

    # Validate before `convert`, which would call the methods of an item of another type.
    element_count = flatten([batched.example]).size
    example_result = convert(batched.example)
    cast = create_cast(source_dtype, get_dtype(example_result))
    recorder.program.row_bytes += _OBJECT_COST_BYTES * element_count
    return recorder.add_step(example_result, lambda items: cast(flatten(items)), batched)
