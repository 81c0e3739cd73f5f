"""Fused attention for accelerators: JAX's splash kernel on TPU, and cuDNN on GPU.

Queries are [B, T, N, H], and keys and values [B, K, S, H]. A kernel is used only for shapes that the chip's compiler
has been seen to take.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxmodels.errors import first_line
from jaxmodels.layers.backend.mask import AttentionMask
from jaxmodels.layers.execution import KEPT, execution
from jaxmodels.parallel.sharding import active_mesh, batch_axes, head_axes, rows_per_device
from jaxmodels.progress import log

Kernel = Callable[..., Array]

_LANES = 128
_SMALLEST_HEAD = 64
_CUDNN_MULTIPLE = 64
# A score takes several float32 arrays, and an entry of a mask two or three bytes.
_MASK_ENTRIES_PER_SCORE = 8

refusals: list[str] = []
"""What a compiler has said of each kernel that it refused in this process."""


def can_use_splash(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> bool:
    if not _may_fuse("tpu", queries) or queries.shape[-1] < _SMALLEST_HEAD:
        return False
    if mask.lookahead is not None and not has_room_for_mask(queries, keys):
        return False
    device = execution().device or jax.local_devices()[0]
    # The user's own program may be lowered for a TPU on a host that has no compiler to ask.
    return device.platform != "tpu" or _compiles(splash_attention, device, queries, keys, values, mask)


def can_use_cudnn(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> bool:
    head_dim = queries.shape[-1]
    if (
        not _may_fuse("cuda", queries)
        or head_dim % 8
        or head_dim > _largest_cudnn_head()
        or values.shape[-1] != head_dim
    ):
        return False
    return _compiles(cudnn_attention, jax.local_devices()[0], queries, keys, values, mask)


def has_room_for_mask(queries: Array, keys: Array) -> bool:
    """Tells whether a device can hold a dense mask, which grows with the square of a row's length."""
    entries = rows_per_device(len(queries)) * queries.shape[1] * keys.shape[2]
    return entries <= _MASK_ENTRIES_PER_SCORE * execution().attention_scores


def _may_fuse(platform: str, queries: Array) -> bool:
    """Float32 keeps to plain attention, whose matmuls are known not to round it."""
    options = execution()
    is_allowed = options.kernels and options.platform in (None, platform)
    return is_allowed and queries.dtype == jnp.bfloat16 and queries.shape[1] >= _LANES


@functools.cache
def _largest_cudnn_head() -> int:
    """Asks the host for cuDNN's limit, unlike the other choices, since JAX will not trace cuDNN where it is absent."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return 0
    major = int(device.compute_capability.split(".")[0])
    if major == 9:  # Hopper.
        return 256
    return 128 if major >= 8 else 0


def _compiles(kernel: Kernel, device: jax.Device, *arguments: Array | AttentionMask) -> bool:
    """Compiles the kernel and its gradient for one row of these shapes, once, and says so if that fails."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
    # Another thread is outside the trace in progress, and its mesh.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_try_compiling, kernel, device, structure, shapes).result()


