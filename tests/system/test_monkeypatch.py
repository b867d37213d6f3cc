"""A function under a CodePatch binds its arguments as the original does."""

import types

import pytest

from fastload.system.monkeypatch import CodePatch


def bind_optional(first, second=2, third=3, *, fourth=4):
    return first, second, third, fourth


def bind_variadic(first, second=2, *arguments, fourth=4, **keywords):
    return first, second, arguments, fourth, keywords


def bind_positional_only(first, second=2, /, third=3, **keywords):
    return first, second, third, keywords


@pytest.mark.parametrize("function", [bind_optional, bind_variadic, bind_positional_only])
def test_patched_function_binds_like_original(function, monkeypatch):
    def run_calls():
        with monkeypatch.context() as context:
            results = [function(1), function(1, 5, 6), function(1, third=6, fourth=7)]
            context.setattr(function, "__defaults__", (8,) * len(function.__defaults__))
            context.setattr(function, "__kwdefaults__", {"fourth": 9})
            results += [function(1), function(1, 2)]
        return results, function.__code__.co_varnames, function.__code__.co_argcount

    expected, original_code = run_calls(), function.__code__
    patch = CodePatch(types.SimpleNamespace(function=function), "function", lambda original: original)
    patch.apply()
    try:
        assert function.__code__ is not original_code
        assert run_calls() == expected
    finally:
        patch.undo()
