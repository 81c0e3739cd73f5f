"""Embedding tables. Axes: V vocabulary, D width, L layers, P per-layer width."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.quantizable import Quantizable
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import look_up


class Embedder(Quantizable):
    """A token embedding table, which is also the output head unless the family has its own."""

    tables: tuple[str, ...] = ()
    """The names of the tables that it has been given. A model that is loaded without its decoder has none."""

    def add_token_embeddings(self, vocab_size: int, hidden_size: int, *, rngs: nnx.Rngs) -> None:
        self.tables += ("input_embedding",)
        self.input_embedding = random_weight((vocab_size, hidden_size), ("vocab", None), hidden_size, rngs)

    def embed(self, ids: Array, dtype: DTypeLike) -> Array:
        return self._rows("input_embedding", ids, dtype)

    def logits(self, x: Array) -> Array:
        """Returns float32 logits."""
        return self.weight("input_embedding").project(x, "D", "VD")

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.tables, (-1,))

    def _rows(self, table: str, ids: Array, dtype: DTypeLike) -> Array:
        return look_up(lambda table, ids: _take_rows(table, ids).astype(dtype), self.weight(table), ids)


def _take_rows(table: Weight, ids: Array) -> Array:
    # A TPU stores the per-layer table layer by layer, and would copy all of it to look up whole rows.
    return table.rows((ids[..., None], jnp.arange(table.values.shape[1])) if table.values.ndim == 3 else ids)


class GemmaEmbedder(Embedder):
    """Gemma's embedder, which scales its rows and holds the per-layer embeddings."""

    def add_per_layer_embeddings(
        self, shape: tuple[int, int, int], hidden_size: int, eps: float, *, rngs: nnx.Rngs
    ) -> None:
        _, layers, size = shape
        self.tables += ("per_layer_embeddings",)
        self.per_layer_embeddings = random_weight(shape, ("vocab", None, None), size, rngs)
        self.per_layer_model_projection = Einsum("D,DLP", (hidden_size, layers, size), ("embed", None, None), rngs=rngs)
        self.per_layer_projection_norm = RMSNorm(size, eps)

    def embed(self, ids: Array, dtype: DTypeLike) -> Array:
        return _times_root_width(super().embed(ids, dtype))

    def per_layer_inputs(self, ids: Array, x: Array) -> Array:
        """Returns each layer's input [..., L, P], from the ids and their embeddings `x`, soft tokens included."""
        projected = self.per_layer_projection_norm(self.per_layer_model_projection(x) * x.shape[-1] ** -0.5)
        inputs = (projected + _times_root_width(self._rows("per_layer_embeddings", ids, x.dtype))) * 2**-0.5
        # Without the barrier, XLA repeats this work inside every layer.
        return lax.optimization_barrier(inputs)


def _times_root_width(x: Array) -> Array:
    # The references round the factor to the table's dtype: 45.25 for 45.2548 in bfloat16.
    return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)
