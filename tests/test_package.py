"""Tests the package's requirements, its lock file and its optional imports."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def read_requirements():
    """Returns the requirements in every section of pyproject.toml, except those on its own extras."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    sections = [
        config["build-system"]["requires"],
        config["project"]["dependencies"],
        *config["project"]["optional-dependencies"].values(),
        *config["dependency-groups"].values(),
    ]
    requirements = [Requirement(line) for section in sections for line in section]
    return [requirement for requirement in requirements if requirement.name != config["project"]["name"]]


def read_lock():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_the_lock_has_only_exact_pins():
    assert [
        str(pin) for pin in read_lock() if [specifier.operator for specifier in pin.specifier] != ["=="]
    ] == []


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python_version", ["3.11", "3.12", "3.13"])
def test_the_lock_satisfies_every_requirement(python_version, machine):
    environment = {
        "python_version": python_version,
        "python_full_version": f"{python_version}.0",
        "platform_machine": machine,
        "sys_platform": "linux",
    }

    def is_applicable(requirement):
        return requirement.marker is None or requirement.marker.evaluate(environment)

    versions = {pin.name: next(iter(pin.specifier)).version for pin in filter(is_applicable, read_lock())}
    for requirement in filter(is_applicable, read_requirements()):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is locked at {version}"


def test_no_requirement_has_an_upper_bound():
    for requirement in read_requirements():
        assert {specifier.operator for specifier in requirement.specifier} <= {">=", ">", "!="}, requirement


def test_importing_loads_no_optional_library():
    script = (
        "import sys, fastload; "
        "print({'torchvision', 'torchcodec', 'cv2', 'lmdb', 'fsspec', 'simplejpeg', 'turbojpeg', 'pyspng'}"
        " & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_loader_works_without_torchvision():
    script = (
        "import sys; sys.modules['torchvision'] = None; from fastload import FastDataLoader;"
        "print(sum(FastDataLoader(range(5), None, num_workers=1)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "10"
