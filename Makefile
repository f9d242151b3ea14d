PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(wildcard custom_ops/*/*)

.PHONY: demo test lint format

demo: $(VENV)/installed  ## Read an invoice with the real SmolVLM
	$(BIN)/fastdeploy-vl chat HuggingFaceTB/SmolVLM-256M-Instruct "Read the text." -i tests/golden/images/page.png

test: $(VENV)/installed  ## Offline: make test TESTS='-m "not download"'
	$(BIN)/python -m pytest $(TESTS)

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
