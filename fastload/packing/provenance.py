"""Finds the file that a sample's image was opened from, so that its bytes can be stored instead of pixels.

The `Image.open` patch only collects candidates. A pixel comparison decides, since images are mutable.
"""

import contextlib
import functools
import io
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any

import xxhash
from PIL import Image

from fastload.image.jpeg.header import read_header
from fastload.inspection.patch_detection import is_library_function
from fastload.packing import memory_limits
from fastload.storage.formats.sample_codec import (
    MAX_RECORD_BYTES,
    OriginalImageFile,
    UnsupportedValueError,
    iter_pixel_strips,
)
from fastload.system import fallback, patch_registry
from fastload.system.compat.pillow_private import get_open_file
from fastload.system.monkeypatch import CodePatch

_MAX_CANDIDATES = 256
# Limits the file size relative to the decoded size, which matters for one frame of a multi-frame file.
_MAX_FILE_TO_PIXELS_RATIO = 2
_SMALL_FILE_BYTES = 1 << 16
_LOST_FRAMES_WARNING = (
    "Only the current frame of a multi-frame image is packed, since the image was modified, is at a later "
    "frame of a large file, or no longer has a file. Return image.copy() if that is intended."
)


class _ProvenanceState(threading.local):
    tracker: "OpenedFileTracker | None" = None


_thread_state = _ProvenanceState()


def _compute_pixel_fingerprint(image: Image.Image) -> object:
    digest = xxhash.xxh3_128()
    for strip in iter_pixel_strips(image):
        digest.update(strip)
    return image.size, digest.digest(), image.getpalette(None) if image.mode in ("P", "PA") else None


class _CandidateFile:
    """An opened image and its encoded bytes, from a snapshot, its file object or its path."""

    def __init__(self, image: Image.Image) -> None:
        self.image_ref, self.image_size = weakref.ref(image), image.size
        self.max_bytes = _SMALL_FILE_BYTES + _MAX_FILE_TO_PIXELS_RATIO * 4 * image.width * image.height
        self.snapshot: bytes | None = None
        self._path = getattr(image, "filename", "")
        self._fingerprints: dict[str, object] = {}  # of the first frame, keyed by the converted mode

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[IO[bytes]]:
        """Yields the file at offset 0. The path is the last resort, since the file may have been replaced."""
        if self.snapshot is not None:
            yield io.BytesIO(self.snapshot)
        elif (image := self.image_ref()) is not None and (file := get_open_file(image)) is not None:
            offset = file.tell()
            try:
                file.seek(0)
                yield file
            finally:
                file.seek(offset)
        else:
            with open(self._path, "rb") as file:
                yield file

    def read(self, max_bytes: int) -> bytes | None:
        with self._open_file() as file:
            data = file.read(max_bytes + 1)
        return data if len(data) <= max_bytes else None

    def get_size_if_animated(self) -> int:
        """Returns a multi-frame file's size, else 0. It reopens the file, since seeking discards edits."""
        with self._open_file() as file:
            return file.seek(0, os.SEEK_END) if getattr(Image.open(file), "is_animated", False) else 0

    def match_image(
        self, image: Image.Image, get_fingerprint: Callable[[], object], max_bytes: int
    ) -> OriginalImageFile | None:
        is_same_object = self.image_ref() is image
        if (
            not is_same_object
            and image.mode in self._fingerprints
            and self._fingerprints[image.mode] != get_fingerprint()
        ):
            return None
        if (data := self.read(max_bytes)) is None:
            return None
        reopened, frame = Image.open(io.BytesIO(data)), 0
        if is_same_object and image.tell() != reopened.tell():
            reopened.seek(frame := image.tell())
        is_same_type_and_mode = type(image) is type(reopened) and image.mode == reopened.mode
        is_undecoded = (
            is_same_object
            and is_same_type_and_mode
            and not frame
            and reopened.tile
            and reopened.tile == vars(image)["tile"]
        )
        if is_undecoded and not getattr(image, "decoderconfig", None) and image.mode not in ("P", "PA"):
            info = dict(reopened.info)
            if not read_header(data):  # a JPEG that `read_header` accepts cannot fail in Pillow
                reopened.load()
            return OriginalImageFile(data, None, info)
        with warnings.catch_warnings(action="ignore"):
            result = reopened if is_same_type_and_mode else reopened.convert(image.mode)
        fingerprint = _compute_pixel_fingerprint(result)
        if not frame:
            self._fingerprints[image.mode] = fingerprint
        mode = None if is_same_type_and_mode else image.mode
        return OriginalImageFile(data, mode, result.info, frame) if fingerprint == get_fingerprint() else None


