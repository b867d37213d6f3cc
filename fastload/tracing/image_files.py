"""Loads a file that Pillow has opened, without Pillow's decoder. Each format has one reader."""

import functools
import io
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from fastload.image import png
from fastload.image.cpu_backend import CpuBackend, WorkItem
from fastload.image.decode import decode_source
from fastload.image.file_plans import create_png_plan
from fastload.image.jpeg.header import read_header
from fastload.image.pixels import (
    MODES_BY_CHANNEL_COUNT,
    encode_jpeg,
    get_image_shape,
    make_test_pixels,
    to_image,
)
from fastload.image.plan import ImagePlan
from fastload.inspection import patch_detection
from fastload.metrics.counters import FetchCounters, MaterializationReason
from fastload.system import fallback
from fastload.system.compat import pillow_private
from fastload.system.compat.pillow_private import CORE_IMAGE_ATTRIBUTE
from fastload.verification.verifier import FastPathVerifier, are_results_equal, get_verifier

# The modules whose file objects can be read twice without side effects.
_REREADABLE_FILE_MODULES = ("_io", "tarfile", "zipfile")

PlanOrImage = ImagePlan | Image.Image  # an Image for files that are decoded eagerly


def read_file_bytes(image: ImageFile.ImageFile) -> bytes:
    """Returns the contents of `image`'s file, or empty bytes if Pillow must read it."""
    if isinstance(file := image.fp, io.IOBase) and type(file).__module__ in _REREADABLE_FILE_MODULES:
        with fallback.suppress_and_log("reading an image file, which Pillow will read instead"):
            file.seek(0)
            data: bytes = file.read()
            return data
    return b""


@functools.cache
def _get_reference_tile(image_format: str, mode: str) -> tuple[object, tuple[int, ...]]:
    """Returns Pillow's tile for a small valid file, and that file's width, height and, for a PNG, offset."""
    image = Image.new(mode, (11, 7))
    if mode == "P":
        image.putpalette(bytes(3 * 256))  # a shorter palette is saved with fewer than 8 bits per pixel
    image.save(file := io.BytesIO(), image_format)
    data = file.getvalue()
    if image_format == "JPEG":
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data)).tile[0], image.size
    stream_offset = data.index(b"IDAT") + len(b"IDAT")
    return PngImagePlugin.PngImageFile(io.BytesIO(data)).tile[0], (*image.size, stream_offset)


def _substitute_integers(value: object, replacements: dict[int, int]) -> object:
    """Applies `replacements` to the integers in `value`, through any nested tuples."""
    if isinstance(value, tuple):
        return tuple([_substitute_integers(item, replacements) for item in value])
    return replacements.get(value, value) if type(value) is int else value


@functools.lru_cache(maxsize=1024)
def _get_default_tile(image_format: str, mode: str, *dimensions: int) -> object:
    """Returns the tile that Pillow gives a newly opened file with that width, height and PNG stream offset.

    A tile's layout is private and differs between releases, so it is derived from a reference file's.
    """
    tile, reference_dimensions = _get_reference_tile(image_format, mode)
    return _substitute_integers(tile, dict(zip(reference_dimensions, dimensions, strict=True)))


def _read_jpeg(
    image: ImageFile.ImageFile, cpu_backend: CpuBackend, counters: FetchCounters
) -> ImagePlan | MaterializationReason:
    if image.mode not in MODES_BY_CHANNEL_COUNT.values():
        return MaterializationReason.UNSUPPORTED_JPEG
    if image.tile[0] != _get_default_tile("JPEG", image.mode, *image.size):
        return MaterializationReason.DECODER_STATE
    if not (data := read_file_bytes(image)):
        return MaterializationReason.FILE_OBJECT
    if (header := read_header(data)) is None:
        return MaterializationReason.UNSUPPORTED_JPEG
    if (header.component_count, header.height, header.width) != get_image_shape(image):
        return MaterializationReason.DECODER_STATE
    return ImagePlan.from_jpeg(data, header)


def _is_supported_png(image: ImageFile.ImageFile) -> bool:
    return png.should_decode(image.mode, image.height, image.width) and not image.info.get("interlace")


