# Every target sets up what it needs, in .venv. It takes any Python 3 to start with, make and a C++20 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CPP := $(shell find runtime_bridge examples tests -name '*.cpp' -o -name '*.h')
# A worker for each core, so each computes on one thread. A file's tests stay together, since they share fixtures.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile

# The groups of slow tests, with pytest's arguments for each. `make test-hub` runs one.
GROUPS := lowering hlo hub tasks tools runtime opinfo families sweeps
tests.lowering := tests/backends
tests.hlo := tests/frontends/hlo
tests.hub := tests/frontends --ignore=tests/frontends/hlo
tests.tasks := tests/tasks
tests.tools := tests/tools
tests.runtime := tests $(addprefix --ignore=tests/,backends frontends tasks tools sweeps runtime_bridge/swift)
tests.opinfo := tests/sweeps/test_opinfo.py --dist load
tests.families := tests/sweeps/test_families.py --dist load
tests.sweeps := tests/sweeps --dist load $(addprefix --ignore=tests/sweeps/,test_opinfo.py test_families.py)

.PHONY: $(GROUPS:%=test-%) test-mlx-paths
.PHONY: demo test test-all swift swift-package test-swift check-mac lint format docs bench bench-device bench-device-quick clean

demo: $(INSTALLED)
	@mkdir -p build
	@echo "Lowering a sentence encoder, which the first run downloads. Its dependencies' logs go to build/demo.log."
	@$(BIN)/python examples/semantic_search.py 2>build/demo.log || { cat build/demo.log >&2; exit 1; }

test: $(INSTALLED)
	$(PYTEST)

test-all: test $(GROUPS:%=test-%) test-mlx-paths test-swift

$(GROUPS:%=test-%): test-%: $(INSTALLED)
	$(PYTEST) -m slow $(tests.$*)

test-mlx-paths: $(INSTALLED)
	$(PYTEST) -k 'not coreai' --mlx-path=other

swift: $(INSTALLED)
	$(BIN)/python .ci/swift_package.py

swift-package: $(INSTALLED)
	$(BIN)/python .ci/swift_package.py build/swift-package $(if $(FRAMEWORKS_URL),--frameworks-url '$(FRAMEWORKS_URL)')

test-swift: $(INSTALLED)
	swift --version
	$(BIN)/pytest -m slow -rs tests/runtime_bridge/swift

check-mac: $(INSTALLED)
	$(BIN)/python .ci/check_mac.py
	$(BIN)/python tests/backends/mlx/metal_kernels.py build/mac/wheels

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
	$(BIN)/python docs/speed_chart.py

bench: $(INSTALLED)
	$(BIN)/python benchmarks/report.py build/benchmarks.md

bench-device: $(INSTALLED)
	$(BIN)/python benchmarks/report.py build/device-report.md --device

bench-device-quick: $(INSTALLED)
	$(BIN)/python benchmarks/report.py build/device-report.md --quick

clean:
	rm -rf .venv build .build third_party

$(INSTALLED): pyproject.toml CMakeLists.txt $(filter runtime_bridge/%,$(CPP))
	@sh .ci/install '$(PYTHON)'
	@touch $@
