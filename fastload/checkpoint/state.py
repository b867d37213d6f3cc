"""The position of a resumable run, and its encoding as a state dict.

For a known sampler type, every value is an int64 and the set of keys is fixed: scripts broadcast the values
as a tensor, and torch.distributed.checkpoint loads by the keys of a new loader's state. Only `migrate_state`
handles the formats of earlier releases.
"""

import dataclasses
import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastload.checkpoint.reshard import EpochSegment, ShuffleSpec, ShuffleType, to_int64
from fastload.fetch_context import IteratorCheckpoint

STATE_VERSION = 2
_SHUFFLE_KEYS = ("shuffle_kind", "shuffle_seed", "block_size", "window", "drop_last")
_NO_SHUFFLE = ShuffleSpec(shuffle_type=-1)
_SEGMENT_FIELD_BITS, _SEGMENT_FIELD_OFFSETS = (16, 20, 27), (0, 16, 36)  # for the fields of an EpochSegment
_SEGMENTS_VALUE_BITS, _SHUFFLE_TYPE_OVERFLOW_BITS = 63, 61


class EpochShape(NamedTuple):
    """The loader settings that a batch count depends on. The field names are state keys."""

    samples: int
    batches: int  # per rank, in the current segment
    batch_size: int  # 0 if the loader does not form its batches itself
    ranks: int
    order: int  # from `compute_order_key`


class ReplayState(NamedTuple):
    """The recorded progress of an iterable dataset or a custom sampler. Field names are state keys."""

    # The checkpoint of each worker, or of the sampler, after the last delivered batch.
    marks: tuple[IteratorCheckpoint | None, ...] = ()
    next_worker: int = 0
    dataset_epoch: int | None = None  # the last argument of an iterable dataset's `set_epoch`
    # The epochs that must be replayed to restore the state of the sampler or dataset.
    passes: tuple[IteratorCheckpoint, ...] = ()


@dataclasses.dataclass
class ResumePosition:
    """A run's current epoch, and its progress within that epoch."""

    seed: int
    epoch: int = 0
    batch: int = 0  # batches delivered in the current segment
    shuffle: ShuffleSpec | None = None  # None before the epoch has begun, or if the loaded state lacks it
    # Earlier segments of this epoch, with other world sizes or batch sizes.
    segments: tuple[EpochSegment, ...] = ()
    remaining_indices: list[Any] | None = None  # this rank's indices after `segments`
    contents_digest: int | None = None  # of the arrays that this epoch's order depends on, if any
    replay_state: ReplayState = dataclasses.field(default_factory=ReplayState)
    is_loaded: bool = False  # if True, the next iterator resumes here instead of starting a new epoch

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.batch or self.segments)

    def end_epoch(self) -> None:
        self.epoch, self.batch, self.segments = self.epoch + 1, 0, ()
        self.shuffle = self.remaining_indices = self.contents_digest = None


def _encode_segments(segments: tuple[EpochSegment, ...]) -> tuple[int, int]:
    """Returns the value of the state key `stints`, and the high bits that do not fit in an int64.

    A single segment uses fixed-width fields. Otherwise the value is negative, and each number is stored as
    one hex digit per octal digit, with 8 added to its first digit.
    """
    numbers = [number for segment in segments for number in segment]
    if len(segments) < 2 and not any(map(operator.rshift, numbers, _SEGMENT_FIELD_BITS)):
        return sum(map(operator.lshift, numbers, _SEGMENT_FIELD_OFFSETS)), 0
    digits = "".join(f"{int(octal[0]) + 8:x}{octal[1:]}" for octal in map("{:o}".format, numbers))
    overflow_bits, low_bits = divmod(int(digits, 16), 1 << _SEGMENTS_VALUE_BITS)
    return ~low_bits, overflow_bits


def _decode_fixed_width_segment(bits: int) -> EpochSegment:
    """Decodes the segment in the lowest `_SEGMENTS_VALUE_BITS` bits of `bits`."""
    fields = zip(_SEGMENT_FIELD_OFFSETS, _SEGMENT_FIELD_BITS, strict=True)
    return EpochSegment(*((bits >> offset) % (1 << width) for offset, width in fields))


def _decode_segments(encoded_segments: int, overflow_bits: int) -> tuple[EpochSegment, ...]:
    if encoded_segments >= 0:
        return (_decode_fixed_width_segment(encoded_segments),) if encoded_segments else ()
    encoded_numbers = re.findall(
        "([89a-f])([0-7]*)", f"{overflow_bits << _SEGMENTS_VALUE_BITS | ~encoded_segments:x}"
    )
    numbers = [
        int(f"{int(first_digit, 16) - 8}{other_digits}", 8) for first_digit, other_digits in encoded_numbers
    ]
    # Pad a corrupt value with zeros, which fail validation.
    numbers += [0] * (-len(numbers) % 3 if numbers else 3)
    return tuple(EpochSegment(*numbers[start : start + 3]) for start in range(0, len(numbers), 3))


def compute_order_key(settings_hash: int, contents_digest: int | None) -> int:
    """Returns the `order` value: `settings_hash`, or a negative number with bits of both arguments."""
    return (
        settings_hash
        if contents_digest is None
        else ~(settings_hash >> 32 << 32 | contents_digest & 0xFFFFFFFF)
    )


def has_matching_settings(order_key: int, settings_hash: int) -> bool:
    return order_key == settings_hash if order_key >= 0 else ~order_key >> 32 == settings_hash >> 32


