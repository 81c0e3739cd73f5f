"""Convolutions over [batch, height, width, channels]."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmodels.layers.backend import Padding, convolve, convolve_depthwise
from jaxmodels.layers.execution import kept
from jaxmodels.layers.variables import random_weight


class Conv(nnx.Module):
    """A convolution, depthwise if `outputs` is None. The default padding is TensorFlow's SAME."""

    def __init__(
        self,
        inputs: int,
        outputs: int | None,
        size: int,
        stride: int = 1,
        *,
        padding: Padding | None = None,
        bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride = stride
        self.padding = padding
        self.depthwise = outputs is None
        shape = (size, size, 1, inputs) if outputs is None else (size, size, inputs, outputs)
        self.kernel = random_weight(shape, (), size * size * shape[2], rngs)
        self.bias = nnx.Param(jnp.zeros(shape[-1])) if bias else None

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...].astype(x.dtype)
        padding = self.padding or lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (self.stride,) * 2, "SAME")
        convolution = convolve_depthwise if self.depthwise else convolve
        y = kept(convolution(x, kernel, self.stride, padding))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class CausalConv1d(nnx.Module):
    """A causal depthwise convolution over [batch, time, channels]. The last tap is the current step."""

    def __init__(self, channels: int, size: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = random_weight((size, 1, channels), (), size, rngs)

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...].astype(x.dtype)
        return convolve_depthwise(x[:, None], kernel[None], 1, ((0, 0), (len(kernel) - 1, 0)))[:, 0]
