"""The loaders to compare. `create_loader` takes the case, the data's path and DataLoader arguments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import data, harness, structured, third_party_loaders, workloads
from fastload import FastDataLoader, LMDBImageFolder, PackedDataset, PackedImageFolder, install


@dataclass(frozen=True)
class LoaderVariant:
    create_loader: Callable
    convert_data: Callable = Path  # converts the case's directory to this loader's format
    environment: tuple = ()
    is_third_party: bool = False
    needs_pillow_simd: bool = False
    limits_readahead: bool = False  # sets readahead_bytes to a tenth of the data's size


# A case measures a first epoch, unless its name says otherwise.
create_uncached_loader = functools.partial(FastDataLoader, decode_cache_bytes=0)


def create_torch_loader(case, root, extra_workers=0, **arguments):
    arguments["num_workers"] += extra_workers
    return DataLoader(case.create_dataset(root), **arguments)


def create_loader_with_workers(worker_count, case, root, loader_class=DataLoader, **arguments):
    return loader_class(case.create_dataset(root), **{**arguments, "num_workers": worker_count})


def create_tensor_loader(case, root, **arguments):
    dataset = ImageFolder(root, workloads.create_tensor_transform(), loader=workloads.decode_to_tensor)
    return DataLoader(dataset, **arguments, persistent_workers=True)


def create_timm_loader(case, root, batch_size, num_workers, shuffle, should_install=False):
    """Uses timm's defaults: its own collate_fn, and its prefetcher, which normalizes in the main process."""
    from timm.data import create_loader

    if should_install:
        install(decode_cache_bytes=0)
    settings = {"is_training": shuffle, "num_workers": num_workers, "device": torch.device("cpu")}
    return create_loader(case.create_dataset(root), (3, 224, 224), batch_size, **settings)


def create_fastload_factory(**options):
    return lambda case, root, **arguments: create_uncached_loader(
        case.create_dataset(root), **arguments, **options
    )


def create_cached_loader(case, root, **arguments):
    """Runs the first epoch, which only records the files. The suite's warm-up epoch fills the cache."""
    harness.time_epoch(loader := FastDataLoader(case.create_dataset(root), **arguments))
    return loader


def create_packed_variant(dataset_class, limits_readahead=False, **options):
    def create_loader(case, root, **arguments):
        return create_uncached_loader(dataset_class(f"{root}/images", case.create_transform()), **arguments)

    return LoaderVariant(
        create_loader, functools.partial(data.prepare_pack, **options), limits_readahead=limits_readahead
    )


def create_third_party_variant(create_loader, convert_data=Path):
    return LoaderVariant(
        lambda case, root, **arguments: create_loader(root, **arguments), convert_data, is_third_party=True
    )


create_tuned_torch_loader = functools.partial(create_torch_loader, persistent_workers=True)
LOADER_VARIANTS = {
    "torch": LoaderVariant(create_torch_loader),
    "torch, Pillow-SIMD": LoaderVariant(create_tuned_torch_loader, needs_pillow_simd=True),
    "torch, one more worker": LoaderVariant(
        functools.partial(create_tuned_torch_loader, extra_workers=1), needs_pillow_simd=True
    ),
    "torch, 16 workers": LoaderVariant(functools.partial(create_loader_with_workers, 16)),
    "torch, v2 on tensors": LoaderVariant(create_tensor_loader),
    "DALI": create_third_party_variant(
        functools.partial(third_party_loaders.create_dali_loader, third_party_loaders.apply_dali_crop)
    ),
    "DALI, colour jitter": create_third_party_variant(
        functools.partial(third_party_loaders.create_dali_loader, third_party_loaders.apply_dali_jitter)
    ),
    "DALI, two views": create_third_party_variant(
        functools.partial(third_party_loaders.create_dali_loader, third_party_loaders.apply_dali_two_views)
    ),
    "FFCV": create_third_party_variant(
        third_party_loaders.create_ffcv_loader, third_party_loaders.prepare_ffcv_file
    ),
    "FFCV, colour jitter": create_third_party_variant(
        functools.partial(third_party_loaders.create_ffcv_loader, has_color_jitter=True),
        third_party_loaders.prepare_ffcv_file,
    ),
    "FFCV, raw": create_third_party_variant(
        third_party_loaders.create_ffcv_loader,
        functools.partial(third_party_loaders.prepare_ffcv_file, mode="raw"),
    ),
    "MONAI's CacheDataset": LoaderVariant(
        lambda case, root, **arguments: third_party_loaders.create_monai_cached_loader(
            root, case.create_transform(), **arguments
        )
    ),
    "fastload, cached": LoaderVariant(create_cached_loader),
    "WebDataset": create_third_party_variant(
        third_party_loaders.create_webdataset_loader, third_party_loaders.prepare_tar_shards
    ),
    "fastload": LoaderVariant(create_fastload_factory()),
    "fastload, 16 workers": LoaderVariant(
        functools.partial(create_loader_with_workers, 16, loader_class=create_uncached_loader)
    ),
    "torch, by timm": LoaderVariant(create_timm_loader),
    "fastload, by timm": LoaderVariant(functools.partial(create_timm_loader, should_install=True)),
    "fastload, no C kernel": LoaderVariant(
        create_fastload_factory(), environment=(("FASTLOAD_KERNEL", "0"),)
    ),
    "fastload, Pillow decodes": LoaderVariant(
        create_fastload_factory(), environment=(("FASTLOAD_JPEG", "pillow"),)
    ),
    "fastload, no read-ahead": LoaderVariant(create_fastload_factory(readahead_bytes=0)),
    "fastload, 10% read-ahead": LoaderVariant(create_fastload_factory(), limits_readahead=True),
    "fastload, blocks": LoaderVariant(create_fastload_factory(block_shuffle=True)),
    "fastload, blocks, 10% read-ahead": LoaderVariant(
        create_fastload_factory(block_shuffle=True), limits_readahead=True
    ),
    "fastload pack": create_packed_variant(PackedImageFolder),
    "fastload, PackedDataset": LoaderVariant(
        create_packed_variant(PackedDataset).create_loader,
        lambda directory: data.prepare_pack(directory, structured.get_dataset_class(directory)),
    ),
    "WebDataset, captions": LoaderVariant(
        lambda case, root, **arguments: structured.create_caption_shard_loader(root, **arguments),
        structured.prepare_caption_shards,
    ),
    "fastload pack 512": create_packed_variant(PackedImageFolder, max_side=512, quality=90),
    "fastload lmdb": create_packed_variant(LMDBImageFolder, format="lmdb"),
    "fastload pack, 10% read-ahead": create_packed_variant(PackedImageFolder, limits_readahead=True),
    "fastload lmdb, 10% read-ahead": create_packed_variant(
        LMDBImageFolder, limits_readahead=True, format="lmdb"
    ),
}
