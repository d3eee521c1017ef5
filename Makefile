# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Every test process would otherwise compile the project's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark generate

demo: .venv/fnmesh
	$(BIN)/fnmesh run examples/variable_add.pbtxt 1 2@/job:worker/task:1 --explain

test: .venv/test
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test
	$(BIN)/python benchmarks/runtimes.py

generate: .venv/test
	$(BIN)/python scripts/generate_protos.py
	$(BIN)/python scripts/generate_signatures.py

.venv/fnmesh: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fnmesh needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

# Serving's client is installed without its dependencies, which are a second TensorFlow.
.venv/test: .venv/fnmesh
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps tensorflow-serving-api
	@touch $@

.venv/lint: .venv/test
	$(INSTALL) --editable '.[lint]'
	@touch $@
