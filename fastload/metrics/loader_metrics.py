"""The data behind one loader's report. Nothing here references the loader or its dataset."""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastload.metrics.call_site_profile import CallSiteProfile
from fastload.metrics.counters import FetchCounters
from fastload.metrics.timings import EpochStats
from fastload.metrics.worker_memory import MemoryGrowth
from fastload.system.source_location import SourceLocation

_MAX_RETAINED_EPOCHS = 200


class SampleFailure(NamedTuple):
    """A sample whose fetch raised an exception."""

    sample_index: Any
    message: str
    was_replaced: bool


class FastPath(enum.StrEnum):
    """The optimizations. The values are the keys of the report's `fast_paths`."""

    ITERATOR = "fastload"
    WORKER_REUSE = "Kept workers"
    READ_AHEAD = "Read-ahead"
    DISK_CACHE = "Node cache"
    CONCURRENT_READS = "Concurrent reads"
    FETCH_THREADS = "Fetch threads"
    BLOCK_SHUFFLE = "Block shuffle"
    DECODE_CACHE = "Decode cache"
    VECTORIZED_FETCH = "Batch gather"
    FUSED_TRANSFORMS = "Fused transforms"
    SPARE_CORES = "Spare cores"
    C_KERNEL = "C kernel"
    TURBOJPEG = "TurboJPEG"
    GPU_PREFETCH = "GPU prefetch"
    GPU_DECODE = "GPU decoding"


class FastPathStatus(NamedTuple):
    """Whether a fast path is in use."""

    is_enabled: bool
    detail: str = ""  # for display only; never parsed

    def __str__(self) -> str:
        return ("on" if self.is_enabled else "off") + (f": {self.detail}" if self.detail else "")


class DecodeCacheUsage(NamedTuple):
    """The decode cache's size and state."""

    used_bytes: int
    capacity_bytes: int
    required_bytes: int  # capacity needed for all files seen so far
    has_failed: bool
    is_too_small: bool


class StorageType(enum.Enum):
    """The type of storage that read-ahead detected."""

    UNKNOWN = "unknown"  # not probed
    NO_VISIBLE_FILES = "hidden"  # no file paths could be found for the dataset
    PAGE_CACHE = "page cache"
    SSD = "SSD"
    HDD = "spinning disk"
    NETWORK = "network mount"
    UNCACHED_MOUNT = "mount with no page cache"
    REMOTE = "remote store"


@dataclass(frozen=True)
class LoaderTraits:
    """Properties of the loader, dataset and machine that select the recommendations."""

    is_uniform_shuffle: bool = False
    has_file_per_sample: bool = False
    is_packable: bool = False  # each sample is one image file
    is_on_network: bool = False
    can_use_fetch_threads: bool = False  # `fetch_threads` is applicable and not set
    dataset_name: str = ""
    is_iterable_dataset: bool = False
    uses_tokenizer_padding: bool = False  # `collate_fn` is a transformers collator with a tokenizer
    num_workers: int = 0  # as passed to the loader
    prefetch_factor: int = 0  # 0 if in_order=False
    uses_spawn: bool = False
    has_unused_gpu: bool = False
    has_gpu: bool = False
    has_disk_cache: bool = True
    has_c_extension: bool = True
    has_turbojpeg: bool = True


@dataclass
class LoaderMetrics:
    """The metrics of all epochs of one loader."""

    title: str = ""
    creation_location: SourceLocation | None = None  # the line that constructed the loader
    profile: CallSiteProfile = field(default_factory=CallSiteProfile)
    batch_leaf_and_byte_counts: tuple[int, int] | None = None  # leaf count and byte size of the first batch
    epochs: deque[EpochStats] = field(default_factory=lambda: deque(maxlen=_MAX_RETAINED_EPOCHS))
    counters: FetchCounters = field(default_factory=FetchCounters)  # over all epochs
    fast_paths: dict[FastPath, FastPathStatus] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)  # the reason for each fallback, by name
    # Set if gpu_decode=True. A callable, since GPU decoding can be disabled in the middle of an epoch.
    get_gpu_decode_status: Callable[[], FastPathStatus] | None = None
    storage_type: StorageType = StorageType.UNKNOWN
    has_cache_overflowed: bool = False  # read-ahead found the disk cache full
    remote_bytes_at_epoch_start: tuple[int, int] = (0, 0)  # used and fetched bytes
    decode_counts_at_epoch_start: tuple[int, int] = (0, 0)  # decode cache hits and misses
    decode_cache: DecodeCacheUsage | str = ""  # a string is the reason why there is no cache
    traits: LoaderTraits = LoaderTraits()
    replaced_samples: dict[Any, str] = field(default_factory=dict)
    memory_growth: dict[int, MemoryGrowth] = field(default_factory=dict)  # the latest, by worker ID

    def begin_epoch(self, worker_count: int) -> EpochStats:
        self.remote_bytes_at_epoch_start = self.counters.remote_bytes_used, self.counters.remote_bytes_fetched
        self.decode_counts_at_epoch_start = self.counters.decode_cache_hits, self.counters.decode_cache_misses
        self.profile.decay_samples()
        self.epochs.append(EpochStats(self.epochs[-1].number + 1 if self.epochs else 1, worker_count))
        return self.epochs[-1]

    def is_disabled(self, fast_path: FastPath) -> bool:
        return fast_path in self.fast_paths and not self.fast_paths[fast_path].is_enabled
