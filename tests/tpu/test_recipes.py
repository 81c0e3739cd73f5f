"""recipe.sh, and what the recipes come to on slices of each size."""

import shlex
import subprocess
from pathlib import Path

import pytest

from jaxmodels.cli import cli
from jaxmodels.parallel.mesh import parse_mesh
from jaxmodels.training.planning.topology import Topology
from tests.support import write_rows
from tpu.launcher import flags, recipes
from tpu.launcher.gcloud import Node

TPU = Path(__file__).parents[2] / "tpu"
RECIPES = sorted(file.stem for file in (TPU / "recipes").iterdir())
JOB = ["--ckpt", "gemma4", "--data", "my rows.jsonl", "--out", "run", "--steps", "5"]


def dry_run(action, recipe, *arguments):
    printed = subprocess.check_output([TPU / "recipe.sh", "--dry-run", action, recipe, *arguments], text=True)
    program, command, *rest = shlex.split(printed)
    assert (program, command) == ("jaxmodels", action)
    return parsed(action, *rest)


def parsed(command, *arguments):
    return cli.commands[command].make_context(command, list(map(str, arguments))).params


def on_the_hosts(outcome):
    """The flags in the last command that a dry run prints."""
    assert outcome.status == 0, outcome.err
    remote = shlex.split(outcome.out.splitlines()[-1])[-2]
    return parsed("finetune", *shlex.split(remote.partition("jaxmodels finetune")[2].partition("; else")[0]))


def launched(recipe, accelerator, *arguments):
    given, _ = recipes.read_recipe(recipe, [*JOB, *arguments])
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
    file = TPU / "recipes" / f"{recipe}.yaml"
    assert parsed("finetune", "--settings", file, *JOB) == run
    assert parsed("plan", "--settings", file, *JOB) == planned | {"batch_size": chips}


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
    cloud.shell(TPU / "recipe.sh", "plan", "lore").assert_refused("no recipe 'lore'", "lora-int8")
    cloud.shell(TPU / "recipe.sh", "finetune", "lora", "--settings=mine.yaml").assert_refused("replace the recipe")


def test_your_own_file_is_a_recipe_that_keeps_its_batch_size(tmp_path):
    (file := tmp_path / "my job.yaml").write_text("batch-size: 32\npack: false\nfrom-scratch: true\ntopology: v5e-4")
    run = launched(file, "v5e-8")
    assert (run["batch_size"], run["pack"], run["from_scratch"]) == (32, False, True)
    assert dry_run("finetune", file, *JOB) == run
    assert dry_run("plan", file, *JOB)["batch_size"] == 32


def test_the_paths_in_a_settings_file_are_copied_and_flags_override_it(cloud):
    for name in ("a", "b", "c", "d"):
        write_rows(Path(f"{name}.jsonl"), [{"text": name}])
    job = "ckpt: gemma4\nout: gs://bucket/run\nsteps: 5\nlora-rank: 4\n"
    Path("mine.yaml").write_text(f"{job}data: [a.jsonl]\nvalidation-data: [b.jsonl, c.jsonl]")

    def copies(*names):
        return tuple(f".inputs{Path.cwd()}/{name}.jsonl" for name in names)

    run = on_the_hosts(cloud.launch("mine.yaml", options=["--dry-run"]))
    assert (run["data"], run["validation_data"], run["batch_size"]) == (copies("a"), copies("b", "c"), 8)
    run = on_the_hosts(cloud.launch("lora-int8", "--data", "d.jsonl", "--settings", "mine.yaml", options=["--dry-run"]))
    assert (run["data"], run["lora_rank"], run["quant"]) == (copies("d"), 4, "int8")

    cloud.launch("mine.yaml", "--data", "[ab].jsonl", "--data", "d.jsonl", "--mix", "3,1").assert_refused("one weight")
    Path("c.jsonl").unlink()
    cloud.launch("mine.yaml", options=["--dry-run"]).assert_refused("--validation-data c.jsonl is not on this machine")


def test_a_launch_names_its_model_data_and_folder_also_to_resume(cloud, usual):
    for position in (0, 2, 4):
        cloud.launch("lora", *usual[:position], *usual[position + 2 :]).assert_refused(usual[position])
    cloud.launch("lora", "--resume", "run").assert_refused("Repeat the command", "more --steps")
    cloud.launch("lora", *usual, "--settings", "absent.yaml").assert_refused("absent.yaml is not on this machine")
    assert not cloud.calls