@functools.cache
def _try_compiling(
    kernel: Kernel, device: jax.Device, structure: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> bool:
    def summed_output(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        return kernel(queries, keys, values, mask, scale=1.0).astype(jnp.float32).sum()

    arguments = jax.tree.unflatten(structure, shapes)
    on_device = jax.sharding.make_single_device_sharding(device)
    try:
        jax.jit(jax.value_and_grad(summed_output, (0, 1, 2)), in_shardings=on_device).lower(*arguments).compile()
    except Exception as error:  # Pallas, Mosaic, cuDNN and XLA each refuse with errors of their own.
        refusals.append(first_line(error))
        log.warning(
            "The compiler refused %s for %d queries with heads of %d, so plain attention is used there, which is "
            "slower. It said: %s",
            kernel.__name__,
            arguments[0].shape[1],
            arguments[0].shape[-1],
            refusals[-1],
        )
        return False
    return True


def splash_attention(
    queries: Array, keys: Array, values: Array, mask: AttentionMask, *, scale: float, interpret: bool = False
) -> Array:
    """Attends from queries in their order. The kernel skips the blocks that its mask hides wholly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    def make_kernel(heads_mask: Any, queries: Array, keys: Array) -> Any:
        # Wider heads leave room for only smaller blocks in the chip's fast memory.
        block = math.gcd(queries.shape[1], keys.shape[2], 512 if queries.shape[-1] <= 256 else 256)
        names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
        blocks = splash.BlockSizes(**{f"block_{name}": block for name in names})  # type: ignore[arg-type]
        return splash.make_splash_mha_single_device(
            heads_mask, block_sizes=blocks, residual_checkpoint_name=KEPT, interpret=interpret
        )

    def under_static_mask(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        """The kernel holds no copy of a mask that is known when compiling."""
        shape = queries.shape[1], keys.shape[2]
        reach = (mask.window or shape[0]) - 1
        one_head = splash.LocalMask(shape, (reach, 0), offset=0) if mask.causal else splash.FullMask(shape)
        kernel = make_kernel(splash.MultiHeadMask([one_head] * queries.shape[2]), queries, keys)
        segments = None
        if mask.query_segments is not None and mask.key_segments is not None:
            segments = splash.SegmentIds(mask.query_segments, mask.key_segments)
        return jax.vmap(kernel)((queries * scale).swapaxes(1, 2), keys, values, segments).swapaxes(1, 2)

    def under_dense_mask(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        def attend_row(row: tuple[Array, ...]) -> Array:
            row_queries, row_keys, row_values, visible = row
            kernel = make_kernel(visible[None], queries, keys)
            # The kernel's one scalar says that its mask is dynamic. Splash branches on it, so it must not be traced.
            kernel = jax.tree.map(lambda leaf: leaf if leaf.ndim else True, kernel)
            return kernel(row_queries, row_keys, row_values)

        visible = mask.dense(queries, keys)
        return jax.lax.map(attend_row, ((queries * scale).swapaxes(1, 2), keys, values, visible)).swapaxes(1, 2)

    kernel = under_static_mask if mask.lookahead is None else under_dense_mask
    # A tower's length is seldom a multiple of a block, and padding it to a small one would leave the blocks small.
    multiple = _LANES if mask.causal or queries.shape[1] < 16 * _LANES else 4 * _LANES
    return _on_each_chip(functools.partial(_padded_to, multiple, kernel), queries, keys, values, mask)


def cudnn_attention(queries: Array, keys: Array, values: Array, mask: AttentionMask, *, scale: float) -> Array:
    key_count = keys.shape[2]
    sees_all = not mask.causal and mask.key_segments is None

    def on_one_chip(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        attention = functools.partial(jax.nn.dot_product_attention, scale=scale, implementation="cudnn")
        arrays = queries, keys.swapaxes(1, 2), values.swapaxes(1, 2)
        visible = mask.dense(queries, keys)
        if visible is None:
            return attention(*arrays)
        if sees_all:  # Only the padding is hidden, which a length says more cheaply.
            return attention(*arrays, key_value_seq_lengths=jnp.full(len(keys), key_count, jnp.int32))
        # A query of padding may see no key, and cuDNN's gradient need not then be finite.
        visible |= ~visible.any(axis=-1, keepdims=True)
        is_causal = mask.causal and mask.lookahead is None and mask.query_places is None
        return attention(*arrays, mask=visible[:, None], is_causal=is_causal)

    return _on_each_chip(functools.partial(_padded_to, _CUDNN_MULTIPLE, on_one_chip), queries, keys, values, mask)


def _padded_to(multiple: int, kernel: Kernel, queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
    """Pads both lengths. The new keys get a segment of their own, and the new queries repeat the last one's mask."""
    batch, tokens = queries.shape[:2]
    key_count = keys.shape[2]
    query_padding = -tokens % multiple
    key_padding = -key_count % multiple
    if not (query_padding or key_padding):
        return kernel(queries, keys, values, mask)
    if mask.key_segments is None:
        query_segments = jnp.zeros((batch, tokens), jnp.int32)
        key_segments = jnp.zeros((batch, key_count), jnp.int32)
        mask = replace(mask, query_segments=query_segments, key_segments=key_segments)
    mask = mask.map_queries(lambda x: jnp.pad(x, ((0, 0), (0, query_padding)), mode="edge"))
    mask = mask.map_keys(lambda x: jnp.pad(x, ((0, 0), (0, key_padding)), constant_values=-1))
    queries = jnp.pad(queries, ((0, 0), (0, query_padding), (0, 0), (0, 0)))
    keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, key_padding), (0, 0))) for x in (keys, values))
    return kernel(queries, keys, values, mask)[:, :tokens]


def _on_each_chip(kernel: Kernel, queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
    """Runs a kernel under shard_map, since the partitioner cannot split it. The mask is split by the batch alone."""
    mesh = active_mesh()
    if mesh is None:
        return kernel(queries, keys, values, mask)
    rows = batch_axes(mesh, len(queries))
    query_heads, key_heads = head_axes(queries.shape[2], keys.shape[1])
    query_spec = PartitionSpec(rows, None, query_heads)
    key_spec = PartitionSpec(rows, key_heads)
    specs = (query_spec, key_spec, key_spec, PartitionSpec(rows))
    return jax.shard_map(kernel, in_specs=specs, out_specs=query_spec, check_vma=False)(queries, keys, values, mask)
