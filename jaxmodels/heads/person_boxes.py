"""Reading the people's boxes that `predict` is given."""

from pathlib import Path
from typing import Any, NamedTuple, Self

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


class PersonBoxes:
    """The boxes of each named picture. They are the same for all pictures, or listed by name or id."""

    def __init__(self, people: People | dict[str, People], file: Path | None = None) -> None:
        self._people = people
        self._file = file

    @classmethod
    def read(cls, file: Path, names: list[str]) -> Self:
        """Reads COCO labels, COCO results, a list of boxes for each name, or one list for all the named pictures."""
        content = parse_json(read_text(file), file)
        if coco.is_coco(content):
            return cls(_read_coco_labels(content, file), file)
        if isinstance(content, dict):
            return cls({name: People(boxes or []) for name, boxes in content.items()}, file)
        if not isinstance(content, list):
            raise InputError(f"{file} holds no boxes. Give a list of [x, y, width, height], or one for each name.")
        if any(isinstance(entry, dict) for entry in content):
            return cls(_read_coco_results(content, file, names), file)
        return cls(People(content), file)

    def of(self, name: str) -> People:
        if isinstance(self._people, People):
            return self._people
        for key in _spellings(name):
            if key in self._people:
                return self._people[key]
        raise InputError(f'{self._file} has no entry "{name}". Add its boxes, or [] if nobody is there.')

    def with_ids(self, name: str, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives a picture's COCO results the ids by which COCO's tools match them with the labels."""
        people = self.of(name)
        image_id = people.image_id
        if image_id is None:
            stem = Path(name).stem
            image_id = int(stem) if stem.isdecimal() else name
        categories = people.categories or [result["category_id"] for result in results]
        return [
            result | {"image_id": image_id, "category_id": category}
            for result, category in zip(results, categories, strict=True)
        ]


def _read_coco_labels(content: Any, file: Path) -> dict[str, People]:
    annotations = list(coco.annotations(content, str(file)))
    people_in: dict[str, Any] = {
        image.text("file_name"): People([], image.values.get("id"), coco.stated_size(image), [])
        for image in coco.entries(content, "images", str(file))
    }
    for _, image, annotation, category in annotations:
        is_person = "keypoints" in category or category.text("name", "").lower() == "person"
        if (is_person or len(content["categories"]) == 1) and not annotation.values.get("iscrowd"):
            people = people_in[image.text("file_name")]
            people.boxes.append(_box_of(annotation))
            people.categories.append(category.values["id"])
    if unused := len(annotations) - sum(len(people.boxes) for people in people_in.values()):
        log.warning(
            "%s: %d of %d boxes are not used, since they are crowds, or their category has no keypoints and is not "
            'named "person".',
            file,
            unused,
            len(annotations),
        )
    return people_in


def _read_coco_results(content: list[Any], file: Path, names: list[str]) -> dict[str, People]:
    """Reads a detector's results, in which a picture with nobody in it has no entry."""
    detections = coco.entries({"results": content}, "results", str(file))
    categories = [coco.id_in(entry, "category_id") if "category_id" in entry else "1" for entry in detections]
    person_category = _person_category(set(categories))
    if set(categories) != {"1"}:
        log.warning(
            "%s: category %s is taken for people, which is %d of %d boxes. If it is not, keep only the people's.",
            file,
            person_category,
            categories.count(person_category),
            len(categories),
        )
    people_in: dict[str, People] = {}
    for detection, category in zip(detections, categories, strict=True):
        if "image_id" not in detection:
            detection.refuse("image_id", "a number or a name")
        people = people_in.setdefault(coco.id_in(detection, "image_id"), People([], detection.values["image_id"]))
        if category == person_category:
            people.boxes.append(_box_of(detection))
    unlisted = [name for name in names if not any(key in people_in for key in _spellings(name))]
    if len(unlisted) == len(names):
        raise InputError(f"No `image_id` of {file} is that of {first_few(names)}. Give each picture's name or number.")
    if unlisted:
        log.warning("%s has no box for %s, so nobody is looked for there.", file, first_few(unlisted))
    return people_in | {name: People([]) for name in unlisted}


def _person_category(categories: set[str]) -> str:
    if len(categories) == 1:
        return next(iter(categories))
    # People are the first category, which is 1 in COCO and 0 in detectors that count from there.
    return "0" if "0" in categories else "1"


def _box_of(entry: Settings) -> Any:
    """The box's numbers, which some tools write as text, are checked later, with its picture."""
    if "bbox" not in entry:
        entry.refuse("bbox", "x, y, width and height")
    return entry.values["bbox"]


def _spellings(name: str) -> list[str]:
    """Returns the ways in which a file may name a picture. COCO's 000000000139.jpg has the id 139."""
    path = Path(name)
    spellings = [name, path.name, path.stem]
    if path.stem.isdecimal():
        spellings.append(str(int(path.stem)))
    return spellings
