"""Makes torch's DataLoaders use fastload's iterator: all under `install()`, otherwise only rebuilt ones.

The patch targets iteration, because rebinding the class name would miss earlier imports and break
`isinstance`.

accelerate rebuilds a FastDataLoader as a new DataLoader around the same batch sampler, to shard it or to skip
batches. If the new loader used a different order, a resumed epoch would repeat some samples and omit others.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from fastload.iterator.epoch_order import EpochOrder, create_epoch_order, is_block_shuffle_enabled
from fastload.iterator.factory import create_iterator, get_unsupported_reason
from fastload.iterator.loader_state import EpochSettings, LoaderState
from fastload.metrics.loader_metrics import FastPath, FastPathStatus
from fastload.options import LoaderOptions
from fastload.samplers.block_shuffle import can_shuffle
from fastload.samplers.wrappers import get_sampler_chain
from fastload.system import fallback, patch_registry
from fastload.system.compat import torch_private
from fastload.system.monkeypatch import AttributePatch
from fastload.system.source_location import get_creation_location, warn_at_location


class _OriginalLoaderInfo(NamedTuple):
    """The settings of a FastDataLoader that determine its sample order."""

    options: LoaderOptions
    is_block_shuffled: bool
    is_resumable: bool


_installed_options: LoaderOptions | None = None
_original_loaders: "weakref.WeakKeyDictionary[BatchSampler, _OriginalLoaderInfo]" = (
    weakref.WeakKeyDictionary()
)


def set_installed_options(options: LoaderOptions | None) -> None:
    """Makes every DataLoader use fastload's iterator with `options`. None reverts that."""
    global _installed_options
    _installed_options = options
    _update_patch_state()


def register_original_loader(loader: DataLoader[Any], is_resumable: bool) -> None:
    """Records the settings that determine the order of `loader`, in case accelerate rebuilds it."""
    if "accelerate" in sys.modules and type(sampler := loader.batch_sampler) is BatchSampler:
        options = LoaderOptions.from_loader(loader)
        is_block_shuffled = is_block_shuffle_enabled(loader.dataset, options)
        _original_loaders[sampler] = _OriginalLoaderInfo(options, is_block_shuffled, is_resumable)
        _update_patch_state()


def _update_patch_state() -> None:
    may_be_rebuilt = any(
        original.is_block_shuffled or original.is_resumable for original in list(_original_loaders.values())
    )
    patch_registry.DATALOADER_PATCHES.set_enabled(may_be_rebuilt or _installed_options is not None)


def _find_original_loader(loader: DataLoader[Any]) -> _OriginalLoaderInfo | None:
    samplers = (
        sampler for sampler in get_sampler_chain(loader.batch_sampler) if type(sampler) is BatchSampler
    )
    return next(filter(None, map(_original_loaders.get, samplers)), None)


def get_loader_options(loader: DataLoader[Any]) -> LoaderOptions | None:
    """Returns the options that apply to `loader`, or None if it should use torch's iterator."""
    options, original = _installed_options, _find_original_loader(loader)
    if original and (options or original.is_block_shuffled):
        block_shuffle, readahead_bytes = original.options.block_shuffle, original.options.readahead_bytes
        options = dataclasses.replace(
            options or LoaderOptions(), block_shuffle=block_shuffle, readahead_bytes=readahead_bytes
        )
    if options and get_worker_info() is not None:  # a loader nested in a worker must not initialize CUDA
        options = dataclasses.replace(options, gpu_decode=None)
    return options


def _create_epoch_order(loader: DataLoader[Any], options: LoaderOptions) -> EpochOrder:
    # The installed options apply to every loader, so an unshuffled one must not trigger a warning.
    sampler = torch_private.get_loader_index_sampler(loader)
    return create_epoch_order(loader, sampler, options, should_warn=can_shuffle(sampler, loader.dataset))


def _record_unsupported_loader(loader: DataLoader[Any], reason: str) -> None:
    fast_paths = LoaderState.from_loader(loader).metrics.fast_paths
    if FastPath.ITERATOR not in fast_paths:
        fast_paths[FastPath.ITERATOR] = FastPathStatus(False, reason)
        fallback.logger.warning("A %s uses torch's iterator: %s", type(loader).__name__, reason)


def _wrap_iterator_init(original_init: Callable[[object, object], None]) -> Callable[[object, object], None]:
    """Wraps the `__init__` of torch's iterators, to detect DataLoader subclasses that create their own."""

    def init_and_inspect(iterator: object, loader: object) -> None:
        original_init(iterator, loader)
        if isinstance(loader, DataLoader) and not isinstance(iterator, torch_private.BaseIterator):
            if torch_private.has_custom_iterator(type(loader)):
                _warn_if_state_lost(loader)
            if get_loader_options(loader):
                reason = "it creates its own iterator, so none of fastload's options apply"
                _record_unsupported_loader(loader, reason)

    return init_and_inspect


def _wrap_worker_count_check(original_check: Callable[[object], None]) -> Callable[[object], None]:
    """Wraps the last call in `DataLoader.__init__`, to record where the loader was created.

    The constructor itself is not patched, because frameworks inspect and wrap it.
    """

    def check_and_record_location(loader: object) -> None:
        get_creation_location(loader)
        original_check(loader)

    return check_and_record_location


def _warn_if_state_lost(loader: DataLoader[Any]) -> None:
    if (original := _find_original_loader(loader)) and original.is_resumable:
        warn_at_location(
            get_creation_location(loader),
            "This DataLoader was rebuilt from a ResumableDataLoader, as accelerate's prepare does. It has "
            "neither that loader's order nor its state. Iterate the original, with a DistributedSampler.",
            RuntimeWarning,
        )


@torch_private.disable_compile
def _get_iterator(loader: DataLoader[Any]) -> torch_private.TorchIterator:
    _warn_if_state_lost(loader)
    if (options := get_loader_options(loader)) is None:
        return torch_private.create_torch_iterator(loader)
    if reason := get_unsupported_reason(loader):
        _record_unsupported_loader(loader, reason)
        return torch_private.create_torch_iterator(loader)
    # torch's default is False, so it is not treated as an opt-out: workers are reused only when that provably
    # changes no batch.
    settings = EpochSettings(
        options, _create_epoch_order, can_reuse_workers=not loader.persistent_workers, is_patched=True
    )
    return create_iterator(loader, settings)


patch_registry.DATALOADER_PATCHES.register_replacement(
    "torch.utils.data:DataLoader._get_iterator", AttributePatch, lambda _: _get_iterator
)
patch_registry.DATALOADER_PATCHES.register_replacement(
    "torch.utils.data:DataLoader.check_worker_number_rationality", AttributePatch, _wrap_worker_count_check
)
patch_registry.DATALOADER_PATCHES.register_replacement(
    patch_registry.ITERATOR_INIT_TARGET, AttributePatch, _wrap_iterator_init
)
