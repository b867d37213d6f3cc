"""Hooks, each of which replaces a Pillow or torchvision function and returns its result as a lazy value.

A hook falls back to the original function if its library is monkeypatched or if its self-test fails.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageEnhance

from fastload.image.pixels import make_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.image.wide_examples import generate_images
from fastload.inspection import patch_detection
from fastload.metrics.counters import MaterializationReason, MaterializingCall
from fastload.system import fallback, patch_registry
from fastload.system.compat.torch_private import is_profiling
from fastload.system.monkeypatch import CodePatch
from fastload.tracing import lazy_image
from fastload.tracing.copying import count_pixels, create_scratch_trace, evaluate_copy
from fastload.tracing.trace import BatchTrace, call_without_tracing, tracing_state
from fastload.verification.verifier import are_results_equal, get_verifier

# A handler receives the trace and then the call's arguments. It returns the result or one of these sentinels.
RUN_ORIGINAL: Any = object()  # run the original, and trace the calls that it makes
# materialize the image and run the original: the call is unsupported or may raise
UNTRACEABLE: Any = object()

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])
ExampleCall = Callable[[Image.Image], object]  # calls the hooked function on an RGB or grayscale image

HOOKS_BY_TARGET: dict[str, "TracingHook"] = {}

_WIDE_TEST_IMAGE_COUNT = 12  # for each of RGB and grayscale
_ENHANCER_TYPES = (ImageEnhance.Brightness, ImageEnhance.Contrast)


class TracingHook:
    """Connects a target in `patch_registry.IMAGE_PATCHES` to its handler."""

    def __init__(
        self, target: str, handler: Callable[..., Any], example_call: ExampleCall, should_check_results: bool
    ) -> None:
        self.module_name, _, path = target.partition(":")
        self.name = path if "." in path else f"{self.module_name.rpartition('.')[2]}.{path}"
        self._target, self._handler, self._example_call = target, handler, example_call
        self._should_check_results = should_check_results
        package_name = self.module_name.partition(".")[0]
        self._libraries = (
            [patch_detection.PILLOW_DETECTOR]
            if package_name == "PIL"
            else [patch_detection.PILLOW_DETECTOR, patch_detection.TORCHVISION_DETECTOR]
        )
        self._module_names = ["PIL"] if package_name == "PIL" else sorted({"PIL", "torch", package_name})
        patch_registry.IMAGE_PATCHES.register_replacement(target, CodePatch, self._create_replacement)

    def is_enabled(self, trace: BatchTrace) -> bool:
        """Returns whether this hook may trace. The answer is computed once for each `trace`."""
        enabled = trace.enabled_hooks
        if self not in enabled:
            for library in self._libraries:
                if library not in enabled:
                    enabled[library] = not (patched_name := library.find_patched_name())
                    if patched_name:
                        trace.counters.forced[
                            MaterializingCall(patched_name, MaterializationReason.FALLBACK)
                        ] += 1
                        fallback.record_fallbacks(
                            {"tracing images": f"{patched_name} has been replaced in this process"}
                        )
            enabled[self] = all(enabled[library] for library in self._libraries) and self._passes_self_test(
                enabled
            )
        return enabled[self]

    def _passes_self_test(self, enabled_hooks: dict[object, bool]) -> bool:
        variant = self._target, is_profiling()  # fewer values stay lazy under torch.profiler
        self._verifier = get_verifier(f"tracing {self.name}", self._module_names, variant)
        return self._verifier.is_verified or call_without_tracing(
            self._verifier.passes_self_test,
            lambda: self._matches_on_images(
                enabled_hooks, [make_test_pixels(3, 12, 16), make_test_pixels(1, 12, 16)]
            ),
            lambda: self._matches_on_images(enabled_hooks, _generate_wide_test_images()),
        )

    def _create_replacement(self, original: Callable[..., Any]) -> Callable[..., Any] | None:
        def call_hook(*arguments: Any, **keywords: Any) -> Any:
            if (trace := tracing_state.trace) is None:
                return original(*arguments, **keywords)
            result, reason, is_check_due = UNTRACEABLE, MaterializationReason.FALLBACK, False
            if trace.enabled_hooks.get(self) or self.is_enabled(trace):
                reason, verifier = MaterializationReason.UNSUPPORTED_ARGUMENTS, self._verifier
                pixel_count = 0 if verifier.is_validated else max(map(count_pixels, arguments), default=0)
                if is_check_due := self._should_check_results and verifier.is_check_due(pixel_count):
                    arguments = tuple(map(_memoize_if_function, arguments))
                    keywords = {name: _memoize_if_function(value) for name, value in keywords.items()}
                try:
                    result = self._handler(trace, *arguments, **keywords)
                except TypeError as error:
                    # The error came from inside the handler, not from a signature mismatch. Both are
                    # TypeErrors, and binding the signature first would slow every call.
                    if error.__traceback__ and error.__traceback__.tb_next:
                        raise
            if result is not UNTRACEABLE and result is not RUN_ORIGINAL:
                if not is_check_due or self._passes_check(original, arguments, keywords, result, pixel_count):
                    return result
                result, reason = UNTRACEABLE, MaterializationReason.FALLBACK
                trace.enabled_hooks[self] = not verifier.failure_reason
            if result is UNTRACEABLE and arguments and (lazy := lazy_image.get_lazy_image(arguments[0])):
                lazy.trace.materialize_value(lazy, self.name, reason)
            return original(*arguments, **keywords)

        return call_hook if patch_detection.is_library_function(original) else None

    def _passes_check(
        self,
        original: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        result: Any,
        pixel_count: int,
    ) -> bool:
        """Compares the handler's `result` with that of `original` on real copies of the arguments."""

        def run_library() -> object:
            real_arguments = list(map(evaluate_copy, arguments))
            real_keywords = {name: evaluate_copy(value) for name, value in keywords.items()}
            if not is_constructor:
                return original(*real_arguments, **real_keywords)
            original(enhancer := object.__new__(type(arguments[0])), *real_arguments[1:], **real_keywords)
            return enhancer.degenerate

        is_constructor = bool(arguments) and isinstance(arguments[0], _ENHANCER_TYPES)
        lazy_result = arguments[0].degenerate if is_constructor else result
        return call_without_tracing(
            self._verifier.check_result,
            functools.partial(evaluate_copy, lazy_result),
            run_library,
            pixel_count,
        )

    def _matches_on_images(self, enabled_hooks: dict[object, bool], examples: Iterable[np.ndarray]) -> bool:
        info = {"comment": b"self-test"}

        def run_hook(pixels: np.ndarray) -> object:
            with create_scratch_trace() as trace:
                trace.enabled_hooks.update({**enabled_hooks, self: True})
                return self._example_call(
                    lazy_image.create_lazy_image(trace, ImagePlan.from_pixels(pixels), dict(info))
                )

        def run_library(pixels: np.ndarray) -> object:
            image = to_image(pixels)
            image.info.update(info)
            return self._example_call(image)

        return all(
            are_results_equal(functools.partial(run_hook, pixels), functools.partial(run_library, pixels))
            for pixels in examples
        )


def _memoize_if_function(argument: Any) -> Any:
    """Memoizes a user callback, such as `Image.point`'s, so that verification does not call it again."""
    is_function = callable(argument) and not isinstance(argument, type | Image.ImagePointHandler)
    return functools.cache(argument) if is_function else argument


def _generate_wide_test_images() -> Iterable[np.ndarray]:
    for channel_count in (3, 1):
        yield from itertools.islice(generate_images(channel_count, min_side=12), _WIDE_TEST_IMAGE_COUNT)


def register_hook(
    target: str, example_call: ExampleCall, should_check_results: bool = True
) -> Callable[[HandlerT], HandlerT]:
    """Returns a decorator that registers a function as the handler of `target`.

    Args:
        target: An entry of `patch_registry.IMAGE_PATCHES`.
        example_call: Calls the target on an image, for the self-test.
        should_check_results: Whether to compare sampled calls with the original. Pass False if the call has a
            side effect and cannot run twice. The handler must then verify its own results.
    """

    def register(handler: HandlerT) -> HandlerT:
        HOOKS_BY_TARGET[target] = TracingHook(target, handler, example_call, should_check_results)
        return handler

    return register
