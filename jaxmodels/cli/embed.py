from pathlib import Path

import click

from jaxmodels.cli.common import PATH, Common, check_paths, with_common_flags
from jaxmodels.errors import InputError
from jaxmodels.files import written_whole


@click.command()
@with_common_flags
@click.option("--image", type=PATH, help="A picture.")
@click.option("--audio", type=PATH, help="A clip.")
@click.option("--video", type=PATH, help="A video or an animated GIF.")
@click.option("--out", type=PATH, required=True, help="The .npy file to write.")
def embed(common: Common, out: Path, **inputs: Path | None) -> None:
    """Write the float32 soft tokens [tokens, width] of one input."""
    import numpy as np

    from jaxmodels.inputs.media import TOWER_OF

    given = {kind: path for kind, path in inputs.items() if path}
    if len(given) != 1:
        raise InputError(f"Give exactly one of {', '.join(f'--{kind}' for kind in TOWER_OF)}.")
    check_paths([*given.values()], out)
    features = common.load(common.open(), [TOWER_OF[kind] for kind in given]).embed(**given)
    with written_whole(out) as scratch, scratch.open("wb") as file:
        np.save(file, features)
    common.report({"out": str(out), "shape": features.shape}, f"Wrote {list(features.shape)} to {out}")
