PYTHON ?= python3
BIN := .venv/bin
# The build looks for CMake and Ninja on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE_SOURCES := CMakeLists.txt $(shell find ext prompts -type f)

.PHONY: run test test-slow lint bench install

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

install: .venv/built

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 scikit-build-core pybind11 cmake ninja
	touch $@

# The build folder is kept, so only what changed is compiled again.
.venv/built: .venv/tools pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build/editable --editable ".[dev]"
	touch $@
