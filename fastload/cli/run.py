"""The `run` command. It execs `python`, so arguments, exit status and signals need no forwarding."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from fastload.options import LoaderOptions

_BOOT_DIRECTORY = Path(__file__).parents[1] / "integrations" / "boot"
_NON_LOADER_ARGUMENTS = ("run", "script", "is_module")


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = subparsers.add_parser(
        "run",
        help="run an unmodified script with every DataLoader using fastload",
        usage="fastload run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    command.add_argument("--block-shuffle", action="store_true", default=None)
    command.add_argument("--readahead-bytes", type=int, metavar="BYTES")
    command.add_argument("--decode-cache-bytes", type=int, metavar="BYTES", help="0 disables the cache")
    command.add_argument("--on-error", choices=["raise", "replace"], default="raise")
    command.add_argument("--device")
    command.add_argument("--gpu-decode", action="store_true", default=None)
    command.add_argument(
        "--fetch-threads",
        type=int,
        metavar="N",
        help="concurrent __getitem__ calls per worker; random augmentations then vary",
    )
    command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    command.set_defaults(run=_run_script)


def _run_script(arguments: argparse.Namespace) -> NoReturn:
    options = {name: value for name, value in vars(arguments).items() if name not in _NON_LOADER_ARGUMENTS}
    if not arguments.script:
        raise ValueError("run needs a script, or -m and a module")
    try:
        LoaderOptions.from_keywords(**options).validate_device()
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    script = arguments.script[1:] if arguments.script[0] == "--" else arguments.script
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # torchrun passes -u
    command = [sys.executable, *unbuffered, *(["-m"] if arguments.is_module else []), *script]
    os.execve(sys.executable, command, build_script_environment("FASTLOAD_RUN", options))


def build_script_environment(variable_name: str, settings: dict[str, Any]) -> dict[str, str]:
    """Returns an environment that passes `settings` to the script in the variable `variable_name`.

    `boot/sitecustomize.py` applies them once the script has imported torch.
    """
    path = os.pathsep.join(filter(None, [str(_BOOT_DIRECTORY), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, variable_name: json.dumps(settings)}
