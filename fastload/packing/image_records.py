"""Reads image files in the fastest order for their storage, and transcodes them to records in parallel."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fastload.image import native
from fastload.image.jpeg.header import read_header
from fastload.image.jpeg.restart_markers import add_restart_markers
from fastload.packing import memory_limits
from fastload.packing.archive.tree import ArchiveTree
from fastload.packing.image_files import LabeledImageFiles
from fastload.storage.formats.records import CODEC_ORIGINAL, CODEC_TILED_JPEG
from fastload.storage.sources import local_files
from fastload.system import fallback
from fastload.system.thread_pool import ByteSemaphore, map_in_order

_NETWORK_READER_COUNT = 32
_MIN_TILING_PIXELS = 200 * 200  # below this, splicing costs more than it saves
_MAX_TILED_SIZE_RATIO = 1.045
_TILE_WIDTHS = (32, 64, 128)
_DEFAULT_QUALITY = 90
_MAX_EXIF_BYTES = 16384
_ICC_COLOR_SPACE_SLICE = slice(16, 20)  # the color space field of an ICC profile header
_MAX_FILE_BYTES = 2**32 - 1  # an index entry stores the length in 32 bits


def _should_tile(image: Image.Image) -> bool:
    return image.width * image.height >= _MIN_TILING_PIXELS


def _choose_restart_interval(width: int, mcu_size: tuple[int, int], tile_width: int) -> int:
    """Returns the number of MCUs per tile.

    With subsampled chroma it must divide the MCUs per row. Otherwise a divisor is only faster.
    """
    mcus_per_row, target = -(-width // mcu_size[1]), tile_width // mcu_size[1]
    divisors = [interval for interval in range(1, 2 * target + 1) if mcus_per_row % interval == 0]
    best = min(divisors, key=lambda interval: abs(interval - target - 0.1))
    return best if mcu_size != (8, 8) or abs(best - target) <= target // 4 else target


def _extract_display_metadata(original: Image.Image) -> dict[str, Any]:
    """Returns the ICC profile and EXIF data as `Image.save` arguments, without the EXIF thumbnail."""
    metadata: dict[str, Any] = {}
    profile = original.info.get("icc_profile") or b""
    # A non-RGB profile is invalid for the RGB output. It stays in `info` after a loader converts to RGB.
    if original.mode in ("RGB", "RGBA", "P") and profile[_ICC_COLOR_SPACE_SLICE] not in (b"CMYK", b"GRAY"):
        metadata["icc_profile"] = profile
    with fallback.suppress_and_log("keeping an image's EXIF data"):  # EXIF data is often malformed
        exif, minimal_exif = original.getexif(), Image.Exif()
        if orientation := exif.get(ExifTags.Base.Orientation):
            minimal_exif[ExifTags.Base.Orientation] = orientation
            metadata["exif"] = minimal_exif.tobytes()
        if exif and "exif" in original.info and len(exif_bytes := exif.tobytes()) <= _MAX_EXIF_BYTES:
            metadata["exif"] = exif_bytes
    return metadata


class ImageTranscoder:
    """Tiles JPEGs losslessly where that is faster. Re-encodes only if `max_side` or `quality` is set."""

    def __init__(self, max_side: int | None, quality: int | None, worker_count: int) -> None:
        self.max_side, self.quality = max_side, quality
        self.is_lossy = bool(max_side or quality)
        self.is_extension_missing = False
        self._pixel_budget = ByteSemaphore(memory_limits.get_pixel_budget_bytes(worker_count))

    def needs_reencoding(self, image: Image.Image) -> bool:
        return self.quality is not None or max(image.size) > (self.max_side or max(image.size))

    @contextlib.contextmanager
    def _reserve_decode_memory(self, image: Image.Image) -> Iterator[None]:
        """Blocks until the pixel budget has room for `image`, and closes the image on exit."""
        with self._pixel_budget.reserve_bytes(size := memory_limits.estimate_decode_bytes(image.size)):
            with contextlib.closing(image):
                yield
            memory_limits.trim_heap(size)

    def __call__(self, data: bytes) -> tuple[bytes, int]:
        """Returns the record and its codec. Pillow's error propagates if the image is unreadable."""
        image = Image.open(io.BytesIO(data))
        if self.needs_reencoding(image):
            with self._reserve_decode_memory(image):
                return self.encode_jpeg(image)
        # A JPEG that `read_header` accepts cannot fail in Pillow, so it needs no trial decode.
        if image.format != "JPEG" or (header := read_header(data)) is None:
            with self._reserve_decode_memory(image):
                image.crop((0, 0, 1, 1)).convert("RGB")  # decodes the whole image without copying it
        elif _should_tile(image):
            self.is_extension_missing = not native.IS_COMPILED
            intervals = dict.fromkeys(
                _choose_restart_interval(image.width, header.mcu_size, tile_width)
                for tile_width in _TILE_WIDTHS
            )
            max_bytes = int(_MAX_TILED_SIZE_RATIO * len(data))
            if native.IS_COMPILED and (tiled := add_restart_markers(data, header, intervals, max_bytes)):
                return tiled, CODEC_TILED_JPEG
        return data, CODEC_ORIGINAL

    def encode_jpeg(self, original: Image.Image) -> tuple[bytes, int]:
        """Downscales `original` to `max_side` if it is larger, and encodes it as a JPEG."""
        image = original.convert("RGB")
        if self.max_side and max(image.size) > self.max_side:
            width, height = (max(1, round(side * self.max_side / max(image.size))) for side in image.size)
            image = image.resize((width, height), Image.Resampling.LANCZOS)
        interval = (
            _choose_restart_interval(image.width, (16, 16), _TILE_WIDTHS[0]) if _should_tile(image) else 0
        )
        settings = {
            "quality": self.quality or _DEFAULT_QUALITY,
            "subsampling": "4:2:0",
            **_extract_display_metadata(original),
        }
        image.save(file := io.BytesIO(), "JPEG", restart_marker_blocks=interval, **settings)
        return file.getvalue(), CODEC_TILED_JPEG if interval else CODEC_ORIGINAL


