# Each target sets up .venv first, with the latest release of each library.
# `make test PYTHON=python3.12 TORCH=torch==2.11.0 VENV=build/oldest` tests the oldest supported.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test docs sanitize bench setup

demo: setup
	$(VENV)/bin/jacobiconv train
	$(VENV)/bin/jacobiconv doctor

# One process for each core is faster than threads here. The tests of threads set their own count.
test: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n auto

# Writes the site to site/. A broken link or anchor, or a page missing from mkdocs.yml, fails it.
docs: setup
	$(VENV)/bin/mkdocs build --strict

# The tests of the CPU library again, on a copy of the package built with ASan and UBSan.
SANITIZED := build/sanitized
sanitize: setup
	rm -rf $(SANITIZED)/jacobiconv_fast $(SANITIZED)/tests && mkdir -p $(SANITIZED)
	cp -r jacobiconv_fast tests pyproject.toml $(SANITIZED)
	cmake -G Ninja -S . -B $(SANITIZED)/cmake -DCMAKE_BUILD_TYPE=Debug -DJACOBICONV_CUDA=OFF \
	  -DCMAKE_CXX_FLAGS_DEBUG="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	cmake --build $(SANITIZED)/cmake
	rm $(SANITIZED)/jacobiconv_fast/libjacobiconv_cpu_*
	cmake --install $(SANITIZED)/cmake --prefix $(abspath $(SANITIZED))/jacobiconv_fast
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  python -m pytest -q -n auto --capture=sys tests/backends tests/graph \
	  tests/ops/test_dropout.py tests/ops/test_learnt_weights.py tests/ops/test_pagerank.py \
	  tests/ops/test_block_linear.py tests/ops/test_iteration.py \
	  tests/nn/test_dropout_linear.py tests/nn/test_learnt_bases.py --ignore tests/backends/gpu \
	  -k "not (cuda or triton or reference or ten_thousand or memory or gpu or traced or compile)"

bench: setup
	$(VENV)/bin/python -m bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
