"""COCO's annotation files, as a row for each person."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodels.data.rows.columns import WHOLE_BODY
from jaxmodels.errors import InputError
from jaxmodels.progress import log
from jaxmodels.settings import Settings

KEYS = ("images", "annotations", "categories")


class Annotation(NamedTuple):
    number: int
    image: Settings
    fields: Settings
    category: Settings


def is_coco(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), list) for key in KEYS)


def entries(content: dict[str, Any], key: str, name: str) -> list[Settings]:
    objects = Settings(content, name).list_of(key, dict)
    return [Settings(entry, name, f"{key}[{number}].") for number, entry in enumerate(objects)]


def id_in(entry: Settings, key: str) -> str:
    """Returns an id as text. Tools write the same one as 7, 7.0 or "7"."""
    return str(entry.values.get(key)).removesuffix(".0")


def stated_size(image: Settings) -> list[Any] | None:
    size = [image.values.get(key) for key in ("width", "height")]
    return size if all(size) else None


def annotations(content: dict[str, Any], name: str) -> Iterator[Annotation]:
    images = {id_in(image, "id"): image for image in entries(content, "images", name)}
    categories = {id_in(category, "id"): category for category in entries(content, "categories", name)}
    for number, fields in enumerate(entries(content, "annotations", name), 1):
        image = images.get(id_in(fields, "image_id"))
        if not image:
            fields.refuse("image_id", "the id of one of `images`")
        category = categories.get(id_in(fields, "category_id"))
        if not category:
            fields.refuse("category_id", "the id of one of `categories`")
        yield Annotation(number, image, fields, category)


def people(content: dict[str, Any], path: Path, name: str, whole_body: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the row of each annotation that has labelled keypoints."""
    all_annotations = list(annotations(content, name))
    labelled = [annotation for annotation in all_annotations if _has_keypoints(annotation.fields)]
    if not labelled:
        raise InputError(
            f"{name} is a COCO file with no labelled keypoints. Give one such as person_keypoints_val2017.json."
        )
    if unused := len(all_annotations) - len(labelled):
        log.warning(
            "%s: %d of %d annotations are crowds or have no keypoints, and are not used.",
            name,
            unused,
            len(all_annotations),
        )
    folder = _picture_folder(path, labelled[0].image.text("file_name"))
    for number, image, fields, category in labelled:
        row = {key: fields.values.get(key) for key in ("keypoints", "bbox", "area")}
        row |= {"keypoint_names": category.values.get("keypoints"), "labelled_size": stated_size(image)}
        if whole_body:
            for key in WHOLE_BODY:
                if fields.values.get(key) and fields.values.get(key.replace("_kpts", "_valid"), True):
                    row[key] = fields.values[key]
        yield f", annotation {number}", row | {"image": folder + image.text("file_name")}


def _has_keypoints(annotation: Settings) -> bool:
    """Malformed keypoints count, so that the check of the rows reports them."""
    keypoints = annotation.values.get("keypoints") or []
    is_blank = isinstance(keypoints, list) and len(keypoints) % 3 == 0 and not any(keypoints[2::3])
    return not (is_blank or annotation.values.get("iscrowd"))


def _picture_folder(path: Path, file_name: str) -> str:
    """Finds the pictures where COCO itself, CVAT and Roboflow put them: person_keypoints_X.json has them in ../X."""
    split = path.stem.rpartition("_")[2]
    folders = (f"{up}{inner}" for up in ("", "../") for inner in ("", f"{split}/", f"images/{split}/", "images/"))
    return next((folder for folder in folders if (path.parent / folder / file_name).is_file()), "")
