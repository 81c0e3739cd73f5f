"""Reading the people's boxes that `predict` is given."""

from pathlib import Path
from typing import Any

from jaxmodels.cli.common import check_paths
from jaxmodels.data import coco
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import parse_json, read_text
from jaxmodels.progress import log
from jaxmodels.settings import Settings

_COCO_PERSON = "1"


class Boxes:
    """The boxes of each named picture, from --box or --boxes, and the id that a COCO file gives it."""

    def __init__(self, box: tuple[str, ...], file: Path | None, names: list[str]) -> None:
        if box and file:
            raise InputError("Give --box or --boxes, not both.")
        check_paths([file])
        self._file, self._ids = file, dict[str, Any]()
        self.given = content = parse_json(read_text(file), file) if file else [each.split(",") for each in box] or None
        if coco.is_coco(content):
            self.given = self._annotated(content)
        elif isinstance(content, list) and any(isinstance(each, dict) for each in content):
            self.given = self._detected(content, names)
        elif file and not isinstance(content, list | dict):
            raise InputError(f"{file} holds no boxes. Give a list of [x, y, width, height], or one for each name.")

    def of(self, name: str) -> Any:
        if not isinstance(self.given, dict):
            return self.given
        if (key := next((key for key in _spellings(name) if key in self.given), None)) is None:
            raise InputError(f'{self._file} has no entry "{name}". Add its boxes, or [] if nobody is there.')
        return self.given[key] or []

    def image_id(self, name: str) -> int | str:
        stem = Path(name).stem
        known = (self._ids[key] for key in _spellings(name) if key in self._ids)
        return next(known, int(stem) if stem.isdecimal() else name)

    def _annotated(self, content: Any) -> dict[str, list[Any]]:
        images = coco.entries(content, "images", str(self._file))
        self._ids = {each.text("file_name"): each.values.get("id") for each in images}
        boxes, every = {name: list[Any]() for name in self._ids}, list(coco.annotations(content, str(self._file)))
        for _, image, own, category in every:
            is_person = "keypoints" in category or category.text("name", "").lower() == "person"
            if (is_person or len(content["categories"]) == 1) and not own.values.get("iscrowd"):
                boxes[image.text("file_name")].append(_box_of(own))
        self._note_others(len(every), boxes)
        return boxes

    def _detected(self, content: list[Any], names: list[str]) -> dict[str, list[Any]]:
        """Reads a COCO results file, in which a picture with nobody in it has no entry."""
        every, boxes = coco.entries({"results": content}, "results", str(self._file)), dict[str, list[Any]]()
        kinds = [coco.id_in(each, "category_id") for each in every]
        person = kinds[0] if len({*kinds}) == 1 else _COCO_PERSON
        for each, kind in zip(every, kinds, strict=True):
            key = coco.id_in(each, "image_id") if "image_id" in each else each.refuse("image_id", "a number or a name")
            self._ids[key] = each.values["image_id"]
            boxes.setdefault(key, []).extend([_box_of(each)] if kind == person else [])
        self._note_others(len(every), boxes)
        unlisted = [name for name in names if not any(key in boxes for key in _spellings(name))]
        if len(unlisted) == len(names):
            raise InputError(
                f"No `image_id` of {self._file} is that of {first_few(names)}. Give each picture's name or number."
            )
        if unlisted:
            log.warning("%s has no box for %s, so nobody is looked for there.", self._file, first_few(unlisted))
        return boxes | {name: [] for name in unlisted}

    def _note_others(self, count: int, boxes: dict[str, list[Any]]) -> None:
        if left := count - sum(map(len, boxes.values())):
            log.warning("%s: %d of %d boxes are crowds or not people, and are not used.", self._file, left, count)


def _box_of(entry: Settings) -> Any:
    """Its numbers, which some tools write as text, are checked with its picture."""
    return entry.values["bbox"] if "bbox" in entry else entry.refuse("bbox", "x, y, width and height")


def _spellings(name: str) -> list[str]:
    """Returns the ways in which a file may name a picture. COCO's 000000000139.jpg has the id 139."""
    path = Path(name)
    return [name, path.name, path.stem, *([str(int(path.stem))] if path.stem.isdecimal() else [])]
