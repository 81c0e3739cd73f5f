import gc
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest

# Set before JAX and the hub library are imported. No test reaches a network or looks for a TPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Compiling is nearly all of the tests' time, and tiny models gain nothing from optimised machine code.
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
_QUICK_CODE = "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0 {_QUICK_CODE}{_OLDER_EMITTERS}")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Fixed, so that every process rounds its sums alike. `make test-slow` needs more: see mesh.py.
os.environ.setdefault("PJRT_NPROC", "8")
os.environ["HF_HUB_OFFLINE"] = "1"
# JAX's caches hold millions of objects, which the garbage collector would walk again and again.
gc.set_threshold(100_000, 20, 100)
# All workers, child processes and later runs share what is compiled. The keys cover the flags and the jaxlib version.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
_OWNS_CACHE = "PYTEST_XDIST_WORKER" not in os.environ
if _OWNS_CACHE:
    os.environ["JAXMODELS_CACHE"] = tempfile.mkdtemp(prefix="jaxmodels-tests-")
    os.environ["HF_DATASETS_CACHE"] = f"{os.environ['JAXMODELS_CACHE']}/datasets"


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["JAXMODELS_CACHE"], ignore_errors=True)


def pytest_sessionfinish():
    """Spares the full collections that pytest and Python make on their way out."""
    gc.freeze()


def pytest_collection_finish():
    """`.ci/run` gives the workers tcmalloc. The commands that they start keep the allocator that users have."""
    if "tcmalloc" in os.environ.get("LD_PRELOAD", ""):
        del os.environ["LD_PRELOAD"]


def pytest_runtest_makereport(call):
    """Linux allows a process 65,530 memory mappings, and jax 0.12 takes several for each compiled kernel."""
    mappings = Path("/proc/self/maps")
    if call.duration > 0.5 and mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture
def copy_of(tmp_path):
    from tests.support import folder_of

    return lambda family: shutil.copytree(folder_of(family), tmp_path / family)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *phrases):
        assert (self.status, self.out) == (2, "")
        for phrase in phrases:
            assert str(phrase) in self.err


@pytest.fixture
def run(capfd):
    """Runs the command line in this process. Any exception but an exit fails the test."""
    from jaxmodels.cli import main

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capfd.readouterr())

    return run
