"""Compares this checkout with another on the suite's cases: python -m benchmarks.lockstep OTHER_CHECKOUT.

The other checkout must have its C extension built. Each checkout runs in its own process.
"""

import statistics
from pathlib import Path

from benchmarks import harness
from benchmarks.cases import CASES
from benchmarks.suite import LoaderProcess


def select_fastload_loaders(case):
    """Returns the names of the case's first fastload loader, and of the first that reads a pack."""
    names = [name for name in case.loader_names if name.startswith("fastload")]
    return dict.fromkeys([names[0], *[name for name in names if "pack" in name.lower()][:1]])


def main():
    parser = harness.create_argument_parser(__doc__, CASES)
    parser.add_argument("other", type=Path)
    options = parser.parse_args()
    print("| Case | Loader | Samples/s | Relative to the other (range) |\n| --- | --- | --- | --- |")
    for name in options.only:
        for loader_name in select_fastload_loaders(CASES[name]):
            processes = {
                "this": LoaderProcess(name, loader_name, options),
                "other": LoaderProcess(name, loader_name, options, options.other),
            }
            epochs = {checkout: process.run_epoch for checkout, process in processes.items()}
            harness.run_interleaved(epochs, int(CASES[name].storage == "warm"))
            rates = [
                [run["rate"] for run in runs]
                for runs in harness.run_interleaved(epochs, options.rounds).values()
            ]
            for process in processes.values():
                process.close()
            ratios = [this_rate / other_rate for this_rate, other_rate in zip(*rates, strict=True)]
            ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {loader_name} | {statistics.median(rates[0]):,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
