PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, and the import benchmark must not time the compiler.
unexport PYTHONDONTWRITEBYTECODE
QUICK := api cli habits identity loops pasts save_points settings variables warm_start
# Each part has a process of its own. So it imports only its own libraries, and their threads meet no other part's forks.
LONGEST := tests/pytorch tests/libraries tests/core/state tests/fit tests/distributed tests/tf tests/test_install.py tests/test_apart.py
FOLDERS := $(sort $(patsubst %/,%,$(dir $(wildcard tests/*/test_*.py tests/core/*/test_*.py))))
PARTS := $(LONGEST) $(filter-out $(LONGEST) tests/apart tests/core,$(FOLDERS) $(wildcard tests/core/test_*.py tests/test_*.py))

.PHONY: demo lint quick fast test thorough bench bounds gpu

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# For every edit: the tests that need no framework and start few processes.
quick: lint
	$(BIN)/pytest -q -n 2 $(wildcard $(QUICK:%=tests/core/test_%.py) $(QUICK:%=tests/core/*/test_%.py)) -k "not (any_tree or any_nesting)"

test: lint
	@# One more than the cores of a small machine, since many tests wait for a disk or a child.
	@# A part prints to a file. A pipe would be waited for as long as any worker that a kill left behind holds it open.
	@printf '%s\n' $(PARTS) | xargs -P 3 -I PART sh -c \
		'said=$$(mktemp); $(BIN)/pytest -q --durations 5 PART >$$said 2>&1; code=$$?; echo "== PART"; cat $$said; rm $$said; [ $$code = 0 ]'

fast: lint
	$(BIN)/pytest -q -n 3 --dist worksteal -m "not slow"

thorough: lint
	EVERY_KILL_POINT=1 $(BIN)/pytest -n 3 --dist worksteal --timeout 1800 -o faulthandler_timeout=1900

bench: .venv/bench.installed
	for name in real_models save_memory saving pasts scopes checks overhead unchanged file_costs tf_costs jax_costs ranks faults peers fit_peers; do $(BIN)/python benchmarks/$$name.py || exit; done

bounds: .venv/bounds.installed
	$(BIN)/python benchmarks/bounds.py

# It installs nothing, since a machine with a GPU often has no network. See docs/versions.md for what it needs.
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/adapters:$(CURDIR)/.gpu$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) tests/gpu/needs.py
	$(PYTHON) tests/gpu/entry_points.py .gpu
	$(PYTHON) -m pytest tests/gpu -k cuda
	$(PYTHON) benchmarks/saving.py --rounds 1 --alone dense frozen

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
