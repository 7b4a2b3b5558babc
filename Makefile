PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Tests of one file share their slow fixtures, so a file stays in one process.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: install run test test-all test-full test-gpu lint docs bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[dev,optuna,qat]"
	touch $@

.venv/.extras: .venv/.installed
	$(PIP) --editable ".[deepspeed,gptq]"
	touch $@

run: install
	$(BIN)/python -m runner experiment=demo $(ARGS)

test: install
	$(PYTEST) -m "not full"

# DeepSpeed, GPTQ, compiled kernels, packaging and a real SLURM, which needs root and the packages in .ci/run.
test-full: .venv/.extras
	$(PYTEST) -m full

test-all: test test-full

# A GPU machine often comes with its own torch, so this uses .venv only if there is one.
test-gpu:
	PYTHONPATH=.:kernels $(firstword $(wildcard $(BIN)/python) $(PYTHON)) scripts/check_gpu.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python scripts/write_rules_doc.py

bench: install
	$(BIN)/python scripts/bench.py $(ARGS)
