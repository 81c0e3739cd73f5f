"""Reading the people's boxes that `predict` is given."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxmodels.cli.common import check_paths
from jaxmodels.data.sources import coco
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import parse_json, read_text
from jaxmodels.progress import log
from jaxmodels.settings import Settings


class People(NamedTuple):
    """What is given for one picture. All but the boxes come from a COCO file."""

    boxes: Any
    image_id: Any = None
    size: list[Any] | None = None
    categories: list[Any] | None = None


class Boxes:
    """The boxes of each named picture, from --box or --boxes."""

    def __init__(self, box: tuple[str, ...], file: Path | None, names: list[str]) -> None:
        if box and file:
            raise InputError("Give --box or --boxes, not both.")
        if file and not file.exists() and file.name.count(",") == 3:
            raise InputError(f"--boxes names a file. For the box itself, give --box {file}.")
        check_paths([file])
        self._file = file
        content = parse_json(read_text(file), file) if file else [each.split(",") for each in box] or None
        self._given: People | dict[str, People]
        if coco.is_coco(content):
            self._given = self._annotated(content)
        elif isinstance(content, dict):
            self._given = {name: People(boxes or []) for name, boxes in content.items()}
        elif isinstance(content, list) and any(isinstance(each, dict) for each in content):
            self._given = self._detected(content, names)
        elif isinstance(content, list) or not file:
            self._given = People(content)
        else:
            raise InputError(f"{file} holds no boxes. Give a list of [x, y, width, height], or one for each name.")

    def of(self, name: str) -> People:
        if isinstance(self._given, People):
            return self._given
        if (key := next((key for key in _spellings(name) if key in self._given), None)) is None:
            raise InputError(f'{self._file} has no entry "{name}". Add its boxes, or [] if nobody is there.')
        return self._given[key]

    def with_ids(self, name: str, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives a picture's COCO results the ids by which COCO's tools match them with the labels."""
        people = self.of(name)
        stem = Path(name).stem
        image_id = people.image_id if people.image_id is not None else int(stem) if stem.isdecimal() else name
        kinds = people.categories or [each["category_id"] for each in results]
        return [each | {"image_id": image_id, "category_id": kind} for each, kind in zip(results, kinds, strict=True)]

    def _annotated(self, content: Any) -> dict[str, People]:
        every = list(coco.annotations(content, str(self._file)))
        found: dict[str, Any] = {
            each.text("file_name"): People([], each.values.get("id"), coco.stated_size(each), [])
            for each in coco.entries(content, "images", str(self._file))
        }
        for _, image, own, category in every:
            is_person = "keypoints" in category or category.text("name", "").lower() == "person"
            if (is_person or len(content["categories"]) == 1) and not own.values.get("iscrowd"):
                found[image.text("file_name")].boxes.append(_box_of(own))
                found[image.text("file_name")].categories.append(category.values["id"])
        if left := len(every) - sum(len(each.boxes) for each in found.values()):
            log.warning(
                "%s: %d of %d boxes are not used, since they are crowds, or their category has no keypoints and is not "
                'named "person".',
                *(self._file, left, len(every)),
            )
        return found

    def _detected(self, content: list[Any], names: list[str]) -> dict[str, People]:
        """Reads a COCO results file, in which a picture with nobody in it has no entry."""
        every = coco.entries({"results": content}, "results", str(self._file))
        found = dict[str, People]()
        kinds = [coco.id_in(each, "category_id") if "category_id" in each else "1" for each in every]
        # People are the first category, which is 1 in COCO and 0 in detectors that count from there.
        person = "0" if "0" in kinds else "1" if len({*kinds}) > 1 else kinds[0]
        if {*kinds} != {"1"}:
            log.warning(
                "%s: category %s is taken for people, which is %d of %d boxes. If it is not, keep only the people's.",
                *(self._file, person, kinds.count(person), len(kinds)),
            )
        for each, kind in zip(every, kinds, strict=True):
            key = coco.id_in(each, "image_id") if "image_id" in each else each.refuse("image_id", "a number or a name")
            people = found.setdefault(key, People([], each.values["image_id"]))
            people.boxes.extend([_box_of(each)] if kind == person else [])
        unlisted = [name for name in names if not any(key in found for key in _spellings(name))]
        if len(unlisted) == len(names):
            raise InputError(
                f"No `image_id` of {self._file} is that of {first_few(names)}. Give each picture's name or number."
            )
        if unlisted:
            log.warning("%s has no box for %s, so nobody is looked for there.", self._file, first_few(unlisted))
        return found | {name: People([]) for name in unlisted}


def _box_of(entry: Settings) -> Any:
    """Its numbers, which some tools write as text, are checked with its picture."""
    return entry.values["bbox"] if "bbox" in entry else entry.refuse("bbox", "x, y, width and height")


def _spellings(name: str) -> list[str]:
    """Returns the ways in which a file may name a picture. COCO's 000000000139.jpg has the id 139."""
    path = Path(name)
    return [name, path.name, path.stem, *([str(int(path.stem))] if path.stem.isdecimal() else [])]
