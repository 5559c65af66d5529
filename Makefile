# Each target does its own set-up; docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
WITH_CLUSTER := tests/cluster/with-cluster
# The tests start hundreds of processes, and without bytecode each would compile our source anew.
unexport PYTHONDONTWRITEBYTECODE

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGE ?= localhost/forward:$(VERSION)
ENGINE ?= $(firstword $(foreach engine,docker podman buildah,$(shell command -v $(engine))))
HELM ?= $(or $(shell command -v helm),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/forward-cluster/bin/helm)
DIST ?= dist

.PHONY: demo test lint older ipv6 windows programs matrix fuzz soak bench constraints image dist

demo: $(VENV)/.product
	@$(WITH_CLUSTER) --minimal --optional $(BIN)/python -m tests.demo

test: $(VENV)/.test
	@$(WITH_CLUSTER) --optional tests/image/ahead $(BIN)/python -m tests.support.phases $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that depend most on the runtime, on other versions of it and of Kubernetes.
ON_VERSIONS := $(WITH_CLUSTER) $(BIN)/pytest -n3 --dist=worksteal -k 'not far' \
  tests/e2e/test_rollout.py tests/e2e/test_tcp.py tests/e2e/test_http.py

OLDER := CLUSTER_KUBERNETES=1.31 CLUSTER_SUITE=trixie

older: $(VENV)/.test
	$(OLDER) $(ON_VERSIONS) $(ARGS)

ipv6: $(VENV)/.test
	tests/cluster/cluster install
	CLUSTER_FAMILY=IPv6 $(WITH_CLUSTER) --minimal $(BIN)/pytest -n3 tests/e2e/test_ipv6.py $(ARGS)

WINE := tests/windows/wine

windows: $(VENV)/.test
	$(WINE) install $(BIN)
	$(WITH_CLUSTER) $(WINE) exec $(BIN)/pytest -n3 --dist=loadfile tests/windows $(ARGS)

programs:
	tests/cluster/cluster install windows
	$(OLDER) tests/cluster/cluster install

matrix: older
	CLUSTER_SUITE=forky $(ON_VERSIONS) tests/frozen $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/pytest tests/unit -m hypothesis --hypothesis-profile=long --timeout=0 -n auto $(ARGS)

soak: $(VENV)/.test
	@$(WITH_CLUSTER) $(BIN)/python -m tests.soak $(ARGS)

bench: $(VENV)/.test
	$(INSTALL) --requirement tests/bench/requirements.txt
	@$(WITH_CLUSTER) $(BIN)/python -m tests.bench $(ARGS)

constraints: $(VENV)/.test
	$(BIN)/uv pip compile --quiet --universal --no-header --no-annotate --all-extras --python-version 3.11 \
	  --output-file constraints.txt pyproject.toml $(ARGS)

image:
	@test -n "$(ENGINE)" || { echo "make image needs docker, podman or buildah" >&2; exit 1; }
	$(ENGINE) build --tag $(IMAGE) --build-arg VERSION=$(VERSION) \
	  --build-arg REVISION=$$(git rev-parse HEAD 2>/dev/null) $(ARGS) .

dist: | $(BIN)/pip
	@command -v $(HELM) >/dev/null || { echo "make dist needs helm on the PATH" >&2; exit 1; }
	$(INSTALL) hatchling
	$(BIN)/python -m hatchling build --directory $(DIST)
	$(HELM) package charts/* --version $(VERSION) --app-version $(VERSION) --destination $(DIST)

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
