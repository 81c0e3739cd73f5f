"""UniTok's encoder, decoder and text tower. Pictures are [batch, height, width, channels]."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import AttentionMask, convolve_depthwise, convolve_doubled
from jaxmodels.layers.convolution import Conv
from jaxmodels.layers.execution import rematerialized
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.projection.embedder import Embedder
from jaxmodels.layers.stacked import StackedLayers, call_block
from jaxmodels.layers.transformer import MLP, TransformerBlock, exact_gelu
from jaxmodels.layers.variables import Constant, random_weight
from jaxmodels.models.unitok.config import TextConfig, TowerConfig, TransformerConfig
from jaxmodels.parallel.sharding import constrain

_ALL_SIDES = ((1, 1), (1, 1))
_conv = functools.partial(Conv, size=3, padding=_ALL_SIDES, bias=True)
_norm = functools.partial(LayerNorm, bias=True)


class GeGLU(FeedForward):
    """A gated MLP with a norm of its own. Unlike the rest of the model, it uses the tanh form of GELU."""

    def __init__(self, hidden_size: int, intermediate_size: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(hidden_size, intermediate_size, jax.nn.gelu, bias=True, rngs=rngs)
        self.norm = _norm(hidden_size)

    def __call__(self, x: Array) -> Array:
        return super().__call__(self.norm(x))


class Up(Conv):
    """Repeats each pixel four times, then convolves. Summing the taps that meet one pixel saves 5/9 of the work."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, 3, bias=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        assert self.bias is not None
        kernel = self.kernel[...].astype(jnp.float32)
        for axis in range(2):
            first, middle, last = jnp.unstack(kernel, axis=axis)
            kernel = jnp.stack([first, first + middle, middle + last, last], axis)
        return convolve_doubled(x, kernel.astype(x.dtype)) + self.bias[...].astype(x.dtype)


class InvertedBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, rngs: nnx.Rngs) -> None:
        self.pre_norm = _norm(inputs)
        self.expand = linear(inputs, 4 * outputs, (), rngs=rngs)
        self.depthwise = _conv(4 * outputs, None, stride=stride, rngs=rngs)
        self.reduce = linear(4 * outputs, outputs, (), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return x + self.branch(x)

    def branch(self, x: Array, resample: Callable[[Array], Array] | None = None) -> Array:
        x = exact_gelu(self.expand(self.pre_norm(x)))
        if resample is not None:
            x = resample(x)
        return self.reduce(exact_gelu(self.depthwise(x)))


class HalvingBlock(InvertedBlock):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, stride=2, rngs=rngs)
        self.shortcut = linear(inputs, outputs, (), rngs=rngs) if inputs != outputs else None

    def __call__(self, x: Array) -> Array:
        # The mean of the real pixels in each 3 by 3 window. Only the first row and column reach past the edge.
        rows, columns = (np.where(np.arange(length // 2), 3, 2) for length in x.shape[1:3])
        sums = convolve_depthwise(x, jnp.ones((3, 3, 1, x.shape[-1]), x.dtype), 2, _ALL_SIDES)
        pooled = sums / jnp.asarray(np.outer(rows, columns)[..., None], x.dtype)
        shortcut = self.shortcut(pooled) if self.shortcut else pooled
        return shortcut + self.branch(x)


class DoublingBlock(InvertedBlock):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, rngs=rngs)
        self.up = Up(4 * outputs, 4 * outputs, rngs=rngs)
        self.shortcut = Up(inputs, outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.shortcut(x) + self.branch(x, self.up)


class Stage(nnx.Module):
    def __init__(self, first: type[InvertedBlock], inputs: int, outputs: int, depth: int, *, rngs: nnx.Rngs) -> None:
        self.first = first(inputs, outputs, rngs=rngs)
        block = functools.partial(InvertedBlock, outputs, outputs)
        self.stacked_layers = StackedLayers(block, depth - 1, rngs=rngs) if depth > 1 else None

    def __call__(self, x: Array) -> Array:
        x = rematerialized(call_block)(self.first, constrain(x))
        return self.stacked_layers(x) if self.stacked_layers else x


class VisionTransformer(nnx.Module):
    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        mlp = functools.partial(GeGLU, config.hidden_size, config.intermediate_size)
        block = functools.partial(TransformerBlock, config.hidden_size, config.heads, mlp, 1e-6)
        self.stacked_layers = StackedLayers(block, config.depth, rngs=rngs)
        self.final_norm = _norm(config.hidden_size)

    def __call__(self, x: Array) -> Array:
        return self.final_norm(self.stacked_layers(x.astype(self.final_norm.scale.dtype)))


class Encoder(nnx.Module):
    def __init__(self, config: TowerConfig, *, rngs: nnx.Rngs) -> None:
        outer = config.outer
        inner = config.inner
        hidden_size = config.transformer.hidden_size
        self.stem_in = _conv(3, outer, stride=2, rngs=rngs)
        self.stem_norm = _norm(outer)
        self.stem_out = _conv(outer, outer, rngs=rngs)
        self.outer = Stage(HalvingBlock, outer, outer, config.outer_depth, rngs=rngs)
        self.inner = Stage(HalvingBlock, outer, inner, config.inner_depth, rngs=rngs)
        self.pool_norm = _norm(inner)
        self.pool = _conv(inner, hidden_size, stride=2, rngs=rngs)
        self.offset = Constant(jnp.zeros((1, 1, hidden_size)))
        self.transformer = VisionTransformer(config.transformer, rngs=rngs)

    def __call__(self, pixels: Array) -> Array:
        x = self.stem_in(pixels.astype(self.stem_in.kernel.dtype))
        x = self.stem_out(exact_gelu(self.stem_norm(x)))
        x = self.inner(self.outer(x))
        x = self.pool(self.pool_norm(x))
        return self.transformer(x.reshape(len(x), -1, x.shape[-1]) + self.offset[...])


class Decoder(nnx.Module):
    def __init__(self, config: TowerConfig, *, rngs: nnx.Rngs) -> None:
        outer = config.outer
        inner = config.inner
        self.transformer = VisionTransformer(config.transformer, rngs=rngs)
        self.unpool = Up(config.transformer.hidden_size, inner, rngs=rngs)
        self.inner = Stage(DoublingBlock, inner, inner, config.inner_depth, rngs=rngs)
        self.outer = Stage(DoublingBlock, inner, outer, config.outer_depth, rngs=rngs)
        self.exit_in = Up(outer, outer, rngs=rngs)
        self.exit_norm = _norm(outer)
        self.exit_out = _conv(outer, 3, rngs=rngs)

    def __call__(self, features: Array) -> Array:
        """Returns the float32 picture, not yet clamped."""
        side = math.isqrt(features.shape[1])
        x = self.transformer(features).reshape(len(features), side, side, -1)
        x = self.outer(self.inner(self.unpool(x)))
        x = exact_gelu(self.exit_norm(self.exit_in(x)))
        return constrain(self.exit_out(x.astype(jnp.float32)))


class TextEncoder(nnx.Module):
    def __init__(self, config: TextConfig, *, rngs: nnx.Rngs) -> None:
        text = config.transformer
        hidden_size = config.transformer.hidden_size
        self.embedder = Embedder()
        self.embedder.add_token_embeddings(config.vocab_size, hidden_size, rngs=rngs)
        self.positions = random_weight((config.max_position_embeddings, hidden_size), (), hidden_size, rngs)
        mlp = functools.partial(MLP, hidden_size, text.intermediate_size, hidden_size, exact_gelu)
        block = functools.partial(TransformerBlock, hidden_size, text.heads, mlp, 1e-5)
        self.stacked_layers = StackedLayers(block, text.depth, rngs=rngs)
        self.final_norm = _norm(hidden_size, 1e-5)
        self.projection = linear(hidden_size, config.embedding, bias=False, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        x = self.embedder.embed(ids, self.positions.dtype) + self.positions[...]
        x = self.final_norm(self.stacked_layers(x, AttentionMask(causal=True)))
        # The end token has the largest id.
        at_end_token = jnp.take_along_axis(x, ids.argmax(axis=1)[:, None, None], axis=1)[:, 0]
        return self.projection(at_end_token)
