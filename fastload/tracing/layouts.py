"""Infers the strides of torch's results, and maps a view of a lazy tensor to the images that it covers.

torch's stride rules are numerous and change between versions. The call is therefore run on a probe: a small
tensor whose sizes are distinct primes. Factoring each stride of the result shows which sizes it multiplies.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from fastload.image.batch_plan import TensorLayout
from fastload.image.ops.geometry import CropOp
from fastload.system import fallback

_PROBE_AXIS_SIZES, _PROBE_GAP_FACTOR = (5, 2, 3, 7, 11), 19
MAX_NDIM = len(_PROBE_AXIS_SIZES)
# A probed function may resize the probe to this size, or pad each side by this amount to reach the size.
PROBE_OUTPUT_SIZE, PROBE_PADDING = (13, 17), 3
_MAX_CACHED_LAYOUTS = 256
_probe_result_cache: dict[Hashable, TensorLayout | None] = {}


@functools.lru_cache(maxsize=_MAX_CACHED_LAYOUTS)
def create_probe_layout(layout: TensorLayout) -> TensorLayout | None:
    """Returns a small layout with the axis order and the gaps of `layout`.

    Returns None if its axes overlap, or if it has more than `MAX_NDIM` of them.
    """
    shape, strides, _ = layout
    if len(shape) > MAX_NDIM:
        return None
    sizes = [
        prime if size > 1 else 1 for size, prime in zip(shape, _PROBE_AXIS_SIZES[-len(shape) :], strict=True)
    ]
    probe_strides, extent, probe_extent = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        if strides[axis] < extent:
            return None
        probe_strides[axis] = probe_extent * (_PROBE_GAP_FACTOR if strides[axis] > extent else 1)
        extent, probe_extent = strides[axis] * shape[axis], probe_strides[axis] * sizes[axis]
    return TensorLayout(tuple(sizes), tuple(probe_strides))


def probe_result_layout(
    cache_key: Hashable,
    function: Callable[..., torch.Tensor],
    probe_layouts: Sequence[TensorLayout | None],
    dtype: torch.dtype,
) -> TensorLayout | None:
    """Returns the layout of `function`'s result on tensors with `probe_layouts`, or None if it raises.

    `cache_key` identifies `function` in the result cache.
    """
    if (cache_key := (cache_key, *probe_layouts, dtype)) not in _probe_result_cache:
        result = None
        with fallback.suppress_and_log("a probe tensor, so that the call can raise on the real tensor"):
            if input_layouts := [layout for layout in probe_layouts if layout] if all(probe_layouts) else []:
                probes = (
                    torch.empty_strided(*layout[:2], dtype=dtype, device="cpu").zero_()
                    for layout in input_layouts
                )
                result = TensorLayout.from_tensor(function(*probes))
        if len(_probe_result_cache) >= _MAX_CACHED_LAYOUTS:
            _probe_result_cache.clear()
        _probe_result_cache[cache_key] = result
    return _probe_result_cache.get(cache_key)


@functools.lru_cache(maxsize=_MAX_CACHED_LAYOUTS)
def _scale_probe_layout(probe_layout: TensorLayout, shape: tuple[int, ...]) -> TensorLayout | None:
    strides = []
    for stride in probe_layout.strides:
        axes = [axis for axis, prime in enumerate(probe_layout.shape) if stride % prime == 0]
        if math.prod(probe_layout.shape[axis] for axis in axes) != stride:
            return None
        strides.append(math.prod(shape[axis] for axis in axes))
    return layout if is_dense_image_layout(layout := TensorLayout(shape, tuple(strides))) else None


def infer_result_layout(
    cache_key: Hashable,
    function: Callable[..., torch.Tensor],
    layout: TensorLayout,
    dtype: torch.dtype,
    output_size: Sequence[int] = (),
) -> TensorLayout | None:
    """Returns the layout of `function`'s result on `layout`, or None if a LazyTensor cannot have it.

    `output_size` is the result's height and width, if they differ from the input's.
    """
    probe_result = probe_result_layout(cache_key, function, [create_probe_layout(layout)], dtype)
    return probe_result and _scale_probe_layout(
        probe_result, (*layout.shape[:-2], *(output_size or layout.shape[-2:]))
    )


def is_dense_image_layout(layout: TensorLayout) -> bool:
    """Returns whether `layout` holds consecutive whole images, each either planar or interleaved."""
    *batch_shape, channels, height, width = layout.shape
    image_strides = layout.strides[-3:] if channels > 1 else (1, *layout.strides[-2:])
    is_dense = image_strides in ((height * width, width, 1), (1, width * channels, channels))
    contiguous_strides = TensorLayout.create_contiguous(layout.shape).strides
    is_in_order = all(
        size == 1 or layout.strides[axis] == contiguous_strides[axis] for axis, size in enumerate(batch_shape)
    )
    # torch uses other stride rules if the height or the width is 1.
    return is_dense and is_in_order and min(height, width) > 1


class ImageWindow(NamedTuple):
    """The rows of a LazyTensor that a view covers, and the crop that it applies to each."""

    row_indices: Sequence[int]
    crop: CropOp | None


def find_image_window(view_layout: TensorLayout, storage_layout: TensorLayout) -> ImageWindow | None:
    """Returns the window of a view, or None unless it is all channels of the same crop of some images."""
    (channels, height, width), (channel_stride, y_stride, x_stride) = (
        storage_layout.shape[-3:],
        storage_layout.strides[-3:],
    )
    if (
        len(view_layout.shape) < 3
        or view_layout.shape[-3] != channels
        or view_layout.strides[-2:] != (y_stride, x_stride)
    ):
        return None
    first_row, remainder = divmod(view_layout.offset, image_stride := channels * height * width)
    top, remainder = divmod(remainder, y_stride)
    left, remainder = divmod(remainder, x_stride)
    crop = CropOp(top, left, *view_layout.shape[-2:])
    if remainder or (channels > 1 and view_layout.strides[-3] != channel_stride):
        return None
    if not (1 < crop.height <= height - top and 1 < crop.width <= width - left):
        return None
    batch_axes = [
        (size, stride)
        for size, stride in zip(view_layout.shape[:-3], view_layout.strides, strict=False)
        if size != 1
    ]
    if any(stride % image_stride or not stride or not size for size, stride in batch_axes):
        return None
    axis_offsets = (
        range(0, size * stride // image_stride, stride // image_stride) for size, stride in batch_axes
    )
    row_indices = [first_row + sum(offsets) for offsets in itertools.product(*axis_offsets)]
    if row_indices[-1] >= math.prod(storage_layout.shape[:-3]) or len(set(row_indices)) < len(row_indices):
        return None
    return ImageWindow(row_indices, None if (crop.height, crop.width) == (height, width) else crop)
