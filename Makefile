PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find custom_ops tests/cuda/emulator -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-cuda lint format

demo: $(VENV)/installed  ## Read an invoice with the real SmolVLM
	$(BIN)/fastdeploy-vl chat HuggingFaceTB/SmolVLM-256M-Instruct "Read the text." -i tests/golden/images/page.png

test: $(VENV)/installed  ## Offline: make test TESTS='-m "not download"'
	$(BIN)/python -m pytest $(TESTS)

test-cuda: $(VENV)/installed  ## Compile and emulate the CUDA kernels: needs nvcc and g++ 12, but no GPU
	$(BIN)/python -m pytest tests/cuda $(TESTS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(NATIVE_SOURCES)
	$(BIN)/python -m tools.compile_kernels

format: $(VENV)/installed-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[cpu,test]'
	@touch $@

$(VENV)/installed-lint: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	@touch $@
