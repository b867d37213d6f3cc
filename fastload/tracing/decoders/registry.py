"""The registry of decoders. Pillow's are in `pillow_files.py`, and plans use `image/prefix_cache.py`.

Unsupported files and arguments go to the original function, so errors always come from the library itself.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastload.cache.memoize import CacheableCall
from fastload.inspection.patch_detection import (
    NUMPY_LOAD_DETECTOR,
    TORCH_LOAD_DETECTOR,
    PatchDetector,
    has_unpatched_open,
)
from fastload.system import patch_registry
from fastload.system.compat import torch_private
from fastload.system.monkeypatch import AttributePatch, CodePatch
from fastload.tracing.decoders import arrays, files, images
from fastload.tracing.decoders.files import BoundDecoder
from fastload.tracing.decoders.images import JPEG_FORMATS, PNG_FORMATS
from fastload.tracing.trace import BatchTrace, tracing_state

_LITERAL_TYPES = (int, bool, str, type(None), torch.device)


class _DecoderSpec(NamedTuple):
    """Describes how to handle one third-party function. Either callback may decline by returning None."""

    name: str
    # Describes the call to the decode cache.
    create_cache_call: Callable[[Any, BoundDecoder], CacheableCall | None] | None = None
    # Computes the same result faster.
    fast_path: Callable[[BatchTrace, str, BoundDecoder, Any], object] | None = None
    # Whether `fast_path` runs before the cache lookup instead of on a miss. A plan does its own lookup.
    is_fast_path_first: bool = False
    # Monitors the Python code under the function, which neither `fast_path` nor a cache hit runs.
    patch_detector: PatchDetector | None = None

    def is_library_patched(self, trace: BatchTrace) -> bool:
        """Returns whether the script has replaced `open`, or a function that the decoder calls."""
        if self.patch_detector is None:
            return False
        if self.patch_detector not in trace.patched_names:
            trace.patched_names[self.patch_detector] = self.patch_detector.find_patched_name()
        return bool(trace.patched_names[self.patch_detector]) or not has_unpatched_open()

    def handle_call(self, trace: BatchTrace, original: BoundDecoder, file: object) -> object:
        if (
            self.fast_path
            and self.is_fast_path_first
            and (result := self.fast_path(trace, self.name, original, file)) is not None
        ):
            return result
        call = original
        if self.fast_path and not self.is_fast_path_first:
            call = dataclasses.replace(
                original, function=functools.partial(self._decode_with_fallback, trace, original)
            )
        is_literal = all(type(argument) in _LITERAL_TYPES for argument in (*call.args, *call.kwargs.values()))
        if (
            self.create_cache_call
            and is_literal
            and trace.should_use_cache(self.name)
            and (cache_call := self.create_cache_call(file, call))
        ):
            cache_call.decoder_name = self.name
            cache_call.arguments += repr([call.args, call.kwargs])
            return trace.decode_with_cache(cache_call)
        return call(file)

    def _decode_with_fallback(
        self, trace: BatchTrace, original: BoundDecoder, file: object, /, *_: object, **__: object
    ) -> object:
        assert self.fast_path
        result = self.fast_path(trace, self.name, original, file)
        return original(file) if result is None else result


def _create_tensor_decoder_spec(name: str, image_decoder: images.ImageDecoder | None = None) -> _DecoderSpec:
    return _DecoderSpec(
        name,
        files.create_bytes_call,
        image_decoder.decode_input if image_decoder else None,
        is_fast_path_first=True,
    )


# The public functions of both libraries call these operators after their own checks and warnings.
_TORCHVISION_OPS_TARGET, _TORCHCODEC_MODULE = (
    "torchvision.io.image:torch.ops.image",
    "torchcodec.decoders._image_decoders",
)
_C_DECODERS = {
    f"{_TORCHVISION_OPS_TARGET}.decode_image": _create_tensor_decoder_spec(
        "torchvision.decode_image", images.create_torchvision_decoder(JPEG_FORMATS + PNG_FORMATS)
    ),
    f"{_TORCHVISION_OPS_TARGET}.decode_jpeg": _create_tensor_decoder_spec(
        "torchvision.decode_jpeg", images.create_torchvision_decoder(JPEG_FORMATS)
    ),
    f"{_TORCHVISION_OPS_TARGET}.decode_png": _create_tensor_decoder_spec(
        "torchvision.decode_png", images.create_torchvision_decoder(PNG_FORMATS)
    ),
    f"{_TORCHCODEC_MODULE}:_decode_jpeg": _create_tensor_decoder_spec(
        "torchcodec.decode_jpeg", images.create_torchcodec_decoder(JPEG_FORMATS)
    ),
    f"{_TORCHCODEC_MODULE}:_decode_png": _create_tensor_decoder_spec(
        "torchcodec.decode_png", images.create_torchcodec_decoder(PNG_FORMATS)
    ),
    "cv2:imread": _DecoderSpec("cv2.imread", files.create_path_call, images.IMREAD_DECODER.decode_input),
    "cv2:imdecode": _DecoderSpec(
        "cv2.imdecode", files.create_bytes_call, images.IMDECODE_DECODER.decode_input
    ),
}
_PYTHON_DECODERS = {
    "numpy:load": _DecoderSpec(
        "numpy.load", fast_path=arrays.load_npy, is_fast_path_first=True, patch_detector=NUMPY_LOAD_DETECTOR
    ),
    "numpy:lib.npyio.NpzFile.__getitem__": _DecoderSpec(
        "NpzFile.__getitem__", arrays.create_npz_call, patch_detector=NUMPY_LOAD_DETECTOR
    ),
    "torch:load": _DecoderSpec(
        "torch.load", arrays.create_torch_load_call, patch_detector=TORCH_LOAD_DETECTOR
    ),
    "soundfile:read": _DecoderSpec("soundfile.read", arrays.create_soundfile_call),
}


class _DecoderWrapper:
    """Replaces a decoder. It is a callable object so that, like a C function, it never binds as a method."""

    def __init__(self, decoder: _DecoderSpec, original: Callable[..., object]) -> None:
        self._decoder, self.__wrapped__ = decoder, original

    def __call__(self, /, *arguments: Any, **keywords: Any) -> object:
        if (trace := tracing_state.trace) and arguments and not self._decoder.is_library_patched(trace):
            return self._decoder.handle_call(
                trace, BoundDecoder(self.__wrapped__, arguments[1:], keywords), arguments[0]
            )
        return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)  # a dataset may hold a reference to this wrapper


# These two functions return None for a decoder that a script or another package has already replaced.


def _wrap_c_decoder(decoder: _DecoderSpec, original: Any) -> _DecoderWrapper | None:
    is_opencv_function = inspect.isbuiltin(original) and decoder.name.endswith(f".{original.__name__}")
    return (
        _DecoderWrapper(decoder, original)
        if is_opencv_function or torch_private.is_operator(original)
        else None
    )


def _wrap_python_decoder(decoder: _DecoderSpec, library: str, original: Any) -> Callable[..., object] | None:
    is_unpatched = original.__globals__.get("__name__", "").partition(".")[0] == library
    return _DecoderWrapper(decoder, original).__call__ if is_unpatched else None


for _target, _decoder in _C_DECODERS.items():
    patch_registry.IMAGE_PATCHES.register_replacement(
        _target, AttributePatch, functools.partial(_wrap_c_decoder, _decoder)
    )
for _target, _decoder in _PYTHON_DECODERS.items():
    _replace = functools.partial(_wrap_python_decoder, _decoder, _target.partition(":")[0])
    patch_registry.IMAGE_PATCHES.register_replacement(_target, CodePatch, _replace)
