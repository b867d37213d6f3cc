"""Compiles a sequence of known torchvision transforms, to build their ImagePlan without calling them.

Tracing would build the same plan. Compiling only avoids torchvision's Python overhead, which dominates for
small images. The entry point is `get_compiled_composes`.
"""

import copy
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageOps

from fastload.image.pixels import get_image_shape
from fastload.image.plan import ImagePlan, ImageSource
from fastload.inspection import patch_detection
from fastload.inspection.change_detection import NameChangeDetector, NamespaceChangeDetector
from fastload.system import fallback
from fastload.system.compat import torch_private
from fastload.system.compat.pillow_private import copy_image_info
from fastload.tracing import lazy_image
from fastload.tracing.compose import tensor_sequence, transform_rules
from fastload.tracing.compose.image_sequence import TransformSequence, passes_quick_test, passes_wide_test
from fastload.tracing.compose.tensor_sequence import TensorTransformSequence
from fastload.tracing.compose.transform_rules import TorchvisionTransform
from fastload.tracing.copying import copy_into_trace, count_pixels, create_scratch_trace, evaluate_copy
from fastload.tracing.lazy_image import get_channel_count
from fastload.tracing.trace import BatchTrace, call_without_tracing, tracing_state
from fastload.verification import libraries
from fastload.verification.isolation import isolate_calls
from fastload.verification.verifier import get_verifier

_V1_MODULE, _V2_MODULE = "torchvision.transforms", "torchvision.transforms.v2"
# The letters are those of `transform_rules.get_transform_role`: image transforms, a conversion, then flips
# and pointwise arithmetic. A sequence with no conversion must start with RandomResizedCrop, because other
# transforms may return their input image itself, which later code could modify.
_IMAGE_SEQUENCE_PATTERN = re.compile(r"[RIF]*C[PF]*|R[RIF]*")
_SEQUENCE_MATCHERS = {
    TransformSequence: (transform_rules.get_transform_role, _IMAGE_SEQUENCE_PATTERN),
    TensorTransformSequence: (tensor_sequence.get_tensor_transform_role, re.compile(r"G+P+")),
}
# The functions that the known transforms call, and that a compiled Compose bypasses.
_BYPASSED_NAME_PATTERN = re.compile(
    r"__call__|forward|transform|normalize|convert\w*|expand|transpose|adjust_\w+|blend|Brightness|Contrast"
    r"|Color|_transformed_types|\w*(params|flip|crop|resize|pad|grayscale|to_tensor)"
)
_ENHANCER_TYPES = (ImageEnhance.Brightness, ImageEnhance.Contrast, *ImageEnhance.Color.__mro__[:-1])
# Compiling takes milliseconds, which is too slow for a Compose that is created or modified for each sample.
_CALLS_BEFORE_COMPILING, _CALLS_BEFORE_RECOMPILING = 2, 64


def _iter_nested_transforms(transform: TorchvisionTransform) -> Iterator[TorchvisionTransform]:
    yield transform
    if type(transform).__name__ in ("Compose", "RandomApply") and type(transform.transforms) in (list, tuple):
        for inner in transform.transforms:
            yield from _iter_nested_transforms(inner)


def _is_supported_transform(transform: TorchvisionTransform) -> bool:
    """Returns whether `transform` can be compiled. Its exact type must be known, as a subclass may differ."""
    cls = type(transform)
    return (
        cls.__name__ in transform_rules.SUPPORTED_TRANSFORMS
        and any(
            getattr(sys.modules.get(module), cls.__name__, None) is cls for module in (_V1_MODULE, _V2_MODULE)
        )
        and patch_detection.is_unpatched_class(cls)
        and not any(torch_private.get_forward_hook_dicts(transform))
        and not any(map(callable, vars(transform).values()))
        and type(getattr(transform, "transforms", ())) in (list, tuple)
    )


def _flatten_transforms(transforms: Sequence[TorchvisionTransform]) -> Iterator[TorchvisionTransform]:
    for transform in transforms:
        yield from (
            _flatten_transforms(transform.transforms)
            if type(transform).__name__ == "Compose"
            else [transform]
        )


@dataclass
class _CompileCacheEntry:
    calls_until_compile: int
    compiled_by_index: dict[int, "CompiledCompose"] = field(default_factory=dict)


_compile_cache: "weakref.WeakKeyDictionary[TorchvisionTransform, _CompileCacheEntry]" = (
    weakref.WeakKeyDictionary()
)


