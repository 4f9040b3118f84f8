PYTHON ?= python3
BIN := .venv/bin

# Notebooks must start the kernel of .venv, whatever else is installed.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start hundreds of interpreters, which would each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test lint pytest notebooks slides soak test-conda test-course test-odd test-pictures test-released test-wheel

lab: .venv/course.installed
	$(BIN)/ddplab lab ddplab-course $(LAB_FLAGS)

test: lint pytest

# One worker more than two cores, since tests spend much of their time waiting for ranks.
pytest: .venv/dev.installed
	$(BIN)/pytest --nbval --numprocesses=3 --dist=loadscope

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds and runs the notebooks. They are committed with their outputs, which nbval compares.
notebooks: .venv/dev.installed
	$(BIN)/python notebooks/build.py

slides: .venv/dev.installed
	cd slides && npm ci
	$(BIN)/python -m slides.build
	$(BIN)/python -m slides.front_page

soak: .venv/dev.installed
	$(BIN)/python -m benchmarks.soak

# The whole course from a wheel and from a git URL, in clean environments. `test` runs one lesson.
test-wheel: .venv/dev.installed
	DDPLAB_TEST_INSTALL=all $(BIN)/pytest tests/test_install.py

# Every answer and mutant, and each lesson backwards too. `test` runs a part.
test-course: .venv/dev.installed
	DDPLAB_TEST_COURSE=all $(BIN)/pytest --numprocesses=2 tests/course

# Generated programs, correct and faulty. `test` runs a sample.
test-odd: .venv/dev.installed
	$(BIN)/python -m tests.odd

# No label on top of another, for every size of loop. `test` runs a sample.
test-pictures: .venv/dev.installed
	DDPLAB_TEST_PICTURES=all $(BIN)/pytest --numprocesses=2 tests/show/test_pictures.py

# Every lesson and solution of every release, on today's code. `test` runs two.
test-released: .venv/dev.installed
	DDPLAB_TEST_RELEASED=all $(BIN)/pytest --numprocesses=2 tests/released

test-conda:
	micromamba create --yes --prefix $(CURDIR)/.conda --file environment.yml
	micromamba run --prefix $(CURDIR)/.conda pytest --nbval $(PYTEST_FLAGS)

.venv/%.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ddplab needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_FLAGS) -c constraints.txt -e '.[$*]'
	touch $@
