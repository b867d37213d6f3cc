"""Decodes only the tiles that a crop covers.

A tiled JPEG is an ordinary baseline JPEG with a restart marker every few MCUs. Each interval between two
markers decodes independently, so the intervals that a crop covers can be spliced into a smaller JPEG.
"""

import struct

import numpy as np

from fastload.image import native
from fastload.image.jpeg.header import JpegHeader
from fastload.image.jpeg.rows import CropBox, DecodedRegion, JpegDecodeError, decode_rows, get_scratch_pixels
from fastload.image.jpeg.turbojpeg_decoder import JpegDecodeFn

_CHROMA_MARGIN_PIXELS = 2  # upsampling reads one chroma sample on each side
_MIN_WIDTH_PIXELS = 8  # libjpeg upsamples a narrower image differently
_MAX_AREA_FRACTION = 0.9


def decode_region(data: bytes, header: JpegHeader, box: CropBox, decode: JpegDecodeFn) -> DecodedRegion:
    """Decodes `box`, by tiles if the file has them and they save work, and otherwise by rows."""
    interval = header.restart_interval
    mcu_height, mcu_width = header.mcu_size
    mcu_rows, mcu_columns = header.mcu_counts
    is_subsampled = mcu_height * mcu_width > 64
    # Staggered intervals wrap from one MCU row to the next.
    is_staggered = bool(interval) and mcu_columns % interval != 0
    if not interval or (is_staggered and is_subsampled):
        return decode_rows(data, header, box, decode)

    margin = _CHROMA_MARGIN_PIXELS if is_subsampled else 0
    top = max(0, box.top - margin) // mcu_height
    height = min(header.height, box.top + box.height + margin) - top * mcu_height
    left = max(0, min(box.left - margin, header.width - _MIN_WIDTH_PIXELS)) // mcu_width
    right = (min(header.width, box.left + box.width + margin) - 1) // mcu_width
    first_mcus = range(top * mcu_columns + left, (top - (-height // mcu_height)) * mcu_columns, mcu_columns)
    first_intervals = [mcu // interval for mcu in first_mcus]
    # The x coordinate at which each row's first interval starts.
    left_edges = [(left - mcu % interval) * mcu_width for mcu in first_mcus]
    interval_count = (right - min(left_edges) // mcu_width) // interval + 1
    width = interval_count * interval * mcu_width
    if not is_staggered:
        width = min(width, header.width - left_edges[0])
    includes_partial_interval = (first_intervals[-1] + interval_count) * interval > mcu_columns * mcu_rows
    rows_overlap = mcu_columns // interval < interval_count and is_staggered
    is_too_large = width * height > _MAX_AREA_FRACTION * header.width * header.height
    if includes_partial_interval or rows_overlap or width > 0xFF00 or is_too_large:
        return decode_rows(data, header, box, decode)

    out = get_scratch_pixels(height, width, header.component_count)
    spliced = native.splice_restart_intervals(data, header.scan_offset, first_intervals, interval_count)
    struct.pack_into(">HH", spliced, header.size_offset, height, width)
    if message := decode(spliced, out):
        raise JpegDecodeError(message)
    skipped_rows = box.top - top * mcu_height
    column_offsets = [box.left - start for start in left_edges]
    if not is_staggered:
        return DecodedRegion(
            CropBox(skipped_rows, column_offsets[0], box.height, box.width).crop_pixels(out), height * width
        )
    rows = [out[8 * row : 8 * row + 8, start : start + box.width] for row, start in enumerate(column_offsets)]
    return DecodedRegion(np.concatenate(rows)[skipped_rows : skipped_rows + box.height], height * width)
