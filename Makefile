# Development tasks. Each installs what it needs into $(VENV); the machine supplies only
# Python 3.11 or later, make and g++. The GPUKNN_* variables of doc/install.md apply.

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8 --dist worksteal
BENCH_SUITES ?= knn pairwise argmin kmeans ivfpq ivfflat batches cagra
BENCH_CASES ?= .
CARD ?= 75
CONDA ?= micromamba
WHEEL_ARCHS ?= 75,80,90a,compute_90
WHEEL_MAX_MB ?= 15
WHEEL_TOOLS ?= $(CURDIR)/build/wheel-tools

BIN := $(VENV)/bin
# The major release of CUDA that the driver runs, or None.
DRIVER := $(shell $(PYTHON) -B -c 'import build_cuda; print(build_cuda.driver_release())')
CUPY_EXTRA := $(if $(filter 12,$(DRIVER)),cuda12,$(if $(filter-out None 10 11,$(DRIVER)),cuda13))
CXX_FILES = $(shell find cuda gpuknn tests -type f \
	\( -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.hpp' -o -name '*.cpp' \))

.PHONY: help build cupy demo test test-card sanitize lint format doc bench dist wheel clean distclean
.NOTPARALLEL:  # Targets share one environment, and the kernel build is parallel by itself.

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

build: $(VENV)/.build-requirements  ## Compile the extensions in place
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: $(VENV)/.editable $(VENV)/.with-examples cupy build  ## Run examples/quickstart.py
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.with-test cupy build  ## Run the tests on every available backend
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-card: ## Run the tests with the code and the plans of an older card, such as CARD=75
	GPUKNN_CUDA_ARCHS=$(CARD) GPUKNN_REQUIRE_GPU=1 \
		$(MAKE) test PYTEST_ARGS='--card sm_$(CARD) $(PYTEST_ARGS)'

sanitize: $(VENV)/.with-test cupy build  ## Run every kernel under compute-sanitizer; needs a GPU and the CUDA toolkit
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

bench: $(VENV)/.editable $(VENV)/.with-bench cupy build photos  ## Time gpuknn against the bars in benchmarks/
	mkdir -p build
	$(BIN)/python benchmarks/measure.py gpuknn build/bench.jsonl $(BENCH_SUITES)
	$(BIN)/python benchmarks/compare.py --only '$(BENCH_CASES)' build/bench.jsonl

dist: $(VENV)/.with-dist  ## Build the sdist, and a wheel from it, into dist/
	$(BIN)/python -m build

# CUDA 12 runs on the most drivers, and every driver for Blackwell can compile the PTX of 12.8. An
# old glibc and a private libstdc++ run on the most systems. The compiler's plain specs leave out
# the search path that conda's would add, and zip packs the kernels better than nvcc does.
wheel: WHEEL_CXX = $(WHEEL_TOOLS)/bin/x86_64-conda-linux-gnu-g++
wheel: $(WHEEL_TOOLS)/bin/nvcc  ## Build and check a manylinux wheel to publish, into dist/; needs micromamba or conda
	$(MAKE) VENV=$(WHEEL_TOOLS) DRIVER=12 $(WHEEL_TOOLS)/.with-dist
	rm -rf build/lib.* build/temp.* build/bdist.* build/wheel
	$(WHEEL_CXX) -dumpspecs > build/plain.specs
	env -u GPUKNN_NO_CUDA -u GPUKNN_CHECK_BUILD GPUKNN_CUDA_ARCHS='$(WHEEL_ARCHS)' \
		GPUKNN_NVCC=$< GPUKNN_NVCC_FLAGS='-ccbin=$(WHEEL_CXX) --no-compress' \
		CC=$(WHEEL_CXX) CXX=$(WHEEL_CXX) LDCXXSHARED='$(WHEEL_CXX) -shared' \
		LDFLAGS='-specs=build/plain.specs -static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections -s' \
		$(WHEEL_TOOLS)/bin/python -m build --wheel --no-isolation --skip-dependency-check -o build/wheel
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 \
		--only-plat --wheel-dir build/wheel/repaired build/wheel/*.whl
	$(WHEEL_TOOLS)/bin/twine check --strict build/wheel/repaired/*.whl
	test $$(cat build/wheel/repaired/*.whl | wc -c) -lt $(WHEEL_MAX_MB)000000
	install -D --mode 644 --target-directory dist build/wheel/repaired/*.whl

clean:  ## Remove what the build and the tools wrote
	rm -rf build dist doc/api *.egg-info .mypy_cache .pytest_cache .ruff_cache
	find gpuknn -name '*.so' -delete

distclean: clean  ## Remove .venv as well
	rm -rf .venv

# Any CuPy will do, and a second one would break the first.
cupy: $(VENV)/.build-requirements
ifneq ($(CUPY_EXTRA),)
	$(BIN)/python -c 'import importlib.util as u; exit(not u.find_spec("cupy"))' \
		|| $(MAKE) --always-make --assume-old=$< $(VENV)/.with-$(CUPY_EXTRA)
endif

$(WHEEL_TOOLS)/bin/nvcc:
	$(CONDA) create --yes --quiet --prefix $(WHEEL_TOOLS) --channel conda-forge python=3.11 pip \
		cuda-nvcc-impl=12.8 gxx_linux-64=13 sysroot_linux-64=2.28 patchelf

photos:
	benchmarks/get-photos $@

# The build requirements, nvcc among them, stay installed so that rebuilds need no network. A driver
# for CUDA 12 has no use for that nvcc, and CuPy could mistake its headers for its own.
$(VENV)/.build-requirements: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb")); \
		print(*project["build-system"]["requires"], sep="\n")' \
		$(if $(filter 12,$(DRIVER)),| grep -v ^cuda-toolkit) > $@.txt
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
