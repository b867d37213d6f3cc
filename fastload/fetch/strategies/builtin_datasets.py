"""Reads image folders, packs, LMDB, CIFAR and MNIST without calling their builtin `__getitem__`.

This lets a CompiledCompose build an ImagePlan directly from a file's bytes.
"""

import functools
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, JpegImagePlugin

from fastload.fetch.collate import uses_default_collate
from fastload.fetch.config import FetchConfig
from fastload.fetch.strategies.base import FetchSampleFn, GetItemStrategy
from fastload.fetch_context import FetchContext, Index
from fastload.image.jpeg.header import read_header
from fastload.image.pixels import get_image_shape, make_test_pixels, to_image
from fastload.image.plan import ImagePlan
from fastload.inspection import dataset_wrappers, patch_detection
from fastload.prefetch.batch_prefetcher import BatchPrefetcher, take_prefetched_file
from fastload.storage.datasets.image_folder import ImageFolder, RemoteImageLoader, load_rgb_image
from fastload.storage.datasets.packed import StoredImageDataset, decode_record_image
from fastload.storage.formats.records import CODEC_SAMPLE
from fastload.system import fallback
from fastload.system.batch_tree import BatchTree
from fastload.system.compat.pillow_private import ImageInfo
from fastload.tracing.compose import compiler
from fastload.tracing.compose.compiler import CompiledCompose
from fastload.tracing.copying import count_pixels, create_scratch_trace
from fastload.tracing.hook import HOOKS_BY_TARGET
from fastload.tracing.lazy_image import create_lazy_image
from fastload.tracing.trace import BatchTrace, call_without_tracing, tracing_state
from fastload.verification.libraries import filter_imported_modules
from fastload.verification.verifier import FastPathVerifier, are_results_equal, get_verifier

_MAX_INFO_CACHE_ENTRIES = 256
_INDEX_TYPES = (int, np.integer, torch.Tensor)


_OpenImageFn = Callable[[], Image.Image]


class _LoadedSample(NamedTuple):
    """A sample before its transforms."""

    plan: ImagePlan | None  # None if Pillow must open the file
    open_image: _OpenImageFn  # returns the image that the dataset would load
    target: object


_LoadSampleFn = Callable[[Any, Index], _LoadedSample]  # called with the dataset and an index


class _BuiltinDatasetReader(NamedTuple):
    """Replaces the part of a dataset's `__getitem__` that precedes the transforms."""

    load_sample: _LoadSampleFn
    verifier: FastPathVerifier


def _create_jpeg_plan(data: object) -> ImagePlan | None:
    header = read_header(data) if isinstance(data, bytes) else None
    if header is None or not isinstance(data, bytes):
        return None
    is_too_large = header.height * header.width > (Image.MAX_IMAGE_PIXELS or np.inf)
    return None if is_too_large else ImagePlan.from_jpeg(data, header).with_channels(3)


def _parse_metadata_with_pillow(
    plan: ImagePlan, open_image: _OpenImageFn
) -> tuple[ImagePlan | None, _OpenImageFn]:
    """Parses the file's metadata with Pillow, so that Pillow's warnings are emitted.

    Returns `plan`, or None unless Pillow reports a JPEG of the same shape, and a function that opens the
    image.
    """
    with fallback.suppress_and_log("parsing image metadata, so the dataset's loader runs"):
        image = Image.open(io.BytesIO(plan.source.data))
        is_same = type(image) is JpegImagePlugin.JpegImageFile and get_image_shape(image) == plan.source.shape
        return plan if is_same else None, functools.partial(image.convert, "RGB")
    return None, open_image


def _load_image_folder_sample(dataset: Any, index: Index) -> _LoadedSample:
    path, target = dataset.samples[index]
    if type(dataset.loader) is RemoteImageLoader and dataset.loader.directory.contains_path(path):
        data = dataset.loader.directory.read(path)
    elif not (data := take_prefetched_file(path) or b""):
        with open(path, "rb", buffering=0) as file:
            data = file.readall()

    def open_image() -> Any:
        # On failure, the dataset's loader raises an error that contains the path.
        with fallback.suppress_and_log("opening an image from memory, so the dataset's loader runs"):
            return Image.open(io.BytesIO(data)).convert("RGB")
        return dataset.loader(path)

    return _LoadedSample(_create_jpeg_plan(data), open_image, target)


