import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastload import pack
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.integrations import elastic_resume_script

IMAGE_COUNT = 120
SCRIPT_DIRECTORY = Path(__file__).parent
# These tests are slow because each process imports torch.
pytestmark = pytest.mark.timeout(600)


def run_torchrun(world_size, *command):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={world_size}",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [sys.executable, *launcher, *command], env=environment, capture_output=True, text=True
    )


def test_two_ranks_under_torchrun_and_fastload_run(tmp_path):
    write_image_folder(
        tmp_path / "folder",
        [encode_image(create_image(200, 190), quality=95)] * IMAGE_COUNT,
        class_count=IMAGE_COUNT,
    )
    for format in ("pack", "lmdb"):
        pack(tmp_path / "folder", tmp_path / format, format=format)
    result = run_torchrun(2, "-m", "fastload", "run", SCRIPT_DIRECTORY / "distributed_script.py", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "fastload report, rank 1: DataLoader over LMDBImageFolder" in result.stderr
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for case in ranks[0]["orders"]:
        first, second = (rank["orders"][case] for rank in ranks)
        assert len(first) == len(second), case
        assert sorted(label for batch in first + second for label in batch) == list(range(IMAGE_COUNT)), case
    for rank in ranks:
        assert 0.3 < rank["bytes"] < 0.55 and rank["budget"] == pytest.approx(0.25, rel=0.3)


def test_a_job_killed_on_two_ranks_finishes_its_epoch_on_three(tmp_path):
    assert (
        "SIGKILL" in run_torchrun(2, SCRIPT_DIRECTORY / "elastic_resume_script.py", tmp_path, "6", "7").stderr
    )
    result = run_torchrun(3, SCRIPT_DIRECTORY / "elastic_resume_script.py", tmp_path, "4", "0")
    assert result.returncode == 0, result.stderr
    steps = [json.loads(line) for log in tmp_path.glob("*.jsonl") for line in log.read_text().splitlines()]
    for order in range(2):
        assert sorted(index for step in steps for index in step[order]) == list(
            range(elastic_resume_script.SAMPLE_COUNT)
        )


def test_a_trainer_over_a_pack_stops_and_resumes_in_two_processes(tmp_path, photo_directory):
    pytest.importorskip("transformers")
    (tmp_path / "rows.csv").write_text(
        "".join(f"{photo_directory}/class0/0000.JPEG,{n}\n" for n in range(70))
    )
    pack(tmp_path / "rows.csv", tmp_path / "pack")
    result = run_torchrun(2, SCRIPT_DIRECTORY / "trainer_resume_script.py", tmp_path)
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for uninterrupted, from_3, from_12 in ranks:
        assert (from_3["seen"], from_12["seen"]) == (uninterrupted["seen"][3:], uninterrupted["seen"][12:])
        assert uninterrupted["blocks"] == "on" and uninterrupted["seen"][:9] != uninterrupted["seen"][9:]
    for epoch in (slice(9), slice(9, 18)):
        assert {
            index for uninterrupted, *_ in ranks for batch in uninterrupted["seen"][epoch] for index in batch
        } == set(range(70))
