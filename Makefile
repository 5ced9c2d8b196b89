PYTHON ?= python3
MARKS ?= not slow
BIN := .venv/bin
# ALFWorld's planner builds with the first `python` on the path.
PIP_INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --editable

EXPERIMENTS := $(patsubst experiments/%/protocol.py,%,$(wildcard experiments/*/protocol.py))

.PHONY: install web develop demo test rehearsal lint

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
	$(BIN)/pip install --quiet --upgrade --no-deps --ignore-requires-python --target .venv/gem gem-llm==0.1.0
	touch $@

demo: install
	$(BIN)/esopt train

test: develop
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '$(MARKS)'

rehearsal: $(EXPERIMENTS:%=rehearsal-%)

rehearsal-%: develop
	$(BIN)/python -m experiments.$* scale=rehearsal $(KEYS_$*)

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
