"""`plan`, which takes every flag of `finetune`, so that one command line serves both."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import COUNT, Common, format_columns, native_output_to_stderr, with_common_flags
from jaxmodels.cli.data import data_flags
from jaxmodels.cli.training.flags import TrainingCommand, given_keywords, setting_flags
from jaxmodels.errors import InputError
from jaxmodels.progress import log
from jaxmodels.training.config.training import NEED_VALIDATION, TrainingConfig

if TYPE_CHECKING:
    from jaxmodels.training.planning.plan import Plan

_CLOSE_CALL = 0.1
_CURES = "try more chips, --accumulate, a shorter --sequence-length, or LoRA on --quant int8 or int4"
_LEAST_GIGABYTES = 1
_MOST_GIGABYTES = 1000
# These do not change the step, and may name files that only the TPU's hosts can read.
_IGNORED = ("epochs", "reward", "validation_data", "validation_split", *NEED_VALIDATION)


@click.command(cls=TrainingCommand)
@with_common_flags
@click.option("--topology", required=True, help="Such as v5e-1, v6e-256, v4-32, v5p-128, h100-8, a100-1, l4-1 or t4-1.")
@click.option("--slices", type=COUNT, default=1, show_default=True, help="How many such slices work together.")
@click.option("--memory", type=float, metavar="GB", help="That JAX may use of a chip.  [default: the topology's]")
@click.option("--images", type=click.IntRange(min=0), default=1, show_default=True, help="In each sequence.")
@click.option("--clips", type=click.IntRange(min=0), default=1, show_default=True, help="Of 30 s, in each sequence.")
@click.option("--scored", type=float, metavar="SHARE", help="Of the tokens, the targets.  [default: --data's, or 1]")
@click.option("--exact", is_flag=True, help="For a TPU: optimise as fully as `finetune` does, which takes far longer.")
@click.option("--steps", type=COUNT, default=1000, hidden=True)
@data_flags("Rows to take the share of targets from.", required=False)
@click.option("--out", hidden=True)
@setting_flags(without=("resume", "steps", "images", "clips"))
def plan(
    common: Common,
    topology: str,
    slices: int,
    memory: float | None,
    images: int,
    clips: int,
    scored: float | None,
    exact: bool,
    **flags: Any,
) -> None:
    """Compile the step of `finetune` for TPUs or GPUs, with no chip and no weights, and say whether it fits.

    For GPUs, also estimate the step's time and where it goes.
    """
    from jaxmodels.training.planning.gpu_node import GpuNode
    from jaxmodels.training.planning.topology import Topology

    target = GpuNode.parse(topology) or Topology.parse(topology)
    if memory is not None and not _LEAST_GIGABYTES <= memory <= _MOST_GIGABYTES:
        raise InputError(f"--memory is {memory:g}. Give {_LEAST_GIGABYTES} to {_MOST_GIGABYTES} GB, such as 6.")
    config = TrainingConfig.of(**given_keywords(common, flags) | {"steps": flags["steps"]} | dict.fromkeys(_IGNORED))
    with native_output_to_stderr():
        chips = target.devices(slices)  # This sets up JAX, so it comes before the imports.
        from jaxmodels.checkpoint.read.opening import open_without_weights
        from jaxmodels.training.planning.plan import plan_run

        checkpoint = open_without_weights(
            common.ckpt, common.config, common.tokenizer, common.adapter, blank=config.weights.from_scratch
        )
        media = {"image": images, "audio": clips}
        chip_bytes = round(memory * 1e9) if memory else None
        result = plan_run(checkpoint, config, target, chips, media, scored=scored, exact=exact, memory=chip_bytes)
    is_close_call = abs(result.bytes_per_chip / result.chip_bytes - 1) < _CLOSE_CALL
    if is_close_call and not (result.estimate or exact):
        log.warning("This is a close call, and a run's figure differs a little. Add --exact to be sure.")
    common.report(dataclasses.asdict(result), _as_text(result))


def _as_text(result: "Plan") -> str:
    rows = [
        (
            "needs",
            f"{result.bytes_per_chip / 1e9:.2f} GB a chip, of the {result.chip_bytes / 1e9:.2f} that JAX can use",
        ),
        ("weights and optimiser", f"{result.resident_bytes / 1e9:.2f} GB of that"),
        ("fits", "yes" if result.fits else f"no: {_CURES}"),
        ("remat", str(result.remat)),
    ]
    if result.block_tokens:
        rows.append(("blocks", f"of {result.block_tokens} tokens"))
    if result.host_bytes:
        rows.append(("layers' inputs", f"{result.host_bytes / 1e9:.2f} GB a chip, in the host's memory"))
    if result.left_out:
        rows.append(("not on the chip", ", ".join(result.left_out)))
    if estimate := result.estimate:
        rows += [
            ("a step", f"{_duration(estimate.seconds)} at best, estimated, at {result.utilisation:.0%} utilisation"),
            ("by part", _durations(estimate.by_part)),
            ("by cause", _durations(estimate.by_bound)),
        ]
    return format_columns(rows, left=2)


def _durations(seconds_by_name: dict[str, float]) -> str:
    return ", ".join(f"{name} {_duration(seconds)}" for name, seconds in seconds_by_name.items())


def _duration(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.999 else f"{seconds:.2f} s"
