"""The modules under the user's own jit and grad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.layers.variables import keep_float32, named_variables
from tests.support import FAMILIES, FIXTURES, MULTIMODAL, error, recorded, tiny

forward = jax.jit(lambda module, ids, positions: module(ids, positions))


@jax.jit
def gradients(module, ids, positions, scored):
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)

    def loss(parameters):
        logprobs = jax.nn.log_softmax(nnx.merge(graph, parameters, rest)(ids, positions))
        return jnp.sum(logprobs[..., 9] * scored)

    return jax.grad(loss)(parameters)


def test_changing_an_abstract_module_leaves_the_next_one_alone():
    checkpoint = open_checkpoint(FIXTURES / "llama")
    arguments = checkpoint.family, checkpoint.config(["decoder"])
    module = abstract_module(*arguments)
    before = repr(module)
    module.layer_0.mlp.linear.add_lora(2, ())
    keep_float32(module)
    for variable in named_variables(module).values():
        variable.set_value(np.zeros(1))
    assert repr(abstract_module(*arguments)) == before != repr(module)


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_and_packing_do_not_move_an_example(family):
    ids, want = recorded(family)["token_ids"][0, :12], recorded(family)["logits"][0, :12]
    other, pad, count = np.arange(20, 28), np.full(8, -1), np.arange(12)
    tokens = np.stack([np.r_[ids, other], np.r_[other, ids], np.r_[other, ids]])
    positions = np.stack([np.r_[count, pad], np.r_[pad, count], np.r_[count[:8], count]])
    right_padded, left_padded, packed = forward(tiny(family).module, tokens, positions)
    for logits in (right_padded[:12], left_padded[8:], packed[8:]):
        assert error(logits, want) < 5e-5


@pytest.mark.parametrize("family", [*MULTIMODAL, "qwen3_5_moe"])
def test_gradients_ignore_padding_and_reach_the_owner_of_shared_keys(family):
    module, ids, count, pad = tiny(family).module, np.arange(20, 36), np.arange(12), np.full(4, -1)
    left, right = (
        gradients(module, tokens[None], positions[None], positions[None] >= 0)
        for tokens, positions in ((np.roll(ids, 4), np.r_[pad, count]), (ids, np.r_[count, pad]))
    )
    chex.assert_tree_all_finite(left)
    flat_left, flat_right = (np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(each)]) for each in (left, right))
    assert error(flat_left, flat_right) < 1e-4

    if family not in MULTIMODAL:
        return
    # With the owner's own attention silenced, only the sharing layer leads from its keys to the loss.
    silenced = nnx.clone(module)
    output = silenced.layer_1.attn.attn_vec_einsum.w
    output.set_value(output[...] * 0)
    positions = np.r_[count, pad][None]
    assert np.abs(gradients(silenced, ids[None], positions, positions >= 0).layer_1.attn.kv_einsum.w[...]).max() > 1e-4
