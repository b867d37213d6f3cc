"""The per-rank state of an iterable dataset or a custom sampler, which is restored by replay.

A rank's state is stored under a single key that contains the rank. torch.distributed.checkpoint keeps only
one value of a key that all ranks share, and loads by the keys of a new loader's state, which cannot
anticipate the keys of a user's state.
"""

import abc
import base64
from collections.abc import Mapping
from typing import Any

from torch import distributed

from fastload.checkpoint.base import (
    AnyDataLoader,
    BaseCheckpointer,
    get_inner_sampler,
    get_rank_and_world_size,
)
from fastload.checkpoint.state import (
    STATE_VERSION,
    ReplayState,
    ResumePosition,
    create_mismatch_error,
    get_integer_fields,
)
from fastload.fetch_context import IteratorCheckpoint, IteratorSnapshot
from fastload.samplers.cloning import generate_seed
from fastload.samplers.replay.serialization import deserialize_state, serialize_state
from fastload.system.compat import lightning


class ReplayCheckpointer(BaseCheckpointer):
    """Stores the checkpoints of ReplayCursors. Resuming mid-epoch requires the same `get_settings`."""

    load_count = 0  # the number of states loaded so far

    @abc.abstractmethod
    def get_settings(self, loader: AnyDataLoader) -> dict[str, int]:
        """Returns the settings of `loader` that the checkpoints depend on."""

    def create_initial_seed(self, loader: AnyDataLoader) -> int:
        # As in torch, identically seeded ranks get the same random numbers: they may be sharding one shuffle.
        return generate_seed(loader.generator)

    def save_state(self, loader: AnyDataLoader, position: ResumePosition) -> dict[str, Any]:
        (rank, world_size), replay_state = get_loader_rank_and_world_size(loader), position.replay_state
        rank_state = {
            **{name: getattr(position, name) for name in ("seed", "epoch", "batch")},
            **replay_state._asdict(),
            "marks": [checkpoint and _encode_checkpoint(checkpoint) for checkpoint in replay_state.marks],
            "passes": list(map(_encode_checkpoint, replay_state.passes)),
            "shape": self.get_settings(loader),
        }
        encoded_states = {rank: base64.b64encode(serialize_state(rank_state)).decode()}
        # Lightning calls `state_dict` on every rank, but saves the result of only one.
        if world_size > 1 and get_rank_and_world_size() and lightning.is_saving_checkpoint():
            gathered_states = [""] * world_size
            distributed.all_gather_object(gathered_states, encoded_states[rank])
            encoded_states = dict(enumerate(gathered_states))
        shared_state = {
            "epoch": position.epoch,
            "batch": position.batch,
            "ranks": world_size,
            "version": STATE_VERSION,
        }
        return shared_state | {
            f"rank{state_rank}": encoded_state for state_rank, encoded_state in encoded_states.items()
        }

    def load_state(
        self, loader: AnyDataLoader, state: Mapping[str, Any], current_position: ResumePosition
    ) -> ResumePosition:
        epoch, batch, saved_world_size = get_integer_fields(state, "epoch", "batch", "ranks")
        rank, world_size = get_loader_rank_and_world_size(loader)
        is_indexed_state = "seed" in state  # only IndexedCheckpointer writes this key
        if saved_world_size == world_size and not is_indexed_state:
            position = self._load_rank_position(loader, state, rank)
        elif batch or state.get("stints"):
            raise create_mismatch_error(
                "order" if saved_world_size == world_size else "ranks", saved_world_size, world_size
            )
        else:  # between epochs, any loader can start the next epoch
            position = ResumePosition(current_position.seed, epoch, is_loaded=True)
        self.load_count += 1
        loader._iterator = None  # persistent workers do not have the loaded state
        return position

    def _load_rank_position(
        self, loader: AnyDataLoader, state: Mapping[str, Any], rank: int
    ) -> ResumePosition:
        if f"rank{rank}" not in state:
            raise ValueError(
                f"The state has no key 'rank{rank}'. With an iterable dataset or a custom sampler, each rank "
                "must save its own state_dict(). Load this rank's state, or all states merged into one dict."
            )
        try:
            rank_state = deserialize_state(base64.b64decode(state[f"rank{rank}"], validate=True))
            checkpoints = tuple(
                checkpoint and _decode_checkpoint(checkpoint) for checkpoint in rank_state["marks"]
            )
            replay_state = ReplayState(
                checkpoints,
                rank_state["next_worker"],
                rank_state["dataset_epoch"],
                tuple(map(_decode_checkpoint, rank_state["passes"])),
            )
            position = ResumePosition(
                rank_state["seed"],
                rank_state["epoch"],
                rank_state["batch"],
                replay_state=replay_state,
                is_loaded=True,
            )
            saved_settings = dict(rank_state["shape"])
        except Exception as error:
            raise ValueError(f"The state of rank {rank} is corrupt: {error!r}") from error
        for name, value in self.get_settings(loader).items():
            if saved_settings.get(name) != value:
                if position.is_mid_epoch:
                    raise create_mismatch_error(name, saved_settings.get(name), value)
                position.replay_state = self.adapt_replay_state(replay_state, saved_settings, loader)
        return position

    def adapt_replay_state(
        self, replay_state: ReplayState, saved_settings: Mapping[str, int], loader: AnyDataLoader
    ) -> ReplayState:
        """Returns the part of a between-epochs `replay_state` that is valid under changed settings."""
        return ReplayState()


def get_loader_rank_and_world_size(loader: AnyDataLoader) -> tuple[int, int]:
    """Returns `(rank, world_size)` from the process group, else from the sampler, else `(0, 1)`."""
    sampler = get_inner_sampler(loader)
    rank, world_size = getattr(sampler, "rank", 0), getattr(sampler, "num_replicas", 1)
    return get_rank_and_world_size() or (
        (rank, world_size) if type(rank) is type(world_size) is int else (0, 1)
    )


def _encode_checkpoint(checkpoint: IteratorCheckpoint) -> tuple[Any, ...]:
    epoch, initial_snapshot, *other_fields, recent_snapshot = checkpoint
    return epoch, tuple(initial_snapshot), *other_fields, recent_snapshot and tuple(recent_snapshot)


def _decode_checkpoint(encoded: tuple[Any, ...]) -> IteratorCheckpoint:
    epoch, initial_snapshot, *other_fields, recent_snapshot = encoded
    return IteratorCheckpoint._make(
        [
            epoch,
            IteratorSnapshot(*initial_snapshot),
            *other_fields,
            recent_snapshot and IteratorSnapshot(*recent_snapshot),
        ]
    )
