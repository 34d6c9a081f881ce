# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip -q
NATIVE := CMakeLists.txt $(shell find csrc -name '*.cpp' -o -name '*.h')
CPP := $(shell find csrc popxl tests -name '*.cpp' -o -name '*.h')

# Packages are byte-compiled as they are first imported. Without that, each process of a test compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-asan test-tsan test-clang test-large test-install test-versions test-aarch64 test-poplar test-ipu test-torch-ops test-tuning test-release fuzz lint format bench bench-overheads bench-scaling bench-tiles bench-ipu-model llama-7b engine-objects clean

demo: $(VENV)/.examples
	$(BIN)/popxl demo

# The core that the linters leave idle byte-compiles the largest packages, which every worker would do otherwise.
test: $(VENV)/.dev
	$(BIN)/python -c "import torch._dynamo, sklearn.datasets" & $(MAKE) --no-print-directory lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

test-install: $(VENV)/.tools
	PATH="$(abspath $(BIN)):$$PATH" scripts/check_install.sh $(ARGS)

# OLDEST and NEWEST are the paths of those Pythons, if they are not on PATH as python3.N.
test-versions:
	scripts/check_versions.sh oldest "$(OLDEST)" $(ARGS)
	scripts/check_versions.sh newest "$(NEWEST)" $(ARGS)

test-asan test-tsan test-clang: test-%: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" scripts/check_build.sh $* $(ARGS)

# Needs 7 GB of memory, and times how soon Ctrl-C is heard.
test-large: $(VENV)/.dev
	$(BIN)/pytest -q tests/robustness/large_*.py $(ARGS)

test-aarch64: $(VENV)/.tools
	PATH="$(abspath $(BIN)):$$PATH" scripts/aarch64.sh $(ARGS)

# The longer checks of the generated C++ against the test double.
test-poplar: $(VENV)/.dev
	POPXL_TEST_ALL_FORMS=1 $(BIN)/pytest -q tests/backends/poplar/test_op_table.py $(ARGS)
	$(BIN)/pytest -q -s $(addprefix tests/backends/poplar/,real_sizes.py random_maps.py check_pipelines.py check_training.py check_vertices.py) $(ARGS)

# For owners of the Poplar SDK: the op table and whole programs on IPUs, against the CPU engine.
# With no IPUs, add POPXL_POPLAR_TARGET=ipu_model, cpu or compile_only.
test-ipu: $(VENV)/.dev
	@test -n "$$POPLAR_SDK_ENABLED" || { echo "Source the Poplar SDK's enable script first."; exit 1; }
	POPXL_TEST_IPUS=1 $(BIN)/pytest tests/backends/poplar/test_op_table.py tests/backends/poplar/test_programs.py $(ARGS)

# PyTorch's own table of operators, through from_torch.
test-torch-ops: $(VENV)/.dev
	$(BIN)/python -m tests.importers.torch.operator_table $(ARGS)

# popxl.tune against exhaustive search, on random pipelines. ARGS is the range of seeds.
test-tuning: $(VENV)/.dev
	$(BIN)/python -m tests.tuning.random_searches $(or $(ARGS),0 6)

# The code in the last release's docs, on today's popxl.
test-release: $(VENV)/.dev
	$(BIN)/python -m tests.docs.released $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.property $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -q tests/backends/llvm/check_op_table.py)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# ARGS go to the six workloads, and leave out the rest.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.peers $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.architectures)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.imported)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.weights_memory)

bench-overheads: $(VENV)/.bench
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.poptorch_calls

bench-scaling: $(VENV)/.dev
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-tiles: $(VENV)/.bench
	$(BIN)/python -m benchmarks.tiles $(ARGS)

# CSV is the path of the published measurements. Without it, only whole models are compared and timed.
bench-ipu-model: $(VENV)/.bench
	$(BIN)/python -m benchmarks.ipu_model --models $(CSV) $(ARGS)

# Needs 15 GB of memory, and keeps 13.5 GB of weights in ~/.cache/popxl. ARGS="--file PATH" puts them elsewhere.
llama-7b: $(VENV)/.examples
	$(BIN)/python -m benchmarks.llama_7b $(ARGS)

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Keeping the build tools in the environment lets one install reuse the objects of the last.
$(VENV)/.tools: | $(BIN)/python
	$(BIN)/python -m pip install -q "scikit-build-core>=0.11" "pybind11>=2.13" build cmake ninja
	touch $@

$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(NATIVE) $(VENV)/.tools
	@echo "Installing popxl[$*]. Compiling the engine takes a few minutes the first time."
	-test -e $@ || $(MAKE) --no-print-directory -j2 engine-objects dependencies-$*
	$(PIP) install --no-compile --no-build-isolation -e ".[$*]"
	touch $@

# pip uses one core, so a first install compiles meanwhile. These two only save time: the install does what they leave.
engine-objects:
	$(PIP) wheel --no-deps --no-build-isolation --wheel-dir build/wheel .

dependencies-%:
	$(PIP) install --no-compile --no-build-isolation --config-settings wheel.cmake=false -e ".[$*]"
