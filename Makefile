PYTHON ?= python3
BIN := .venv/bin

PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
IN_THE_GUEST := tests/system/service tests/server/services

.PHONY: demo test test-fast test-system test-service test-gpu lint

demo: .venv/installed
	$(BIN)/tune demo

test: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal -m 'not system'

test-fast: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal tests/fast

test-system: .venv/installed-dev
	$(BIN)/python -m tests.support.source_build
	PYTHONPATH=tests $(BIN)/python -m support.ik_build
	$(PYTEST) -m system $(addprefix --ignore=,$(IN_THE_GUEST))
	$(MAKE) test-service
	$(MAKE) test-gpu SERVER=software

test-service: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -m support.guest.image
	$(PYTEST) -n 2 --dist worksteal -m system $(IN_THE_GUEST) $(ARGS)

# USE_PYTHON names a Python that already has pytest and tune's dependencies, so nothing is installed.
ifdef SERVER
test-gpu: $(if $(USE_PYTHON),,.venv/installed-dev)
	PYTHONDONTWRITEBYTECODE= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(or $(USE_PYTHON),$(BIN)/python) -m pytest \
	  -v --tb=short -W default --noconftest -p gpu.plugin tests/gpu/checks.py --server='$(SERVER)' $(ARGS)
else
test-gpu:
	$(error Give a llama-server built for your GPU: make test-gpu SERVER=path/to/llama-server. With no GPU, SERVER=software uses Mesa's software devices)
endif

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("tune needs Python 3.11 or newer: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
