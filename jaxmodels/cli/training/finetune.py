"""`finetune` and `plan`, which take the same flags, and `export`."""

import contextlib
import dataclasses
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import (
    COUNT,
    DEVICE_FLAGS,
    PATH,
    Common,
    common_flags,
    format_columns,
    max_image_tokens_flag,
    with_common_flags,
    with_flags,
)
from jaxmodels.cli.data import data_flags
from jaxmodels.formats.gguf import EXPORT_TYPES
from jaxmodels.progress import log

_CLOSE_CALL = 0.1
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _share_or_name(value: str) -> float | str:
    return value if value[:1].isalpha() else float(value)


_with_objective_flags = with_flags(
    click.option("--objective", type=click.Choice(["sft", "dpo", "grpo", "distill"]), help="[default: sft]"),
    click.option(
        "--beta",
        type=click.FloatRange(min=0),
        help="For dpo and grpo, how closely to keep to the first weights. For distill, 0 is the forward KL and 1 the "
        "reverse.  [default: 0.1, 0.04 and 0]",
    ),
    click.option("--load-balancing", type=float, help="For sft with experts: that loss's weight, such as 0.001."),
    click.option("--loss-type", type=click.Choice(["sigmoid", "ipo"]), help="For dpo.  [default: sigmoid]"),
    click.option("--reward", multiple=True, help="For grpo: FILE.py:FUNCTION, exact-match or wer. Several are added."),
    click.option("--num-generations", type=int, help="For grpo: the replies to each prompt.  [default: up to 8]"),
    click.option("--max-new-tokens", type=COUNT, help="For grpo: the longest reply.  [default: 256]"),
    click.option("--temperature", type=_POSITIVE, help="For grpo and distill.  [default: 1]"),
    click.option("--teacher", metavar="CKPT", help="For distill: a model with the same tokenizer."),
)
_with_segmentation_flags = with_flags(
    click.option("--palette", type=PATH, help="For masks in colour: a file that names each colour's class."),
    click.option(
        "--class-weights",
        metavar="WEIGHTS",
        help="For segmentation: meta, pairs such as background=0.1,hair=2, or a number for each class.",
    ),
    click.option(
        "--dice",
        type=float,
        is_flag=False,
        flag_value=1.0,
        metavar="[WEIGHT]",
        help="For segmentation: add a Dice term, of this weight or else Meta's, which is 1.",
    ),
    click.option(
        "--augment",
        is_flag=False,
        flag_value="all",
        metavar="[KINDS]",
        help="For segmentation: Meta's random changes, or only some of crop,blur,noise,rotate,mirror,colour.",
    ),
)
_with_recipe_flags = with_flags(
    _with_objective_flags,
    _with_segmentation_flags,
    click.option("--train", metavar="PARTS", help="Such as decoder,vision, or all.  [default: by the family]"),
    click.option("--classes", metavar="NAMES", help="For Sapiens2: other classes, such as background,cat,dog."),
    click.option(
        "--lpips",
        type=PATH,
        multiple=True,
        help="For UniTok: LPIPS weights, for a perceptual term. Give it twice for VGG and the linear layers.",
    ),
    click.option("--from-scratch", is_flag=True, help="Start from random weights. --ckpt then needs none."),
    click.option("--lora-rank", type=click.IntRange(min=0), help="Train adapters of this rank, and not the weights."),
    click.option("--lora-alpha", type=_POSITIVE, help="Adapters are scaled by alpha / rank.  [default: the rank]"),
    click.option("--lora-dropout", type=float, help="The share of the adapters' inputs to drop.  [default: 0]"),
    click.option("--lora-targets", metavar="NAMES", help="Such as attn or q_proj,v_proj.  [default: all projections]"),
    click.option("--batch-size", type=COUNT, help="Sequences or pictures in a step, over all devices.  [default: 8]"),
    click.option("--accumulate", type=COUNT, help="Split each batch into this many micro-batches."),
    click.option("--sequence-length", type=COUNT, help="[default: the longest row's, up to 2048]"),
    click.option("--pack/--no-pack", default=True, help="Whether rows share a sequence.", show_default=True),
    max_image_tokens_flag,
    click.option("--epochs", type=_POSITIVE, help="Passes over the data, in place of --steps."),
    click.option("--schedule", type=click.Choice(["cosine", "linear", "constant"]), help="[default: cosine]"),
    click.option(
        "--learning-rate",
        type=_POSITIVE,
        help="[default: 2e-5, or 2e-4 for LoRA; for dpo and grpo a twentieth of that; 1e-3 from scratch]",
    ),
    click.option("--warmup-steps", type=click.IntRange(min=0), help="[default: 5% of the steps]"),
    click.option("--weight-decay", type=click.FloatRange(min=0), help="[default: 0]"),
    click.option("--max-grad-norm", type=_POSITIVE, help="[default: 1]"),
    click.option("--seed", type=click.IntRange(min=0), help="[default: 0]"),
)
_with_job_flags = with_flags(
    click.option("--validation-data", metavar="SOURCE", help="Rows to score during the run."),
    click.option(
        "--validation-split",
        type=_share_or_name,
        metavar="SHARE",
        help="Hold out this share of --data, or name its split to score.",
    ),
    click.option("--validate-every", type=COUNT, help="Steps between validations.  [default: --save-every]"),
    click.option("--save-every", type=COUNT, help="Steps between checkpoints.  [default: 100]"),
    click.option("--keep", type=COUNT, help="How many checkpoints to keep, beside the best.  [default: 2]"),
    click.option(
        "--remat",
        type=click.Choice(["auto", "none", "matmuls", "full"]),
        help="What the backward pass computes again. auto keeps as much as the memory allows.  [default: auto]",
    ),
    click.option("--profile", metavar="FIRST:LAST", help="Write a trace of these steps into the run's folder."),
    click.option("--allow-changed-code", is_flag=True, help="Resume even though a reward's code has changed."),
)


