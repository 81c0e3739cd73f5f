"""The accelerators' attention, as far as it can be run without one."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxmodels.layers.backend import AttentionMask, Lookahead, attend, kernels
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from tests.support import error

EXAMPLES = np.array([[1] * 100 + [2] * 140 + [0] * 16, [1] * 256], np.int32)
IN_PICTURE = np.isin(np.arange(256), [*range(20, 90), *range(110, 180)]) & np.array([[True], [False]])
CAUSAL = AttentionMask(causal=True, query_segments=EXAMPLES, key_segments=EXAMPLES)
SLIDING = replace(CAUSAL, window=200)
TWO_WAY = replace(SLIDING, lookahead=Lookahead.within(IN_PICTURE))
PADDED = AttentionMask.without_padding(np.arange(150) < np.array([[90], [0]]))


def arrays(kv_heads, size=128, dtype=np.float32, tokens=256):
    rng = np.random.default_rng(0)
    shapes = [(2, tokens, 4, size), *[(2, kv_heads, tokens, size)] * 2]
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def result_and_gradients(attention, mask, *arguments):
    def run(mask, *arguments):
        result, backward = jax.vjp(lambda *each: attention(*each, mask, scale=0.1), *arguments)
        return result, *backward(jnp.cos(result))

    return jax.jit(run)(mask, *arguments)


@pytest.mark.parametrize(
    ("mask", "inputs", "mesh"),
    [
        (CAUSAL, arrays(2), "data=1"),
        (SLIDING, arrays(2), "tensor=2"),
        (SLIDING, arrays(1), "fsdp=2,tensor=2"),
        (TWO_WAY, arrays(2), "data=1"),
        (TWO_WAY, arrays(2), "fsdp=2,tensor=2"),
        (PADDED, arrays(4, 72, tokens=150), "fsdp=2"),
        (AttentionMask(), arrays(2, 64, tokens=150), "data=1"),
        (AttentionMask(causal=True), arrays(2, 64, tokens=150), "data=1"),
    ],
)
def test_splash_in_interpret_mode(mask, inputs, mesh):
    want = result_and_gradients(attend, mask, *inputs)
    with Devices.choose(mesh, False, 2).scope():
        got = result_and_gradients(functools.partial(kernels.splash_attention, interpret=True), mask, *inputs)
    assert max(map(error, got, want)) < 1e-5


def lowered(platform, size, kv_heads=2, mask=SLIDING, tokens=256):
    gradient = jax.grad(lambda *each: attend(*each, mask, 0.1).astype("f").sum(), (0, 1, 2))
    traced = jax.jit(gradient).trace(*arrays(kv_heads, size, jnp.bfloat16, tokens))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_kernel_follows_the_platform_compiled_for_and_the_shapes():
    assert "tpu_custom_call" in lowered("tpu", 128)
    assert "tpu_custom_call" in lowered("tpu", 128, mask=TWO_WAY)
    assert "tpu_custom_call" in lowered("tpu", 72, mask=PADDED, tokens=150)
    assert "tpu_custom_call" not in lowered("tpu", 32) + lowered("cpu", 128) + lowered("cuda", 128)


@pytest.fixture
def host_with_cudnn(monkeypatch):
    monkeypatch.setattr(kernels, "_largest_cudnn_head", lambda: 128)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92_000)
    for check in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(cudnn, check, lambda capability: capability < "9", raising=False)


@pytest.fixture
def compiler_takes_it(monkeypatch):
    monkeypatch.setattr(kernels, "_compiles", lambda *_: True)


def test_cudnn_lowers_where_the_host_has_it(host_with_cudnn, compiler_takes_it):
    assert "CAUSAL" in lowered("cuda", 128)
    assert "__cudnn$fmha" not in lowered("cuda", 256)
    assert "__cudnn$fmha" in lowered("cuda", 72, mask=PADDED, tokens=150)
    assert "PADDING" in lowered("cuda", 64, mask=AttentionMask(), tokens=151)
    two_way = lowered("cuda", 128, mask=TWO_WAY)
    assert "NO_MASK" in two_way
    assert "CAUSAL" not in two_way


def test_a_kernel_that_the_compiler_refuses_gives_way_to_plain_attention_with_one_notice(host_with_cudnn, capsys):
    """The CPU's compiler truly refuses cuDNN."""
    kernels._try_compiling.cache_clear()
    assert "__cudnn$fmha" not in lowered("cuda", 128) + lowered("cuda", 128)
    assert capsys.readouterr().err.count("refused cudnn_attention for 256 queries with heads of 128") == 1


def test_splash_is_tried_on_the_compiler_too(capsys):
    assert not kernels._compiles(kernels.splash_attention, jax.devices()[0], *arrays(2), SLIDING)
    assert "plain attention is used" in capsys.readouterr().err
    interpreted = functools.partial(kernels.splash_attention, interpret=True)

    def asks_while_tracing(*arrays):
        return kernels._compiles(interpreted, jax.devices()[0], *arrays, SLIDING)

    with Devices.choose("fsdp=2", False, 2).scope():
        assert jax.jit(asks_while_tracing)(*arrays(2))


@pytest.mark.parametrize(
    ("kv_heads", "mesh", "mask", "shares"),
    [
        (1, "tensor=4", SLIDING, (2, 1, 1)),
        (2, "tensor=4", TWO_WAY, (2, 4, 2)),
        (2, "fsdp=2,tensor=2", replace(CAUSAL, window=128), (3, 2, 1)),
    ],
)
def test_cudnn_gets_whole_key_heads_on_any_mesh(monkeypatch, kv_heads, mesh, mask, shares):
    """Its own partitioner refuses keys that are split otherwise than queries, so it must never be asked."""
    by_xla, seen = jax.nn.dot_product_attention, set()

    def on_the_cpu(queries, keys, values, implementation, **rest):
        seen.add((len(queries), queries.shape[2], keys.shape[2]))
        return by_xla(queries, keys, values, **rest)

    # At this length, the window of 128 is cut into three bands, and each length needs padding.
    mask = jax.tree.map(lambda x: np.pad(x, ((0, 0), (0, 114))), mask)
    want = result_and_gradients(attend, mask, *arrays(kv_heads, tokens=370))
    monkeypatch.setattr(jax.nn, "dot_product_attention", on_the_cpu)
    monkeypatch.setattr(kernels, "can_use_cudnn", lambda *_: True)
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    with Devices.choose(mesh, False, 2).scope():
        got = result_and_gradients(attend, mask, *arrays(kv_heads, tokens=370))
    assert seen == {shares}
    assert max(map(error, got, want)) < 1e-5
