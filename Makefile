PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-fast lint check-writers

demo: .venv/.installed
	$(BIN)/megarun generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --temperature 0 \
		"What is the capital of France?"

test: .venv/.installed-for-tests
	$(BIN)/pytest --numprocesses 2

test-fast: .venv/.installed-for-tests
	$(BIN)/pytest --numprocesses 2 -m "not slow"

lint: .venv/.installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-writers: .venv/.installed-for-tests
	rm -rf build/writers
	$(BIN)/python tests/writers/check_writers.py build/writers

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-for-tests: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[test]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/tokenizers-1 tokenizers==1.0.1
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton-floor triton==3.6.0
	touch $@ .venv/.installed
