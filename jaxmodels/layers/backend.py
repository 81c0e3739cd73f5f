"""Operations whose fastest spelling depends on the back end.

The choice follows the platform being compiled for, not the host's, since TPU programs can be compiled on a CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers import kernels

Padding = Sequence[tuple[int, int]]

# Finite, so that a wholly masked row gives finite values and gradients.
MASKED = -1e30
# Past this many scores per head, a CPU is quicker with one head at a time, which stays in its cache.
_LARGE_SCORES = 1 << 19
# Past this many, the scores of a block of queries are made at a time.
_MOST_SCORES, _QUERY_BLOCK = 1 << 24, 512


def contract(equation: str, a: Array, b: Array) -> Array:
    """An einsum that accumulates in 32 bits, and does not round float32 operands as accelerators do by default."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=wide)


def project(x: Array, w: Array, inputs: str, weights: str) -> Array:
    """Contracts the last axes of `x`, named by `inputs`, with `w`. The other axes of `w` follow in their order."""
    before, after = weights.split(inputs)
    batch = x.shape[: x.ndim - len(inputs)]
    rows = x.reshape(-1, *x.shape[len(batch) :])

    def plain(rows: Array, w: Array) -> Array:
        return contract(f"r{inputs},{weights}->r{before}{after}", rows, w)

    def on_cpu(rows: Array, w: Array) -> Array:
        # With one row of a narrow type, jax 0.10 copies every weight to float32. With two, it does not.
        if len(rows) == 1 and w.dtype != jnp.float32:
            return on_cpu(jnp.concatenate([rows, jnp.zeros_like(rows)]), w)[:1]
        if not (before and after):
            return plain(rows, w)
        # XLA would transpose a weight whose outputs flank its inputs. As a batched product it is read in place.
        repeated = jnp.broadcast_to(rows, (*w.shape[: len(before)], *rows.shape))
        return jnp.moveaxis(contract(f"{before}r{inputs},{weights}->{before}r{after}", repeated, w), len(before), 0)

    y = lax.platform_dependent(rows, w, cpu=on_cpu, default=plain)
    return y.reshape(*batch, *y.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def project_scaled(x: Array, w: Array, scales: Array, inputs: str, weights: str) -> Array:
    """As `project`, for float activations and an int8 weight with a scale for each output."""

    def widened(x: Array, w: Array) -> Array:
        return project(x, w.astype(x.dtype), inputs, weights)

    def in_two_digits(x: Array, w: Array) -> Array:
        # A CPU would widen the weights into a copy, which takes ten times as long as an integer product. So each
        # token is written as two int8 digits, whose 16 bits keep small values beside a decoder's outliers.
        x, axes = x.astype(jnp.float32), tuple(range(-len(inputs), 0))
        unit = jnp.maximum(jnp.abs(x).max(axes, keepdims=True), 1e-30) / 127
        high = jnp.round(x / unit)
        digits = jnp.stack([high, jnp.round((x / unit - high) * 254)]).astype(jnp.int8)
        coarse, fine = project(digits, w, inputs, weights)
        return (coarse + fine / 254) * unit.reshape(*x.shape[: axes[0]], *[1] * scales.ndim)

    return lax.platform_dependent(x, w, cpu=in_two_digits, default=widened) * scales


def _scaled_forward(x: Array, w: Array, scales: Array, inputs: str, weights: str) -> tuple[Array, tuple[Array, ...]]:
    return project_scaled(x, w, scales, inputs, weights), (w, scales, jnp.zeros((), x.dtype))


def _scaled_backward(inputs: str, weights: str, saved: tuple[Array, ...], gradient: Array) -> tuple[Array, None, None]:
    w, scales, like_x = saved
    equation = f"...{weights.replace(inputs, '')},{weights}->...{inputs}"
    return (
        contract(equation, (gradient * scales).astype(like_x.dtype), w.astype(like_x.dtype)).astype(like_x.dtype),
        None,
        None,
    )


project_scaled.defvjp(_scaled_forward, _scaled_backward)


def solve_unit_lower(matrices: Array, sides: Array) -> Array:
    """Solves float32 systems [..., n, n] that have ones on the diagonal. Only what is below it is read."""

    def by_doubling(matrices: Array, sides: Array) -> Array:
        # LAPACK waits for the CPU's thread pool, and hangs once each thread is running one of several devices.
        # So the inverses of the diagonal blocks are merged in pairs, which is as stable as substitution.
        size, product = matrices.shape[-1], functools.partial(contract, "...ij,...jk->...ik")
        inverse = jnp.broadcast_to(jnp.eye(size), matrices.shape)
        for level in range((size - 1).bit_length()):
            blocks = jnp.arange(size) >> level
            joining = jnp.where((blocks[:, None] == blocks + 1) & (blocks % 2 == 0), matrices, 0)
            inverse -= product(inverse, product(joining, inverse)) if level else joining
        return product(inverse, sides)

    usual = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
    return lax.platform_dependent(matrices, sides, cpu=by_doubling, default=usual)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, groups: int = 1) -> Array:
    """Convolves x [batch, height, width, channels] with a kernel [height, width, in, out]."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, feature_group_count=groups, precision=precision
    )


def convolve_doubled(x: Array, kernel: Array) -> Array:
    """Doubles the height and width: a 4 by 4 kernel slides over x with zeros put between its pixels.

    Each of an output square's four pixels meets only four of the taps, so no product with a zero is made.
    """
    phases = [[convolve(x, kernel[p::2, q::2], 1, ((1 - p, p), (1 - q, q))) for q in range(2)] for p in range(2)]
    y = jnp.stack([jnp.stack(row, axis=3) for row in phases], axis=2)
    return y.reshape(len(x), 2 * x.shape[1], 2 * x.shape[2], -1)


def convolve_depthwise(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """As `convolve`, with a kernel [height, width, 1, channels] that keeps the channels apart."""

    def shifted_sums(x: Array, kernel: Array) -> Array:
        # Twenty times as fast on a CPU as XLA's grouped convolution.
        padded = jnp.pad(x, ((0, 0), *padding, (0, 0))).astype(jnp.float32)
        height, width = (padded.shape[1 + axis] - kernel.shape[axis] + 1 for axis in range(2))
        taps = [
            padded[:, i : i + height : stride, j : j + width : stride] * kernel[i, j, 0].astype(jnp.float32)
            for i in range(kernel.shape[0])
            for j in range(kernel.shape[1])
        ]
        return sum(taps[1:], taps[0]).astype(x.dtype)

    def grouped(x: Array, kernel: Array) -> Array:
        return convolve(x, kernel, stride, padding, groups=x.shape[-1])

    return lax.platform_dependent(x, kernel, cpu=shifted_sums, default=grouped)


def attend(queries: Array, keys: Array, values: Array, mask: Array | None, scale: float) -> Array:
    """Attention of queries [B, T, N, H] over keys and values [B, K, S, H], under a mask [B, T or 1, S].

    Consecutive query heads share each of the K key heads.
    """
    batch, tokens, heads, _ = queries.shape
    kv_heads, slots = keys.shape[1:3]
    if tokens * slots > _MOST_SCORES and tokens > _QUERY_BLOCK:
        return _by_query_blocks(queries, mask, lambda some, mask: attend(some, keys, values, mask, scale))

    def all_heads(queries: Array, keys: Array, values: Array) -> Array:
        grouped = queries.reshape(batch, tokens, keys.shape[1], -1, queries.shape[-1])
        logits = contract("BTKGH,BKSH->BKGTS", grouped, keys) * scale
        if mask is not None:
            logits = jnp.where(mask[:, None, None], logits, MASKED)
        mixed = contract("BKGTS,BKSH->BKGTH", jax.nn.softmax(logits).astype(values.dtype), values)
        return mixed.astype(queries.dtype).transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1, values.shape[-1])

    def head_by_head(queries: Array, keys: Array, values: Array) -> Array:
        def one(head: Array) -> Array:
            shared = (lax.dynamic_index_in_dim(x, head // (heads // kv_heads), 1) for x in (keys, values))
            return all_heads(lax.dynamic_index_in_dim(queries, head, 2), *shared)[:, :, 0]

        return jnp.moveaxis(lax.map(jax.checkpoint(one), jnp.arange(heads)), 0, 2)

    if math.prod((batch, tokens, slots)) < _LARGE_SCORES:
        return all_heads(queries, keys, values)
    return lax.platform_dependent(queries, keys, values, cpu=head_by_head, default=all_heads)


def _by_query_blocks(queries: Array, mask: Array | None, function: Callable[[Array, Array | None], Array]) -> Array:
    """Keeps memory linear in the length."""
    batch, tokens = queries.shape[:2]

    def blocks(x: Array) -> Array:
        padded = jnp.pad(x, ((0, 0), (0, -tokens % _QUERY_BLOCK), *[(0, 0)] * (x.ndim - 2)))
        return padded.reshape(batch, -1, _QUERY_BLOCK, *x.shape[2:]).swapaxes(0, 1)

    masks = blocks(mask) if mask is not None and mask.shape[1] > 1 else None
    one = jax.checkpoint(lambda each: function(each[0], mask if masks is None else each[1]))
    mixed = lax.map(one, (blocks(queries), masks)).swapaxes(0, 1)
    return mixed.reshape(batch, -1, *mixed.shape[3:])[:, :tokens]


def attend_causally(
    queries: Array, keys: Array, values: Array, examples: Array, window: int | None, scale: float
) -> Array:
    """As `attend` with S = T. A token sees the earlier ones in its window that have its number in `examples` [B, T]."""

    def mask(examples: Array) -> Array:
        distance = jnp.arange(examples.shape[1])[:, None] - jnp.arange(examples.shape[1])
        return (examples[:, :, None] == examples[:, None]) & (distance >= 0) & (distance < (window or len(distance)))

    fused: dict[str, Callable[..., Array]] = {}
    if kernels.fits_splash(queries):
        fused["tpu"] = functools.partial(kernels.splash_attention, window=window, scale=scale)
    if kernels.fits_cudnn(queries):
        fused["cuda"] = lambda q, k, v, examples: kernels.cudnn_attention(q, k, v, mask(examples), scale=scale)

    def plain(queries: Array, keys: Array, values: Array, examples: Array) -> Array:
        return attend(queries, keys, values, mask(examples), scale)

    arrays = queries, keys, values, examples
    return lax.platform_dependent(*arrays, default=plain, **fused) if fused else plain(*arrays)
