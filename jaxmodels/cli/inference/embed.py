from pathlib import Path

import click

from jaxmodels.cli.common import (
    PATH,
    Common,
    check_paths,
    max_image_tokens_flag,
    overwrite_flag,
    with_common_flags,
)
from jaxmodels.cli.inference.folders import Inputs, batch_size_flag, origin_of, protect_file
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.results import write_result


@click.command()
@with_common_flags
@click.option("--image", type=PATH, help="A picture, or a folder of them.")
@click.option("--audio", type=PATH, help="A clip.")
@click.option("--video", type=PATH, help="A video or an animated GIF.")
@click.option("--text", help="A text, for UniTok.")
@click.option("--out", type=PATH, required=True, help="The .npy file to write, or a folder for a folder.")
@batch_size_flag
@max_image_tokens_flag
@overwrite_flag
def embed(
    common: Common,
    out: Path,
    text: str | None,
    batch_size: int | None,
    max_image_tokens: int | None,
    overwrite: bool,
    **paths: Path | None,
) -> None:
    """Write an input's float32 features: tokens [tokens, width], or UniTok's embedding [width]."""
    given = {kind: path for kind, path in paths.items() if path}
    if len(given) + (text is not None) != 1:
        raise InputError(f"Give exactly one of {', '.join(f'--{kind}' for kind in TOWER_OF)}, --text.")
    if max_image_tokens and "image" not in given:
        raise InputError("--max-image-tokens goes with --image. Leave it out.")
    if text is not None:
        return _embed_text(common, text, out, overwrite)
    ((kind, source),) = given.items()
    if kind != "image":
        check_paths([source])
    inputs = Inputs(source, out)
    if not overwrite:
        inputs.protect((out, ".npy"))
    runner = common.load_for(kind, tower=TOWER_OF[kind], max_image_tokens=max_image_tokens)
    batch = runner.batch_size(batch_size)
    shape = None
    results = inputs.results(
        lambda file: runner.prepare_media(kind, file), lambda media: runner.embed(media, batch), batch
    )
    for file, _, features in results:
        inputs.write(file, out, ".npy", features)
        shape = features.shape
    inputs.report_written(common, out, shape=shape)


def _embed_text(common: Common, text: str, out: Path, overwrite: bool) -> None:
    check_paths([], out)
    if not overwrite:
        protect_file(out)
    runner = common.load_for("text")
    (features,) = runner.embed([runner.prepare_media("text", text)])
    write_result(out, features, origin_of(out))
    common.report({"out": str(out), "shape": features.shape}, f"Wrote {out}")