class OpenedFileTracker:
    """Tracks the image files that are opened while one sample is loaded."""

    def __init__(self) -> None:
        self._candidates = deque[_CandidateFile](maxlen=_MAX_CANDIDATES)
        self._remaining_bytes = memory_limits.MAX_INFLIGHT_RECORD_BYTES
        self.image_sizes: list[tuple[int, int]] = []  # of the images passed to `find_original_file`
        self.warnings: tuple[str, ...] = ()

    def record_opened_image(self, image: Image.Image) -> None:
        """Snapshots the file if the budget allows, since it may change before the sample is complete."""
        self._candidates.append(candidate := _CandidateFile(image))
        candidate.snapshot = candidate.read(min(candidate.max_bytes, self._remaining_bytes))
        self._remaining_bytes -= len(candidate.snapshot or b"")

    def find_original_file(self, image: Image.Image) -> OriginalImageFile | None:
        """Returns a file that decodes to `image`, or None if its pixels must be stored."""
        self.image_sizes.append(image.size)
        direct_candidate = next((entry for entry in self._candidates if entry.image_ref() is image), None)
        if direct_candidate is None and hasattr(image, "tile"):  # opened before this sample was loaded
            direct_candidate = _CandidateFile(image)
        animation_bytes = 0
        if direct_candidate and type(image).seek is not Image.Image.seek:
            with fallback.suppress_and_log("counting an image's frames"):
                animation_bytes = direct_candidate.get_size_if_animated()
        is_animated = animation_bytes or vars(image).get("is_animated")
        same_size_candidates = (
            [] if is_animated else [entry for entry in self._candidates if entry.image_size == image.size]
        )
        # A dataset that seeks returns one sample per frame, so each must not store the whole file.
        needs_all_frames = animation_bytes and not image.tell()
        if needs_all_frames and animation_bytes > MAX_RECORD_BYTES:
            raise UnsupportedValueError(
                "is an image whose frames take 2 GB or more. For one frame, return its copy()."
            )
        get_fingerprint = functools.cache(lambda: _compute_pixel_fingerprint(image))
        for candidate in filter(None, dict.fromkeys([direct_candidate, *same_size_candidates])):
            with fallback.suppress_and_log("matching an image to a file"):
                if file := candidate.match_image(
                    image, get_fingerprint, animation_bytes if needs_all_frames else candidate.max_bytes
                ):
                    return file
        if is_animated:
            self.warnings = (_LOST_FRAMES_WARNING,)
        return None


def _wrap_image_open(original: Callable[..., Any]) -> Callable[..., Any]:
    def open_and_record(*args: Any, **kwargs: Any) -> Any:
        image = original(*args, **kwargs)
        if _thread_state.tracker is not None:
            with fallback.suppress_and_log("noting an image's file"):
                _thread_state.tracker.record_opened_image(image)
        return image

    return open_and_record


patch_registry.PACKING_PATCHES.register_replacement(
    "PIL.Image:open",
    CodePatch,
    lambda original: _wrap_image_open(original) if is_library_function(original) else None,
)


@contextlib.contextmanager
def track_opened_images() -> Iterator[None]:
    """Patches `Image.open` to record opened files, in this process and in any forked inside the context."""
    patch_registry.PACKING_PATCHES.acquire()
    try:
        yield
    finally:
        patch_registry.PACKING_PATCHES.release()


def fetch_and_track_files(load_sample: Callable[[], Any]) -> tuple[Any, OpenedFileTracker]:
    """Calls `load_sample`, and returns the sample and a tracker of the files that it opened."""
    tracker = _thread_state.tracker = OpenedFileTracker()
    try:
        return load_sample(), tracker
    finally:
        _thread_state.tracker = None
