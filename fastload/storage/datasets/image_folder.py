"""An ImageFolder with a compact sample list and cached directory listings."""

import io
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from fastload.storage.datasets.sample_list import CompactSampleList
from fastload.storage.sources.listing import (
    DirectoryTree,
    is_hidden_entry,
    list_local_directory,
    list_local_tree,
)
from fastload.storage.sources.remote_directory import RemoteDirectory
from fastload.storage.sources.urls import StorageUrl, resolve_location
from fastload.system.exception_notes import add_error_context

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def load_rgb_image(path: Any) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


class RemoteImageLoader:
    """Loads an ImageFolder's images from a URL. A custom `loader` receives the path of a local copy."""

    def __init__(self, directory: RemoteDirectory, loader: Callable[[str], Any]) -> None:
        self.directory, self.loader = directory, loader

    def __call__(self, path: Any) -> Any:
        if not self.directory.contains_path(path):
            return self.loader(path)
        if self.loader is not load_rgb_image:
            return self.directory.call_with_local_copy(path, self.loader)
        data = self.directory.read(path)
        try:
            return load_rgb_image(io.BytesIO(data))
        except Exception as error:
            add_error_context(error, f"decoding {path}")
            raise


def _list_subdirectories(directory: Any) -> list[str]:
    if isinstance(directory, DirectoryTree):
        return directory.list_directory("").directories
    return list_local_directory(os.path.expanduser(directory)).directories


def _find_class_name(directory: str, class_to_idx: dict[str, int]) -> str:
    while directory not in class_to_idx:
        directory = os.path.dirname(directory)
    return directory


class ImageFolder(Dataset[tuple[Any, Any]]):
    """A replacement for torchvision's ImageFolder that opens faster and uses less memory in workers.

        dataset = ImageFolder("imagenet/train", transform)

    It skips `._*` files, hidden directories and `__MACOSX`, with a warning.

    Args:
        root: A directory with one subdirectory per class, or its URL, such as "s3://bucket/train".
        transform: Applied to each image.
        target_transform: Applied to each label.
        loader: Loads an image from its path. The default returns an RGB Pillow image.
        is_valid_file: Selects the files by path. By default they are selected by extension.
        allow_empty: Whether a class may have no files.
        storage_options: Passed to fsspec if `root` is a URL.

    Raises:
        FileNotFoundError: If `root` has no class directory, or a class is empty and `allow_empty` is False.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] = load_rgb_image,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        location = resolve_location(root, storage_options)
        directory: Any = root if not isinstance(root, str) and location == str(root) else location
        self.root = str(location) if isinstance(location, StorageUrl) else directory
        if isinstance(location, StorageUrl):
            directory = RemoteDirectory(location)
            loader = RemoteImageLoader(directory, loader)
        self.transform = transform
        self.target_transform = target_transform
        self.loader = loader
        self.extensions = None if is_valid_file else IMAGE_EXTENSIONS
        self.classes, self.class_to_idx = self.find_classes(directory)
        self.samples: Any = self.make_dataset(
            directory, self.class_to_idx, self.extensions, is_valid_file, allow_empty=allow_empty
        )
        self.imgs = self.samples
        is_compact = type(self.samples) is CompactSampleList and self.samples.is_compact
        self.targets = self.samples.get_labels() if is_compact else [row[1] for row in self.samples]

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        classes = [name for name in _list_subdirectories(directory) if not is_hidden_entry(name, True)]
        if not classes:
            raise FileNotFoundError(f"Couldn't find any class folder in {directory}.")
        return classes, {name: label for label, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Any,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> Any:
        subdirectories = set(_list_subdirectories(directory))
        if isinstance(directory, DirectoryTree):
            root, prefix = str(directory), directory.prefix
            top_directories = [name for name in sorted(class_to_idx) if name.split("/")[0] in subdirectories]
            tree = directory.list_tree(top_directories)
        else:
            root = os.path.expanduser(directory)
            prefix = os.path.join(root, "")
            top_directories = [
                name
                for name in sorted(class_to_idx)
                if name in subdirectories or os.path.isdir(prefix + name)
            ]
            tree = list_local_tree(root, top_directories)
        skipped = sorted(name for name in subdirectories - class_to_idx.keys() if is_hidden_entry(name, True))
        names: list[str] = []
        labels: list[int] = []
        empty_classes = set(class_to_idx)
        for class_name, subdirectory in sorted(
            (_find_class_name(subdirectory, class_to_idx), subdirectory) for subdirectory in tree
        ):
            name_prefix, listing = os.path.join(subdirectory, ""), tree[subdirectory]
            skipped += [name_prefix + name for name in listing.directories if is_hidden_entry(name, True)]
            skipped += [name_prefix + name for name in listing.files if is_hidden_entry(name, False)]
            file_names = [name_prefix + name for name in listing.files if not is_hidden_entry(name, False)]
            if is_valid_file:
                file_names = [name for name in file_names if is_valid_file(prefix + name)]
            else:
                file_names = [
                    name for name in file_names if name.lower().endswith(extensions or IMAGE_EXTENSIONS)
                ]
            names += file_names
            labels += [class_to_idx[class_name]] * len(file_names)
            if file_names:
                empty_classes.discard(class_name)
        if skipped:
            message = f"Skipped {len(skipped)} hidden files or directories in {root}, such as {skipped[0]!r}."
            warnings.warn(message, stacklevel=3)
        if empty_classes and not allow_empty:
            hint = f" Supported extensions are: {', '.join(extensions)}" if extensions else ""
            class_names = ", ".join(sorted(empty_classes))
            raise FileNotFoundError(f"Found no valid file for the classes {class_names}.{hint}")
        if all(type(label) is int for label in class_to_idx.values()):
            return CompactSampleList.from_columns(prefix, names, labels)
        return [(prefix + name, label) for name, label in zip(names, labels, strict=True)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        # Subclasses may redefine `transforms`, so it is not looked up on `self`.
        return ImageFolder.transforms(self, self.loader(path), target)

    def transforms(self, image: Any, target: Any) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.root)!r}, {len(self)} samples, transform={self.transform})"
