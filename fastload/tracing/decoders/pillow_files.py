"""Caches the output of Pillow's decoders, for files that an ImagePlan cannot represent.

On a cache hit, Pillow's `load` still runs, with a no-op decoder, and the pixels are copied in afterwards.
Pillow therefore still performs the rest of loading, such as reading a PNG's trailing chunks or transposing a
TIFF.
"""

import functools
import io
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fastload.cache.memoize import CacheableCall
from fastload.cache.serialization import estimate_nbytes
from fastload.inspection import patch_detection
from fastload.system import patch_registry
from fastload.system.compat.pillow_private import CORE_IMAGE_ATTRIBUTE, get_parsed_exif
from fastload.system.monkeypatch import AttributePatch, CodePatch
from fastload.tracing.decoders.files import get_file_identity, get_file_size, read_file_contents
from fastload.tracing.trace import BatchTrace, tracing_state

_LoadImageFn = Callable[[Any], Any]

_BYTES_PER_PIXEL = {
    "1": 1,
    "L": 1,
    "P": 1,
    "LA": 2,
    "I;16": 2,
    "RGB": 3,
    "RGBA": 4,
    "CMYK": 4,
    "I": 4,
    "F": 4,
}
_get_patch_detector = functools.cache(patch_detection.PatchDetector)


class _DecodeSkipState(threading.local):
    should_skip_decoding = False


_thread_state = _DecodeSkipState()


class _NoOpDecoder:
    """A Pillow decoder that reports completion without decoding anything."""

    pulls_fd = True

    def decode(self, data: bytes) -> tuple[int, int]:
        return -1, 0

    def setimage(self, *arguments: object) -> None:
        pass

    setfd = cleanup = setimage


def _load_without_decoding(load: _LoadImageFn, image: Image.Image) -> Any:
    _thread_state.should_skip_decoding = True
    try:
        return load(image)
    finally:
        _thread_state.should_skip_decoding = False


def _describe_geometry(image: Any) -> object:
    """Returns what decides the size and orientation of the loaded `image`, beyond its tile.

    Loading transposes a TIFF by its parsed EXIF, which the script may have edited. Its `size` is left out,
    because Pillow may replace that with the untransposed size while it loads.
    """
    if image.format != "TIFF":
        return image.size
    exif = get_parsed_exif(image)
    return None if exif is None else [exif.get(ExifTags.Base.Orientation)]


def _describe_load_settings(image: Any) -> str:
    """Describes everything except the file's bytes that determines the result of loading `image`."""
    return repr(
        [
            type(image),
            image.mode,
            _describe_geometry(image),
            image.tile,
            image.decoderconfig,
            list(image.info),  # XMP metadata can set a TIFF's orientation
            ImageFile.LOAD_TRUNCATED_IMAGES,
        ]
    )


def _get_image_state(image: Image.Image) -> object:
    return image.mode, image.size, repr(image.info), image.getpalette(), sorted(vars(image))


class _PillowLoadCall(CacheableCall):
    """Loads an opened image. The cached value is its pixels and the file position after decoding."""

    def __init__(self, image: Any, name: bytes, load: _LoadImageFn) -> None:
        self._image, self._file, self.source_key, self._load = image, image.fp, name, load
        self.decoder_name, self.arguments = type(image).__name__, _describe_load_settings(image)

    def run_eagerly(self) -> Any:
        return self._load(self._image)

    def estimate_sizes(self, result: Any) -> tuple[int, int] | None:
        nbytes = self._image.width * self._image.height * _BYTES_PER_PIXEL[self._image.mode]
        return get_file_size(self._file, self.source_key), nbytes

    def read_bytes(self) -> bytes:
        return read_file_contents(self._file)

    def decode_input(self, decoder_input: bytes) -> object:
        """Loads the file with and without decoding, as a self-test. Returns None if the states differ."""
        files = io.BytesIO(decoder_input), io.BytesIO(decoder_input)
        decoded, skipped = map(type(self._image), files)
        if _describe_load_settings(decoded) != self.arguments:  # for example, after `draft`
            return None
        load = type(decoded).load if decoded.format == "TIFF" else self._load  # a TIFF's `load` sets its size
        load(decoded)
        _load_without_decoding(load, skipped)
        if _get_image_state(decoded) != _get_image_state(skipped):
            return None
        position = files[0].tell() if files[0].tell() != files[1].tell() else None
        return np.frombuffer(decoded.tobytes(), np.uint8).copy(), position

    def build_result(self, value: Any) -> Any:
        (pixels, position), file = value, self._file
        access = _load_without_decoding(self._load, self._image)
        self._image.frombytes(pixels.data)
        if position is not None and not file.closed:
            file.seek(position)
        return access


