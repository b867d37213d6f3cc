"""Decodes JPEG and PNG files for torchvision, torchcodec and OpenCV, if the pixels would be identical."""

import contextlib
import functools
import io
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastload.image import file_plans, native, png
from fastload.image.file_plans import DecodeRequest
from fastload.image.jpeg import native_decoder, turbojpeg_decoder
from fastload.image.jpeg.rows import CropBox, get_scratch_pixels
from fastload.image.pixels import encode_jpeg, make_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.image.tensor_plan import LookupTable, create_level_ramp
from fastload.image.wide_examples import generate_images
from fastload.metrics.counters import CpuDecodeReason
from fastload.system import fallback
from fastload.tracing.copying import count_pixels, create_scratch_trace, evaluate_copy
from fastload.tracing.decoders.files import (
    BoundDecoder,
    get_array_bytes,
    get_tensor_bytes,
    open_as_array,
    open_as_tensor,
)
from fastload.tracing.hook import HOOKS_BY_TARGET
from fastload.tracing.lazy_tensor import LazyTensor
from fastload.tracing.trace import BatchTrace, call_without_tracing
from fastload.verification.verifier import are_results_equal, get_verifier

# On a full JPEG, the native decoder is faster than libjpeg-turbo only in entropy decoding, and only with
# AVX2.
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MIN_JPEG_BYTES, _MAX_PIXELS_PER_BYTE = 8192, 4
_MAX_PIXELS = 1 << 23  # above this, filling the intermediate buffers cancels the speedup
_WIDE_TEST_IMAGE_COUNT = 24


class _InputAdapter(NamedTuple):
    """Handles one type of a decoder's first argument: a tensor, an array or a path."""

    read_bytes: Callable[[Any], bytes]  # returns empty bytes if the library must handle the argument
    open_input: Callable[[bytes], AbstractContextManager[object]]  # creates an argument, for the self-test


def _read_path(value: Any) -> bytes:
    """Returns the bytes of a JPEG or PNG path. The suffix check avoids reading other formats twice."""
    is_accepted_path = isinstance(value, Path) and _can_opencv_accept_paths()
    path = os.fspath(value) if isinstance(value, str) or is_accepted_path else ""
    if path.lower().endswith((".jpg", ".jpeg", ".png")) and path.isprintable() and os.path.isfile(path):
        with fallback.suppress_and_log(f"reading {path} for OpenCV"), io.FileIO(path) as file:
            return file.readall()
    return b""


@functools.cache
def _can_opencv_accept_paths() -> bool:
    with fallback.suppress_and_log("Path objects, which this OpenCV version rejects"):
        sys.modules["cv2"].haveImageWriter(Path("a.png"))
        return True
    return False


@contextlib.contextmanager
def _open_as_path(data: bytes) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=f".{file_plans.detect_image_format(data)}", buffering=0) as file:
        file.write(data)
        yield file.name


_TENSOR_INPUT = _InputAdapter(get_tensor_bytes, open_as_tensor)
_ARRAY_INPUT = _InputAdapter(get_array_bytes, open_as_array)
_PATH_INPUT = _InputAdapter(_read_path, _open_as_path)

# The parsers below take the call's other arguments, and return None if any is unsupported.

_CHANNEL_COUNTS_BY_READ_MODE = {0: None, 1: 1, 3: 3}  # by the value of an ImageReadMode


def _parse_torchvision_arguments(mode: object, apply_exif: object = False, /) -> DecodeRequest | None:
    is_known = type(mode) is int and mode in _CHANNEL_COUNTS_BY_READ_MODE and type(apply_exif) is bool
    return DecodeRequest(_CHANNEL_COUNTS_BY_READ_MODE[mode], apply_exif) if is_known else None  # type: ignore[index, arg-type]


def _parse_torchcodec_arguments(mode: object, dtype_code: object = 0, /) -> DecodeRequest | None:
    is_uint8_or_auto = dtype_code in (0, 2)  # auto is the file's own bit depth
    return _parse_torchvision_arguments(mode, True) if is_uint8_or_auto else None


