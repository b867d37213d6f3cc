"""Copies a Python function so that it can access only proxies, and therefore has no side effects."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, cast

from fastload.system.source_location import format_location
from fastload.vectorize.program import MISSING, ProgramRecorder
from fastload.vectorize.values import VectorizationError

# Instructions that would bypass the proxies, or distinguish them from concrete values.
_UNSUPPORTED_OPCODE_REASONS = {
    "IMPORT_NAME": "it imports",
    "STORE_GLOBAL": "it assigns to a global",
    "DELETE_GLOBAL": "it assigns to a global",
    "PUSH_EXC_INFO": "it has a try or with statement",
    "LOAD_BUILD_CLASS": "it defines a class",
    **dict.fromkeys(["MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"], "it matches a pattern"),
}
_ATTRIBUTE_LOAD_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
SANDBOX_MARKER_KEY = "<is a copy>"  # a key in the globals of every sandboxed function
_FILE_WRITING_METHODS = ("tofile", "dump")  # of numpy scalars, which are not proxied


class UnsupportedBytecodeError(VectorizationError):
    """A VectorizationError whose message already contains the source location."""


class _BytecodeAnalysis(NamedTuple):
    global_names: set[str]
    has_boolean_identity_test: bool
    rejection: tuple[int | None, str] | None  # the line number and the reason


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (
        instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
    )
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _iter_instructions(constant)


def is_forbidden_attribute(name: str) -> bool:
    return name in _FILE_WRITING_METHODS or (name.startswith("__") and name not in ("__getitem__", "__len__"))


@functools.lru_cache(maxsize=256)
def _analyze_bytecode(code: CodeType) -> _BytecodeAnalysis:
    global_names, has_boolean_identity_test, constant, line = set(), False, MISSING, None
    for instruction in _iter_instructions(code):
        name, reason = instruction.opname, _UNSUPPORTED_OPCODE_REASONS.get(instruction.opname)
        line = (instruction.positions and instruction.positions.lineno) or line
        if name == "LOAD_GLOBAL":
            global_names.add(instruction.argval)
        elif name in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in code.co_freevars:
            reason = "it assigns to a nonlocal"
        elif name in _ATTRIBUTE_LOAD_OPCODES and is_forbidden_attribute(instruction.argval):
            reason = f"it uses {instruction.argval}"
        elif name == "IS_OP":
            has_boolean_identity_test |= type(constant) is bool
            if instruction.is_jump_target or not (constant is None or type(constant) is bool):
                reason = "it compares identities"
        if reason:
            return _BytecodeAnalysis(global_names, has_boolean_identity_test, (line, reason))
        constant = instruction.argval if name == "LOAD_CONST" else MISSING
    return _BytecodeAnalysis(global_names, has_boolean_identity_test, None)


def find_sandboxed_frame() -> FrameType:
    """Returns the innermost frame of a sandboxed function."""
    frame = sys._getframe()
    while SANDBOX_MARKER_KEY not in frame.f_globals and frame.f_back:
        frame = frame.f_back
    return frame


def is_adding_in_place(frame: FrameType) -> bool:
    """Returns whether `frame` is executing a `+=` instruction."""
    instructions = dis.get_instructions(frame.f_code)
    return any(
        instruction.offset == frame.f_lasti and instruction.argrepr == "+=" for instruction in instructions
    )


def create_sandboxed_function(
    recorder: ProgramRecorder, function: FunctionType, wrap: Callable[[object], object]
) -> FunctionType:
    """Returns a copy of `function` with `wrap` applied to each global, builtin, free variable and default."""
    guards = recorder.guards
    code = guards.guard_identity(getattr, function, "__code__")
    analysis = _analyze_bytecode(code)
    if analysis.rejection:
        raise UnsupportedBytecodeError(
            f"{format_location(code.co_filename, analysis.rejection[0])}: {analysis.rejection[1]}"
        )
    recorder.has_boolean_identity_test |= analysis.has_boolean_identity_test
    if type(function.__globals__) is not dict:
        raise VectorizationError("its globals are not a plain dict")
    sandbox_globals: dict[str, object] = {"__builtins__": {}, "__name__": __name__, SANDBOX_MARKER_KEY: True}
    for name in analysis.global_names:
        if (value := guards.guard_dict_entry(function.__globals__, name)) is MISSING:
            value = guards.guard_dict_entry(cast(Any, function).__builtins__, name)
        if value is not MISSING:
            sandbox_globals[name] = wrap(value)
    cells = [
        CellType(wrap(guards.guard_identity(getattr, cell, "cell_contents")))
        for cell in function.__closure__ or ()
    ]
    defaults = tuple(map(wrap, guards.guard_identity(getattr, function, "__defaults__") or ()))
    sandboxed_function = FunctionType(code, sandbox_globals, function.__name__, defaults, tuple(cells))
    if keyword_defaults := guards.guard_identity(getattr, function, "__kwdefaults__"):
        sandboxed_function.__kwdefaults__ = {
            name: wrap(guards.guard_dict_entry(keyword_defaults, name)) for name in keyword_defaults
        }
    return sandboxed_function