def _given(common: Common, flags: dict[str, Any]) -> dict[str, Any]:
    flags = flags | {"dtype": common.dtype, "quant": common.quant}
    return {name: value for name, value in flags.items() if value is not None}


@contextlib.contextmanager
def _native_output_to_stderr() -> Iterator[None]:
    """Gloo and libtpu print to stdout from native code, which would corrupt --json."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _milliseconds(seconds_by_name: dict[str, float]) -> str:
    return ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in seconds_by_name.items())


def _silence_failed_saves() -> None:
    """Orbax's threads print hundreds of tracebacks for one full disk. The run reports the error itself, once."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: record.levelno < logging.ERROR)
    previous_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if "Event loop is closed" in str(event.exc_value) else previous_hook(event)


@click.command()
@with_common_flags
@data_flags("What to train on.")
@click.option("--out", metavar="FOLDER", required=True, help="The run's folder or gs:// URL, itself a valid --ckpt.")
@click.option("--steps", type=COUNT, help="How long to train. Or give --epochs.")
@_with_recipe_flags
@click.option(
    "--images", type=click.IntRange(min=0), help="The most pictures to pack into a sequence.  [default: an even share]"
)
@click.option("--clips", type=click.IntRange(min=0), help="The same for clips of sound.")
@_with_job_flags
@click.option("--distributed", is_flag=True, help="Join the other hosts of this TPU slice or Slurm job.")
@click.option("--coordinator", metavar="HOST:PORT", help="Join other hosts at this address of the first one.")
@click.option("--processes", type=COUNT, help="With --coordinator: how many hosts there are.")
@click.option("--process-id", type=click.IntRange(min=0), help="With --coordinator: which of them this is.")
def finetune(common: Common, distributed: bool, **flags: Any) -> None:
    """Fine-tune a model. The same command again resumes."""
    from jaxmodels.api import finetune as api
    from jaxmodels.parallel import hosts

    _silence_failed_saves()
    cluster = [flags.pop(name) for name in ("coordinator", "processes", "process_id")]
    with _native_output_to_stderr():
        if distributed or cluster != [None] * 3:
            hosts.join(*cluster)
        shared = {name: getattr(common, name) for name in ("config", "tokenizer", "adapter", "mesh", "pmap")}
        run = api.finetune(common.ckpt, **_given(common, flags | shared))
    # GRPO's loss stays near 0 whatever is learnt.
    loss = f", with a loss of {run.losses[-1]:.4f}" if run.losses and flags["objective"] != "grpo" else ""
    next_step = f"Use it with --ckpt {run.out}" if run.finished else "Run the same command to resume."
    if run.finished and run.best_step not in (None, run.step):
        next_step += f", or its best step with --ckpt {run.out}/checkpoints/{run.best_step}"
    common.report(dataclasses.asdict(run), f"{run.out} is at step {run.step}{loss}. {next_step}")
    if not run.finished:
        sys.exit(128 + signal.SIGTERM)


