PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: benchmark demo gpu-check lint test test-lowest wheel-check

demo: $(READY)
	$(BIN)/pyrobcnn demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2

test-lowest:
	test -x .venv-lowest/bin/python || $(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python .ci/lowest.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --constraint .venv-lowest/pins.txt --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2

# It installs nothing, so that it also runs on a machine with no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m pip install --quiet --requirement benchmarks/requirements.txt
	rm -rf runs/speed-* runs/serving-*
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.serving

wheel-check: $(READY)
	$(BIN)/python .ci/check_wheel.py

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pyrobcnn needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
