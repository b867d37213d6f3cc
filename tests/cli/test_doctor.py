"""Tests `fastload doctor`, and the warning that a loader logs when a major fast path is disabled."""

import re

import PIL
import pytest
from PIL import Image, ImageOps, JpegImagePlugin
from torchvision import datasets
from torchvision import transforms as T

from fastload.cli.main import main
from fastload.image import native
from fastload.verification import libraries
from fastload.verification.verifier import get_verifier
from tests.helpers.library_mutation import edit_function, set_validated, start_new_job
from tests.helpers.oracle import assert_same_batches

pytestmark = pytest.mark.usefixtures("allow_fallback")


@pytest.fixture(autouse=True)
def mark_libraries_validated(monkeypatch):
    """Validated libraries need only the quick self-tests."""
    set_validated(monkeypatch, True)


def run_doctor(capsys, *arguments):
    """Returns the exit code, and a dict from the name of each printed row to its state."""
    exit_code = main(["doctor", *arguments])
    return exit_code, dict(re.findall(r"^  (\S.*?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))


def test_all_fast_paths_are_enabled(capsys):
    exit_code, states = run_doctor(capsys)
    assert exit_code == 0 and states[f"Pillow {PIL.__version__}"] == "validated"
    for name in (
        "Pillow: JPEG files",
        "Pillow: PNG files",
        "pandas: rows",
        "native resize",
        "tracing Image.crop",
    ):
        assert states[name] == "on"


def test_a_failed_self_test_fails_the_command(capsys, monkeypatch):
    edit_function(monkeypatch, ImageOps, "equalize", "step // 2", "step")
    exit_code, states = run_doctor(capsys)
    assert exit_code == 1 and states["native equalize"].startswith("off: its self-test differs")
    assert states["native resize"] == "on"


def test_a_missing_extension_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(native, "IS_MISSING", True)
    monkeypatch.setattr(native, "IS_COMPILED", False)
    exit_code, states = run_doctor(capsys)
    assert exit_code == 1 and states["the C extension"].startswith("off: it was not built")


def test_a_stored_mismatch_fails_the_command_until_it_is_reset(capsys, monkeypatch):
    get_verifier("reading JPEG files", ("PIL",)).check_result(lambda: 1, lambda: 2)
    start_new_job(monkeypatch)
    exit_code, states = run_doctor(capsys)
    assert exit_code == 1 and "a sample differs" in states["Pillow: JPEG files"]
    start_new_job(monkeypatch)
    assert run_doctor(capsys, "--reset")[0] == 0


def test_fingerprints_are_printed_as_lines_of_the_validated_list(capsys):
    assert main(["doctor", "--fingerprints"]) == 0
    assert str(libraries.compute_fingerprint("PIL")) in capsys.readouterr().out.splitlines()


@pytest.mark.fork
@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_loader_warns_once_of_a_patched_library(photo_directory, monkeypatch, caplog, worker_count):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *arguments: resize(*arguments))
    dataset = datasets.ImageFolder(photo_directory, T.Compose([T.Resize((9, 9)), T.ToTensor()]))
    assert_same_batches(dataset, 6, epoch_count=2, num_workers=worker_count)
    assert caplog.text.count("PIL.Image.Image.resize has been replaced") == 1


def test_a_loader_warns_once_if_valid_jpegs_are_declined(photo_directory, monkeypatch, caplog):
    old_source = "self.tile = ["
    edit_function(
        monkeypatch,
        JpegImagePlugin.JpegImageFile,
        "_open",
        old_source,
        f"self.decoderconfig = (1, 0); {old_source}",
    )
    paths = sorted(photo_directory.rglob("*.JPEG"))

    class PhotoDataset:
        def __getitem__(self, index):
            return T.functional.to_tensor(Image.open(paths[index]).resize((9, 9)))

    assert_same_batches(PhotoDataset(), 6, epoch_count=2, sampler=range(12))
    assert caplog.text.count("a valid JPEG file was declined") == 1
