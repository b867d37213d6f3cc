"""Compares loaders on a local S3 server, behind a proxy that delays each request. Runs start uncached."""

import contextlib
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading

from benchmarks import data, harness, remote_loaders, seaweed, third_party_loaders
from benchmarks.proxy import FaultInjectingProxy

LOCAL_PACK_LOADER, REMOTE_PACK_LOADER, TORCH_LOADER = (
    "fastload, local pack",
    "fastload, pack",
    "torch, boto3 Dataset",
)
LOADERS_BY_CASE = {
    "pack": (LOCAL_PACK_LOADER, REMOTE_PACK_LOADER, "litdata", "WebDataset"),
    "folder": (TORCH_LOADER, "fastload, folder", "fastload, boto3 Dataset, 16 threads"),
    "small-cache": (),
}
MAX_TORCH_SECONDS = 8


@contextlib.contextmanager
def start_loader_process(loader_name, location, workers, **environment):
    command = [sys.executable, "-m", "benchmarks.remote_loaders", loader_name, str(location), str(workers)]
    environment = {**os.environ, "PYTHONWARNINGS": "ignore", **environment}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        if not process.stdout.readline():
            raise SystemExit(f"{loader_name} failed to start")
        yield process


def run_epoch(*processes, max_seconds=math.inf):
    for process in processes:
        print(max_seconds, file=process.stdin, flush=True)
    return [json.loads(process.stdout.readline()) for process in processes]


def measure_epochs(loader_name, location, workers, proxy):
    results = []
    with (
        tempfile.TemporaryDirectory() as cache,
        start_loader_process(loader_name, location, workers, FASTLOAD_CACHE_DIR=cache) as process,
    ):
        for _ in range(2 if loader_name in (LOCAL_PACK_LOADER, REMOTE_PACK_LOADER) else 1):
            proxy.requests.clear()
            (result,) = run_epoch(
                process, max_seconds=MAX_TORCH_SECONDS if loader_name == TORCH_LOADER else math.inf
            )
            results.append({**result, "requests": len(proxy.requests)})
    return results


def get_disk_usage_bytes(directory):
    total = 0
    for parent, _, names in os.walk(directory):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                total += max(status.st_size, 512 * status.st_blocks)
    return total


def benchmark_small_cache(proxy, workers, size):
    """Runs two ranks that share a disk cache of a tenth of the pack's size."""
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        settings = {"FASTLOAD_CACHE_DIR": cache, "FASTLOAD_CACHE_BYTES": str(size // 10)}
        ranks = [
            stack.enter_context(
                start_loader_process(REMOTE_PACK_LOADER, proxy.url, workers, BENCHMARK_RANK=rank, **settings)
            )
            for rank in "01"
        ]
        done, usage_samples = threading.Event(), [0]

        def poll_disk_usage():
            while not done.wait(0.02):
                usage_samples.append(get_disk_usage_bytes(cache))

        threading.Thread(target=poll_disk_usage, daemon=True).start()
        proxy.requests.clear()
        rate = sum(result["rate"] for result in run_epoch(*ranks))
        done.set()
    fetched = proxy.get_response_sizes(".shard")
    return [
        f"{rate:,.0f}",
        f"{sum(fetched) / size:.3f}x",
        f"{len(fetched):,}",
        f"{max(usage_samples) / (size // 10):.0%}",
    ]


def print_results(results):
    rows, baseline = [], next(iter(results.values()))
    for loader_name, runs in results.items():
        for epoch, epoch_runs in enumerate(zip(*runs, strict=True)):
            ratios = [
                run["rate"] / baseline_runs[epoch]["rate"]
                for run, baseline_runs in zip(epoch_runs, baseline, strict=True)
            ]
            medians = {name: statistics.median(run[name] for run in epoch_runs) for name in epoch_runs[0]}
            ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            times = (f"{medians[name]:.2f}" for name in ("opening", "first"))
            rows.append(
                [
                    loader_name,
                    str(epoch + 1),
                    f"{medians['rate']:,.0f}",
                    ratio,
                    *times,
                    f"{medians['requests']:,.0f}",
                ]
            )
    columns = ["Loader", "Epoch", "Samples/s", "Over the first (range)", "Opening, s", "First batch, s"]
    harness.print_table([*columns, "Requests"], rows)


def main():
    parser = harness.create_argument_parser(__doc__, LOADERS_BY_CASE)
    parser.add_argument("--weed", default="weed", help="the SeaweedFS executable")
    parser.add_argument("--delay", type=float, default=0.03, help="the delay per request, in seconds")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    os.environ.update(seaweed.ENVIRONMENT, LITDATA_DISABLE_VERSION_CHECK="1")
    directory = data.prepare_photos(3000, options.photos)
    uploads = {"pack": data.prepare_pack(directory) / "images"}
    if "folder" in options.only:
        uploads["folder"] = directory
    if "pack" in options.only and not options.no_peers:
        build = functools.partial(remote_loaders.write_litdata_chunks, directory)
        uploads |= {
            "tars": third_party_loaders.prepare_tar_shards(directory),
            "litdata": data.build_once(f"{directory.name}-lit", build),
        }
    with (
        seaweed.run_server(options.weed) as (port, client),
        FaultInjectingProxy(port, options.delay) as proxy,
    ):
        for name, path in uploads.items():
            client.put(f"{path}/", f"{seaweed.BUCKET}/{name}/", recursive=True, batch_size=4)
        os.sync()
        for name in options.only:
            if name == "small-cache":
                size = sum(path.stat().st_size for path in uploads["pack"].glob("*.shard"))
                rows = [benchmark_small_cache(proxy, options.workers, size) for _ in range(options.rounds)]
                harness.print_table(
                    ["Samples/s", "Fetched over stored", "Requests", "Peak usage of the limit"], rows
                )
                continue
            locations = {
                loader_name: uploads["pack"] if loader_name == LOCAL_PACK_LOADER else proxy.url
                for loader_name in LOADERS_BY_CASE[name]
                if not options.no_peers or loader_name.startswith(("torch", "fastload"))
            }
            runs = {
                loader_name: functools.partial(measure_epochs, loader_name, location, options.workers, proxy)
                for loader_name, location in locations.items()
            }
            print_results(harness.run_interleaved(runs, options.rounds))


if __name__ == "__main__":
    main()
