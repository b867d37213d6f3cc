"""Tests the line profiler, the line ranking and the fixes for slow patterns.

The profiler reads a fake clock that only the profiled code advances, so no assertion depends on real time.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import signal
import sys
import threading
import time
import warnings
from concurrent import futures
from multiprocessing.pool import ThreadPool

import datasets
import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import transforms
from transformers.utils import to_py_obj

import fastload
from fastload import FastDataLoader
from fastload.iterator import index_queue
from fastload.metrics import line_profiler, timings
from fastload.metrics.line_profiler import LineProfiler
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.oracle import assert_same_batches
from tests.helpers.sample_data import create_image, encode_image
from tests.profiler.simulated_timings import create_cpu_bound_report

pytestmark = pytest.mark.timeout(240)


class ProfilerClock(threading.local):
    """Replaces `time` in the profiler. Each thread has its own time."""

    seconds = blocked_seconds = 0.0

    def perf_counter(self):
        return self.seconds + self.blocked_seconds

    def thread_time(self):
        return self.seconds


CLOCK = ProfilerClock()


@pytest.fixture
def fake_profiler_clock(monkeypatch):
    """Makes the profiler read CLOCK and profile all of every batch, here and in forked workers."""
    monkeypatch.setattr(line_profiler, "time", CLOCK)
    monkeypatch.setattr(timings, "read_queued_seconds", lambda: 0.0)
    monkeypatch.setattr(line_profiler, "_WARMUP_SECONDS", 0)
    monkeypatch.setattr(line_profiler, "_MAX_DISPATCH_SECONDS", 0)
    monkeypatch.setattr(line_profiler, "_PHASE_SECONDS", 0)
    monkeypatch.setattr(index_queue, "_SLOW_SAMPLER_SECONDS", -math.inf)
    tracer = sys.gettrace()
    sys.settrace(None)  # a coverage tool's function would disable the profiler
    yield
    sys.settrace(tracer)


@contextlib.contextmanager
def simulate_slow_calls(function_name, is_blocked=False):
    """Makes each profiled call of `function_name` take one second on CLOCK."""
    on_event = LineProfiler._on_event

    def advance_clock(profiler, frame, event, builtin):
        name = builtin.__name__ if event == "c_return" else frame.f_code.co_qualname
        if event in ("return", "c_return") and f".{name}".endswith(f".{function_name}"):
            CLOCK.blocked_seconds += is_blocked
            CLOCK.seconds += not is_blocked
        return on_event(profiler, frame, event, builtin)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(LineProfiler, "_on_event", advance_clock)
        yield


def create_report(dataset, batch_size=8, **options):
    """Runs two epochs, and returns a CPU-bound report with the recorded samples."""
    loader = FastDataLoader(dataset, batch_size, decode_cache_bytes=0, **options)
    for _ in range(2):
        list(loader)
    report = create_cpu_bound_report(loader)
    assert report.to_dict()["lines"], "no stack was recorded"
    return report


def get_slowest_line(*arguments, **options):
    return create_report(*arguments, **options).to_dict()["lines"][0]


def load_sample(index):
    CLOCK.seconds += 1
    CLOCK.seconds += 9
    return index


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"fetch_threads": 2}])
def test_slowest_line_is_ranked_first(fake_profiler_clock, options):
    report = create_report(CallableDataset(load_sample, 64), **options)
    line = report.to_dict()["lines"][0]
    assert line["code"] == "CLOCK.seconds += 9" and line["file"] == __file__
    assert line["share"] == pytest.approx(0.9, abs=0.01)
    assert f"test_line_ranking.py:{line['line']}  " in str(report)


def test_generated_constructor_is_attributed_to_its_caller(fake_profiler_clock):
    record_class = dataclasses.make_dataclass("Record", [("value", int)])
    with simulate_slow_calls(record_class.__init__.__code__.co_qualname):
        line = get_slowest_line(CallableDataset(lambda index: record_class(index).value))
    assert line["file"] == __file__


def test_reading_arrays_is_not_reported_as_fused_transforms(tmp_path):
    np.save(path := tmp_path / "row.npy", np.zeros(4))
    list(loader := FastDataLoader(CallableDataset(lambda _: np.load(path), 64), 8))
    assert "Fused transforms" not in str(loader.report())


def test_blocked_time_is_reported(fake_profiler_clock):
    with simulate_slow_calls("sleep", is_blocked=True):
        line = get_slowest_line(CallableDataset(lambda index: time.sleep(0) or index))
    assert line["call"] == "time.sleep(...)" and line["blocked"] > line["share"] / 2


@pytest.mark.parametrize("workers", [0, 1])
def test_collation_and_sampler_are_profiled(fake_profiler_clock, workers):
    def generate_batches():
        for start in range(0, 64, 8):
            CLOCK.seconds += 1
            yield list(range(start, start + 8))

    class SlowBatchSampler:
        __iter__ = staticmethod(generate_batches)

    line = get_slowest_line(
        range(64), collate_fn=lambda rows: list(map(load_sample, rows)), num_workers=workers
    )
    assert line["part"] == "collation"
    line = get_slowest_line(range(64), 1, batch_sampler=SlowBatchSampler(), num_workers=workers)
    assert (line["part"], line["function"]) == ("sampler", "generate_batches")


@pytest.mark.parametrize("workers", [0, 1])
def test_image_plan_time_is_attributed_to_the_requesting_transform(fake_profiler_clock, tmp_path, workers):
    (path := tmp_path / "small.jpg").write_bytes(encode_image(create_image(64, 64)))
    transform = transforms.Compose(
        [
            transforms.Resize(1500),
            transforms.Resize(16),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )

    def load_image(index):
        image = Image.open(path).convert("RGB")
        return transform(image)

    with simulate_slow_calls("resize"):
        line = get_slowest_line(CallableDataset(load_image, 16), num_workers=workers)
    assert line["code"] == "return transform(image)" and line["call"].startswith("Resize")


def get_interpreter_settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGPROF, signal.SIGALRM)]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return handlers, mask, signal.getitimer(signal.ITIMER_PROF), sys.getswitchinterval()


def test_profiling_starts_no_thread_and_changes_no_setting(fake_profiler_clock):
    def check_settings(index):
        assert get_interpreter_settings() == settings and set(sys._current_frames()) <= thread_ids
        return load_sample(index)

    settings, thread_ids = get_interpreter_settings(), set(sys._current_frames())
    for _ in (loader := FastDataLoader(CallableDataset(check_settings))):
        assert (sys.gettrace(), sys.getprofile()) == (None, None)
    assert loader.report().to_dict()["lines"]


def test_profiling_ends_when_the_dataset_raises(fake_profiler_clock):
    with pytest.raises(ZeroDivisionError):
        list(FastDataLoader(CallableDataset(lambda index: load_sample(index) / 0)))
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


@pytest.mark.parametrize("is_set_by_dataset", [False, True])
@pytest.mark.parametrize(
    ("get_hook", "set_hook"), [(sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)]
)
def test_trace_or_profile_function_of_the_user_is_kept(
    fake_profiler_clock, get_hook, set_hook, is_set_by_dataset
):
    def ignore_event(*_):
        return None

    def check_hook(index):
        if is_set_by_dataset and not index:
            set_hook(ignore_event)
        return load_sample(get_hook() is ignore_event)

    try:
        set_hook(None if is_set_by_dataset else ignore_event)
        assert all(FastDataLoader(CallableDataset(check_hook))) and get_hook() is ignore_event
    finally:
        set_hook(None)
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


def resize_array(index):
    array = np.ones(3)
    array.resize(8)
    return array


def count_retained_locals(index):
    variables = sys._getframe().f_locals
    count = index
    return len(variables) + count


def has_trace_function(index):
    return sys.gettrace() is not None


@pytest.mark.parametrize("get_sample", [resize_array, count_retained_locals, has_trace_function])
def test_profiling_changes_no_sample(fake_profiler_clock, get_sample):
    assert_same_batches(CallableDataset(get_sample), 4)


def test_pillow_resize_is_profiled():
    def resize_image(image):
        image = image.resize((8, 8))
        image.load()

    assert not line_profiler._can_observe_tracing(resize_image.__code__)


def test_overhead_is_bounded_and_collation_is_still_profiled(fake_profiler_clock, monkeypatch):
    event_seconds, events = 1e-4, []
    drain_queued_seconds = LineProfiler._drain_queued_seconds

    def record_slowly(profiler):
        events.append(None)
        CLOCK.seconds += event_seconds
        return drain_queued_seconds(profiler)

    def run_many_lines(value):
        for _ in range(1000):
            CLOCK.seconds += 1e-3
        return value

    monkeypatch.setattr(LineProfiler, "_drain_queued_seconds", record_slowly)
    list(loader := FastDataLoader(CallableDataset(run_many_lines, 100), collate_fn=run_many_lines))
    assert 0 < len(events) * event_seconds < 0.02 * 200
    assert any(site.phase == "collation" for site in loader.report()._metrics.profile.seconds_by_site)


def test_compiled_function_runs_without_a_trace_function(fake_profiler_clock):
    trace_functions = []

    def record_trace_function(graph, _):
        trace_functions.append((sys.gettrace(), sys.getprofile()))
        return graph

    compiled = torch.compile(lambda tensor: tensor + 1, backend=record_trace_function)
    list(FastDataLoader(CallableDataset(lambda _: compiled(torch.ones(2)), 2)))
    assert trace_functions == [(None, None)]


def decode_frame(index):
    return index


def decode_in_executor(index):
    with futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(functools.partial(decode_frame, index)).result()


def decode_in_pool(index):
    with ThreadPool(1) as pool:
        return pool.map(decode_frame, [index])


def decode_in_thread(index):
    (thread := threading.Thread(target=decode_frame, args=(index,))).start()
    return thread.join() or index


@pytest.mark.parametrize(
    ("load", "wait_name"),
    [(decode_in_executor, "Future.result"), (decode_in_pool, "ApplyResult.get"), (decode_in_thread, "join")],
)
def test_function_in_another_thread_is_named(fake_profiler_clock, load, wait_name):
    with simulate_slow_calls(wait_name, is_blocked=True):
        assert get_slowest_line(CallableDataset(load))["call"] == "decode_frame in other threads"


LIBRARY_SOURCE = """
class BaseTransform:
    def __call__(self, value):
        return self.apply_image(value)
