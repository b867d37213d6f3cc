"""Profiles an occasional batch in the thread that fetches it, with no other thread, timer or signal.

During that batch the thread has a trace function, which sees each line, and a profile function, which sees
each C call. They take a stack sample whenever the profiled code has run for one period. A thread that already
has either function, from a debugger, a profiler or a coverage tool, is not profiled.

Profiling slows Python code severalfold. So it covers only the start of each phase of the batch, and the next
batch is profiled once the overhead has fallen to `_OVERHEAD_FRACTION` of the fetch time.
"""

import dis
import functools
import itertools
import sys
import time
from collections import defaultdict
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from fastload.metrics import timings
from fastload.metrics.call_site_profile import CallSiteProfile
from fastload.metrics.call_sites import CallSite, copy_stack, find_call_site

_OVERHEAD_FRACTION = 0.01
_WARMUP_SECONDS = 0.02  # of fetch time, before the first profiled batch
# The overhead limit of one phase. It grows with the total fetch time, to cover samples that run much Python.
_INITIAL_OVERHEAD_SECONDS, _MAX_OVERHEAD_SECONDS = 0.02, 0.2
_MAX_OVERHEAD_RATIO = 4  # a second limit, as a multiple of the previous batch's duration
# The overhead that the callback cannot measure: of dispatching one event, and of setting up one phase.
_MAX_DISPATCH_SECONDS, _PHASE_SECONDS = 6e-7, 5e-5
_SAMPLES_PER_BATCH, _MIN_PERIOD_SECONDS, _MAX_PERIOD_SECONDS = 50, 1e-5, 5e-4
_REPORT_INTERVAL_SECONDS = 0.1
_COMPILED_LABEL = "code that uses torch.compile, which is not profiled"
_PREEMPTION_SECONDS = 3e-4  # a callback that takes longer has probably waited for a core
# The standard library's functions that pass a function to another thread, and the parameter that holds it.
_SUBMIT_PARAMETERS = {
    "ThreadPoolExecutor.submit": "fn",
    "Thread.__init__": "target",
    "Pool._map_async": "func",
    "Pool.apply_async": "func",
    "Pool.imap": "func",
    "Pool.imap_unordered": "func",
}
_THREADING_MODULES = ("concurrent.futures", "multiprocessing", "threading", "queue")
_INTROSPECTION_NAMES = frozenset(("f_locals", "gettrace", "getprofile"))


@functools.lru_cache(maxsize=4096)
def _can_observe_tracing(code: CodeType) -> bool:
    """Returns whether `code` may behave differently while its thread has a trace or profile function."""
    if not _INTROSPECTION_NAMES.isdisjoint(code.co_names):
        return True
    if "resize" not in code.co_names:
        return False
    # A traced method call holds one more reference to its object, which makes `ndarray.resize` raise. That
    # method works in place, so a statement discards its result, unlike the result of Pillow's `resize`.
    has_loaded_resize = False
    for instruction, successor in itertools.pairwise(dis.get_instructions(code)):
        has_loaded_resize |= instruction.argval == "resize" and instruction.opname in (
            "LOAD_METHOD",
            "LOAD_ATTR",
        )
        if instruction.opname.startswith(("STORE_", "RETURN_")):
            has_loaded_resize = False
        elif has_loaded_resize and instruction.opname.startswith("CALL") and successor.opname == "POP_TOP":
            return True
    return False


