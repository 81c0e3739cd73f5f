"""Resampling of arrays [height, width, channels] as PyTorch does it, with no antialiasing and no rounding."""

import numpy as np


def centres(old: int, new: int) -> np.ndarray:
    """Returns where the centres of `new` pixels lie among `old` ones."""
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


def sampled(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    """Samples linearly along axis 0 or 1."""
    before = coordinates.astype(int)
    share = _along(axis, (coordinates - before).astype(np.float32))
    return values.take(before, axis) * (1 - share) + values.take(before + 1, axis, mode="clip") * share


def resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes bilinearly to a width and a height."""
    width, height = size
    rows = sampled(values, centres(values.shape[0], height), axis=0)
    return sampled(rows, centres(values.shape[1], width), axis=1)


def sampled_on_black(values: np.ndarray, coordinates: np.ndarray, axis: int, *, cubic: bool) -> np.ndarray:
    """Samples linearly or cubically at coordinates that may lie outside. Pillow's cubic filter is a softer one."""
    taps = np.floor(coordinates).astype(int) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    distance = abs(taps - coordinates)
    if cubic:  # Keys' kernel, with PyTorch's a = -0.75.
        near = (1.25 * distance - 2.25) * distance**2 + 1
        far = -0.75 * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, far)
    else:
        weights = 1 - distance
    is_inside = (taps >= 0) & (taps < values.shape[axis])
    weights = (weights * is_inside).astype(np.float32)
    terms = [
        values.take(tap, axis, mode="clip") * _along(axis, weight) for tap, weight in zip(taps, weights, strict=True)
    ]
    return np.sum(terms, axis=0)


def _along(axis: int, weights: np.ndarray) -> np.ndarray:
    """Shapes a vector so that it broadcasts along one axis of [height, width, channels]."""
    return weights[:, None, None] if axis == 0 else weights[:, None]
