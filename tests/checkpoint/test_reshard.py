"""An interrupted epoch resumes with another world size or batch size, and released states still load."""

import errno
import io
import itertools
import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from fastload import BlockShuffleSampler, PackedDataset, PackedImageFolder, ResumableDataLoader, pack
from fastload.checkpoint.reshard import EpochSegment, ShuffleSpec
from fastload.checkpoint.state import EpochShape, ResumePosition, decode_state, encode_state, migrate_state
from fastload.samplers import dataset_layout
from tests.golden import states
from tests.helpers.oracle import limit_examples

VERSION_1_STATES = json.loads(Path(states.__file__).with_suffix(".json").read_text())
VERSION_2_STATES = json.loads(Path(states.__file__).with_name("states_2.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The shuffle window")


def create_sampler_factory(seed=3, **settings):
    return lambda dataset, rank, world_size: {
        "sampler": data.DistributedSampler(dataset, world_size, rank, seed=seed, **settings)
    }


ORDERS = {
    "plain": create_sampler_factory(),
    "unshuffled": create_sampler_factory(shuffle=False),
    "blocks": lambda *args: {**create_sampler_factory()(*args), "block_shuffle": True},
    "block sampler": lambda dataset, rank, world_size: {
        "sampler": BlockShuffleSampler(dataset, num_replicas=world_size, rank=rank)
    },
    "as under Lightning": lambda *args: (
        create_sampler_factory(seed=0)(*args) if args[2] > 1 else {"shuffle": True}
    ),
}


def run_segment(build_loader, world_size, state=None, steps=None):
    """Runs one segment on every rank. Returns each rank's batches, and the state that all ranks save."""
    batches_by_rank, saved_states = [], []
    for rank in range(world_size):
        loader = build_loader(rank, world_size)
        if state:
            torch.save(state, file := io.BytesIO())
            loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        batches = iter(loader)
        batches_by_rank.append(
            [batch for _, batch in zip(range(10**9 if steps is None else steps), batches, strict=False)]
        )
        saved_states.append(loader.state_dict())
    assert torch.tensor(list(saved_states[0].values())).dtype is torch.int64
    assert (
        all(saved_state == saved_states[0] for saved_state in saved_states)
        and len(set(map(len, batches_by_rank))) == 1
    )
    return batches_by_rank, saved_states[0]


def flatten_indices(batches_by_rank):
    return [int(index) for batches in batches_by_rank for batch in batches for index in batch]


@limit_examples(120)
@given(
    order=st.sampled_from(list(ORDERS)),
    sample_count=st.integers(1, 400),
    segments=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 9), st.integers(0, 6)),
        min_size=2,
        max_size=4,
    ),
)
def test_every_remaining_sample_is_yielded_once(order, sample_count, segments):
    dataset, state, yielded_indices, padding = range(sample_count), None, Counter(), 0
    for segment_number, (world_size, batch_size, steps) in enumerate(segments, 1):

        def build_loader(rank, world_size, batch_size=batch_size):
            return ResumableDataLoader(dataset, batch_size, **ORDERS[order](dataset, rank, world_size))

        if (
            state
            and (state["stints"] or state["batch"])
            and not resumes_in_first_epoch(build_loader, world_size, state)
        ):
            break
        batches, state = run_segment(
            build_loader, world_size, state, steps if segment_number < len(segments) else None
        )
        yielded_indices.update(flatten_indices(batches))
        padding += world_size - 1
        if state["epoch"]:
            break
    assert yielded_indices.keys() == set(dataset) and yielded_indices.total() - sample_count <= padding


def resumes_in_first_epoch(build_loader, world_size, state):
    """Returns False if only padding remains, so that `state` resumes at the next epoch."""
    (loader := build_loader(0, world_size)).load_state_dict(state)
    return loader.state_dict()["epoch"] == 0


def create_loader_factory(order, batch_size, dataset=range(203), **arguments):
    return lambda rank, world_size: ResumableDataLoader(
        dataset, batch_size, **ORDERS[order](dataset, rank, world_size), **arguments
    )


@pytest.mark.parametrize("order", ["plain", "blocks"])
def test_resharded_epoch_resumes_exactly_and_does_not_affect_the_next_epoch(order):
    _, stopped_state = run_segment(create_loader_factory(order, 5), 4, steps=3)
    expected_batches, final_state = run_segment(create_loader_factory(order, 4), 3, stopped_state)
    first_batches, second_state = run_segment(create_loader_factory(order, 4), 3, stopped_state, steps=2)
    remaining_batches, _ = run_segment(create_loader_factory(order, 4, num_workers=1), 3, second_state)
    assert flatten_indices(expected_batches) == flatten_indices(
        map(list.__add__, first_batches, remaining_batches)
    )
    _, uninterrupted_state = run_segment(create_loader_factory(order, 4), 3)
    assert final_state == uninterrupted_state and (final_state["epoch"], final_state["stints"]) == (1, 0)


