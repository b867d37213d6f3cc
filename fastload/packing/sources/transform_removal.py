"""Removes the transforms from an ImageFolder with custom code, and warns about any that remain."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

from PIL import Image

from fastload.inspection.object_graph import get_instance_attributes
from fastload.packing.record_encoder import extract_label
from fastload.system import fallback

TRANSFORM_ATTRIBUTES = ("transform", "target_transform")
_TRANSFORM_NAME_PATTERN = re.compile(r"transform|aug|preprocess|tfm", re.IGNORECASE)
_PROBE_COUNT = 16


class _RecordingIdentityTransform:
    """An identity transform that records its calls. Accepts keyword arguments too, for Albumentations."""

    def __init__(self) -> None:
        self.call_count = 0
        self.last_arguments: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.call_count += 1
        self.last_arguments = [*args, *kwargs.values()]
        if not args:
            return kwargs
        return args[0] if len(args) == 1 else args


def _is_standard_transform(value: object) -> bool:
    """Returns whether `value` is torchvision's wrapper of `transform` and `target_transform`."""
    return type(value).__name__ == "StandardTransform"


def _copy_with_transforms(owner: Any, transforms: dict[str, Any]) -> Any:
    clone = copy.copy(owner)
    vars(clone).update(transforms)
    if _is_standard_transform(standard_transform := vars(owner).get("transforms")):
        vars(clone)["transforms"] = _copy_with_transforms(standard_transform, transforms)
    return clone


def _read_first_labeled_sample(
    dataset: Any, indices: list[int], identity_transforms: Iterable[_RecordingIdentityTransform] = ()
) -> Any:
    """Probes a few of `indices`, and returns the first readable sample if it has a label, else None."""
    for index in indices[:: max(1, len(indices) // _PROBE_COUNT)]:
        for identity in identity_transforms:
            identity.call_count = 0
        with fallback.suppress_and_log("reading a sample without its transforms"):
            sample = dataset[index]
            return None if extract_label(sample, is_image_folder=True) is None else sample
    return None


def remove_transforms(
    image_folder: Any, transform_names: tuple[str, ...], indices: list[int]
) -> tuple[Any, tuple[str, ...]] | None:
    """Returns a copy of `image_folder` without `transform_names`, and the names that are verifiably removed.

    Returns None if no such copy produces labeled samples.
    """
    identities = {name: _RecordingIdentityTransform() for name in transform_names}
    with_none, with_identity = (
        _copy_with_transforms(image_folder, dict.fromkeys(transform_names)),
        _copy_with_transforms(image_folder, identities),
    )
    none_sample = _read_first_labeled_sample(with_none, indices)
    identity_sample = (
        _read_first_labeled_sample(with_identity, indices, identities.values()) if transform_names else None
    )
    # A transform that is never called is unused, or is accessed indirectly through a property or a closure.
    removed = tuple(name for name in transform_names if identities[name].call_count)
    if none_sample and isinstance(none_sample[0], Image.Image):
        return with_none, removed
    # A transform that is called unconditionally can be removed only if its result is returned unmodified.
    if identity_sample and all(
        identity.call_count == 1
        and any(
            argument is identity_sample[TRANSFORM_ATTRIBUTES.index(name)]
            for argument in identity.last_arguments
        )
        for name, identity in identities.items()
        if name in removed
    ):
        return with_identity, removed
    return (with_none, removed) if none_sample else None


def warn_remaining_transforms(image_folders: list[Any], removed_transforms: tuple[str, ...]) -> None:
    """Warns about transforms that may run during packing, since a reader could apply them a second time."""
    remaining = {
        f"{type(dataset).__name__}.{name}"
        for dataset in image_folders
        for name in (
            *TRANSFORM_ATTRIBUTES,
            *filter(_TRANSFORM_NAME_PATTERN.search, get_instance_attributes(dataset)),
        )
        if name not in removed_transforms
        and callable(value := getattr(dataset, name, None))
        and not _is_standard_transform(value)
    }
    if remaining:
        warnings.warn(
            f"Cannot remove the transform in {', '.join(sorted(remaining))}. The pack stores the samples "
            "as the dataset returns them, so if the dataset applies this transform, do not apply it again.",
            stacklevel=2,
        )
