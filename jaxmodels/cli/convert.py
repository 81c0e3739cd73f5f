from pathlib import Path

import click

from jaxmodels.cli.common import PATH, Common, with_common_flags


@click.command()
@with_common_flags
@click.option("--to", type=click.Choice(["orbax", "safetensors"]), required=True, help="The format to write.")
@click.option("--out", type=PATH, required=True, help="A new folder.")
def convert(common: Common, to: str, out: Path) -> None:
    """Write the same model in another format. Tensors keep their dtypes unless --dtype is given."""
    from jaxmodels.errors import InputError
    from jaxmodels.weights import save

    if common.quant == "int8":
        raise InputError("`convert` changes no weight. Use `jaxmodels quantize` for an int8 checkpoint.")
    save.require_new_folder(out)
    tensors = save.convert(common.open(), to, out, common.compute_dtype if common.dtype else None)
    common.report({"out": str(out), "format": to, "tensors": len(tensors)}, f"Wrote {len(tensors)} tensors to {out}")
