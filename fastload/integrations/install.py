"""`install()`, `uninstall()` and `report()`: fastload for DataLoaders that other code creates."""

from typing import Any

from torch.utils.data import DataLoader

from fastload.iterator import dataloader_patch
from fastload.loader import FastDataLoader
from fastload.options import LoaderOptions
from fastload.profiler.loader_inspection import collect_report_data
from fastload.profiler.report import LoaderReport


def install(**options: Any) -> None:
    """Makes every `torch.utils.data.DataLoader` in this process iterate with fastload, including existing
    ones.

    Args:
        **options: The keyword arguments that FastDataLoader adds to DataLoader's. A second call replaces
            them.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option has an invalid value.
        RuntimeError: An option requires a CUDA device, and none is available.
    """
    loader_options = LoaderOptions.from_keywords(**options)
    loader_options.validate_device()
    dataloader_patch.set_installed_options(loader_options)


def uninstall() -> None:
    """Restores torch's iterator for new epochs. Running epochs and persistent workers are unaffected."""
    dataloader_patch.set_installed_options(None)


def report(loader: Any) -> LoaderReport:
    """Returns a report of where a loader's time was spent.

    Args:
        loader: A DataLoader, an accelerate or timm wrapper of one, or a transformers Trainer.

    Returns:
        The LoaderReport for the epochs that fastload has iterated.

    Raises:
        TypeError: `loader` is none of these types.
        ValueError: `loader` is a Trainer that has not started training.
    """
    if handler := getattr(loader, "__dict__", {}).get("callback_handler"):  # transformers' Trainer
        if handler.train_dataloader is None:
            raise ValueError(
                "loader is a Trainer with no train_dataloader yet. Call train() before report()."
            )
        return report(handler.train_dataloader)
    if isinstance(loader, FastDataLoader):
        return loader.report()
    for name in ("base_dataloader", "loader"):  # accelerate's and timm's wrappers
        if hasattr(inner := getattr(loader, "__dict__", {}).get(name), "__iter__"):
            return report(inner)
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader, but got {type(loader).__name__}")
    return LoaderReport(
        collect_report_data(loader, dataloader_patch.get_loader_options(loader) or LoaderOptions())
    )
