# Each target but gpu-check installs what it needs into a local virtual environment, the first time it runs.
# The default Python is that of .python-version if it runs: a pyenv shim can be on the PATH and still fail.
PREFERRED_PYTHON := python$(shell cat .python-version 2>/dev/null || echo 3)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2

# `cuda12` or `cuda13` where there is a supported NVIDIA GPU, and nothing elsewhere.
CUPY = $(shell $(BIN)/python -c "from dlcore.backends.cuda import cupy_extra; print(cupy_extra() or '')")

# The environment's Python once there is one, and until then $(PYTHON).
ACTIVE_PYTHON = $(or $(wildcard $(BIN)/python),$(PYTHON))
PYTHON_FIX = $(if $(wildcard $(BIN)/python),delete $(VENV) and )run make with PYTHON= a newer one
VERSION_OF = $$($(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

.PHONY: train test test-cuda test-full lint bench bench-wide gpu-check check-python

train: $(VENV)/.with-cupy
	$(BIN)/python -m dlcore train $(ARGS)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow and not network" $(ARGS)

test-cuda: $(VENV)/.with-test
	$(PYTEST) -m "cuda and not slow and not network" $(ARGS)

test-full: $(VENV)/.with-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m bench $(ARGS)

bench-wide: $(VENV)/.with-bench
	$(BIN)/python -m bench.wide $(ARGS)

# It installs nothing.
gpu-check: check-python
	$(ACTIVE_PYTHON) -m bench.gpu_check $(ARGS)

# It runs before the environment is made, so that an old Python leaves none behind.
check-python:
	@version=$(call VERSION_OF,$(ACTIVE_PYTHON)) || exit 1; \
	if ! $(ACTIVE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then \
	  echo "dlcore needs Python 3.12 or later, and $(ACTIVE_PYTHON) is $$version: $(PYTHON_FIX)" >&2; exit 1; \
	elif [ "$(origin PYTHON)" = "command line" ] && [ "$(call VERSION_OF,$(PYTHON))" != "$$version" ]; then \
	  echo "$(VENV) has Python $$version, unlike $(PYTHON): delete it, or name another with VENV=" >&2; exit 1; \
	fi

$(BIN)/pip: | check-python
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-base: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.with-cupy: $(VENV)/.with-base
	$(if $(CUPY),$(BIN)/pip install -e ".[$(CUPY)]")
	touch $@

$(VENV)/.with-test: $(VENV)/.with-base
	$(BIN)/pip install -e ".[test,$(or $(CUPY),cuda-host)]"
	touch $@

$(VENV)/.with-lint: $(VENV)/.with-base
	$(BIN)/pip install -e ".[lint]"
	touch $@

$(VENV)/.with-bench: $(VENV)/.with-base
	$(BIN)/pip install -e ".[bench$(CUPY:%=,%)]"
	touch $@
