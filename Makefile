PYTHON ?= python3
BIN := .venv/bin
# The build looks for CMake and Ninja on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE_SOURCES := CMakeLists.txt $(shell find ext prompts -type f)

.PHONY: run test test-slow lint bench install cuda gpu-check gpu-wheels

# These are about the CPU, which `auto` would pass over for a GPU.
test test-slow bench: export CUDA_VISIBLE_DEVICES :=

run: install
	$(BIN)/treadle $(ARGS)

test: install
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_check wheels $(ARGS)

# Compiles every kernel for every architecture, which needs nvcc and no GPU. It installs nothing.
cuda: .venv/tools
	TREADLE_CUDA=ON $(BIN)/cmake -G Ninja -S . -B build/cuda -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	$(BIN)/cmake --build build/cuda --target _cuda

install: .venv/built

.venv/tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Treadle needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 scikit-build-core pybind11 cmake ninja
	touch $@

# The build folder is kept, so only what changed is compiled again.
.venv/built: .venv/tools pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build/editable --editable ".[dev]"
	touch $@
