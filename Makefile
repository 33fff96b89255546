# Python 3.14 if there is one, as pyosys and aihwkit have no build for 3.15 yet. The other is looked for outside the
# checkout, where pyenv does not read .python-version.
WHERE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python3.14 $(WHERE) 2> /dev/null || (cd / && python3 $(WHERE)))
BIN := .venv/bin
# torch goes first, so that no other package chooses its version.
INSTALL := $(BIN)/pip install --quiet --constraint requirements/pins.txt

.PHONY: demo test

demo: .venv/.installed
	$(BIN)/nomac quantize HuggingFaceTB/SmolLM2-135M -o out/shift --samples 48
	$(BIN)/nomac generate out/shift "A chip with no multipliers" --max-tokens 40
	$(BIN)/nomac calibrate distilbert/distilgpt2 -o out/analog --samples 48 --steps 30 --precondition
	$(BIN)/nomac generate out/analog "A chip with no multipliers is" --max-tokens 40 --temperature 0.7

test: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rs --numprocesses 2 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 tests/gpu

.venv/.installed: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv --clear .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.developing: .venv/.installed requirements/peers.txt
	$(INSTALL) --editable ".[rtl,gpu,dev]"
	$(INSTALL) --no-deps --requirement requirements/peers.txt
	touch $@
