# Each target sets up what it needs in .venv.
PYTHON ?= $(shell command -v python$$(cat .python-version) || command -v python3)
PROCESS ?= g g > t t~ g
EVENTS ?= 10000
OUTPUT ?= events.lhe.gz
BIN = .venv/bin

.PHONY: events test lint validate

events: .venv/installed
	$(BIN)/jaxdip generate "$(PROCESS)" -n $(EVENTS) -o "$(OUTPUT)"

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: .venv/installed-dev
	$(BIN)/pytest tests/validation

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
