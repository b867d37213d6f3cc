#!/usr/bin/env bash
# Usage: install.sh PYTHON
# Installs the wheel in dist/ with the newest Pillow, and the committed tree from a git URL with no compiler.
# Each installation runs a custom Dataset outside the checkout, with the other packages of PYTHON's venv.
set -euo pipefail
python=$(realpath --no-symlinks "$1") repository=$(git rev-parse --show-toplevel) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
wheel=$(realpath dist/*manylinux*.whl)
cp tests/check_installation.py "$work"
cd "$work"
unset PYTHONPATH "${!FASTLOAD_@}"
export XDG_CACHE_HOME=$work/cache
get_site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Usage: create_venv DIRECTORY REQUIREMENT...
create_venv() {
  "$python" -m venv --without-pip "$1"
  # A plain path runs no .pth file of PYTHON's venv, so its editable install cannot supply a missing module.
  get_site_packages "$python" >"$(get_site_packages "$1/bin/python")/locked.pth"
  "$1/bin/python" -m pip install --quiet --no-deps --ignore-installed "${@:2}"
}

create_venv from-wheel "$wheel" pillow
from-wheel/bin/python check_installation.py --native
from-wheel/bin/fastload doctor

CC=false create_venv from-git --no-cache-dir "git+file://$repository"
from-git/bin/python check_installation.py
