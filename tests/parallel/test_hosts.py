"""How a cluster is joined. JAX's own call is replaced, so that nothing looks for one."""

import os

import jax
import pytest

from jaxmodels.compilation_cache import use_persistent_cache
from jaxmodels.parallel import hosts


@pytest.fixture
def join(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def join(*arguments, **environment):
        asked = {}
        monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: asked.update(options))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        hosts.join(*arguments)
        return asked

    return join


@pytest.mark.parametrize(("tasks", "gpus"), [("2", [0, 1, 2, 3]), ("8", None)])
def test_a_slurm_task_that_has_a_node_to_itself_takes_all_its_gpus(join, tasks, gpus):
    asked = join(None, None, None, SLURM_NTASKS=tasks, SLURM_STEP_NUM_NODES="2", CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert asked["local_device_ids"] == gpus


@pytest.mark.parametrize(("address", "warns"), [("192.0.2.1", False), ("127.0.1.1", True)])
def test_the_coordinator_listens_only_on_the_address_that_it_was_given(join, monkeypatch, capsys, address, warns):
    monkeypatch.setattr("socket.gethostbyname", {"node-0": address}.get)
    asked = join("node-0:1234", 2, 0)
    assert (asked["coordinator_bind_address"], asked["cluster_detection_method"]) == ("node-0:1234", "deactivate")
    assert ("other machines cannot reach" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("processes", "cached"), [(1, True), (2, False)])
def test_several_hosts_keep_no_compilation_cache_that_only_one_would_have(monkeypatch, processes, cached):
    updates = {}
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    use_persistent_cache()
    assert ("jax_compilation_cache_dir" in updates) == cached