@click.command()
@with_common_flags
@click.option("--topology", required=True, help="Such as v5e-1, v6e-256, v4-32, v5p-128, h100-8, a100-1, l4-1 or t4-1.")
@click.option("--slices", type=COUNT, default=1, show_default=True, help="How many such slices work together.")
@click.option("--images", type=click.IntRange(min=0), default=1, show_default=True, help="In each sequence.")
@click.option("--clips", type=click.IntRange(min=0), default=1, show_default=True, help="Of 30 s, in each sequence.")
@click.option("--scored", type=float, metavar="SHARE", help="Of the tokens, the targets.  [default: --data's, or 1]")
@click.option("--exact", is_flag=True, help="For a TPU: optimise as fully as `finetune` does, which takes far longer.")
@click.option("--steps", type=COUNT, default=1000, hidden=True)
@data_flags("Rows to take the share of targets from.", required=False)
@click.option("--out", hidden=True)
@_with_recipe_flags
@_with_job_flags
def plan(common: Common, topology: str, slices: int, images: int, clips: int, exact: bool, **flags: Any) -> None:
    """Compile the step of `finetune` for TPUs or GPUs, with no chip and no weights, and say whether it fits.

    For GPUs, also estimate the step's time and where it goes.
    """
    from jaxmodels.data.sources.base import DataOptions
    from jaxmodels.training.planning.gpu_node import GpuNode
    from jaxmodels.training.planning.topology import Topology

    target = GpuNode.parse(topology) or Topology.parse(topology)
    data = flags.pop("data")
    options = DataOptions.from_flags(flags)
    # It takes every flag of `finetune`, so that one command line serves both. These do not change the step.
    for unused in ("out", "epochs", "keep", "save_every", "reward", "profile", "allow_changed_code"):
        del flags[unused]
    flags = {name: value for name, value in flags.items() if not name.startswith("validat")}
    with _native_output_to_stderr():
        chips = target.devices(slices)
        from jaxmodels.checkpoint.read.opening import open_without_weights
        from jaxmodels.training.ingredients import Ingredients
        from jaxmodels.training.planning.plan import plan_run
        from jaxmodels.training.run_data import DataRequest

        checkpoint = open_without_weights(
            common.ckpt, common.config, common.tokenizer, common.adapter, blank=flags["from_scratch"]
        )
        media = {"image": images, "audio": clips}
        settings = _given(common, flags)
        if data and "scored" not in settings:
            settings["scored"] = DataRequest(data, options)
        ingredients = Ingredients.from_settings(
            settings, lambda name: open_without_weights(name, None, None, blank=False)
        )
        found = plan_run(
            checkpoint, target, chips, common.mesh, common.pmap, media, exact=exact, ingredients=ingredients, **settings
        )
    rows = [
        ("needs", f"{found.bytes_per_chip / 1e9:.2f} GB a chip, of the {found.chip_bytes / 1e9:.2f} that JAX can use"),
        ("weights and optimiser", f"{found.resident_bytes / 1e9:.2f} GB of that"),
        ("fits", "yes" if found.fits else "no: try more chips, --lora-rank, --quant int8 or int4, or --accumulate"),
        ("remat", str(found.remat)),
    ]
    if estimate := found.estimate:
        rows += [
            ("a step", f"{1e3 * estimate.seconds:.3g} ms at best, estimated, at {found.utilisation:.0%} utilisation"),
            ("by part", _milliseconds(estimate.by_part)),
            ("by cause", _milliseconds(estimate.by_bound)),
        ]
    elif not exact and abs(found.bytes_per_chip / found.chip_bytes - 1) < _CLOSE_CALL:
        log.warning("This is a close call, and a run's figure differs a little. Add --exact to be sure.")
    common.report(dataclasses.asdict(found), format_columns(rows, left=2))


@click.command()
@common_flags(
    dtype="The dtype to write.  [default: the base's, and float32 for weights that were trained in full]",
    unused=DEVICE_FLAGS,
)
@click.option(
    "--to", type=click.Choice(["safetensors", "peft", "gguf"]), required=True, help="peft is the adapter alone."
)
@click.option("--out", type=PATH, required=True, help="A new folder, or for GGUF without towers the name of one file.")
@click.option(
    "--type",
    "gguf_type",
    type=click.Choice(EXPORT_TYPES, case_sensitive=False),
    help="For GGUF, in place of --dtype. For one such as Q4_K_M, export f16 and run llama-quantize.",
)
def export(common: Common, to: str, out: Path, gguf_type: str | None) -> None:
    """Write a fine-tuned model for transformers, PEFT or llama.cpp."""
    from jaxmodels.checkpoint.write.dispatch import export_as

    written = export_as(common.open, to, out, common.compute_dtype if common.dtype else None, gguf_type, common.quant)
    result = {"out": str(out), "format": to, "tensors": written.tensors, **written.model.steps}
    of_step = f", from step {written.model.step_in_words}" if written.model.steps else ""
    common.report(result, f"Wrote {written.tensors} tensors to {out}{of_step}")
