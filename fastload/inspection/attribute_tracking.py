"""Detects that a dataset has changed since its persistent workers started."""

import operator

from torch.utils.data import Dataset

from fastload.inspection.object_graph import ObjectsByPath, get_instance_attributes

# Maps an attribute's path to the repr of a number or string, or to objects that are compared by identity.
_AttributeSnapshot = dict[str, str | list[object]]


def _snapshot_attributes(objects_by_path: ObjectsByPath) -> _AttributeSnapshot:
    snapshot: _AttributeSnapshot = {}
    for index, (path, owner) in enumerate(objects_by_path.items()):
        if not index or isinstance(owner, Dataset) or type(owner).__module__.startswith("torchvision.trans"):
            for name, value in get_instance_attributes(owner).items():
                attribute_path = f"{path}.{name}".partition(".")[2]
                if isinstance(value, int | float | str):
                    snapshot[attribute_path] = repr(value)  # repr, because NaN != NaN
                elif type(value) in (list, tuple, dict):
                    snapshot[attribute_path] = list(value.values() if type(value) is dict else value)
                else:
                    snapshot[attribute_path] = [value]
    return snapshot


def _is_same_value(left: object, right: object) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(operator.is_, left, right))
    return left == right


class AttributeTracker:
    """Tracks the attributes of a dataset and of its nested datasets and transforms."""

    def __init__(self, objects_by_path: ObjectsByPath) -> None:
        self._initial_snapshot = _snapshot_attributes(objects_by_path)

    def find_changed_attribute(self, objects_by_path: ObjectsByPath) -> str | None:
        current, initial = _snapshot_attributes(objects_by_path), self._initial_snapshot
        return next(
            (
                name
                for name in [*current, *initial]
                if not _is_same_value(current.get(name), initial.get(name))
            ),
            None,
        )
