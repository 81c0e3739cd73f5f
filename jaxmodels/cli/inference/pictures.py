"""The commands of Sapiens2 and UniTok. Each takes one file or a folder."""

import functools
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from jaxmodels import drawing
from jaxmodels.cli.common import PATH, Common, format_columns, overwrite_flag, with_common_flags
from jaxmodels.cli.inference.folders import PICTURE_SUFFIXES, Inputs, batch_size_flag, picture_flags, picture_inputs
from jaxmodels.errors import InputError
from jaxmodels.files import files_in
from jaxmodels.inputs.media import LABEL_TEMPLATE
from jaxmodels.inputs.pictures.masks import mask_from_logits
from jaxmodels.settings import split_names

_image_flag = click.option("--image", type=PATH, required=True, help="A picture, or a folder of them.")


@click.command()
@with_common_flags
@picture_flags
@click.option("--out", type=PATH, required=True, help="The PNG of class numbers, or a folder for a folder or a video.")
@click.option("--overlay", type=PATH, help="Also write the picture with its classes in colour, and a legend.")
@click.option("--logits", type=PATH, help="Also write the float32 logits [height, width, classes] as .npy.")
@batch_size_flag
@overwrite_flag
def segment(
    common: Common,
    image: Path | None,
    video: Path | None,
    out: Path,
    overlay: Path | None,
    logits: Path | None,
    batch_size: int | None,
    overwrite: bool,
) -> None:
    """Give each pixel its class, such as a body part."""
    inputs = picture_inputs(image, video, out, overlay, logits)
    inputs.require_suffix(out, ".png")
    inputs.require_suffix(overlay, *PICTURE_SUFFIXES)
    if not overwrite:
        inputs.protect((out, ".png"), (overlay, ".png"), (logits, ".npy"))
    runner = common.load_for("segment")
    batch = runner.batch_size(batch_size)

    def compute(pictures: list[Image.Image]) -> list[np.ndarray]:
        return runner.segmentation_logits([runner.prepare_media("image", picture) for picture in pictures], batch)

    for file, picture, scores in inputs.results(inputs.picture, compute, batch):
        mask = mask_from_logits(scores, picture.size)
        inputs.write(file, out, ".png", Image.fromarray(mask))
        if overlay:
            inputs.write(file, overlay, ".png", drawing.overlay(picture, mask, runner.classes))
        if logits:
            inputs.write(file, logits, ".npy", scores)
    inputs.report_written(common, out, overlay, logits, classes=runner.classes)


@click.command()
@with_common_flags
@_image_flag
@click.option("--out", type=PATH, required=True, help="The .npy file to write, or a folder for a folder.")
@click.option("--reconstruction", type=PATH, help="Also write the picture beside what its codes decode to.")
@batch_size_flag
@overwrite_flag
def encode(
    common: Common, image: Path, out: Path, reconstruction: Path | None, batch_size: int | None, overwrite: bool
) -> None:
    """Turn a picture into codes [codebooks, tokens]."""
    inputs = Inputs(image, out, reconstruction)
    inputs.require_suffix(reconstruction, *PICTURE_SUFFIXES)
    if not overwrite:
        inputs.protect((out, ".npy"), (reconstruction, ".png"))
    uses = ("encode", "decode") if reconstruction else ("encode",)
    runner = common.load_for(*uses)
    batch = runner.batch_size(batch_size)

    def compute(media: list[Any]) -> list[tuple[np.ndarray, Any]]:
        codes = runner.encode(media, batch)
        return list(zip(codes, runner.reconstruct(codes, batch) if reconstruction else codes, strict=True))

    for file, seen, (codes, rebuilt) in inputs.results(
        functools.partial(runner.prepare_media, "image"), compute, batch
    ):
        inputs.write(file, out, ".npy", codes)
        if reconstruction:
            inputs.write(file, reconstruction, ".png", drawing.side_by_side(seen.arrays[0][0], rebuilt))
    inputs.report_written(common, out, reconstruction)


@click.command()
@with_common_flags
@click.option("--codes", type=PATH, required=True, help="A .npy file from `encode`, or a folder of them.")
@click.option("--out", type=PATH, required=True, help="A picture, a .npy of floats in -1..1, or a folder for a folder.")
@batch_size_flag
@overwrite_flag
def decode(common: Common, codes: Path, out: Path, batch_size: int | None, overwrite: bool) -> None:
    """Turn codes back into a picture."""
    inputs = Inputs(codes, out, files_in=lambda folder: files_in(folder, [".npy"], ".npy files"))
    inputs.require_suffix(out, *PICTURE_SUFFIXES, ".npy")
    if not overwrite:
        inputs.protect((out, ".png"))
    runner = common.load_for("decode")
    batch = runner.batch_size(batch_size)
    as_array = out.suffix.lower() == ".npy" and not codes.is_dir()

    def read(file: Path) -> np.ndarray:
        try:
            return runner.checked_codes(np.lib.format.open_memmap(file, "r"))
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except (OSError, ValueError, EOFError, SyntaxError) as error:
            raise InputError(f"{file} is not a whole .npy array ({error}). Give what `encode` wrote.") from error

    for file, _, picture in inputs.results(read, lambda codes: runner.reconstruct(codes, batch), batch):
        inputs.write(file, out, ".png", picture if as_array else drawing.side_by_side(picture))
    inputs.report_written(common, out)


@click.command()
@with_common_flags
@_image_flag
@click.option("--labels", metavar="NAMES", required=True, help="Such as cat,dog,car.")
@click.option("--template", default=LABEL_TEMPLATE, show_default=True, help="The text that a label is put in.")
@batch_size_flag
def classify(common: Common, image: Path, labels: str, template: str, batch_size: int | None) -> None:
    """Say which of some labels suits a picture best."""
    inputs = Inputs(image)
    names = split_names(labels)
    runner = common.load_for("classify")
    batch = runner.batch_size(batch_size)
    texts = runner.embed_labels(names, template)
    results = inputs.results(
        functools.partial(runner.prepare_media, "image"), lambda some: runner.embed(some, batch), batch
    )
    ranked = {str(file): runner.rank_labels(embedding, names, texts) for file, _, embedding in results}
    shown = 1 if image.is_dir() else len(names)
    rows = [(file, label, f"{each[label]:.1%}") for file, each in ranked.items() for label in list(each)[:shown]]
    inputs.report(
        common, {"probabilities": ranked}, format_columns([("picture", "label", "probability"), *rows], left=2)
    )