def test_pack_is_resharded_by_blocks(tmp_path, photo_directory):
    (tmp_path / "rows.csv").write_text(
        "".join(f"{photo_directory}/class0/0000.JPEG,{n}\n" for n in range(600))
    )
    pack(tmp_path / "rows.csv", tmp_path / "pack")
    dataset = PackedImageFolder(tmp_path / "pack", lambda _: 0)
    collate = {"collate_fn": lambda samples: [label for _, label in samples]}
    before, state = run_segment(create_loader_factory("plain", 5, dataset, **collate), 4, steps=10)
    after, _ = run_segment(create_loader_factory("plain", 8, dataset, **collate), 2, state)
    assert (
        sorted(flatten_indices(before) + flatten_indices(after)) == list(range(600))
        and state["shuffle_kind"] == 3
    )


@pytest.mark.parametrize("world_size", [2, 3])
def test_state_is_rejected_for_a_pack_with_a_different_storage_order(tmp_path, world_size):
    for name in ("mixed", "sorted"):
        pack(list(range(200)), tmp_path / name, workers=1, shuffle=name == "mixed")
    shuffled_pack, sorted_pack = (PackedDataset(tmp_path / name) for name in ("mixed", "sorted"))
    for saved_dataset, other_dataset in ((shuffled_pack, sorted_pack), (sorted_pack, shuffled_pack)):
        state = run_segment(create_loader_factory("plain", 5, saved_dataset), 2, steps=3)[1]
        with pytest.raises(ValueError, match="stored in another order"):
            run_segment(create_loader_factory("plain", 5, other_dataset), world_size, state)
    # A uniform shuffle does not depend on the storage order.
    before, state = run_segment(
        create_loader_factory("plain", 5, shuffled_pack, block_shuffle=False), 2, steps=3
    )
    after, _ = run_segment(
        create_loader_factory("plain", 5, sorted_pack, block_shuffle=False), world_size, state
    )
    assert set(flatten_indices(before + after)) == set(range(200))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda order: {"dataset": data.ConcatDataset([data.Subset(range(9), order)]), "shuffle": True},
        lambda order: {"dataset": range(9), "sampler": order},
        lambda order: {"dataset": range(9), "batch_sampler": [order[:2], order[2:]]},
        lambda order: {"dataset": range(9), "sampler": data.SubsetRandomSampler(order)},
        lambda order: {"dataset": range(9), "sampler": data.WeightedRandomSampler(order, 4)},
    ],
)
def test_state_is_rejected_for_different_indices_or_weights(arguments):
    next(iter(loader := ResumableDataLoader(**arguments([1, 2, 3, 4]))))
    ResumableDataLoader(**arguments([1, 2, 3, 4])).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="other indices or weights"):
        ResumableDataLoader(**arguments([4, 2, 3, 1])).load_state_dict(loader.state_dict())


@limit_examples(40)
@given(st.lists(st.tuples(st.integers(1, 511), st.integers(1, 511), st.integers(1, 8**5 - 1)), max_size=9))
def test_encoded_segments_round_trip_and_fit_in_int64(segments):
    shuffle, segments = ShuffleSpec(3, 5, 4, 32, 1), tuple(EpochSegment(*fields) for fields in segments)
    state = encode_state(ResumePosition(0, 0, 1, shuffle, segments), EpochShape(9, 9, 1, 1, 0))
    position = decode_state(state)[0]
    assert (position.segments, position.shuffle) == (segments, shuffle)
    assert len(segments) > 4 or all(-(1 << 63) <= value < 1 << 63 for value in state.values())


def test_a_seed_of_64_bits_fits_in_int64():
    def build_loader(rank, world_size):
        return ResumableDataLoader(
            range(60), 5, **create_sampler_factory((1 << 64) - 9)(range(60), rank, world_size)
        )

    before, state = run_segment(build_loader, 2, steps=3)
    assert sorted(flatten_indices(before + run_segment(build_loader, 3, state)[0])) == list(range(60))


