"""Detects use of a dataset's own generator, which yields the same random numbers in every worker."""

from fastload.fetch.config import FetchConfig
from fastload.fetch_context import FetchContext
from fastload.inspection.generators import (
    create_reseed_detector,
    find_dataset_generators,
    serialize_generator_state,
)
from fastload.inspection.object_graph import traverse_object_graph

_CHECKED_BATCH_COUNT = 16


class RngReuseChecker:
    """Monitors the generators that still have the main process's state after `worker_init_fn`."""

    def __init__(self, config: FetchConfig, context: FetchContext) -> None:
        self._context, self._initial_states = context, config.generator_states
        self._remaining_batch_count = _CHECKED_BATCH_COUNT
        self._unseeded_generators = {
            path: (generator, create_reseed_detector(generator))
            for path, generator in find_dataset_generators(traverse_object_graph(config.dataset)).items()
            if serialize_generator_state(generator) == self._initial_states.get(path)
        }

    @classmethod
    def from_config(cls, config: FetchConfig, context: FetchContext) -> "RngReuseChecker | None":
        return cls(config, context) if config.generator_states else None

    def check_generators(self) -> None:
        """Counts each generator whose state has advanced. Unused and reseeded generators are harmless."""
        self._remaining_batch_count -= 1
        for path, (generator, is_reseeded) in (
            list(self._unseeded_generators.items()) if self._remaining_batch_count >= 0 else ()
        ):
            if serialize_generator_state(generator) != self._initial_states[path]:
                if not is_reseeded():
                    self._context.counters.own_generators[path] += 1
                del self._unseeded_generators[path]
