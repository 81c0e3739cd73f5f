"""Turns the flags of a launch into the command for one slice, and checks it with jaxmodels' own code."""

import math
from typing import Any

import click

from jaxmodels.cli.training.finetune import finetune
from jaxmodels.errors import InputError
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.planning.topology import Topology
from tpu.launcher.gcloud import Node

Flags = dict[str, Any]


def context_of(command: click.Command, arguments: list[str], defaults: Flags | None = None) -> click.Context:
    try:
        return command.make_context("jaxmodels finetune", list(arguments), default_map=defaults)
    except click.UsageError as error:
        raise InputError(f"{error.format_message()} `jaxmodels finetune --help` lists the flags.") from error


def parse(arguments: list[str]) -> Flags:
    flags = context_of(finetune, arguments).params
    for name in ("ckpt", "data", "out"):
        if not flags[name]:
            raise InputError(f"A launch needs --{name}. Give it as a flag, or in a settings file.")
    if flags["steps"] is None and flags["epochs"] is None:
        raise InputError("Say how long to train, with --steps or --epochs.")
    if any(flags[name] is not None for name in ("coordinator", "processes", "process_id")):
        raise InputError("The hosts of a slice find each other. Leave out --coordinator, --processes and --process-id.")
    TrainingConfig.from_keywords(flags)  # A value out of bounds is refused before any TPU is touched.
    return flags


def for_slice(flags: Flags, node: Node) -> list[str]:
    """Returns the flags to add: a batch of one example a chip, and --distributed for several hosts."""
    from jaxmodels.parallel.mesh import parse_mesh

    added = ["--distributed"] if node.hosts > 1 and not flags["distributed"] else []
    try:
        chips = Topology.parse(node.accelerator).chips
    except InputError as error:
        if flags["batch_size"] is None:
            raise InputError(f"jaxmodels cannot count the chips of a {node.accelerator}. Give --batch-size.") from error
        click.echo(f"jaxmodels does not know a {node.accelerator}, so the hosts will check the mesh.", err=True)
        return added
    accumulate = flags["accumulate"] or 1
    pieces_per_row = parse_mesh(flags["mesh"], chips).get("context", 1) if flags["mesh"] else 1
    batch = flags["batch_size"] or chips // pieces_per_row * accumulate
    _check_mesh(flags, batch, accumulate, chips, node)
    return added if flags["batch_size"] else [*added, "--batch-size", str(batch)]


def _check_mesh(flags: Flags, batch: int, accumulate: int, chips: int, node: Node) -> None:
    from jax.sharding import AbstractMesh

    from jaxmodels.parallel.mesh import default_sizes, parse_mesh
    from jaxmodels.parallel.sharding import Devices
    from jaxmodels.training.step.compiled_step import check_batch

    if flags["mesh"] and flags["pmap"]:
        raise InputError("--pmap cannot go with a --mesh, which this recipe may set. Use lora, or leave out --pmap.")
    mesh = "data=-1" if flags["pmap"] else flags["mesh"]
    sizes = parse_mesh(mesh, chips) if mesh else default_sizes(max(batch // accumulate, 1), range(chips))
    if node.hosts > 1 and math.prod(sizes.values()) < chips:
        raise InputError(
            f"--mesh {mesh} leaves out some of the {chips} chips of a {node.accelerator}. Give a -1 in it."
        )
    stand_in: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    check_batch(batch, accumulate, flags["sequence_length"], Devices(stand_in))


def check_against_model(flags: Flags) -> None:
    """Checks the flags against the model. It reads no weights, and for a short name nothing from the network."""
    from jaxmodels.checkpoint.read.opening import open_without_weights
    from jaxmodels.training.model_defaults import fit_to_model
    from jaxmodels.training.objectives import objective_for
    from jaxmodels.training.trainable import make_trainable

    model = open_without_weights(flags["ckpt"], flags["config"], flags["tokenizer"], blank=flags["from_scratch"])
    model, config = fit_to_model(model, TrainingConfig.from_keywords(flags))
    if config.segmentation.in_use:
        objective_for(model, config, reads_weights=False)  # It reads those options against the model's classes.
    make_trainable(model, config, {})