def _load_stored_sample(dataset: StoredImageDataset, index: Index) -> _LoadedSample:
    leaf_index, record = dataset._read_labeled_record(index)
    plan = None if record.codec == CODEC_SAMPLE else _create_jpeg_plan(record.data)
    return _LoadedSample(plan, lambda: decode_record_image(dataset._store, leaf_index, record), record.label)


def _load_cifar_sample(dataset: Any, index: Index) -> _LoadedSample:
    pixels = dataset.data[index].copy().transpose(2, 0, 1)
    return _LoadedSample(ImagePlan.from_pixels(pixels), lambda: to_image(pixels), dataset.targets[index])


def _load_mnist_sample(dataset: Any, index: Index) -> _LoadedSample:
    pixels = dataset.data.numpy()[index][None].copy()
    return _LoadedSample(ImagePlan.from_pixels(pixels), lambda: to_image(pixels), int(dataset.targets[index]))


def _is_uint8_image_array(data: Any, array_type: type, dtype: object, channel_shape: tuple[int, ...]) -> bool:
    is_array = isinstance(data, array_type) and data.dtype == dtype  # type: ignore[attr-defined]
    return is_array and data.ndim >= 3 and data.shape[3:] == channel_shape and all(data.shape)


def _is_pillow_loader(loader: object) -> bool:
    loader = loader.loader if type(loader) is RemoteImageLoader else loader
    if loader is load_rgb_image or (torchvision := sys.modules.get("torchvision")) is None:
        return loader is load_rgb_image
    loader_module = torchvision.datasets.folder
    is_default = loader is loader_module.default_loader and torchvision.get_image_backend() == "PIL"
    return is_default or loader is loader_module.pil_loader


def _run_reader_self_test(
    dataset_class: type, attributes: dict[str, Any], load_sample: _LoadSampleFn, loader: object
) -> bool:
    """Compares `load_sample` with the real `__getitem__`, on a copy with three synthetic samples."""
    dataset: Any = object.__new__(dataset_class)
    pixels = (
        torch.from_numpy(make_test_pixels(3, 5, 4))
        if load_sample is _load_mnist_sample
        else make_test_pixels(3, 20, 3).reshape(3, 5, 4, 3)
    )
    vars(dataset).update(attributes, loader=loader, targets=[1003, 0, 7], data=pixels)
    exif = Image.Exif()
    exif[0x0112] = 6  # an orientation, which the loader must ignore

    def fetch_with_reader(index: int) -> BatchTree:
        _, open_image, target = load_sample(dataset, index)
        return _apply_transforms(dataset, open_image(), target)

    def fetch_samples(fetch: FetchSampleFn) -> list[BatchTree]:
        samples: list[BatchTree] = []
        for transforms in (
            (None, None),
            (lambda image: torch.from_numpy(np.array(image)), lambda label: [label]),
        ):
            dataset.transform, dataset.target_transform = transforms
            samples += map(fetch, range(3))
        return samples

    with tempfile.TemporaryDirectory() as directory:
        dataset.samples = [(str(Path(directory, name)), len(name)) for name in ("a.jpg", "bc.jpg", "def.png")]
        file_formats = (("RGB", (600, 140)), ("L", (12, 9)), ("RGBA", (12, 9))) if loader else ()
        for (path, _), (mode, size) in zip(dataset.samples, file_formats, strict=False):
            image = to_image(make_test_pixels(3, 9, 12)).resize(size, Image.Resampling.NEAREST)
            image.convert(mode).save(path, exif=exif)
        return are_results_equal(
            lambda: fetch_samples(fetch_with_reader), lambda: fetch_samples(dataset.__getitem__)
        )


def _apply_transforms(dataset: Any, image: Image.Image, target: object) -> BatchTree:
    result = image if dataset.transform is None else dataset.transform(image)
    return result, target if dataset.target_transform is None else dataset.target_transform(target)


class _MarkedDataset:
    """Proxies a dataset's attributes but replaces its transforms with markers, to run no user code."""

    def __init__(self, dataset: Any) -> None:
        self._marked_dataset = dataset
        self.transform = None if dataset.transform is None else lambda image: ["transform", image]
        self.target_transform = None if dataset.target_transform is None else lambda label: ["target", label]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._marked_dataset, name)


