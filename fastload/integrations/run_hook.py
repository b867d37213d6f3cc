"""The hook that `fastload run` installs in the script: it enables fastload and prints reports at exit."""

import atexit
import os
import sys
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from fastload.iterator import dataloader_patch, factory
from fastload.iterator.loader_state import LoaderState
from fastload.metrics.loader_metrics import LoaderMetrics
from fastload.options import LoaderOptions
from fastload.profiler.loader_inspection import collect_report_data, get_decode_cache_usage
from fastload.profiler.report import LoaderReport
from fastload.system import fallback

_MAX_REPORT_COUNT = 20


def install_run_hook(options: dict[str, Any]) -> None:
    tracked_loaders: list[tuple[LoaderMetrics, LoaderOptions]] = []
    pid = os.getpid()

    def track_loader(loader: DataLoader[Any], options: LoaderOptions) -> None:
        # Collect the report data now, since the loader may be garbage collected before exit.
        if len(tracked_loaders) < _MAX_REPORT_COUNT and get_worker_info() is None:
            metrics = LoaderState.from_loader(loader).metrics
            with fallback.fall_back_on_error("the loader's report"):  # a report must never break the script
                collect_report_data(loader, options)
            if not any(metrics is tracked_metrics for tracked_metrics, _ in tracked_loaders):
                tracked_loaders.append((metrics, options))

    def print_reports() -> None:
        rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        for metrics, options in tracked_loaders if os.getpid() == pid else ():
            metrics.decode_cache = get_decode_cache_usage(
                options
            )  # the cache has filled since the first epoch began
            sys.stderr.write(f"\nfastload report{rank}: {LoaderReport(metrics)}\n")

    # Unlike install(), this does not validate the device: the script has not selected its devices yet.
    dataloader_patch.set_installed_options(LoaderOptions.from_keywords(**options))
    factory.first_epoch_observers.append(track_loader)
    atexit.register(print_reports)
