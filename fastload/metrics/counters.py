"""Counters of the work done while fetching batches. Workers send them in each TaskResult."""

import enum
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class MaterializationReason(enum.Enum):
    """Why a lazy value's pixels were computed eagerly instead of in the batch's ImagePlans."""

    UNKNOWN_CALL = "tracing does not support this call"
    UNSUPPORTED_ARGUMENTS = "tracing does not support this call with these arguments"
    FALLBACK = "the library is patched, or behaves unexpectedly"
    RAW_MEMORY = "the call reads tensor memory directly"
    UNSUPPORTED_JPEG = "the file is not a complete baseline JPEG"
    UNSUPPORTED_PNG = (
        "the PNG is corrupt, interlaced, animated, too small or large, or not 8-bit L, P, RGB or RGBA"
    )
    MISSING_PNG_LIBRARIES = "the deflate and pyspng packages, which decode PNG files, are not installed"
    FILE_OBJECT = "the image was opened from a file object that cannot safely be read twice"
    DECODER_STATE = "draft(), seek() or a change to the image's tile attribute altered what Pillow decodes"
    OTHER_THREAD = "another thread or loader used the value"
    COLLATE_FN = "collate_fn contains code that reads tensor memory directly"
    UNPROFITABLE = "tracing costs more than it saves on these images, so most batches run eagerly"
    NOT_STACKED = "the value was not stacked, or outlived its batch"


class CpuDecodeReason(enum.Enum):
    """Why an image was decoded on the CPU although `gpu_decode=True`."""

    UNSUPPORTED_JPEG = "the file is not a complete grayscale or YCbCr baseline JPEG decoded at full size"
    TOO_LARGE = "the image, or all the files of its batch, would need too much memory"
    UNSUPPORTED_OPERATION = "the GPU kernels do not implement one of the image's operations"
    MATERIALIZED = "a call in the dataset materialized the image"
    COLLATE_FN = "collate_fn materialized the image"
    NOT_STACKED = "the image was not stacked into a batch field that the GPU can produce"
    CORRUPT_DATA = "a GPU kernel detected corrupt data"
    MISMATCH = "verification found that the GPU kernels' output differs from the library's"
    OUT_OF_MEMORY = "the GPU ran out of memory"


class MaterializingCall(NamedTuple):
    """A call that materialized a lazy image or tensor."""

    call: str
    reason: MaterializationReason
    caller: str = ""  # the transform or function that made the call


_create_count_dict: Any = functools.partial(defaultdict, int)


@dataclass
class FetchCounters:
    """Counters for the report only. The field names are the keys of the report's `counters`."""

    images_deferred: int = 0  # traced images; counted again if tracing resumes after materialization
    images_shortcut: int = 0  # converted to tensors by a compiled Compose
    steps_shortcut: int = 0  # torchvision transform calls that a compiled Compose skipped
    views_stacked: int = 0  # tensors written directly into their batch
    batches_gathered: int = 0
    # Counts by the reason why vectorized fetch stopped.
    row_by_row: defaultdict[str, int] = field(default_factory=_create_count_dict)
    npy_bytes: int = 0  # size of the arrays that np.load read in full
    pixels_decoded: int = 0
    pixels_needed: int = 0  # pixels inside the crop regions
    decode_cache_hits: int = 0
    decode_cache_misses: int = 0
    decode_cache_stores: int = 0
    decode_seconds: float = 0.0  # CPU time
    fetch_seconds: float = 0.0  # CPU time of the batches that contained images
    native: defaultdict[str, int] = field(default_factory=_create_count_dict)  # by operation name
    pillow: defaultdict[str, int] = field(default_factory=_create_count_dict)  # operations run by Pillow
    forced: defaultdict[MaterializingCall, int] = field(default_factory=_create_count_dict)
    # Counts of the workers that consumed random numbers from each of the dataset's own generators.
    own_generators: defaultdict[str, int] = field(default_factory=_create_count_dict)
    images_on_gpu: int = 0  # decoded and transformed on the GPU
    # Images decoded on the CPU although gpu_decode=True.
    images_on_host: defaultdict[CpuDecodeReason, int] = field(default_factory=_create_count_dict)
    reads_preloaded: int = 0  # reads started concurrently with the other reads of their batch
    runs_on_spare_cores: int = 0  # images whose ImagePlans ran on a thread other than the fetching thread
    samples_threaded: int = 0  # fetched by the `fetch_threads` pool
    remote_bytes_used: int = 0  # bytes that samples read from sources behind the disk cache
    remote_bytes_fetched: int = 0  # bytes downloaded from those sources

    def merge_from(self, other: "FetchCounters") -> None:
        for name, value in vars(other).items():
            if isinstance(value, dict):
                for key, count in value.items():
                    getattr(self, name)[key] += count
            else:
                setattr(self, name, getattr(self, name) + value)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def to_dict(self) -> dict[str, Any]:
        materializing_calls = sorted(self.forced.items(), key=lambda item: -item[1])
        cpu_decode_counts = sorted(self.images_on_host.items(), key=lambda item: -item[1])
        return {
            **vars(self),
            "native": dict(sorted(self.native.items())),
            "pillow": dict(sorted(self.pillow.items())),
            "own_generators": dict(self.own_generators),
            "row_by_row": dict(self.row_by_row),
            "forced": [
                {"call": call, "caller": caller, "reason": reason.value, "count": count}
                for (call, reason, caller), count in materializing_calls
            ],
            "images_on_host": [
                {"reason": reason.value, "count": count} for reason, count in cpu_decode_counts
            ],
        }
