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
        subject = super().subject(picture, None, mask)
        if boxes is None:
            boxes = [0, 0, *picture.size]
        return subject._replace(boxes=checked_boxes(boxes, picture.size))

    def inputs(self, subject: Subject) -> list[Media]:
        assert subject.boxes is not None
        return [self.processor.person(subject.picture, box) for box in subject.boxes]

    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        assert subject.boxes is not None
        names = self.config.classes
        keypoints = np.zeros((len(outputs), len(names), 3), np.float32)
        for person, box, heatmaps in zip(keypoints, subject.boxes, outputs, strict=True):
            corner, step = self._grid(box)
            points, confidences = peaks(heatmaps)
            person[:, :2] = corner + step * points
            person[:, 2] = confidences
        width, height = self.processor.output_size
        raw = np.array(outputs, np.float32).reshape(-1, height, width, len(names))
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
            if not row.as_version2:
                names += WHOLE_BODY
            return {name: parsed(row.take(name), name) for name in names}

    def labels(self, row: Row, sources: dict[str, Any], size: tuple[int, int]) -> Person:
        require_labelled_size(sources["labelled_size"], size)
        boxes = checked_boxes([0, 0, *size] if sources["bbox"] is None else sources["bbox"], size)
        if len(boxes) != 1:
            raise InputError(f"`bbox` holds {len(boxes)} boxes. Give each person a row.")
        points = self._labelled_points(row, sources)
        area = numbers_in(sources["area"] or _SHARE_OF_BOX * boxes[0, 2:].prod(), "`area`")
        if area.shape or not area > 0:
            raise InputError(f"`area` is {sources['area']}. Give the person's count of pixels, or leave it out.")
        return Person(boxes[0], points, float(area), tuple(row.files) or row.place)

    def _labelled_points(self, row: Row, sources: dict[str, Any]) -> np.ndarray:
        """Returns the row's keypoints as `Person.points` holds them."""
        indices = self._keypoint_indices(sources["keypoint_names"])
        values = numbers_in(sources["keypoints"], "`keypoints`")
        if values.shape not in ((3 * len(indices),), (len(indices), 3), (len(indices), 2)):
            raise InputError(
                f"`keypoints` has the shape {list(values.shape)}. Give x, y and visibility for each of {len(indices)} "
                "keypoints. To train another skeleton, name its keypoints with `finetune --classes`."
            )
        points = np.full((len(self.config.classes), 2), np.nan)
        for key in filter(sources.get, WHOLE_BODY):
            self._add_whole_body(row, points, key, numbers_in(sources[key], f"`{key}`"))
        body = _visible(values.reshape(len(indices), -1))
        points[indices] = np.where(np.isnan(body), points[indices], body)
        if not np.isfinite(points).all(axis=1).any():
            raise InputError("No keypoint is labelled. Leave the person out.")
        if np.nanmin(points) >= 0 and np.nanmax(points) <= 1:
            raise InputError(
                "All the keypoints lie between 0 and 1. Give them in pixels, not as shares of the picture."
            )
        labelled = {*indices, *np.flatnonzero(np.isfinite(points).all(axis=1)).tolist()}
        names = [self.config.classes[index] for index in sorted(labelled)]
        if unknown := [name for name in names if name not in SIGMAS]:
            row.notes.add(f"COCO gives no deviation for {first_few(unknown)}, so `eval` takes {_OTHER_SIGMA} for AP.")
        return points

    def _add_whole_body(self, row: Row, points: np.ndarray, key: str, values: np.ndarray) -> None:
        indices = self._whole_body_indices[key]
        if values.size != 3 * len(indices):
            raise InputError(f"`{key}` has {values.size} numbers. Give x, y and visibility for each of {len(indices)}.")
        if all(index is None for index in indices):
            row.notes.add(f"The model has none of the points of `{key}`.")
        for index, point in zip(indices, _visible(values.reshape(-1, 3)), strict=True):
            if index is not None:
                points[index] = point

    @functools.cached_property
    def _whole_body_indices(self) -> dict[str, list[int | None]]:
        numbers = {words_of(name): number for number, name in enumerate(self.config.classes)}
        # The released models number 238 points of the face, which are not COCO-WholeBody's 68.
        if words_of("face_68") in numbers:
            numbers = {words: number for words, number in numbers.items() if words[0] != "face"}

        def index_of(spellings: Sequence[str]) -> int | None:
            for name in spellings:
                if words_of(name) in numbers:
                    return numbers[words_of(name)]
            return None

        return {key: [index_of(spellings) for spellings in points] for key, points in WHOLE_BODY_NAMES.items()}

    def _keypoint_indices(self, names: Any) -> list[int]:
        """Finds the labels' keypoints among the model's, by name, or by position where there are as many."""
        classes = self.config.classes
        if names is None:
            return list(range(len(classes)))
        if not isinstance(names, list) or len({words_of(str(name)) for name in names}) < len(names):
            raise InputError("`keypoint_names` must be a list of different names.")
        indices = [class_number(str(name), classes) for name in names]
        unknown = [str(name) for name, index in zip(names, indices, strict=True) if index is None]
        if not unknown:
            return [index for index in indices if index is not None]
        # A model's config may number its keypoints, and name none or only the best known.
        if len(names) == len(classes) and all(
            model_name == name or model_name.startswith(("LABEL_", "face_"))
            for model_name, name in zip(classes, names, strict=True)
        ):
            return list(range(len(classes)))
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
        predicted = prediction.keypoints[0]
        known = np.isfinite(labels.points).all(axis=1)
        distances = np.linalg.norm(predicted[known, :2] - labels.points[known], axis=1)
        return {
            "oks": self._similarity(predicted, labels),
            "confidence": float(predicted[:, 2].mean()),
            "keypoints": len(distances),
            "correct": int((distances <= _PCK_SHARE * labels.box[2:].max()).sum()),
            "pair": (predicted, labels),
        }

    def _similarity(self, predicted: np.ndarray, person: Person) -> float:
        """Returns COCO's object keypoint similarity, OKS."""
        sigmas = np.array([SIGMAS.get(name, _OTHER_SIGMA) for name in self.config.classes])
        squares = np.square(predicted[:, :2] - person.points).sum(axis=1)
        return float(np.nanmean(np.exp(-squares / (8 * person.area * sigmas**2))))

    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]:
        ranked = sorted(scores, key=lambda sample: -sample["confidence"])
        precisions = _average_precisions(self._matches(ranked))
        averages = {"ap": precisions.mean(), "ap_50": precisions[0], "ap_75": precisions[5]}
        return {
            **{name: Metric(float(value), None, len(scores)) for name, value in averages.items()},
            "mean_oks": ratio([sample["oks"] for sample in scores]),
            "pck": ratio([sample["correct"] for sample in scores], [sample["keypoints"] for sample in scores]),
        }

    def _matches(self, ranked: Sequence[Scores]) -> np.ndarray:
        """Tells whether each result finds a person at each threshold. As in COCO, it may be any in the picture."""
        pairs = [sample["pair"] for sample in ranked]
        people_in = collections.defaultdict(list)
        for _, person in pairs:
            people_in[person.picture].append(person)
        taken_in = {picture: np.zeros((len(_THRESHOLDS), len(people)), bool) for picture, people in people_in.items()}
        matches = []
        for predicted, person in pairs:
            is_taken = taken_in[person.picture]  # [thresholds, people]
            similarities = [self._similarity(predicted, candidate) for candidate in people_in[person.picture]]
            free_similarities = np.where(is_taken, 0, similarities)
            is_hit = free_similarities.max(axis=1) >= _THRESHOLDS
            is_taken[is_hit, free_similarities.argmax(axis=1)[is_hit]] = True
            matches.append(is_hit)
        return np.array(matches)


def _visible(values: np.ndarray) -> np.ndarray:
    """Returns the x and y of each keypoint, or NaN where its visibility is 0."""
    if np.isinf(values).any() or np.isnan(values[(values[:, 2:] > 0).any(axis=1)]).any():
        raise InputError("A visible keypoint has no finite place. Give its x and y, or a visibility of 0.")
    return np.where((values[:, 2:] > 0).all(axis=1, keepdims=True), values[:, :2], np.nan)


def _average_precisions(matches: np.ndarray) -> np.ndarray:
    """Returns COCO's mean of the best precision at 101 recalls, for each column of matches [ranked results, ...]."""
    hits = matches.cumsum(axis=0)
    precisions = hits / np.arange(1, len(hits) + 1)[:, None]
    best_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    reaches_recall = hits[:, None] / len(hits) >= np.linspace(0, 1, 101)[:, None]
    return (best_precisions[:, None] * reaches_recall).max(axis=0).mean(axis=0)
