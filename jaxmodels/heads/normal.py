"""Surface normals."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image
from scipy import ndimage

from jaxmodels.data.batches.pictures import PictureExample
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.heads.base import Scores, Subject, SurfaceTask, pixel_means, step_errors
from jaxmodels.heads.prediction import Prediction
from jaxmodels.inputs.pictures.maps import load_map
from jaxmodels.metrics import Metric

_WITHIN = {f"within_{degrees:g}": degrees for degrees in (5, 11.25, 22.5, 30)}
_BINS_PER_DEGREE = 20


class Normal(SurfaceTask):
    name = "normal"

    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        normals = _unit(self.restored(subject, _unit(outputs[0])))
        return Prediction(self.name, subject.picture, outputs[0], normals=normals, mask=subject.mask)

    def labels(self, row: Row, sources: tuple[Any, Any], size: tuple[int, int]) -> np.ndarray:
        source, mask = sources
        values, is_picture = load_map(source, size, (3, 4), "normal map")
        normals = 2 * values[..., :3] - 1 if is_picture else values[..., :3]
        if values.shape[-1] == 4 and not row.as_version2 and not _is_mask(values[..., 3]):
            raise InputError(
                "The normal map's fourth channel is no plain mask, and may be depth. Save the first three alone, and "
                "give any mask as a file of its own."
            )
        # A background of zeros, or of black, grey or white, is far from unit length.
        is_opaque = (values[..., 3:] > 0.5).all(axis=-1)
        known = is_opaque & (abs(np.linalg.norm(normals, axis=-1) - 1) < 0.1)
        is_coloured = np.ptp(values[..., :3], axis=-1) > 0.05
        if (is_opaque & ~known & is_coloured).sum() > known.sum():
            raise InputError("Most normals are not of unit length. Give floats in -1..1, or a picture of (n + 1) / 2.")
        return self.masked(_unit(normals), known, mask)

    def example(self, picture: Image.Image, labels: np.ndarray) -> PictureExample:
        return self.example_of(picture, self.placed(labels))

    def losses(self, outputs: Array, targets: Array, weights: Array) -> dict[str, Array]:
        """Meta's three terms, with their weights."""
        cosines = (outputs * targets).sum(-1, keepdims=True) / jnp.sqrt((outputs**2).sum(-1, keepdims=True) + 1e-12)
        down, across = step_errors(outputs - targets, weights)
        return {
            "cosine": 10 * ((1 - cosines) * weights).sum(),
            "l1": (abs(outputs - targets) * weights).sum(),
            "gradient": 10 * (jnp.square(down).sum() + jnp.square(across).sum()),
        }

    def score(self, prediction: Prediction, labels: np.ndarray) -> Scores:
        cosines = (prediction.normals * labels).sum(axis=-1)
        angles = np.degrees(np.arccos(cosines[np.isfinite(cosines)].clip(-1, 1).astype(np.float64)))
        return {
            "pixels": angles.size,
            "mean_angle": angles.mean(),
            "rms_angle": np.sqrt(np.mean(angles**2)),
            **{name: np.mean(angles < degrees) for name, degrees in _WITHIN.items()},
            "histogram": np.histogram(angles, 180 * _BINS_PER_DEGREE, (0, 180))[0],
        }

    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]:
        cumulative_counts = np.sum([sample["histogram"] for sample in scores], axis=0).cumsum()
        median_bin = float(np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2))
        median = Metric((median_bin + 0.5) / _BINS_PER_DEGREE, None, len(scores))
        return pixel_means(scores, "mean_angle") | {"median_angle": median} | pixel_means(scores, "rms_angle", *_WITHIN)


def _is_mask(channel: np.ndarray) -> bool:
    """A mask is either empty or full, except along its edges."""
    is_full = channel == (255 if channel.max() == 255 else 1)
    is_partial = ~is_full & (channel != 0)
    return bool(is_partial.sum() <= is_full.sum() and not ndimage.binary_erosion(is_partial, iterations=2).any())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-8)
