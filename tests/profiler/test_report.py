"""Tests the report. Costs are simulated on fake clocks, so that results do not depend on machine speed."""

import json
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fastload
from fastload import FastDataLoader
from fastload.image import native
from fastload.metrics import timings, worker_memory
from fastload.metrics.loader_metrics import FastPath, FastPathStatus, LoaderMetrics, LoaderTraits
from fastload.metrics.timings import EpochStats, FetchTimer
from fastload.profiler.report import LoaderReport
from fastload.system import fallback, resources
from tests.helpers.fake_clock import advance_perf_counter, simulate_blocking_call, simulate_cpu_work
from tests.helpers.function_dataset import CallableDataset
from tests.helpers.sample_data import NumpyRowDataset, RandomDataset
from tests.profiler.simulated_timings import simulate_transfer_cost

pytestmark = pytest.mark.usefixtures("wait_for_simulated_work")
TRANSFORM = transforms.Compose([transforms.Grayscale(), transforms.RandomCrop(40), transforms.ToTensor()])


def run_and_report(dataset, batch_size=2, step_seconds=0, **arguments):
    loader = FastDataLoader(dataset, batch_size, True, **arguments)
    for _ in loader:
        if step_seconds:
            advance_perf_counter(step_seconds)
    return fastload.report(loader)


def open_with_blocking(path):
    simulate_blocking_call()
    return Image.open(path).convert("RGB")


class CpuBoundDataset(RandomDataset):
    def __getitem__(self, index):
        simulate_cpu_work(10)
        return index


def create_queued_dataset(monkeypatch, count):
    """Returns a dataset whose samples each use a CPU for 10 seconds and wait 20 seconds for a core."""
    queued_seconds = 0

    class QueuedDataset(CpuBoundDataset):
        def __getitem__(self, index):
            nonlocal queued_seconds
            queued_seconds += 20
            advance_perf_counter(20)
            return super().__getitem__(index)

    monkeypatch.setattr(timings, "read_queued_seconds", lambda: queued_seconds)
    return QueuedDataset(count)


@pytest.mark.parametrize("workers", [0, 3])
def test_cpu_is_not_mistaken_for_storage_when_workers_queue_for_cores(monkeypatch, workers):
    report = run_and_report(create_queued_dataset(monkeypatch, 60), num_workers=workers)
    assert report.bottleneck == "cpu" and "Try " in str(report)


@pytest.mark.parametrize("workers", [0, 2])
def test_blocking_reads_are_a_storage_bottleneck(photo_directory, monkeypatch, workers):
    monkeypatch.setattr(resources, "get_usable_cpu_count", lambda: 2)

    class HandwrittenDataset(RandomDataset):
        images, transform = sorted(photo_directory.glob("*/*")), TRANSFORM

        def __getitem__(self, index):
            return self.transform(open_with_blocking(self.images[index]))

    dataset = HandwrittenDataset(18)
    dataset.images, dataset.transform = HandwrittenDataset.images, TRANSFORM
    report = run_and_report(dataset, num_workers=workers)
    assert report.bottleneck == "storage"
    assert "Fused transforms: on" in str(report) and f"Try num_workers={max(2, 2 * workers)}" in str(report)


@pytest.mark.parametrize(("batch_size", "workers"), [(8, 2), (4, 8)])
def test_large_samples_are_a_transfer_bottleneck(monkeypatch, batch_size, workers):
    simulate_transfer_cost(monkeypatch)

    class LargeImageDataset(RandomDataset):
        image = torch.ones(3, 448, 448)

        def __getitem__(self, index):
            return self.image, self.image

    report = run_and_report(LargeImageDataset(128), batch_size, num_workers=workers)
    assert report.bottleneck == "transfer"
    assert report.to_dict()["fast_paths"]["Kept workers"].startswith("off")


def test_blocked_time_is_counted_as_storage():
    class BlockingDataset(RandomDataset):
        def __getitem__(self, index):
            return advance_perf_counter(5) or index

    assert run_and_report(BlockingDataset(8), num_workers=1).to_dict()["epochs"][0]["storage"] > 0.75 * 8 * 5


