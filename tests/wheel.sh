#!/usr/bin/env bash
# Usage: wheel.sh PYTHON
# Checks the tags and contents of the wheel in dist/, and that its extension runs in PYTHON (3.12 or later).
set -euo pipefail
wheel=$(realpath dist/*manylinux*.whl) python=$1 work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[[ $wheel == *-cp311-abi3-* ]]
"$python" -m pip install --quiet --no-deps --only-binary :all: --target "$work" "$wheel" numpy
git ls-files fastload | while read -r path; do
  [[ $path == *.c || -f $work/$path ]] || { echo "The wheel lacks $path: see package-data in pyproject.toml"; exit 1; }
done
# Imports only the extension: the other modules are pure Python, and torch takes minutes to install.
PYTHONPATH=$work:$work/fastload/image "$python" - <<'PYTHON'
import sys

import _kernel
import numpy as np

assert sys.version_info >= (3, 12), "this Python is no newer than the wheel's"
gray = np.empty((1, 2, 2), np.uint8)
_kernel.run("grey", np.full((3, 2, 2), 90, np.uint8), gray)
assert gray.tolist() == [[[90, 90], [90, 90]]]
PYTHON
