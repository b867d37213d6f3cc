"""`fastload doctor`: lists the installed libraries and the state of each fast path."""

import argparse
import contextlib
import importlib
import logging
import platform
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastload.cli.doctor_probes import FastPathState, check_fast_paths
from fastload.system import fallback
from fastload.tracing.compose.compiler import list_compose_loops
from fastload.verification import journal, libraries
from fastload.verification.verifier import PROBATION_USE_COUNT


def add_commands(subparsers: Any) -> None:
    description = "list library versions and each fast path's state; exit with 1 if one is off unexpectedly"
    command = subparsers.add_parser("doctor", help=description, description=description)
    command.add_argument(
        "--reset",
        action="store_true",
        help="first delete the stored verification results, mismatches included",
    )
    command.add_argument(
        "--fingerprints", action="store_true", help="print only each library's line for validated.txt"
    )
    command.set_defaults(run=_run_doctor)


def _import_libraries() -> dict[str, str]:
    """Imports every library that has a fast path. Returns the reason for each that is unavailable."""
    reasons = {}
    for module_name in libraries.FINGERPRINTED_FILES:
        try:
            importlib.import_module(module_name)
        except Exception as error:  # a binary that fails to load can raise other types than ImportError
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == module_name
            reasons[module_name] = (
                "not installed" if is_absent else f"import failed: {str(error).strip()!r:.100}"
            )
    if "torchvision" not in reasons:
        importlib.import_module("torchvision.transforms.v2")
    return reasons


def _print_table(title: str, rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    print(title, *(f"  {name:{width}}  {state}" for name, state in rows), "", sep="\n")


def _run_doctor(arguments: argparse.Namespace) -> int:
    if arguments.reset:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            journal.get_default_path().unlink()
    unavailable = _import_libraries()
    fingerprints = [libraries.compute_fingerprint(name) for name in libraries.filter_imported_modules()]
    if arguments.fingerprints:
        print(*fingerprints, *map(libraries.compute_function_fingerprint, list_compose_loops()), sep="\n")
        return 0
    unvalidated = f"not validated: a fast path's first {PROBATION_USE_COUNT} uses are compared with it"
    _print_table(
        f"Libraries (Python {platform.python_version()}, {platform.machine()})",
        [
            (fingerprint.label, "validated" if fingerprint.is_validated else unvalidated)
            for fingerprint in fingerprints
        ]
        + list(unavailable.items()),
    )
    log_level = fallback.logger.level
    fallback.logger.setLevel(logging.ERROR)  # the table gives each reason
    try:
        with tempfile.TemporaryDirectory() as directory:
            states: dict[str, FastPathState] = check_fast_paths(Path(directory))
    finally:
        fallback.logger.setLevel(log_level)
    _print_table("Fast paths", ((name, state.description) for name, state in states.items()))
    failure_count = sum(state.is_failure for state in states.values())
    print(f"Fast paths that should work and are off: {failure_count}")
    return int(failure_count > 0)
