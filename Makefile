# Each target first sets up $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
CKPT ?= smollm2

.PHONY: eval test lint

eval: $(VENV)/.installed
	$(VENV)/bin/python eval.py --ckpt $(CKPT)

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4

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
