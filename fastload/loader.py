"""FastDataLoader, which validates its arguments and creates an iterator for each epoch."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from fastload import loader_keywords
from fastload.cache.factory import find_cache_handle
from fastload.iterator import dataloader_patch
from fastload.iterator.epoch_order import EpochOrder, create_epoch_order
from fastload.iterator.factory import create_iterator, get_unsupported_reason
from fastload.iterator.loader_state import EpochSettings, LoaderState
from fastload.metrics.loader_metrics import FastPath, FastPathStatus
from fastload.options import OPTION_NAMES, LoaderOptions
from fastload.profiler.loader_inspection import collect_report_data
from fastload.profiler.report import LoaderReport
from fastload.system.compat import torch_private
from fastload.system.source_location import get_creation_location, warn_at_location

T_co = TypeVar("T_co", covariant=True)


class FastDataLoader(DataLoader[T_co]):
    """A faster `torch.utils.data.DataLoader` that yields the same batches for the same seed.

        loader = FastDataLoader(dataset, batch_size=64, shuffle=True, num_workers=4)
        for images, labels in loader:
            ...

    It accepts all of torch's arguments. The following are new or extended.

    Args:
        persistent_workers: True and False behave as in torch. None yields the batches of False, but reuses
            spawned workers across epochs when that provably changes no batch.
        device: The device to move batches to. CUDA copies are prefetched on a side stream.
        keep_on_host: Top-level positions or keys of a batch that are not moved to `device`.
        block_shuffle: Whether to replace a uniform shuffle with one that reads adjacent samples together.
            None enables it for fastload's packs and LMDB files.
        readahead_bytes: Maximum number of bytes to read ahead. None derives the limit from available memory,
            and 0 disables read-ahead.
        on_error: "raise" propagates the exception of a sample that cannot be read. "replace" substitutes
            another sample.
        gpu_decode: If True, decodes and transforms JPEGs on the GPU, with identical pixels. Without
            `device="cuda"`, the resulting images are copied back to pinned memory.
        fetch_threads: Number of concurrent `__getitem__` calls per worker, for datasets that block on network
            I/O. Samples keep their order, but the threads share the global RNGs, so random augmentations
            differ from torch's and between runs.
        decode_cache_bytes: Maximum number of bytes of decoded data to cache for later epochs. None derives
            the limit from available memory, and 0 disables the cache.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option has an invalid value, or `dataset` is an IterableDataset and
            `on_error="replace"` or `fetch_threads > 1`.
        RuntimeError: `device` is not available.
    """

    device: Any
    keep_on_host: Collection[Any]
    block_shuffle: bool | None
    readahead_bytes: int | None
    on_error: str
    gpu_decode: bool | None
    fetch_threads: int | None
    decode_cache_bytes: int | None
    _is_resumable = False

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        keep_on_host: Collection[Any] = (),
        block_shuffle: bool | None = None,
        readahead_bytes: int | None = None,
        on_error: str = "raise",
        gpu_decode: bool | None = None,
        fetch_threads: int | None = None,
        decode_cache_bytes: int | None = None,
    ) -> None:
        loader_keywords.store_keywords(
            self, {name: value for name, value in locals().items() if name in OPTION_NAMES}
        )
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,  # type: ignore[arg-type]
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        get_creation_location(self)
        self._validate_options()
        # A script that creates a loader for each epoch drops the previous one before it iterates this one.
        if handle := find_cache_handle(LoaderOptions.from_loader(self).decode_cache_bytes):
            LoaderState.from_loader(self).decode_cache_handle = handle
        dataloader_patch.register_original_loader(self, self._is_resumable)

    def __setattr__(self, name: str, value: Any) -> None:
        loader_keywords.handle_assignment(self, name, value)
        super().__setattr__(name, value)

    def report(self) -> LoaderReport:
        """Analyzes the epochs that this loader has run.

        Returns:
            A report of timings, the bottleneck and recommendations. Print it, read its `bottleneck`, or call
                its `to_dict()`.
        """
        return LoaderReport(collect_report_data(self, LoaderOptions.from_loader(self)))

    def close(self) -> None:
        """Stops the workers and frees unused buffers without waiting for garbage collection.

        It also frees the decode cache, unless another loader uses it.
        Existing batches remain valid, and the loader can be iterated again.
        """
        self._iterator = None
        state = LoaderState.from_loader(self)
        state.pool_cache.close()
        state.prefetchers.clear()
        state.release_decode_cache()

    def _validate_options(self) -> None:
        (options := LoaderOptions.from_loader(self)).validate_device()
        if options.on_error == "replace" and isinstance(self.dataset, IterableDataset):
            raise ValueError(
                "on_error='replace' requires a map-style Dataset, but dataset is an IterableDataset "
                f"({type(self.dataset).__name__}). Use on_error='raise'."
            )
        if (options.fetch_threads or 1) > 1 and isinstance(self.dataset, IterableDataset):
            raise ValueError(
                f"fetch_threads={options.fetch_threads} requires a map-style Dataset, but dataset is an "
                f"IterableDataset ({type(self.dataset).__name__}). Use fetch_threads=None."
            )

    def _create_epoch_order(self, options: LoaderOptions) -> EpochOrder:
        return create_epoch_order(self, torch_private.get_loader_index_sampler(self), options)

    @torch_private.disable_compile
    def _get_iterator(self) -> torch_private.TorchIterator:
        options = LoaderOptions.from_loader(self)
        dataloader_patch.register_original_loader(self, self._is_resumable)
        if (reason := get_unsupported_reason(self)) is None:
            settings = EpochSettings(options, type(self)._create_epoch_order, self.persistent_workers is None)
            return create_iterator(self, settings)
        if options.device is not None or options.on_error != "raise" or self._is_resumable:
            raise RuntimeError(
                "device, on_error='replace' and ResumableDataLoader require fastload's iterator, but this "
                f"loader must use torch's: {reason}"
            )
        fast_paths = LoaderState.from_loader(self).metrics.fast_paths
        if FastPath.ITERATOR not in fast_paths and reason.startswith("this torch"):
            warn_at_location(get_creation_location(self), f"fastload is using torch's own iterator: {reason}")
        fast_paths[FastPath.ITERATOR] = FastPathStatus(False, reason)
        return torch_private.create_torch_iterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fastload": None, "_iterator": None}
