PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: install develop demo test lint

install: .venv/installed
develop: .venv/developing

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) '.[experiments,tensorboard]'
	touch $@

.venv/developing: .venv/installed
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
