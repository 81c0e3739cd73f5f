"""The ways in which `embed` makes one vector of an input's tokens. This file imports no JAX."""

from typing import Literal, get_args

import numpy as np

Pool = Literal["mean", "last"]
POOLS = get_args(Pool)


def pooled(features: np.ndarray, pool: Pool | None) -> np.ndarray:
    """Takes tokens [tokens, width], or an embedding [width], which stays as it is."""
    if pool is None or features.ndim == 1:
        return features
    # A view would keep all the tokens in memory.
    return features.mean(axis=0) if pool == "mean" else features[-1].copy()
