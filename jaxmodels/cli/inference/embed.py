import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import (
    PATH,
    Common,
    check_paths,
    max_image_tokens_flag,
    overwrite_flag,
    with_common_flags,
)
from jaxmodels.cli.inference.outputs import (
    VIDEO_SUFFIXES,
    ResultWriter,
    batch_size_flag,
    open_inputs,
    origin_of,
    protect_file,
)
from jaxmodels.errors import InputError
from jaxmodels.files import files_in, read_lines
from jaxmodels.inference.pooling import POOLS, Pool, pooled
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.pictures.image import picture_files
from jaxmodels.progress import log
from jaxmodels.results import write_result

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")
_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
_FILES_IN_FOLDER: dict[str, Callable[[Path], list[Path]]] = {
    "image": picture_files,
    "audio": functools.partial(files_in, suffixes=_AUDIO_SUFFIXES, what="clips"),
    "video": functools.partial(files_in, suffixes=(*VIDEO_SUFFIXES, ".gif"), what="videos"),
}


@click.command()
@with_common_flags
@click.option("--image", type=PATH, help="A picture, or a folder of them.")
@click.option("--audio", type=PATH, help="A clip, or a folder of them.")
@click.option("--video", type=PATH, help="A video or an animated GIF, or a folder of them.")
@click.option("--text", help="A text, for a language model or UniTok.")
@click.option("--texts", type=PATH, help="A file with a text on each line, which gives one array [lines, width].")
@click.option("--pool", type=click.Choice(POOLS), help="Make one vector of the tokens: their mean, or the last.")
@click.option("--out", type=PATH, required=True, help="The .npy file to write, or a folder for a folder.")
@batch_size_flag
@max_image_tokens_flag
@overwrite_flag
def embed(
    common: Common,
    out: Path,
    pool: Pool | None,
    batch_size: int | None,
    max_image_tokens: int | None,
    overwrite: bool,
    **sources: Any,
) -> None:
    """Write an input's float32 features: tokens [tokens, width], or a pooled or UniTok's embedding [width]."""
    kinds = [kind for kind, source in sources.items() if source is not None]
    if len(kinds) != 1:
        raise InputError(f"Give exactly one of {', '.join(f'--{kind}' for kind in TOWER_OF)}, --text, --texts.")
    (kind,) = kinds
    source = sources[kind]
    if max_image_tokens and kind != "image":
        raise InputError("--max-image-tokens goes with --image. Leave it out.")
    if kind not in TOWER_OF:
        return _embed_text(common, source, out, pool, batch_size, overwrite)
    inputs = open_inputs(source, out, list_files=_FILES_IN_FOLDER[kind])
    writer = ResultWriter(inputs)
    if not overwrite:
        writer.protect((out, ".npy"))
    runner = common.load_for(kind, tower=TOWER_OF[kind], max_image_tokens=max_image_tokens)
    batch = runner.batch_size(batch_size)
    files_at_once = 1 if kind == "video" else batch  # A video's own frames fill the batches.
    shape = None
    results = inputs.results(
        lambda file: runner.prepare_media(kind, file), lambda media: runner.embed(media, batch), files_at_once
    )
    for file, _, tokens in results:
        features = pooled(tokens, pool)
        writer.write(file, out, ".npy", features)
        shape = features.shape
    writer.report(common, out, shape=shape)


def _embed_text(
    common: Common, source: str | Path, out: Path, pool: Pool | None, batch_size: int | None, overwrite: bool
) -> None:
    """Takes a text, or a file of them."""
    file = source if isinstance(source, Path) else None
    check_paths([file], out)
    if not overwrite:
        protect_file(out)
    if not file and os.path.isfile(source):  # noqa: PTH113  # `Path` raises an error for a text that is too long.
        log.warning("--text takes %s itself as the text. For that file's lines, give --texts.", source)
    texts = _texts_in(file) if file else source
    checkpoint = common.open()
    parts = checkpoint.parts_for("text")
    if file and checkpoint.family.generates and not pool:
        raise InputError("The texts differ in length, so their tokens make no one array. Add --pool mean or last.")

    from jaxmodels.inference.embedding import embed_all  # These import JAX.
    from jaxmodels.inference.preprocessing import Sources

    sources = Sources.chosen_from(text=texts)._replace(file=file)
    features = embed_all(common.load(checkpoint, parts), sources, pool, batch_size)
    write_result(out, features, origin_of(out))
    common.report({"out": str(out), "shape": features.shape}, f"Wrote {out}")


def _texts_in(file: Path) -> list[str]:
    """Skips no line before the last text, so that the rows of the result have the lines' numbers."""
    if file.suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"{file} has rows, and --texts takes each line as it is. Save the texts alone, as a .txt.")
    texts = [line.rstrip("\r\n") for line in read_lines(file)]
    while texts and not texts[-1].strip():
        texts.pop()
    if not texts:
        raise InputError(f"{file} is empty. Give a text on each line.")
    if empty := [number for number, text in enumerate(texts, 1) if not text.strip()]:
        raise InputError(f"{file}, line {empty[0]}: there is no text. Remove the line.")
    return texts
