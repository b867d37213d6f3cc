"""Tests the scripts in examples/."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.fork
@pytest.mark.parametrize("has_directory", [False, True])
def test_fine_tuning_losses_match_torch(photo_directory, monkeypatch, capsys, has_directory):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/finetune.py"))
    try:
        example["timm"].create_model(example["MODEL"], pretrained=True)
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error!r}")
    arguments = ["--steps", "4", "--batch-size", "6", "--size", "64", *[str(photo_directory)] * has_directory]
    monkeypatch.setattr("sys.argv", ["finetune.py", *arguments])
    assert example["main"]() == 0
    losses = [line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert (
        all(expected == actual for expected, actual in losses) and len({actual for _, actual in losses}) == 4
    )
