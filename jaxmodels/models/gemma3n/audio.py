"""Gemma 3n's audio tower."""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmodels.layers.conformer import Conformer, Subsampler
from jaxmodels.models.gemma3n.config import AudioConfig


class CumulativeNorm(nnx.Module):
    """Normalises each frame of [batch, time, bins, channels] by the statistics of all frames up to it."""

    def __init__(self, channels: int, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(channels))

    def __call__(self, x: Array) -> Array:
        def running_mean(values: Array) -> Array:
            frames = jnp.arange(1, x.shape[1] + 1)[:, None, None]
            return jnp.cumsum(values.mean(axis=(2, 3), keepdims=True), axis=1) / frames

        # Each frame's distance is from its own running mean, which is not the textbook running variance.
        centred = x - running_mean(x.astype(jnp.float32))
        variance = running_mean(jnp.square(centred))
        return (centred * lax.rsqrt(variance + self.eps) * self.scale[...]).astype(x.dtype)


class AudioEncoder(nnx.Module):
    def __init__(self, config: AudioConfig, *, rngs: nnx.Rngs) -> None:
        self.reduction = config.reduction
        norm = functools.partial(CumulativeNorm, eps=config.subsampling_eps)
        self.feature = Subsampler(config.tower, norm, padding=((0, 2), (1, 1)), rngs=rngs)
        self.conformer = Conformer(config.tower, rngs=rngs)

    def __call__(self, mel: Array, valid: Array) -> tuple[Array, Array]:
        """Encodes a log-mel spectrogram [B, frames, bins] with its mask, into tokens [B, T, D] with theirs."""
        x = self.conformer(self.feature(mel, valid))
        return x[:, :: self.reduction], valid[:, :: 4 * self.reduction]