def _read_png(
    image: Any, cpu_backend: CpuBackend, counters: FetchCounters
) -> PlanOrImage | MaterializationReason:
    """Reads a PNG file, and leaves the file position at the end of its IDAT chunks."""
    if not (data := read_file_bytes(image)):
        return MaterializationReason.FILE_OBJECT
    if (file := png.parse_file(data)) is None:
        return (
            MaterializationReason.UNSUPPORTED_PNG
            if png.is_available()
            else MaterializationReason.MISSING_PNG_LIBRARIES
        )
    if (image.mode, image.size) != (file.mode, (file.width, file.height)):
        return MaterializationReason.DECODER_STATE
    if image.tile[0] != _get_default_tile("PNG", file.mode, *image.size, file.idat_offset):
        return MaterializationReason.DECODER_STATE
    if file.has_trailing_chunks and not _can_ignore_trailing_chunks(data, file):
        return MaterializationReason.UNSUPPORTED_PNG
    if (plan := create_png_plan(data, file, cpu_backend.cache, counters)) is None:
        return MaterializationReason.UNSUPPORTED_PNG
    image.fp.seek(file.idat_end_offset)
    if image.mode == "RGB" and "transparency" not in image.info:  # grayscale images are usually masks
        return plan
    loaded = Image.new(image.mode, image.size, None)
    cpu_backend.run_work_items(
        [WorkItem(plan, lambda pixels: loaded.frombytes(pixels.transpose(1, 2, 0).data))], counters
    )
    return loaded


def _can_ignore_trailing_chunks(data: bytes, parsed_png: png.ParsedPng) -> bool:
    """Returns whether Pillow reads the chunks after IDAT without an error or a change of transparency."""
    with fallback.suppress_and_log("a PNG's trailing chunks, which Pillow will reject"):
        image = PngImagePlugin.PngImageFile(stream := io.BytesIO(data))
        transparency = image.info.get("transparency")
        stream.seek(parsed_png.idat_end_offset)
        pillow_private.mark_as_loaded(image)
        return image.info.get("transparency") == transparency
    return False


def _create_jpeg_examples() -> list[bytes]:
    return [encode_jpeg(to_image(make_test_pixels(channels, 12, 16))) for channels in MODES_BY_CHANNEL_COUNT]


def _create_mpo_examples() -> list[bytes]:
    image = to_image(make_test_pixels(3, 12, 16))
    image.save(file := io.BytesIO(), "MPO", save_all=True, append_images=[image.rotate(180)])
    return [file.getvalue()]


def _create_png_examples() -> list[bytes]:
    trailing_chunks = PngImagePlugin.PngInfo()
    trailing_chunks.add(b"teST", b"self-test", after_idat=True)
    return [
        png.create_example_file(mode, pnginfo=trailing_chunks)
        for mode in ("L", "P", "RGB", "RGBA")
        if png.is_available()
    ]


class _FormatReader(NamedTuple):
    read_image: Callable[[Any, CpuBackend, FetchCounters], PlanOrImage | MaterializationReason]
    create_examples: Callable[[], list[bytes]]  # valid files, which `read_image` must accept in the self-test
    should_read: Callable[[Any], bool] = lambda image: True
    library: patch_detection.PatchDetector | None = None  # for code that the hooks' detectors do not cover


# Keyed by the module of the image's class. An MPO file is a JPEG followed by more frames.
_READERS_BY_MODULE = {
    "PIL.JpegImagePlugin": _FormatReader(_read_jpeg, _create_jpeg_examples),
    "PIL.MpoImagePlugin": _FormatReader(
        _read_jpeg, _create_mpo_examples, library=patch_detection.PatchDetector("PIL.MpoImagePlugin")
    ),
    "PIL.PngImagePlugin": _FormatReader(
        _read_png,
        _create_png_examples,
        _is_supported_png,
        patch_detection.PatchDetector("PIL.PngImagePlugin"),
    ),
}


def can_read_image(image: Any) -> bool:
    """Returns whether `image` is an unloaded file whose format and size a reader supports."""
    reader = _READERS_BY_MODULE.get(type(image).__module__)
    return reader is not None and len(image.tile or ()) == 1 and reader.should_read(image)


