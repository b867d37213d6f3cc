"""Finds the byte ranges of a dataset's samples. A wrong result affects only performance, never data."""

import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fastload.inspection.dataset_wrappers import get_leaf_datasets, resolve_index
from fastload.inspection.object_graph import get_instance_attributes
from fastload.prefetch import path_inference
from fastload.prefetch.columns import (
    ByteRange,
    ByteRangeFinder,
    PathColumn,
    find_columns,
    get_length_or_zero,
    has_package_type,
    is_path_like,
)
from fastload.storage.datasets.image_folder import ImageFolder, RemoteImageLoader
from fastload.storage.datasets.packed import get_record_store
from fastload.storage.sources import local_files
from fastload.storage.sources.inflight_reads import SourceName
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.system import fallback

FileSizeGetter = Callable[[str], int]

_MAX_OVERLAP_BYTES = 64 << 10
_ARRAY_FILE_EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".npy", ".bin")


@dataclass
class _RemotePathColumn:
    rows: Any
    directory: RemoteDirectory

    def __call__(self, index: int) -> list[ByteRange]:
        path = self.rows[index][0]
        return [
            (
                SourceName.from_source(path, self.directory) if self.directory.contains_path(path) else path,
                0,
                None,
            )
        ]


@dataclass
class _StridedFileLayout:
    """The layout of one file that holds all the samples in order, at a constant stride."""

    path: str
    start_offset: int
    row_bytes: float
    overlap_bytes: int = 0  # the bytes by which a sliding window extends beyond its own row

    def __call__(self, index: int) -> list[ByteRange]:
        return [
            (
                self.path,
                self.start_offset + int(index * self.row_bytes),
                math.ceil(self.row_bytes) + self.overlap_bytes,
            )
        ]


def _infer_memmap_layout(array: "np.memmap[Any, Any]", sample_count: int) -> _StridedFileLayout:
    """Assumes that the samples are rows of `array`, or evenly spaced windows that end at its last row."""
    row_bytes, overlap_bytes = (
        row_count * array.strides[0] for row_count in divmod(len(array), sample_count)
    )
    return _StridedFileLayout(
        os.fsdecode(array.filename or ""), array.offset, row_bytes, min(overlap_bytes, _MAX_OVERLAP_BYTES)
    )


def _get_array_file_path(value: Any) -> str | None:
    if has_package_type(value, "h5py", "File", "Group", "Dataset"):
        return str(value.file.filename) if value else None
    is_array_file = is_path_like(value) and os.fsdecode(value).lower().endswith(_ARRAY_FILE_EXTENSIONS)
    return os.fsdecode(value) if is_array_file else None


def _get_declared_finder(dataset: Any) -> ByteRangeFinder | None:
    """Returns the byte range finder of `dataset` if its layout is known exactly, otherwise None."""
    folder_module = sys.modules.get("torchvision.datasets.folder")
    if hasattr(type(dataset), "byte_ranges") and dataset.byte_ranges is not None:
        return dataset.byte_ranges  # type: ignore[no-any-return]
    if folder_module and type(dataset) is folder_module.ImageFolder:
        return path_inference.PathTemplate.from_column(PathColumn(dataset.samples, 0))
    if isinstance(dataset, ImageFolder) and type(loader := vars(dataset).get("loader")) is RemoteImageLoader:
        return _RemotePathColumn(dataset.samples, loader.directory)
    return None


