"""Which keys each query sees, kept as a structure so that attention can skip the rest.

Axes: B batch, T queries, S keys, P pages, M pages of a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.parallel.sharding import constrain

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookahead:
    """How many of the next tokens each one also sees, where attention is not causal."""

    counts: Array  # [B, T]
    most: int | None = field(default=None, metadata=_STATIC)
    """A bound on the counts, if one is known when compiling."""

    @classmethod
    def within(cls, in_span: Array, longest_span: int | None = None) -> Self:
        """Makes each unbroken run of true values in `in_span` [B, T] attend both ways."""
        columns = jnp.arange(in_span.shape[1])
        outside = constrain(jnp.where(in_span, len(columns), columns))
        first_outside = constrain(lax.cummin(outside, axis=1, reverse=True))
        return cls(jnp.where(in_span, first_outside - columns - 1, 0), longest_span)


class PageTable(NamedTuple):
    """Which pages of a pool hold which row's keys."""

    pages: Any  # [B, M], each row's pages in order, and then -1
    owners: Any  # [P], each page's row
    starts: Any  # [P], the place in that row of each page's first key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMask:
    """By default every query sees every key."""

    causal: bool = field(default=False, metadata=_STATIC)
    window: int | None = field(default=None, metadata=_STATIC)
    """How many keys a causal query sees, its own included."""
    lookahead: Lookahead | None = None
    query_segments: Array | None = None  # [B, T]
    key_segments: Array | None = None  # [B, S]
    """A query sees only the keys of its own segment."""
    query_places: Array | None = None  # [B, T]
    """Where each query stands among the keys, if query i does not stand at key i."""
    key_places: Array | None = None  # [B, S]
    """The same for the keys of a KV cache, with -1 in an empty entry."""
    page_table: PageTable | None = None
    """If it is set, the keys' first axis counts pages, and not rows."""

    @classmethod
    def without_padding(cls, real: Array) -> Self:
        """Lets every token see the `real` [B, T] ones. Where none is real, all are seen, which keeps kernels finite."""
        visible = real | ~real.any(axis=1, keepdims=True)
        return cls(query_segments=jnp.ones(real.shape, jnp.int32), key_segments=visible.astype(jnp.int32))

    def with_places(self, queries: Array, keys: Array) -> Self:
        """Spells out the places of a causal mask, so that it can be cut into blocks."""
        if not self.causal:
            return self

        def places_or_in_order(places: Array | None, count: int) -> Array:
            return jnp.broadcast_to(jnp.arange(count), (len(queries), count)) if places is None else places

        return replace(
            self,
            query_places=places_or_in_order(self.query_places, queries.shape[1]),
            key_places=places_or_in_order(self.key_places, keys.shape[2]),
        )

    def map_queries(self, function: Callable[[Array], Array]) -> Self:
        """Applies a function to each array that has an entry for each query."""
        arrays = self.lookahead, self.query_segments, self.query_places
        lookahead, segments, places = jax.tree.map(function, arrays)
        return replace(self, lookahead=lookahead, query_segments=segments, query_places=places)

    def map_keys(self, function: Callable[[Array], Array]) -> Self:
        segments, places = jax.tree.map(function, (self.key_segments, self.key_places))
        return replace(self, key_segments=segments, key_places=places)

    def key_range(self) -> tuple[Array, Array]:
        """Returns a first and a last place, outside which no query of any row sees a key. It needs `with_places`."""
        assert self.query_places is not None and self.key_places is not None
        ahead = 0 if self.lookahead is None else self.lookahead.counts
        maybe_seen = self.key_places <= (self.query_places + ahead).max(axis=1, keepdims=True)
        if self.window is not None:
            maybe_seen &= self.key_places > self.query_places.min(axis=1, keepdims=True) - self.window
        if self.query_segments is not None and self.key_segments is not None:
            maybe_seen &= self.key_segments >= self.query_segments.min(axis=1, keepdims=True)
            maybe_seen &= self.key_segments <= self.query_segments.max(axis=1, keepdims=True)
        first = jnp.where(maybe_seen, self.key_places, self.key_places.shape[1]).min()
        last = jnp.where(maybe_seen, self.key_places, 0).max()
        return first, last

    def dense(self, queries: Array, keys: Array) -> Array | None:
        """Returns whether each of the queries [B, T, ...] sees each of the keys [B, K, S, H], or None if all do."""
        visible = None
        if self.causal:
            placed = self.with_places(queries, keys)
            assert placed.query_places is not None and placed.key_places is not None
            distances = placed.query_places[:, :, None] - placed.key_places[:, None]
            ahead = 0 if self.lookahead is None else self.lookahead.counts[..., None]
            visible = (distances >= -ahead) & (placed.key_places[:, None] >= 0)
            if self.window is not None:
                visible &= distances < self.window
        if self.query_segments is not None and self.key_segments is not None:
            same_segment = self.query_segments[:, :, None] == self.key_segments[:, None]
            visible = same_segment if visible is None else visible & same_segment
        return visible
