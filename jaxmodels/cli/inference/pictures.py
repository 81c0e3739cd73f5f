"""The commands of Sapiens2 and UniTok. Each takes one file or a folder."""

import functools
from pathlib import Path

import click
import numpy as np
from PIL import Image

from jaxmodels import drawing
from jaxmodels.cli.common import PATH, Common, format_columns, overwrite_flag, with_common_flags
from jaxmodels.cli.inference.outputs import (
    PICTURE_SUFFIXES,
    ResultWriter,
    batch_size_flag,
    open_inputs,
    open_pictures,
    picture_flags,
    report_files,
)
from jaxmodels.errors import InputError
from jaxmodels.files import files_in
from jaxmodels.inputs.media import LABEL_TEMPLATE, Media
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
    from jaxmodels.heads.segmentation import class_names

    inputs = open_pictures(image, video, out, overlay, logits)
    writer = ResultWriter(inputs)
    writer.require_suffix(out, ".png")
    writer.require_suffix(overlay, *PICTURE_SUFFIXES)
    if not overwrite:
        writer.protect((out, ".png"), (overlay, ".png"), (logits, ".npy"))
    runner = common.load_for("segment")
    classes = class_names(runner)
    batch = runner.batch_size(batch_size)

    def compute(pictures: list[Image.Image]) -> list[np.ndarray]:
        return runner.segmentation_logits([runner.prepare_media("image", picture) for picture in pictures], batch)

    for file, picture, picture_logits in inputs.results(inputs.picture, compute, batch):
        mask = mask_from_logits(picture_logits, picture.size)
        writer.write(file, out, ".png", Image.fromarray(mask))
        if overlay:
            writer.write(file, overlay, ".png", drawing.overlay(picture, mask, classes))
        if logits:
            writer.write(file, logits, ".npy", picture_logits)
    writer.report(common, out, overlay, logits, classes=classes)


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
    inputs = open_inputs(image, out, reconstruction)
    writer = ResultWriter(inputs)
    writer.require_suffix(reconstruction, *PICTURE_SUFFIXES)
    if not overwrite:
        writer.protect((out, ".npy"), (reconstruction, ".png"))
    uses = ("encode", "decode") if reconstruction else ("encode",)
    runner = common.load_for(*uses)
    batch = runner.batch_size(batch_size)

    def compute(media: list[Media]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        codes = runner.encode(media, batch)
        rebuilt = runner.reconstruct(codes, batch) if reconstruction else [None] * len(codes)
        return list(zip(codes, rebuilt, strict=True))

    read = functools.partial(runner.prepare_media, "image")
    for file, medium, (codes, rebuilt) in inputs.results(read, compute, batch):
        writer.write(file, out, ".npy", codes)
        if reconstruction and rebuilt is not None:
            writer.write(file, reconstruction, ".png", drawing.side_by_side(medium.arrays[0][0], rebuilt))
    writer.report(common, out, reconstruction)


@click.command()
@with_common_flags
@click.option("--codes", type=PATH, required=True, help="A .npy file from `encode`, or a folder of them.")
@click.option("--out", type=PATH, required=True, help="A picture, a .npy of floats in -1..1, or a folder for a folder.")
@batch_size_flag
@overwrite_flag
def decode(common: Common, codes: Path, out: Path, batch_size: int | None, overwrite: bool) -> None:
    """Turn codes back into a picture."""
    from jaxmodels.inference.unitok import checked_codes

    inputs = open_inputs(codes, out, list_files=lambda folder: files_in(folder, [".npy"], ".npy files"))
    writer = ResultWriter(inputs)
    writer.require_suffix(out, *PICTURE_SUFFIXES, ".npy")
    if not overwrite:
        writer.protect((out, ".png"))
    runner = common.load_for("decode")
    batch = runner.batch_size(batch_size)
    as_array = out.suffix.lower() == ".npy" and not codes.is_dir()

    def read(file: Path) -> np.ndarray:
        try:
            return checked_codes(runner, np.lib.format.open_memmap(file, "r"))
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except (OSError, ValueError, EOFError, SyntaxError) as error:
            raise InputError(f"{file} is not a whole .npy array ({error}). Give what `encode` wrote.") from error

    for file, _, picture in inputs.results(read, lambda codes: runner.reconstruct(codes, batch), batch):
        writer.write(file, out, ".png", picture if as_array else drawing.side_by_side(picture))
    writer.report(common, out)


@click.command()
@with_common_flags
@_image_flag
@click.option("--labels", metavar="NAMES", required=True, help="Such as cat,dog,car.")
@click.option("--template", default=LABEL_TEMPLATE, show_default=True, help="The text that a label is put in.")
@batch_size_flag
def classify(common: Common, image: Path, labels: str, template: str, batch_size: int | None) -> None:
    """Say which of some labels suits a picture best."""
    from jaxmodels.inference.unitok import ZeroShotClassifier

    inputs = open_inputs(image)
    names = split_names(labels)
    runner = common.load_for("classify")
    batch = runner.batch_size(batch_size)
    classifier = ZeroShotClassifier(runner, names, template)
    read = functools.partial(runner.prepare_media, "image")
    results = inputs.results(read, lambda media: runner.embed(media, batch), batch)
    ranked = {str(file): classifier.probabilities(embedding) for file, _, embedding in results}
    labels_shown = 1 if image.is_dir() else len(names)
    rows = [("picture", "label", "probability")]
    for file, probabilities in ranked.items():
        for label in list(probabilities)[:labels_shown]:
            rows.append((file, label, f"{probabilities[label]:.1%}"))
    report_files(common, inputs, {"probabilities": ranked}, format_columns(rows, left=2))
