PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: benchmark demo gpu-check lint test test-lowest test-newest wheel-check

demo: $(INSTALLED)
	$(BIN)/pyrobcnn demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The oldest matplotlib and scikit-learn use what today's pyparsing and pytest deprecate.
test-lowest:
	test -x .venv-lowest/bin/python || $(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python .ci/lowest.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --constraint .venv-lowest/pins.txt --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal \
		-W ignore::pyparsing.PyparsingDeprecationWarning -W 'ignore:Passing a non-Collection iterable'

# What a new user gets today. uv resolves afresh, and reads none of pip's constraints.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install uv
	.venv-newest/bin/uv pip install --python .venv-newest --upgrade --editable '.[dev]'
	.venv-newest/bin/pytest --numprocesses 2 --dist worksteal

# It installs nothing, so that it also runs on a machine with no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m pip install --quiet --requirement benchmarks/requirements.txt
	rm -rf runs/speed-* runs/serving-* runs/table_speed-*
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.tables

wheel-check: $(READY)
	$(BIN)/python .ci/check_wheel.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pyrobcnn needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $(INSTALLED) $@
