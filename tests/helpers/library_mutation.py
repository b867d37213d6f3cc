"""Simulates new jobs and other releases of a library, inside the test's process."""

import inspect
import textwrap
import weakref
import zlib
from types import FunctionType

import numpy as np
import torch
from PIL import Image

from fastload.image.jpeg import turbojpeg_decoder
from fastload.system import fallback, patch_registry
from fastload.tracing.compose import compiler
from fastload.verification import libraries, verifier


def start_new_job(monkeypatch):
    """Discards this process's verification state. The journal file stays, as it does between real jobs."""
    monkeypatch.setattr(verifier, "_state", verifier._VerificationState())
    monkeypatch.setattr(fallback, "_logged_names", set())
    monkeypatch.setattr(compiler, "_compile_cache", weakref.WeakKeyDictionary())
    libraries.compute_fingerprint.cache_clear()
    turbojpeg_decoder._load_decoder.cache_clear()


def set_validated(monkeypatch, is_validated):
    """Makes every fingerprint count as validated, or none."""
    monkeypatch.setattr(libraries.LibraryFingerprint, "is_validated", is_validated)


def skip_self_tests(monkeypatch):
    """Simulates a difference that no generated input shows."""
    monkeypatch.setattr(verifier.FastPathVerifier, "_run_self_tests", lambda *_: None)


def _replace_code(monkeypatch, function, source):
    namespace = {}
    # Annotations may name types that the library imports only for type checkers.
    exec(f"from __future__ import annotations\n{source}", function.__globals__, namespace)
    monkeypatch.setattr(function, "__code__", inspect.unwrap(namespace[function.__name__]).__code__)
    libraries.compute_fingerprint.cache_clear()
    for patch in patch_registry.IMAGE_PATCHES._patches:
        if getattr(patch, "_function", None) is function:  # it has saved the earlier code
            monkeypatch.setattr(patch, "__dict__", {**vars(patch), "_function": None})


def edit_function(monkeypatch, owner, name, old_source, new_source):
    """Changes the code of a library's function, as another release might. It still counts as library code."""
    function = inspect.unwrap(inspect.getattr_static(owner, name))
    source = textwrap.dedent(inspect.getsource(function))
    assert old_source in source
    _replace_code(monkeypatch, function, source.replace(old_source, new_source))


def corrupt_sometimes(value, period=20):
    """Returns an image or tensor with one level changed, for one content in `period`, or else `value`."""
    if not isinstance(value, Image.Image | torch.Tensor):
        return value
    pixels = np.array(value) if isinstance(value, Image.Image) else value.numpy().copy()
    if pixels.size < 500 or zlib.crc32(pixels.tobytes()) % period:
        return value
    pixels[tuple(length // 2 for length in pixels.shape)] = 0 if pixels.mean() > 127 else 255
    if isinstance(value, torch.Tensor):
        return value.clone().copy_(torch.from_numpy(pixels))
    corrupted = value.copy()
    corrupted.frombytes(pixels.tobytes())
    return corrupted


def mutate_results(monkeypatch, owner, name, change_result=corrupt_sometimes):
    """Edits a library's function so that each of its results goes through `change_result`."""
    function = inspect.unwrap(inspect.getattr_static(owner, name))
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    monkeypatch.setitem(function.__globals__, "_MUTATION", (change_result, original))
    source = f"def {function.__name__}(*args, **kwargs): return _MUTATION[0](_MUTATION[1](*args, **kwargs))"
    _replace_code(monkeypatch, function, source)
