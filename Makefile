PYTHON ?= $(shell command -v python3.11 || command -v python3)
UV := .tools/bin/uv
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint quick bench bench-spine lock clean

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest

quick: lint
	$(BIN)/pytest -m "not engine and not install"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: bench-spine

bench-spine: $(INSTALLED)
	$(BIN)/python -m benchmarks.spine

lock: $(UV)
	$(UV) pip compile --quiet --generate-hashes --no-header --no-annotate \
		--python-version 3.11 --python-platform x86_64-manylinux_2_36 \
		--extra appliance --group dev pyproject.toml --output-file locks/requirements.txt

clean:
	rm -rf .tools .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis

$(UV): locks/uv.txt
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --require-hashes --requirement locks/uv.txt
	touch $@

$(INSTALLED): $(UV) locks/requirements.txt pyproject.toml
	@echo "Installing into .venv: about 9 GB and a few minutes the first time."
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip sync --quiet --python .venv --require-hashes --compile-bytecode locks/requirements.txt
	$(UV) pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
	touch $@
