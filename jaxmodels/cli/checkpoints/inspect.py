import click

from jaxmodels.cli.common import DEVICE_FLAGS, Common, common_flags, format_columns
from jaxmodels.errors import first_few


@click.command()
@common_flags(unused=("dtype", "quant", *DEVICE_FLAGS))
def inspect(common: Common) -> None:
    """Say what a checkpoint holds, from its headers alone."""
    checkpoint = common.open(weights=False)
    parameters = checkpoint.parameters
    faults = {
        "missing": checkpoint.missing,
        "unexpected": checkpoint.unexpected,
        "misshapen": [link.name for link in checkpoint.misshapen],
    }
    result = {
        "family": checkpoint.family.name,
        "format": checkpoint.stored.format,
        "parts": checkpoint.parts,
        "tensors": len(checkpoint.stored.tensors),
        "parameters": parameters,
    }
    shown = result | {"parts": ", ".join(checkpoint.parts), "parameters": f"{parameters:,}"}
    shown |= {fault: first_few(names) or "none" for fault, names in faults.items()}
    if checkpoint.steps:
        shown["step"] = checkpoint.step_in_words
    rows = [(key, str(value)) for key, value in shown.items()]
    common.report(result | faults | checkpoint.steps, format_columns(rows, left=2))
