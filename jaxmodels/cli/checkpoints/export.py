"""`export`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import DEVICE_FLAGS, PATH, Common, common_flags
from jaxmodels.cli.data import data_flags
from jaxmodels.exporting import FORMATS, GAP_TOKENS
from jaxmodels.formats.gguf import EXPORT_TYPES


@click.command()
@common_flags(
    dtype="The dtype to write.  [default: the base's]",
    unused=DEVICE_FLAGS,
)
@click.option("--to", type=click.Choice(FORMATS), required=True, help="peft and gguf-lora are the adapter alone.")
@click.option("--out", type=PATH, required=True, help="A new folder, or for GGUF without towers the name of one file.")
@click.option(
    "--type",
    "gguf_type",
    type=click.Choice(EXPORT_TYPES, case_sensitive=False),
    help="For GGUF, in place of --dtype. For one such as Q4_K_M, export f16 and run llama-quantize.",
)
@data_flags("Typical inputs, to choose the levels of q4_0 and q4_1, and to measure the gap.", required=False)
@click.option(
    "--gap-tokens",
    type=click.IntRange(min=0),
    default=GAP_TOKENS,
    show_default=True,
    help="On how many tokens to compare a lossy export with its source, or 0 for none.",
)
def export(
    common: Common, to: str, out: Path, gguf_type: str | None, data: tuple[str, ...], gap_tokens: int, **flags: Any
) -> None:
    """Write a fine-tuned model for transformers, PEFT, llama.cpp or Ollama."""
    from jaxmodels.data.sources.options import DataOptions
    from jaxmodels.exporting.export import export

    weights, gap, card, modelfile = export(
        common.open,
        to,
        out,
        dtype=common.compute_dtype if common.dtype else None,
        gguf_type=gguf_type,
        quant=common.quant,
        data=data or None,
        options=DataOptions.of(**flags),
        gap_tokens=gap_tokens,
    )
    result = {
        "out": str(out),
        "format": to,
        "tensors": weights.tensors,
        **weights.model.steps,
        "gap": gap and dataclasses.asdict(gap),
        "card": card and str(card),
        "modelfile": modelfile and str(modelfile),
    }
    of_step = f", from step {weights.model.step_in_words}" if weights.model.steps else ""
    lines = [f"Wrote {weights.tensors} tensors to {out}{of_step}"]
    if beside := [file.name for file in (card, modelfile) if file]:
        lines[0] += f", with {' and '.join(beside)}"
    if gap:
        lines.append(str(gap))
    common.report(result, "\n".join(lines))
