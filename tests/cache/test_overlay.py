"""Runs the decode cache on overlayfs, which holds a container's temporary directory."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fastload.storage.sources import local_files

MOUNT_SCRIPT = """
if [ "$1" = tmpfs ]; then mount -t tmpfs tmpfs "$0"; fi
mkdir -p "$0/lower" "$0/upper" "$0/work" "$0/merged"
mount -t overlay overlay -o "lowerdir=$0/lower,upperdir=$0/upper,workdir=$0/work" "$0/merged"
shift
exec "$@"
"""
DISK_SCRIPT = """
import os, sys
from fastload.cache import factory

assert factory._find_local_directory() == os.environ["TMPDIR"]
os.execv(sys.executable, [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *sys.argv[1:]])
"""
TMPFS_SCRIPT = """
import os
from fastload.cache import factory
from fastload.storage.sources import local_files

os.environ["FASTLOAD_CACHE_DIR"] = os.environ["TMPDIR"]
assert local_files.is_in_memory(os.environ["TMPDIR"])
assert "no local, non-rotational disk" in factory.get_decode_cache(None)
"""


@pytest.fixture
def mount_directory():
    """Replaces `tmp_path`, which can be too long for the Unix sockets that torch creates in TMPDIR."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def run_on_overlay(directory, upper_type, *python_arguments):
    """Runs Python in a private mount namespace, with TMPDIR on an overlay. Skips if it cannot be mounted."""
    if not shutil.which("unshare"):
        pytest.skip("mounting an overlay needs unshare")
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", MOUNT_SCRIPT, directory, upper_type]
    if (probe := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot mount an overlay: {probe.stderr.strip()}")
    result = subprocess.run(
        [*prefix, sys.executable, *python_arguments],
        env={**os.environ, "TMPDIR": str(directory / "merged")},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_overlay_on_tmpfs_is_not_a_disk(mount_directory):
    run_on_overlay(mount_directory, "tmpfs", "-c", TMPFS_SCRIPT)


@pytest.mark.timeout(900)
def test_cache_tests_pass_on_an_overlay(mount_directory):
    if local_files.is_in_memory(str(mount_directory)):
        pytest.skip("the temporary directory is in memory")
    run_on_overlay(mount_directory, "disk", "-c", DISK_SCRIPT, Path(__file__).parent, "--ignore", __file__)
