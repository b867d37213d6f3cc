"""Tests for `fastload bench --script`."""

import dataclasses
import subprocess
import sys
from collections import deque

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fastload
from fastload.cli.main import main
from fastload.integrations import script_benchmark
from fastload.system.content_hash import compute_content_hash

SCRIPT_PRELUDE = """
import random, sys
import numpy as np, torch
from torchvision import datasets, transforms

def through_numpy(image):
    return torch.from_numpy(np.array(image.getchannel(0)))
"""
TRAINING_SCRIPT = """
import fastload, multiprocessing
fastload.install()
manager = multiprocessing.Manager()  # it holds our pipes, so they close only once it has ended
dataset = datasets.ImageFolder(sys.argv[2])
validation = torch.utils.data.DataLoader(range(9))
workers = {"num_workers": 1, "persistent_workers": True}
loader = torch.utils.data.DataLoader(dataset, 4, True, generator=torch.Generator(), **workers)
dataset.transform = transforms.Compose([transforms.RandomResizedCrop(20), through_numpy])
for batch in validation:
    print("trained")
"""
SPAWNING_SCRIPT = """
from torchdata.stateful_dataloader import StatefulDataLoader

def rank(number):
    for batch in StatefulDataLoader(range(12), 4):
        print("trained")

if __name__ == "__main__":
    try:
        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="spawn")
    finally:
        print("saved")
"""
NON_ITERATING_SCRIPT = """
class Unseeded(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield random.SystemRandom().random()

loader = torch.utils.data.DataLoader(Unseeded(), 50, num_workers=1)
"""


def run_bench_command(tmp_path, script, *arguments, prelude=SCRIPT_PRELUDE):
    (tmp_path / "train.py").write_text(prelude + script)
    command = [sys.executable, "-m", "fastload", "bench", "--rounds", "1", "--script", tmp_path / "train.py"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_benchmarks_the_training_loader_and_terminates_the_script(tmp_path, photo_directory):
    result = run_bench_command(tmp_path, TRAINING_SCRIPT, "--data", photo_directory)
    assert result.returncode == 0, result.stderr
    for line in (
        "train.py:15",
        "5 batches of ImageFolder, by RandomSampler",
        "Speed-up",
        "In later epochs",
        "are equal",
        "pixels: Image.getchannel in through_numpy",
    ):
        assert line in result.stdout
    assert "trained" not in result.stdout


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these cannot fork as they exit")
def test_nondeterministic_iterable_dataset_that_is_never_iterated(tmp_path):
    result = run_bench_command(tmp_path, NON_ITERATING_SCRIPT)
    assert (
        result.returncode == 0 and "40 batches" in result.stdout and "cannot be compared" in result.stdout
    ), result.stderr


def test_one_rank_benchmarks_and_none_trains(tmp_path):
    result = run_bench_command(tmp_path, SPAWNING_SCRIPT)
    assert result.returncode == 0 and result.stdout.count("are equal") == 1, result.stderr
    assert "trained" not in result.stdout and "saved" not in result.stdout


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("", "without building a DataLoader"),
        (
            "import torch; loader = torch.utils.data.DataLoader([1]); 1 / 0",
            "the script failed, with status 1",
        ),
    ],
)
def test_script_without_a_usable_loader_fails(tmp_path, script, message):
    result = run_bench_command(tmp_path, script, prelude="")
    assert result.returncode == 1 and message in result.stderr and "Speed-up" not in result.stdout


@pytest.mark.parametrize(
    ("loader_class", "advice"),
    [
        (DataLoader, "Recommended"),
        (StatefulDataLoader, "does not support"),
        (fastload.FastDataLoader, "excluded"),
    ],
)
def test_recommendation_depends_on_the_loader_class(
    photo_directory, tmp_path, monkeypatch, capsys, loader_class, advice
):
    monkeypatch.setattr(script_benchmark, "_MIN_SPEEDUP", 0)
    fastload.pack(photo_directory, tmp_path / "pack")
    loader = loader_class(fastload.PackedImageFolder(tmp_path / "pack"), 4, shuffle=True, collate_fn=list)
    assert script_benchmark.run_benchmark(loader, "here", 8, 1, None, 600) == 0
    output = capsys.readouterr().out
    assert advice in output and ("Recommended" in output) == (loader_class is DataLoader)
    assert "block-shuffles" in output


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([2.0, 2.4, 2.1], "2.1x (2.0x to 2.4x)"),
        ([0.9, 1.4, 1.3], "none beyond the noise (0.9x to 1.4x)"),
        ([0.5, 0.7], "0.6x (0.5x to 0.7x)"),
    ],
)
def test_speedup_within_the_noise_is_not_reported(ratios, expected):
    assert str(script_benchmark.SpeedupSummary(ratios)) == expected


def test_benchmark_respects_the_time_budget(capsys):
    assert script_benchmark.run_benchmark(DataLoader(range(10**6)), "here", 10**6, 1, None, 1e-9) == 0
    assert "\n1 batches of range" in capsys.readouterr().out


class WorkerStartLogger:
    def __init__(self, log):
        self.log = log

    def __call__(self, worker_id):
        with self.log.open("a") as file:
            file.write("x")


def test_persistent_workers_are_not_restarted_each_round(tmp_path):
    for rounds in (1, 3):
        start_logger = WorkerStartLogger(tmp_path / str(rounds))
        loader = DataLoader(range(8), 4, num_workers=1, persistent_workers=True, worker_init_fn=start_logger)
        assert script_benchmark.run_benchmark(loader, "here", 100, rounds, None, 600) == 0
    assert (tmp_path / "1").read_text() == (tmp_path / "3").read_text()


@dataclasses.dataclass(slots=True)
class SlottedValue:
    value: object


@pytest.mark.parametrize(
    "wrap", [SlottedValue, deque, lambda values: pd.DataFrame(values.numpy()), torch.Tensor.to_sparse]
)
def test_content_hash_covers_every_value(wrap):
    values, changed = torch.zeros(2000), torch.zeros(2000)
    changed[1000] = 1
    assert (
        compute_content_hash(wrap(values))
        == compute_content_hash(wrap(values.clone()))
        != compute_content_hash(wrap(changed))
    )


@pytest.mark.parametrize("row_count", [0, 1, 3])
def test_content_hash_ignores_layout_and_object_identity(row_count):
    column, word = torch.full((row_count, 5), torch.nan)[:, 0], "a word"
    assert compute_content_hash([column, word, word]) == compute_content_hash(
        [torch.tensor(column.tolist()), word, " ".join(word.split())]
    )


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["folder", "--script", "train.py"],
        ["--script", "missing.py"],
        ["--batch-size", "4", "--script", __file__],
    ],
)
def test_invalid_arguments_are_rejected(capsys, arguments):
    assert main(["bench", *arguments]) == 1 and "script" in capsys.readouterr().err
