from pathlib import Path

import click

from jaxmodels.cli.common import DEVICE_FLAGS, PATH, Common, common_flags
from jaxmodels.errors import InputError
from jaxmodels.formats import mlx
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES

_DEFAULT_GROUP_SIZE = 64


@click.command()
@common_flags(dtype="The dtype to write.  [default: each tensor's own]", unused=DEVICE_FLAGS)
@click.option(
    "--to", type=click.Choice(["orbax", "safetensors", "gguf", "mlx"]), required=True, help="The format to write."
)
@click.option("--out", type=PATH, required=True, help="A new folder, or for GGUF the name of one file.")
@click.option("--bits", type=click.Choice(mlx.BITS), help="For MLX: quantise the blocks' projections.")
@click.option(
    "--group-size",
    type=click.Choice(mlx.GROUPS),
    help=f"With --bits: values to a scale.  [default: {_DEFAULT_GROUP_SIZE}]",
)
def convert(common: Common, to: str, out: Path, bits: int | None, group_size: int | None) -> None:
    """Write the same model in another format."""
    from jaxmodels.checkpoint.write import convert, save

    if common.quant in QUANTIZED_TYPES:
        raise InputError(f"`convert` changes no weight. Use `jaxmodels quantize` for an {common.quant} checkpoint.")
    if (bits and to != "mlx") or (group_size and not bits):
        raise InputError("--bits goes with --to mlx, and --group-size with --bits.")
    save.require_new_folder(out)
    quantization = mlx.Quantization(bits, group_size or _DEFAULT_GROUP_SIZE) if bits else None
    dtype = common.compute_dtype if common.dtype else None
    tensors = convert.convert(common.open(), to, out, dtype, quantization)
    common.report({"out": str(out), "format": to, "tensors": len(tensors)}, f"Wrote {len(tensors)} tensors to {out}")
