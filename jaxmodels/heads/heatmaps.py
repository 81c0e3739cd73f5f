"""Keypoints as heatmaps [height, width, keypoints], and back."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_BLUR_SIGMA = 2
_BLUR_RADIUS = 5
_EPSILON = float(np.finfo(np.float32).eps)


def heatmaps_of(points: Array, size: tuple[int, int], sigma: float) -> Array:
    """Draws a Gaussian at each of the points [B, K, 2], as far as three deviations from its nearest pixel."""

    def gaussian_along(axis: int) -> Array:
        pixels = jnp.arange(size[axis])[:, None]
        centre = points[:, None, :, axis]
        is_near = abs(pixels - jnp.trunc(centre + 0.5)) <= int(3 * sigma)
        return jnp.exp(-jnp.square(pixels - centre) / (2 * sigma**2)) * is_near

    return gaussian_along(1)[:, :, None] * gaussian_along(0)[:, None]


def peaks(heatmaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each map's peak (x, y) to a fraction of a pixel, and its height.

    This is DARK (Zhang et al., 2020): a Gaussian's logarithm is a parabola, whose top one Newton step reaches.
    """
    from scipy.ndimage import gaussian_filter

    flat = heatmaps.reshape(-1, heatmaps.shape[-1])
    y, x = np.unravel_index(flat.argmax(axis=0), heatmaps.shape[:2])
    scores = flat.max(axis=0)
    blurred = gaussian_filter(heatmaps, _BLUR_SIGMA, mode="constant", radius=_BLUR_RADIUS, axes=(0, 1))
    tops = blurred.max(axis=(0, 1)).astype(np.float64)
    gain = np.divide(scores, tops, out=np.ones_like(tops), where=tops > 0)

    def log_height(dx: int, dy: int) -> np.ndarray:
        rows = (y + dy).clip(0, len(blurred) - 1)
        columns = (x + dx).clip(0, blurred.shape[1] - 1)
        return np.log((blurred[rows, columns, np.arange(len(scores))] * gain).clip(0.001, 50))

    dx = (log_height(1, 0) - log_height(-1, 0)) / 2
    dy = (log_height(0, 1) - log_height(0, -1)) / 2
    dxx = log_height(1, 0) + log_height(-1, 0) - 2 * log_height(0, 0)
    dyy = log_height(0, 1) + log_height(0, -1) - 2 * log_height(0, 0)
    dxy = (log_height(1, 1) + log_height(-1, -1) - 2 * log_height(0, 0) - dxx - dyy) / 2
    hessians = np.array([[dxx, dxy], [dxy, dyy]]).transpose(2, 0, 1) + _EPSILON * np.eye(2)
    steps = np.linalg.pinv(hessians) @ np.stack([dx, dy], axis=-1)[..., None]
    return np.stack([x, y], axis=-1) - steps[..., 0], scores
