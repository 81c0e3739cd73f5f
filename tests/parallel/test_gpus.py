import os
from types import SimpleNamespace

import jax
import pytest

import jaxmodels
from jaxmodels.layers.execution import ExecutionOptions, execution
from jaxmodels.training.planning.gpu_node import GpuNode

SHARE = "XLA_CLIENT_MEM_FRACTION"
OLDER_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture(autouse=True)
def no_share_chosen(monkeypatch):
    for name in (SHARE, OLDER_SHARE):
        monkeypatch.setenv(name, "")  # This makes monkeypatch undo whatever the test sets.
        monkeypatch.delenv(name)


def test_the_command_line_takes_nine_tenths_of_a_gpu_and_plan_counts_on_them(run, tmp_path):
    assert GpuNode("t4", 1).memory == pytest.approx(0.9 * 14.5 * 2**30)
    run("inspect", "--ckpt", tmp_path / "missing").assert_refused("missing")
    assert os.environ[SHARE] == "0.9"


@pytest.mark.parametrize("function", ["load", "finetune", "quantize"])
def test_python_takes_nine_tenths_of_a_gpu(function, tmp_path):
    arguments = {} if function == "load" else {"data": [{"text": "Hello"}], "out": tmp_path / "out"}
    with pytest.raises(jaxmodels.InputError):
        getattr(jaxmodels, function)(tmp_path / "missing", **arguments)
    assert os.environ[SHARE] == "0.9"


@pytest.mark.parametrize("name", [SHARE, OLDER_SHARE])
def test_the_users_share_is_kept(name, monkeypatch, run, tmp_path):
    monkeypatch.setenv(name, "0.5")
    run("inspect", "--ckpt", tmp_path / "missing").assert_refused("missing")
    assert {key: os.environ[key] for key in (SHARE, OLDER_SHARE) if key in os.environ} == {name: "0.5"}
    assert GpuNode("t4", 1).memory == 14.5 * 2**29


@pytest.mark.parametrize(
    ("capability", "float16"), [("7.0", True), ("7.5", True), ("6.1", False), ("8.0", False), ("gfx90a", False)]
)
def test_training_and_inference_choose_float16_by_the_gpu(capability, float16, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    assert ExecutionOptions.for_device(gpu, 14 * 10**9).float16_products == float16
    assert not execution().float16_products
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert execution().float16_products == float16
