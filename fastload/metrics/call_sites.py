"""Maps a call stack to a line of user code and the library call that the line is executing."""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from fastload.system.source_location import (
    FASTLOAD_PACKAGE,
    STDLIB_PACKAGE,
    USER_PACKAGE,
    get_package_name,
    get_relative_module_path,
)
from fastload.verification.verifier import FastPathVerifier

FrameLocation = tuple[CodeType, int]  # a code object and the offset of its current instruction
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Labels for the two ImagePlan stages that are not operations.
DECODE_LABEL = "decoding"
BATCH_WRITE_LABEL = "writing the batch"


class LoadingPhase(enum.StrEnum):
    """The phase of loading that a stack belongs to. The values appear in the report as `part`."""

    DATASET = "dataset"
    COLLATION = "collation"
    SENDING = "sending"
    SAMPLER = "sampler"
    IMAGE_PLANS = "Plans"


class SlowPattern(enum.Enum):
    """A slow coding pattern that has a known fix."""

    HDF5_OPEN = enum.auto()
    TENSOR_FORMATTING = enum.auto()
    TENSOR_TO_LIST = enum.auto()
    FULL_ARRAY_READ = enum.auto()
    FILE_PARSING = enum.auto()


class CallSite(NamedTuple):
    """The location of a stack sample. `file` is empty if only fastload or torch code was running."""

    phase: LoadingPhase
    file: str = ""
    line: int = 0
    function: str = ""
    column_range: tuple[int, int] | None = None  # of the running expression, if it fits on one line
    library_function: str = ""  # the Python function called by the line, such as "h5py.File.__init__"
    transform_name: str = ""  # the transform that was running, or that requested an ImagePlan operation
    slow_pattern: SlowPattern | None = None
    is_blocked: bool = False


# Keyed by package and function name. The first entry found on a stack applies.
_SLOW_PATTERNS = {
    ("h5py", "File.__init__"): SlowPattern.HDF5_OPEN,
    ("h5py", "File.close"): SlowPattern.HDF5_OPEN,
    ("h5py", "Group.__getitem__"): SlowPattern.HDF5_OPEN,
    # h5py computes these two cached properties at a dataset's first read.
    ("h5py", "Dataset._fast_reader"): SlowPattern.HDF5_OPEN,
    ("h5py", "Dataset._fast_read_ok"): SlowPattern.HDF5_OPEN,
    ("datasets", "TorchFormatter.format_batch"): SlowPattern.TENSOR_FORMATTING,
    ("datasets", "TorchFormatter.format_row"): SlowPattern.TENSOR_FORMATTING,
    ("transformers", "to_py_obj"): SlowPattern.TENSOR_TO_LIST,
    ("numpy", "NpzFile.__getitem__"): SlowPattern.FILE_PARSING,
    (FASTLOAD_PACKAGE, "load_npy"): SlowPattern.FULL_ARRAY_READ,
    ("numpy", "read_array"): SlowPattern.FULL_ARRAY_READ,
    ("numpy", "loadtxt"): SlowPattern.FILE_PARSING,
    ("torch", "load"): SlowPattern.FILE_PARSING,
    ("soundfile", "read"): SlowPattern.FILE_PARSING,
    ("librosa", "load"): SlowPattern.FILE_PARSING,
    ("torchaudio", "load"): SlowPattern.FILE_PARSING,
    ("scipy", "loadmat"): SlowPattern.FILE_PARSING,
    ("pandas", "read_csv"): SlowPattern.FILE_PARSING,
    ("pydicom", "dcmread"): SlowPattern.FILE_PARSING,
    ("nibabel", "ArrayProxy.__array__"): SlowPattern.FILE_PARSING,
    ("monai", "LoadImage.__call__"): SlowPattern.FILE_PARSING,
}
_MODULE_PHASES = {
    "fetch/collate.py": LoadingPhase.COLLATION,
    "workers/serialization.py": LoadingPhase.SENDING,
}
_DECODER_MODULES = {"image/decode.py", "image/prefix_cache.py", "image/png.py"}
_PLAN_BACKEND_MODULES = {"image/cpu_backend.py", "image/batch_backend.py"}
_INFRASTRUCTURE_PACKAGES = {FASTLOAD_PACKAGE, STDLIB_PACKAGE, "torch", "numpy", "PIL"}
# These classes only delegate to other transforms, so the report names a transform deeper in the stack.
_CONTAINER_TRANSFORM_PATTERN = re.compile(
    r"\w*(Compose|Sequential)|Random(Apply|Choice|Order)|OneOf|SomeOf|Module"
)
# A method that every step inherits does not identify the step.
_BASE_TRANSFORM_PATTERN = re.compile(
    r"_?(Base|Abstract)[A-Z]\w*|\w+Base\w{0,2}|(_RandomApply|Basic|Dual)?Transform"
)
_TRANSFORM_METHOD_NAMES = {"__call__", "forward", "transform", "apply"}


