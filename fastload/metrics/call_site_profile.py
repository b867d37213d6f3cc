"""Aggregates a loader's sampled time by call site.

An ImagePlan runs after the code that built it has returned, so no stack sample shows which line caused its
work. The first few operation requests of each epoch are therefore recorded, and each operation's time is
divided among the call sites that requested it, in proportion to their pixel counts.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, field

from fastload.metrics.call_sites import (
    DECODE_LABEL,
    CallSite,
    LoadingPhase,
    copy_stack,
    find_call_site,
    is_in_self_test,
)

_MAX_RECORDED_REQUESTS = 48
_MAX_CARRYOVER_SAMPLES = 80  # total weight of the samples from earlier epochs


class _PlanRequestRecorder:
    """Records which call sites request ImagePlan operations.

    Callers check `remaining_count` before `record_request`, since it is nearly always 0.
    """

    def __init__(self) -> None:
        self.remaining_count = 0
        self.transform_name = ""  # the transform that a compiled Compose is currently emulating
        self.requests: list[tuple[str, CallSite, int]] = []

    def start_recording(self) -> None:
        self.remaining_count, self.transform_name, self.requests = _MAX_RECORDED_REQUESTS, "", []

    def record_request(self, operation_name: str, pixel_count: int) -> None:
        stack = copy_stack(sys._getframe(1))
        if (site := find_call_site(stack)) and site.phase is not LoadingPhase.IMAGE_PLANS:
            transform_name = (
                DECODE_LABEL if operation_name == DECODE_LABEL else self.transform_name or site.transform_name
            )
            self.requests.append(
                (operation_name, site._replace(transform_name=transform_name, slow_pattern=None), pixel_count)
            )
        if not is_in_self_test(stack):
            self.remaining_count = max(0, self.remaining_count - 1)
        self.transform_name = ""


PLAN_REQUEST_RECORDER = _PlanRequestRecorder()


@dataclass
class CallSiteProfile:
    """Sampled seconds by call site. Workers send theirs in each TaskResult."""

    sample_count: float = 0
    seconds_by_site: defaultdict[CallSite, float] = field(default_factory=lambda: defaultdict(float))
    # Pixel counts by operation name and call site.
    requesters: dict[str, dict[CallSite, int]] = field(default_factory=dict)

    @classmethod
    def from_seconds(cls, seconds_by_site: dict[CallSite, float], sample_count: int) -> "CallSiteProfile":
        """Returns a profile of `seconds_by_site`, and drains the recorded ImagePlan requests into it."""
        profile = cls(sample_count, defaultdict(float, seconds_by_site))
        requests, PLAN_REQUEST_RECORDER.requests = PLAN_REQUEST_RECORDER.requests, []
        for operation_name, site, pixel_count in requests:
            pixel_counts = profile.requesters.setdefault(operation_name, {})
            pixel_counts[site] = pixel_counts.get(site, 1) + pixel_count
        return profile

    def merge_from(self, other: "CallSiteProfile") -> None:
        self.sample_count += other.sample_count
        for site, seconds in other.seconds_by_site.items():
            self.seconds_by_site[site] += seconds
        self.requesters.update(other.requesters)

    def decay_samples(self) -> None:
        """Reduces the weight of existing samples, since a new epoch may do different work."""
        weight = min(1.0, _MAX_CARRYOVER_SAMPLES / max(1, self.sample_count))
        self.sample_count *= weight
        for site in self.seconds_by_site:
            self.seconds_by_site[site] *= weight

    def compute_time_fractions(self) -> dict[CallSite, float]:
        """Returns each call site's fraction of the time. ImagePlan time is attributed to its requesters."""
        fractions, total_seconds = defaultdict[CallSite, float](float), sum(self.seconds_by_site.values())
        for site, seconds in self.seconds_by_site.items():
            pixel_counts = (
                site.phase is LoadingPhase.IMAGE_PLANS and self.requesters.get(site.transform_name)
            ) or {site: 1}
            for requester, pixel_count in pixel_counts.items():
                fractions[requester] += seconds / total_seconds * pixel_count / sum(pixel_counts.values())
        return fractions
