# Needs g++, make and Python. Everything else comes from PyPI, into $(VENV).
PYTHON ?= python3
VENV ?= .venv
CMAKE_FLAGS ?=
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 600
CALLS ?= 100000
TEST_SEED ?= 0
PYTEST_FLAGS ?= -n 2
COMPILERS ?= $(HOME)/.cache/ferrule/compilers
TIDY_PASSES ?= $(HOME)/.cache/ferrule/tidy
ISA_PASSES ?= $(HOME)/.cache/ferrule/isa
ISA_FILES ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.

export VLLM_ENV ?= $(HOME)/.cache/ferrule/vllm-$(VLLM_RELEASE)

BIN := $(abspath $(VENV))/bin
BUILD := build/dev
# A plain link to python/. The default lists the modules, and so breaks when one of them moves.
AS_LINK := SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace
export PATH := $(BIN):$(PATH)
# Through the environment, so that the shell reads no quote or dollar sign in it.
export FERRULE_PROMPT := $(value PROMPT)
unexport PROMPT
# SYCL compiles each kernel on its first use. This keeps the results for later runs.
export SYCL_CACHE_PERSISTENT ?= 1

CXX_SOURCES = $(shell find include src bindings conformance tests examples -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: run test vllm vllm-layers random-calls build lint format asan tsan cuda-sanitize sycl-asan intel-isa neon fuzz clean
.PHONY: release-tests new-compilers cuda-memcheck cuda-racecheck cuda-initcheck

run: build
	$(BIN)/ferrule generate "$(MODEL)" --quantize q8_0 --prompt="$$FERRULE_PROMPT"

test: build
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --parallel 2
	$(BIN)/pytest --random-order-bucket=global --random-order-seed=$(TEST_SEED) $(PYTEST_FLAGS)

# These two need micromamba, for an environment of their own. The first also builds vLLM's CPU engine.
# Later engines need triton-cpu on x86, which no registry has.
vllm: export VLLM_RELEASE ?= 0.33.0
vllm-layers: export VLLM_RELEASE ?= 0.36.0
vllm: VLLM_BUILD = --engine
vllm-layers: VLLM_TESTS = --ignore tests/vllm/test_engine.py --ignore tests/vllm/test_server.py
vllm vllm-layers: build
	scripts/install_vllm.sh $(VLLM_BUILD)
	$(AS_LINK) $(VLLM_ENV)/bin/pip install --quiet --no-build-isolation --no-deps --editable .
	PATH="$(VLLM_ENV)/bin:$$PATH" PYTHONDONTWRITEBYTECODE= $(VLLM_ENV)/bin/pytest -o pythonpath=tests/python tests/vllm $(VLLM_TESTS)

# On what is committed: the manual's shell examples in a fresh clone, and the packages in environments of their own.
release-tests: build
	$(BIN)/pytest -o pythonpath=tests/python tests/release

random-calls: build
	FERRULE_RANDOM_CALLS=$(CALLS) $(BIN)/pytest tests/python/test_random_calls.py

build: $(BUILD)/installed
	$(BIN)/cmake --preset dev --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_FLAGS)
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --install $(BUILD) --component python --prefix python > /dev/null

# The package is installed as a link to python/, and `build` puts the libraries there. Dependencies that come as
# source are built without isolation too, and the setuptools of a new environment may be too old to make a wheel.
$(BUILD)/installed: pyproject.toml $(VENV)/bin/pip
	$(BIN)/pip install --quiet "scikit-build-core>=0.11" "setuptools>=70.1"
	$(AS_LINK) $(BIN)/pip install --no-build-isolation --editable ".[dev]"
	mkdir -p $(BUILD) && touch $@

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python scripts/tidy.py $(BUILD) $(TIDY_PASSES)

# Needs micromamba, and a build with CUDA and SYCL.
new-compilers: build
	scripts/install_compilers.sh $(COMPILERS)
	$(BIN)/python scripts/check_compilers.py $(BUILD) $(COMPILERS)

format: $(BUILD)/installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

asan tsan: $(BUILD)/installed
	$(BIN)/cmake --preset $@ --log-level=WARNING
	$(BIN)/cmake --build build/$@ --parallel $$(nproc)
	$(BIN)/ctest --test-dir build/$@ --output-on-failure --parallel $$(nproc) --timeout 7200

# With -j3, the tools run side by side.
cuda-sanitize: cuda-memcheck cuda-racecheck cuda-initcheck
cuda-memcheck cuda-racecheck cuda-initcheck: cuda-%: build
	compute-sanitizer --tool $* --error-exitcode 1 $(BUILD)/lib/ferrule-conformance --backend cuda

sycl-asan: $(BUILD)/installed
	$(BIN)/cmake --preset sycl-asan --log-level=WARNING
	$(BIN)/cmake --build build/sycl-asan
	build/sycl-asan/lib/ferrule-conformance --backend sycl

intel-isa: build
	scripts/install_ocloc.sh
	PATH="$$HOME/.cache/ferrule/ocloc/bin:$$PATH" $(BIN)/python scripts/check_intel_isa.py $(BUILD) $(ISA_PASSES) --only="$(ISA_FILES)"

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
neon: $(BUILD)/installed
	$(BIN)/cmake --preset neon --log-level=WARNING $(filter -DFERRULE_WERROR%,$(CMAKE_FLAGS))
	$(BIN)/cmake --build build/neon
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/lib/ferrule-conformance --backend cpu:neon
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/lib/ferrule-conformance --backend cpu:i8mm --filter quantized

# Needs clang with libFuzzer. The seeds are the files that the reader's tests write.
fuzz: build
	mkdir -p build/fuzz/found
	$(BIN)/pytest -q tests/python/test_gguf.py -k 'not limit and not vocabulary' --basetemp build/fuzz/seeds
	for first in $$(find build/fuzz/seeds -name '*-00001-of-*'); do cat "$${first%-00001-of-*}"-* > "$$first.joined"; done
	$(FUZZ_CXX) -std=c++20 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Iinclude -Isrc \
	  tests/fuzz/read_gguf.cpp src/gguf/*.cpp src/formats/quant_types.cpp -o build/fuzz/read_gguf
	cd build/fuzz && ./read_gguf -max_total_time=$(FUZZ_SECONDS) -max_len=16384 -malloc_limit_mb=64 -timeout=5 found seeds

clean:
	rm -rf build python/ferrule/lib
