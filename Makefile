PYTHON ?= python3
WORKERS ?= auto
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test lint bench chaos

demo: $(READY)
	$(BIN)/reconciler demo $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses=$(WORKERS) --maxprocesses=8 --dist=worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos.run --faults 1000 $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