_root_phases: dict[int, LoadingPhase | None] = {}  # keyed by id(code), since hashing code is slow


def mark_profile_root(phase: LoadingPhase | None) -> Callable[[FunctionT], FunctionT]:
    """Returns a decorator that attributes a function's time to `phase`, or excludes it if `phase` is None."""

    def register_root(function: FunctionT) -> FunctionT:
        _root_phases[id(function.__code__)] = phase
        return function

    return register_root


@functools.lru_cache(maxsize=1024)
def _get_source_position(code: CodeType, offset: int) -> tuple[int, tuple[int, int] | None]:
    positions = itertools.islice(code.co_positions(), max(0, offset) // 2, None)
    line, last_line, start, end = next(positions, (None, None, None, None))
    is_on_one_line = line == last_line and start is not None and end is not None
    return line or code.co_firstlineno, (start or 0, end or 0) if is_on_one_line else None


def _get_class_name(function_name: str) -> str:
    return function_name.rpartition("<locals>.")[2].rpartition(".")[0]


def _find_transform_depth(function_names: Sequence[str], start_depth: int) -> int | None:
    """Returns the index of the first transform inside a container. `function_names` is outermost first."""
    is_contained = is_in_base_method = False
    for depth, name in enumerate(function_names[start_depth:], start_depth):
        class_name, is_entry = _get_class_name(name), name.rpartition(".")[2] in _TRANSFORM_METHOD_NAMES
        if _CONTAINER_TRANSFORM_PATTERN.fullmatch(class_name):
            is_contained, is_in_base_method = True, False
        elif _BASE_TRANSFORM_PATTERN.fullmatch(class_name):
            is_in_base_method = True
        elif is_contained and class_name and (is_entry or is_in_base_method):
            return depth
        else:
            is_in_base_method = False
    return None


def is_public_name(qualified_name: str) -> bool:
    return not any(name.startswith(("_", "<")) for name in qualified_name.split("."))


def _find_call_site_depth(
    packages: Sequence[str], function_names: Sequence[str], phase: LoadingPhase
) -> int | None:
    """Returns the index of the innermost user frame, or else of the outermost third-party frame."""
    if USER_PACKAGE in packages:
        return len(packages) - 1 - packages[::-1].index(USER_PACKAGE)
    if phase is LoadingPhase.SAMPLER:
        sampler_depths = [
            depth for depth, name in enumerate(function_names) if name.endswith("Sampler.__iter__")
        ]
        if sampler_depths:
            return sampler_depths[-1]
    return next(
        (depth for depth, package in enumerate(packages) if package not in _INFRASTRUCTURE_PACKAGES), None
    )


# The most recently started ImagePlan operation, which cannot be read from a stack.
ACTIVE_PLAN_STATE = SimpleNamespace(operation="")


def copy_stack(frame: FrameType | None) -> list[FrameLocation]:
    """Returns the stack that ends in `frame`, innermost first, without references to the frames."""
    stack = []
    while frame:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def is_in_self_test(stack: Sequence[FrameLocation]) -> bool:
    return any(
        code is FastPathVerifier.passes_self_test.__code__ or code is FastPathVerifier.check_result.__code__
        for code, _ in stack
    )


def _is_generated_code(code: CodeType) -> bool:
    """Returns True for a generated dataclass or namedtuple method, which has no source line."""
    is_generated = code.co_qualname.startswith("__create_fn__.") or code.co_varnames[:1] == ("_cls",)
    return is_generated and code.co_filename == "<string>"


def find_call_site(stack: Sequence[FrameLocation], is_in_call: bool = True) -> CallSite | None:
    """Returns the call site of `stack` (innermost frame first), or None if it is not loading a batch.

    `is_in_call` is False if the innermost frame's offset identifies only a line, and not a call on it.
    """
    root_depth = next((depth for depth, (code, _) in enumerate(stack) if id(code) in _root_phases), None)
    if root_depth is None:
        return None
    stack = [frame for frame in stack[: root_depth + 1] if not _is_generated_code(frame[0])]
    codes, phase = [code for code, _ in reversed(stack)], _root_phases[id(stack[-1][0])]
    packages = [get_package_name(code.co_filename) for code in codes]
    names = [code.co_qualname for code in codes]
    fastload_modules = [
        get_relative_module_path(code.co_filename)
        for code, package in zip(codes, packages, strict=True)
        if package == FASTLOAD_PACKAGE
    ]
    if phase is None or is_in_self_test(stack):
        return None
    if "ThreadedStrategy._fetch_all_samples" in names:  # its fetch threads are profiled separately
        return None
    is_decoding = not _DECODER_MODULES.isdisjoint(fastload_modules)
    if not _PLAN_BACKEND_MODULES.isdisjoint(fastload_modules):
        operation = ACTIVE_PLAN_STATE.operation if "_apply_operation" in names else BATCH_WRITE_LABEL
        return CallSite(LoadingPhase.IMAGE_PLANS, transform_name=DECODE_LABEL if is_decoding else operation)
    phase = next((_MODULE_PHASES[module] for module in fastload_modules if module in _MODULE_PHASES), phase)
    if (depth := _find_call_site_depth(packages, names, phase)) is None:
        if is_decoding:
            return CallSite(phase, transform_name=DECODE_LABEL)
        is_vectorized = "fetch/strategies/vectorized.py" in fastload_modules
        return CallSite(phase, transform_name="vectorized fetch" if is_vectorized else "")
    calls = list(zip(packages[depth:], names[depth:], strict=True))
    transform_depth = _find_transform_depth(names, depth)
    if (
        transform_depth is not None
        and packages[depth] != USER_PACKAGE
        and packages[transform_depth] not in _INFRASTRUCTURE_PACKAGES
    ):
        depth = transform_depth  # gives each step of a library's pipeline its own line
    line, column_range = _get_source_position(*stack[len(stack) - 1 - depth])
    if depth == len(stack) - 1 and not is_in_call:
        column_range = None
    callees = calls[1:2]
    # A line inside a library is uninformative, so name the innermost public function.
    if packages[depth] != USER_PACKAGE:
        callees = [
            call
            for call in calls[::-1]
            if call[0] not in _INFRASTRUCTURE_PACKAGES and is_public_name(call[1])
        ][:1] or callees
    library_function = next(
        (f"{package}.{name}" for package, name in callees if package != FASTLOAD_PACKAGE), ""
    )
    return CallSite(
        phase,
        codes[depth].co_filename,
        line,
        _shorten_qualified_name(names[depth]),
        column_range,
        library_function=library_function.removeprefix(f"{STDLIB_PACKAGE}."),
        transform_name="" if transform_depth is None else _get_class_name(names[transform_depth]),
        slow_pattern=next((pattern for call, pattern in _SLOW_PATTERNS.items() if call in calls), None),
    )


def _shorten_qualified_name(name: str) -> str:
    """Strips the enclosing functions from `name`. A lambda or comprehension gets its parent's name."""
    components = [component for component in name.split(".<locals>.") if not component.startswith("<")]
    return components[-1] if components else name
