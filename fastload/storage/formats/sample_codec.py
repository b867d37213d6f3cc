"""Encodes a sample of any structure as one record, without pickle. docs/pack-format.md specifies the format.

A record is an outline (the sample's structure and small values, in MessagePack), followed by the blobs (the
bytes of large values) in the order in which the outline refers to them.
"""

import contextlib
import io
import itertools
import math
import re
import struct
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from PIL import Image

MAX_DEPTH, MAX_NDIM = 32, 32
MAX_OUTLINE_BYTES, MAX_RECORD_BYTES = 64 << 20, 2**31 - 1
_LENGTH_STRUCT = struct.Struct("<I")
# In the outline, every value other than a number, a string or None is an array that starts with one of these
# tags.
(
    TAG_LIST,
    TAG_TUPLE,
    TAG_DICT,
    TAG_ORDERED_DICT,
    TAG_SIZE,
    TAG_BYTES,
    TAG_BYTEARRAY,
    TAG_BIG_INT,
    TAG_COMPLEX,
) = range(9)
TAG_ARRAY, TAG_SCALAR, TAG_TENSOR, TAG_TV_TENSOR, TAG_IMAGE_FILE, TAG_PIXELS, TAG_IMAGE_FRAME = range(9, 16)
_SEQUENCE_TAGS: dict[Any, int] = {list: TAG_LIST, tuple: TAG_TUPLE, torch.Size: TAG_SIZE}
_MAPPING_TAGS: dict[Any, int] = {dict: TAG_DICT, OrderedDict: TAG_ORDERED_DICT}
_PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str})
_NUMPY_DTYPE_PATTERN = re.compile(r"[<>|][biufcmMSU]\d{1,9}(\[\d{0,9}[A-Za-z]{1,2}\])?")
_TORCH_DTYPE_PATTERN = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)|float8_\w+|complex(32|64|128)")
_TV_TENSOR_NAMES = ("Image", "Mask", "Video", "BoundingBoxes", "KeyPoints")
_MAX_DEFLATE_RATIO = 0.9
_STRIP_PIXELS = 1 << 20


class OriginalImageFile(NamedTuple):
    """An image file that reproduces an image when it is opened and, if `mode` is set, converted to `mode`."""

    data: bytes
    mode: str | None
    info: dict[Any, Any]  # the `info` of the resulting image
    frame: int = 0  # the frame to seek to, or 0 to keep the initial one


class UnsupportedValueError(TypeError):
    """A sample contains a value that cannot be encoded. `field_path` locates it in the sample."""

    def __init__(self, reason: str) -> None:
        self.reason, self.field_path = reason, ""

    def __str__(self) -> str:
        return f"sample{self.field_path} {self.reason}"


def iter_pixel_strips(image: Image.Image) -> Iterator[bytes]:
    """Yields `image.tobytes()` in parts, so that a large image is never copied whole."""
    rows = max(1, _STRIP_PIXELS // max(1, image.width))
    if image.height <= rows:
        yield image.tobytes()
        return
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height))).tobytes()


def _iter_array_bytes(array: np.ndarray) -> Iterator[Any]:
    yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _iter_tensor_bytes(tensor: torch.Tensor) -> Iterator[Any]:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    yield dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


