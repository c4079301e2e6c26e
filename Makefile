PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
export CMAKE_ARGS ?= -DPYSTATE_WERROR=ON
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: build demo test test-all lint format bench bench-once gpu-check gpu-emulated clean

$(VENV)/ready: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

build: $(VENV)/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/pystate demo

# A file's tests share their ranks and models, so each file stays on one worker.
# Tests start many interpreters, which would each compile the package without its bytecode.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses auto --maxprocesses 8 --dist loadfile

test: build
	$(PYTEST) -m "not slow" $(ARGS)

test-all: build
	$(PYTEST) $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/ready
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# The last transformers that has DistributedTensorGatherer, beside the current one.
OLD_PEER := build/transformers-4.57
$(OLD_PEER): | $(VENV)/ready
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.57.6

# Only a whole run rewrites the manual's figures.
bench: build $(OLD_PEER)
	$(BIN)/pytest benchmarks --benchmark-quiet $(or $(ARGS),--into-docs)

# Checks the benchmarks' results, without timing.
bench-once: build $(OLD_PEER)
	$(BIN)/pytest benchmarks --benchmark-disable $(ARGS)

# Uses the caller's own Python, with its CUDA build of torch, and downloads nothing.
gpu-check: PATH := $(subst $(BIN):,,$(PATH))
gpu-check:
	$(PYTHON) scripts/gpu_check.py

CUDA_VENV := .venv-cuda
$(CUDA_VENV)/ready: requirements-dev.txt tests/emulator/requirements.txt
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' requirements-dev.txt | cat - tests/emulator/requirements.txt >$@.txt
	$(CUDA_VENV)/bin/python -m pip install --quiet --requirement $@.txt
	mv $@.txt $@

# gpu-check on two emulated devices. With ARGS, only pytest on the GPU tests.
gpu-emulated: PATH := $(CURDIR)/$(CUDA_VENV)/bin:$(subst $(BIN):,,$(PATH))
gpu-emulated: $(CUDA_VENV)/ready
	CUDASIM_DEVICES=2 CUDASIM_TRAP=1 PYTHONDONTWRITEBYTECODE= tests/emulator/cudasim . \
		python $(if $(ARGS),-m pytest -m gpu $(ARGS),scripts/gpu_check.py)

clean:
	rm -rf build $(VENV) $(CUDA_VENV) pystate.egg-info pystate/kernels/*.so
