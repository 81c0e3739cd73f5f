"""A point in the camera's frame for each pixel.

The head assumes one fixed focal length for its points, and estimates a scale by which dividing makes them metric.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from PIL import Image

from jaxmodels.data.batches.pictures import PictureExample
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.heads.base import Scores, Subject, SurfaceTask, pixel_means
from jaxmodels.heads.prediction import Prediction
from jaxmodels.inputs.pictures.maps import load_map
from jaxmodels.metrics import Metric, ratio
from jaxmodels.progress import log

_FOCAL_LENGTH = 768
_FARTHEST_METRES = 200
_AXES = "Give x to the right, y down and z the depth."
_WITHIN = {f"within_{distance:g}": distance for distance in (0.05, 0.1, 0.2)}


class ScaledPoints(NamedTuple):
    points: np.ndarray
    """The metric points times the scale, as the head gives them."""
    scale: float


class Pointmap(SurfaceTask):
    name = "pointmap"
    _has_warned = False

    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        raw = outputs[0][..., :3]
        scale = float(outputs[0][0, 0, 3]) if self.config.scale else None
        divisor = scale if scale is not None and scale > 0 else 1
        if (scale is None or scale <= 0) and not self._has_warned:
            self._has_warned = True
            log.warning("Where the model gives no scale above 0, the points are left undivided, and are not in metres.")
        points = self.restored(subject, raw) / divisor
        return Prediction(self.name, subject.picture, raw, points=points, scale=scale, mask=subject.mask)

    def labels(self, row: Row, sources: tuple[Any, Any], size: tuple[int, int]) -> ScaledPoints:
        source, mask = sources
        points, is_picture = load_map(source, size, (3,), "pointmap")
        if is_picture:
            raise InputError("A pointmap holds metres, which a picture cannot. Give a .npy file of floats.")
        if (points[..., 2] < 0).any() and not (points[..., 2] > 0).any():
            raise InputError(f"The points lie behind the camera, with z below 0. {_AXES}")
        known = np.isfinite(points).all(axis=-1) & (points[..., 2] > 0)
        points = self.masked(points, known, mask)
        nearest = np.nanmin(points[..., 2])
        if nearest > _FARTHEST_METRES:
            raise InputError(f"The nearest point is {nearest:.0f} away, which is too far for a person. Give metres.")
        columns = self.processor.content(size)[1]
        enlargement = (columns.stop - columns.start) / size[0] * self.processor.width / self.processor.output_size[0]
        scale = _FOCAL_LENGTH / (_focal_length(points) * enlargement)
        return ScaledPoints(points * np.float32(scale), scale)

    def example(self, picture: Image.Image, labels: ScaledPoints) -> PictureExample:
        targets = self.placed(labels.points)
        if self.config.scale:
            targets = np.pad(targets, ((0, 0), (0, 0), (0, 1)), constant_values=labels.scale)
        return self.example_of(picture, targets)

    def losses(self, outputs: Array, targets: Array, weights: Array) -> dict[str, Array]:
        """The two main terms of Meta's, with their weights."""
        errors = abs(outputs - targets) * weights
        return {"points": 2 * errors[..., :3].sum(), "scale": 4 * errors[..., 3:].sum()}

    def score(self, prediction: Prediction, labels: ScaledPoints) -> Scores:
        errors = self.restored(Subject(prediction.picture), prediction.raw) - labels.points
        errors = errors[np.isfinite(errors[..., 0])].astype(np.float64)
        distances = np.linalg.norm(errors, axis=-1)
        scores: Scores = {
            "pixels": len(errors),
            "mean_distance": distances.mean(),
            "rms_distance": np.sqrt(np.mean(distances**2)),
        }
        for axis, error in zip("xyz", abs(errors).mean(axis=0), strict=True):
            scores[f"{axis}_error"] = error
        for name, distance in _WITHIN.items():
            scores[name] = np.mean(distances < distance)
        if prediction.scale is not None:
            scores["scale_error"] = abs(prediction.scale / labels.scale - 1)
        return scores

    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]:
        metrics = pixel_means(scores, "mean_distance", "rms_distance", "x_error", "y_error", "z_error", *_WITHIN)
        if self.config.scale:
            metrics["scale_error"] = ratio([sample["scale_error"] for sample in scores])
        return metrics


def _focal_length(points: np.ndarray) -> float:
    """Finds the camera's focal length in pixels, from how a point's column grows with x over z. Rows check y."""
    rows, columns = np.nonzero(np.isfinite(points[..., 2]))
    known = points[rows, columns].astype(np.float64)
    lengths = []
    for axis, pixels in enumerate((columns, rows)):
        slopes = known[:, axis] / known[:, 2]
        (slope_variance, covariance), (_, pixel_variance) = np.cov(slopes, pixels, ddof=0)
        if not covariance > 0.9 * np.sqrt(slope_variance * pixel_variance):
            raise InputError(f"The points do not lie along their pixels' rays. {_AXES}")
        lengths.append(float(covariance / slope_variance))
    return lengths[0]
