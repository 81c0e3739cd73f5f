"""Gemma's per-layer table in the host's memory, against the same table on the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmodels import InputError
from jaxmodels.layers.projection.embedder import PER_LAYER_TABLE, GemmaEmbedder
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.layers.projection.weight_types import FloatWeight, GroupedInt8Weight, Int4Weight, Int8Weight
from jaxmodels.layers.variables import named_variables
from jaxmodels.parallel.sharding import Devices

SHAPE = (24, 3, 64)
PLACEHOLDER = 7
TOKENS = np.array([[1, 23, PLACEHOLDER], [24, 30, 5], [0, 2, 2], [9, 8, 22]], np.int32)
ROW_NUMBERS = np.array([[1, 23, 0], [0, 0, 5], [0, 2, 2], [9, 8, 22]], np.int32)
FLOATS = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
EMBEDDINGS = np.random.default_rng(1).normal(size=(*TOKENS.shape, 8)).astype(np.float32)
INT4 = Int4Weight.quantize(FLOATS, (-1,))
TABLES = {
    "float": FloatWeight(FLOATS),
    "int8": Int8Weight.quantize(FLOATS, (-1,)),
    "int4": INT4,
    "grouped int8": GroupedInt8Weight((FLOATS * 20).astype(np.int8), INT4.scale, INT4.offset),
}


def embedders(weight):
    """Returns one with the table among its variables, and one with it on the host."""
    plain = GemmaEmbedder()
    plain.add_per_layer_embeddings(SHAPE, 8, 1e-6, placeholder_ids=(PLACEHOLDER,), rngs=nnx.Rngs(0))
    if isinstance(weight, FloatWeight):
        plain.per_layer_embeddings[...] = jnp.asarray(weight.values)
    else:
        plain.set_quantized(PER_LAYER_TABLE, jax.tree.map(jnp.asarray, weight))
    on_host = nnx.clone(plain)
    on_host.use_host_table(HostTable("table", weight, lambda: weight))
    return plain, on_host


def inputs(embedder, tokens, embeddings):
    return embedder.per_layer_inputs(tokens, embeddings)


@pytest.mark.parametrize("weight_type", TABLES)
def test_sent_and_fetched_rows_give_the_same_inputs(weight_type):
    plain, on_host = embedders(TABLES[weight_type])
    assert not any(name.startswith(PER_LAYER_TABLE) for name in named_variables(on_host))
    want = jax.jit(inputs)(plain, TOKENS, EMBEDDINGS)
    np.testing.assert_allclose(jax.jit(inputs)(on_host, TOKENS, EMBEDDINGS), want, atol=1e-5)

    np.testing.assert_array_equal(on_host.ids_in_table(TOKENS), ROW_NUMBERS)
    on_host.receive_rows(on_host.host_table.gather(ROW_NUMBERS))
    traced = jax.jit(inputs).trace(on_host, TOKENS, EMBEDDINGS)
    assert "callback" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    np.testing.assert_allclose(jax.jit(inputs)(on_host, TOKENS, EMBEDDINGS), want, atol=1e-5)


def test_each_device_fetches_only_its_own_rows(monkeypatch):
    plain, on_host = embedders(INT4)
    want = jax.jit(inputs)(plain, TOKENS, EMBEDDINGS)
    asked = []
    gather = HostTable.gather
    monkeypatch.setattr(HostTable, "gather", lambda table, ids: asked.append(ids.shape) or gather(table, ids))
    with Devices.choose("fsdp=2,tensor=2", False, 4).scope():
        sharded = jax.jit(inputs)(jax.device_get(on_host), TOKENS, EMBEDDINGS)
    np.testing.assert_allclose(sharded, want, atol=1e-5)
    assert asked == [(2, 3)] * 4
    pmapped = jax.pmap(inputs, in_axes=(None, 0, 0))(on_host, TOKENS[:, None], EMBEDDINGS[:, None])
    np.testing.assert_allclose(np.asarray(pmapped)[:, 0], want, atol=1e-5)


def test_a_released_table_is_read_again():
    reads = []
    table = HostTable("table", INT4, lambda: reads.append(None) or INT4)
    assert table.abstract_rows(TOKENS).values.shape == (*TOKENS.shape, 3, 32)
    assert not reads
    table.gather(ROW_NUMBERS)
    table.gather(ROW_NUMBERS)
    table.release()
    np.testing.assert_array_equal(table.gather(ROW_NUMBERS).scale, INT4.scale[ROW_NUMBERS])
    assert len(reads) == 2


def test_fetching_says_when_jax_has_no_cpu(monkeypatch):
    def no_such_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", no_such_backend)
    with pytest.raises(InputError, match="JAX_PLATFORMS"):
        HostTable("table", INT4, lambda: INT4).fetch(ROW_NUMBERS)
