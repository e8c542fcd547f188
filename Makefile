PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint format peers learning bench gpu

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

peers: $(VENV)/.installed-hdf5
	$(BIN)/python tools/check_peers.py

learning: $(VENV)/.installed-bench
	$(BIN)/python tools/learning.py $(if $(DEMOS),--demos $(DEMOS))

bench: $(VENV)/.installed
	$(BIN)/python tools/speed.py

gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch finds no GPU.")'
	$(BIN)/pytest tests/training/test_cuda.py
	$(BIN)/python tools/speed.py --gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@
