PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup lab test lint bench

setup: $(READY)

# torch is pinned for this environment only, and goes first so that nothing pulls in another.
$(READY): pyproject.toml $(wildcard kernelspec/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[lab,dev]"
	touch $@

lab: $(READY)
	$(BIN)/jupyter lab notebooks/tour.ipynb --MappingKernelManager.transport_encryption=auto \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/run.py $(ARGS)
