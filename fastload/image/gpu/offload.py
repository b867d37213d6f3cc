"""Tracks which of a batch's JPEGs the GPU will decode, and counts the reasons for the others."""

from collections.abc import Iterable

from fastload.image.plan import ImageSource
from fastload.metrics.counters import CpuDecodeReason, FetchCounters

MAX_BATCH_BYTES = 256 << 20  # total file size; the worker, the arena and the device each hold a copy
MAX_FILE_BYTES = 32 << 20  # in the worst case, one GPU thread reads the whole scan


class GpuOffload:
    """The sources that the GPU will decode. All plans of a source use one device, to share its decode."""

    def __init__(self, counters: FetchCounters) -> None:
        self._counters = counters
        self._remaining_bytes = MAX_BATCH_BYTES
        self.sources: set[ImageSource] = set()

    def try_add_source(self, source: ImageSource) -> bool:
        if source.header is None:
            return False
        if source.header.may_be_rgb:
            reason = CpuDecodeReason.UNSUPPORTED_JPEG
        elif len(source.data) > min(self._remaining_bytes, MAX_FILE_BYTES):
            reason = CpuDecodeReason.TOO_LARGE
        else:
            self._remaining_bytes -= len(source.data)
            self.sources.add(source)
            return True
        self._counters.images_on_host[reason] += 1
        return False

    def fall_back_to_cpu(self, sources: Iterable[ImageSource], reason: CpuDecodeReason) -> None:
        """Reassigns `sources` to the CPU, and counts each under `reason`."""
        for source in self.sources.intersection(sources):
            self.sources.remove(source)
            self._counters.images_on_host[reason] += 1

    def mark_sent(self, source: ImageSource) -> None:
        self.sources.remove(source)
        self._counters.images_on_gpu += 1