def _verify_sample(reader: _BuiltinDatasetReader, dataset: Any, index: Index, loaded: _LoadedSample) -> bool:
    """Compares `loaded` with what the dataset's own `__getitem__` passes to its transforms."""
    marked_dataset = _MarkedDataset(dataset)

    def to_comparable(sample: Any) -> object:
        """Returns a comparable form of `sample`, without an image's `info`, which an ImagePlan lacks."""
        if isinstance(sample, Image.Image):
            return sample.mode, sample.size, sample.tobytes()
        return [type(sample), *map(to_comparable, sample)] if type(sample) in (list, tuple) else sample

    def run_reader() -> object:
        with create_scratch_trace() as trace:
            image = (
                create_lazy_image(trace, loaded.plan, {})
                if loaded.plan
                else call_without_tracing(loaded.open_image)
            )
        return to_comparable(_apply_transforms(marked_dataset, image, loaded.target))

    def run_dataset() -> object:
        if (
            reader.load_sample is _load_stored_sample
            or type(getattr(dataset, "loader", None)) is RemoteImageLoader
        ):
            # Reuse the loaded bytes, to avoid a second download.
            return to_comparable(_apply_transforms(marked_dataset, loaded.open_image(), loaded.target))
        return to_comparable(type(dataset).__getitem__(marked_dataset, index))

    return call_without_tracing(
        reader.verifier.check_result, run_reader, run_dataset, count_pixels(loaded.plan)
    )


def _find_reader(dataset: Any) -> _BuiltinDatasetReader | None:
    """Returns a reader for `dataset`, or None if its `__getitem__` is unsupported or overridden."""
    get_item = getattr(type(dataset), "__getitem__", None)
    if not patch_detection.is_library_function(get_item) or hasattr(dataset, "__getitems__"):
        return None
    if any(hasattr(type(dataset), name) for name in ("transform", "target_transform", "loader")):
        return None  # a property may return a different value for each sample
    if get_item is StoredImageDataset.__getitem__:
        return _BuiltinDatasetReader(
            _load_stored_sample, get_verifier("reading packs and LMDB directly", ("PIL",))
        )
    owner = [cls for cls in type(dataset).__mro__ if vars(cls).get("__getitem__") is get_item][-1]
    name = owner.__name__ if owner.__module__.startswith("torchvision.datasets.") else None
    load_sample: _LoadSampleFn
    if (owner is ImageFolder or name == "DatasetFolder") and _is_pillow_loader(dataset.loader):
        load_sample, loader = _load_image_folder_sample, getattr(dataset.loader, "loader", dataset.loader)
    elif name == "CIFAR10" and _is_uint8_image_array(dataset.data, np.ndarray, np.uint8, (3,)):
        load_sample, loader = _load_cifar_sample, None
    elif name == "MNIST" and _is_uint8_image_array(dataset.data, torch.Tensor, torch.uint8, ()):
        load_sample, loader = _load_mnist_sample, None
    else:
        return None
    variant = owner.__module__, getattr(loader, "__name__", "")
    # A patched loader is called as it is, and must not be reported as a failed self-test.
    self_test = functools.partial(_run_reader_self_test, owner, vars(dataset), load_sample, loader)
    module_names = filter_imported_modules(("PIL", "torchvision"))
    verifier = get_verifier(f"reading {owner.__name__} directly", module_names, variant)
    is_verified = patch_detection.has_unpatched_image_loaders() and call_without_tracing(
        verifier.passes_self_test, self_test
    )
    return _BuiltinDatasetReader(load_sample, verifier) if is_verified else None


def is_builtin_image_folder(dataset: object) -> bool:
    """Returns whether each untransformed sample is an entry of `dataset.samples`, opened as RGB."""
    return (reader := _find_reader(dataset)) is not None and reader.load_sample is _load_image_folder_sample


def supports_dataset(dataset: object) -> bool:
    return any(map(_find_reader, dataset_wrappers.get_leaf_datasets(dataset)))


def get_first_file_paths(dataset: object) -> list[str]:
    """Returns the first file path of each local image folder in `dataset`."""
    image_folders = filter(is_builtin_image_folder, dataset_wrappers.get_leaf_datasets(dataset))
    local_datasets = [
        image_folder for image_folder in image_folders if type(image_folder.loader) is not RemoteImageLoader
    ]
    return [image_folder.samples[0][0] for image_folder in local_datasets if len(image_folder.samples)]


