"""Records a `__getitem__` call as steps that operate on whole batches, with guards on every value read."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from fastload.system.compat import torch_private
from fastload.vectorize.values import (
    BatchedValue,
    IntegerBounds,
    InvariantValue,
    NumpyArray,
    TracedValue,
    VectorizationError,
    find_numeric_dtype,
    get_dtype,
    get_shape,
    is_constant,
    view_as_array,
)

MISSING: Any = object()
INDEX_LIMIT = 1 << 40  # so that arithmetic on an index seldom needs a check for overflow
_MAX_STEP_COUNT = 512
_MAX_ROW_ELEMENTS = 1 << 16  # copying more takes longer than the Python calls that a step saves

# Costs measured on one core. They affect only whether to vectorize, never the batch's contents.
_STEP_MICROSECONDS, _MICROSECONDS_PER_BYTE = 2.5, 0.00004
# The cost of creating one row of each type.
_ROW_MICROSECONDS: dict[type, float] = {torch.Tensor: 1.5, np.memmap: 1.5, np.ndarray: 0.2}
_SCALAR_MICROSECONDS = 0.03


class GuardSet:
    """Checks that every value that a trace read is unchanged, without running user code."""

    def __init__(self) -> None:
        self._identity_readers: dict[Hashable, Callable[[], object]] = {}
        self._equality_readers: dict[Hashable, Callable[[], object]] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._expected_objects: list[object] = []
        self._expected_values: list[object] = []

    def guard_identity(self, read: Callable[..., Any], owner: object, *arguments: Hashable) -> Any:
        """Returns `read(owner, *arguments)`, and guards that it keeps returning the same object."""
        return self._add_guard(self._identity_readers, self._expected_objects, read, owner, arguments)

    def guard_equality(self, read: Callable[..., Any], owner: object, *arguments: Hashable) -> Any:
        """Returns `read(owner, *arguments)`, and guards that it keeps returning an equal value."""
        return self._add_guard(self._equality_readers, self._expected_values, read, owner, arguments)

    def guard_dict_entry(self, namespace: dict[Any, Any], key: Hashable) -> Any:
        """Returns and guards `namespace[key]`, or MISSING."""
        return self.guard_identity(dict.get, namespace, key, MISSING)

    def guard_class_attribute(self, cls: type, name: str) -> Any:
        """Returns and guards the attribute `name` that `cls` itself defines, or MISSING."""
        namespace = self._namespaces.setdefault(id(cls), vars(cls))
        return self.guard_identity(MappingProxyType.get, namespace, name, MISSING)

    def _add_guard(
        self,
        readers: dict[Hashable, Callable[[], object]],
        expected: list[object],
        read: Callable[..., Any],
        owner: object,
        arguments: tuple[Hashable, ...],
    ) -> Any:
        value, key = read(owner, *arguments), (read, id(owner), arguments)
        if key not in readers:
            readers[key] = functools.partial(read, owner, *arguments)
            expected.append(value)
        return value

    def is_valid(self) -> bool:
        try:
            is_same = all(
                map(operator.is_, map(operator.call, self._identity_readers.values()), self._expected_objects)
            )
            return (
                is_same and list(map(operator.call, self._equality_readers.values())) == self._expected_values
            )
        except (LookupError, AttributeError, ValueError, RuntimeError):  # a guarded value no longer exists
            return False


@dataclass
class VectorizedProgram:
    """Computes each traced value for a batch. It runs no user code and has no side effects."""

    guards: GuardSet = field(default_factory=GuardSet)
    # Each step is a function and the result indices of its inputs.
    steps: list[tuple[Callable[..., Any], tuple[int, ...]]] = field(default_factory=list)
    source_arrays: list[object] = field(default_factory=list)  # the user's arrays and tensors that it reads
    has_column_reads: bool = False  # it indexes something that the dataset holds
    has_untracked_arrays: bool = False  # it reads arrays from lists, so `source_arrays` is incomplete
    has_warnings: bool = False  # the eager code warns, for every sample or only for the first
    repeated_warnings: set[type[Warning]] = field(default_factory=set)
    saved_microseconds: float = 0.0  # per sample, compared with fetching row by row
    row_bytes: int = 0  # the bytes that its steps write per sample

    def run_steps(self, indices: NumpyArray) -> list[Any]:
        """Returns `indices` and all step results. Raises if a sample might raise, warn or differ in type."""
        results = [indices]
        get_result = results.__getitem__
        with np.errstate(all="raise"):
            for function, inputs in self.steps:
                results.append(function(*map(get_result, inputs)))
        return results

    @property
    def min_batch_size(self) -> float:
        """The batch size below which fetching row by row is faster."""
        return (
            _STEP_MICROSECONDS * len(self.steps) / self.saved_microseconds
            if self.saved_microseconds > 0
            else math.inf
        )


class ProgramRecorder:
    """Builds a VectorizedProgram, and verifies each step against the traced sample's eager value."""

    def __init__(self, index: Any) -> None:
        self.program = VectorizedProgram()
        self.guards = self.program.guards
        self.index = BatchedValue(index, 0, view_as_array(index)[None], (0, INDEX_LIMIT))
        self.rejection_reason: str | None = None  # the first rejection, kept in case the exception is caught
        self.has_python_booleans = False  # a batched value is a Python `bool`
        self.has_boolean_identity_test = False  # the code contains `is True` or `is False`
        self._visited_objects: dict[int, object] = {}

    def is_first_visit(self, concrete_value: object) -> bool:
        """Returns True the first time that it is called with `concrete_value`."""
        is_new = id(concrete_value) not in self._visited_objects
        self._visited_objects[id(concrete_value)] = concrete_value
        return is_new

    def add_step(
        self,
        example: Any,
        function: Callable[..., Any],
        *inputs: BatchedValue,
        bounds: IntegerBounds | None = None,
        saved_microseconds: float | None = None,
        is_view: bool = False,
    ) -> BatchedValue:
        """Adds a step that returns `example` for the traced sample. `saved_microseconds` is per sample."""
        require_small_row(get_shape(example))
        example_batch, program = self.add_check(function, *inputs), self.program
        if (dtype := find_numeric_dtype(example)) is not None:
            has_expected_layout = (example_batch.dtype, example_batch.shape) == (
                dtype,
                (1, *get_shape(example)),
            )
            if not has_expected_layout or example_batch.tobytes() != view_as_array(example).tobytes():
                raise VectorizationError("the batched call returns a different result")
            if not example_batch.size:
                raise VectorizationError("the value is empty")
            self.record_copy_cost(0 if is_view else example_batch.nbytes)
        self.has_python_booleans |= type(example) is bool
        program.saved_microseconds += (
            _ROW_MICROSECONDS.get(type(example), _SCALAR_MICROSECONDS)
            if saved_microseconds is None
            else saved_microseconds
        )
        return BatchedValue(example, len(program.steps), example_batch, bounds)

    def add_alias(self, example: Any, batched: BatchedValue) -> BatchedValue:
        """Returns the elements of `batched` with the type of `example`, without adding a step."""
        if batched.example_batch.tobytes() != view_as_array(example).tobytes():
            raise VectorizationError("the batched call returns a different result")
        self.has_python_booleans |= type(example) is bool
        self.program.saved_microseconds += _ROW_MICROSECONDS.get(type(example), _SCALAR_MICROSECONDS)
        return BatchedValue(example, batched.result_index, batched.example_batch, batched.bounds)

    def add_check(self, function: Callable[..., Any], *inputs: BatchedValue) -> Any:
        """Adds a step that may raise, and returns its result for the traced sample."""
        if len(self.program.steps) >= _MAX_STEP_COUNT:
            raise VectorizationError("a sample takes too many steps")
        example_batch = function(*(batched.example_batch for batched in inputs))
        self.program.steps.append((function, tuple(batched.result_index for batched in inputs)))
        return example_batch

    def record_copy_cost(self, nbytes: int) -> None:
        self.program.row_bytes += nbytes
        self.program.saved_microseconds -= _MICROSECONDS_PER_BYTE * nbytes

    def create_guarded_view(self, concrete_value: Any) -> NumpyArray:
        """Returns a view of the user's array or tensor, which reflects later in-place changes."""
        get_dtype(concrete_value)
        if type(concrete_value) is torch.Tensor and not is_vectorizable_tensor(concrete_value):
            raise VectorizationError("the tensor is not a plain, dense CPU tensor")
        self.guard_layout(concrete_value)
        self.program.source_arrays.append(concrete_value)
        return view_as_array(concrete_value).view()

    def guard_layout(self, concrete_value: Any) -> None:
        self.guards.guard_equality(
            _get_tensor_layout if type(concrete_value) is torch.Tensor else get_array_layout, concrete_value
        )

    def broadcast_value(self, value: TracedValue) -> BatchedValue:
        """Returns a number or an invariant array as a BatchedValue that is equal for every sample."""
        example = value.example if type(value) is InvariantValue else value
        get_dtype(example)
        array = self.create_guarded_view(example) if type(value) is InvariantValue else view_as_array(example)

        def repeat_value(indices: NumpyArray) -> NumpyArray:
            return np.broadcast_to(array, (len(indices), *array.shape))

        return self.add_step(example, repeat_value, self.index, saved_microseconds=0.0, is_view=True)

    def alias_as_writable(self, concrete_value: Any) -> Any:
        """Hides an array's read-only flag, so that torch's one-time warning is left for the user's own call.

        The result shares the memory of `concrete_value`, and must only be read.
        """
        if type(concrete_value) not in (np.ndarray, np.memmap) or concrete_value.flags.writeable:
            return concrete_value
        self.program.has_warnings = True
        interface = concrete_value.__array_interface__ | {"data": (concrete_value.ctypes.data, False)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=concrete_value))


def require_small_row(shape: tuple[int, ...]) -> None:
    """Raises VectorizationError if an array of `shape` is too large to copy for each sample."""
    if math.prod(shape) > _MAX_ROW_ELEMENTS:
        raise VectorizationError(f"a value of shape {shape} is too large to benefit from vectorization")


def wrap_invariant(concrete_value: object) -> TracedValue:
    """Returns the traced value for a guarded object: itself if constant, else an InvariantValue."""
    is_constant_slice = type(concrete_value) is slice and all(
        map(is_constant, (concrete_value.start, concrete_value.stop, concrete_value.step))
    )
    return (
        concrete_value if is_constant(concrete_value) or is_constant_slice else InvariantValue(concrete_value)
    )


def is_vectorizable_tensor(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and torch_private.is_dense_cpu_tensor(tensor) and not tensor.is_neg()


def _get_tensor_layout(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


get_array_layout = operator.attrgetter("shape", "strides", "dtype", "flags.writeable")