def _is_threading_frame(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module in _THREADING_MODULES or module.rpartition(".")[0] in _THREADING_MODULES


def _is_fastload_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("fastload.")


def _is_compiler_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def _get_submitted_name(function: Any) -> str:
    """Returns the name of `function`, or "" if it is None or part of a thread pool's implementation."""
    while isinstance(function, functools.partial):
        function = function.func
    named: Any = (
        function if isinstance(function, FunctionType | MethodType | BuiltinFunctionType) else type(function)
    )
    if function is None or str(named.__module__).startswith(("concurrent.", "multiprocessing.", "fastload.")):
        return ""
    return str(getattr(named, "__qualname__", "")).rpartition("<locals>.")[2]


class LineProfiler:
    """Attributes the time between `start` and `stop` to call sites. Only one thread may use it at a time.

    `thread_count` is the number of profilers that share the overhead limit, since they share the GIL.
    """

    def __init__(self, thread_count: int = 1) -> None:
        self._overhead_fraction = _OVERHEAD_FRACTION / thread_count
        self._seconds_until_profile, self._unreported_seconds = _WARMUP_SECONDS, 0.0
        self._start_time = self._previous_seconds = self._total_seconds = 0.0
        self._dispatch_seconds = _MAX_DISPATCH_SECONDS  # falls to the shortest time before a line event
        self._is_profiling_batch = self._is_tracing = False
        # Each call site's fraction of the last profiled batch. None stands for time outside the report.
        self._fractions: dict[CallSite | None, float] = {}

    def start(self) -> None:
        """Starts timing a batch, and profiles it if the overhead limit allows."""
        self._start_time = time.perf_counter()
        if self._seconds_until_profile <= 0:
            self._period_seconds = min(
                _MAX_PERIOD_SECONDS, max(_MIN_PERIOD_SECONDS, self._previous_seconds / _SAMPLES_PER_BATCH)
            )
            self._max_overhead_seconds = min(
                max(_INITIAL_OVERHEAD_SECONDS, self._overhead_fraction * self._total_seconds / 2),
                _MAX_OVERHEAD_SECONDS,
                _MAX_OVERHEAD_RATIO * self._previous_seconds,
            )
            self._batch_seconds = defaultdict[CallSite | None, float](float)
            self._sample_count, self._pending_seconds = 0, self._period_seconds / 2
            self._submitted_names: dict[str, None] = {}
            self._start_tracing()
            self._is_profiling_batch = True

    def start_next_phase(self) -> None:
        """Starts a phase of the batch that has a separate overhead limit, such as collation."""
        if self._is_profiling_batch:
            self._finish_phase()
            self._start_tracing()

    def stop(self) -> CallSiteProfile | None:
        """Ends the batch. Occasionally returns a profile of the time since the previous profile."""
        sample_count = 0
        if self._is_profiling_batch or self._is_tracing:
            self._is_profiling_batch = False
            self._finish_phase()
            batch_seconds = self._batch_seconds.copy()
            if total_seconds := sum(batch_seconds.values()):
                sample_count = self._sample_count
                self._fractions = {site: part / total_seconds for site, part in batch_seconds.items()}
        self._previous_seconds = seconds = time.perf_counter() - self._start_time
        self._total_seconds += seconds
        self._seconds_until_profile = max(0.0, self._seconds_until_profile - seconds)
        if not self._fractions:
            return None
        self._unreported_seconds += seconds
        if not sample_count and self._unreported_seconds < _REPORT_INTERVAL_SECONDS:
            return None
        seconds, self._unreported_seconds = self._unreported_seconds, 0.0
        return CallSiteProfile.from_seconds(
            {site: seconds * fraction for site, fraction in self._fractions.items() if site}, sample_count
        )

    def _start_tracing(self) -> None:
        self._phase_seconds = defaultdict[CallSite | None, float](float)
        self._offset, self._has_waited = 0, False
        self._cpu_seconds = time.thread_time()
        self._queued_seconds = self._phase_start_queued_seconds = timings.read_queued_seconds()
        self._phase_start_time = self._sample_time = self._resume_time = time.perf_counter()
        self._overhead_seconds = 0.0
        # pydevd can debug without a trace function, and warns when one is set.
        self._is_tracing = sys.gettrace() is None and sys.getprofile() is None and "pydevd" not in sys.modules
        if self._is_tracing:
            try:
                sys.setprofile(self._on_event)
                sys.settrace(self._on_event)
            except RuntimeError:  # an audit hook rejected the call
                self._stop_tracing()

    def _stop_tracing(self) -> None:
        """Removes this profiler's functions, and keeps any that the dataset or `breakpoint()` has set."""
        self._is_tracing = False
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if sys.gettrace() == self._on_event:
            sys.settrace(None)

    def _finish_phase(self) -> None:
        """Scales the phase's samples, which may cover only its start, to its whole duration."""
        self._stop_tracing()
        seconds = time.perf_counter() - self._phase_start_time - self._overhead_seconds
        seconds = max(0.0, seconds - (timings.read_queued_seconds() - self._phase_start_queued_seconds))
        phase_seconds = self._phase_seconds.copy()  # a second thread may be iterating the same loader
        sampled_seconds = sum(phase_seconds.values())
        for site, site_seconds in phase_seconds.items():
            self._batch_seconds[site] += seconds * site_seconds / sampled_seconds
        self._start_time += self._overhead_seconds
        self._seconds_until_profile += (self._overhead_seconds + _PHASE_SECONDS) / self._overhead_fraction

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        now = time.perf_counter()
        if not self._is_tracing or self._overhead_seconds > self._max_overhead_seconds:
            self._stop_tracing()
            return None
        if (seconds := now - self._resume_time - self._dispatch_seconds) > 0:
            self._pending_seconds += seconds
            if self._pending_seconds >= self._period_seconds:
                self._record_sample(frame, event, now)
        elif event == "line":
            self._dispatch_seconds = max(0.0, self._dispatch_seconds + seconds)
        self._offset = (frame.f_back or frame).f_lasti if event == "return" else frame.f_lasti
        if event == "call":
            if frame.f_code.co_qualname in _SUBMIT_PARAMETERS:
                self._record_submission(frame)
            elif _is_compiler_frame(frame):  # torch.compile would compile this callback
                self._stop_tracing()
                site = find_call_site(copy_stack(frame))
                self._phase_seconds.clear()
                self._phase_seconds[site and CallSite(site.phase, transform_name=_COMPILED_LABEL)] = 1
                self._sample_count += 1
            elif _can_observe_tracing(frame.f_code) and not _is_fastload_frame(frame):
                self._stop_tracing()
        self._resume_time = time.perf_counter()
        if (seconds := self._resume_time - now) > _PREEMPTION_SECONDS:
            self._drain_queued_seconds()
            seconds, self._resume_time = _PREEMPTION_SECONDS, time.perf_counter()
        self._overhead_seconds += seconds + self._dispatch_seconds
        return self._on_event if event == "call" else None

    def _drain_queued_seconds(self) -> float:
        """Returns the thread's run-queue time since the previous call, and excludes it from blocked time."""
        previous_seconds, self._queued_seconds = self._queued_seconds, timings.read_queued_seconds()
        self._sample_time += (seconds := self._queued_seconds - previous_seconds)
        return seconds

    def _record_submission(self, frame: FrameType) -> None:
        parameter = _SUBMIT_PARAMETERS[frame.f_code.co_qualname]
        if _is_threading_frame(frame) and (name := _get_submitted_name(frame.f_locals.get(parameter))):
            if self._has_waited:
                self._submitted_names, self._has_waited = {}, False
            self._submitted_names[name] = None

    def _record_sample(self, frame: FrameType, event: str, now: float) -> None:
        """Attributes the pending whole periods to the code that ran just before `event`."""
        queued_seconds, cpu_seconds = self._drain_queued_seconds(), time.thread_time()
        # The run-queue time may have passed after `now`, so the CPU time is a lower bound.
        running_seconds = min(
            self._pending_seconds,
            max(self._pending_seconds - queued_seconds, cpu_seconds - self._cpu_seconds),
        )
        is_blocked = cpu_seconds - self._cpu_seconds < (now - self._sample_time) / 2
        self._sample_time, self._cpu_seconds = now, cpu_seconds
        period_count, self._pending_seconds = divmod(running_seconds, self._period_seconds)
        if not period_count:
            return
        frame = frame.f_back or frame if event == "call" else frame
        stack = copy_stack(frame)
        if event == "line":
            stack[0] = frame.f_code, self._offset
        if site := find_call_site(stack, is_in_call=event == "c_return"):
            if self._submitted_names and _is_threading_frame(frame):
                site = site._replace(transform_name=f"{', '.join(self._submitted_names)} in other threads")
                self._has_waited |= is_blocked and all(code.co_name != "start" for code, _ in stack[:4])
            else:
                site = site._replace(is_blocked=is_blocked and bool(site.file))
        self._phase_seconds[site] += period_count * self._period_seconds
        self._sample_count += min(int(period_count), _SAMPLES_PER_BATCH)
