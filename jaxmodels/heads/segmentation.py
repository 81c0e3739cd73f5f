"""Segmentation: the class of each pixel, such as a body part."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.errors import InputError, first_few
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.pictures.masks import UNLABELLED
from jaxmodels.layers.loss import logprobs_from_logits
from jaxmodels.metrics import Metric, mean_iou, ratio
from jaxmodels.progress import log

_DICE_EPSILON = 1e-3


def class_names(runner: Runner) -> tuple[str, ...]:
    runner.require("segment")
    return runner.module.config.head.classes


# Training. Logits are [B, H, W, classes], and labels are [B, H, W] with `UNLABELLED` where a pixel has no class.


def per_pixel_loss(logits: Array, labels: Array) -> Array:
    """Returns the cross-entropy, summed over the labelled pixels."""
    return _cross_entropies(logits, labels.astype(jnp.int32)).sum()


def per_picture_loss(
    logits: Array,
    labels: Array,
    class_weights: Sequence[float] | None,
    dice_weight: float | None,
    background: int | None,
) -> tuple[Array, dict[str, Array]]:
    """Returns Meta's loss, summed over the pictures, and with a Dice weight also its two terms.

    A picture's cross-entropy is a mean over all its pixels. The Dice loss leaves out the `background` class.
    """
    labels = labels.astype(jnp.int32)
    losses = _cross_entropies(logits, labels)
    one_hot = labels[..., None] == jnp.arange(logits.shape[-1])
    if class_weights:
        losses *= jnp.where(one_hot, jnp.array(class_weights), 0).sum(axis=-1)
    cross_entropy = losses.mean(axis=(1, 2)).sum()
    if not dice_weight:
        return cross_entropy, {}
    dice = _dice_losses(logits, one_hot, background).sum()
    return cross_entropy + dice_weight * dice, {"cross_entropy": cross_entropy, "dice_loss": dice}


def _cross_entropies(logits: Array, labels: Array) -> Array:
    return -jnp.where(labels != UNLABELLED, logprobs_from_logits(logits, labels), 0)


def _dice_losses(logits: Array, one_hot: Array, background: int | None) -> Array:
    """Returns 1 less each picture's mean soft Dice score over the classes in its mask, or 0 if it has only background.

    `one_hot` [B, H, W, classes] is all false at an unlabelled pixel.
    """
    probabilities = jnp.where(one_hot.any(axis=-1, keepdims=True), jax.nn.softmax(logits), 0)
    pixel_overlaps = probabilities * one_hot
    pixel_squares = jnp.square(probabilities)
    overlaps = pixel_overlaps.sum(axis=(1, 2))
    squares = pixel_squares.sum(axis=(1, 2))
    areas = one_hot.sum(axis=(1, 2))
    scores = (2 * overlaps + _DICE_EPSILON) / (squares + areas + _DICE_EPSILON)
    is_counted = (areas > 0) & (np.arange(one_hot.shape[-1]) != background)
    return jnp.where(is_counted, 1 - scores, 0).sum(axis=-1) / jnp.maximum(is_counted.sum(axis=-1), 1)


# Scoring


class PixelCounts(NamedTuple):
    """One picture's labelled pixels, counted by class."""

    correct: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray


def count_pixels(true_mask: np.ndarray, predicted_mask: np.ndarray, class_count: int) -> PixelCounts:
    is_labelled = true_mask != UNLABELLED
    actual = true_mask[is_labelled]
    predicted = predicted_mask[is_labelled]
    return PixelCounts(
        correct=np.bincount(actual[actual == predicted], minlength=class_count),
        actual=np.bincount(actual, minlength=class_count),
        predicted=np.bincount(predicted, minlength=class_count),
    )


def segmentation_metrics(counts: Sequence[PixelCounts], classes: tuple[str, ...]) -> dict[str, Metric]:
    correct, actual, predicted = np.array(counts).swapaxes(0, 1)  # All are [pictures, classes].
    if not actual.any():
        raise InputError(f"Every pixel of the masks is {UNLABELLED}, which means unlabelled. Give class numbers.")
    if absent := [classes[number] for number in np.flatnonzero(~actual.any(axis=0))]:
        log.warning(
            "The masks have no pixel of %s. Such a class has an IoU of 0 if the model predicts it anywhere, and is "
            "otherwise left out of the mean.",
            first_few(absent, 32),
        )
    unions = actual + predicted - correct
    metrics = {"mean_iou": mean_iou(correct, unions), "pixel_accuracy": ratio(correct.sum(axis=1), actual.sum(axis=1))}
    for number in np.flatnonzero(unions.any(axis=0)):
        metrics[f"iou_{classes[number]}"] = ratio(correct[:, number], unions[:, number])
    return metrics
