"""MobileNetV5 over [batch, height, width, channels]. What timm calls `bn` is an RMSNorm over channels."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import AttentionMask, attend
from jaxmodels.layers.convolution import Conv
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import Dense
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.models.gemma3n.mobilenet_spec import (
    BlockSpec,
    EdgeSpec,
    InvertedSpec,
    MobileNetSpec,
    MultiQuerySpec,
    RepeatedBlocks,
)
from jaxmodels.parallel.sharding import Axes

_WIDENING = ("embed", "mlp")
_NARROWING = ("mlp", "embed")


def _pointwise(inputs: int, outputs: int, axes: Axes, rngs: nnx.Rngs) -> Dense:
    return Dense("I,IO", (inputs, outputs), axes, rngs=rngs)


class ConvNorm(nnx.Module):
    def __init__(self, conv: Conv | Dense, channels: int) -> None:
        self.conv = conv
        self.bn = RMSNorm(channels)

    def __call__(self, x: Array) -> Array:
        return self.bn(self.conv(x))


class EdgeResidual(nnx.Module):
    def __init__(self, spec: EdgeSpec, *, rngs: nnx.Rngs) -> None:
        self.skip = spec.skip
        self.conv_exp = Conv(spec.inputs, spec.intermediate_size, spec.kernel, spec.stride, rngs=rngs)
        self.conv_pwl = _pointwise(spec.intermediate_size, spec.outputs, _NARROWING, rngs)
        self.bn1 = RMSNorm(spec.intermediate_size)
        self.bn2 = RMSNorm(spec.outputs)

    def __call__(self, x: Array) -> Array:
        y = jax.nn.gelu(self.bn1(self.conv_exp(x)))
        y = self.bn2(self.conv_pwl(y))
        return x + y if self.skip else y


class InvertedResidual(nnx.Module):
    def __init__(self, spec: InvertedSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        if spec.start_kernel:
            stride = 1 if spec.mid_kernel else spec.stride
            self.dw_start = ConvNorm(Conv(spec.inputs, None, spec.start_kernel, stride, rngs=rngs), spec.inputs)
        self.pw_exp = ConvNorm(_pointwise(spec.inputs, spec.intermediate_size, _WIDENING, rngs), spec.intermediate_size)
        if spec.mid_kernel:
            depthwise = Conv(spec.intermediate_size, None, spec.mid_kernel, spec.stride, rngs=rngs)
            self.dw_mid = ConvNorm(depthwise, spec.intermediate_size)
        self.pw_proj = ConvNorm(_pointwise(spec.intermediate_size, spec.outputs, _NARROWING, rngs), spec.outputs)
        if spec.layer_scale:
            self.layer_scale = nnx.Param(jnp.ones(spec.outputs))

    def __call__(self, x: Array) -> Array:
        y = self.dw_start(x) if self.spec.start_kernel else x
        y = jax.nn.gelu(self.pw_exp(y))
        if self.spec.mid_kernel:
            y = jax.nn.gelu(self.dw_mid(y))
        y = self.pw_proj(y)
        if self.spec.layer_scale:
            y *= self.layer_scale[...]
        return x + y if self.spec.skip else y


class SharedHead(nnx.Module):
    """The one head of keys or of values, from a grid that may first be made coarser."""

    def __init__(self, spec: MultiQuerySpec, size: int, *, rngs: nnx.Rngs) -> None:
        self.strided = spec.kv_stride > 1
        if self.strided:
            self.down_conv = Conv(spec.inputs, None, spec.kernel, spec.kv_stride, rngs=rngs)
            self.norm = RMSNorm(spec.inputs)
        self.proj = _pointwise(spec.inputs, size, ("embed", None), rngs)

    def __call__(self, x: Array) -> Array:
        if self.strided:
            x = self.norm(self.down_conv(x))
        y = self.proj(x)
        return y.reshape(len(y), 1, -1, y.shape[-1])


class MultiQueryAttention(nnx.Module):
    def __init__(self, spec: MultiQuerySpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.norm = RMSNorm(spec.inputs)
        self.query = Dense("D,DNH", (spec.inputs, spec.heads, spec.key_size), ("embed", "heads", None), rngs=rngs)
        self.key = SharedHead(spec, spec.key_size, rngs=rngs)
        self.value = SharedHead(spec, spec.value_size, rngs=rngs)
        self.output = Dense("NH,NHD", (spec.heads, spec.value_size, spec.outputs), ("heads", None, "embed"), rngs=rngs)
        self.layer_scale = nnx.Param(jnp.ones(spec.outputs))

    def __call__(self, x: Array) -> Array:
        normed = self.norm(x)
        queries = self.query(normed.reshape(len(x), -1, x.shape[-1]))
        attended = attend(queries, self.key(normed), self.value(normed), AttentionMask(), self.spec.key_size**-0.5)
        y = self.output(attended).reshape(*x.shape[:-1], -1) * self.layer_scale[...]
        return x + y if self.spec.skip else y


class FusionAdapter(nnx.Module):
    """Joins the last two stages into a grid of tokens."""

    def __init__(self, spec: MobileNetSpec, *, rngs: nnx.Rngs) -> None:
        self.resolution = spec.resolution
        self.ffn = InvertedResidual(spec.fusion, rngs=rngs)
        self.norm = RMSNorm(spec.hidden_size)

    def __call__(self, fine: Array, coarse: Array) -> Array:
        batch, height, width, _ = fine.shape
        size = self.resolution
        rows = jnp.arange(height) * coarse.shape[1] // height
        columns = jnp.arange(width) * coarse.shape[2] // width
        x = self.ffn(jnp.concatenate([fine, coarse[:, rows][:, :, columns]], axis=-1))
        if height % size or width % size:
            x = jax.image.resize(x, (batch, size, size, x.shape[-1]), "bilinear", antialias=False)
        else:
            x = x.reshape(batch, size, height // size, size, width // size, -1).mean(axis=(2, 4))
        return self.norm(x)


def _block(spec: BlockSpec, rngs: nnx.Rngs) -> EdgeResidual | InvertedResidual | MultiQueryAttention:
    match spec:
        case EdgeSpec():
            return EdgeResidual(spec, rngs=rngs)
        case InvertedSpec():
            return InvertedResidual(spec, rngs=rngs)
        case MultiQuerySpec():
            return MultiQueryAttention(spec, rngs=rngs)


def _once(run: RepeatedBlocks, *, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(*(_block(spec, rngs) for spec in run.blocks))


def _repeated(run: RepeatedBlocks, rngs: nnx.Rngs) -> nnx.Sequential | StackedLayers:
    once = functools.partial(_once, run)
    return once(rngs=rngs) if run.repeats == 1 else StackedLayers(once, run.repeats, rngs=rngs)


class MobileNetV5(nnx.Module):
    def __init__(self, spec: MobileNetSpec, *, rngs: nnx.Rngs) -> None:
        self.conv_stem = ConvNorm(Conv(3, spec.stem, 3, 2, bias=True, rngs=rngs), spec.stem)
        self.stages = nnx.List([nnx.List([_repeated(run, rngs) for run in stage]) for stage in spec.stages])
        self.msfa = FusionAdapter(spec, rngs=rngs)

    def __call__(self, pixels: Array) -> Array:
        """Encodes pixels [B, height, width, 3] in 0..1 into tokens [B, T, D] in row order."""
        x = jax.nn.gelu(self.conv_stem(pixels.astype(self.conv_stem.bn.scale.dtype)))
        outputs = []
        for stage in self.stages:
            for run in stage:
                x = run(x)
            outputs.append(x)
        grid = self.msfa(*outputs[-2:])
        return grid.reshape(len(grid), -1, grid.shape[-1])
