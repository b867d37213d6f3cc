"""Measures packing: CPU time per sample, peak memory with ten times the data, and the pack's size."""

import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fastload
from benchmarks import data, harness, structured


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def get_cpu_seconds():
    return sum(
        sum(resource.getrusage(target)[:2]) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )


def get_peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def measure_packing(directory, dataset_class, workers):
    with tempfile.TemporaryDirectory() as output_directory:
        start_cpu_seconds, start_megabytes = get_cpu_seconds(), get_peak_megabytes()
        fastload.pack(
            dataset_class(directory) if dataset_class else directory,
            pack_path := f"{output_directory}/pack",
            workers=workers,
        )
        count = len(fastload.PackedDataset(pack_path))
        return (
            count,
            1e3 * (get_cpu_seconds() - start_cpu_seconds) / count,
            get_peak_megabytes() - start_megabytes,
            get_directory_bytes(pack_path) / get_directory_bytes(directory),
        )


def main():
    options = harness.create_argument_parser(__doc__).parse_args()
    sources = {
        "A directory of photos": (data.prepare_photos(2100, options.photos), None),
        "The same, ten times": (data.prepare_photos(21_000, options.photos), None),
        **{
            f"{dataset_class.__name__}, from a Dataset": (
                structured.create_data_builder(dataset_class)(options.photos),
                dataset_class,
            )
            for dataset_class in structured.DATASET_CLASSES.values()
        },
    }
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        for name, source in sources.items():
            runs = [
                executor.submit(measure_packing, *source, options.workers).result()
                for _ in range(options.rounds)
            ]
            count, cpu, memory, size = map(statistics.median, zip(*runs, strict=True))
            rows.append([name, f"{count:,.0f}", f"{cpu:.2f}", f"{memory:.0f}", f"{size:.3f}x"])
    harness.print_table(
        ["Source", "Samples", "CPU ms per sample", "Added peak memory, MB", "Size over source"], rows
    )


if __name__ == "__main__":
    main()
