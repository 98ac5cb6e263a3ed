# Development tasks. Each installs what it needs into $(VENV); the machine supplies only
# Python 3.11 or later, make and g++. The GPUKNN_* variables of doc/install.md apply.

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8 --dist worksteal
BENCH_SUITES ?= knn pairwise argmin kmeans ivfpq ivfflat batches cagra
BENCH_CASES ?= .

BIN := $(VENV)/bin
CXX_FILES = $(shell find cuda gpuknn tests -type f \
	\( -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.hpp' -o -name '*.cpp' \))

.PHONY: help build demo test sanitize lint format doc bench dist clean distclean
.NOTPARALLEL:  # Targets share one environment, and the kernel build is parallel by itself.

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

build: $(VENV)/.build-requirements  ## Compile the extensions in place
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: $(VENV)/.editable $(VENV)/.with-examples build  ## Run examples/quickstart.py
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.with-test build  ## Run the tests on every available backend
	$(BIN)/python -m pytest $(PYTEST_ARGS)

sanitize: $(VENV)/.with-test build  ## Run every kernel under compute-sanitizer; needs a GPU and the CUDA toolkit
	for tool in memcheck racecheck initcheck; do \
		GPUKNN_REQUIRE_GPU=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python -m pytest tests/test_every_kernel.py || exit; \
	done

lint: $(VENV)/.with-lint  ## Check style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python build_wrapper.py gpuknn/_core/device/gpu/_native.pyi
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)

format: $(VENV)/.with-lint  ## Reformat the Python and C++ sources
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

doc: $(VENV)/.with-doc  ## Build the manual, with warnings as errors
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir doc . build/manual
	@echo "The manual starts at build/manual/doc/index.html"

bench: $(VENV)/.editable $(VENV)/.with-bench build photos  ## Time gpuknn against the bars in benchmarks/
	mkdir -p build
	$(BIN)/python benchmarks/measure.py gpuknn build/bench.jsonl $(BENCH_SUITES)
	$(BIN)/python benchmarks/compare.py --only '$(BENCH_CASES)' build/bench.jsonl

dist: $(VENV)/.with-dist  ## Build the sdist, and a wheel from it, into dist/
	$(BIN)/python -m build

clean:  ## Remove what the build and the tools wrote
	rm -rf build dist doc/api *.egg-info .mypy_cache .pytest_cache .ruff_cache
	find gpuknn -name '*.so' -delete

distclean: clean  ## Remove .venv as well
	rm -rf .venv

photos:
	benchmarks/get-photos $@

# The build requirements, nvcc among them, stay installed so that rebuilds need no network.
$(VENV)/.build-requirements: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb")); \
		print(*project["build-system"]["requires"], sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@

# The dependencies and an extra, or several joined by "+". Installing the project would compile it.
$(VENV)/.with-%: $(VENV)/.build-requirements
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		extras = [project["optional-dependencies"][name] for name in "$*".split("+")]; \
		print(*sum(extras, project["dependencies"]), sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@ $(addprefix $(VENV)/.with-,$(subst +, ,$*))

# For scripts outside the root. It skips the kernels, and `make build` keeps the extensions current.
$(VENV)/.editable: $(VENV)/.build-requirements
	GPUKNN_NO_CUDA=1 $(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@
