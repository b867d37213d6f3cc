SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SIMD := $(VENV)/pillow-simd
OLDEST := $(VENV)/oldest
NEWER := $(VENV)/python-newer
TOOLS := $(VENV)/wheel-tools
LATEST := $(VENV)/latest
UV := $(VENV)/uv
# More than the cores of a small machine, since many tests wait on servers and timeouts.
PROCESSES ?= 3
PYTEST_OPTIONS := --quiet --numprocesses $(PROCESSES) --dist worksteal
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS)
AGAINST_PILLOW := $(addprefix tests/image/test_,jpeg.py operations.py resize_and_blur.py) \
	$(addprefix tests/tracing/test_,pillow_files.py generated_programs.py transform_pipelines.py) \
	tests/device/test_gpu_decode.py::test_batch_stays_on_the_device_without_a_data_race \
	--skip-probation -k "not precomputed and not hugging_face and not timm_loader"
# These fork the most, which is a third quicker in a process that has imported no framework.
FORKING := $(addprefix tests/,test_loader.py cache device iterator storage/remote workers) \
	$(addprefix tests/checkpoint/test_,resumable_loader.py reshard.py)
QUICK := $(addprefix tests/,test_loader.py fetch samplers) \
	$(addprefix tests/checkpoint/test_,resumable_loader.py reshard.py) \
	$(addprefix tests/,iterator/test_multiprocess.py workers/test_serialization.py) \
	$(addprefix tests/,device/test_prefetcher.py profiler/test_report.py) \
	$(addprefix tests/tracing/test_,trace.py compiled_compose.py generated_programs.py) \
	$(addprefix tests/storage/test_,pack_format.py disk_cache.py lmdb_third_party.py) \
	$(addprefix tests/packing/test_,writer.py sources.py table.py) \
	-k "not spawn_and_forkserver"
# The comparisons with torch and with each library whose work fastload replaces or bypasses.
AGAINST_LIBRARIES := $(addprefix tests/,image tracing vectorize storage/datasets cache/test_decoders.py) \
	$(addprefix tests/checkpoint/test_,replay.py hugging_face.py) \
	tests/verification/test_self_tests.py tests/system/test_patch_registry.py

# Many tests start a new Python, which would otherwise compile torch again each time.
unexport PYTHONDONTWRITEBYTECODE

# The oldest version that pyproject.toml allows of each dependency but torch.
FLOORS = $(shell sed -nE '/^dependencies/,/^]/ {/"torch>/d; s/^ *"([a-z-]+)>=([0-9.]+).*/\1==\2/p}' pyproject.toml)

LOCK := requirements.lock
# `make lock` upgrades every package but these. PyTurboJPEG 2 cannot load Debian 12's libturbojpeg.
LOCK_CONSTRAINTS := torch==2.14.1 torchvision==0.29.1 PyTurboJPEG==1.8.3
INSTALL_LOCKED := $(BIN)/pip install --quiet --no-compile --constraint $(LOCK)
INSTALL_TO_TARGET := $(PYTHON) -m pip install --quiet --disable-pip-version-check --root-user-action ignore --target
# --constraint does not reach an isolated build. Older pips pass on the first variable, and newer ones the second.
LOCKED_BUILD := PIP_CONSTRAINT=$(LOCK) PIP_BUILD_CONSTRAINT=$(LOCK)

PEERS := .venv-peers

# `make test-NAME` runs the tests in .venv-NAME. Kaggle has Python 3.12 and torch 2.10, and Colab the newest.
VERSIONS := torch-2.6 torch-2.10 torch-newest python-3.12 python-3.13
# With a newer numpy, this torch's own loader cannot collate numpy's booleans, so it is no oracle.
TORCH.torch-2.6 := torch==2.6.* torchvision==0.21.* numpy==2.2.*
TORCH.torch-2.10 := torch==2.10.* torchvision==0.25.*
TORCH.torch-newest := --upgrade torch torchvision
TORCH.python-3.12 := $(TORCH.torch-2.10)
TORCH.python-3.13 := $(TORCH.torch-newest)
PYTHON.python-3.12 := python3.12
PYTHON.python-3.13 := python3.13

