"""Matting: how much of each pixel is the person, and the colour of that share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from PIL import Image

from jaxmodels.data.batches.pictures import PictureExample
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.heads.base import MapTask, Scores, Subject, pixel_means, step_errors
from jaxmodels.heads.prediction import Prediction
from jaxmodels.inputs.pictures.maps import load_map
from jaxmodels.metrics import Metric, ratio


class Matting(MapTask):
    name = "matting"

    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        maps = self.restored(subject, outputs[0]).clip(0, 1)
        return Prediction(self.name, subject.picture, outputs[0], alpha=maps[..., 3], foreground=maps[..., :3])

    @classmethod
    def label_sources(cls, row: Row) -> Any:
        return row.medium("alpha")

    def labels(self, row: Row, sources: Any, size: tuple[int, int]) -> np.ndarray:
        """Returns the alpha alone, or the colours multiplied by it and then the alpha."""
        values, is_picture = load_map(sources, size, (1, 3, 4), "alpha matte")
        if values.shape[-1] == 3 and np.ptp(values, axis=-1).max() > 0.05:
            raise InputError("The alpha matte is in colour. Give a grey picture, or a cut-out with an alpha channel.")
        if not 0 <= values.min() <= values.max() <= 1:
            raise InputError(f"The alpha matte runs from {values.min()} to {values.max()}. Scale it to 0..1.")
        alpha = values[..., -1:]
        if is_picture and 0 < alpha.max() < 1.5 / 255:
            raise InputError("The alpha matte is black, with no value above 1 of 255. Save the person as white.")
        if values.shape[-1] == 4 and alpha.min() == 1:
            raise InputError(
                "The matte's alpha channel is opaque everywhere. If its greys are the matte, save it as grey."
            )
        if values.shape[-1] == 4:
            return np.dstack([values[..., :3] * alpha, alpha])
        return alpha

    def example(self, picture: Image.Image, labels: np.ndarray) -> PictureExample:
        targets = self.placed(_with_colours(labels, picture))
        return PictureExample(
            (self.processor.image(picture),), targets=np.nan_to_num(targets), weights=np.isfinite(targets)
        )

    def target_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape, _ = super().target_shapes()
        return shape, shape

    def losses(self, outputs: Array, targets: Array, weights: Array) -> dict[str, Array]:
        errors = outputs - targets
        down, across = step_errors(errors, weights)
        return {"l1": (abs(errors) * weights).sum(), "gradient": abs(down).sum() + abs(across).sum()}

    def score(self, prediction: Prediction, labels: np.ndarray) -> Scores:
        truth = _with_colours(labels, prediction.picture)
        alpha_errors = abs(prediction.alpha - truth[..., 3])
        colour_errors = abs(prediction.foreground - truth[..., :3])
        colour_errors = colour_errors[np.isfinite(colour_errors)]
        return {
            "pixels": alpha_errors.size,
            "alpha_mae": float(alpha_errors.mean()),
            "alpha_mse": float(np.mean(alpha_errors**2)),
            "sad": float(alpha_errors.sum()) / 1000,
            "colours": np.array([colour_errors.sum(), colour_errors.size]),
        }

    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]:
        metrics = pixel_means(scores, "alpha_mae", "alpha_mse")
        metrics["sad"] = ratio([sample["sad"] for sample in scores])
        colour_errors, colour_counts = np.transpose([sample["colours"] for sample in scores])
        if colour_counts.any():
            metrics["foreground_mae"] = ratio(colour_errors, colour_counts)
        return metrics


def _with_colours(labels: np.ndarray, picture: Image.Image) -> np.ndarray:
    """Completes a bare alpha. The picture shows the person's colour only where it is not mixed with the background."""
    if labels.shape[-1] == 4:
        return labels
    colours = np.asarray(picture, np.float32) / 255 * labels
    is_unmixed = (labels == 0) | (labels == 1)
    return np.dstack([np.where(is_unmixed, colours, np.float32(np.nan)), labels])
