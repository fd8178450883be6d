PYTHON ?= $(shell for p in python3.12 python3.13 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && { echo $$p; break; }; done)
BIN := .venv/bin
# Many servers still pin transformers 4. The tests load exports with it too, from a folder of its own.
TRANSFORMERS4 := .venv/transformers4
# Megatron uses Transformer Engine wherever it can import it, so only the tests that want it get this folder.
TRANSFORMER_ENGINE := .venv/transformer_engine
APART := $(TRANSFORMERS4)/installed $(TRANSFORMER_ENGINE)/installed
PYTEST := MEGATRON_PATCH_TRANSFORMERS4=$(abspath $(TRANSFORMERS4)) \
	MEGATRON_PATCH_TRANSFORMER_ENGINE=$(abspath $(TRANSFORMER_ENGINE)) $(BIN)/pytest
RARELY_IMPORTED := site-packages/(.*/tests/|transformers/models/.*/mod(ular|eling)_)

.PHONY: install example example-pairs demo test test-slow test-gpu gpu lint

install: .venv/installed

example: .venv/installed
	$(BIN)/python examples/smolvlm/fashion.py $(ARGS)

example-pairs: .venv/installed
	$(BIN)/python examples/smolvlm/fashion_pairs.py $(ARGS)

demo: .venv/installed
	$(BIN)/megatron-patch demo

test: .venv/installed $(APART)
	$(PYTEST) -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: .venv/installed $(APART)
	$(PYTEST) -m slow $(ARGS)

# In an image with its own PyTorch and Transformer Engine, give GPU_PYTHON=python, which makes no .venv.
GPU_PYTHON ?= $(BIN)/python

test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed)
	$(GPU_PYTHON) -m pytest -m gpu -n 4 $(ARGS)

gpu: test-gpu
	$(GPU_PYTHON) -m toolkits.benchmarks step --only 'packed, lab' --peer-micro-batches 8 13 16 --profile $(BENCHMARK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.12 or later is needed. Name it with: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On all cores, where pip would use one. Some packages ship files that do not compile.
	@$(BIN)/python -m compileall -qq -j0 -x '$(RARELY_IMPORTED)' .venv/lib megatron_patch 2>/dev/null || true
	touch $@

$(APART): .venv/%/installed: tests/%.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@
