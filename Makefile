PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test test-slow lint docs gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

run: setup
	@$(BIN)/python run.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -q -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/configuration.py
	$(BIN)/python docs/metrics.py

# Installs nothing: it runs on a CUDA host with only the worker's dependencies and no network.
gpu-check:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
