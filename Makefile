PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo serve test test-slow test-further test-gpu-first test-gpu bench lint docs pins

install: $(READY)

# TORCH_CUDA names a build of torch, such as cu126 or cpu. By default the driver decides.
ifdef TORCH_CUDA
.PHONY: $(READY)
endif

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tunery needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m worker.torch_build requirements.txt $(TORCH_CUDA)
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@# pip would compile on one core. Like pip, this passes over files written for another Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/python -m compileall -q api core migrations tunery worker
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

serve: $(READY)
	exec $(BIN)/tunery serve --show-key $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m 'slow and not further' --numprocesses 2 --dist loadgroup $(ARGS)

test-further: $(READY)
	$(BIN)/pytest -m further --numprocesses 2 --dist loadgroup $(ARGS)

test-gpu-first: $(READY)
	$(BIN)/pytest -m gpu tests/gpu/test_a_first_subset.py $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m docs.write_spec
	$(BIN)/python -m docs.write_other_tools

pins:
	{ head -n 1 requirements.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia-(cu|nccl|nv)|cuda-|triton|fla-core|einops)'; } > .venv/pins
	mv .venv/pins requirements.txt
