PYTHON ?= python3
BIN := .venv/bin

# Notebooks must start the kernel of .venv, whatever else is installed.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: lab test lint notebooks

lab: .venv/course.installed
	$(BIN)/jupyter lab --ip=127.0.0.1 $(LAB_FLAGS) notebooks/00_start_here.ipynb

test: lint
	$(BIN)/pytest --nbval

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds and runs the notebooks. They are committed with their outputs, which nbval compares.
notebooks: .venv/dev.installed
	$(BIN)/python notebooks/build.py

.venv/%.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddplab needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@
