# Each target does its own set-up; docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
WITH_CLUSTER := tests/cluster/with-cluster

.PHONY: demo test lint soak bench constraints

demo: $(VENV)/.product
	@$(WITH_CLUSTER) --minimal --optional $(BIN)/python -m tests.demo

test: $(VENV)/.test
	@$(WITH_CLUSTER) --optional $(BIN)/python -m tests.support.phases $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.test
	@$(WITH_CLUSTER) $(BIN)/python -m tests.soak $(ARGS)

bench: $(VENV)/.test
	$(INSTALL) --requirement tests/bench/requirements.txt
	@$(WITH_CLUSTER) $(BIN)/python -m tests.bench $(ARGS)

constraints: $(VENV)/.test
	$(BIN)/uv pip compile --quiet --universal --no-header --no-annotate --all-extras --python-version 3.11 \
	  --output-file constraints.txt pyproject.toml $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "forward needs Python 3.11 or later; try: make PYTHON=python3.13 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	@touch $@
