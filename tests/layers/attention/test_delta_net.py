"""The layer against a plain version that takes one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.layers.attention.cache import LayerInputs, LayerState
from jaxmodels.layers.attention.delta_net import DeltaNet
from jaxmodels.layers.specs import DeltaSpec
from tests.support import error


def plain(layer, x, positions):
    """Takes one row, for a layer with two key heads and four value heads, all of size 4."""
    taps = layer.taps[...]

    def step(carry, token):
        x, position = token
        window, state = jax.tree.map(lambda array: jnp.where(position == 0, 0, array), carry)
        window = jnp.concatenate([window[1:], layer.qkv(x[None])])
        queries, keys, values = jnp.split(jax.nn.silu((window * taps).sum(axis=0)).reshape(8, 4), [2, 4])
        queries, keys = (
            jnp.repeat(heads / jnp.sqrt((heads**2).sum(axis=1, keepdims=True) + 1e-6), 2, axis=0)
            for heads in (queries, keys)
        )
        decay_rates = jnp.exp(layer.log_decay_scale[...]) * jax.nn.softplus(layer.decay(x) + layer.decay_bias[...])
        state *= jnp.exp(-decay_rates)[:, None, None]
        correction = jax.nn.sigmoid(layer.rate(x))[:, None] * (values - jnp.einsum("nk,nkv->nv", keys, state))
        state += jnp.einsum("nk,nv->nkv", keys, correction)
        attended = layer.output_norm(jnp.einsum("nk,nkv->nv", queries / 2, state))
        return (window, state), layer.output(attended.ravel() * jax.nn.silu(layer.gate(x)))

    return jax.lax.scan(step, (jnp.zeros_like(taps), jnp.zeros((4, 4, 4))), (x, positions))[1]


def test_a_packed_and_padded_row_has_the_plain_output_and_gradients():
    layer = DeltaNet(DeltaSpec(8, 2, 4, 4, 4, 4, 1e-6), rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(14, 8)).astype("f")
    positions = np.int32([*range(5), *range(7), -1, -1])

    def chunked(layer, x, positions):
        inputs = LayerInputs(positions[None], rope_positions=positions[None])
        return layer(x[None], inputs, LayerState(None, None))[0][0]

    def with_gradients(function, layer):
        y, pull_back = jax.vjp(lambda layer, x: function(layer, x, positions)[:12], layer, x)
        return jax.tree.leaves((y, pull_back(y)))

    jitted = jax.jit(with_gradients, static_argnums=0)
    for got, want in zip(jitted(chunked, layer), jitted(plain, layer), strict=True):
        assert error(got, want) < 1e-4
