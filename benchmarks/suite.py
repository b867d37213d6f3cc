"""Benchmarks every loader of every case in interleaved rounds, and writes JSON, a table and a chart."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from benchmarks import harness, memory, results
from benchmarks.cases import CASES
from benchmarks.loader_variants import LOADER_VARIANTS

BENCHMARK_DIRECTORY = Path(__file__).parent


class BenchmarkSkipped(Exception):
    pass


class LoaderProcess:
    def __init__(self, name, loader_name, options, checkout=BENCHMARK_DIRECTORY.parent):
        self.case, variant = CASES[name], LOADER_VARIANTS[loader_name]
        python = options.peers / "bin/python" if variant.is_third_party else Path(sys.executable)
        paths = [options.peers / "pillow-simd"] if variant.needs_pillow_simd else []
        if not all(path.exists() for path in (python, *paths)):
            raise BenchmarkSkipped("not installed")
        self._environment = {**os.environ, **dict(variant.environment), "PYTHONWARNINGS": "ignore"}
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, [checkout, *paths]))
        command, self._process = [python, "-P", "-m", "benchmarks.runner", name, loader_name], None
        directory = self.case.prepare_data(options.photos) if self.case.prepare_data else Path()
        if variant.convert_data is not Path:
            arguments = [*command, "convert", directory, "0", "0"]
            converted = subprocess.run(
                arguments, env=self._environment, capture_output=True, text=True, check=False
            )
            if converted.returncode:
                raise BenchmarkSkipped(converted.stderr.strip().rpartition("\n")[2])
            directory = Path(json.loads(converted.stdout))
        is_cold = self.case.storage != "warm"
        self.data_bytes = (
            sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) if is_cold else 0
        )
        self.readahead_bytes = self.data_bytes // 10 if variant.limits_readahead else 0
        self._command = [*command, "run", directory, str(options.workers), str(self.readahead_bytes)]
        if self.case.memory_fraction:
            self._command[:0] = [
                "bash",
                BENCHMARK_DIRECTORY / "with_memory_limit",
                str(int(self.data_bytes * self.case.memory_fraction)),
            ]
        if is_cold:
            self._command[:0] = [
                "bash",
                BENCHMARK_DIRECTORY / "slowdisk/slowdisk",
                self.case.storage,
                directory,
            ]

    def run_epoch(self, step_rate=None):
        if self._process is None:
            self._cache_directory = tempfile.TemporaryDirectory()  # an empty disk cache
            self._environment["FASTLOAD_CACHE_DIR"] = self._cache_directory.name
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, env=self._environment, text=True, **pipes)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(step_rate), file=self._process.stdin, flush=True)
        output_line = self._process.stdout.readline()
        if not output_line or self.case.storage != "warm":  # remounting makes the next epoch cold too
            self.close()
        if not output_line:
            raise BenchmarkSkipped("it failed to run")
        return json.loads(output_line)

    def measure_training_epoch(self):
        """Runs an extra epoch with a simulated training step, since sampling PSS would disturb timing."""
        done, samples = threading.Event(), []

        def sample_pss():
            while not done.wait(0.05):
                samples.append(memory.get_pss_megabytes(self._process.pid))

        threading.Thread(target=sample_pss).start()
        try:
            return {"idle": self.run_epoch(self.case.step_rate)["idle"], "pss": max(samples, default=0)}
        finally:
            done.set()

    def close(self):
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            self._process.wait()
            self._cache_directory.cleanup()
            self._process = None


def run_case(name, options):
    case, processes, case_results = CASES[name], {}, {}

    def run_unless_skipped(loader_name, action):
        if "skipped" not in case_results[loader_name]:
            try:
                return action()
            except BenchmarkSkipped as reason:
                case_results[loader_name] = {"skipped": str(reason)}
        return None

    for loader_name in case.loader_names:
        case_results[loader_name] = {}
        if process := run_unless_skipped(
            loader_name, functools.partial(LoaderProcess, name, loader_name, options)
        ):
            processes[loader_name] = process
    epochs = {
        loader_name: functools.partial(run_unless_skipped, loader_name, process.run_epoch)
        for loader_name, process in processes.items()
    }
    if case.storage == "warm":
        harness.run_interleaved(epochs, 1)
    for loader_name, runs in harness.run_interleaved(epochs, options.rounds).items():
        if "skipped" not in case_results[loader_name]:
            case_results[loader_name] = {
                "runs": runs,
                "budget": processes[loader_name].readahead_bytes,
                "size": processes[loader_name].data_bytes,
                **(processes[loader_name].measure_training_epoch() if case.step_rate else {}),
            }
    for process in processes.values():
        process.close()
    return case_results


def main():
    parser = harness.create_argument_parser(__doc__, CASES)
    parser.add_argument(
        "--peers",
        type=Path,
        default=BENCHMARK_DIRECTORY.parent / ".venv-peers",
        help="the venv from `make peers`",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="existing results are preserved"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results_path = options.out / "results.json"
    results_by_case = json.loads(results_path.read_text()) if results_path.exists() else {}
    for name in options.only:
        results_by_case[name] = run_case(name, options)
        results_path.write_text(json.dumps(results_by_case, indent=1))
        print(results.format_tables({name: results_by_case[name]}), flush=True)
    (options.out / "results.md").write_text(
        results.format_tables({name: results_by_case[name] for name in CASES if name in results_by_case})
    )
    results.save_chart(results_by_case, options.out / "chart.png")
    print(f"Wrote results.json, results.md and chart.png in {options.out}")


if __name__ == "__main__":
    main()
