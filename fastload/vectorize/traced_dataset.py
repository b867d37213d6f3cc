"""Traces a dataset's `__getitem__` for one sample, and fetches batches with the recorded program."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastload.fetch_context import AllocateFn
from fastload.system import batch_tree, fallback
from fastload.system.batch_tree import BatchTree
from fastload.vectorize import container_rules, function_rules
from fastload.vectorize.base import (
    BatchIndices,
    VectorizedDataset,
    create_tensor_converter,
    has_private_memory,
    is_contiguous_when_stacked,
)
from fastload.vectorize.interpreter import ProxyInterpreter, describe_trace_error
from fastload.vectorize.program import MISSING, ProgramRecorder
from fastload.vectorize.proxy import TracingProxy
from fastload.vectorize.values import (
    ARRAY_TYPES,
    BatchedValue,
    InvariantValue,
    VectorizationError,
    get_dtype,
    get_example,
    get_shape,
    view_as_array,
)

# Builds part of the batch from the results of a VectorizedProgram.
_BatchAssembler = Callable[[list[Any], AllocateFn], BatchTree]

_COLLATE_MICROSECONDS = {np.ndarray: 1.5, np.memmap: 1.5, torch.Tensor: 0.5}  # per sample
_SCALAR_COLLATE_MICROSECONDS = 0.12
_PROBE_TENSORS = (torch.empty(0, device="cpu"),)


def _get_torch_settings(_: None) -> object:
    """Returns the global settings that affect eager calls: the default dtype and any function mode."""
    return torch.get_default_dtype(), torch.overrides.has_torch_function(_PROBE_TENSORS)


class TracedDataset(VectorizedDataset):
    """A traced `__getitem__`. The constructor raises VectorizationError, with a location, on failure."""

    has_user_code = True

    def __init__(self, dataset: object, example_indices: BatchIndices) -> None:
        self._index_type = example_indices.index_type
        recorder = ProgramRecorder(example_indices.get_first_index())
        self._program, self._field_signatures = recorder.program, list[str]()
        with warnings.catch_warnings(record=True) as caught_warnings, np.errstate(all="raise"):
            warnings.simplefilter("always")
            try:
                self._assemble_batch = self._trace_getitem(ProxyInterpreter(recorder), dataset)
            except Exception as error:
                fallback.logger.debug("Tracing __getitem__ stopped", exc_info=True)
                recorder.rejection_reason = recorder.rejection_reason or describe_trace_error(error)
        if recorder.rejection_reason:
            raise VectorizationError(recorder.rejection_reason)
        program = self._program
        program.repeated_warnings = {warning.category for warning in caught_warnings}
        self.sample_signature = " ".join(self._field_signatures)
        self.self_test_key = " ".join(f"{step.__qualname__}{inputs}" for step, inputs in program.steps)
        self.min_batch_size, self.row_bytes = program.min_batch_size, program.row_bytes

    def _trace_getitem(self, interpreter: ProxyInterpreter, dataset: object) -> _BatchAssembler:
        recorder, invariant_dataset = interpreter.recorder, InvariantValue(dataset)
        if recorder.guards.guard_equality(_get_torch_settings, None)[1]:
            raise VectorizationError("a torch function mode, such as a default device, is active")
        is_container = type(dataset) in (*container_rules.CONTAINER_TYPES, *ARRAY_TYPES)
        if not is_container and interpreter.find_attribute(invariant_dataset, "__getitems__") is not MISSING:
            raise VectorizationError("the dataset has a __getitems__")
        sample = interpreter.wrap_value(invariant_dataset)[interpreter.wrap_value(recorder.index)]
        assemble = self._trace_collation(interpreter, sample)
        if recorder.has_python_booleans and recorder.has_boolean_identity_test:
            raise VectorizationError("it may test a sample's value by `is True` or `is False`")
        if not recorder.program.has_column_reads:
            raise VectorizationError("it indexes no array, list or DataFrame")
        return assemble

    def _trace_collation(self, interpreter: ProxyInterpreter, user_value: Any) -> _BatchAssembler:
        """Returns a function that collates `user_value` over a batch as `default_collate` would."""
        value = interpreter.unwrap_value(user_value) if type(user_value) is TracingProxy else user_value
        value_type = type(get_example(value)) if type(user_value) is TracingProxy else type(user_value)
        if value_type is dict:
            fields = {}
            for key in user_value:
                self._field_signatures.append(repr(key))
                fields[key] = self._trace_collation(interpreter, user_value[key])
            if not all(type(key) in (str, int) for key in fields):
                raise VectorizationError("the sample has keys that are not strings or integers")
            return lambda results, allocate: {
                key: assemble(results, allocate) for key, assemble in fields.items()
            }
        if value_type in container_rules.SEQUENCE_TYPES or batch_tree.is_plain_container(user_value):
            self._field_signatures.append(f"{value_type.__name__}[{len(user_value)}]")
            assemblers = [self._trace_collation(interpreter, item) for item in user_value]
            if value_type in container_rules.SEQUENCE_TYPES:
                return lambda results, allocate: [assemble(results, allocate) for assemble in assemblers]
            return lambda results, allocate: value_type(
                *[assemble(results, allocate) for assemble in assemblers]
            )
        if value_type is str:
            self._field_signatures.append("str")
            if type(value) is str:
                return lambda results, _: np.array([value] * len(results[0]), object)
            result_index = value.result_index
            return lambda results, _: np.array(results[result_index], object)
        return self._trace_stacking(
            interpreter.recorder, function_rules.to_batched_numeric(interpreter.recorder, value)
        )

    def _trace_stacking(self, recorder: ProgramRecorder, batched: BatchedValue) -> _BatchAssembler:
        example, result_index = batched.example, batched.result_index
        if type(example) in (np.ndarray, np.memmap):
            torch.as_tensor(recorder.alias_as_writable(example))  # it raises for some strides and dtypes
        elif isinstance(example, np.generic):
            torch.as_tensor([example])
        if not is_contiguous_when_stacked(get_shape(example), view_as_array(example).flags.c_contiguous):
            raise VectorizationError("torch may stack these samples in the channels-last memory format")
        self._field_signatures.append(f"{type(example).__name__} {get_dtype(example)} {get_shape(example)}")
        recorder.program.saved_microseconds += _COLLATE_MICROSECONDS.get(
            type(example), _SCALAR_COLLATE_MICROSECONDS
        )
        recorder.program.row_bytes += batched.example_batch.nbytes
        to_tensor = create_tensor_converter(get_dtype(example))
        return lambda results, allocate: to_tensor(results[result_index], allocate)

    def fetch_batch(self, indices: BatchIndices, allocate: AllocateFn) -> BatchTree:
        if indices.index_type is not self._index_type:
            raise IndexTypeChangedError("the indices are of another type")
        array = indices.array.astype(np.int32) if indices.index_type is np.int32 else indices.array
        return self._assemble_batch(self._program.run_steps(array), allocate)

    def is_up_to_date(self) -> bool:
        return self._program.guards.is_valid()

    def has_private_memory(self) -> bool:
        return not self._program.has_untracked_arrays and all(
            map(has_private_memory, self._program.source_arrays)
        )

    def get_warning_categories(self) -> set[type[Warning]] | None:
        program = self._program
        return program.repeated_warnings if program.has_warnings or program.repeated_warnings else None


class IndexTypeChangedError(VectorizationError):
    """The index type differs from the traced one. Tracing again with the new type may succeed."""