class CompiledCompose:
    """A TransformSequence that replaces `transform_count` transforms of a Compose.

    It detects the changes to settings and to code that would invalidate it.
    """

    def __init__(
        self,
        owner: TorchvisionTransform,
        transforms: Sequence[TorchvisionTransform],
        transform_count: int,
        sequence_type: type[TransformSequence],
    ) -> None:
        # A strong reference to `owner` would keep its `_compile_cache` entry alive forever.
        self.sequence = sequence_type(
            [
                copy.copy(transform) if transform is owner else transform
                for transform in _flatten_transforms(transforms)
            ]
        )
        self.transform_count, self.is_entire_transform = transform_count, transforms[0] is owner
        self._owner_ref, self._default_dtype = weakref.ref(owner), torch.get_default_dtype()
        self._compose_type = type(owner) if type(owner).__name__ == "Compose" else None
        all_transforms = [nested for transform in transforms for nested in _iter_nested_transforms(transform)]
        hook_dicts = {
            id(hook_dict): hook_dict
            for transform in all_transforms
            for hook_dict in torch_private.get_forward_hook_dicts(transform)
        }
        has_color_jitter = any(type(transform).__name__ == "ColorJitter" for transform in all_transforms)
        watched = {
            id(value): value
            for value in [owner, *all_transforms, *(_ENHANCER_TYPES if has_color_jitter else ())]
        }
        self._settings_watcher = NamespaceChangeDetector(
            [*map(vars, watched.values()), *hook_dicts.values()], check_contents=True
        )
        # A dataset's `__getitem__` may monkeypatch these for the duration of one call.
        bases = {base for transform in all_transforms for base in type(transform).__mro__}
        namespaces: list[object] = [base for base in bases if base.__module__.startswith(_V1_MODULE)]
        namespaces += [sys.modules[f"{_V1_MODULE}.{name}"] for name in ("functional", "_functional_pil")]
        namespaces += [Image.Image, ImageOps, *([Image, ImageEnhance] if has_color_jitter else [])]
        self._code_watcher = NameChangeDetector(map(vars, namespaces), _BYPASSED_NAME_PATTERN)
        transform_names = ", ".join(type(transform).__name__ for transform in self.sequence.transforms)
        name = f"compiled Compose for {transform_names}"
        nested_transforms = [
            nested for transform in self.sequence.transforms for nested in _iter_nested_transforms(transform)
        ]
        settings = repr(
            [
                sequence_type,
                *(
                    (type(transform), transform_rules.get_transform_settings(transform))
                    for transform in nested_transforms
                ),
            ]
        )
        self.verifier = get_verifier(name, ("PIL", "torch", "torchvision"), settings)

    def is_up_to_date(self) -> bool:
        """Returns whether nothing has changed since compilation. It is fast enough to call per sample."""
        is_changed = self._settings_watcher.has_changed() or self._code_watcher.has_changed()
        if not is_changed and self._default_dtype is torch.get_default_dtype():
            return True
        if (owner := self._owner_ref()) is not None:
            _compile_cache[owner] = _CompileCacheEntry(_CALLS_BEFORE_RECOMPILING)
        return False

    def can_apply(self, trace: BatchTrace, image: Any) -> bool:
        """Returns whether this may run on `image` now. The previous transform may have changed any state."""
        if isinstance(self.sequence, TensorTransformSequence):
            is_supported = self.sequence.supports_input(image) and self.is_up_to_date()
        else:
            is_supported = (
                tracing_state.trace is trace
                and get_channel_count(image) > 0
                and "transparency" not in image.info
                and self.is_up_to_date()
                # A load that raises must do so after consuming the same random numbers as in eager mode.
                and lazy_image.can_load_safely(trace, image)
                and (lazy_image.get_plan(trace, image) is not None or lazy_image.can_copy_image(image))
            )
        return is_supported and (
            not self.verifier.is_check_due(count_pixels(image)) or self.passes_check(image)
        )

    def passes_check(self, value: Any, open_image: Callable[[], Image.Image] | None = None) -> bool:
        """Compares the compiled and eager results on `value`, starting from the current RNG state.

        `value` is an image, a tensor, or the ImagePlan of the image that `open_image` returns.
        """

        def create_input(trace: BatchTrace) -> Any:
            return (
                lazy_image.create_lazy_image(trace, value, {})
                if type(value) is ImagePlan
                else copy_into_trace(value, trace)
            )

        def run_compiled() -> object:
            with create_scratch_trace() as trace:
                return self.apply_transforms(trace, create_input(trace))

        def run_eagerly() -> object:
            real_input = open_image() if open_image else evaluate_copy(value)
            transforms = self.sequence.transforms
            return (
                self._compose_type(transforms)(real_input)
                if self._compose_type
                else transforms[0](real_input)
            )

        return call_without_tracing(
            self.verifier.check_result, run_compiled, run_eagerly, count_pixels(value)
        )

    def apply_transforms(self, trace: BatchTrace, image: Any) -> Any:
        if isinstance(self.sequence, TensorTransformSequence):
            return self.sequence.apply_to_tensor(trace, image)
        if (plan := lazy_image.get_plan(trace, image)) is not None:
            return self.sequence.apply_to_plan(trace, plan, copy_image_info(image))
        # The random parameters are sampled first, so that only the pixels that they select are copied.
        return self.sequence.apply_to_plan(
            trace, ImagePlan(ImageSource(None), (), get_image_shape(image)), copy_image_info(image), image
        )


