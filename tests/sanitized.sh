#!/usr/bin/env bash
# Usage: sanitized.sh PYTHON [FUZZ_SECONDS]
# Tests the C extension and the CPU kernel emulator, both built with AddressSanitizer and UBSan.
# With FUZZ_SECONDS, runs the fuzzer for that duration instead of the tests.
set -euo pipefail
python=$(realpath --no-symlinks "$1") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r fastload tests pyproject.toml "$work"
cd "$work"
rm -f fastload/image/_kernel*.so
export KERNEL_EMULATOR_FLAGS="-O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
"$python" -c 'from fastload.image.gpu.kernel_source import *; from tests.helpers.cpu_kernel_emulator import *; compile_kernels(get_kernel_source())' &
gcc -shared -fPIC $KERNEL_EMULATOR_FLAGS -O2 -Wall -Werror -ffp-contract=off \
  -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
  fastload/image/csrc/module.c -o "$work/kernel.so"
wait $!
mv kernel.so fastload/image/_kernel.abi3.so
# torch throws C++ exceptions, which the sanitizer can intercept only if libstdc++ is preloaded too.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) libstdc++.so.6"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc
if [[ $# -gt 1 ]]; then
  "$python" -m tests.device.fuzz_kernels "$2"
else
  EXAMPLES_PERCENT=40 "$python" -m pytest --quiet --capture=sys -k "not decode_with_turbojpeg and not every_color" tests/image/test_{jpeg,operations,restart_markers}.py \
    tests/device/test_kernels.py::test_{chains_of_operations,corrupt_file_matches_pillow_or_is_rejected}
fi
