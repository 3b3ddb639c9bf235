# Each target sets up the environment that it needs in VENV. To use a Python that already has the
# dependencies, name it: `make test PYTHON=python`.
VENV ?= .venv
PINS ?=
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)
PYTEST = $(PYTHON) -m pytest -n 2 --dist worksteal
EXTRAS ?= test,lint,docs
WITHOUT_GPU := import torch; print('' if torch.cuda.is_available() else '-m simulator --cuda')
# Python compiles the modules that are used and keeps them, which saves each later process seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-kernels test test-plain test-wide test-integration test-oldest check-wheel lint docs audit audit-compiled audit-oldest bench sweep gpu-check

demo: $(READY)
	$(PYTHON) -m examples.triplet_mnist $(ARGS)

demo-kernels: $(READY)
	TRITONOPS_BACKEND=triton $(PYTHON) $$($(PYTHON) -c "$(WITHOUT_GPU)") -m examples.triplet_mnist --device cuda $(ARGS)

# The second run has what needs CUDA tensors, and the manual's examples. A real GPU has had them.
test: $(READY)
	$(PYTEST) -m "not wide and not integration" $(ARGS)
	[ -z "$$($(PYTHON) -c "$(WITHOUT_GPU)")" ] || SIMULATOR_GPUS=2 $(PYTEST) -m "cuda or stand_in or manual" $(ARGS)

# A part of the tests with the accelerator off.
PLAIN = tests/runtime tests/compat tests/layers tests/gpu/test_gpu.py
test-plain: $(READY)
	TRITONOPS_FAST=0 $(MAKE) test ARGS="$(PLAIN) $(ARGS)"

# Sweeps over many dtypes, layouts and options.
test-wide: $(READY)
	$(PYTEST) -m wide $(ARGS)

# Whole training runs, and other libraries' trainers and models. Some download from huggingface.co.
test-integration: $(READY)
	$(PYTEST) -m integration $(ARGS)

# The GPU check's rehearsal, on the oldest torch and with no optional package.
test-oldest: .venv-oldest/ready
	$(MAKE) gpu-check VENV=.venv-oldest ARGS=--rehearse

check-wheel:
	.ci/check-wheel

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# The manual as a site, in out/site. A broken link or a malformed docstring fails the build.
docs: $(READY)
	$(PYTHON) -m mkdocs build --strict

audit: $(READY)
	KINETO_LOG_LEVEL=6 $(PYTHON) -m perf.audit $(ARGS)

audit-compiled: $(READY)
	$(PYTHON) -m perf.fragments $(ARGS)

# The oldest Triton makes other code of the same kernels.
audit-oldest: .venv-oldest/ready
	$(MAKE) audit VENV=.venv-oldest ARGS="--targets sm_90 --out out/audit-oldest.md $(ARGS)"

bench: $(READY) $(READY:ready=rivals)
	$(PYTHON) -m perf.host
	$(PYTHON) -m perf.on_host
	$(PYTHON) -m perf.bench $(ARGS)

sweep: $(READY)
	$(PYTHON) -m perf.sweep $(ARGS)

# Installs nothing: it takes the environment if there is one, and otherwise the system's Python.
gpu-check:
	$(if $(READY),$(or $(wildcard $(PYTHON)),python3),$(PYTHON)) -m perf.gpu_check $(ARGS)

$(VENV)/rivals: $(VENV)/ready
	$(VENV)/bin/python -m pip install --quiet -e ".[bench]"
	touch $@

.venv-oldest/ready: EXTRAS = pytest
.venv-oldest/ready: PINS = torch==2.11.* triton==3.6.*
$(sort $(VENV)/ready .venv-oldest/ready): pyproject.toml
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile -e ".[$(EXTRAS)]" $(PINS)
	touch $@
