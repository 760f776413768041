# Each target sets up what it needs in .venv. Only Python, make and a C++ compiler must be there already.
PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python

ifeq ($(shell nvidia-smi -L 2>/dev/null | grep GPU),)
export KVSTORE_CUDA ?= 0
endif

NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
TIDIED := $(wildcard csrc/cpu/*/*.cpp csrc/cpu/*.cpp csrc/ops/*.cpp csrc/bindings/cpu_library.cpp csrc/bindings/module.cpp)
# CUDA sources are read as the simulated GPU compiles them.
TIDIED += $(shell find csrc/cuda tests/backends/simt benchmarks -name '*.cu' -o -name '*.cpp') tests/backends/emulated/runner.cpp
TIDY_FLAGS = -xc++ -std=c++20 -Itests/backends/simt -Icsrc -DTORCH_TARGET_VERSION=0x020a000000000000 $(addprefix -isystem,$(INCLUDES))
INCLUDES = $(shell $(RUN) -c "import sysconfig as s, pybind11 as p; \
  print(s.get_path('include'), p.get_include(), s.get_path('platlib') + '/torch/include')")

.PHONY: demo test test-full lint bench build wheel
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-hf
	$(RUN) examples/demo.py

# Most tests are too small for threads, so two run at a time. Idle threads must then sleep, and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(RUN) -m pytest -n 2 --dist loadfile

test: $(VENV)/.extra-test
	$(PYTEST) $(ARGS)

test-full: $(VENV)/.extra-test
	$(PYTEST) -m "slow or not slow" $(ARGS)

lint: $(VENV)/.extra-hf $(VENV)/.extra-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy kvstore
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	printf '%s\n' $(TIDIED) | xargs -P $$(getconf _NPROCESSORS_ONLN) -I {} clang-tidy --quiet {} -- $(TIDY_FLAGS)

bench: $(VENV)/.extra-bench $(VENV)/.ggml
	$(RUN) -m benchmarks $(ARGS)

build: $(VENV)/.built

# For the CPU, this Python, and any Linux whose glibc is no older than this one's. torch's library stays torch's.
wheel: $(VENV)/.extra-wheel
	rm -rf build/wheel
	KVSTORE_CUDA=0 $(RUN) -m build --no-isolation --outdir build/wheel
	$(RUN) -m auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl

$(VENV)/.build-tools:
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install "setuptools>=77" ninja "pybind11>=2.12" "torch>=2.10"
	touch $@

$(VENV)/.built: $(VENV)/.build-tools setup.py pyproject.toml $(filter csrc/%,$(NATIVE))
	$(RUN) -m pip install --no-build-isolation --editable .
	touch $@

# The checkout is installed by now, so this adds the extra's packages without building it again.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(RUN) -m pip install "kvstore[$*]"
	touch $@

# A peer deserves its best: built from source for this CPU.
$(VENV)/.ggml: | $(VENV)/.built
	CMAKE_ARGS=-DGGML_NATIVE=ON $(RUN) -m pip install --no-cache-dir --no-binary ggml-python ggml-python
	touch $@
