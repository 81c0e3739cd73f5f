"""The plain transformer block, with LayerNorms and biases.

Axes: D hidden size, C query, key or value, N heads, H head_dim.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.rope import rotate
from jaxmodels.layers.backend import AttentionMask, attend
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.projection.einsum import Einsum, linear

_SEES_ALL = AttentionMask()


def exact_gelu(x: Array) -> Array:
    """Computes GELU with erf, as PyTorch does. JAX's own uses erfc, which is half as fast on a CPU."""
    x_float32 = x.astype(jnp.float32)
    return (x_float32 / 2 * (1 + jax.lax.erf(x_float32 * 2**-0.5))).astype(x.dtype)


class FusedQKVAttention(nnx.Module):
    """Attention with one fused QKV projection. It returns the heads side by side, as [B, T, N * H]."""

    def __init__(self, hidden_size: int, heads: int, head_dim: int, *, rngs: nnx.Rngs) -> None:
        self.qkv = Einsum("D,CNHD", (3, heads, head_dim, hidden_size), ("heads", None, "embed"), bias=True, rngs=rngs)

    def __call__(self, x: Array, mask: AttentionMask = _SEES_ALL, angles: Array | None = None) -> Array:
        queries, keys, values = jnp.unstack(self.qkv(x), axis=2)
        if angles is not None:
            queries = rotate(queries, angles)
            keys = rotate(keys, angles)
        attended = attend(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask, queries.shape[-1] ** -0.5)
        return attended.reshape(*x.shape[:2], -1)


class MLP(nnx.Module):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        outputs: int,
        activation: Callable[[Array], Array],
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = activation
        self.up = linear(hidden_size, intermediate_size, ("embed", "mlp"), rngs=rngs)
        self.down = linear(intermediate_size, outputs, ("mlp", "embed"), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.down(self.activation(self.up(x)))


class TransformerBlock(nnx.Module):
    def __init__(
        self, hidden_size: int, heads: int, make_mlp: Callable[..., nnx.Module], eps: float, *, rngs: nnx.Rngs
    ) -> None:
        self.norm1 = LayerNorm(hidden_size, eps, bias=True)
        self.norm2 = LayerNorm(hidden_size, eps, bias=True)
        self.attn = FusedQKVAttention(hidden_size, heads, hidden_size // heads, rngs=rngs)
        self.attn_out = linear(hidden_size, hidden_size, ("heads", "embed"), rngs=rngs)
        self.mlp = make_mlp(rngs=rngs)

    def __call__(self, x: Array, mask: AttentionMask = _SEES_ALL, angles: Array | None = None) -> Array:
        x += self.attn_out(self.attn(self.norm1(x), mask, angles))
        return x + self.mlp(self.norm2(x))
