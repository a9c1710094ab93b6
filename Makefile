# Each target creates the virtual environment and installs what it needs. For other versions:
#   make suite VENV=.venv-2.9 PYTHON=python3.12 PINS=torch==2.9.1
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
PINS ?=
ARGS ?=

# The installs build into one checkout.
.NOTPARALLEL:
# Compiling all of torch's bytecode takes minutes, so pip skips it and Python keeps what it imports.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --no-compile
CSRC := $(shell find csrc -type f)
CPP := $(CSRC) $(wildcard tests/emulator/*.[hc]* tests/mock_gpu/*.h tests/mock_gpu/*.cpp) \
    tests/wheels/nvcuda.c
OLD_SKRL := $(VENV)/skrl-1.4.3
# The tests that cross skrl's two APIs. On the old one, `make slow` runs the others.
ACROSS_SKRL := tests/skrl/models tests/cli/test_stored.py \
    $(patsubst %,tests/skrl/test_%.py,environments evaluation previous_step) \
    $(patsubst %,tests/skrl/agents/test_%.py,agents checkpoints deterministic ppo sac time_limits) \
    $(patsubst %,tests/skrl/runner/test_%.py,configuration deterministic runner)
COMPILES := tests/backends/cuda/test_compiles.py tests/backends/test_triton_compiles.py \
  tests/backends/test_scan_compiles.py
# Later releases want torch 2.8 or 2.11, and pip gives up before it finds these.
FOR_OLD_TORCH := 'sb3-contrib<2.9' 'tensordict<0.15'
# Workers share the cores, so an idle thread must not spin.
PYTEST := env OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
ON_OLD_SKRL := PYTHONPATH=$(abspath $(OLD_SKRL))
NO_GPU := CUDA_VISIBLE_DEVICES=
# The machine's own, or else the mock.
A_GPU = $(shell $(BIN)/python -c 'import torch; torch.cuda.init()' 2>/dev/null \
    || echo $(BIN)/python -m tests.mock_gpu)

.PHONY: demo test test-full suite slow compiles oldest isaac middle \
    lint format docs benchmark wheels

demo: $(VENV)/skrl.installed
	$(BIN)/fastrnn train $(ARGS)

test: lint docs suite

test-full: test slow compiles frameworks test-wheels oldest isaac middle

suite: $(VENV)/dev.installed $(OLD_SKRL)
	$(NO_GPU) $(ON_OLD_SKRL) $(PYTEST) -m 'not slow and not gpu_code' $(ACROSS_SKRL)
	$(NO_GPU) $(PYTEST) -m 'not slow and not gpu_code' $(ARGS)
	$(A_GPU) $(PYTEST) -m 'not slow and device and not cpu_code' $(ARGS)

# The third is one process: some of its tests take gigabytes, and some build in the checkout.
slow: $(VENV)/dev.installed $(OLD_SKRL)
	$(NO_GPU) $(ON_OLD_SKRL) $(PYTEST) tests/skrl tests/cli
	$(ON_OLD_SKRL) $(A_GPU) $(PYTEST) -m 'not slow and device' tests/skrl tests/cli
	$(NO_GPU) $(BIN)/pytest -m 'slow and not gpu_code' $(COMPILES:%=--ignore %) $(ARGS)
	$(A_GPU) $(PYTEST) -m 'slow and device and not cpu_code' $(ARGS)

compiles: $(VENV)/dev.installed
	$(PYTEST) -m slow $(COMPILES) $(ARGS)

include tests/frameworks/versions.mk
include release/dist.mk

# Triton 3.1, which comes with this torch, has an interpreter that needs NumPy 1.
oldest:
	$(MAKE) suite slow compiles VENV=.venv-2.5 PYTHON=$(OLDEST_PYTHON) \
	    PINS="torch==2.5.1 'numpy<2' $(FOR_OLD_TORCH)"

# Isaac Sim's torch.
isaac:
	$(MAKE) suite slow compiles VENV=.venv-2.7 PINS="torch==2.7.1 $(FOR_OLD_TORCH)"

middle:
	$(MAKE) suite slow compiles VENV=.venv-2.11 PINS=torch==2.11.0

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -n auto
	$(BIN)/clang-format --dry-run -Werror $(CPP)

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

docs: $(VENV)/dev.installed
	$(BIN)/sphinx-build -q -W --keep-going -E -d build/doctrees docs site

benchmark: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks.run --stages benchmarks $(ARGS)

# For `python -m benchmarks.run` on a machine with no network.
wheels: | $(BIN)/python
	rm -rf .wheels
	$(BIN)/pip download --no-deps --only-binary :all: -d .wheels -r benchmarks/offline.txt $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(OLD_SKRL): | $(BIN)/python
	$(INSTALL) --no-deps --target $@ skrl==1.4.3

$(VENV)/%.installed: pyproject.toml setup.py $(CSRC) | $(BIN)/python
	$(INSTALL) -e '.[$*]' $(PINS)
	$(if $(filter dev,$*),$(INSTALL) --no-deps rsl-rl-lib==$(RSL_RL))
	touch $@
