"""Creates plans for files that every decoder based on libjpeg-turbo or libpng decodes identically."""

from typing import NamedTuple

from PIL import Image

from fastload.cache.store import DecodeCache
from fastload.image import png
from fastload.image.jpeg import metadata
from fastload.image.jpeg.header import read_header
from fastload.image.plan import ImagePlan, ImageSource
from fastload.metrics.counters import FetchCounters

_MIN_PIXELS, _MAX_PIXELS = 64 * 64, 1 << 28
_VERTICAL_ONLY_SUBSAMPLING = 0x12  # libjpeg-turbo versions upsample this differently
_MAX_CHUNK_BYTES = 7 << 20  # OpenCV rejects a chunk of 8 MB
# The valid lengths of the chunks that affect no pixel unless the caller requests it.
_ANY_CHUNK_LENGTH = range(1 << 20)
_IGNORABLE_CHUNK_LENGTHS = {
    **dict.fromkeys([b"iCCP", b"tEXt", b"zTXt", b"iTXt", b"eXIf"], _ANY_CHUNK_LENGTH),
    **{
        b"gAMA": [4],
        b"cHRM": [32],
        b"sRGB": [1],
        b"pHYs": [9],
        b"tIME": [7],
        b"sBIT": [1, 3, 4],
        b"bKGD": [2, 6],
    },
}


class DecodeRequest(NamedTuple):
    """The options of one call to a decoder."""

    channels: int | None  # None keeps the file's channel count
    uses_exif_orientation: bool
    is_bgr: bool = False


def detect_image_format(data: bytes) -> str:
    return "PNG" if data.startswith(png.SIGNATURE) else "JPEG" if data.startswith(b"\xff\xd8") else ""


def create_file_plan(
    data: bytes, request: DecodeRequest, cache: DecodeCache | None, counters: FetchCounters
) -> ImagePlan | None:
    """Returns a plan that decodes `data`, or None.

    The image must be valid, need no EXIF rotation, and be large enough for a plan to save time.
    """
    plan = (
        _try_plan_png(data, request, cache, counters)
        if detect_image_format(data) == "PNG"
        else _try_plan_jpeg(data, request)
    )
    return plan and plan.with_channels(request.channels or plan.shape[0])


def _is_supported_shape(shape: tuple[int, int, int], request: DecodeRequest) -> bool:
    """Returns whether all decoders agree on `request` for an image of `shape`.

    They differ in how they convert color to gray, and in the strides of an array with a side of 1.
    """
    channels, height, width = shape
    max_pixels = min(Image.MAX_IMAGE_PIXELS or _MAX_PIXELS, _MAX_PIXELS)  # Pillow may have to run the plan.
    has_supported_channels = request.channels == 3 or (channels, request.channels) in (
        (1, 1),
        (1, None),
        (3, None),
    )
    return has_supported_channels and min(height, width) > 1 and _MIN_PIXELS <= height * width <= max_pixels


def _try_plan_jpeg(data: bytes, request: DecodeRequest) -> ImagePlan | None:
    header = read_header(data)
    if header is None or header.may_be_rgb or header.luma_sampling == _VERTICAL_ONLY_SUBSAMPLING:
        return None
    if not _is_supported_shape((header.component_count, header.height, header.width), request):
        return None
    if request.uses_exif_orientation and not metadata.is_upright(data, header):
        return None
    if header.has_metadata:
        header = read_header(data := metadata.strip_metadata(data, header))
    return header and ImagePlan.from_jpeg(data, header)


def _try_plan_png(
    data: bytes, request: DecodeRequest, cache: DecodeCache | None, counters: FetchCounters
) -> ImagePlan | None:
    parsed_png = png.parse_file(data)
    if (
        parsed_png is None
        or parsed_png.mode == "P"
        or max(map(len, parsed_png.idat_chunks)) > _MAX_CHUNK_BYTES
    ):
        return None
    if not _is_supported_shape((len(parsed_png.mode), parsed_png.height, parsed_png.width), request):
        return None
    for chunk_type, body in parsed_png.other_chunks:
        may_have_orientation = chunk_type == b"eXIf" or bytes(body[:11]) == b"Raw profile"
        if len(body) not in _IGNORABLE_CHUNK_LENGTHS.get(chunk_type, ()) or (
            may_have_orientation and request.uses_exif_orientation
        ):
            return None
    if parsed_png.mode != "RGBA":
        return create_png_plan(data, parsed_png, cache, counters)
    pixels = png.decode_pixels(parsed_png, counters)
    return None if pixels is None else ImagePlan.from_pixels(pixels[:3])


def create_png_plan(
    data: bytes, parsed_png: png.ParsedPng, cache: DecodeCache | None, counters: FetchCounters
) -> ImagePlan | None:
    """Returns a plan for the PNG's samples as stored, or None if its compressed data is invalid.

    Validation requires decoding. `cache` marks only valid files, so a marked file is decoded lazily.
    """
    source = ImageSource(None, data, png=parsed_png) if cache and not cache.is_inactive else None
    if not (cache and source and cache.get_marker(source.cache_key)):
        if (pixels := png.decode_pixels(parsed_png, counters)) is None:
            return None
        source = source or ImageSource(None)
        source.pixels = pixels
    return ImagePlan(source, (), source.shape)
