"""Parses the command line, and prints expected errors as one line without a traceback."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from fastload.cli import bench, doctor, run, storage_commands
from fastload.system.exception_notes import format_error


def main(argv: Sequence[str] | None = None) -> int:
    description = "Tools for fastload, a faster PyTorch DataLoader."
    parser = argparse.ArgumentParser("fastload", description=description)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (storage_commands, bench, run, doctor):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"fastload: {message}", file=sys.stderr)
        try:
            return arguments.run(arguments) or 0
        except (OSError, ValueError, ImportError) as error:
            print(f"fastload: error: {format_error(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