def _parse_imdecode_arguments(flags: object) -> DecodeRequest | None:
    cv2 = sys.modules["cv2"]
    if type(flags) is not int or not native.IS_COMPILED or _has_opencv_size_limits():
        return None
    if flags == cv2.IMREAD_UNCHANGED:
        return DecodeRequest(None, uses_exif_orientation=False, is_bgr=True)
    color_flags = flags & ~cv2.IMREAD_IGNORE_ORIENTATION
    channel_counts = {cv2.IMREAD_GRAYSCALE: 1, cv2.IMREAD_COLOR: 3, getattr(cv2, "IMREAD_COLOR_RGB", None): 3}
    if color_flags not in channel_counts:
        return None
    return DecodeRequest(
        channel_counts[color_flags],
        uses_exif_orientation=color_flags == flags,
        is_bgr=color_flags == cv2.IMREAD_COLOR,
    )


def _parse_imread_arguments(flags: object = 1) -> DecodeRequest | None:
    return _parse_imdecode_arguments(flags)


@functools.cache
def _has_opencv_size_limits() -> bool:
    return any(name.startswith("OPENCV_IO_MAX_IMAGE") for name in os.environ)


# The functions below create the call's result from an ImagePlan, or return None if they cannot.


@functools.cache
def _get_interleaved_table(channel_count: int) -> LookupTable:
    return LookupTable(
        torch.from_numpy(create_level_ramp(channel_count).transpose(1, 2, 0).copy()).permute(2, 0, 1)
    )


def _create_lazy_tensor(trace: BatchTrace, plan: ImagePlan, request: DecodeRequest) -> torch.Tensor | None:
    # The plan may fall back to Pillow, so Pillow must be unpatched and pass its self-test.
    if not HOOKS_BY_TARGET["PIL.ImageFile:ImageFile.load"].is_enabled(trace):
        return None
    if plan.source.header:
        trace.cost_model.record_fast_decoder(plan)
    elif trace.offload:
        trace.counters.images_on_host[CpuDecodeReason.UNSUPPORTED_JPEG] += 1
    return LazyTensor.from_image_plan(
        trace, trace.register_source(plan), _get_interleaved_table(plan.shape[0])
    ).create_tensor()


def _is_native_decode_faster(jpeg_bytes: int, pixel_count: int) -> bool:
    is_detailed = jpeg_bytes >= _MIN_JPEG_BYTES and pixel_count <= min(
        jpeg_bytes * _MAX_PIXELS_PER_BYTE, _MAX_PIXELS
    )
    return is_detailed and _HAS_AVX2 and turbojpeg_decoder.can_use_native_decoder()


def _create_array(trace: BatchTrace, plan: ImagePlan, request: DecodeRequest) -> np.ndarray | None:
    (channels, height, width), source = plan.shape, plan.source
    if source.header:
        if not _is_native_decode_faster(len(source.data), height * width):
            return None
        if (
            region := native_decoder.decode_crop(source.data, source.header, CropBox(0, 0, height, width))
        ) is None:
            return None
        trace.counters.native["decode"] += 1
        planes = region.pixels.transpose(2, 0, 1)
    else:
        assert source.pixels is not None
        # Copy through a planar buffer, because only copies to and from that layout use SIMD.
        native.copy_into(source.pixels, planes := get_scratch_pixels(*source.pixels.shape))
    out = np.empty((height, width, channels) if channels > 1 else (height, width), np.uint8)
    planes = np.broadcast_to(planes[::-1] if request.is_bgr else planes, plan.shape)
    native.copy_into(planes, np.atleast_3d(out).transpose(2, 0, 1))
    trace.has_sources = True  # so the next batch is traced too
    return out


