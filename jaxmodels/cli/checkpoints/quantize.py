import dataclasses
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import COUNT, DEVICE_FLAGS, PATH, Common, common_flags, format_columns
from jaxmodels.cli.data import data_flags

_LAYERS_SHOWN = 10


@click.command()
@common_flags(unused=("quant", *DEVICE_FLAGS))
@data_flags("Typical inputs, as for finetune.")
@click.option("--limit", type=COUNT, help="Use only the first rows. A few dozen are enough.")
@click.option("--bits", type=click.Choice([4, 8]), default=8, show_default=True, help="The width of the weights.")
@click.option("--out", type=PATH, required=True, help="A new folder.")
def quantize(common: Common, data: tuple[str, ...], limit: int | None, bits: int, out: Path, **flags: Any) -> None:
    """Write an int8 or 4-bit checkpoint, calibrating the clip ranges that its towers lack."""
    from jaxmodels.data.sources.options import DataOptions
    from jaxmodels.quantization import quantize

    report = quantize.quantize_on(common.open, data, DataOptions.of(**flags), limit, out, common.compute_dtype, bits)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    worst = sorted(report, key=lambda layer: -layer.error)[:_LAYERS_SHOWN]
    cells = [
        (layer.layer, layer.ranges, f"{layer.clipped_input:.2%}", f"{layer.clipped_output:.2%}", f"{layer.error:.2%}")
        for layer in worst
    ]
    text = format_columns([("layer", "ranges", "input clipped", "output clipped", "error added"), *cells], left=2)
    text += f"\nThe {len(worst)} largest errors of {len(report)} layers; {out / quantize.REPORT_FILE} has them all."
    result = {"out": str(out), "bytes": size, "layers": [dataclasses.asdict(layer) for layer in report]}
    common.report(result, f"{text}\nWrote {size / 1e6:,.1f} MB to {out}")
