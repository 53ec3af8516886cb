# Each target sets up what it needs. Choose the interpreter with: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
BASE ?= main
BENCH := .venv-bench/bin
GPU_EXTRAS := llm,mujoco,pettingzoo,vmas
GPU_TOOLS := hypothesis psutil pytest scipy torchrl

.PHONY: demo test lint format api bench bench-compare bench-gpu bench-graphs bench-races bench-startup gpu-check wheels learning dist matrix

demo: .venv/.core
	$(BIN)/canter train ppo CartPole-v1

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

api: .venv/.dev
	$(BIN)/python scripts/setting_hints.py
	$(BIN)/python scripts/api_reference.py $(ARGS)

bench: .venv-bench/.ready
	$(BENCH)/python -m benchmarks $(ARGS)

bench-compare: .venv-bench/.ready
	$(BENCH)/python -m benchmarks.compare $(BASE) $(ARGS)

bench-gpu: .venv-bench/.ready
	$(BENCH)/python -m benchmarks.gpu
	$(BENCH)/python -m benchmarks.llm time --device cuda
	$(BENCH)/python -m benchmarks.llm memory --device cuda

# With WHEELS=DIR, from `make wheels`, it needs no network.
gpu-check: .venv-gpu/.ready
	$(if $(WHEELS),HF_HUB_OFFLINE=1) .venv-gpu/bin/python -m benchmarks.gpu_check $(ARGS)

# For a machine with this one's system and Python.
wheels:
	test -x .venv-gpu/bin/pip || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip wheel --quiet -c constraints.txt --wheel-dir $(or $(WHEELS),wheels) '.[$(GPU_EXTRAS)]' $(GPU_TOOLS)
	.venv-gpu/bin/pip wheel --quiet --wheel-dir $(or $(WHEELS),wheels) hatchling editables

bench-graphs: .venv-bench/.ready
	$(BENCH)/python -m benchmarks.graphs $(ARGS)

# A peer that cannot be installed, as MKL cannot on Arm, is reported in the table.
bench-races: .venv-bench/.ready
	-$(MAKE) --keep-going .venv-sbx/.ready .venv-rltools/.ready
	$(BENCH)/python -m benchmarks.races $(ARGS)

bench-startup: .venv/.core
	$(BIN)/python -m benchmarks.startup $(ARGS)

learning: .venv/.dev
	$(BIN)/python -m benchmarks.learning $(ARGS)

dist: .venv/.dev
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/twine check --strict dist/*
	$(BIN)/python scripts/check_wheel.py dist/*-py3-none-any.whl

matrix:
	scripts/matrix.sh

-include mk/*.mk

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# TorchRL 0.15's compiled part needs a newer torch than development is pinned to.
.venv-bench/.ready: pyproject.toml benchmarks/requirements.txt
	test -x $(BENCH)/pip || $(PYTHON) -m venv .venv-bench
	$(BENCH)/pip install --quiet -r benchmarks/requirements.txt -e '.[all]'
	touch $@

.venv-gpu/.ready: pyproject.toml constraints.txt
	test -x .venv-gpu/bin/pip || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet -c constraints.txt $(if $(WHEELS),--no-index --find-links $(WHEELS)) -e '.[$(GPU_EXTRAS)]' $(GPU_TOOLS)
	touch $@

.venv-sbx/.ready .venv-rltools/.ready: .venv-%/.ready: benchmarks/races/%.txt
	test -x .venv-$*/bin/pip || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -r $<
	touch $@
