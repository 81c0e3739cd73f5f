"""The command of Sapiens2's pose, normal, pointmap and matting heads."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import PATH, Common, check_paths, overwrite_flag, with_common_flags
from jaxmodels.cli.inference.boxes import Boxes
from jaxmodels.cli.inference.folders import (
    PICTURE_SUFFIXES,
    batch_size_flag,
    origin_of,
    picture_flags,
    picture_inputs,
    protect_file,
)
from jaxmodels.errors import InputError
from jaxmodels.inputs.pictures.boxes import require_labelled_size
from jaxmodels.progress import log
from jaxmodels.results import write_result

if TYPE_CHECKING:
    from jaxmodels.heads.base import Subject

# The flags that only some heads can serve.
_HEADS_OF = {
    "box": ["pose"],
    "boxes": ["pose"],
    "keypoints": ["pose"],
    "ply": ["pointmap"],
    "mask": ["normal", "pointmap"],
}


@click.command()
@with_common_flags
@picture_flags
@click.option("--out", type=PATH, help="The .npy file for the head's raw output, or a folder for a folder or a video.")
@click.option("--draw", type=PATH, help="Write skeletons on the picture, a normal map, a depth picture or a cut-out.")
@click.option(
    "--keypoints", type=PATH, help="Pose: a .json file for all the COCO results, or a folder for one a picture."
)
@click.option("--ply", type=PATH, help="Pointmap: write the coloured points, in metres.")
@click.option(
    "--box", metavar="X,Y,W,H", multiple=True, help="Pose: one for each person.  [default: the whole picture]"
)
@click.option("--boxes", type=PATH, help="Pose: a JSON file of boxes, or of each picture's or frame's, or a COCO file.")
@click.option("--mask", type=PATH, help="Normal, pointmap: what `segment` wrote, to leave out the background.")
@batch_size_flag
@overwrite_flag
def predict(common: Common, image: Path | None, video: Path | None, batch_size: int | None, **flags: Any) -> None:
    """Find people's keypoints, surface normals, 3D points or alpha matte, by the model's head."""
    out, draw, keypoints, ply, mask = (flags[name] for name in ("out", "draw", "keypoints", "ply", "mask"))
    if not (written := [each for each in (out, draw, keypoints, ply) if each]):
        raise InputError("Say what to write, with --out or --draw, or --keypoints for pose or --ply for a pointmap.")
    if lost := {each.resolve() for each in written} & {each.resolve() for each in (mask, flags["boxes"]) if each}:
        raise InputError(f"{lost.pop()} is also an input, and would be lost. Write to another place.")
    # COCO's tools want the results of all pictures in one file.
    gathered = keypoints if keypoints and keypoints.suffix.lower() == ".json" else None
    check_paths([], gathered)
    inputs = picture_inputs(image, video, out, draw, ply, None if gathered else keypoints)
    boxes = Boxes(flags["box"], flags["boxes"], [inputs.name(file) for file in inputs.files])
    people = []
    if mask and mask.exists() and mask.is_dir() != inputs.are_many:
        raise InputError(f"--mask {mask} must be a file for one picture, and a folder for a folder or a video.")
    for path, suffixes in ((out, [".npy"]), (draw, PICTURE_SUFFIXES), (keypoints, [".json"]), (ply, [".ply"])):
        inputs.require_suffix(path, *suffixes)
    if not flags["overwrite"]:
        protect_file(gathered)
        inputs.protect((out, ".npy"), (draw, ".png"), (ply, ".ply"), (None if gathered else keypoints, ".json"))
    checkpoint = common.open()
    parts = checkpoint.parts_for("predict")
    for flag, heads in _HEADS_OF.items():
        if flags[flag] and checkpoint.task not in heads:
            raise InputError(f"--{flag} is for a {' or '.join(heads)} model, not for {checkpoint.task}. Leave it out.")
    if checkpoint.task == "matting":
        inputs.require_suffix(draw, ".png", ".webp")  # JPEG has no alpha.

    from jaxmodels.heads import HEADS

    task = HEADS[str(checkpoint.task)](checkpoint)
    runner = common.load(checkpoint, parts)
    batch = runner.batch_size(batch_size)
    found = dict[str, dict[str, Any]]()

    def read(file: Path) -> "Subject":
        picture = inputs.picture(file)
        given = boxes.of(inputs.name(file))
        try:
            require_labelled_size(given.size, picture.size)
            subject = task.subject(picture, given.boxes, mask and inputs.place(file, mask, ".png"))
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        if subject.mask is not None and (subject.mask.all() or not subject.mask.any()):
            log.warning(
                "The mask of %s is %s background, which is class 0.", file, "without" if subject.mask.any() else "all"
            )
        return subject

    for file, _, result in inputs.results(read, lambda subjects: task.predict(runner, subjects, batch), batch):
        # Without boxes there is one person, who needs no axis of people.
        only = 0 if result.keypoints is not None and not (flags["box"] or flags["boxes"]) else slice(None)
        if out:
            inputs.write(file, out, ".npy", result.raw[only])
        if draw:
            inputs.write(file, draw, ".png", result.draw())
        if gathered:
            people += boxes.with_ids(inputs.name(file), result.coco())
        elif keypoints:
            inputs.write(
                file, keypoints, ".json", json.dumps(boxes.with_ids(inputs.name(file), result.coco())).encode()
            )
        if ply:
            inputs.write(file, ply, ".ply", result.ply())
        if result.keypoints is not None and common.as_json:
            found.setdefault("keypoints", {})[inputs.name(file)] = result.keypoints[only].tolist()
        if result.scale is not None:
            found.setdefault("scale", {})[inputs.name(file)] = result.scale
    if gathered:
        write_result(gathered, json.dumps(people).encode(), origin_of(gathered))
    report = found if inputs.are_many else {key: each.popitem()[1] for key, each in found.items()}
    names = {"names": task.config.classes} if checkpoint.task == "pose" else {}
    inputs.report_written(common, *written, task=checkpoint.task, **report, **names)
