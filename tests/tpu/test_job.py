"""job.sh, and coming back from pre-emption."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.support import folder_of, write_rows

ROOT = Path(__file__).parents[2]


def test_status_logs_and_stop_over_several_hosts(cloud, usual):
    cloud.resize("v4-16", 2)
    assert (cloud.job("status").status, cloud.job("status").out) == (75, "workers 0, 1: none\n")
    assert (cloud.job("stop").status, cloud.job("logs").out) == (0, "No job has been launched on this host.\n")
    cloud.behave('echo "I am worker $worker"; train')
    cloud.launch("lora", *usual)
    now = cloud.job("status")
    assert now.status == 3
    assert re.fullmatch(r"workers 0, 1: training  Training.*loss 2.5000.*\n", now.out)
    assert cloud.job("logs", "--worker", 1).out.startswith("I am worker 1\nTraining")
    assert cloud.job("logs", "--lines", 1).out.startswith("Training")
    assert "worker index 2" in cloud.job("logs", "--worker", 2).err
    stopped = cloud.job("stop")
    assert (stopped.status, cloud.job("wait").status) == (0, 1)
    assert re.fullmatch(r"workers 0, 1: stopped .*Saved.\n", stopped.out)


def test_a_job_that_ignores_sigterm_is_reported_and_can_be_forced(cloud, usual):
    cloud.behave("trap '' TERM; train")
    cloud.launch("lora", *usual)
    done = cloud.job("stop", "--timeout", 0)
    assert (done.status, "--force" in done.err) == (3, True)
    done = cloud.job("stop", "--force")
    assert (done.status, done.out[:17]) == (0, "worker 0: stopped")


def test_a_stop_whose_save_fails_is_no_success(cloud, usual):
    cloud.behave("trap 'echo Cannot write; exit 2' TERM; train")
    cloud.launch("lora", *usual)
    assert cloud.job("stop").status == 1
    done = cloud.job("wait")
    assert (done.status, "Cannot write\nThe job exited with status 2." in done.out) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["maintenance", "reboot"])
def test_an_interrupted_host_asks_for_a_new_launch_even_if_the_others_fail(cloud, usual, number):
    cloud.resize("v4-16", 2)
    cloud.behave("trap 'exit 1' USR1; train")
    cloud.launch("lora", *usual)
    cloud.signal(1, number)
    os.kill(int((cloud.homes[0] / "starts").read_text()), signal.SIGUSR1)
    done = cloud.job("wait")
    assert (done.status, "worker 1: interrupted" in done.out, "worker 0: failed" in done.out) == (75, True, True)


@pytest.mark.parametrize(("state", "status"), [("PREEMPTED", 75), ("REPAIRING", 4)])
def test_only_a_tpu_that_is_surely_gone_asks_for_a_new_launch(cloud, state, status):
    cloud.change(state=state)
    done = cloud.job("status")
    assert (done.status, done.out) == (status, f"my-tpu is {state} in my-zone.\n")
    cloud.program("gcloud", "echo 'ERROR: Network is unreachable' >&2; exit 1")
    assert cloud.job("status").status == 4


@pytest.mark.slow
def test_the_readmes_loop_replaces_a_preempted_tpu_and_ends_with_the_job(cloud):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "tpu/README.md").read_text(), re.DOTALL)
    (loop,) = (block.replace("us-west4-a", "my-zone") for block in blocks if "PREEMPTED" in block)
    cloud.program("python3", '[[ $HOME == */hosts/* ]] || exec real-python "$@"; exec stock "$@"')
    cloud.python("stock", "3.10", "pip")
    cloud.change(state="PREEMPTED")
    cloud.behave("exit 0")
    done = cloud.shell("bash", "-c", f"cd {ROOT}\n{loop}")
    assert done.out.splitlines()[-1] == "worker 0: finished", done.err
    assert [word for call in cloud.calls for word in call if word in ("delete", "create")] == ["delete", "create"]
    assert cloud.starts() == [1]


@pytest.mark.slow
def test_a_real_finetune_is_launched_stopped_and_resumed(cloud, monkeypatch):
    """On one host, which is not --distributed, so JAX looks for no cluster."""
    monkeypatch.setattr("tpu.launcher.bundle.CHECKOUT", ROOT)
    kept = {name: os.environ[name] for name in ("XLA_FLAGS", "JAXMODELS_CACHE", "HF_HUB_OFFLINE")}
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in kept.items())
    cloud.behave(f'JAX_PLATFORMS=cpu {settings} exec {sys.executable} -m jaxmodels "$@"')  # The copy that was sent.
    write_rows(Path("my rows.jsonl"), [{"text": f"This is row {number}."} for number in range(8)])
    job = ["lora", "--ckpt", folder_of("llama"), "--data", "my rows.jsonl", "--out", "run", "--steps", 100_000]
    job += ["--sequence-length", 16, "--save-every", 100_000]
    run = cloud.homes[0] / "jaxmodels/run"

    def launch_and_stop():
        done = cloud.launch(*job)
        assert (done.status, "may be lost with it" in done.err) == (0, True), done.err
        assert re.match(r"worker 0: training .*loss \d", cloud.job("status").out)
        stopped = cloud.job("stop")
        step = int(re.match(r"worker 0: stopped  run is at step (\d+)", stopped.out)[1])
        assert (run / "checkpoints" / str(step)).is_dir()
        return step

    first, second = launch_and_stop(), launch_and_stop()
    assert f"run has done {first} of" in cloud.job("logs").out
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert (0 < first < second, steps) == (True, list(range(1, second + 1)))