SOURCES := pyproject.toml $(LOCK) $(wildcard fastload/image/csrc/*.* fastload/image/csrc/x86/* fastload/image/*/arithmetic.h)

.PHONY: demo bench bench-remote peers test test-quick test-forkserver test-variants test-simd test-oldest \
	test-no-kernel test-sanitized test-install wheel test-wheel test-arm lint downloads lock \
	test-latest test-latest-locked-torch $(VERSIONS:%=test-%)

# One venv has two stamp files, so that torch is installed once. The dev extra includes the demo extra.
$(VENV)/.demo-ready: EXTRA := demo
$(VENV)/.ready: EXTRA := dev
$(VENV)/.demo-ready $(VENV)/.ready: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL_LOCKED) setuptools
	$(INSTALL_LOCKED) --no-build-isolation --editable '.[$(EXTRA)]'
	touch $(sort $(VENV)/.demo-ready $@)

# Each torch release pins its own CUDA libraries and sympy. torchcodec is built for newer releases than 2.10.
$(VERSIONS:%=.venv-%/.ready): .venv-%/.ready: $(SOURCES)
	$(or $(PYTHON.$*),$(PYTHON)) -m venv $(@D)
	grep -vE '^((torch|torchvision|torchcodec|triton|sympy|numpy|setuptools)==|nvidia-|cuda-)' $(LOCK) > $(@D)/$(LOCK)
	set -f; $(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/$(LOCK) $(TORCH.$*) --editable '.[dev]'
	$(if $(filter torch==%,$(TORCH.$*)),$(@D)/bin/pip uninstall --quiet --yes torchcodec)
	touch $@

# Resolves for every platform and for Python 3.11 and later. LOCK_OPTIONS= keeps the pins that are still valid.
LOCK_OPTIONS ?= --upgrade
lock:
	$(INSTALL_TO_TARGET) $(UV) --upgrade uv
	printf '%s\n' $(LOCK_CONSTRAINTS) | $(UV)/bin/uv pip compile pyproject.toml --constraints - $(LOCK_OPTIONS) \
		--all-extras --group build --group wheel-tools --group pillow-simd --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --quiet --output-file $(LOCK)

# None of these needs the venv, so they can be fetched while it is built.
downloads: $(SIMD) $(OLDEST) $(TOOLS)
$(SIMD): $(LOCK)
	rm -rf $@
	$(LOCKED_BUILD) $(INSTALL_TO_TARGET) $@ --no-deps pillow-simd
$(OLDEST): pyproject.toml
	rm -rf $@
	$(INSTALL_TO_TARGET) $@ --no-deps $(FLOORS)
$(TOOLS): $(LOCK)
	rm -rf $@
	$(INSTALL_TO_TARGET) $@ --constraint $(LOCK) auditwheel patchelf
$(NEWER):
	micromamba create --yes --quiet -p $(abspath $@) -c conda-forge python=3.14 pip

demo: $(VENV)/.demo-ready
	$(BIN)/python -m benchmarks.demo $(if $(DATA),"$(DATA)")

# The GPU's kernels run on the host, which needs g++.
test: $(VENV)/.ready
	$(PYTEST) $(FORKING)
	$(PYTEST) $(addprefix --ignore ,$(FORKING))

# Finishes within two minutes on two cores: no servers, no frameworks and few examples.
test-quick: $(VENV)/.ready
	EXAMPLES_PERCENT=10 $(PYTEST) $(QUICK)

# Python 3.14's default. TESTS chooses a part.
test-forkserver: $(VENV)/.ready
	$(PYTEST) --start-method forkserver $(TESTS)

# The cold cases need root and Debian's fuse3, libfuse3-dev, pkg-config and e2fsprogs.
bench: $(VENV)/.ready
	$(INSTALL_LOCKED) matplotlib albumentations nibabel open_clip_torch
	$(BIN)/python -m benchmarks.pipelines $(if $(DATA),--photos "$(DATA)")
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.suite $(if $(DATA),--photos "$(DATA)") $(ARGS)

# Needs SeaweedFS's `weed` on the path (conda-forge's seaweedfs), and curl for WebDataset.
bench-remote: $(VENV)/.ready
	$(INSTALL_LOCKED) litdata
	$(BIN)/python -m benchmarks.remote $(if $(DATA),--photos "$(DATA)") $(ARGS)

# FFCV needs g++ and Debian's libopencv-dev and libturbojpeg0-dev. A peer that fails to install is skipped.
peers:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint $(LOCK) . torchvision h5py psutil rich webdataset
	-$(PEERS)/bin/pip install --quiet nvidia-dali-cuda130
	-$(PEERS)/bin/pip install --quiet --no-deps --target $(PEERS)/pillow-simd pillow-simd
	-$(PEERS)/bin/pip install --quiet setuptools wheel numba opencv-python-headless
	-$(PEERS)/bin/pip install --quiet --no-build-isolation ffcv

# Needs libturbojpeg, and a compiler with libjpeg's and zlib's headers.
test-variants: test-simd test-oldest test-no-kernel
test-simd test-oldest test-no-kernel: export EXAMPLES_PERCENT = 20

test-simd: $(VENV)/.ready $(SIMD)
	PYTHONPATH=$(SIMD) $(PYTEST) $(AGAINST_PILLOW)

test-oldest: $(VENV)/.ready $(OLDEST)
	PYTHONPATH=$(OLDEST) $(PYTEST) $(AGAINST_PILLOW)
	PYTHONPATH=$(OLDEST) $(PYTEST) tests/packing/test_sample_records.py tests/storage/test_lmdb_third_party.py \
		tests/storage/remote/test_packs.py -k "not remote or (fetched_once and ranges)"

test-latest-locked-torch: export EXAMPLES_PERCENT = 5
# CI's time limit excludes the slowest tests, which `make test` runs on the locked releases.
test-latest-locked-torch: LATEST_FILTER := -k "not (timm_loader or every_color or \
	corrupt_file or two_ranks or (test_replay and not hugging_face))"
# Both resolve the newest releases on each run. The first downloads torch, several GB, so CI runs the second.
test-latest test-latest-locked-torch: $(VENV)/.ready
	bash tests/create_latest_venv.sh $(BIN)/python $(LATEST) $(if $(filter test-latest,$@),--upgrade-torch)
	$(LATEST)/bin/python -m fastload doctor
	$(LATEST)/bin/python -m pytest $(PYTEST_OPTIONS) --skip-probation $(AGAINST_LIBRARIES) $(LATEST_FILTER)

# Each downloads several GB, so CI leaves them out. TESTS chooses a part.
$(VERSIONS:%=test-%): test-%: .venv-%/.ready
	.venv-$*/bin/pytest $(PYTEST_OPTIONS) --skip-probation $(TESTS)

test-no-kernel: $(VENV)/.ready
	FASTLOAD_JPEG=pyturbojpeg FASTLOAD_KERNEL=0 $(PYTEST) $(AGAINST_PILLOW)

# Needs gcc's libasan and libubsan.
test-sanitized: $(VENV)/.ready
	bash tests/sanitized.sh $(BIN)/python

test-install: wheel
	bash tests/install.sh $(BIN)/python

# A manylinux wheel for this machine, in dist/. cibuildwheel builds the other platforms', from pyproject.toml.
wheel: $(VENV)/.ready $(TOOLS)
	rm -rf dist
	$(BIN)/python -m build --no-isolation --outdir dist/plain >/dev/null
	PATH=$(TOOLS)/bin:$$PATH PYTHONPATH=$(TOOLS) $(BIN)/python -m auditwheel repair --wheel-dir dist dist/plain/*.whl
	rm -r dist/plain

# NEWER_PYTHON names one. Otherwise micromamba fetches one from conda-forge.
test-wheel: wheel $(if $(NEWER_PYTHON),,$(NEWER))
	bash tests/wheel.sh $(or $(NEWER_PYTHON),$(NEWER)/bin/python)

# Needs Debian's gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
test-arm:
	aarch64-linux-gnu-gcc -shared -fPIC -O3 -Wall -Werror -ffp-contract=off -o /dev/null fastload/image/csrc/module.c \
		-I"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
