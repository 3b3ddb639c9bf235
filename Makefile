# Each target sets up the environment that it needs in VENV. To use a Python that already has the
# dependencies, name it: `make test PYTHON=python`.
VENV ?= .venv
PINS ?=
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)

.PHONY: demo demo-kernels test test-oldest lint

demo: $(READY)
	$(PYTHON) -m examples.triplet_mnist $(ARGS)

demo-kernels: $(READY)
	TRITON_INTERPRET=1 TRITONOPS_BACKEND=triton $(PYTHON) -m examples.triplet_mnist \
		--device cpu --steps 20 $(ARGS)

test: $(READY)
	$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.11.* triton==3.6.*"

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -e ".[test,lint]" $(PINS)
	touch $@
