PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, and the import benchmark must not time the compiler.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -n 2 --dist worksteal

bench: .venv/bench.installed
	for name in saving scopes overhead tf_costs ranks faults peers; do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
