"""recipe.sh, and what the recipes come to on slices of each size."""

import shlex
import subprocess
from pathlib import Path

import pytest

from jaxmodels.cli import cli
from jaxmodels.parallel.mesh import parse_mesh
from jaxmodels.training.planning.topology import Topology
from tpu.launcher import flags
from tpu.launcher.gcloud import Node

TPU = Path(__file__).parents[2] / "tpu"
RECIPES = sorted(file.stem for file in (TPU / "recipes").iterdir())
JOB = ["--ckpt", "gemma4", "--data", "my rows.jsonl", "--out", "run", "--steps", "5"]


def dry_run(action, recipe, *arguments):
    printed = subprocess.check_output([TPU / "recipe.sh", "--dry-run", action, recipe, *arguments], text=True)
    program, command, *rest = shlex.split(printed)
    assert (program, command) == ("jaxmodels", action)
    return cli.commands[action].make_context(action, rest).params


def launched(recipe, accelerator, *arguments):
    recipe_flags, _ = flags.read_recipe(recipe)
    given = [*recipe_flags, *JOB, *arguments]
    node = Node("READY", accelerator, Topology.parse(accelerator).hosts)
    return flags.parse([*given, *flags.for_slice(flags.parse(given), node)])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_plans_what_it_runs_with_one_example_a_chip(recipe):
    planned, run = (dry_run(action, recipe, *JOB) for action in ("plan", "finetune"))
    assert planned.pop("batch_size") is None  # Which plan takes as one example a chip.
    assert all(planned[key] == run[key] for key in planned.keys() & run.keys())
    chips = Topology.parse(planned["topology"]).chips
    assert (run["batch_size"], run["sequence_length"], run["distributed"]) == (chips, 2048, chips > 8)
    assert launched(recipe, planned["topology"]) == run


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("accelerator", "chips", "distributed"),
    [("v4-8", 4, False), ("v6e-8", 8, False), ("v5litepod-16", 16, True), ("v5p-128", 64, True)],
)
def test_every_recipe_fills_a_slice_of_any_size(recipe, accelerator, chips, distributed):
    run = launched(recipe, accelerator)
    assert (run["batch_size"], run["distributed"]) == (chips, distributed)
    sizes = parse_mesh(run["mesh"] or "fsdp=-1", chips)
    assert sizes["data"] * sizes["fsdp"] == chips


def test_the_users_flags_override_the_recipes():
    assert launched("full", "v5e-8", "--accumulate", "4")["batch_size"] == 32
    run = launched("pod", "v5e-16", "--batch-size", "64", "--lora-rank", "4")
    assert (run["batch_size"], run["lora_rank"]) == (64, 4)


@pytest.mark.parametrize("model", ["smollm2", "qwen3.5-2b", "gemma4"])
def test_full_trains_whichever_parts_the_model_has(cloud, usual, model):
    assert cloud.launch("full", *usual, "--ckpt", model, options=["--dry-run"]).status == 0
    assert launched("full", "v5e-8")["train"] == "all"


def test_an_unknown_recipe_is_refused_with_the_known_ones(cloud, usual):
    cloud.launch("lore", *usual).assert_refused("no recipe 'lore'", "lora-int8")
    cloud.shell(TPU / "recipe.sh", "train", "lora").assert_refused("plan or finetune")
