"""Sapiens2's heads, which turn the grid of patch tokens into maps [batch, height, width, channels]."""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import convolve_doubled
from jaxmodels.layers.convolution import Conv
from jaxmodels.layers.execution import rematerialized
from jaxmodels.layers.norms import instance_normalize
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.variables import keep_float32, random_weight
from jaxmodels.models.sapiens2.config import HeadConfig, ScaleConfig
from jaxmodels.parallel.sharding import constrain


class TransposedConv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = random_weight((4, 4, inputs, outputs), (), 4 * inputs, rngs)

    def __call__(self, x: Array) -> Array:
        return convolve_doubled(x, self.kernel[...][::-1, ::-1].astype(x.dtype))


class ShuffledConv(Conv):
    """Makes four times the channels, and spreads each four over a square of pixels."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, 4 * outputs, 3, bias=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        batch, height, width, _ = x.shape
        squares = super().__call__(x).reshape(batch, height, width, -1, 2, 2)
        return squares.transpose(0, 1, 4, 2, 5, 3).reshape(batch, 2 * height, 2 * width, -1)


class ScaleBranch(nnx.Module):
    """Estimates one number for each picture."""

    def __init__(self, config: ScaleConfig, *, rngs: nnx.Rngs) -> None:
        self.depth = len(config.widths) - 1
        for index, widths in enumerate(itertools.pairwise(config.widths)):
            setattr(self, f"layer_{index}", Conv(*widths, 1, stride=2, bias=True, rngs=rngs))
        linears = [linear(inputs, outputs, (), rngs=rngs) for inputs, outputs in itertools.pairwise(config.sizes)]
        self.linear_0, self.linear_1, self.linear_2 = linears
        keep_float32(*linears)  # Every point is divided by the result.
        for projection in linears:
            projection.default_lora_target = False

    def __call__(self, x: Array) -> Array:
        x = _run_layers((getattr(self, f"layer_{index}") for index in range(self.depth)), x)
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1).astype(jnp.float32)
        x = jax.nn.silu(self.linear_0(x))
        x = jax.nn.silu(self.linear_1(x))
        return self.linear_2(x)


class Head(nnx.Module):
    def __init__(self, config: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.depth = len(config.widths) - 1
        hidden_size = config.widths[0]
        mixing = functools.partial(Conv, size=3 if config.shuffles else 1, bias=True)
        doubling = ShuffledConv if config.shuffles else TransposedConv
        self.input_conv = mixing(hidden_size, hidden_size, rngs=rngs) if config.shuffles else None
        for index, widths in enumerate(itertools.pairwise(config.widths)):
            make_layer = doubling if index < config.doublings else mixing
            setattr(self, f"layer_{index}", make_layer(*widths, rngs=rngs))
        self.classifier = Conv(config.widths[-1], len(config.classes), 1, bias=True, rngs=rngs)
        self.scale = ScaleBranch(config.scale, rngs=rngs) if config.scale else None

    def __call__(self, x: Array) -> Array:
        layers = [getattr(self, f"layer_{index}") for index in range(self.depth)]
        if self.input_conv is not None:
            layers.insert(0, self.input_conv)
        maps = self.classifier(_run_layers(layers, x).astype(jnp.float32))
        if self.scale is None:
            return maps
        scale_map = jnp.broadcast_to(self.scale(x)[:, None, None], maps[..., :1].shape)
        return jnp.concatenate([maps, scale_map], axis=-1)


def _run_layers(layers: Iterable[nnx.Module], x: Array) -> Array:
    call = rematerialized(_activated)
    for layer in layers:
        x = call(layer, x)
    return x


def _activated(layer: nnx.Module, x: Array) -> Array:
    return constrain(jax.nn.silu(instance_normalize(layer(x))))
