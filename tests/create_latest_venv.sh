#!/usr/bin/env bash
# Usage: create_latest_venv.sh PYTHON DIRECTORY [--upgrade-torch]
# Recreates the venv DIRECTORY with the newest release of each dependency. It inherits the packages of PYTHON's venv,
# so pip downloads only what is newer than the lock. torch and torchvision stay locked without --upgrade-torch.
set -euo pipefail
python=$1 directory=$2 torch_option=${3:-}
get_site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install_packages() { "$directory/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }

"$python" -m venv --clear --without-pip "$directory"
echo "import site; site.addsitedir('$(get_site_packages "$python")')" \
  >"$(get_site_packages "$directory/bin/python")/locked.pth"

if [[ $torch_option == --upgrade-torch ]]; then
  # torch finds its CUDA libraries by a relative path, so it cannot use the inherited ones.
  install_packages --ignore-installed torch torchvision
fi

"$python" - >"$directory/requirements.txt" <<'PYTHON'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
# fastload does not require these, but replaces or bypasses their functions.
compared_libraries = "datasets h5py opencv-python-headless pandas pyarrow soundfile torchcodec webdataset".split()
for requirement in [*project["dependencies"], *extras["turbojpeg"], *extras["frameworks"], *compared_libraries]:
    if re.match(r"[\w.-]+", requirement)[0] != "torch":
        print(requirement)
PYTHON
"$directory/bin/python" -m pip freeze | grep -E '^(torch|torchvision)==' >"$directory/constraints.txt"
install_packages --upgrade --requirement "$directory/requirements.txt" --constraint "$directory/constraints.txt"
echo "Installed over the locked packages:"
"$directory/bin/python" -m pip freeze --local
