"""Applies and reverts temporary patches to other libraries. `patch_registry.py` lists all targets."""

import functools
import inspect
import sys
from collections.abc import Callable
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from fastload.system.process_state import FORK_LOCK

# Takes the original, and returns its replacement or None to skip the patch.
ReplacementFactory = Callable[[Any], Any]

_MISSING = object()


def _compile_trampoline(code: CodeType, default_count: int) -> CodeType:
    """Returns code with the parameters of `code`, which calls `replacement` on the constant "<patch>".

    The last `default_count` positional parameters are passed by keyword where possible. All keywords go
    through the constant's `remove_defaults`.
    """
    names = iter(code.co_varnames)
    positional, keyword_only = [*islice(names, code.co_argcount)], [*islice(names, code.co_kwonlyargcount)]
    var_positional = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    var_keyword = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(var_positional or ["*"] * bool(keyword_only)), *keyword_only, *var_keyword]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    split_index = max(code.co_posonlyargcount, len(positional) - (0 if var_positional else default_count))
    arguments = [*positional[:split_index], *var_positional, *var_keyword]
    if keywords := [f"{name!r}: {name}" for name in (*positional[split_index:], *keyword_only)]:
        arguments.append(f"**'<patch>'.remove_defaults({{{', '.join(keywords)}}})")
    source = f"lambda {', '.join(parameters)}: '<patch>'.replacement({', '.join(arguments)})"
    trampoline: CodeType = eval(compile(source, __file__, "eval")).__code__
    return trampoline.replace(
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=_compile_trampoline.__code__.co_firstlineno,
    )


class CodePatch:
    """Replaces the `__code__` of a Python function instead of rebinding its name.

    The patch therefore applies to every reference, including `from ... import`, aliases and torchvision's
    kernel registry. It also does not interfere with what `mock.patch` and similar tools save and restore.
    The new code has the same parameters, so the function's current `__defaults__` still apply.
    """

    def __init__(self, owner: object, name: str, create_replacement: ReplacementFactory) -> None:
        self._owner, self._name, self._create_replacement = owner, name, create_replacement
        self._function: FunctionType | None = None

    def _build_patched_code(self, function: object) -> None:
        if not isinstance(function, FunctionType) or function.__closure__:
            return
        self._original_code = function.__code__
        self._original_function = FunctionType(
            self._original_code, function.__globals__, None, function.__defaults__
        )
        self._original_function.__kwdefaults__ = dict(function.__kwdefaults__ or {}) or None
        del functools.update_wrapper(self._original_function, function).__wrapped__
        if replacement := self._create_replacement(self._original_function):
            code, defaults = self._original_code, function.__defaults__ or ()
            self.replacement = replacement
            self._defaults = dict(
                zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
            )
            self._defaults.update(function.__kwdefaults__ or {})
            template = _compile_trampoline(code, len(defaults))
            self._patched_code = template.replace(
                co_consts=tuple(
                    self if constant == "<patch>" else constant for constant in template.co_consts
                )
            )
            self._function = function

    def remove_defaults(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns `keywords` without the values that the original function would supply itself."""
        for name, default in self._defaults.items():
            if keywords.get(name, _MISSING) is default:
                del keywords[name]
        return keywords

    def apply(self) -> None:
        if self._function is None:
            self._build_patched_code(getattr(self._owner, self._name, None))
        if self._function and self._function.__code__ is self._original_code:
            self._function.__code__ = self._patched_code
            vars(self._function)["__wrapped__"] = self._original_function  # for `inspect`

    def undo(self) -> None:
        if self._function and self._function.__code__ is self._patched_code:
            self._function.__code__ = self._original_code
            del vars(self._function)["__wrapped__"]


class AttributePatch:
    """Rebinds an attribute, such as a C function. If it is missing, `create_replacement` receives None."""

    def __init__(self, owner: object, name: str, create_replacement: ReplacementFactory) -> None:
        self._owner, self._name, self._create_replacement = owner, name, create_replacement
        self._owner_dict_value = self._original = _MISSING
        self._replacement = None

    def apply(self) -> None:
        if (original := getattr(self._owner, self._name, None)) is self._replacement is not None:
            return
        self._owner_dict_value = vars(self._owner).get(self._name, _MISSING)
        if original is not self._original:
            self._original, self._replacement = original, self._create_replacement(original)
        if self._replacement is not None:
            setattr(self._owner, self._name, self._replacement)

    def undo(self) -> None:
        if vars(self._owner).get(self._name, _MISSING) is not self._replacement:
            return  # other code has patched it since `apply`
        if self._owner_dict_value is _MISSING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._owner_dict_value)


Patch = CodePatch | AttributePatch


class PatchGroup:
    """Reference-counted patches that stay applied while any thread has acquired the group.

    A target has the form "module:path". It is patched once its replacement is registered and its module is
    imported. Patches change under `FORK_LOCK`, so a child process never inherits a partially applied group.
    """

    def __init__(self, *targets: str) -> None:
        self.targets = targets
        # Targets whose modules had not been imported at the last `acquire`.
        self._unresolved_targets: dict[str, tuple[type[Patch], ReplacementFactory]] = {}
        self._patches: list[Patch] = []
        self._reference_count = 0

    def register_replacement(
        self, target: str, patch_class: type[Patch], create_replacement: ReplacementFactory
    ) -> None:
        """Registers the factory for the replacement of `target`, which must be in `self.targets`."""
        assert target in self.targets, f"system/patch_registry.py must list {target}"
        self._unresolved_targets[target] = patch_class, create_replacement

    def acquire(self) -> None:
        with FORK_LOCK:
            self._reference_count += 1
            if self._reference_count == 1:
                self._resolve_targets()
                for patch in self._patches:
                    patch.apply()

    def release(self) -> None:
        with FORK_LOCK:
            self._reference_count -= 1
            for patch in () if self._reference_count else self._patches:
                patch.undo()

    def set_enabled(self, is_enabled: bool) -> None:
        """Applies or reverts the patches idempotently, for a group that is not reference-counted."""
        with FORK_LOCK:
            self._reference_count = 0 if is_enabled else 1
            (self.acquire if is_enabled else self.release)()

    def _resolve_targets(self) -> None:
        for target in list(self._unresolved_targets):
            module, _, path = target.partition(":")
            owner, (*parent_names, name) = sys.modules.get(module), path.split(".")
            for parent_name in parent_names:
                owner = getattr(owner, parent_name, None)
            if owner is not None:
                patch_class, create_replacement = self._unresolved_targets.pop(target)
                self._patches.append(patch_class(owner, name, create_replacement))
