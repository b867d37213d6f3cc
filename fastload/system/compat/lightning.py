"""Synchronizes a resumed epoch with Lightning, which keeps its own count of an epoch's batches.

These functions inspect the call stack from `iter()`, `next()` and `state_dict()`, because no public interface
replaces that. Lightning passes a loader no reference to its Trainer or loops, and keeps no global one. A
Callback would have that reference, but the script would have to register it, and a ResumableDataLoader must
resume with an unmodified Trainer. Patching Lightning's loops would depend on the same private names.

Outside Lightning, or in a release whose loops have other attributes, they do nothing.
"""

import sys
from types import FrameType
from typing import Any

_PROGRESS_COUNTER_NAMES = ("ready", "started", "processed", "completed")


def _find_loop_frame(module_name: str) -> FrameType | None:
    """Returns the innermost stack frame in the module `module_name` of Lightning's `loops` package."""
    names = (f"lightning.pytorch.loops.{module_name}", f"pytorch_lightning.loops.{module_name}")
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") not in names:
        frame = frame.f_back
    return frame


def _find_loop_instance(module_name: str) -> Any:
    return frame.f_locals.get("self") if (frame := _find_loop_frame(module_name)) else None


def _get_nested_attribute(owner: object, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def get_current_epoch() -> int | None:
    """Returns Lightning's current epoch: 0 during `setup_data`, and None outside its fit loop."""
    if _find_loop_frame("fetchers") is None or (frame := _find_loop_frame("fit_loop")) is None:
        return None
    if frame.f_code.co_name == "setup_data":
        return 0
    return _get_nested_attribute(frame.f_locals.get("self"), "epoch_progress.current.processed") or 0


def is_saving_checkpoint() -> bool:
    """Returns whether Lightning is saving a checkpoint, which it does on all ranks at once."""
    frame = _find_loop_frame("fit_loop")
    return frame is not None and frame.f_code.co_name == "on_save_checkpoint"


def is_prefetching() -> bool:
    """Returns whether Lightning fetches one batch ahead, as it does for a loader of unknown length."""
    fetcher = _find_loop_instance("fetchers")
    return bool(getattr(fetcher, "prefetch_batches", 0)) and getattr(fetcher, "length", 0) is None


def _get_unrestored_progress(loop: object) -> Any:
    """Returns the fit loop's state from a checkpoint that Lightning has loaded but not yet restored."""
    checkpoint = _get_nested_attribute(loop, "trainer._checkpoint_connector._loaded_checkpoint") or {}
    return checkpoint.get("loops", {}).get("fit_loop", {})


def is_resuming_between_epochs() -> bool:
    """Returns whether the checkpoint being resumed was saved after Lightning finished an epoch."""
    loop = _find_loop_instance("fit_loop")
    if counts := _get_unrestored_progress(loop).get("epoch_progress", {}).get("current"):
        return bool(counts["started"] == counts["processed"])
    return not getattr(loop, "restarting", True)


def get_unrestored_loader_state(loader: object) -> Any:
    """Returns the state of `loader` in the checkpoint being resumed, or None if Lightning has restored it.

    Lightning does not restore it if `estimated_stepping_batches` set up the loader early, or if the
    checkpoint was saved at the end of an epoch.
    """
    loop = _find_loop_instance("fit_loop")
    states = _get_unrestored_progress(loop).get("state_dict", {}).get("combined_loader")
    if not states and (getattr(loop, "is_resuming", False) or getattr(loop, "restarting", False)):
        states = getattr(loop, "_combined_loader_states_to_load", None)
    loaders = _get_nested_attribute(loop, "_combined_loader.flattened") or ()
    stateful_loaders = [
        candidate
        for candidate in loaders
        if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")
    ]
    if not states or len(states) != len(stateful_loaders):
        return None
    return next(
        (state for candidate, state in zip(stateful_loaders, states, strict=True) if candidate is loader),
        None,
    )


def is_fetching_past_epoch_end() -> bool:
    """Returns whether Lightning is requesting a batch from a finished epoch, as on resuming with `max_steps`.

    Lightning would train on any batch returned. Its calls to the loader are the same as for a new epoch.
    """
    fetcher = _find_loop_instance("fetchers")
    length = getattr(fetcher, "length", None)
    return isinstance(length, int) and getattr(fetcher, "fetched", 0) >= length


def set_remaining_batches(remaining_count: int, epoch_length: int) -> None:
    """Sets Lightning's counters so that `remaining_count` of `epoch_length` batches remain.

    This is needed when the restored counters refer to steps of a different size.
    """
    fetcher, loop = _find_loop_instance("fetchers"), _find_loop_instance("training_epoch_loop")
    progress = getattr(getattr(loop, "batch_progress", None), "current", None)
    if getattr(fetcher, "length", None) == epoch_length and all(
        hasattr(progress, name) for name in _PROGRESS_COUNTER_NAMES
    ):
        fetcher.fetched = epoch_length - remaining_count
        for name in _PROGRESS_COUNTER_NAMES:
            setattr(progress, name, epoch_length - remaining_count)