def create_load_call(trace: BatchTrace, image: Any, load: _LoadImageFn) -> CacheableCall | None:
    """Returns the CacheableCall that loads `image`, or None if the decode cache should not be used."""
    module = type(image).__module__
    if not (
        module.startswith("PIL.")
        and image.mode in _BYTES_PER_PIXEL
        and vars(image).get(CORE_IMAGE_ATTRIBUTE, 0) is None
    ):
        return None
    if any(codec == "raw" or codec in Image.DECODERS for codec, *_ in image.tile):  # DECODERS are in Python
        return None
    if image.tell():  # later frames are not cached, and computing the key would read the whole file
        return None
    if (
        not trace.should_use_cache(type(image).__name__)
        or patch_detection.PILLOW_DETECTOR.find_patched_name()
        or _get_patch_detector(module).find_patched_name()
    ):
        return None
    return _PillowLoadCall(image, identity, load) if (identity := get_file_identity(image.fp)) else None


def _wrap_getdecoder(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_decoder(*arguments: Any, **keywords: Any) -> Any:
        return _NoOpDecoder() if _thread_state.should_skip_decoding else original(*arguments, **keywords)

    return get_decoder


def _wrap_load_libtiff(original: _LoadImageFn) -> _LoadImageFn:
    def load(image: Any) -> Any:
        trace = tracing_state.trace
        return (
            trace.decode_with_cache(call)
            if trace and (call := create_load_call(trace, image, original))
            else original(image)
        )

    return load


class _FrameDecodeCall(CacheableCall):
    """Reads the only frame from a WebP or AVIF decoder."""

    def __init__(self, decoder: str, data: bytes, arguments: object, get_frame: Callable[[], Any]) -> None:
        self.decoder_name, self.source_key, self.arguments = decoder, data, repr(arguments)
        self._get_frame = get_frame

    def run_eagerly(self) -> Any:
        return self._get_frame()

    def estimate_sizes(self, result: Any) -> tuple[int, int] | None:
        return result and (len(self.source_key), estimate_nbytes(result))

    def read_bytes(self) -> bytes:
        return self.source_key

    def decode_input(self, decoder_input: bytes) -> object:
        return self._get_frame()


class _SingleFrameDecoder:
    """Wraps a decoder that receives the whole file when the image is opened."""

    def __init__(self, real_decoder: Any, method_name: str, data: bytes, options: tuple[Any, ...]) -> None:
        self._real_decoder, self._method_name = real_decoder, method_name
        self._data, self._options = data, options

    def __getattr__(self, name: str) -> Any:
        return self._decode_frame if name == self._method_name else getattr(self._real_decoder, name)

    def _decode_frame(self, *arguments: object) -> Any:
        get_frame = functools.partial(getattr(self._real_decoder, self._method_name), *arguments)
        decoder_name = type(self._real_decoder).__name__
        data, self._data = self._data, b""
        if data and (trace := tracing_state.trace) and trace.should_use_cache(decoder_name):
            return trace.decode_with_cache(
                _FrameDecodeCall(decoder_name, data, (self._options, arguments), get_frame)
            )
        return get_frame()


def _wrap_decoder_class(method_name: str, frame_count_index: int, original: Any) -> Callable[..., Any] | None:
    def create_decoder(data: Any, *options: Any) -> Any:
        decoder, trace = original(data, *options), tracing_state.trace
        is_cacheable = (
            trace
            and trace.cpu_backend.memoizer
            and type(data) is bytes
            and decoder.get_info()[frame_count_index] == 1
        )
        return _SingleFrameDecoder(decoder, method_name, data, options) if is_cacheable else decoder

    return create_decoder if original else None


patch_registry.IMAGE_PATCHES.register_replacement("PIL.Image:_getdecoder", CodePatch, _wrap_getdecoder)
patch_registry.IMAGE_PATCHES.register_replacement(
    "PIL.TiffImagePlugin:TiffImageFile._load_libtiff", CodePatch, _wrap_load_libtiff
)
patch_registry.IMAGE_PATCHES.register_replacement(
    "PIL._webp:WebPAnimDecoder", AttributePatch, functools.partial(_wrap_decoder_class, "get_next", -2)
)
patch_registry.IMAGE_PATCHES.register_replacement(
    "PIL._avif:AvifDecoder", AttributePatch, functools.partial(_wrap_decoder_class, "get_frame", 1)
)
