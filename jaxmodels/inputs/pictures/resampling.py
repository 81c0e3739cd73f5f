"""Resampling of arrays [height, width, channels] as PyTorch does it, with no antialiasing and no rounding."""

import numpy as np


def centres(old: int, new: int) -> np.ndarray:
    """Returns where the centres of `new` pixels lie among `old` ones."""
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


def sampled(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    before = coordinates.astype(int)
    share = (coordinates - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return values.take(before, axis) * (1 - share) + values.take(before + 1, axis, mode="clip") * share


def resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes bilinearly to a width and a height."""
    return sampled(sampled(values, centres(len(values), size[1]), 0), centres(values.shape[1], size[0]), 1)


def sampled_on_black(values: np.ndarray, coordinates: np.ndarray, axis: int, *, cubic: bool) -> np.ndarray:
    """Samples linearly or cubically at coordinates that may lie outside. Pillow's cubic filter is a softer one."""
    taps = np.floor(coordinates).astype(int) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    away = abs(taps - coordinates)
    near = (1.25 * away - 2.25) * away**2 + 1
    far = -0.75 * (away - 1) * (away - 2) ** 2
    weights = (np.where(away <= 1, near, far) if cubic else 1 - away) * (taps >= 0) * (taps < values.shape[axis])
    weights = weights.astype(np.float32).reshape(*taps.shape, *[1] * (2 - axis))
    return np.sum([values.take(tap, axis, mode="clip") * each for tap, each in zip(taps, weights, strict=True)], axis=0)