class ImageDecoder(NamedTuple):
    """The fast path that replaces one third-party image decoder."""

    formats: tuple[str, ...]
    input_adapter: _InputAdapter
    parse_arguments: Callable[..., DecodeRequest | None]
    create_result: Callable[[BatchTrace, ImagePlan, DecodeRequest], object]

    @property
    def is_lazy(self) -> bool:
        """Whether the result is a lazy tensor, whose plan does its own decode cache lookup."""
        return self.create_result is _create_lazy_tensor

    def decode_input(self, trace: BatchTrace, decoder_name: str, call: BoundDecoder, value: object) -> object:
        """Returns the same result as `call(value)`, or None if the library must decode `value`."""
        request = None
        with fallback.suppress_and_log(f"the arguments of {decoder_name}"):
            request = self.parse_arguments(*call.args, **call.kwargs)
        data = self.input_adapter.read_bytes(value) if request else b""
        if request is None or (file_format := file_plans.detect_image_format(data)) not in self.formats:
            return None
        verifier = get_verifier(
            f"decoding {file_format} files for {decoder_name}", (decoder_name.partition(".")[0],), request
        )
        compare = functools.partial(_compare_with_library, self, call, request)
        if not verifier.is_verified and not call_without_tracing(
            verifier.passes_self_test,
            lambda: compare(_create_quick_examples(file_format)),
            lambda: compare(_generate_wide_examples(file_format)),
        ):
            return None
        result = self.decode_bytes(trace, data, request)
        pixel_count = math.prod(result.shape[:2]) if isinstance(result, np.ndarray) else count_pixels(result)
        if result is None or not verifier.is_check_due(pixel_count):
            return result
        is_match = call_without_tracing(
            verifier.check_result,
            lambda: _attach_strides(evaluate_copy(result)),
            lambda: _attach_strides(call(value)),
            pixel_count,
        )
        return result if is_match else None

    def decode_bytes(self, trace: BatchTrace, data: bytes, request: DecodeRequest) -> object:
        plan = file_plans.create_file_plan(
            data, request, trace.cpu_backend.cache if self.is_lazy else None, trace.counters
        )
        return plan and self.create_result(trace, plan, request)


JPEG_FORMATS, PNG_FORMATS = ("JPEG",), ("PNG",)
IMREAD_DECODER = ImageDecoder(JPEG_FORMATS + PNG_FORMATS, _PATH_INPUT, _parse_imread_arguments, _create_array)
IMDECODE_DECODER = ImageDecoder(
    JPEG_FORMATS + PNG_FORMATS, _ARRAY_INPUT, _parse_imdecode_arguments, _create_array
)


def create_torchvision_decoder(formats: tuple[str, ...]) -> ImageDecoder:
    return ImageDecoder(formats, _TENSOR_INPUT, _parse_torchvision_arguments, _create_lazy_tensor)


def create_torchcodec_decoder(formats: tuple[str, ...]) -> ImageDecoder:
    return ImageDecoder(formats, _TENSOR_INPUT, _parse_torchcodec_arguments, _create_lazy_tensor)


def _create_quick_examples(file_format: str) -> list[bytes]:
    if file_format == "PNG":
        return [png.create_example_file(mode) for mode in ("L", "RGB", "RGBA")]
    image = to_image(make_test_pixels(3, 99, 107))
    color_files = [encode_jpeg(image, quality=95, subsampling=subsampling) for subsampling in range(3)]
    return [*color_files, encode_jpeg(image.convert("L"), quality=95)]


def _generate_wide_examples(file_format: str) -> Iterator[bytes]:
    for index, pixels in enumerate(
        itertools.islice(generate_images(3, min_side=128), _WIDE_TEST_IMAGE_COUNT)
    ):
        image = to_image(pixels).convert("L" if index % 4 == 3 else "RGB")
        image.save(file := io.BytesIO(), file_format, quality=100 - 3 * index, subsampling=index % 3)
        yield file.getvalue()


def _attach_strides(result: Any) -> object:
    """Adds an array's strides, which a comparison includes only for tensors."""
    return result, result.strides if isinstance(result, np.ndarray) else None


def _compare_with_library(
    decoder: ImageDecoder, call: Callable[[object], object], request: DecodeRequest, examples: Iterable[bytes]
) -> bool:
    def run_library(data: bytes) -> object:
        with decoder.input_adapter.open_input(data) as value:
            return _attach_strides(call(value))

    def run_fast_path(data: bytes) -> object:
        with create_scratch_trace() as trace:
            result = decoder.decode_bytes(trace, data, request)
        return run_library(data) if result is None else _attach_strides(result)

    return all(
        are_results_equal(functools.partial(run_fast_path, data), functools.partial(run_library, data))
        for data in examples
    )
