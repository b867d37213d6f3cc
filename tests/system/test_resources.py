"""Tests the detection of local ranks and of cgroup memory limits."""

import pytest

from fastload.system import resources

LAUNCHERS = {
    "none": ({}, 1),
    "torchrun": ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "32"}, 4),
    "Lightning on one machine": ({"WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}, 8),
    "srun": ({"WORLD_SIZE": "16", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "8"}, 8),
    "mp.spawn in one task a node": (
        {"WORLD_SIZE": "16", "SLURM_NNODES": "4", "SLURM_NTASKS_PER_NODE": "1"},
        4,
    ),
    "machines with two GPUs": ({"WORLD_SIZE": "16", "MASTER_ADDR": "node0"}, 2),
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_local_world_size_for_each_launcher(monkeypatch, tmp_path, name):
    environment, expected_size = LAUNCHERS[name]
    for device in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / device).touch()
    monkeypatch.setattr(resources, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources.os, "environ", environment)
    assert resources.get_local_world_size() == expected_size


@pytest.mark.parametrize(
    ("hard_limit", "soft_limit"), [("max", "3000000"), ("3000000", "max"), ("9000000", "3000000")]
)
def test_available_memory_respects_cgroup_max_and_high(monkeypatch, tmp_path, hard_limit, soft_limit):
    for name, text in {"max": hard_limit, "high": soft_limit, "stat": "anon 1000000\nfile 5\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(resources, "_iter_cgroup_directories", lambda _: [tmp_path])
    assert resources.get_available_memory() == 2_000_000


def test_available_memory_counts_usage_of_child_cgroups(monkeypatch, tmp_path):
    (tmp_path / "memory.limit_in_bytes").write_text("9000000")
    (tmp_path / "memory.stat").write_text("rss 0\nshmem 500000\ntotal_rss 1000000\ntotal_shmem 6000000\n")
    monkeypatch.setattr(resources, "_iter_cgroup_directories", lambda _: [tmp_path])
    assert resources.get_available_memory() == 2_000_000
