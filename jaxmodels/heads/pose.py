"""Keypoints of one person in each box."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from jaxmodels.data.batches.pictures import PictureExample
from jaxmodels.data.rows.cells import parsed
from jaxmodels.data.rows.columns import WHOLE_BODY
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError, first_few
from jaxmodels.heads.base import HeadTask, Scores, Subject
from jaxmodels.heads.heatmaps import heatmaps_of, peaks
from jaxmodels.heads.prediction import Prediction
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.pictures.boxes import checked_boxes, numbers_in, require_labelled_size
from jaxmodels.inputs.pictures.masks import class_number, words_of
from jaxmodels.metrics import Metric, ratio
from jaxmodels.models.sapiens2.keypoints import SIGMAS, WHOLE_BODY_NAMES

_OTHER_SIGMA = 0.05
# A person fills about this share of their box, which stands in for an area that the labels lack.
_SHARE_OF_BOX = 0.53
_PCK_SHARE = 0.05
_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class Person(NamedTuple):
    box: np.ndarray
    points: np.ndarray
    """[keypoints, 2] in the model's order, with NaN for those that are not labelled."""
    area: float
    picture: object
    """Equal for the people of one picture."""


class Pose(HeadTask):
    name = "pose"

    def subject(self, picture: Image.Image, boxes: Any = None, mask: Any = None) -> Subject:
        given = [0, 0, *picture.size] if boxes is None else boxes
        return super().subject(picture, None, mask)._replace(boxes=checked_boxes(given, picture.size))

    def inputs(self, subject: Subject) -> list[Media]:
        assert subject.boxes is not None
        return [self.processor.person(subject.picture, box) for box in subject.boxes]

    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        assert subject.boxes is not None
        names = self.config.classes
        keypoints = np.zeros((len(outputs), len(names), 3), np.float32)
        for person, box, heatmaps in zip(keypoints, subject.boxes, outputs, strict=True):
            corner, step = self._grid(box)
            points, person[:, 2] = peaks(heatmaps)
            person[:, :2] = corner + step * points
        raw = np.array(outputs, np.float32).reshape(-1, *self.processor.output_size[::-1], len(names))
        return Prediction(self.name, subject.picture, raw, keypoints=keypoints, boxes=subject.boxes, names=names)

    def _grid(self, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where a heatmap's first pixel lies in the picture, and the distance to the next."""
        corner, sides = self.processor.window(box)
        return corner, sides / np.subtract(self.processor.output_size, 1)

    @classmethod
    def label_sources(cls, row: Row) -> dict[str, Any]:
        if "keypoints" not in row:
            row.fail("it has no `keypoints`. Give a COCO keypoint file, or rows with `keypoints` and a `bbox`")
        with row.blamed():
            names: tuple[str, ...] = ("keypoints", "keypoint_names", "bbox", "area", "labelled_size")
            names += () if row.as_version2 else WHOLE_BODY
            return {name: parsed(row.take(name), name) for name in names}

    def labels(self, row: Row, sources: dict[str, Any], size: tuple[int, int]) -> Person:
        require_labelled_size(sources["labelled_size"], size)
        boxes = checked_boxes([0, 0, *size] if sources["bbox"] is None else sources["bbox"], size)
        if len(boxes) != 1:
            raise InputError(f"`bbox` holds {len(boxes)} boxes. Give each person a row.")
        places = self._places(sources["keypoint_names"])
        given = numbers_in(sources["keypoints"], "`keypoints`")
        if given.shape not in ((3 * len(places),), (len(places), 3), (len(places), 2)):
            raise InputError(
                f"`keypoints` has the shape {list(given.shape)}. Give x, y and visibility for each of {len(places)} "
                "keypoints. To train another skeleton, name its keypoints with `finetune --classes`."
            )
        points = np.full((len(self.config.classes), 2), np.nan)
        for key in filter(sources.get, WHOLE_BODY):
            self._add_whole_body(row, points, key, numbers_in(sources[key], f"`{key}`"))
        body = _visible(given.reshape(len(places), -1))
        points[places] = np.where(np.isnan(body), points[places], body)
        if not np.isfinite(points).all(axis=1).any():
            raise InputError("No keypoint is labelled. Leave the person out.")
        if np.nanmin(points) >= 0 and np.nanmax(points) <= 1:
            raise InputError(
                "All the keypoints lie between 0 and 1. Give them in pixels, not as shares of the picture."
            )
        labelled = {*places, *np.flatnonzero(np.isfinite(points).all(axis=1)).tolist()}
        if unknown := [
            self.config.classes[each] for each in sorted(labelled) if self.config.classes[each] not in SIGMAS
        ]:
            row.notes.add(f"COCO gives no deviation for {first_few(unknown)}, so `eval` takes {_OTHER_SIGMA} for AP.")
        area = numbers_in(sources["area"] or _SHARE_OF_BOX * boxes[0, 2:].prod(), "`area`")
        if area.shape or not area > 0:
            raise InputError(f"`area` is {sources['area']}. Give the person's count of pixels, or leave it out.")
        return Person(boxes[0], points, float(area), tuple(row.files) or row.place)

    def _add_whole_body(self, row: Row, points: np.ndarray, key: str, given: np.ndarray) -> None:
        places = self._whole_body_places[key]
        if given.size != 3 * len(places):
            raise InputError(f"`{key}` has {given.size} numbers. Give x, y and visibility for each of {len(places)}.")
        if all(place is None for place in places):
            row.notes.add(f"The model has none of the points of `{key}`.")
        for place, point in zip(places, _visible(given.reshape(-1, 3)), strict=True):
            if place is not None:
                points[place] = point

    @functools.cached_property
    def _whole_body_places(self) -> dict[str, list[int | None]]:
        numbers = {words_of(name): number for number, name in enumerate(self.config.classes)}
        # The releases number 238 points of the face, which are others than those 68.
        if words_of("face_68") in numbers:
            numbers = {words: number for words, number in numbers.items() if words[0] != "face"}
        return {
            key: [next((numbers[words] for words in map(words_of, names) if words in numbers), None) for names in each]
            for key, each in WHOLE_BODY_NAMES.items()
        }

    def _places(self, names: Any) -> list[int]:
        """Finds the labels' keypoints among the model's, by name, or by position where there are as many."""
        own = self.config.classes
        if names is None:
            return list(range(len(own)))
        if not isinstance(names, list) or len({words_of(str(name)) for name in names}) < len(names):
            raise InputError("`keypoint_names` must be a list of different names.")
        places = [class_number(str(name), own) for name in names]
        if not (unknown := [str(name) for name, place in zip(names, places, strict=True) if place is None]):
            return [place for place in places if place is not None]
        # A model's config may number its keypoints, and name none or only the best known.
        if len(names) == len(own) and all(
            ours == name or ours.startswith(("LABEL_", "face_")) for ours, name in zip(own, names, strict=True)
        ):
            return list(range(len(own)))
        raise InputError(
            f"The model has no keypoint {first_few(unknown)}. To train this skeleton, give `finetune` "
            f"--classes {first_few(map(str, names), 40).replace(', ', ',')}."
        )

    def example(self, picture: Image.Image, labels: Person) -> PictureExample:
        corner, step = self._grid(labels.box)
        points = (labels.points - corner) / step
        reach = 3 * self.processor.heatmap_sigma
        in_view = ((points > -reach) & (points < np.add(self.processor.output_size, reach))).all(axis=1)
        return PictureExample(
            (self.processor.person(picture, labels.box),), targets=np.nan_to_num(points), weights=in_view
        )

    def target_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        # The heatmaps are drawn on the device, since one example's would be 60 MB.
        return (len(self.config.classes), 2), (len(self.config.classes),)

    def losses(self, outputs: Array, targets: Array, weights: Array) -> dict[str, Array]:
        wanted = heatmaps_of(targets, self.processor.output_size, self.processor.heatmap_sigma)
        return {"heatmaps": (jnp.square(outputs - wanted).mean(axis=(1, 2)) * weights).sum()}

    def labelled_subject(self, picture: Image.Image, labels: Person) -> Subject:
        return Subject(picture, labels.box[None])

    def score(self, prediction: Prediction, labels: Person) -> Scores:
        assert prediction.keypoints is not None
        found = prediction.keypoints[0]
        known = np.isfinite(labels.points).all(axis=1)
        distances = np.linalg.norm(found[known, :2] - labels.points[known], axis=1)
        return {
            **{"oks": self._similarity(found, labels), "confidence": float(found[:, 2].mean())},
            **{"keypoints": len(distances), "correct": int((distances <= _PCK_SHARE * labels.box[2:].max()).sum())},
            "pair": (found, labels),
        }

    def _similarity(self, found: np.ndarray, person: Person) -> float:
        """Returns COCO's object keypoint similarity, OKS."""
        sigmas = np.array([SIGMAS.get(name, _OTHER_SIGMA) for name in self.config.classes])
        squares = np.square(found[:, :2] - person.points).sum(axis=1)
        return float(np.nanmean(np.exp(-squares / (8 * person.area * sigmas**2))))

    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]:
        precisions = _average_precisions(self._matches(sorted(scores, key=lambda each: -each["confidence"])))
        averages = {"ap": precisions.mean(), "ap_50": precisions[0], "ap_75": precisions[5]}
        return {
            **{name: Metric(float(value), None, len(scores)) for name, value in averages.items()},
            "mean_oks": ratio([each["oks"] for each in scores]),
            "pck": ratio([each["correct"] for each in scores], [each["keypoints"] for each in scores]),
        }

    def _matches(self, ranked: Sequence[Scores]) -> np.ndarray:
        """Tells whether each result finds a person at each threshold. As in COCO, it may be any in the picture."""
        people = collections.defaultdict(list)
        for _, person in (each["pair"] for each in ranked):
            people[person.picture].append(person)
        taken = {picture: np.zeros((len(_THRESHOLDS), len(each)), bool) for picture, each in people.items()}
        matches = []
        for found, own in (each["pair"] for each in ranked):
            left = np.where(taken[own.picture], 0, [self._similarity(found, each) for each in people[own.picture]])
            matches.append(is_hit := left.max(axis=1) >= _THRESHOLDS)
            taken[own.picture][is_hit, left.argmax(axis=1)[is_hit]] = True
        return np.array(matches)


def _visible(given: np.ndarray) -> np.ndarray:
    """Returns the x and y of each keypoint, or NaN where its visibility is 0."""
    if np.isinf(given).any() or np.isnan(given[(given[:, 2:] > 0).any(axis=1)]).any():
        raise InputError("A visible keypoint has no finite place. Give its x and y, or a visibility of 0.")
    return np.where((given[:, 2:] > 0).all(axis=1, keepdims=True), given[:, :2], np.nan)


def _average_precisions(matches: np.ndarray) -> np.ndarray:
    """Returns COCO's mean of the best precision at 101 recalls, for each column of matches [ranked results, ...]."""
    hits = matches.cumsum(axis=0)
    precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1)[:, None])[::-1])[::-1]
    reached = hits[:, None] / len(hits) >= np.linspace(0, 1, 101)[:, None]
    return (precisions[:, None] * reached).max(axis=0).mean(axis=0)
