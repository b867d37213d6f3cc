"""The state that a sampler or iterable dataset keeps outside `state_dict`: RNGs and epoch counters."""

import re
from typing import Any

from fastload.inspection.generators import find_dataset_generators, get_state, set_state
from fastload.inspection.object_graph import ObjectsByPath, get_instance_attributes, traverse_object_graph

_EPOCH_ATTRIBUTE_PATTERN = re.compile(r"_*(cur_|current_)?epoch")

EpochCounters = dict[tuple[str, str], int]  # keyed by object path and attribute name


class ImplicitState:
    """Gets and sets the implicit state of `iterable`, except in objects reachable from `excluded_root`."""

    def __init__(self, iterable: object, excluded_root: object = None) -> None:
        excluded_ids = set(map(id, traverse_object_graph(excluded_root).values())) - {id(iterable)}
        self.objects_by_path: ObjectsByPath = {
            path: value
            for path, value in traverse_object_graph(iterable).items()
            if id(value) not in excluded_ids
        }
        self.generators = find_dataset_generators(self.objects_by_path)

    def get_epoch_counters(self) -> EpochCounters:
        return {
            (path, name): value
            for path, owner in self.objects_by_path.items()
            for name, value in get_instance_attributes(owner).items()
            if type(value) is int and _EPOCH_ATTRIBUTE_PATTERN.fullmatch(str(name))
        }

    def get_state(self) -> tuple[EpochCounters, dict[str, Any]]:
        return self.get_epoch_counters(), {
            path: get_state(generator) for path, generator in self.generators.items()
        }

    def set_state(self, epoch_counters: EpochCounters, generator_states: dict[str, Any]) -> None:
        for path, name in epoch_counters.keys() & self.get_epoch_counters().keys():
            object.__setattr__(self.objects_by_path[path], name, epoch_counters[path, name])
        for path in generator_states.keys() & self.generators.keys():
            set_state(self.generators[path], generator_states[path])

    def advance_epoch_counters(self, epoch_counters: EpochCounters) -> None:
        """Raises each counter to its value in `epoch_counters`, which `set_epoch` set for the next epoch."""
        for (path, name), current_epoch in self.get_epoch_counters().items():
            if current_epoch < (target_epoch := epoch_counters.get((path, name), current_epoch)):
                if set_epoch := getattr(self.objects_by_path[path], "set_epoch", None):
                    set_epoch(target_epoch)
                else:
                    setattr(self.objects_by_path[path], name, target_epoch)
