PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: report env test lint benchmark lock

report: env
	$(BIN)/snakemake

env: $(READY)

$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 15) else "fitline needs Python 3.15 or later: try make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q src
	touch $@

# A third process fills the time that the workflow tests spend waiting. Current bytecode saves each process that
# they start from compiling edited modules again under PYTHONDONTWRITEBYTECODE.
test: env
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint
	$(BIN)/lint-imports

benchmark: env
	$(BIN)/python scripts/benchmark/run.py

# Needs uv. The lock holds names and versions only, for every platform.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.15 \
		--upgrade --no-header --no-annotate --quiet --output-file requirements.lock