def test_drop_last_repeats_no_sample_after_resharding():
    def build_loader(rank, world_size):
        sampler = data.DistributedSampler(range(203), world_size, rank, drop_last=True)
        return ResumableDataLoader(range(203), 6, sampler=sampler, drop_last=True)

    before, state = run_segment(build_loader, 4, steps=3)
    after, _ = run_segment(build_loader, 3, state)
    yielded_indices = flatten_indices(before) + flatten_indices(after)
    assert len(yielded_indices) == len(set(yielded_indices)) == 4 * 3 * 6 + 3 * 7 * 6
    _, late_state = run_segment(build_loader, 4, steps=7)
    assert not resumes_in_first_epoch(build_loader, 8, late_state)


@pytest.mark.parametrize("order", ["weighted", "subset by blocks", "list"])
def test_sampler_defined_order_resumes_with_a_different_batch_size(order):
    def build_loader(batch_size):
        arguments = {
            "weighted": {"sampler": data.WeightedRandomSampler(range(1, 9), 50)},
            "subset by blocks": {"sampler": data.SubsetRandomSampler(range(0, 99, 2)), "block_shuffle": True},
            "list": {"sampler": [4, 4, 9] * 9},
        }
        return lambda *_: ResumableDataLoader(range(99), batch_size, **arguments[order])

    _, state = run_segment(build_loader(4), 1, steps=2)
    assert flatten_indices(run_segment(build_loader(7), 1, state)[0]) == flatten_indices(
        run_segment(build_loader(4), 1, state)[0]
    )