class Warp(BaseTransform):
    def apply_image(self, value):
        clock.seconds += 3
class Jitter(BaseTransform):
    def apply_image(self, value):
        clock.seconds += 1
class Compose:
    def __call__(self, value):
        return Warp()(value) or Jitter()(value) or value
class Images:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return Compose()(index)
"""


def test_each_step_of_a_library_compose_has_its_own_line(fake_profiler_clock):
    library = {"clock": CLOCK}
    exec(compile(LIBRARY_SOURCE, "/site-packages/detector/augment.py", "exec"), library)
    lines = create_report(library["Images"]()).to_dict()["lines"]
    assert [(line["call"], round(line["share"], 2)) for line in lines] == [("Warp", 0.75), ("Jitter", 0.25)]


def get_advice(sampled_function_name, *arguments, **options):
    with simulate_slow_calls(sampled_function_name):
        return " ".join(create_report(*arguments, **options).to_dict()["advice"])


def test_shared_hdf5_file_is_recommended_to_stay_open(fake_profiler_clock, tmp_path):
    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.zeros((64, 4))

    def load_row(index):
        with h5py.File(path) as file:
            return file["rows"][index]

    advice = get_advice("File.__init__", CallableDataset(load_row))
    assert "shared HDF5 file and dataset once per worker, on first use, at test_line_ranking.py:" in advice


def test_mmap_is_recommended_only_for_a_crop_of_a_volume(fake_profiler_clock, tmp_path):
    np.save(path := tmp_path / "volume.npy", np.zeros((128, 128, 128), np.float32))
    assert "mmap_mode" in get_advice("load_npy", CallableDataset(lambda _: np.load(path)[:8, :8].copy(), 16))
    assert "mmap_mode" not in get_advice("load_npy", CallableDataset(lambda _: np.load(path), 8), 2)


def test_pack_is_recommended_for_a_file_parsed_per_sample(fake_profiler_clock, tmp_path):
    torch.save({"x": torch.zeros(4)}, path := tmp_path / "a.pt")
    advice = get_advice("_load", CallableDataset(lambda _: torch.load(path)))
    assert "fastload.pack on the loaded values" in advice


def test_torch_format_is_flagged_if_the_collator_converts_to_lists(fake_profiler_clock):
    table = datasets.Dataset.from_dict({"ids": [[1, 2]] * 64}).with_format("torch")
    advice = get_advice("to_py_obj", table, 32, collate_fn=lambda rows: len(to_py_obj(rows)))
    assert 'with_format("torch")' in advice


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 32, "collate_fn": list}])
def test_torch_format_is_not_flagged_if_the_collator_keeps_tensors(fake_profiler_clock, options):
    table = datasets.Dataset.from_dict({"ids": [[1, 2]] * 64}).with_format("torch")
    assert "with_format" not in get_advice("recursive_tensorize", table, **options)


def test_per_sample_hdf5_files_are_not_recommended_to_stay_open(fake_profiler_clock, tmp_path):
    class FilePerSampleDataset(CallableDataset):
        def byte_ranges(self, index):
            return [(str(tmp_path / f"{index}.h5"), 0, 1)]

    def load_scan(index):
        with h5py.File(tmp_path / f"{index}.h5", "a") as file:
            return len(file)

    assert "HDF5" not in get_advice("File.__init__", FilePerSampleDataset(load_scan))


class ShardedIterableDataset(IterableDataset):
    def __init__(self, shard_count):
        self.shard_count = shard_count

    def __iter__(self):
        info = get_worker_info()
        if info and self.shard_count:
            return iter(range(info.id, 64, self.shard_count) if info.id < self.shard_count else ())
        return iter(range(64))


def test_unsharded_iterable_dataset_warns_once_at_the_loader_line():
    loader = FastDataLoader(ShardedIterableDataset(0), 4, num_workers=2)
    line = inspect.currentframe().f_lineno - 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(loader))  # too few batches to detect the repetition
        for current_loader in (loader, loader, FastDataLoader(ShardedIterableDataset(2), 4, num_workers=2)):
            list(current_loader)
    (warning,) = (record for record in caught if "same samples" in str(record.message))
    assert (warning.filename, warning.lineno) == (__file__, line)


def test_batches_after_a_worker_is_exhausted_are_counted():
    list(loader := FastDataLoader(ShardedIterableDataset(1), 4, num_workers=2))
    assert loader.report().to_dict()["epochs"][0]["idle_turns"] == 15


def test_report_names_the_creation_line_under_install():
    fastload.install()
    try:
        loader, line = DataLoader(range(4)), inspect.currentframe().f_lineno
        list(loader)
        assert f"built at test_line_ranking.py:{line}," in str(fastload.report(loader))
    finally:
        fastload.uninstall()
