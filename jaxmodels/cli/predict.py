"""The command of Sapiens2's pose, normal, pointmap and matting heads."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import PATH, Common, check_paths, with_common_flags
from jaxmodels.cli.folders import PICTURE_SUFFIXES, batch_size_flag, picture_flags, picture_inputs
from jaxmodels.data import coco
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json, read_text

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


class _Boxes:
    """The boxes of each picture, from --box or --boxes, and the id that a COCO file gives it."""

    def __init__(self, box: tuple[str, ...], file: Path | None) -> None:
        if box and file:
            raise InputError("Give --box or --boxes, not both.")
        check_paths([file])
        self._file, self.ids = file, dict[str, Any]()
        self.given = parse_json(read_text(file), file) if file else [each.split(",") for each in box] or None
        if coco.is_coco(content := self.given):
            images = coco.entries(content, "images", str(file))
            self.ids = {each.text("file_name"): each.values.get("id") for each in images}
            self.given = {name: [] for name in self.ids}
            for each in coco.annotations(content, str(file)):
                if "keypoints" in each.category or each.category.text("name", "").lower() == "person":
                    self.given[each.image.text("file_name")].append(each.own.values.get("bbox"))
        elif file and not isinstance(content, list | dict):
            raise InputError(f"{file} holds no boxes. Give a list of [x, y, width, height], or one for each name.")

    def of(self, name: str) -> Any:
        if not isinstance(self.given, dict):
            return self.given
        for key in (name, Path(name).name, name.lstrip("0") or "0"):
            if key in self.given:
                return self.given[key]
        raise InputError(f'{self._file} has no entry "{name}". Add its boxes, or [] if nobody is there.')

    def image_id(self, name: str) -> int | str:
        stem = Path(name).stem
        return self.ids.get(name, self.ids.get(Path(name).name, int(stem) if stem.isdecimal() else name))


@click.command()
@with_common_flags
@picture_flags
@click.option("--out", type=PATH, help="The .npy file for the head's raw output, or a folder for a folder or a video.")
@click.option("--draw", type=PATH, help="Write skeletons on the picture, a normal map, a depth picture or a cut-out.")
@click.option("--keypoints", type=PATH, help="Pose: write the people as a COCO results file.")
@click.option("--ply", type=PATH, help="Pointmap: write the coloured points, in metres.")
@click.option(
    "--box", metavar="X,Y,W,H", multiple=True, help="Pose: one for each person.  [default: the whole picture]"
)
@click.option("--boxes", type=PATH, help="Pose: a JSON file of boxes, or of each picture's or frame's, or a COCO file.")
@click.option("--mask", type=PATH, help="Normal, pointmap: what `segment` wrote, to leave out the background.")
@batch_size_flag
def predict(common: Common, image: Path | None, video: Path | None, batch_size: int | None, **flags: Any) -> None:
    """Find people's keypoints, surface normals, 3D points or alpha matte, by the model's head."""
    out, draw, keypoints, ply, mask = (flags[name] for name in ("out", "draw", "keypoints", "ply", "mask"))
    if not (written := [each for each in (out, draw, keypoints, ply) if each]):
        raise InputError("Say what to write, with --out, --draw, --keypoints or --ply.")
    if lost := {each.resolve() for each in written} & {each.resolve() for each in (mask, flags["boxes"]) if each}:
        raise InputError(f"{lost.pop()} is also an input, and would be lost. Write to another place.")
    inputs, boxes = picture_inputs(image, video, *written), _Boxes(flags["box"], flags["boxes"])
    for path, suffixes in ((out, [".npy"]), (draw, PICTURE_SUFFIXES), (keypoints, [".json"]), (ply, [".ply"])):
        inputs.require_suffix(path, *suffixes)
    checkpoint = common.open()
    parts = checkpoint.parts_for("predict")
    for flag, heads in _HEADS_OF.items():
        if flags[flag] and checkpoint.task not in heads:
            raise InputError(f"--{flag} is for a {' or '.join(heads)} model, not for {checkpoint.task}. Leave it out.")
    if checkpoint.task == "matting":
        inputs.require_suffix(draw, ".png", ".webp")  # JPEG has no alpha.

    from jaxmodels.heads import HEADS

    task, runner = HEADS[str(checkpoint.task)](checkpoint), common.load(checkpoint, parts)
    batch, found = runner.batch_size(batch_size), dict[str, dict[str, Any]]()

    def read(file: Path) -> "Subject":
        picture, own_boxes = inputs.picture(file), boxes.of(inputs.name(file))
        try:
            return task.subject(picture, own_boxes, mask and inputs.place(file, mask, ".png"))
        except InputError as error:
            raise InputError(f"{file}: {error}") from error

    for file, _, result in inputs.results(read, lambda subjects: task.predict(runner, subjects, batch), batch):
        # Without boxes there is one person, who needs no axis of people.
        only = 0 if result.keypoints is not None and boxes.given is None else slice(None)
        if out:
            inputs.write(file, out, ".npy", result.raw[only])
        if draw:
            inputs.write(file, draw, ".png", result.draw())
        if keypoints:
            inputs.write(file, keypoints, ".json", json.dumps(result.coco(boxes.image_id(inputs.name(file)))).encode())
        if ply:
            inputs.write(file, ply, ".ply", result.ply())
        if result.keypoints is not None and common.as_json:
            found.setdefault("keypoints", {})[inputs.name(file)] = result.keypoints[only].tolist()
        if result.scale is not None:
            found.setdefault("scale", {})[inputs.name(file)] = result.scale
    report = found if inputs.are_many else {key: each.popitem()[1] for key, each in found.items()}
    names = {"names": task.config.classes} if checkpoint.task == "pose" else {}
    inputs.report_written(common, written[0], task=checkpoint.task, **report, **names)
