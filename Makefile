PYTHON ?= python3
BIN := .venv/bin
# ALFWorld's planner builds with the first `python` on the path.
PIP_INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: install web develop demo test lint

install: .venv/installed
web: .venv/browsing
develop: .venv/developing

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) '.[experiments,tensorboard]'
	touch $@

.venv/browsing: .venv/installed
	$(PIP_INSTALL) '.[web]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps browsergym-core browsergym-miniwob
	touch $@

.venv/developing: .venv/browsing
	$(PIP_INSTALL) '.[dev]'
	touch $@

demo: install
	$(BIN)/esopt train

test: develop
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
