"""Shared benchmark helpers. Runs are interleaved, so that machine noise affects all loaders equally."""

import argparse
import time

from rich.console import Console
from rich.table import Table


def create_argument_parser(description, cases=()):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--photos", help="a directory of JPEGs to use instead of generated images")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases), metavar="CASE")
    if cases:
        parser.epilog = f"Cases: {', '.join(cases)}"
    return parser


def time_epoch(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def run_interleaved(benchmarks, round_count):
    """Calls each function in the dict `benchmarks` `round_count` times. Returns the results by name."""
    results = {name: [] for name in benchmarks}
    for round_index in range(round_count):
        for name in reversed(benchmarks) if round_index % 2 else benchmarks:
            results[name].append(benchmarks[name]())
    return results


def print_table(columns, rows):
    table = Table(columns[0])
    for column in columns[1:]:
        table.add_column(column, justify="right")
    for row in rows:
        table.add_row(*row)
    console = Console()
    console.width = console.width if console.is_terminal else 160
    console.print(table)