def test_cold_first_epoch_is_explained():
    class ColdCacheDataset(RandomDataset):
        is_cold = True

        def __getitem__(self, index):
            if self.is_cold:
                simulate_blocking_call()
            return index, ("scan", "left")

    loader = FastDataLoader(ColdCacheDataset(20), 2, True, num_workers=1)
    list(loader)
    loader.dataset.is_cold = False
    list(loader)
    assert "Epoch 1 was slower because of storage" in str(loader.report())


def test_uneven_cpu_work_is_not_storage():
    class UnevenCostDataset(CpuBoundDataset):
        def __getitem__(self, index):
            return index % 4 or super().__getitem__(index)

    assert run_and_report(UnevenCostDataset(80), 1).bottleneck == "cpu"


def test_vectorized_fetch_is_a_cpu_bottleneck(monkeypatch):
    stop = FetchTimer.stop
    monkeypatch.setattr(FetchTimer, "stop", lambda timer: simulate_cpu_work(10) or stop(timer))
    assert run_and_report(NumpyRowDataset(20_000), 256).bottleneck == "cpu"


def test_slow_training_step_gives_no_bottleneck():
    assert run_and_report(RandomDataset(12), step_seconds=1000, num_workers=2).bottleneck == "none"


def test_materializing_call_is_reported(photo_directory):
    transform = transforms.Compose([lambda image: image.getpixel((0, 0))])
    report = run_and_report(ImageFolder(photo_directory, transform))
    assert re.search(r"Image.getpixel in \S+ \(18\): tracing does not support this call", str(report))
    assert "Fused transforms: off" in str(report)


def test_untraced_tensor_transform_is_not_reported_as_fused(photo_directory):
    report = str(
        run_and_report(
            ImageFolder(photo_directory, transforms.Compose([transforms.ToTensor(), torch.exp, torch.sum]))
        )
    )
    assert "Fused transforms: off" in report and "aten.exp in Compose" in report


def test_a_dataset_with_no_images_fuses_nothing():
    report = run_and_report(RandomDataset(4))
    assert report.to_dict()["fast_paths"]["Fused transforms"] == "off: no Pillow image operations were traced"
    assert not re.search("Fused|Decode|Pillow", str(report))


def create_report_from_timings(monkeypatch, cpu_count, workers, traits=None, batches=50, **seconds):
    monkeypatch.setattr(resources, "get_usable_cpu_count", lambda: cpu_count)
    traits = LoaderTraits(num_workers=workers, prefetch_factor=2, **traits or {})
    metrics = LoaderMetrics(traits=traits, fast_paths={FastPath.WORKER_REUSE: FastPathStatus(False)})
    metrics.epochs.append(EpochStats(1, workers, batches, **seconds))
    return LoaderReport(metrics)


@pytest.mark.parametrize(
    ("workers", "stats", "expected_pattern", "unexpected_text"),
    [
        (
            2,
            {"startup": 0.19, "closing": 0.01, "training": 0.05, "cpu": 0.01},
            "(?s)Bottleneck: startup.*\nTry num_workers=0",
            "none",
        ),
        (2, {"startup": 1.05, "first_fetch": 1, "waiting": 3, "storage": 8}, "storage", "persistent_workers"),
        (0, {"startup": 2, "first_indices": 2, "training": 0.3}, "Try a sampler that starts faster", "num_w"),
        (0, {"batches": 5000, "waiting": 0.5, "cpu": 0.5}, "Try less work", "num_workers=2"),
        (0, {"waiting": 5, "cpu": 5}, r"Try num_workers=2, the .* \(about 1.6x\)", "shard"),
        (
            0,
            {"waiting": 5, "cpu": 5, "traits": {"is_iterable_dataset": True}},
            "only if the dataset shards",
            "the number",
        ),
        (2, {"waiting": 5, "cpu": 5.5, "slowest_fetch": 1}, "Try prefetch_factor=32.* idle 45%", "shards"),
        (2, {"waiting": 5, "cpu": 5.5, "idle_turns": 40}, "Try more shards", "prefetch_factor"),
    ],
)
def test_analysis_accounts_for_startup_transfer_and_idle_workers(
    monkeypatch, workers, stats, expected_pattern, unexpected_text
):
    text = str(create_report_from_timings(monkeypatch, 2, workers, **stats))
    assert re.search(expected_pattern, text) and unexpected_text not in text