def _get_unsupported_reason(
    reader: _FormatReader, image: ImageFile.ImageFile
) -> MaterializationReason | None:
    """Returns why `reader` cannot read the opened `image` in its current state, or None."""
    if not reader.should_read(image):
        return MaterializationReason.UNSUPPORTED_PNG
    # `draft` sets `decoderconfig`, and loading an earlier frame may have left a pixel store.
    if len(image.tile) != 1 or image.decoderconfig or vars(image).get(CORE_IMAGE_ATTRIBUTE, 0) is not None:
        return MaterializationReason.DECODER_STATE
    return None


def read_image(
    image: ImageFile.ImageFile, cpu_backend: CpuBackend, counters: FetchCounters
) -> PlanOrImage | MaterializationReason:
    """Returns the pixels of `image` as a plan or an image, or the reason why Pillow must decode it."""
    if (reader := _READERS_BY_MODULE.get(type(image).__module__)) is None:
        return (
            MaterializationReason.FALLBACK
            if image.format in ("JPEG", "MPO")
            else MaterializationReason.UNSUPPORTED_JPEG
        )
    if reader.library and reader.library.find_patched_name():
        return MaterializationReason.FALLBACK
    verifier = get_verifier(f"reading {image.format} files", ("PIL",))
    if not verifier.passes_self_test(lambda: _matches_on_examples(reader, type(image))):
        return MaterializationReason.FALLBACK
    if isinstance(
        pixels := _get_unsupported_reason(reader, image) or reader.read_image(image, cpu_backend, counters),
        MaterializationReason,
    ):
        return pixels
    is_due = verifier.is_check_due(image.height * image.width)
    return pixels if not is_due or _passes_check(verifier, reader, image) else MaterializationReason.FALLBACK


def _load_with_reader(reader: _FormatReader, image: ImageFile.ImageFile) -> None:
    pixels = _get_unsupported_reason(reader, image) or reader.read_image(image, CpuBackend(), FetchCounters())
    if isinstance(pixels, MaterializationReason):
        raise AssertionError(f"a valid {image.format} file was declined as {pixels.name}")
    if isinstance(pixels, ImagePlan):
        source = pixels.source
        pixels = to_image(
            decode_source(source, None, FetchCounters()) if source.pixels is None else source.pixels
        )
    pillow_private.mark_as_loaded(image, pixels.im)


def _load_and_describe(
    image_class: type[ImageFile.ImageFile], data: bytes, load: Callable[[ImageFile.ImageFile], object]
) -> tuple[ImageFile.ImageFile, list[object]]:
    """Opens `data` and calls `load` on it. Returns the image, and all that a user could observe of it."""
    load(image := image_class(io.BytesIO(data)))
    chunks = getattr(image, "text", None), getattr(image, "private_chunks", None)
    return image, [image.copy(), image.getpalette(), image.fp, image.tile, sorted(vars(image)), chunks]


def _create_computations(
    reader: _FormatReader, describe: Callable[[Callable[[Any], object]], object]
) -> tuple[Callable[[], object], Callable[[], object]]:
    """Returns two functions, which call `describe` with `reader` and with Pillow's own `load`."""
    return lambda: describe(functools.partial(_load_with_reader, reader)), lambda: describe(
        methodcaller("load")
    )


def _passes_check(verifier: FastPathVerifier, reader: _FormatReader, image: ImageFile.ImageFile) -> bool:
    """Compares `reader` with Pillow on a copy of `image`'s file. The file position is preserved."""
    assert image.fp, "image.fp must be open, because the reader has just used it"
    position, data = image.fp.tell(), read_file_bytes(image)
    image.fp.seek(position)
    computations = _create_computations(reader, lambda load: _load_and_describe(type(image), data, load)[1])
    return verifier.check_result(*computations, image.height * image.width)


def _matches_on_examples(reader: _FormatReader, image_class: type[ImageFile.ImageFile]) -> bool:
    examples = reader.create_examples()

    def describe_all(load: Callable[[ImageFile.ImageFile], object]) -> list[object]:
        observations: list[object] = []
        for data in examples:
            image, description = _load_and_describe(image_class, data, load)
            image.seek(getattr(image, "n_frames", 1) - 1)
            observations += description, image
        return observations

    return are_results_equal(*_create_computations(reader, describe_all))
