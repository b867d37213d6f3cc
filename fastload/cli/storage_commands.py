"""The `pack`, `info`, `verify`, `unpack` and `cache` commands."""

import argparse
import json
import multiprocessing
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

from fastload.packing import unpack
from fastload.packing.sources.factory import SOURCE_KINDS
from fastload.packing.writer import pack
from fastload.storage.formats.lmdb_third_party import LmdbReadOptions
from fastload.storage.sources.disk_cache import get_disk_cache
from fastload.storage.sources.urls import StorageUrl, resolve_location
from fastload.system import resources


def _parse_storage_options(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):  # argparse would echo `text`, which may contain credentials
        raise argparse.ArgumentTypeError('expected a JSON object, such as {"anon": true}') from None


def _add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options", type=_parse_storage_options, metavar="JSON", help="fsspec options for a URL"
    )


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "convert a directory, archive, table or WebDataset shards to a pack"
    command = subparsers.add_parser("pack", help=summary)
    command.add_argument("source")
    command.add_argument("destination")
    command.add_argument("--format", choices=["pack", "lmdb"], default="pack")
    command.add_argument("--max-side", type=int, metavar="PIXELS", help="downscale larger images (lossy)")
    command.add_argument("--quality", type=int, metavar="1-100", help="re-encode every image (lossy)")
    command.add_argument(
        "--no-shuffle",
        dest="shuffle",
        action="store_false",
        help="keep the source order, as for a validation set",
    )
    command.add_argument("--workers", type=int, help="number of processes (default: one per CPU)")
    command.add_argument("--skip-bad", action="store_true", help="list and skip unreadable images")
    command.add_argument("--overwrite", action="store_true", help="replace an existing pack")
    command.add_argument("--allow-empty", action="store_true", help="keep class directories with no images")
    command.add_argument("--images", metavar="DIRECTORY", help="directory that contains a table's images")
    for column in ("path", "label"):
        command.add_argument(f"--{column}-column", metavar="COLUMN", help="header name or zero-based index")
    command.add_argument("--kind", choices=SOURCE_KINDS, help="source type, if it is ambiguous")
    command.add_argument("--classes", help="class names in label order: a,b,c, a text file or another pack")
    command.add_argument(
        "--encoding", help="encoding of a table or of an archive's file names, such as cp932"
    )
    _add_storage_options(command)
    command.set_defaults(run=_run_pack)

    for name, handler, summary in (
        ("info", _run_info, "describe a pack or an LMDB database"),
        ("verify", _run_verify, "check every record"),
        ("unpack", _run_unpack, "extract the images as files"),
    ):
        command = subparsers.add_parser(name, help=summary)
        command.add_argument("path", help="a path or a URL")
        command.add_argument(
            "--resolution", type=int, help="resolution to read from a multi-resolution StyleGAN2 database"
        )
        command.add_argument(
            "--channel-order", choices=["RGB", "BGR"], help="channel order of raw pixels in an LMDB database"
        )
        _add_storage_options(command)
        command.set_defaults(run=handler)
    command.add_argument("destination")
    command.add_argument("--overwrite", action="store_true", help="allow a non-empty destination directory")

    command = subparsers.add_parser(
        "cache", help="describe the disk cache of remote data and directory listings"
    )
    command.add_argument("--clear", action="store_true", help="empty the cache; safe while jobs are running")
    command.set_defaults(run=_run_cache)


def _run_pack(arguments: argparse.Namespace) -> None:
    pack(**{name: value for name, value in vars(arguments).items() if name != "run"})
    _print_store_info(resolve_location(arguments.destination, arguments.storage_options), LmdbReadOptions())


def _resolve_store_arguments(arguments: argparse.Namespace) -> tuple[str | StorageUrl, LmdbReadOptions]:
    read_options = LmdbReadOptions(arguments.resolution, arguments.channel_order)
    return resolve_location(arguments.path, arguments.storage_options), read_options


def _run_info(arguments: argparse.Namespace) -> None:
    _print_store_info(*_resolve_store_arguments(arguments))


def _print_store_info(location: str | StorageUrl, read_options: LmdbReadOptions) -> None:
    for name, value in unpack.open_store(location, read_options).get_summary().items():
        if value is not None:
            print(f"{name}: {value}")


def _run_verify(arguments: argparse.Namespace) -> None:
    """Checks every record in a child process, because some corruption of its B-tree crashes LMDB."""
    path, read_options = _resolve_store_arguments(arguments)
    start_method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        try:
            sample_count, problems = executor.submit(_find_corrupt_records, path, read_options).result()
        except BrokenProcessPool:
            raise ValueError(f"{path} is damaged: reading it crashed LMDB") from None
    if problems:
        print(*problems, sep="\n")
        raise ValueError(f"{len(problems)} of the {sample_count} samples in {path} are damaged")
    print(f"All {sample_count} samples in {path} are intact")


def _find_corrupt_records(path: str | StorageUrl, read_options: LmdbReadOptions) -> tuple[int, list[str]]:
    store = unpack.open_store(path, read_options)
    return len(store), list(unpack.find_corrupt_records(store))


def _run_unpack(arguments: argparse.Namespace) -> None:
    store = unpack.open_store(*_resolve_store_arguments(arguments))
    destination = resolve_location(arguments.destination, arguments.storage_options)
    unpack.unpack_store(store, destination, arguments.overwrite)
    print(f"Wrote {len(store)} images to {destination}")


def _run_cache(arguments: argparse.Namespace) -> None:
    cache = get_disk_cache()
    if arguments.clear:
        cache.clear()
        for path in resources.get_cache_directory().glob("listing-1-*"):  # written by earlier releases
            path.unlink(missing_ok=True)
    entries = list(cache.iter_entries())
    print(f"directory: {cache.directory}")
    print(f"entries: {len(entries):,}")
    print(f"used: {sum(entry.disk_bytes for entry in entries) / 1e6:,.1f} MB")
    print(f"limit: {cache.max_bytes / 1e6:,.1f} MB")
