# Each target but gpu-check installs what it needs into a local virtual environment, the first time it runs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2

# `cuda12` or `cuda13` where there is an NVIDIA driver, and nothing elsewhere.
CUPY = $(shell $(BIN)/python -c "from dlcore.backends.cuda import cupy_extra; print(cupy_extra() or '')")

.PHONY: train test test-cuda test-full lint bench bench-wide gpu-check

train: $(VENV)/.with-cupy
	$(BIN)/python -m dlcore train $(ARGS)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(ARGS)

test-cuda: $(VENV)/.with-test
	$(PYTEST) -m "cuda and not slow" $(ARGS)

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

# It installs nothing: it uses the environment above if there is one, and otherwise $(PYTHON) as it is.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check $(ARGS)

$(BIN)/pip:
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

$(VENV)/.with-bench: $(VENV)/.with-cupy
	$(BIN)/pip install -e ".[bench]"
	touch $@
