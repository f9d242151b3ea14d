PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each release of FastDeploy has requirements of its own, and so an environment of its own.
FASTDEPLOY_RELEASE := $(shell sed -n 's/.*"FASTDEPLOY_VERSION", "\([0-9]*\.[0-9]*\).*/\1/p' '$(FASTDEPLOY_SOURCE)/setup.py' 2>/dev/null)
FASTDEPLOY_REQUIREMENTS := tests/in_fastdeploy/requirements/$(FASTDEPLOY_RELEASE).txt
FASTDEPLOY_VENV ?= .venv-fastdeploy-$(FASTDEPLOY_RELEASE)
# Name another interpreter to use an environment that exists already.
FASTDEPLOY_PYTHON ?= $(FASTDEPLOY_VENV)/bin/python
FASTDEPLOY_INSTALLED := $(if $(filter file,$(origin FASTDEPLOY_PYTHON)),$(FASTDEPLOY_VENV)/installed)
SM ?= 90
IN_FASTDEPLOY = STAND_IN_SM=$(SM) $(FASTDEPLOY_PYTHON) -m tests.in_fastdeploy.sandbox '$(FASTDEPLOY_SOURCE)'
PADDLENLP_VENV ?= .venv-paddlenlp
GPU_CHECK_VENV ?= .venv-gpu-check
QUANTIZED_VENV ?= .venv-quantized
CLUSTER_VENV ?= .venv-cluster
PEERS_VENV ?= .venv-peers
PARALLEL ?= --numprocesses 2 --dist worksteal
PORT ?= 8180
FASTDEPLOY_TESTS = $(IN_FASTDEPLOY) test -o testpaths=tests/in_fastdeploy $(subst worksteal,loadgroup,$(PARALLEL))
NATIVE_SOURCES := $(shell find custom_ops tests/arm tests/cuda/emulator tools/gpu_check -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo accuracy compare test test-pages test-manual test-arm test-cuda test-gpu-check test-fastdeploy test-fastdeploy-quick test-paddlenlp test-quantized test-cluster serve-fastdeploy-cpu lint format

demo: $(VENV)/installed  ## Turn a PDF with a formula and a scan into Markdown, with the real granite-docling
	@rm -rf build/demo
	$(BIN)/fastdeploy-vl parse ibm-granite/granite-docling-258M examples/report.pdf -o build/demo --draw
	@cat build/demo/report.md

accuracy: $(VENV)/installed  ## Parse a folder with the real granite-docling, and score it: PAGES=... [MODEL=...] [FLAGS=...]
	@test -d '$(PAGES)' || { echo 'Set PAGES to a folder of documents' >&2; exit 2; }
	@rm -rf build/accuracy
	@# Status 1 means that some pages failed, which the scores then count.
	$(BIN)/fastdeploy-vl parse '$(or $(MODEL),ibm-granite/granite-docling-258M)' '$(PAGES)' -o build/accuracy \
		$(if $(shell test -f '$(PAGES)/schema.json' && echo found),--schema '$(PAGES)/schema.json') $(FLAGS) >/dev/null || test $$? = 1
	$(BIN)/python -m tools.accuracy score '$(PAGES)' build/accuracy

compare: $(VENV)/installed $(PEERS_VENV)/installed  ## Time and score both ways of reading beside the peers: PAGES=... [READERS=...]
	@test -d '$(PAGES)' || { echo 'Set PAGES to a folder of PDFs' >&2; exit 2; }
	@rm -rf build/compare
	$(BIN)/python -m tools.accuracy compare '$(PAGES)' build/compare --peers $(PEERS_VENV)/bin/python $(if $(READERS),--readers $(READERS))

test: $(VENV)/installed  ## Offline: make test TESTS='-m "not download"'
	$(BIN)/python -m pytest $(PARALLEL) $(TESTS)

test-pages: $(VENV)/installed  ## Whole pages on real weights
	$(BIN)/python -m pytest tests/pages $(TESTS)

test-manual: $(VENV)/installed  ## The examples in README.md and docs/; needs port 8000
	$(BIN)/python -m pytest tests/manual $(TESTS)

test-arm: $(VENV)/installed  ## The kernels for Arm: needs qemu-user and g++-aarch64-linux-gnu
	$(BIN)/python -m pytest tests/arm $(TESTS)

test-cuda: $(VENV)/installed  ## Compile and emulate the CUDA kernels: needs nvcc and g++ 12, but no GPU
	$(BIN)/python -m pytest tests/cuda $(TESTS)

test-gpu-check: $(GPU_CHECK_VENV)/installed  ## All of tools.gpu_check on the emulator, and faults that it must find
	$(GPU_CHECK_VENV)/bin/python -m pytest --confcutdir tests/gpu_check tests/gpu_check $(TESTS)

ifneq ($(filter test-fastdeploy test-fastdeploy-quick serve-fastdeploy-cpu,$(MAKECMDGOALS)),)
$(if $(wildcard $(FASTDEPLOY_REQUIREMENTS)),,$(error Set FASTDEPLOY_SOURCE to a checkout of FastDeploy 2.5 or 2.6; it need not be built))
endif
ifneq ($(filter serve-fastdeploy-cpu,$(MAKECMDGOALS)),)
$(if $(MODEL),,$(error Set MODEL to a checkpoint's folder or its name on Hugging Face))
endif

test-fastdeploy: $(FASTDEPLOY_INSTALLED)  ## FastDeploy's Python code on the CPU, with stand-ins for its kernels
	$(FASTDEPLOY_TESTS) $(TESTS)

test-fastdeploy-quick: $(FASTDEPLOY_INSTALLED)  ## The part of it for daily use
	$(FASTDEPLOY_TESTS) -m 'not slow' $(TESTS)

serve-fastdeploy-cpu: $(FASTDEPLOY_INSTALLED)  ## Its API server in the same way: MODEL=... [PORT=...] [FLAGS=...] [SM=80]
	$(IN_FASTDEPLOY) serve '$(MODEL)' $(PORT) $(FLAGS)

test-paddlenlp: $(PADDLENLP_VENV)/installed  ## PaddleNLP loads what --language-model-only writes
	$(PADDLENLP_VENV)/bin/python -m pytest tests/conversion/test_in_paddlenlp.py $(TESTS)

test-quantized: $(QUANTIZED_VENV)/installed  ## Checkpoints that compressed-tensors, bitsandbytes and auto-round write
	$(QUANTIZED_VENV)/bin/python -m pytest tests/quantizers $(TESTS)

test-cluster: $(CLUSTER_VENV)/installed  ## Shards and two Ray nodes over S3: needs SeaweedFS's weed, unshare and ip
	$(CLUSTER_VENV)/bin/python -m tests.cluster.sandbox $(TESTS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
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

$(PADDLENLP_VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(PADDLENLP_VENV)
	$(PADDLENLP_VENV)/bin/python -m pip install --quiet --editable '.[cpu,test,paddlenlp]'
	@# The tests would be skipped if this failed.
	$(PADDLENLP_VENV)/bin/python -c 'import paddlenlp'
	@touch $@

# The quantizers need torch, which the package itself never imports.
$(QUANTIZED_VENV)/installed: pyproject.toml setup.py tests/quantizers/requirements.txt
	$(PYTHON) -m venv $(QUANTIZED_VENV)
	$(QUANTIZED_VENV)/bin/python -m pip install --quiet -r tests/quantizers/requirements.txt --editable '.[cpu]'
	@touch $@

$(CLUSTER_VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(CLUSTER_VENV)
	$(CLUSTER_VENV)/bin/python -m pip install --quiet --editable '.[cpu,test,ray,s3]'
	@# s3fs allows only some versions of botocore, and pip would take minutes to find the boto3 for them.
	$(CLUSTER_VENV)/bin/python -m pip install --quiet 'moto[s3]' flask flask-cors \
		"boto3==$$($(CLUSTER_VENV)/bin/python -c 'import botocore; print(botocore.__version__)')"
	@touch $@

# PyMuPDF's licence is not ours, so the other readers have an environment of their own.
$(PEERS_VENV)/installed:
	$(PYTHON) -m venv $(PEERS_VENV)
	$(PEERS_VENV)/bin/python -m pip install --quiet pymupdf4llm==2.2 pymupdf-layout==2.2 liteparse==2.18.0
	@touch $@

# Without Paddle and the package's other dependencies, as on a GPU machine that has only torch.
$(GPU_CHECK_VENV)/installed: tools/gpu_check/requirements.txt
	$(PYTHON) -m venv $(GPU_CHECK_VENV)
	$(GPU_CHECK_VENV)/bin/python -m pip install --quiet -r $< torch==2.13.0 pytest
	@touch $@

$(FASTDEPLOY_VENV)/installed: pyproject.toml setup.py $(wildcard tests/in_fastdeploy/requirements/*.txt)
	$(PYTHON) -m venv $(FASTDEPLOY_VENV)
	$(FASTDEPLOY_VENV)/bin/python -m pip install --quiet -r $(FASTDEPLOY_REQUIREMENTS) --editable '.[test]'
	@# The recordings need Pillow 13's resizing. MoviePy asks for an older one, but no video is decoded.
	$(FASTDEPLOY_VENV)/bin/python -m pip install --quiet --no-warn-conflicts 'pillow>=13'
	@touch $@
