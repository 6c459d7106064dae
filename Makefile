MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
PYTHON ?= python3
export MODEL PROMPT

# Nothing is compiled to bytecode as it is installed, so the tests' many processes share this cache.
export PYTHONPYCACHEPREFIX := $(abspath build/bytecode)
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# Compiling every module of torch and transformers to bytecode would take longer than the rest.
PIP := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --no-compile --disable-pip-version-check -c constraints.txt
PROJECT := --no-build-isolation --config-settings=build-dir=build/editable --editable
KERNELS := $(wildcard polyrail/devices/cpu/csrc/*)
NATIVE := $(shell find polyrail tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run bench test suite model-suite quick-rows lint format dev

run: .venv/installed
	$(BIN)/polyrail generate --model "$$MODEL" --prompt "$$PROMPT" --max-tokens 200

# Options go in BENCH, as in `make bench BENCH="--suites 360m --bits 4"`.
bench: dev
	$(BIN)/python benchmarks/against_peers.py $(BENCH)

# The parts run two at a time, longest first, so torch's idle threads must sleep and not spin.
test: dev
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory \
		suite quick-rows model-suite lint

suite: dev
	$(BIN)/pytest -q --ignore tests/models --ignore tests/train

model-suite: dev
	$(BIN)/pytest -q tests/models tests/train

quick-rows: dev
	MAKEFLAGS= $(BIN)/python ci/run --quick

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: dev
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

dev: .venv/installed-dev

# jieba comes as source, and builds with this environment's setuptools.
.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --quiet scikit-build-core nanobind cmake ninja 'setuptools>=70.1'
	touch $@

.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(KERNELS)
	@echo "Installing Polyrail, and compiling the kernels for this CPU. This happens once."
	$(PIP) --config-settings=cmake.define.POLYRAIL_BUILDS=best $(PROJECT) .
	touch $@

# Here a kernel that does not compile is an error, not a reason to fall back.
.venv/installed-dev: .venv/tools pyproject.toml CMakeLists.txt $(KERNELS)
	@echo "Installing the development tools, and compiling each build that this CPU can run."
	POLYRAIL_REQUIRE_KERNELS=1 $(PIP) --quiet --config-settings=cmake.define.POLYRAIL_BUILDS=runnable $(PROJECT) ".[dev]"
	touch $@ .venv/installed
