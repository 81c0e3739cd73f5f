import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmodels.layers.experts import load_balancing_loss, route
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.models.qwen3_5.model import MixtureOfExperts
from jaxmodels.parallel.sharding import Devices, weight_sharding
from tests.support import error

LAYER = MixtureOfExperts(12, ExpertsSpec(count=8, top_k=2, intermediate_size=10), 6, rngs=nnx.Rngs(0))
# The offset sends most tokens to the same experts, which then take several blocks.
X = np.random.default_rng(0).normal(1.5, 1, (4, 25, 12)).astype("f")
REAL = np.arange(25) < np.array([[25], [3], [0], [20]])


def by_every_expert(layer, x, real):
    probabilities = jax.nn.softmax(layer.router(x))
    shares = jnp.where(probabilities >= jnp.sort(probabilities)[..., -2:-1], probabilities, 0)
    results = jax.vmap(lambda expert: expert(x), out_axes=2)(layer.experts)
    routed = (results * (real[..., None] * shares / shares.sum(axis=-1, keepdims=True))[..., None]).sum(axis=2)
    return routed + layer.shared(x) * jax.nn.sigmoid(layer.shared_gate(x))


def by_routing(layer, x, real):
    return layer(x, real)[0]


def with_gradients(function):
    def run(layer, x):
        y, pull_back = jax.vjp(lambda layer, x: function(layer, x, REAL), layer, x)
        return jax.tree.leaves((y, pull_back(y)))

    return jax.jit(run)(LAYER, X)


@pytest.mark.parametrize("mesh", [None, "data=2,fsdp=2,tensor=2", "data=4"])
def test_values_and_gradients_equal_those_of_running_every_expert(mesh):
    want = with_gradients(by_every_expert)
    with Devices.choose(mesh, False, None).scope():
        got = with_gradients(by_routing)
    assert max(map(error, got, want)) < 1e-5


def test_an_expert_that_no_token_chooses_is_never_run():
    token, poisoned = X[:1, :1], nnx.clone(LAYER)
    unchosen = np.argsort(LAYER.router(token)[0, 0])[:-2]
    poisoned.experts.linear.w.set_value(LAYER.experts.linear.w[...].at[unchosen].set(np.nan))
    np.testing.assert_array_equal(*(jax.jit(by_routing)(each, token, REAL[:1, :1]) for each in (poisoned, LAYER)))


def test_each_device_holds_whole_experts():
    mesh, weight = Devices.choose("data=2,fsdp=2,tensor=2", False, 8).mesh, LAYER.experts.gating_einsum.w
    assert weight_sharding(weight.get_metadata()["axes"], weight.shape, mesh).shard_shape(weight.shape) == (
        2,
        2,
        10,
        12,
    )


def test_the_load_balancing_loss_is_k_for_an_even_load_and_ignores_padding():
    def loss(logits, real):
        return load_balancing_loss([route(logits, 2, real)[1]] * 3)

    even = 5 * (np.eye(8) + np.roll(np.eye(8), 1, axis=1))[None]
    assert loss(even, np.ones((1, 8), bool)) == pytest.approx(2)
    # Every token then takes the first two experts, which share 2 e^5 / (2 e^5 + 6) of the probability.
    assert loss(even, np.arange(8)[None] < 1) == pytest.approx(8 * 2 * np.e**5 / (2 * np.e**5 + 6))
