PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: setup lab test test-all test-core test-nccl test-nccl-core test-gpu lint bench bench-nccl versions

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

# Other environments, from the pins in tests/environments. Each Python is a version for uv, or a path.
PYTHON_cluster ?= 3.10
PYTHON_colab ?= 3.12
PYTHON_newest ?= 3.15
PYTHON_gpu ?= $(PYTHON)

.PRECIOUS: $(VENV)/%/.ready
$(VENV)/%/.ready: tests/environments/%.txt pyproject.toml | $(READY)
	$(BIN)/uv venv --quiet --clear --seed --python $(PYTHON_$*) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirement $< --editable ".[dev]" \
		ipywidgets matplotlib
	touch $@

versions: versions-cluster versions-colab versions-newest
versions-%: $(VENV)/%/.ready
	$(VENV)/$*/bin/$(PYTEST) $(ARGS)

test-core: $(VENV)/colab/.ready
	$(VENV)/colab/bin/$(PYTEST) -m "core and not extended" $(ARGS)

test-gpu: $(VENV)/gpu/.ready
	TEST_ON_NCCL=1 $(VENV)/gpu/bin/pytest tests/kernel/repair tests/kernel/gpu $(ARGS)

# The CUDA build of torch, on simulated GPUs: see tests/gpusim/README.md.
NCCL := $(VENV)/nccl
SIMULATED := TEST_ON_NCCL=1 SIM_GPUS=4 tests/gpusim/run $(NCCL)
DEVICE_TESTS := tests/gpusim tests/kernel/repair tests/kernel/gpu tests/kernel/saves tests/kernel/loops \
	tests/kernel/copy tests/kernel/watch tests/kernel/execute/test_launchers.py \
	tests/kernel/execute/test_torchrun_code.py tests/kernel/tools/test_inspecting.py \
	tests/kernel/tools/test_notebooks.py tests/unit/test_torch_bindings.py

$(NCCL)/.ready: tests/environments/nccl.txt pyproject.toml
	test -x $(NCCL)/bin/python || $(PYTHON) -m venv $(NCCL)
	$(NCCL)/bin/pip install --quiet --upgrade pip
	$(NCCL)/bin/pip install --quiet $(PIP_FLAGS) --requirement $<
	$(NCCL)/bin/pip install --quiet $(PIP_FLAGS) --editable ".[lab,dev]"
	touch $@

$(NCCL)/.built: $(NCCL)/.ready $(wildcard tests/gpusim/*.cpp tests/gpusim/*.h) tests/gpusim/build.py
	$(NCCL)/bin/python tests/gpusim/build.py
	touch $@

test-nccl: $(NCCL)/.built
	$(SIMULATED) $(PYTEST) $(DEVICE_TESTS) $(ARGS)

bench-nccl: $(NCCL)/.built
	$(SIMULATED) python benchmarks/on_nccl.py

test-nccl-core: $(NCCL)/.built
	$(SIMULATED) $(PYTEST) $(DEVICE_TESTS) -m nccl_core $(ARGS)
