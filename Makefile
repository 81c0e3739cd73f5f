# Each target first sets up $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
CKPT ?= gemma3n-nano
PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4

.PHONY: eval test test-slow test-tpu test-reference lint

eval: $(VENV)/.installed
	$(VENV)/bin/python eval.py --ckpt $(CKPT)

test: $(VENV)/.installed
	$(PYTEST) -m "not slow"

# Sharded gradients for every family and mode.
test-slow: $(VENV)/.installed
	PJRT_NPROC=64 $(PYTEST) -m slow

# Compiles for TPU. libtpu stays in a folder of its own, since wherever JAX can see it, it looks for a TPU.
test-tpu: $(VENV)/.installed
	$(VENV)/bin/python scripts/install_libtpu.py $(VENV)/libtpu
	PYTHONPATH=$(VENV)/libtpu JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(PYTEST) tests/training/test_accelerators.py -k test_plan

# Loads exports in transformers, PEFT and MLX, which get an environment of their own.
test-reference: $(VENV)/.installed .venv-reference/.installed
	REFERENCE_PYTHON=$(CURDIR)/.venv-reference/bin/python $(PYTEST) -m reference

lint: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q -e '.[lint]'
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e '.[test]'
	touch $@

.venv-reference/.installed: tests/fixtures/requirements.txt
	$(PYTHON) -m venv .venv-reference
	.venv-reference/bin/python -m pip install --no-compile -r $<
	touch $@
