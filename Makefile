# Each target first makes .venv, with the tested versions, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: quickstart test test-quick test-gpu gpu-report lint reference

quickstart: .venv/installed
	$(BIN)/accelerate launch -m distrain recipes/moe_pretrain.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-gpu: .venv/installed-dev
	$(BIN)/pytest -n 4 --gpu tests/gpu tests/models tests/training tests/commands/test_commands.py

# It installs nothing, so it needs no network. MINUTES=9, PARTS="engines tuning" and REPORT=folder change what it does.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(PARTS) $(MINUTES:%=--minutes %) $(REPORT:%=--out %)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed
	$(BIN)/python -m distrain.recipe.reference > docs/reference.md

# torch goes first and alone, so that a build of it that pip has at hand, such as a CPU one, is the one that stays.
.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
