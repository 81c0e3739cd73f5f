"""The command of Sapiens2's pose, normal, pointmap and matting heads."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import PATH, Common, check_paths, overwrite_flag, with_common_flags
from jaxmodels.cli.inference.outputs import (
    PICTURE_SUFFIXES,
    ResultWriter,
    batch_size_flag,
    open_pictures,
    origin_of,
    picture_flags,
    protect_file,
)
from jaxmodels.errors import InputError
from jaxmodels.inference.input_files import InputFiles
from jaxmodels.inputs.pictures.boxes import require_labelled_size
from jaxmodels.progress import log
from jaxmodels.results import write_result

if TYPE_CHECKING:
    from jaxmodels.heads.base import Subject
    from jaxmodels.heads.person_boxes import PersonBoxes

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
def predict(
    common: Common,
    image: Path | None,
    video: Path | None,
    out: Path | None,
    draw: Path | None,
    keypoints: Path | None,
    ply: Path | None,
    box: tuple[str, ...],
    boxes: Path | None,
    mask: Path | None,
    batch_size: int | None,
    overwrite: bool,
) -> None:
    """Find people's keypoints, surface normals, 3D points or alpha matte, by the model's head."""
    from jaxmodels.heads import HEADS

    outputs = [path for path in (out, draw, keypoints, ply) if path]
    _check_outputs(outputs, [path for path in (mask, boxes) if path])
    # COCO's tools want the results of all pictures in one file.
    coco_file = keypoints if keypoints and keypoints.suffix.lower() == ".json" else None
    keypoints_folder = None if coco_file else keypoints
    check_paths([], coco_file)
    inputs = open_pictures(image, video, out, draw, ply, keypoints_folder)
    person_boxes = _person_boxes(box, boxes, inputs)
    if mask and mask.exists() and mask.is_dir() != inputs.are_many:
        raise InputError(f"--mask {mask} must be a file for one picture, and a folder for a folder or a video.")
    writer = ResultWriter(inputs)
    writer.require_suffix(out, ".npy")
    writer.require_suffix(draw, *PICTURE_SUFFIXES)
    writer.require_suffix(keypoints, ".json")
    writer.require_suffix(ply, ".ply")
    if not overwrite:
        protect_file(coco_file)
        writer.protect((out, ".npy"), (draw, ".png"), (ply, ".ply"), (keypoints_folder, ".json"))

    checkpoint = common.open()
    parts = checkpoint.parts_for("predict")
    _check_flags_suit(checkpoint.task)
    if checkpoint.task == "matting":
        writer.require_suffix(draw, ".png", ".webp")  # JPEG has no alpha.
    task = HEADS[str(checkpoint.task)](checkpoint)
    runner = common.load(checkpoint, parts)
    batch = runner.batch_size(batch_size)

    def read(file: Path) -> "Subject":
        picture = inputs.picture(file)
        people = person_boxes.of(inputs.name(file))
        mask_file = inputs.output_path(file, mask, ".png") if mask else None
        try:
            require_labelled_size(people.size, picture.size)
            subject = task.subject(picture, people.boxes, mask_file)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        if subject.mask is not None and (subject.mask.all() or not subject.mask.any()):
            how_much = "without" if subject.mask.any() else "all"
            log.warning("The mask of %s is %s background, which is class 0.", file, how_much)
        return subject

    coco_results = []
    reported: dict[str, dict[str, Any]] = {}  # By the JSON's key, and then by the picture's name.
    for file, _, prediction in inputs.results(read, lambda subjects: task.predict(runner, subjects, batch), batch):
        name = inputs.name(file)
        # Without boxes there is one person, who needs no axis of people.
        is_one_person = prediction.keypoints is not None and not (box or boxes)
        people_index = 0 if is_one_person else slice(None)
        if out:
            writer.write(file, out, ".npy", prediction.raw[people_index])
        if draw:
            writer.write(file, draw, ".png", prediction.draw())
        if coco_file:
            coco_results += person_boxes.with_ids(name, prediction.coco())
        if keypoints_folder:
            results = person_boxes.with_ids(name, prediction.coco())
            writer.write(file, keypoints_folder, ".json", json.dumps(results).encode())
        if ply:
            writer.write(file, ply, ".ply", prediction.ply())
        if prediction.keypoints is not None and common.as_json:
            reported.setdefault("keypoints", {})[name] = prediction.keypoints[people_index].tolist()
        if prediction.scale is not None:
            reported.setdefault("scale", {})[name] = prediction.scale
    if coco_file:
        write_result(coco_file, json.dumps(coco_results).encode(), origin_of(coco_file))

    report: dict[str, Any] = {"task": checkpoint.task}
    for key, by_name in reported.items():
        report[key] = by_name if inputs.are_many else by_name[inputs.name(inputs.files[0])]
    if checkpoint.task == "pose":
        report["names"] = task.config.classes
    writer.report(common, *outputs, **report)


def _check_outputs(outputs: list[Path], input_paths: list[Path]) -> None:
    if not outputs:
        raise InputError("Say what to write, with --out or --draw, or --keypoints for pose or --ply for a pointmap.")
    if lost := {path.resolve() for path in outputs} & {path.resolve() for path in input_paths}:
        raise InputError(f"{lost.pop()} is also an input, and would be lost. Write to another place.")


def _check_flags_suit(head: str | None) -> None:
    flags = click.get_current_context().params
    for flag, heads in _HEADS_OF.items():
        if flags[flag] and head not in heads:
            raise InputError(f"--{flag} is for a {' or '.join(heads)} model, not for {head}. Leave it out.")


def _person_boxes(box_flags: tuple[str, ...], file: Path | None, inputs: InputFiles) -> "PersonBoxes":
    """Takes --box and --boxes."""
    from jaxmodels.heads.person_boxes import People, PersonBoxes

    if file is None:
        boxes = [box.split(",") for box in box_flags]
        return PersonBoxes(People(boxes or None))
    if box_flags:
        raise InputError("Give --box or --boxes, not both.")
    if not file.exists() and file.name.count(",") == 3:
        raise InputError(f"--boxes names a file. For the box itself, give --box {file}.")
    check_paths([file])
    return PersonBoxes.read(file, [inputs.name(picture) for picture in inputs.files])
