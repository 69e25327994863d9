PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: benchmark demo test lint wheel-check

demo: $(READY)
	$(BIN)/pyrobcnn demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m pip install --quiet --requirement benchmarks/requirements.txt
	rm -rf runs/speed-*
	$(BIN)/python -m benchmarks

wheel-check: $(READY)
	$(BIN)/python .ci/check_wheel.py

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pyrobcnn needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
