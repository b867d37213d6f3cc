"""Converts a dataset to a pack source: image files for an ImageFolder, and samples for any other dataset."""

import contextlib
import operator
import os
import sys
from typing import Any

from torch.utils.data import Subset

from fastload.fetch.strategies.builtin_datasets import is_builtin_image_folder
from fastload.inspection.dataset_wrappers import get_leaf_datasets, resolve_index
from fastload.packing.image_files import LabeledImageFiles
from fastload.packing.sample_records import PackSampleSource, create_sample_source, is_map_style
from fastload.packing.sources.transform_removal import (
    TRANSFORM_ATTRIBUTES,
    remove_transforms,
    warn_remaining_transforms,
)
from fastload.storage.datasets.image_folder import RemoteImageLoader
from fastload.storage.datasets.packed import StoredImageDataset


def _find_sample_index(image_folder: Any) -> Any:
    """Returns the object with `root`, `samples` and `class_to_idx`: the dataset, or a timm `reader`."""
    for candidate in (image_folder, getattr(image_folder, "reader", None)):
        if all(hasattr(candidate, name) for name in ("root", "samples", "class_to_idx")):
            return candidate
    return None


def _uses_default_image_loader(image_folder: Any) -> bool:
    timm = sys.modules.get("timm.data.dataset")
    if (
        timm
        and type(image_folder) is timm.ImageDataset
        and type(image_folder.reader).__name__ == "ReaderImageFolder"
    ):
        has_extras = image_folder.load_bytes or getattr(image_folder, "additional_features", None)
        return image_folder.input_img_mode == "RGB" and not has_extras
    return is_builtin_image_folder(image_folder)


def _list_image_files(image_folder: Any, sample_index: Any, indices: list[int]) -> LabeledImageFiles | None:
    """Lists the files at `indices`. Returns None if `samples` does not contain (path, int) pairs."""
    loader = getattr(image_folder, "loader", None)
    tree = loader.directory if isinstance(loader, RemoteImageLoader) else None
    removed_transforms = tuple(
        name for name in TRANSFORM_ATTRIBUTES if getattr(image_folder, name, None) is not None
    )
    with contextlib.suppress(TypeError, ValueError):
        rows = [sample_index.samples[index] for index in indices]
        root = str(sample_index.root) if tree else os.path.abspath(os.path.expanduser(sample_index.root))
        base_directory = root if isinstance(image_folder, StoredImageDataset) else ""
        paths = [path if tree else os.path.abspath(os.path.join(base_directory, path)) for path, _ in rows]
        labels = [operator.index(label) for _, label in rows]
        return LabeledImageFiles(
            paths, labels, _get_class_to_idx(sample_index) or {}, root, tree, removed_transforms
        )
    return None


def read_dataset_source(dataset: Any) -> LabeledImageFiles | PackSampleSource:
    """Reads `dataset` without an ImageFolder's transforms, which are passed to the packed dataset instead."""
    first_leaf, *other_leaves = get_leaf_datasets(dataset)
    sample_index = None if other_leaves or not is_map_style(first_leaf) else _find_sample_index(first_leaf)
    if sample_index is not None and len(first_leaf) == len(sample_index.samples) and len(dataset):
        indices = [operator.index(resolve_index(dataset, index)[1]) for index in range(len(dataset))]
        if files := _list_image_files(first_leaf, sample_index, indices):
            if _uses_default_image_loader(first_leaf):
                return files
            # A custom loader or __getitem__ must run, so the files cannot be copied directly.
            if result := remove_transforms(first_leaf, files.removed_transforms, indices):
                untransformed, removed_transforms = result
                warn_remaining_transforms([first_leaf], removed_transforms)
                return PackSampleSource(
                    Subset(untransformed, indices),
                    (),
                    files.get_relative_names(),
                    files.class_to_idx,
                    removed_transforms,
                )
    warn_remaining_transforms(
        [leaf for leaf in (first_leaf, *other_leaves) if _find_sample_index(leaf) is not None], ()
    )
    classes = _get_class_to_idx(first_leaf)
    has_same_classes = all(_get_class_to_idx(leaf) == classes for leaf in other_leaves)
    return create_sample_source(dataset)._replace(class_to_idx=classes if has_same_classes else None)


def _get_class_to_idx(dataset: Any) -> dict[str, int] | None:
    with contextlib.suppress(AttributeError, TypeError):
        return {str(name): operator.index(label) for name, label in dataset.class_to_idx.items()}
    return None