@pytest.mark.parametrize("stage", ["storage", "cpu"])
def test_wait_for_the_first_batch_is_counted(monkeypatch, stage):
    seconds = {"startup": 0.7, "first_fetch": 0.7, "training": 1.6, stage: 8 * 0.7}
    first_storage = 4 * 0.7 if stage == "storage" else 0
    report = create_report_from_timings(monkeypatch, 8, 4, batches=8, first_storage=first_storage, **seconds)
    assert report.bottleneck == stage and report.to_dict()["wait_share"] == pytest.approx(0.7 / 2.3)
    assert "The first batch took 30% of the epoch" in str(report)


def test_small_waits_that_total_a_tenth_are_a_bottleneck(monkeypatch):
    report = create_report_from_timings(monkeypatch, 2, 2, startup=0.7, waiting=0.6, training=9, cpu=18)
    assert report.bottleneck == "cpu"


@pytest.mark.parametrize("workers", [0, 2])
def test_wait_before_the_first_batch_is_startup_and_not_storage(workers):
    class SlowStartDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            advance_perf_counter(1000)
            for number in range(30):
                simulate_cpu_work(10)
                yield number, torch.initial_seed() % 100

    list(loader := FastDataLoader(SlowStartDataset(), 2, num_workers=workers))
    assert loader.report().bottleneck == "cpu"
    assert workers or "startup (a wait in the dataset before its first batch" in str(loader.report())


@pytest.mark.parametrize(
    ("thread_cpu_seconds", "idle_fraction", "expected"),
    [(3, 0, "cpu"), (3, 1, "storage"), (0.1, 0, "storage")],
)
def test_run_queue_time_of_other_threads_is_not_storage(
    monkeypatch, thread_cpu_seconds, idle_fraction, expected
):
    clock = SimpleNamespace(seconds=0.0, cpu_seconds=0.0, thread_time=lambda: 0.0)
    clock.perf_counter, clock.process_time = lambda: clock.seconds, lambda: clock.cpu_seconds
    monkeypatch.setattr(timings, "time", clock)
    monkeypatch.setattr(timings, "read_queued_seconds", lambda: 0.0)
    monkeypatch.setattr(timings, "read_idle_seconds", lambda: idle_fraction * clock.seconds)

    def wait_for_threads(index):
        clock.seconds += 10
        clock.cpu_seconds += thread_cpu_seconds
        return advance_perf_counter(10) or index

    assert run_and_report(CallableDataset(wait_for_threads, 16)).bottleneck == expected


@pytest.mark.parametrize(("max_entries", "is_reported"), [(1000, True), (20, False), (0, False)])
def test_sustained_growth_of_worker_memory_is_reported(monkeypatch, max_entries, is_reported):
    cache = []
    monkeypatch.setattr(worker_memory, "read_private_bytes", lambda: 8_000_000 * min(len(cache), max_entries))
    report = run_and_report(CallableDataset(lambda index: cache.append(0) or 0, 128), num_workers=1)
    assert ("worker 0 keeps growing: by 512 MB in 32 batches, to 1,024 MB" in str(report)) == is_reported
    assert any("memory" in note for note in report.to_dict()["notes"]) == is_reported


def test_notebook_cell_is_named(monkeypatch):
    compiler = SimpleNamespace(format_code_name={"3314846555.py": ("Cell", "In[2]")}.get)
    namespace = {"FastDataLoader": FastDataLoader}
    exec(compile("loader = FastDataLoader(range(4))", "3314846555.py", "exec"), namespace)
    list(namespace["loader"])
    shell = SimpleNamespace(compile=compiler)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    assert "built at Cell In[2], line 1," in str(namespace["loader"].report())


def test_timer_needs_no_pread_and_keeps_no_descriptor(monkeypatch):
    monkeypatch.delattr(os, "pread")
    descriptors, timer = set(os.listdir("/dev/fd")), FetchTimer()
    timer.start()
    simulate_cpu_work(10)
    assert timer.stop().cpu_seconds > 9 and set(os.listdir("/dev/fd")) <= descriptors