def has_matching_contents(order_key: int, contents_digest: int | None) -> bool:
    """Returns whether `contents_digest` matches `order_key`, or True if the key contains no digest."""
    return order_key >= 0 or (
        contents_digest is not None and ~order_key & 0xFFFFFFFF == contents_digest & 0xFFFFFFFF
    )


def _encode_shuffle_and_segments(shuffle: ShuffleSpec, segments: tuple[EpochSegment, ...]) -> dict[str, int]:
    """Returns the state's entries for `_SHUFFLE_KEYS` and `stints`."""
    encoded_segments, overflow_bits = _encode_segments(segments)
    # The set of keys is fixed, so the overflow goes in the unused bits of `shuffle_type` and `drop_last`.
    high, low = divmod(overflow_bits, 1 << _SHUFFLE_TYPE_OVERFLOW_BITS)
    shuffle = shuffle._replace(
        shuffle_type=shuffle.shuffle_type + 4 * low, drop_last=shuffle.drop_last + 2 * high
    )
    return dict(zip(_SHUFFLE_KEYS, map(int, shuffle), strict=True), stints=encoded_segments)


def encode_state(position: ResumePosition, shape: EpochShape) -> dict[str, int]:
    shuffle = position.shuffle if position.shuffle and position.is_mid_epoch else _NO_SHUFFLE
    return {
        **{name: getattr(position, name) for name in ("seed", "epoch", "batch")},
        **shape._asdict(),
        **_encode_shuffle_and_segments(shuffle, position.segments),
        "version": STATE_VERSION,
    }


def get_integer_fields(state: Any, *names: str) -> list[Any]:
    if not isinstance(state, Mapping) or any(type(state.get(name)) is not int for name in names):
        raise ValueError(
            "state must come from the state_dict() of a ResumableDataLoader with the same type of dataset "
            f"and sampler, and have the integer entries {list(names)}, but got {repr(state)[:500]}"
        )
    return [state[name] for name in names]


def migrate_state(state: Any) -> Mapping[str, Any]:
    """Converts a `state` that any release saved to the current format, without modifying the argument.

    Version 1 has no `version` key, and records neither the shuffle nor earlier segments of the epoch. The
    first release of version 2 stored the shuffle's seed unsigned, and any number of fixed-width segments in
    `stints`.

    Raises:
        ValueError: `state` is not the state of a ResumableDataLoader, or its version is not supported.
    """
    (version,) = (
        get_integer_fields(state, "version") if isinstance(state, Mapping) and "version" in state else (1,)
    )
    if not 1 <= version <= STATE_VERSION:
        raise ValueError(
            f"The state has version {version}, and this fastload reads versions 1 to {STATE_VERSION}. "
            "Upgrade fastload to load the state of a newer release."
        )
    if version == 1:
        get_integer_fields(state, "seed", "epoch", "batch", *EpochShape._fields)  # raises if one is missing
        return {**state, **_encode_shuffle_and_segments(_NO_SHUFFLE, ()), "version": STATE_VERSION}
    if type(encoded_segments := state.get("stints")) is int and encoded_segments >= 0:
        shuffle = ShuffleSpec(*get_integer_fields(state, *_SHUFFLE_KEYS))
        offsets = range(0, encoded_segments.bit_length(), _SEGMENTS_VALUE_BITS)
        segments = tuple(_decode_fixed_width_segment(encoded_segments >> offset) for offset in offsets)
        return {
            **state,
            **_encode_shuffle_and_segments(shuffle._replace(seed=to_int64(shuffle.seed)), segments),
        }
    return dict(state)


def create_mismatch_error(name: str, saved_value: object, current_value: object) -> ValueError:
    detail = "" if name == "order" else f": it was {saved_value} in the saved run, and is now {current_value}"
    return ValueError(f"This loader cannot resume in mid-epoch, since its {name!r} differs{detail}")


def decode_state(state: Any) -> tuple[ResumePosition, EpochShape]:
    seed, epoch, batch, encoded_segments = get_integer_fields(state, "seed", "epoch", "batch", "stints")
    shape = EpochShape(*get_integer_fields(state, *EpochShape._fields))
    shuffle, overflow_bits = ShuffleSpec(*get_integer_fields(state, *_SHUFFLE_KEYS)), 0
    if encoded_segments < 0:
        overflow_bits = shuffle.drop_last // 2 << _SHUFFLE_TYPE_OVERFLOW_BITS | shuffle.shuffle_type // 4
        shuffle = shuffle._replace(shuffle_type=shuffle.shuffle_type % 4, drop_last=shuffle.drop_last % 2)
    segments = _decode_segments(encoded_segments, overflow_bits)
    position = ResumePosition(
        seed, epoch, batch, None if shuffle == _NO_SHUFFLE else shuffle, segments, is_loaded=True
    )
    if not _is_valid_position(position, shape):
        raise ValueError(f"state contains an invalid position: {state!r}")
    return position, shape


def _is_valid_position(position: ResumePosition, shape: EpochShape) -> bool:
    shuffle = position.shuffle or ShuffleSpec()
    return (
        min(position.epoch, shape.batch_size) >= 0
        and abs(shuffle.seed) < 1 << 64
        and 0 <= position.batch < max(1, shape.batches)
        and all(number > 0 for segment in [*position.segments, [shape.ranks]] for number in segment)
        and shuffle.shuffle_type in list(ShuffleType)
        and (shuffle.shuffle_type != ShuffleType.BLOCKS or min(shuffle.block_size, shuffle.window) > 0)
    )
