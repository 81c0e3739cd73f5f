"""Bilinear resampling of arrays [height, width, channels], with half-pixel centres and no antialiasing."""

import numpy as np


def centres(old: int, new: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


def sampled(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    before = coordinates.astype(int)
    share = (coordinates - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return values.take(before, axis) * (1 - share) + values.take(before + 1, axis, mode="clip") * share