class _SampleEncoder:
    """Builds a sample's outline. Blobs are lazy, so size limits are checked before any blob is copied."""

    def __init__(self, find_original_file: Callable[[Image.Image], OriginalImageFile | None]) -> None:
        self._find_original_file = find_original_file
        self.blobs: list[Iterable[Any]] = []
        self._blob_bytes = 0
        self._outline_bytes = 0  # a lower bound

    def check_size_limits(self, outline_bytes: int, extra_bytes: int = 0) -> None:
        if outline_bytes > MAX_OUTLINE_BYTES:
            raise UnsupportedValueError(
                f"has over {MAX_OUTLINE_BYTES >> 20} MB of numbers and strings; put them in arrays"
            )
        if _LENGTH_STRUCT.size + outline_bytes + self._blob_bytes + extra_bytes > MAX_RECORD_BYTES:
            raise UnsupportedValueError("brings its record to 2 GB or more")

    def _add_blob(self, parts: Iterable[Any], length: int) -> int:
        self.check_size_limits(self._outline_bytes, length)
        self._blob_bytes += length
        if length:
            self.blobs.append(parts)
        return length

    def _add_outline_bytes(self, outline_bytes: int) -> None:
        self._outline_bytes += outline_bytes
        self.check_size_limits(self._outline_bytes)

    def _encode_child(self, value: Any, depth: int, key: Any) -> Any:
        try:
            return self.encode_value(value, depth + 1)
        except UnsupportedValueError as error:
            error.field_path = f"[{key!r}]{error.field_path}"
            raise

    def encode_value(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if depth > MAX_DEPTH:
            raise UnsupportedValueError(f"is nested more than {MAX_DEPTH} deep")
        if cls is int and not -(2**63) <= value < 2**64:
            return [TAG_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        if cls in _PRIMITIVE_TYPES:
            if cls is str:
                self._add_outline_bytes(len(value))
            return value
        if cls in _SEQUENCE_TAGS or cls in _MAPPING_TAGS:
            self._add_outline_bytes(len(value))
        if cls in _SEQUENCE_TAGS:
            return [
                _SEQUENCE_TAGS[cls],
                *(self._encode_child(item, depth, index) for index, item in enumerate(value)),
            ]
        if cls in _MAPPING_TAGS:
            children = (
                self._encode_child(child, depth, key) for key, item in value.items() for child in (key, item)
            )
            return [_MAPPING_TAGS[cls], *children]
        if cls in (bytes, bytearray):
            return [TAG_BYTES if cls is bytes else TAG_BYTEARRAY, self._add_blob([value], len(value))]
        if cls is complex:
            return [TAG_COMPLEX, value.real, value.imag]
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._encode_array(value)
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, depth)
        if isinstance(value, Image.Image):
            return self._encode_image(value, depth)
        raise UnsupportedValueError(
            f"is a {cls.__qualname__}. A pack holds tuples, lists and dicts of tensors, arrays, numbers, "
            "strings, bytes, None and Pillow images."
        )

    def _encode_array(self, value: Any) -> Any:
        array = np.asarray(value)
        if not _NUMPY_DTYPE_PATTERN.fullmatch(array.dtype.str) or array.ndim > MAX_NDIM:
            raise UnsupportedValueError(f"is an array of dtype {array.dtype}, with {array.ndim} axes")
        self._add_blob(_iter_array_bytes(array), array.nbytes)
        return [TAG_SCALAR if isinstance(value, np.generic) else TAG_ARRAY, array.dtype.str, *array.shape]

    def _encode_tensor(self, value: torch.Tensor, depth: int) -> Any:
        cls, dtype = type(value), str(value.dtype).removeprefix("torch.")
        if cls.__module__.startswith("torchvision.tv_tensors") and cls.__name__ in _TV_TENSOR_NAMES:
            attributes = dict(vars(value))
            if cls.__name__ == "BoundingBoxes":
                attributes["format"] = getattr(attributes["format"], "name", attributes["format"])
            plain_tensor = value.as_subclass(torch.Tensor)
            return [
                TAG_TV_TENSOR,
                cls.__name__,
                self.encode_value(attributes, depth + 1),
                self._encode_tensor(plain_tensor, depth),
            ]
        if cls is not torch.Tensor:
            raise UnsupportedValueError(f"is a {cls.__qualname__}, and not a plain tensor")
        if attribute := next((name for name in vars(value) if not name.startswith("_")), None):
            raise UnsupportedValueError(
                f"is a tensor with the attribute {attribute!r}. Put that beside the tensor."
            )
        is_dense = value.layout is torch.strided and not value.is_nested and value.ndim <= MAX_NDIM
        if not (is_dense and value.device.type == "cpu" and _TORCH_DTYPE_PATTERN.fullmatch(dtype)):
            raise UnsupportedValueError(
                f"is a {value.layout} tensor of {dtype} on {value.device}, and not a dense one on the CPU"
            )
        self._add_blob(_iter_tensor_bytes(value), value.numel() * value.element_size())
        return [TAG_TENSOR, dtype, value.requires_grad, *value.shape]

    def _encode_image_info(self, image: Image.Image, depth: int) -> Any:
        """Encodes `image.info`, omitting unsupported entries such as Pillow's own objects."""
        supported_info = {}
        for key, value in image.info.items():
            with contextlib.suppress(UnsupportedValueError):
                _SampleEncoder(self._find_original_file).encode_value((key, value), depth + 1)
                supported_info[key] = value
        return self.encode_value(supported_info, depth + 1)

    def _add_pixel_blob(self, image: Image.Image) -> tuple[int, bool]:
        """Adds an image's pixels. Returns the blob's length, and whether it is deflated."""
        deflater, parts, length, raw_length = zlib.compressobj(1), [], 0, 0
        for strip in iter_pixel_strips(image):
            parts.append(deflater.compress(strip))
            length, raw_length = length + len(parts[-1]), raw_length + len(strip)
            self.check_size_limits(self._outline_bytes, min(length, raw_length))
        parts.append(deflater.flush())
        length += len(parts[-1])
        if length < _MAX_DEFLATE_RATIO * raw_length:
            return self._add_blob(parts, length), True
        return self._add_blob(iter_pixel_strips(image), raw_length), False

    def _encode_image(self, image: Image.Image, depth: int) -> Any:
        if file := self._find_original_file(image):
            length = self._add_blob([file.data], len(file.data))
            info = None if file.info == image.info else self._encode_image_info(image, depth)
            if file.frame:
                return [TAG_IMAGE_FRAME, length, file.mode, file.frame, info]
            return [TAG_IMAGE_FILE, length, file.mode, info]
        length, is_deflated = self._add_pixel_blob(image)
        palette = None
        if image.palette and image.mode in ("P", "PA"):
            palette = [image.palette.mode, bytes(image.getpalette(image.palette.mode) or ())]
        return [
            TAG_PIXELS,
            length,
            is_deflated,
            image.mode,
            *image.size,
            palette,
            self._encode_image_info(image, depth),
        ]


def encode_sample(
    sample: Any, find_original_file: Callable[[Image.Image], OriginalImageFile | None] = lambda _: None
) -> bytes:
    """Encodes `sample`. An image is stored as the file that `find_original_file` returns, or as pixels."""
    encoder = _SampleEncoder(find_original_file)
    outline = msgpack.packb(encoder.encode_value(sample, 0), unicode_errors="surrogatepass")
    encoder.check_size_limits(len(outline))
    return b"".join(
        [_LENGTH_STRUCT.pack(len(outline)), outline, *itertools.chain.from_iterable(encoder.blobs)]
    )


class MalformedRecordError(ValueError):
    """A record does not conform to the pack format."""


@lru_cache(maxsize=256)
def _parse_dtype(dtype_code: str) -> np.dtype[Any]:
    if not _NUMPY_DTYPE_PATTERN.fullmatch(dtype_code):
        raise MalformedRecordError(f"it has an array of {dtype_code!r}")
    return np.dtype(dtype_code)


@dataclass(slots=True)
class _SampleDecoder:
    data: bytes
    offset: int

    def _consume_blob(self, length: int) -> int:
        """Advances by `length` bytes, and returns the previous offset.

        No blob is used twice, so a small record cannot expand into a large sample.
        """
        start = self.offset
        if type(length) is not int or not 0 <= length <= len(self.data) - start:
            raise MalformedRecordError("it names more bytes than it has")
        self.offset = start + length
        return start

    def _read_blob(self, length: int) -> bytes:
        return self.data[self._consume_blob(length) : self.offset]

    def decode_value(self, outline: Any, depth: int) -> Any:
        if type(outline) is not list:
            if type(outline) not in _PRIMITIVE_TYPES:
                raise MalformedRecordError(f"it has a bare {type(outline).__name__}")
            return outline
        if depth > MAX_DEPTH:
            raise MalformedRecordError(f"it is nested more than {MAX_DEPTH} deep")
        tag, parts = outline[0], outline[1:]
        if tag in (TAG_ARRAY, TAG_SCALAR):
            dtype, shape = _parse_dtype(parts[0]), parts[1:]
            start = self._consume_blob(_count_elements(shape) * dtype.itemsize)
            array = np.ndarray(shape, dtype, self.data, start).copy()
            if dtype.kind == "U" and array.size and dtype.itemsize:
                code_points = array.reshape(-1).view(f"{dtype.byteorder}u4")
                if code_points.max() > sys.maxunicode:
                    raise MalformedRecordError("it has a string that is not Unicode")
            return array if tag == TAG_ARRAY else array[()]
        if tag <= TAG_SIZE:
            items = [
                part if type(part) in _PRIMITIVE_TYPES else self.decode_value(part, depth + 1)
                for part in parts
            ]
            if tag in (TAG_DICT, TAG_ORDERED_DICT):
                return (dict if tag == TAG_DICT else OrderedDict)(zip(items[::2], items[1::2], strict=True))
            return {TAG_LIST: list, TAG_TUPLE: tuple, TAG_SIZE: torch.Size}[tag](items)
        if tag == TAG_TENSOR:
            return self._decode_tensor(parts[0], parts[1], parts[2:])
        if tag in (TAG_IMAGE_FILE, TAG_IMAGE_FRAME, TAG_PIXELS):
            image = (
                self._decode_pixels(*parts[:-1])
                if tag == TAG_PIXELS
                else self._decode_image_file(*parts[:-1])
            )
            if parts[-1] is not None:
                image.info = dict(self.decode_value(parts[-1], depth + 1))
            return image
        if tag == TAG_TV_TENSOR:
            return _rebuild_tv_tensor(parts[0], *(self.decode_value(part, depth + 1) for part in parts[1:]))
        if tag in (TAG_BYTES, TAG_BYTEARRAY):
            return self._read_blob(*parts) if tag == TAG_BYTES else bytearray(self._read_blob(*parts))
        if tag == TAG_BIG_INT:
            return int.from_bytes(memoryview(parts[0]), "little", signed=True)
        if tag == TAG_COMPLEX:
            return complex(*parts)
        raise MalformedRecordError(f"it has a value of kind {tag!r}, which needs a newer fastload")

    def _decode_tensor(self, dtype_name: str, requires_grad: bool, shape: list[int]) -> torch.Tensor:
        if not _TORCH_DTYPE_PATTERN.fullmatch(dtype_name):
            raise MalformedRecordError(f"it has a tensor of {dtype_name!r}")
        dtype = getattr(torch, dtype_name)
        start = self._consume_blob(_count_elements(shape) * dtype.itemsize)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if self.offset > start:
            tensor.view(-1).view(torch.uint8).numpy().data[:] = memoryview(self.data)[start : self.offset]
        return tensor.requires_grad_() if requires_grad else tensor

    def _decode_image_file(self, length: int, mode: str | None, frame: int = 0) -> Image.Image:
        image = Image.open(io.BytesIO(self._read_blob(length)))
        if frame:
            image.seek(frame)
        return image if mode is None else image.convert(mode)

    def _decode_pixels(
        self, length: int, is_deflated: bool, mode: str, width: int, height: int, palette: Any
    ) -> Image.Image:
        pixels = self._read_blob(length)
        if max(_count_elements([width, height]), width, height) > 2 * (Image.MAX_IMAGE_PIXELS or math.inf):
            raise Image.DecompressionBombError(
                f"An image of {width} x {height} exceeds Image.MAX_IMAGE_PIXELS"
            )
        if is_deflated:
            pixels = zlib.decompressobj().decompress(pixels, 4 * width * height + 1)
        if width * height > 8 * len(pixels) or (not pixels and max(width, height) > 1 << 16):
            raise MalformedRecordError("an image has fewer bytes than pixels")
        image = Image.frombytes(mode, (width, height), pixels)
        if palette:
            image.putpalette(palette[1], palette[0])
        return image


def _count_elements(shape: list[int]) -> int:
    if len(shape) > MAX_NDIM or not all(type(side) is int and side >= 0 for side in shape):
        raise MalformedRecordError("it has an impossible shape")
    return math.prod(shape)


def _rebuild_tv_tensor(class_name: str, attributes: dict[str, Any], tensor: torch.Tensor) -> Any:
    """Rebuilds a tv_tensor without its constructor, which may reshape or reject an operation's output."""
    if class_name not in _TV_TENSOR_NAMES or type(tensor) is not torch.Tensor or type(attributes) is not dict:
        raise MalformedRecordError(f"it has a tv_tensor of kind {class_name!r}")
    from torchvision import tv_tensors  # optional, and slow to import

    if (cls := getattr(tv_tensors, class_name, None)) is None:
        raise ImportError(f"This sample has {class_name}, which needs a newer torchvision")
    if class_name == "BoundingBoxes":
        attributes["format"] = tv_tensors.BoundingBoxFormat[attributes["format"]]
        # absent if packed with an older torchvision
        if "clamping_mode" in (defaults := cls.__new__.__kwdefaults__):
            attributes.setdefault("clamping_mode", defaults["clamping_mode"])
    tv_tensor = tensor.as_subclass(cls)
    vars(tv_tensor).update(attributes)
    return tv_tensor


_DECODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)


def decode_sample(record: bytes) -> Any:
    """Decodes `record`. Raises `MalformedRecordError`, or Pillow's error for an invalid image file."""
    try:
        (length,) = _LENGTH_STRUCT.unpack_from(record)
        if length > min(MAX_OUTLINE_BYTES, len(record) - _LENGTH_STRUCT.size):
            raise MalformedRecordError("its outline is too long")
        end = _LENGTH_STRUCT.size + length
        outline = msgpack.unpackb(
            record[_LENGTH_STRUCT.size : end], unicode_errors="surrogatepass", max_map_len=0
        )
        decoder = _SampleDecoder(record, end)
        sample = decoder.decode_value(outline, 0)
    except (*_DECODE_ERRORS, EOFError, struct.error, zlib.error) as error:
        raise MalformedRecordError(f"The record is malformed: {error or type(error).__name__}") from error
    if decoder.offset != len(record):
        raise MalformedRecordError("The record is malformed: it has bytes left over")
    return sample
