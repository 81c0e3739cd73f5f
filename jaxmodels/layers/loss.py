"""Log-probabilities from logits."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.layers.backend.compiler import for_platform

# Float32 holds the exponential of a logit up to this size, and the sum of a vocabulary of them.
_LARGEST_SAFE_LOGIT = 60


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def logprobs_from_logits(logits: Array, tokens: Array, bound: float | None = None) -> Array:
    """A `bound` on the logits' size, such as a soft cap, spares the pass over them that finds the largest."""
    chosen, log_partition = _chosen_and_log_partition(logits, tokens, bound)
    return jnp.subtract(chosen, log_partition)


@logprobs_from_logits.defjvp
def _logprobs_jvp(
    bound: float | None, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Written out, so that the backward pass reads the logits once."""
    logits, tokens = primals
    chosen, log_partition = _chosen_and_log_partition(logits, tokens, bound)
    slopes = _one_hot(logits, tokens) - jnp.exp(logits - log_partition[..., None])
    return chosen - log_partition, (slopes * tangents[0]).sum(axis=-1)


def _one_hot(logits: Array, tokens: Array) -> Array:
    return jnp.arange(logits.shape[-1]) == tokens[..., None]


def _chosen_and_log_partition(logits: Array, tokens: Array, bound: float | None) -> tuple[Array, Array]:
    is_safe = bound is not None and bound <= _LARGEST_SAFE_LOGIT
    shift = jnp.zeros(logits.shape[:-1]) if is_safe else logits.max(axis=-1)

    def in_two_passes(*terms: Array) -> tuple[Array, ...]:
        return tuple(term.sum(axis=-1) for term in terms)

    def in_one_pass(*terms: Array) -> tuple[Array, ...]:
        zero = jnp.zeros((), logits.dtype)
        return jax.lax.reduce(terms, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (logits.ndim - 1,))

    # A masked sum, unlike a gather, needs no more than a sum across the devices that share the vocabulary.
    masked_logits = jnp.where(_one_hot(logits, tokens), logits, 0)
    exponentials = jnp.exp(logits - shift[..., None])
    chosen, partition = for_platform(masked_logits, exponentials, cuda=in_one_pass, default=in_two_passes)
    return chosen, shift + jnp.log(partition)
