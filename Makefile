# vLLM pins a numba that has no build for Python 3.15.
PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
UV := .tools/bin/uv
BIN := .venv/bin
INSTALLED := .venv/installed
# Two workers with a thread each: most tests wait for one process at a time.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
GPU_TESTS := graphs cache parking sharing scheduler serving sharing_served adapters_served api isolation
PROFILE ?= simulated
SOAK_MINUTES ?= 20
FUZZ_SECONDS ?= 600
FUZZ_JOBS ?= $(shell nproc)
# The kernels need no install: any Python with torch and triton will do.
KERNELS := PYTHONPATH=kernels $(or $(wildcard $(BIN)/python),python3)
BENCHMARKS := gateway spine attest cache density probe bill fairness
COMPILE := $(UV) pip compile --quiet --upgrade --generate-hashes --no-header --no-annotate \
	--python-version $(PYTHON_VERSION) --python-platform x86_64-manylinux_2_36

.PHONY: install demo test test-long stress soak test-gpu test-gpu-engine lint quick bench $(BENCHMARKS:%=bench-%) \
	bench-kernels fuzz lock image image-test image-lock release clean

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST) -m "not long and not image and not stress and not soak"

test-long: $(INSTALLED)
	$(PYTEST) -m long

stress: $(INSTALLED)
	$(PYTEST) --dist load -m stress -rsP tests/stress

soak: $(INSTALLED)
	SOAK_MINUTES=$(SOAK_MINUTES) $(PYTEST) --dist load -m soak -rP tests/stress

quick: lint
	$(PYTEST) -m "not engine and not install and not slow and not long and not image and not stress and not soak"

test-gpu:
	$(KERNELS) -c "import torch; assert torch.cuda.is_available(), 'this needs an NVIDIA GPU'"
	$(KERNELS) -m pytest --confcutdir tests/kernels tests/kernels -k "not (cpu or reference or sm90)"

test-gpu-engine: $(INSTALLED)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this needs an NVIDIA GPU'"
	KEYTURN_TEST_DEVICE=cuda $(PYTEST) $(GPU_TESTS:%=tests/engine/test_%.py)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

fuzz: $(INSTALLED)
	$(BIN)/python -m tests.fuzz.run --seconds $(FUZZ_SECONDS) --jobs $(FUZZ_JOBS) $(FUZZ_TARGETS)

bench: $(BENCHMARKS:%=bench-%) bench-kernels

$(BENCHMARKS:%=bench-%): bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(OPTIONS)

bench-gateway: build/peers/litellm/installed

bench-kernels:
	$(KERNELS) -m benchmarks.kernels

lock: $(UV)
	$(COMPILE) --extra appliance --group dev pyproject.toml --output-file locks/requirements.txt
	echo 'litellm[proxy]' | $(COMPILE) - --output-file locks/peers/litellm.txt

image: $(INSTALLED)
	$(BIN)/python -m image.builder build --profile $(PROFILE)

image-test: $(INSTALLED)
	$(BIN)/python -m image.builder prepare
	$(PYTEST) -m image -rP tests/image

image-lock: $(INSTALLED)
	$(BIN)/python -m image.builder lock

release: $(INSTALLED)
	$(BIN)/keyturn image release build/image $(if $(KEY),--key "$(KEY)") $(RELEASE_OPTIONS)

clean:
	rm -rf .tools .venv build/peers .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis

$(UV): locks/uv.txt .python-version
	$(PYTHON) -m venv --clear .tools
	.tools/bin/pip install --quiet --require-hashes --requirement locks/uv.txt
	touch $@

build/peers/%/installed: $(UV) locks/peers/%.txt
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip sync --quiet --python $(@D) --require-hashes locks/peers/$*.txt
	touch $@

$(INSTALLED): $(UV) locks/requirements.txt pyproject.toml
	@echo "Installing into .venv: about 9 GB and a few minutes the first time."
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip sync --quiet --python .venv --require-hashes --compile-bytecode locks/requirements.txt
	$(UV) pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
	touch $@
