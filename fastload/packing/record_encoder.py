"""Encodes one sample as a record."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from fastload.packing import memory_limits, provenance
from fastload.packing.image_records import ImageTranscoder
from fastload.storage.formats import sample_codec
from fastload.storage.formats.records import CODEC_SAMPLE

LOSSY_OPTIONS_MESSAGE = "max_side and quality require RGB images with labels"


class EncodedSample(NamedTuple):
    """One sample's record, or the reason why the sample could not be read."""

    name: str
    record: bytes | None  # None if the sample could not be read
    label: int | None = None  # set if the sample is a (value, int) pair
    failure_reason: str = ""
    codec: int = CODEC_SAMPLE
    pixel_bytes: int = 0  # estimated memory to decode its images
    warnings: tuple[str, ...] = ()  # the main process emits each distinct message once


class LossyEncodingError(ValueError):
    """Raised for a sample that `max_side` or `quality` cannot be applied to."""


def extract_label(sample: Any, is_image_folder: bool) -> int | None:
    """Returns the label of a (value, int) pair, or None. With `is_image_folder`, more items may follow."""
    is_labeled = type(sample) is tuple and (len(sample) == 2 or (is_image_folder and len(sample) > 2))
    return sample[1] if is_labeled and type(sample[1]) is int and abs(sample[1]) < 2**63 else None


def encode_as_sample(name: str, load_sample: Callable[[], Any], is_image_folder: bool) -> EncodedSample:
    """Encodes a whole sample losslessly."""
    sample, tracker = provenance.fetch_and_track_files(load_sample)
    record = sample_codec.encode_sample(sample, tracker.find_original_file)
    pixel_bytes = sum(map(memory_limits.estimate_decode_bytes, tracker.image_sizes))
    return EncodedSample(
        name,
        record,
        extract_label(sample, is_image_folder),
        pixel_bytes=pixel_bytes,
        warnings=tracker.warnings,
    )


def _get_lossy_unsupported_reason(sample: Any) -> str | None:
    if extract_label(sample, is_image_folder=True) is None:
        return "has no integer label"
    if not isinstance(sample[0], Image.Image):
        return f"contains a {type(sample[0]).__name__} instead of a Pillow image"
    if sample[0].mode != "RGB":
        return f"contains an image of mode {sample[0].mode}"
    if not all(isinstance(item, str | int) or hasattr(item, "__fspath__") for item in sample[2:]):
        return "has items after its label that may be boxes or masks, which would not be resized"
    return None


def encode_as_image_file(
    name: str, load_sample: Callable[[], Any], transcoder: ImageTranscoder
) -> EncodedSample:
    """Resizes or re-encodes the image that an ImageFolder subclass returns, and keeps its label."""
    sample, tracker = provenance.fetch_and_track_files(load_sample)
    if reason := _get_lossy_unsupported_reason(sample):
        raise LossyEncodingError(
            f"{LOSSY_OPTIONS_MESSAGE}, but the sample {name} {reason}. "
            "To resize the image files, pass their directory as source."
        )
    image, label, *extras = sample
    if transcoder.needs_reencoding(image):
        record, codec = transcoder.encode_jpeg(image)
    elif (file := tracker.find_original_file(image)) and not file.frame:
        record, codec = transcoder(file.data)
    else:
        image.save(png := io.BytesIO(), "PNG", compress_level=1, exif=image.info.get("exif"))
        record, codec = transcoder(png.getvalue())
    extras_warning = (
        "With max_side or quality, a pack stores only images and labels. Items after the label are dropped."
    )
    pixel_bytes = memory_limits.estimate_decode_bytes(image.size)
    return EncodedSample(name, record, label, "", codec, pixel_bytes, (extras_warning,) if extras else ())
