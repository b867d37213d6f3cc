"""Tests that the examples in the documentation run, and that its links resolve."""

import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastload

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if page != TUTORIAL
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.fork
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, photo_directory, tmp_path, monkeypatch):
    fastload.pack(photo_directory, tmp_path / "train.pack")
    monkeypatch.chdir(tmp_path)
    # A forked process isolates the example without importing torch again.
    example = multiprocessing.get_context("fork").Process(target=exec, args=(EXAMPLES[name], {}))
    example.start()
    example.join()
    assert example.exitcode == 0


@pytest.mark.timeout(600)
def test_the_tutorial_runs_in_order(photo_directory, tmp_path):
    (tmp_path / "train").symlink_to(photo_directory)
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", TUTORIAL.read_text(), re.S | re.M)
    (tmp_path / "train.py").write_text(blocks[0][1])
    commands = [["-m", *code.split()] if language == "sh" else ["-c", code] for language, code in blocks[1:]]
    subprocess_options = {"cwd": tmp_path, "stderr": subprocess.STDOUT, "text": True}
    bench_output, run_output, loader_output, *_ = [
        subprocess.check_output([sys.executable, *command], **subprocess_options) for command in commands
    ]
    assert (
        "The batches are equal" in bench_output
        and "Bottleneck" in run_output
        and "Bottleneck" in loader_output
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in fastload.__all__ if not re.search(rf"[`\n]{name}\b", reference)] == []
