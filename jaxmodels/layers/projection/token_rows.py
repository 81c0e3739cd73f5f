"""The rows of new tokens, which train beside a frozen embedding matrix or head. Axes: N new tokens, D hidden size."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import project
from jaxmodels.layers.specs import TOKENS_SUFFIX
from jaxmodels.layers.variables import Constant


class TokenRows(nnx.Module):
    """Its `rows` take the place of the matrix's own at the `ids`, whatever the matrix's weight type."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        """Makes an abstract module, to be loaded."""
        self.rows = nnx.LoRAParam(jax.ShapeDtypeStruct(shape, jnp.float32), float32=True)
        self.ids = Constant(jax.ShapeDtypeStruct(shape[:1], jnp.float32))

    def in_embeddings(self, embeddings: Array, ids: Array) -> Array:
        """Returns the embeddings that the matrix gave for `ids`, with the new tokens' own put in."""
        matches = ids[..., None] == self._integer_ids
        new_embeddings = self.rows[...][matches.argmax(axis=-1)].astype(embeddings.dtype)
        is_new = jnp.expand_dims(matches.any(axis=-1), range(ids.ndim, embeddings.ndim))
        return jnp.where(is_new, new_embeddings, embeddings)

    def in_logits(self, logits: Array, hidden: Array) -> Array:
        """Returns the logits that the matrix gave for `hidden`, with the new tokens' own put in."""
        new_logits = project(hidden, self.rows[...].astype(hidden.dtype), "D", "ND", logits.dtype)
        return logits.at[..., self._integer_ids].set(new_logits, unique_indices=True)

    @property
    def _integer_ids(self) -> Array:
        return self.ids[...].astype(jnp.int32)  # Constants are float32, which is exact up to 16 million.


def add_token_rows(owner: nnx.Module, matrix_name: str, shape: tuple[int, ...]) -> None:
    setattr(owner, matrix_name + TOKENS_SUFFIX, TokenRows(shape))


def token_rows_of(owner: nnx.Module, matrix_name: str) -> TokenRows | None:
    return getattr(owner, matrix_name + TOKENS_SUFFIX, None)
