"""Computes logits only where there is a target, for training and for scoring alike.

Axes: B batch, T a row's tokens, S the room for its targets, V vocabulary.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.layers.chunks import map_tokens
from jaxmodels.layers.execution import executing
from jaxmodels.layers.loss import logprobs_from_logits
from jaxmodels.layers.places import put_places, take_places
from jaxmodels.models.common.language_model import LanguageModel, Trunk
from jaxmodels.parallel.sharding import pieces_per_row


class Targets(NamedTuple):
    """Each row's targets, moved to its front."""

    ids: Array  # [B, S], -1 past a row's last
    places: Array | None  # [B, S], or None if they have stayed where they were
    length: int
    """The rows' length, T."""
    needed_columns: Array | None = None
    """The most targets in a row, where the shapes do not bound that. It sets the length of a loop."""

    @classmethod
    def of(cls, ids: Array, places: Array | None = None) -> Self:
        """Takes each token's target [B, T] or -1, and any `places` [B, S] that the host has found to cover them."""
        rows, length = ids.shape
        if pieces_per_row(rows, length) > 1:
            # Targets lie in runs, so a few devices would send them to all the others.
            return cls(ids, None, length)
        if places is None:
            places = jnp.argsort(ids < 0, axis=1, stable=True)
            gathered_ids = take_places(ids, places)
            return cls(gathered_ids, places, length, needed_columns=(ids >= 0).sum(axis=1).max())
        if places.shape[1] == length:
            return cls(ids, None, length)
        return cls(take_places(ids, places), places, length)

    def scatter_to_rows(self, values: Array) -> Array:
        """Puts the targets' values [B, S] back at their places, [B, T]."""
        return values if self.places is None else put_places(values, self.places, self.length)


class LazyLogits(NamedTuple):
    """A model's logits at the targets, which are too large to hold: `of_chunk` makes them from a chunk of `source`."""

    source: Array  # [B, S, ...]
    of_chunk: Callable[[Array], Array]
    cap: float | None

    @classmethod
    def of(cls, module: LanguageModel, trunk: Trunk, targets: Targets) -> Self:
        def head(hidden: Array) -> Array:
            with jax.named_scope("head"):
                return module.logits(hidden)

        if targets.needed_columns is None:
            return cls(module.run_tail(trunk, targets.places), head, module.logit_cap)

        def tail_and_head(places: Array) -> Array:
            # The loop over chunks computes these layers again for its backward pass, so they need not do so too.
            with executing(remat="matmuls"):
                return head(module.run_tail(trunk, places))

        assert targets.places is not None
        return cls(targets.places, tail_and_head, module.logit_cap)

    def logprobs(self, source: Array, ids: Array, temperature: float = 1.0) -> Array:
        """Returns the log-probabilities of a chunk's targets, and 0 where there is none."""
        logits = self.of_chunk(source)
        with jax.named_scope("loss"):
            if temperature != 1:
                logits = logits / temperature
            bound = None if self.cap is None else self.cap / temperature
            return jnp.where(ids >= 0, logprobs_from_logits(logits, ids, bound), 0)


def logprobs_of(logits: LazyLogits, targets: Targets, temperature: float = 1.0) -> Array:
    """Returns the targets' log-probabilities [B, S]."""

    def of_chunk(source: Array, ids: Array) -> tuple[Array, None]:
        return logits.logprobs(source, ids, temperature), None

    logprobs, _ = map_tokens(of_chunk, logits.source, targets.ids, needed_columns=targets.needed_columns)
    return logprobs
