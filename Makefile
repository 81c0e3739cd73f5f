# Each target first sets up $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
CKPT ?= gemma3n-nano
TESTS ?= tests
# Narrows the marks of test-slow and test-reference, such as ONLY="and not sweep".
ONLY ?=
# The folder of llama.cpp's programs.
LLAMA_CPP ?= .venv-llama/bin
WORKERS ?= auto
PYTEST = $(VENV)/bin/python -m pytest -q -n $(WORKERS) --maxprocesses 4 --dist worksteal --durations 10

.PHONY: eval test test-slow test-compiler test-gpu test-tpu test-reference test-install lint benchmark

eval: $(VENV)/.installed
	$(VENV)/bin/python eval.py --ckpt $(CKPT)

test: $(VENV)/.installed
	$(PYTEST) -m "not slow and not install and not compiler and not gpu_compiler" $(TESTS)

# Sharded gradients, the notebooks, and other long tests.
test-slow: $(VENV)/.installed
	PJRT_NPROC=64 $(PYTEST) -m "slow $(ONLY)"

# The other tests compile without optimising, for speed. Empty XLA_FLAGS give the compiler that users get.
test-compiler: TESTS = tests/test_compiler_settings.py tests/models/test_parity.py tests/layers/test_shipping.py
test-compiler: $(VENV)/.installed
	XLA_FLAGS= $(PYTEST) $(TESTS)

# Compiles for GPU, which needs CUDA's ptxas but no GPU. The compiler has a folder of its own, as libtpu does below.
test-gpu: $(VENV)/cuda
	PYTHONPATH=$(abspath $(VENV)/cuda) $(PYTEST) -m gpu_compiler tests/training/planning

$(VENV)/cuda: $(VENV)/.installed
	rm -rf $@
	$(VENV)/bin/python scripts/install_compiler.py cuda $@

# Compiles for TPU. libtpu stays in a folder of its own, since wherever JAX can see it, it looks for a TPU.
test-tpu: $(VENV)/.installed
	$(VENV)/bin/python scripts/install_compiler.py tpu $(VENV)/libtpu
	PYTHONPATH=$(VENV)/libtpu JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(PYTEST) -m libtpu

# Runs transformers, PEFT, MLX, lm-evaluation-harness and llama.cpp, which get environments of their own.
test-reference: $(VENV)/.installed .venv-reference/.installed $(LLAMA_CPP)
	REFERENCE_PYTHON=$(CURDIR)/.venv-reference/bin/python LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(PYTEST) \
	    -m "reference $(ONLY)"

test-install: $(VENV)/.installed
	$(PYTEST) tests/test_install.py

lint: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q -e '.[lint]'
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# DeepMind's package needs Python 3.12.
benchmark: $(VENV)/.installed .venv-reference/.installed .venv-gemma/.installed $(LLAMA_CPP)
	$(VENV)/bin/python -m benchmarks --transformers .venv-reference/bin/python --gemma .venv-gemma/bin/python \
	    --llama-cpp $(LLAMA_CPP) $(FLAGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --no-compile -e '.[test]'
	touch $@

.venv-reference/.installed: tests/fixtures/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-reference
	.venv-reference/bin/python -m pip install --no-compile -r $< -e '.[harness,verify]'
	touch $@

# With jaxmodels, so that both run on its pinned jax and flax.
.venv-gemma/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-gemma
	.venv-gemma/bin/python -m pip install --no-compile gemma==4.0.1 sentencepiece==0.2.1 -e .
	touch $@

.venv-llama/bin:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or give LLAMA_CPP=FOLDER."; exit 2; }
	micromamba create -y -q -p $(CURDIR)/.venv-llama -c conda-forge 'llama.cpp=*=cpu*'
