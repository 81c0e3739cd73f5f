"""Attention to a pool of pages, each of which holds a stretch of one row's keys and values.

Each page is attended to where it lies, by its row's queries, and the pages' results are then merged by online softmax.
So the pool is read once and never gathered, and no platform needs a kernel of its own.

Axes: B batch, T queries, P pages, M pages of a row, S entries of a page, N query heads, K key heads, H head_dim.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.layers.backend.cpu_attention import MASKED, like_queries, partial_softmax
from jaxmodels.layers.backend.mask import AttentionMask


def attend_to_pages(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Attends causally with queries [B, T, N, H] to keys and values [P, K, S, H]."""
    assert mask.page_table is not None and mask.query_places is not None
    table = mask.page_table
    key_places = table.starts[:, None] + jnp.arange(keys.shape[2])
    visible = key_places[:, None] <= mask.query_places[table.owners][..., None]
    by_page = partial_softmax(queries[table.owners], keys, values, visible, scale, in_pages=True)
    by_row = jax.tree.map(lambda x: x[table.pages], by_page)
    is_held = (table.pages >= 0)[..., None, None, None]
    max_logit = jnp.where(is_held, by_row.max_logit, MASKED).max(axis=1, keepdims=True)

    def merged(terms: Array) -> Array:
        return jnp.where(is_held, terms * jnp.exp(by_row.max_logit - max_logit), 0).sum(axis=1)

    # A row's best key weighs 1, so only a row without pages has less.
    total = jnp.maximum(merged(by_row.total), 1)
    return like_queries(merged(by_row.weighted_values) / total, queries)
