PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: setup lab test test-all lint bench versions

setup: $(READY)

# torch is pinned for this environment only, and goes first so that nothing pulls in another.
# The pip that comes with an older Python takes twice as long.
$(READY): pyproject.toml $(wildcard kernelspec/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet $(PIP_FLAGS) torch==2.13.0
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable ".[lab,dev]"
	touch $@

lab: $(READY)
	$(BIN)/jupyter lab notebooks/tour.ipynb --MappingKernelManager.transport_encryption=auto \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

test: $(READY)
	$(BIN)/$(PYTEST) -m "not extended" $(ARGS)

test-all: $(READY)
	$(BIN)/$(PYTEST) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/peers: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ jupyter-distributed==0.1.1

bench: $(READY) $(VENV)/peers
	$(BIN)/python benchmarks/run.py $(ARGS)

# The suite at both ends of the declared ranges. Each Python is a version for uv to find, or a path.
OLDEST_PYTHON ?= 3.10
NEWEST_PYTHON ?= 3.15
versions: versions-oldest versions-newest
versions-oldest: WITH = $(OLDEST_PYTHON)
versions-oldest: PINS = "torch==2.13.*" "ipykernel==7.3.*" "ipyparallel==9.2.*"
versions-newest: WITH = $(NEWEST_PYTHON)
versions-%: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --seed --python $(WITH) $(VENV)/$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)/$* $(PINS) --editable ".[lab,dev]"
	$(VENV)/$*/bin/$(PYTEST) $(ARGS)
