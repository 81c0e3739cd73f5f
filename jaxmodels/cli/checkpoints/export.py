"""`export`."""

from pathlib import Path

import click

from jaxmodels.cli.common import DEVICE_FLAGS, PATH, Common, common_flags
from jaxmodels.formats.gguf import EXPORT_TYPES


@click.command()
@common_flags(
    dtype="The dtype to write.  [default: the base's]",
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
    from jaxmodels.checkpoint.write.export import export_as

    dtype = common.compute_dtype if common.dtype else None
    written = export_as(common.open, to, out, dtype, gguf_type, common.quant)
    result = {"out": str(out), "format": to, "tensors": written.tensors, **written.model.steps}
    of_step = f", from step {written.model.step_in_words}" if written.model.steps else ""
    common.report(result, f"Wrote {written.tensors} tensors to {out}{of_step}")
