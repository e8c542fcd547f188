PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

FLOORS := .venv-floors
# Between them, these use every library. Exports and whole runs are slow, so a few stand for the rest.
QUICK_TESTS := tests/acting tests/algorithms/test_gradients.py tests/cli tests/release/test_stored.py \
	tests/data/reading/test_reading.py tests/data/tools/test_tools.py tests/test_recording.py tests/reporting \
	tests/test_export.py tests/runs/test_resume.py \
	-k '(not test_export.py or nested-lstm or own-memory) and (not test_resume.py or tensorboard) and not browser'

.PHONY: demo test quick docs lint format floors peers learning bench gpu

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

quick: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(QUICK_TESTS)

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

floors: $(FLOORS)/.installed
	$(FLOORS)/bin/pytest $(QUICK_TESTS)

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

# Without Ray: tests/cluster.py knows how to keep only the pinned version from contacting outside addresses.
$(FLOORS)/.installed: pyproject.toml constraints.txt tools/floors.py
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python tools/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --no-compile --only-binary :all: --constraint $(FLOORS)/floors.txt \
		--editable '.[hdf5,keyboard,onnx,tensorboard,video]' hypothesis pytest
	@touch $@
