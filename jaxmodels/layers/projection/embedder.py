"""Embedding matrices. Axes: V vocabulary, D hidden size, L layers, P per-layer size."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.quantizable import Quantizable
from jaxmodels.layers.projection.token_rows import token_rows_of
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.layers.token_blocks import in_token_blocks
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import look_up


class Embedder(Quantizable):
    """A token embedding matrix, which is also the output head unless the family has its own."""

    matrix_names: tuple[str, ...] = ()
    """The embedding matrices that it has been given. A model that is loaded without its decoder has none."""

    def add_token_embeddings(self, vocab_size: int, hidden_size: int, *, rngs: nnx.Rngs) -> None:
        self.matrix_names += ("input_embedding",)
        self.input_embedding = random_weight((vocab_size, hidden_size), ("vocab", None), hidden_size, rngs)

    def embed(self, ids: Array, dtype: DTypeLike) -> Array:
        return self._rows("input_embedding", ids, dtype)

    def logits(self, x: Array) -> Array:
        """Returns float32 logits."""
        return self.weight("input_embedding").project(x, "D", "VD")

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.matrix_names, (-1,))

    def _rows(self, name: str, ids: Array, dtype: DTypeLike) -> Array:
        rows = look_up(lambda matrix, ids: _take_rows(matrix, ids).astype(dtype), self.weight(name), ids)
        new_tokens = token_rows_of(self, name)
        return new_tokens.in_embeddings(rows, ids) if new_tokens else rows


def _take_rows(matrix: Weight, ids: Array) -> Array:
    if matrix.values.ndim != 3:
        return matrix.rows(ids)
    # A TPU stores the per-layer embeddings layer by layer, and would copy them all to look up whole rows.
    layer_count = matrix.values.shape[1]
    return matrix.rows((ids[..., None], jnp.arange(layer_count)))


class GemmaEmbedder(Embedder):
    """Gemma's embedder, which scales its rows and holds the per-layer embeddings."""

    def add_per_layer_embeddings(
        self, shape: tuple[int, int, int], hidden_size: int, eps: float, *, rngs: nnx.Rngs
    ) -> None:
        _, layers, size = shape
        self.matrix_names += ("per_layer_embeddings",)
        self.per_layer_embeddings = random_weight(shape, ("vocab", None, None), size, rngs)
        self.per_layer_model_projection = Einsum("D,DLP", (hidden_size, layers, size), ("embed", None, None), rngs=rngs)
        self.per_layer_projection_norm = RMSNorm(size, eps)

    def embed(self, ids: Array, dtype: DTypeLike) -> Array:
        return _times_sqrt_size(super().embed(ids, dtype))

    def per_layer_inputs(self, ids: Array, x: Array) -> Array:
        """Returns each layer's input [..., L, P], from the ids and their embeddings `x`, soft tokens included."""
        projected = in_token_blocks(GemmaEmbedder._per_layer_projection, self, x)
        looked_up = _times_sqrt_size(self._rows("per_layer_embeddings", ids, x.dtype))
        inputs = (projected + looked_up) * 2**-0.5
        # Without the barrier, XLA repeats this work inside every layer.
        return lax.optimization_barrier(inputs)

    def _per_layer_projection(self, x: Array) -> Array:
        return self.per_layer_projection_norm(self.per_layer_model_projection(x) * x.shape[-1] ** -0.5)


def _times_sqrt_size(x: Array) -> Array:
    # The references round the factor to the embeddings' dtype: 45.25 for 45.2548 in bfloat16.
    return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)
