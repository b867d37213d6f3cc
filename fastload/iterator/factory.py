"""Checks whether fastload supports a loader, and creates its iterator."""

import os
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils import data

from fastload.cache.factory import acquire_cache_handle
from fastload.fetch.strategies.factory import run_fetch_self_test
from fastload.iterator.iterator import DataLoaderIterator
from fastload.iterator.loader_state import EpochSettings, LoaderState
from fastload.options import LoaderOptions
from fastload.system.compat import torch_private
from fastload.verification.verifier import get_verifier

_DATA_PIPE_TYPES = {data.IterDataPipe, data.MapDataPipe}
first_epoch_observers: list[Callable[[data.DataLoader[Any], LoaderOptions], None]] = []


def get_unsupported_reason(loader: data.DataLoader[Any]) -> str | None:
    """Returns the reason why `loader` must use torch's iterator, or None if fastload supports it."""
    if not _DATA_PIPE_TYPES.isdisjoint(type(loader.dataset).__mro__):
        return "DataPipes use their own sharding protocol"
    if loader.num_workers and os.name != "posix":
        return "fastload's workers need Unix sockets"
    if not issubclass(getattr(loader.multiprocessing_context, "Process", BaseProcess), BaseProcess):
        return "its workers are not processes"
    if missing_names := torch_private.get_missing_names(loader):
        return f"this torch ({torch.__version__}) lacks {', '.join(missing_names)}"
    if not get_verifier("fastload's iterator", ("torch",)).passes_self_test(run_fetch_self_test):
        return f"this torch ({torch.__version__}) fetches samples in another way"
    return None


def create_iterator(loader: data.DataLoader[Any], settings: EpochSettings) -> DataLoaderIterator:
    settings.options.require_gpu()
    if loader.num_workers:
        loader.check_worker_number_rationality()
    state = LoaderState.from_loader(loader)
    state.decode_cache_handle = acquire_cache_handle(settings.options.decode_cache_bytes)
    is_first_epoch = not state.has_started
    iterator = DataLoaderIterator(loader, settings)
    for observer in first_epoch_observers if is_first_epoch else ():
        observer(loader, settings.options)
    return iterator