class BuiltinDatasetStrategy(GetItemStrategy):
    """Equivalent to `dataset[index]`, for a dataset that is or wraps a supported builtin dataset."""

    def __init__(self, config: FetchConfig, context: FetchContext, batch_prefetcher: BatchPrefetcher) -> None:
        super().__init__(config, context, batch_prefetcher)
        self._has_single_leaf = len(dataset_wrappers.get_leaf_datasets(config.dataset)) == 1
        self._info_cache: dict[bytes, ImageInfo] = {}  # keyed by a JPEG header's `info_segments`

    def _create_fast_fetch_fn(self, trace: BatchTrace) -> FetchSampleFn | None:
        if not HOOKS_BY_TARGET["PIL.Image:Image.convert"].is_enabled(trace):
            return None
        # Cached for one batch only, since a script may change the transforms between batches.
        fast_paths: dict[int, tuple[_BuiltinDatasetReader | None, CompiledCompose | None]] = {}
        is_only_stacked = self._has_single_leaf and uses_default_collate(self._config)

        def fetch(index: Index) -> BatchTree:
            leaf, leaf_index = dataset_wrappers.resolve_index(self._dataset, index)
            if id(leaf) not in fast_paths:
                fast_paths[id(leaf)] = self._select_fast_path(leaf, trace)
            reader, compiled = fast_paths[id(leaf)]
            if reader is None or tracing_state.trace is not trace or not isinstance(leaf_index, _INDEX_TYPES):
                return leaf[leaf_index]
            plan, open_image, target = reader.load_sample(leaf, leaf_index)
            if plan and (header := plan.source.header) and header.has_metadata:
                plan, open_image = (
                    _parse_metadata_with_pillow(plan, open_image) if compiled else (None, open_image)
                )
            pixel_count = plan.shape[1] * plan.shape[2] if plan else 0
            if reader.verifier.is_check_due(pixel_count) and not _verify_sample(
                reader, leaf, leaf_index, _LoadedSample(plan, open_image, target)
            ):
                return leaf[leaf_index]
            if not (compiled and plan):
                image = self._open_with_cached_info(trace, plan, open_image) if plan else open_image()
                return _apply_transforms(leaf, image, target)
            if compiled.verifier.is_check_due(pixel_count) and not compiled.passes_check(plan, open_image):
                return _apply_transforms(leaf, open_image(), target)
            is_hidden_from_user_code = is_only_stacked and leaf.target_transform is None
            image = compiled.sequence.apply_to_plan(
                trace, trace.register_source(plan), {}, None, is_hidden_from_user_code
            )
            return image, target if leaf.target_transform is None else leaf.target_transform(target)

        return fetch

    @staticmethod
    def _select_fast_path(
        dataset: Any, trace: BatchTrace
    ) -> tuple[_BuiltinDatasetReader | None, CompiledCompose | None]:
        """Returns the reader for `dataset`, and a CompiledCompose if one covers its entire transform."""
        if not patch_detection.has_unpatched_image_loaders() or (reader := _find_reader(dataset)) is None:
            return None, None
        if "torchvision.transforms" in sys.modules and HOOKS_BY_TARGET[
            "torchvision.transforms:Compose.__call__"
        ].is_enabled(trace):
            compiled = compiler.get_compiled_composes(trace, dataset.transform, compile_now=True).get(0)
            if (
                compiled
                and compiled.is_entire_transform
                and compiled.sequence.returns_tensors
                and compiled.is_up_to_date()
            ):
                return reader, compiled
        return reader if reader.load_sample in (
            _load_image_folder_sample,
            _load_stored_sample,
        ) else None, None

    def _open_with_cached_info(
        self, trace: BatchTrace, plan: ImagePlan, open_image: _OpenImageFn
    ) -> Image.Image:
        """Opens one file per distinct set of `info_segments` with Pillow, and reuses its `info`."""
        assert plan.source.header, "the ImagePlan of a file must have a JPEG header"
        info_segments = plan.source.header.info_segments
        if (info := self._info_cache.get(info_segments)) is not None:
            return create_lazy_image(trace, trace.register_source(plan), dict(info))
        image = open_image()
        if len(self._info_cache) < _MAX_INFO_CACHE_ENTRIES:
            self._info_cache[info_segments] = dict(image.info)
        return image