def test_stopping_a_resharded_epoch_early_warns():
    loader = create_loader_factory("plain", 5)(0, 8)
    loader.load_state_dict(run_segment(create_loader_factory("plain", 5), 4, steps=2)[1])
    next(iter(loader))
    with pytest.warns(RuntimeWarning, match="4 batches remaining"):
        iter(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"version": 0}, "version 0"),
        ({"window": [1, 2]}, "must come from"),
        ({"stints": 1 << 16}, "invalid position"),
        ({"stints": -1}, "invalid position"),
        ({"batch_size": -1}, "invalid position"),
        ({"shuffle_kind": 3}, "invalid position"),
        ({"samples": 9}, "'samples' differs: it was 9"),
        ({"shuffle_kind": 0}, "'ranks' differs"),
    ],
)
def test_invalid_or_mismatched_state_is_rejected(change, message):
    state = run_segment(create_loader_factory("plain", 5), 4, steps=2)[1]
    with pytest.raises(ValueError, match=message):
        create_loader_factory("plain", 5)(0, 2).load_state_dict({**state, **change})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return states.Files(tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("name", VERSION_1_STATES)
def test_version_1_state_resumes_to_the_same_batches(files, name):
    loader, golden = states.build(name, files), VERSION_1_STATES[name]
    loader.load_state_dict(golden["state"])
    assert (states.listed(loader), states.listed(loader)[:3]) == (
        golden["after"],
        golden["next"],
    )


@pytest.mark.parametrize("name", [name for name in VERSION_1_STATES if "rank" in name or "sampler" in name])
def test_version_1_state_resumes_with_a_different_world_size(files, name):
    golden, first_batches = VERSION_1_STATES[name], states.build(name, files, rank=0)
    first_batches.load_state_dict(golden["state"])
    remaining_indices = [
        index for batch in states.listed(first_batches) + golden["after"] for index in batch[0]
    ]
    after, _ = run_segment(
        lambda rank, world_size: states.build(name, files, rank, world_size, 3), 5, golden["state"]
    )
    assert sorted(flatten_indices([[batch[0] for batch in batches] for batches in after])) == sorted(
        remaining_indices
    )


@pytest.mark.parametrize("name", VERSION_2_STATES)
def test_version_2_state_resumes_to_the_same_batches(files, name):
    for golden in VERSION_2_STATES[name]:
        loader = states.build(name, files, *golden["shape"])
        assert loader.state_dict().keys() == golden["state"].keys()
        loader.load_state_dict(golden["state"])
        assert states.listed(loader)[:2] == golden["after"]


def test_a_migrated_state_has_the_current_format():
    current_keys = ResumableDataLoader(range(4)).state_dict().keys()
    for golden in itertools.chain(VERSION_1_STATES.values(), *VERSION_2_STATES.values()):
        original = dict(golden["state"])
        migrated = migrate_state(golden["state"])
        assert migrated.keys() == current_keys and golden["state"] == original
        assert all(-(1 << 63) <= value < 1 << 63 for value in migrated.values())
        assert migrate_state(migrated) == migrated


def test_migration_converts_an_unsigned_shuffle_seed():
    state = {**VERSION_2_STATES["shuffle"][0]["state"], "shuffle_seed": (1 << 64) - 5}
    assert migrate_state(state) == {**state, "shuffle_seed": -5}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_golden_version_2_states_load_through_distributed_checkpoint(files, tmp_path):
    from torch.distributed import checkpoint

    for index, golden in enumerate(VERSION_2_STATES["shuffle"]):
        checkpoint.save({"loader": golden["state"]}, checkpoint_id=tmp_path / str(index))
        loader = states.build("shuffle", files, *golden["shape"])
        checkpoint.load({"loader": loader}, checkpoint_id=tmp_path / str(index))
        assert states.listed(loader)[:2] == golden["after"]


def convert_to_version_1(state):
    return {name: state[name] for name in VERSION_1_STATES["ranks"]["state"]}


@pytest.mark.parametrize("order", ["block sampler", "as under Lightning"])
@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 3)])
def test_version_1_state_infers_the_sampler_of_the_saved_world_size(order, before, after):
    build_loader = create_loader_factory(order, 5, range(3000))
    state = run_segment(build_loader, before, steps=3)[1]
    assert flatten_indices(
        run_segment(build_loader, after, convert_to_version_1(state))[0]
    ) == flatten_indices(run_segment(build_loader, after, state)[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("version", [1, 2])
def test_state_round_trips_through_distributed_checkpoint(tmp_path, version):
    from torch.distributed import checkpoint

    state = run_segment(create_loader_factory("blocks", 5), 4, steps=3)[1]
    assert torch.tensor(list(state.values())).tolist() == list(state.values())
    checkpoint.save(
        {"loader": state if version == 2 else convert_to_version_1(state)}, checkpoint_id=tmp_path
    )
    loader, planner = (
        create_loader_factory("blocks", 4)(0, 3),
        checkpoint.DefaultLoadPlanner(allow_partial_load=version == 1),
    )
    checkpoint.load({"loader": loader}, checkpoint_id=tmp_path, planner=planner)
    assert flatten_indices([loader]) == flatten_indices(
        run_segment(create_loader_factory("blocks", 4), 3, state)[0][:1]
    )


def test_set_epoch_after_iter_has_no_effect_outside_lightning():
    loader = create_loader_factory("plain", 5)(0, 4)
    loader.load_state_dict(run_segment(create_loader_factory("plain", 5), 4, steps=9)[1])
    batches = iter(loader)
    loader.sampler.set_epoch(1)
    assert len(list(batches)) == 2 and not hasattr(
        ResumableDataLoader(range(4), 2, True).sampler, "set_epoch"
    )


def test_the_block_shuffle_is_the_released_permutation():
    order = [2, 1, 0, 9, 18, 11, 19, 15, 10, 16, 17, 5, 4, 3, 13, 12, 8, 14, 6, 7]
    assert list(BlockShuffleSampler(range(20), block_size=3, window=6, seed=5)) == order


@pytest.mark.parametrize(
    "fault", ["stat fails", "stat and open fail once", "stat and open fail", "a file is missing"]
)
def test_stat_failure_on_one_rank_never_changes_its_block_order(files, monkeypatch, fault):
    def inject_failures(function, failure_flags):
        def wrapped_function(path, *args, **keywords):
            if path in (files.paths[0], files.paths[-1]) and next(failure_flags, None):
                raise OSError(errno.ENOENT if fault == "a file is missing" else errno.ESTALE, "no", path)
            return function(path, *args, **keywords)

        return wrapped_function

    loader, golden = states.build("ranks under a budget", files), VERSION_1_STATES["ranks under a budget"]
    for name in ["stat"] if fault == "stat fails" else ["stat", "lstat", "open"]:
        failure_flags = itertools.repeat(True, 1 if "once" in fault else 10**9)
        monkeypatch.setattr(os, name, inject_failures(getattr(os, name), failure_flags))
    if fault in ("stat fails", "stat and open fail once"):
        loader.load_state_dict(golden["state"])
        assert states.listed(loader) == golden["after"]
    else:
        with pytest.raises(OSError, match="all ranks must agree"):
            iter(loader)


def test_single_rank_skips_an_unreadable_file_when_estimating_sample_size(files, monkeypatch):
    def inject_failure(function, error_code):
        def wrapped_function(path, *args, **keywords):
            if path == files.paths[0]:
                raise OSError(error_code, "no", path)
            return function(path, *args, **keywords)

        return wrapped_function

    def estimate_size_with_error(error_code):
        with monkeypatch.context() as patch:
            for name in ("stat", "lstat", "open"):
                patch.setattr(os, name, inject_failure(getattr(os, name), error_code))
            return dataset_layout.estimate_sample_size(files, is_distributed=False)

    assert estimate_size_with_error(errno.EACCES) == estimate_size_with_error(errno.ENOENT) is not None