def _get_reader_count(source: LabeledImageFiles) -> int:
    if isinstance(source.tree, ArchiveTree):
        return 1
    return _NETWORK_READER_COUNT if source.tree or local_files.is_on_network(source.paths[0]) else 1


def get_sizes_and_read_order(source: LabeledImageFiles) -> tuple[np.ndarray, list[int]]:
    """Returns each file's size, and the order in which to read them."""
    paths, tree, reader_count = source.paths, source.tree, _get_reader_count(source)

    def get_file_size(path: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return tree.get_file_size(path) if tree else local_files.get_file_size(path)
        return 0

    order, sizes = sorted(range(len(paths)), key=paths.__getitem__), np.empty(len(paths), np.int64)
    names = map(paths.__getitem__, order)
    sizes[order] = list(
        map_in_order(get_file_size, names, reader_count) if reader_count > 1 else map(get_file_size, names)
    )
    if isinstance(tree, ArchiveTree):
        order.sort(key=lambda index: tree.get_data_offset(paths[index]))
    elif reader_count == 1:
        order.sort(
            key=lambda index: local_files.get_disk_position(local_files.FileExtent(paths[index], 0, 1))
        )
    return sizes, order


def transcode_files(
    source: LabeledImageFiles,
    read_order: list[int],
    sizes: np.ndarray,
    transcoder: ImageTranscoder,
    worker_count: int,
) -> Iterator[tuple[bytes, int] | Exception]:
    """Yields (record, codec) for each file in `read_order`, or the exception for an unreadable file."""
    is_remote = source.tree is not None and not isinstance(source.tree, ArchiveTree)

    def read_file(index: int) -> bytes | Exception:
        if sizes[index] > _MAX_FILE_BYTES:
            return ValueError(f"its size is {sizes[index]:,} bytes, but a file must be smaller than 4 GB")
        try:
            return source.read_file(source.paths[index])
        except OSError as error:
            if is_remote and not isinstance(error, FileNotFoundError):
                raise  # an object store failure must not be skipped as a bad file
            return error

    def transcode_file(data: bytes | Exception) -> tuple[bytes, int] | Exception:
        try:
            return data if isinstance(data, Exception) else transcoder(data)
        except MemoryError:
            raise  # must not be skipped as a bad file
        except Exception as error:
            return error

    def get_byte_count(data: bytes | Exception) -> int:
        return 0 if isinstance(data, Exception) else len(data)

    contents = map_in_order(
        read_file,
        read_order,
        _get_reader_count(source),
        sizes.item,
        memory_limits.MAX_INFLIGHT_RECORD_BYTES // 2,
    )
    return map_in_order(
        transcode_file, contents, worker_count, get_byte_count, memory_limits.MAX_INFLIGHT_RECORD_BYTES
    )
