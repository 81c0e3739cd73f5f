"""The scripts' dry runs. Nothing here calls gcloud."""

import shlex
import subprocess
from pathlib import Path

import pytest

from jaxmodels.cli import cli
from jaxmodels.sharding import parse_mesh
from jaxmodels.training.topology import Topology

TPU = Path(__file__).parents[2] / "tpu"
JOB = ["--ckpt", "gemma4", "--data", "my rows.jsonl", "--out", "run", "--steps", "5"]


def dry_run(script, *arguments):
    done = subprocess.run([TPU / script, "--dry-run", *arguments], capture_output=True, text=True, check=True)
    return [shlex.split(line) for line in done.stdout.splitlines()]


def parsed(command):
    assert command[0] == "jaxmodels"
    return cli.commands[command[1]].make_context(command[1], command[2:]).params


@pytest.mark.parametrize("recipe", sorted(file.stem for file in (TPU / "recipes").iterdir()))
def test_a_recipe_plans_what_it_runs_with_one_example_a_chip(recipe):
    planned, run = (parsed(*dry_run("recipe.sh", action, recipe, *JOB)) for action in ("plan", "finetune"))
    assert all(planned[key] == run[key] for key in planned.keys() & run.keys())
    chips = Topology.parse(planned["topology"]).chips
    assert (run["batch_size"], run["sequence_length"], run["distributed"]) == (chips, 2048, chips > 8)
    assert parse_mesh(run["mesh"] or "data=1", chips)


def test_launch_sets_up_every_host_and_keeps_the_jobs_quoting():
    _, *remote = dry_run("launch.sh", "my-tpu", "some-zone", "pod", *JOB)
    assert [command[4] for command in remote] == ["scp", "ssh", "ssh"]
    assert all("--zone some-zone --worker all" in " ".join(command) for command in remote)
    assert "tpu/setup.sh" in remote[1][-1]
    words = shlex.split(remote[2][-1])
    assert words[words.index("nohup") + 1 :][: 3 + len(JOB)] == ["tpu/recipe.sh", "finetune", "pod", *JOB]
    assert dry_run("setup.sh")[-1][-1] == ".[tpu]"


def test_an_unknown_recipe_stops_the_launch():
    with pytest.raises(subprocess.CalledProcessError) as caught:
        dry_run("launch.sh", "my-tpu", "some-zone", "lore", *JOB)
    assert (caught.value.returncode, caught.value.stdout) == (2, "")
    assert "lora-int8" in caught.value.stderr
