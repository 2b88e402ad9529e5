PYTHON ?= python3
VENV ?= .venv
LOWEST := .venv-lowest
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test test-slow test-services test-lowest lint gpu-check gpu-rehearsal bench docs clean

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py demo

# Four processes keep two cores busy, since the scenarios often wait. Each further one would import torch again.
test: $(VENV)/.dev
	$(PYTEST) -n 4 --dist worksteal

test-slow: $(VENV)/.dev
	$(PYTEST) -n 2 --dist worksteal -m "slow and not service"

# Needs root, Debian and npm: the tests install and start real NFS, MooseFS, S3, Slurm and Grid Engine, and Azurite.
test-services: $(VENV)/.dev
	$(PYTEST) -m service

# The oldest releases that pyproject.toml allows. ARGS="-m 'not slow'" adds the tests on real services.
test-lowest: $(LOWEST)/bin/uv
	$(LOWEST)/bin/python -m tests.lowest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict shardrun

# With no network, run it in an environment that has the dependencies: python -m benchmarks.gpu --only checks
gpu-check: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu --only checks

gpu-rehearsal: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu --rehearse

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.docs.reference

clean:
	rm -rf $(VENV) $(LOWEST) demo dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardrun needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[demo]'
	@touch $@

# ONNX Runtime's GPU wheel wherever there is one; it runs on a CPU too.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	if $(BIN)/python -m pip install -q --dry-run --no-deps onnxruntime-gpu >/dev/null 2>&1; \
	then onnx=onnx-gpu; else onnx=onnx; fi; $(BIN)/python -m pip install -q -e ".[dev,dev-recent,$$onnx]"
	@touch $@

# faster-whisper and Piper ask for ONNX Runtime's CPU wheel, which would overwrite the GPU's.
$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install -q -e '.[bench]'
	$(BIN)/python -m pip install -q --no-deps 'faster-whisper>=1.2' 'piper-tts>=1.3' pathvalidate
	@touch $@

# uv, since it fetches an old torch's 3 GB in parallel.
$(LOWEST)/bin/uv:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install -q packaging uv