class _LayoutCandidates:
    """The layouts that a dataset's attributes suggest. Only `resolve_finders` performs I/O."""

    def __init__(self, dataset: Any, depth: int = 2) -> None:
        folder_module, store = sys.modules.get("torchvision.datasets.folder"), get_record_store(dataset)
        unindexed_file = None if store is None else store.get_unindexed_file_path()
        self._declared_finder = None if unindexed_file else _get_declared_finder(dataset)
        self.is_inferred = self._declared_finder is None
        self._sample_count = get_length_or_zero(dataset) if self.is_inferred else 0
        attribute_values = (
            {id(value): value for value in get_instance_attributes(dataset).values()}.values()
            if self._sample_count
            else ()
        )
        self._columns = [
            column for value in attribute_values for column in find_columns(value, self._sample_count)
        ]
        is_dataset_folder = isinstance(
            dataset, getattr(folder_module, "DatasetFolder", ImageFolder) | ImageFolder
        )
        if self._sample_count and is_dataset_folder and not self._columns:
            self._columns = [PathColumn(dataset.samples, 0)]  # a subclass that overrides `__len__`
        self._roots = ["", *(os.fsdecode(value) for value in attribute_values if is_path_like(value))]
        memmaps = [
            array for array in attribute_values if type(array) is np.memmap and array.filename and array.ndim
        ]
        row_arrays = [array for array in memmaps if len(array) == self._sample_count]
        window_arrays = (
            [] if self._columns else [array for array in memmaps if len(array) > self._sample_count]
        )
        self._memmap_layouts = [
            _infer_memmap_layout(array, self._sample_count) for array in row_arrays or window_arrays
        ]
        self._array_files = sorted(
            set(filter(None, [unindexed_file, *map(_get_array_file_path, attribute_values)]))
        )
        inner_datasets = [
            value
            for value in attribute_values
            if isinstance(value, Dataset) and get_length_or_zero(value) == self._sample_count
        ]
        self._inner_locators = [
            inner
            for inner_dataset in inner_datasets
            if depth and (inner := SampleLocator(inner_dataset, depth - 1)).has_candidates
        ]

    def __bool__(self) -> bool:
        return bool(
            self._declared_finder
            or self._columns
            or self._memmap_layouts
            or self._array_files
            or self._inner_locators
        )

    def resolve_finders(
        self, has_locality: bool, get_budget_bytes: Callable[[], int] | None, get_file_size: FileSizeGetter
    ) -> list[ByteRangeFinder]:
        if self._declared_finder:
            return [self._declared_finder]
        finders: list[ByteRangeFinder] = [*self._memmap_layouts]
        finders += filter(
            None,
            (path_inference.guess_template(column, self._roots, get_file_size) for column in self._columns),
        )
        finders += [
            inner
            for inner in self._inner_locators
            if inner.search_attributes(has_locality, get_budget_bytes, get_file_size)
        ]
        if not finders:
            for path in self._array_files:
                # The stride is an estimate, useful only for long runs of samples or for reading the whole
                # file.
                if (size := get_file_size(path)) and (
                    has_locality or (get_budget_bytes and size <= get_budget_bytes())
                ):
                    finders.append(_StridedFileLayout(path, 0, size / self._sample_count))
        return finders


class SampleLocator:
    """Maps a sample index to its byte ranges.

    It returns no ranges until `search_attributes` or `infer_from_examples` has succeeded.
    """

    def __init__(self, dataset: object, depth: int = 2) -> None:
        self._dataset, self._depth = dataset, depth
        self._finders: dict[int, Sequence[ByteRangeFinder]] = {}  # by the id of a leaf dataset
        self.is_inferred = False

    def __call__(self, index: int) -> list[ByteRange]:
        leaf, position = resolve_index(self._dataset, index)
        return [
            byte_range for finder in self._finders.get(id(leaf), ()) for byte_range in finder(int(position))
        ]

    @functools.cached_property
    def _candidates(self) -> dict[int, _LayoutCandidates]:
        leaves = get_leaf_datasets(self._dataset)
        return {
            id(leaf): candidates for leaf in leaves if (candidates := _LayoutCandidates(leaf, self._depth))
        }

    @property
    def has_candidates(self) -> bool:
        """Whether any attribute of the dataset may refer to a file. It performs no I/O."""
        return bool(self._candidates)

    def search_attributes(
        self,
        has_locality: bool,
        get_budget_bytes: Callable[[], int] | None = None,
        get_file_size: FileSizeGetter | None = None,
    ) -> bool:
        """Infers the layout from the dataset's attributes, and returns whether any is known.

        `has_locality` means that samples with adjacent indices are read together.
        """
        for key, candidates in self._candidates.items():
            if finders := candidates.resolve_finders(
                has_locality, get_budget_bytes, get_file_size or local_files.get_file_size
            ):
                self._finders[key] = finders
                self.is_inferred |= candidates.is_inferred
        return bool(self._finders)

    def infer_from_examples(self, examples: path_inference.PathsByIndex) -> bool:
        """Infers the layout from the paths in `examples`, and returns whether they fit a template."""
        finders = path_inference.infer_finders(self._dataset, examples)
        self._finders.update(finders)
        self.is_inferred |= bool(finders)
        return bool(finders)


def find_sample_paths(dataset: object, index: Any) -> list[str]:
    """Returns the paths of the files that sample `index` of `dataset` is inferred to read."""
    with fallback.suppress_and_log("finding a sample's files"):  # `index` may have any type
        if (locator := SampleLocator(dataset)).search_attributes(has_locality=True):
            return [os.fsdecode(path) for path, _, _ in locator(index)]
    return []