def _get_roles(get_role: Callable[[TorchvisionTransform], str], transform: TorchvisionTransform) -> str:
    is_known = all(map(_is_supported_transform, _iter_nested_transforms(transform)))
    return "".join(map(get_role, _flatten_transforms([transform]))) if is_known else "?"


def _find_compilable_sequences(
    transform: TorchvisionTransform,
) -> Iterator[tuple[int, Sequence[TorchvisionTransform], int, type[TransformSequence]]]:
    """Yields (start index, transforms, transform count, sequence type) for each compilable sequence.

    If all of `transform` is compilable, the list of transforms is `[transform]`.
    """
    members = transform.transforms if type(transform).__name__ == "Compose" else [transform]
    if type(members) not in (list, tuple):
        return
    roles = {
        sequence_type: [_get_roles(get_role, member) for member in members]
        for sequence_type, (get_role, _) in _SEQUENCE_MATCHERS.items()
    }
    start = 0
    while start < len(members):
        candidates = itertools.product(range(len(members), start, -1), _SEQUENCE_MATCHERS)
        matches = (
            (end, sequence_type)
            for end, sequence_type in candidates
            if _SEQUENCE_MATCHERS[sequence_type][1].fullmatch("".join(roles[sequence_type][start:end]))
        )
        end, sequence_type = next(matches, (start, TransformSequence))
        if end > start:
            is_whole = end - start == len(members) and _is_supported_transform(transform)
            yield start, [transform] if is_whole else members[start:end], end - start, sequence_type
        start = max(end, start + 1)


def list_compose_loops() -> list[Callable[..., Any]]:
    """Returns the method that loops over the transforms, for each imported Compose class."""
    names = {_V1_MODULE: "__call__", _V2_MODULE: "forward"}
    return [
        getattr(sys.modules[module].Compose, name) for module, name in names.items() if module in sys.modules
    ]


def _can_replace_loop() -> bool:
    """Returns whether the hook's loop may replace Compose's, around transforms that cannot be run twice."""
    if libraries.compute_fingerprint("torchvision").is_validated:
        return True
    fingerprints = set(map(libraries.compute_function_fingerprint, list_compose_loops()))
    if not (is_validated := fingerprints <= libraries.read_validated_fingerprints()):
        fallback.record_fallbacks(
            {"compiled Compose for part of a pipeline": "this torchvision's Compose has unvalidated code"}
        )
    return is_validated


def _compile_transform(transform: TorchvisionTransform) -> dict[int, CompiledCompose]:
    compiled_by_index = {}
    for index, members, transform_count, sequence_type in _find_compilable_sequences(transform):
        if members[0] is not transform and not _can_replace_loop():
            continue
        compiled = CompiledCompose(transform, members, transform_count, sequence_type)
        if compiled.verifier.passes_self_test(
            functools.partial(passes_quick_test, compiled.sequence),
            functools.partial(passes_wide_test, compiled.sequence),
        ):
            compiled_by_index[index] = compiled
    return compiled_by_index


def get_compiled_composes(
    trace: BatchTrace, transform: TorchvisionTransform, compile_now: bool = False
) -> dict[int, CompiledCompose]:
    """Returns the compiled sequences of `transform`, a Compose or a single transform, by start index.

    They are compiled on the second call for `transform`, or on the first if `compile_now` is true.
    """
    if not type(transform).__module__.startswith(_V1_MODULE):
        return {}
    if (entry := _compile_cache.get(transform)) is None:
        entry = _compile_cache[transform] = _CompileCacheEntry(_CALLS_BEFORE_COMPILING)
    if entry.calls_until_compile and trace.remaining_compilations > 0:
        entry.calls_until_compile = 0 if compile_now else entry.calls_until_compile - 1
        if entry.calls_until_compile:
            return {}
        trace.remaining_compilations -= 1
        if (
            patch_detection.PILLOW_DETECTOR.find_patched_name()
            or patch_detection.TORCHVISION_DETECTOR.find_patched_name()
        ):
            # A change detector created now would record the monkeypatch as the original.
            entry.calls_until_compile = _CALLS_BEFORE_RECOMPILING
            return {}
        is_validated = libraries.compute_fingerprint("torchvision").is_validated
        with (
            fallback.fall_back_on_error("compiled Compose"),
            isolate_calls(block_other_rngs=not is_validated),
        ):
            entry.compiled_by_index = call_without_tracing(_compile_transform, transform)
    return entry.compiled_by_index
