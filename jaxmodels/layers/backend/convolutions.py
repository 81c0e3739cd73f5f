"""Convolutions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend.compiler import for_platform

Padding = Sequence[tuple[int, int]]


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, groups: int = 1) -> Array:
    """Convolves x [batch, height, width, channels] with a kernel [height, width, in, out]."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, feature_group_count=groups, precision=precision
    )


def convolve_doubled(x: Array, kernel: Array) -> Array:
    """Doubles the height and width: a 4 by 4 kernel slides over x with zeros put between its pixels.

    Each of an output square's four pixels meets only four of the taps, so no tap is multiplied by a zero.
    """

    def phase(row: int, column: int) -> Array:
        return convolve(x, kernel[row::2, column::2], 1, ((1 - row, row), (1 - column, column)))

    top = [phase(0, 0), phase(0, 1)]
    bottom = [phase(1, 0), phase(1, 1)]
    y = jnp.stack([jnp.stack(top, axis=3), jnp.stack(bottom, axis=3)], axis=2)
    return y.reshape(len(x), 2 * x.shape[1], 2 * x.shape[2], -1)


def convolve_depthwise(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Convolves each channel on its own, with a kernel [height, width, 1, channels]."""

    def shifted_sums(x: Array, kernel: Array) -> Array:
        # Twenty times as fast on a CPU as XLA's grouped convolution.
        padded = lax.optimization_barrier(jnp.pad(x.astype(jnp.float32), ((0, 0), *padding, (0, 0))))
        height = padded.shape[1] - kernel.shape[0] + 1
        width = padded.shape[2] - kernel.shape[1] + 1
        taps = [
            padded[:, i : i + height : stride, j : j + width : stride] * kernel[i, j, 0].astype(jnp.float32)
            for i in range(kernel.shape[0])
            for j in range(kernel.shape[1])
        ]
        return sum(taps[1:], taps[0]).astype(x.dtype)

    def grouped(x: Array, kernel: Array) -> Array:
        return convolve(x, kernel, stride, padding, groups=x.shape[-1])

    return for_platform(x, kernel, cpu=shifted_sums, default=grouped)
