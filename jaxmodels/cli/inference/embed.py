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
from jaxmodels.cli.inference.outputs import ResultWriter, batch_size_flag, open_inputs, origin_of, protect_file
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
    inputs_by_kind = {"text": text, **paths}
    kinds = [kind for kind, source in inputs_by_kind.items() if source is not None]
    if len(kinds) != 1:
        raise InputError(f"Give exactly one of {', '.join(f'--{kind}' for kind in TOWER_OF)}, --text.")
    (kind,) = kinds
    if max_image_tokens and kind != "image":
        raise InputError("--max-image-tokens goes with --image. Leave it out.")
    if text is not None:
        return _embed_text(common, text, out, overwrite)
    (source,) = (path for path in paths.values() if path)
    if kind != "image":
        check_paths([source])
    inputs = open_inputs(source, out)
    writer = ResultWriter(inputs)
    if not overwrite:
        writer.protect((out, ".npy"))
    runner = common.load_for(kind, tower=TOWER_OF[kind], max_image_tokens=max_image_tokens)
    batch = runner.batch_size(batch_size)
    shape = None
    results = inputs.results(
        lambda file: runner.prepare_media(kind, file), lambda media: runner.embed(media, batch), batch
    )
    for file, _, features in results:
        writer.write(file, out, ".npy", features)
        shape = features.shape
    writer.report(common, out, shape=shape)


def _embed_text(common: Common, text: str, out: Path, overwrite: bool) -> None:
    check_paths([], out)
    if not overwrite:
        protect_file(out)
    runner = common.load_for("text")
    (features,) = runner.embed([runner.prepare_media("text", text)])
    write_result(out, features, origin_of(out))
    common.report({"out": str(out), "shape": features.shape}, f"Wrote {out}")
