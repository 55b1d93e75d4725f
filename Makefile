# Every target sets up what it needs, in .venv. It takes Python 3.11 or later, make and a C++20 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CPP := $(shell find runtime_bridge examples tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-all lint format docs bench bench-device clean

demo: $(INSTALLED)
	$(BIN)/python examples/semantic_search.py

test: $(INSTALLED)
	$(BIN)/pytest

test-all: $(INSTALLED)
	$(BIN)/pytest -m ''

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP)

docs: $(INSTALLED)
	$(BIN)/python docs/operator_table.py

bench: $(INSTALLED)
	$(BIN)/python benchmarks/report.py build/benchmarks.md

bench-device: $(INSTALLED)
	$(BIN)/python benchmarks/report.py build/device-report.md --device

clean:
	rm -rf .venv build

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(INSTALLED): pyproject.toml CMakeLists.txt $(filter runtime_bridge/%,$(CPP)) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package pomona --editable '.[dev]'
	touch $@
