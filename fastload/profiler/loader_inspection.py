"""Inspects a loader, its dataset and the machine when a report is requested."""

from typing import Any

import torch
from torch.utils import data

from fastload.cache.factory import read_cache_header
from fastload.fetch.strategies.factory import has_custom_getitems
from fastload.image import native
from fastload.image.jpeg import turbojpeg_decoder
from fastload.inspection.dataset_wrappers import get_leaf_datasets
from fastload.iterator.executor_factory import get_start_method
from fastload.iterator.loader_state import LoaderState
from fastload.metrics.loader_metrics import (
    DecodeCacheUsage,
    FastPath,
    FastPathStatus,
    LoaderMetrics,
    LoaderTraits,
)
from fastload.options import LoaderOptions
from fastload.prefetch.locator import find_sample_paths
from fastload.samplers import block_shuffle
from fastload.samplers.wrappers import get_index_sampler
from fastload.storage.datasets.image_folder import IMAGE_EXTENSIONS
from fastload.storage.datasets.packed import get_record_store
from fastload.storage.sources import local_files
from fastload.storage.sources.disk_cache import get_disk_cache
from fastload.system.compat import torch_private


def get_decode_cache_usage(options: LoaderOptions) -> DecodeCacheUsage | str:
    """Returns the decode cache's usage, or the reason why there is no cache."""
    if isinstance(header := read_cache_header(options.decode_cache_bytes), str):
        return header
    return DecodeCacheUsage(
        header.used_bytes,
        header.capacity_bytes,
        header.demand_bytes,
        header.has_failed,
        header.is_oversubscribed,
    )


def collect_report_data(loader: data.DataLoader[Any], options: LoaderOptions) -> LoaderMetrics:
    """Returns the metrics of `loader`, with the data that is too expensive to collect in every epoch."""
    metrics = LoaderState.from_loader(loader).metrics
    class_names = f"{type(loader).__name__} over {type(loader.dataset).__name__}"
    metrics.title = f"{class_names}, built at {metrics.creation_location}, num_workers={loader.num_workers}"
    if options.has_cuda_device:
        metrics.fast_paths[FastPath.GPU_PREFETCH] = FastPathStatus(True)
    metrics.decode_cache = get_decode_cache_usage(options)
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    is_uniform = not is_iterable and block_shuffle.is_uniform_shuffle(
        get_index_sampler(loader), loader.dataset
    )
    paths, next_paths = (find_sample_paths(loader.dataset, index) for index in (0, 1))
    metrics.traits = LoaderTraits(
        is_uniform_shuffle=is_uniform and metrics.is_disabled(FastPath.BLOCK_SHUFFLE),
        has_file_per_sample=bool(paths)
        and paths != next_paths
        and get_record_store(get_leaf_datasets(loader.dataset)[0]) is None,
        is_packable=len(paths) == 1 and paths[0].lower().endswith(IMAGE_EXTENSIONS),
        is_on_network=any(map(local_files.is_on_network, paths)),
        can_use_fetch_threads=not (is_iterable or options.fetch_threads or hasattr(loader, "state_dict"))
        and metrics.counters.remote_bytes_used == 0
        and (loader.batch_size or 2) > 1
        and loader.batch_sampler is not None
        and not has_custom_getitems(loader.dataset),
        dataset_name=type(loader.dataset).__name__,
        is_iterable_dataset=is_iterable,
        uses_tokenizer_padding=type(loader.collate_fn).__module__.startswith("transformers.")
        and hasattr(loader.collate_fn, "tokenizer"),
        num_workers=loader.num_workers,
        prefetch_factor=(loader.prefetch_factor or 0) * loader.in_order,
        uses_spawn=get_start_method(loader) == "spawn",
        has_unused_gpu=options.device is None and torch.cuda.is_initialized(),
        has_gpu=not torch.version.hip and torch_private.count_gpus_without_driver() != 0,
        has_disk_cache=not metrics.counters.remote_bytes_used or get_disk_cache().capacity_bytes > 0,
        has_c_extension=native.IS_COMPILED,
        has_turbojpeg=turbojpeg_decoder.get_decoder() is not None,
    )
    return metrics