def test_every_nearly_saturated_stage_is_reported(monkeypatch):
    """Sixteen busy workers and pinning, as measured on a training machine."""
    seconds = {"waiting": 9, "cpu": 16 * 8.2, "receiving": 8.98, "staging": 8.98}
    report = create_report_from_timings(monkeypatch, 16, 16, batches=160, **seconds)
    (transfer, cpu), text = report.to_dict()["limits"], str(report)
    assert (transfer["stage"], cpu["stage"]) == ("transfer", "cpu")
    assert transfer["gain"] == pytest.approx(1.09, abs=0.01) and cpu["gain"] == 1
    assert "Also near saturation: cpu" in text and "about 1.1x without transfer" in text


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_blocking_under_cpu_contention_is_storage(monkeypatch, workers):
    """100 samples, each blocked for 30 ms, running for 10 ms and in the run queue for 60 ms."""
    report = create_report_from_timings(
        monkeypatch, 2, workers, waiting=10 / workers, storage=3, cpu=1, queued=6
    )
    assert report.bottleneck == "storage" and "CPU contention" in str(report)
    assert [advice.split(",")[0] for advice in report.to_dict()["advice"]] == [f"num_workers={2 * workers}"]


def test_saturated_cpus_are_the_bottleneck_despite_blocking(monkeypatch):
    report = create_report_from_timings(monkeypatch, 2, 32, waiting=0.5, storage=3, cpu=1, queued=12)
    assert report.bottleneck == "cpu" and "num_workers=" not in "".join(report.to_dict()["advice"])


def test_waiting_for_a_core_is_not_counted_as_cpu_time(monkeypatch):
    report = run_and_report(create_queued_dataset(monkeypatch, 128), 4, num_workers=2)
    assert report.to_dict()["epochs"][0]["cpu"] < 2 * 128 * 10


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="needs Linux's schedstat")
def test_queued_time_is_read_from_schedstat():
    def read_queued_seconds():
        with open(f"/proc/self/task/{threading.get_native_id()}/schedstat") as file:
            return int(file.read().split()[1]) / 1e9

    assert read_queued_seconds() <= timings.read_queued_seconds() <= read_queued_seconds()


def test_decoding_without_turbojpeg_is_reported(photo_directory, monkeypatch):
    monkeypatch.setenv("FASTLOAD_JPEG", "pillow")
    assert "TurboJPEG: off" in str(run_and_report(ImageFolder(photo_directory, TRANSFORM)))


def test_slow_epoch_and_spawn_restarts_are_reported():
    metrics = LoaderMetrics(
        traits=LoaderTraits(uses_spawn=True), fast_paths={FastPath.WORKER_REUSE: FastPathStatus(False)}
    )
    metrics.epochs += [
        EpochStats(1, 2, 50, waiting=1, cpu=2),
        EpochStats(2, 2, 50, waiting=5, cpu=2, storage=8),
    ]
    assert "Epoch 2 was 5.0x slower than the previous epoch, mostly in storage" in str(LoaderReport(metrics))
    assert "Try persistent_workers=True" in str(LoaderReport(metrics))


def test_recommendation_respects_slurm_cpu_count(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    metrics = LoaderMetrics()
    metrics.epochs.append(EpochStats(1, 2, 50, waiting=1, cpu=1, queued=1))
    assert "Try num_workers=1:" in str(LoaderReport(metrics))


def test_report_converts_to_json_and_html():
    report = run_and_report(RandomDataset(8))
    assert json.loads(json.dumps(report.to_dict()))["epochs"][0]["batches"] == 4
    original_keys = {"bottleneck", "wait_share", "epochs", "notes", "fast_paths", "advice", "replaced"}
    assert dict(report).keys() == {
        *original_keys,
        "counters",
        "limits",
        "cache_hit_rate",
        "fallbacks",
        "decode_cache",
        "lines",
        "built_at",
        "samples_per_second",
    }
    assert report._repr_html_().startswith("<pre>")
    assert "No batch" in str(FastDataLoader([]).report())


def test_a_missing_c_extension_is_logged_once_and_only_for_images(photo_directory, monkeypatch, caplog):
    monkeypatch.setattr(native, "IS_MISSING", True)
    monkeypatch.setattr(fallback, "_logged_names", set())
    run_and_report(RandomDataset(4))
    assert not caplog.text
    assert (
        "C compiler"
        in run_and_report(ImageFolder(photo_directory, TRANSFORM)).to_dict()["fallbacks"]["the C extension"]
    )
    assert caplog.text.count("C extension") == 1
