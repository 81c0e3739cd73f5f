"""Rounding weights to int8, symmetrically, with a scale per output channel. It takes NumPy or JAX arrays."""

from typing import Any

import ml_dtypes


def channel_scales(weights: Any, input_axes: tuple[int, ...]) -> Any:
    """They keep the weights' rank, and are exact in bfloat16, so that both compute dtypes use the same ones."""
    largest = abs(weights).max(axis=input_axes, keepdims=True).clip(min=1e-30)
    # The margin stops the cast from rounding a scale down, which would push a weight past 127.
    return (largest * ((1 + 2**-8) / 127)).astype(ml_dtypes.bfloat16).astype("float32")


def to_int8(weights: Any, scales: Any) -> Any:
    return (weights / scales).round().astype("int8")
