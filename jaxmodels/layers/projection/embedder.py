"""Embedding matrices. Axes: V vocabulary, D hidden size, L layers, P per-layer size."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.layers.projection.quantizable import Quantizable
from jaxmodels.layers.projection.token_rows import token_rows_of
from jaxmodels.layers.projection.weight_types import Weight, array_names
from jaxmodels.layers.token_blocks import in_token_blocks
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import look_up

PER_LAYER_TABLE = "per_layer_embeddings"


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
        return self._with_new_tokens(name, rows, ids)

    def _with_new_tokens(self, name: str, rows: Array, ids: Array) -> Array:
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

    table_length = 0
    """How many tokens have per-layer embeddings."""
    host_table: HostTable | None = None
    """The per-layer embeddings, if they are on the host and not among the variables."""
    sent_rows: Weight | None = None
    """The rows of `host_table` for the tokens that the model is about to read, if they have come with the batch."""

    def add_per_layer_embeddings(
        self,
        shape: tuple[int, int, int],
        hidden_size: int,
        eps: float,
        *,
        placeholder_ids: tuple[int, ...] = (),
        rngs: nnx.Rngs,
    ) -> None:
        """Tokens past the table's end, and any `placeholder_ids`, get its first row."""
        self.table_length, layers, size = shape
        self.placeholder_ids = placeholder_ids
        self.matrix_names += (PER_LAYER_TABLE,)
        self.per_layer_embeddings = random_weight(shape, ("vocab", None, None), size, rngs)
        self.per_layer_model_projection = Einsum("D,DLP", (hidden_size, layers, size), ("embed", None, None), rngs=rngs)
        self.per_layer_projection_norm = RMSNorm(size, eps)

    def embed(self, ids: Array, dtype: DTypeLike) -> Array:
        return _times_sqrt_size(super().embed(ids, dtype))

    @property
    def table_arrays(self) -> list[str]:
        """The names of the variables that hold the per-layer embeddings."""
        return array_names(self.weight_type(PER_LAYER_TABLE), PER_LAYER_TABLE)

    def use_host_table(self, table: HostTable) -> None:
        for name in self.table_arrays:
            delattr(self, name)
        self.matrix_names = tuple(name for name in self.matrix_names if name != PER_LAYER_TABLE)
        self.host_table = table

    def receive_rows(self, rows: Weight) -> None:
        self.sent_rows = nnx.data(rows)

    def ids_in_table(self, tokens: Any) -> Any:
        """Returns each token's row of the per-layer embeddings. It takes NumPy's arrays as well as JAX's."""
        is_text = (tokens[..., None] != np.array(self.placeholder_ids, np.int32)).all(axis=-1)
        return tokens * (is_text & (tokens < self.table_length))

    def per_layer_inputs(self, tokens: Array, x: Array) -> Array:
        """Returns each layer's input [..., L, P], from the tokens and their embeddings `x`, soft tokens included."""
        projected = in_token_blocks(GemmaEmbedder._per_layer_projection, self, x)
        looked_up = _times_sqrt_size(self._per_layer_rows(self.ids_in_table(tokens), x.dtype))
        inputs = (projected + looked_up) * 2**-0.5
        # Without the barrier, XLA repeats this work inside every layer.
        return lax.optimization_barrier(inputs)

    def _per_layer_projection(self, x: Array) -> Array:
        return self.per_layer_projection_norm(self.per_layer_model_projection(x) * x.shape[-1] ** -0.5)

    def _per_layer_rows(self, ids: Array, dtype: DTypeLike) -> Array:
        if self.host_table is None:
            return self._rows(PER_LAYER_TABLE, ids, dtype)
        rows = (self.sent_rows or self.host_table.fetch(ids)).dequantize().astype(dtype)
        # A row of a batch may hold several sequences, which the model reads one after another.
        rows = rows.reshape(*ids.shape, *rows.shape[-2:])
        return self._with_new_tokens(PER_LAYER_TABLE, rows, ids)


def embedder_with_table(module: nnx.Module) -> GemmaEmbedder | None:
    """Returns a model's embedder, if per-layer embeddings are among its variables."""
    embedder = getattr(module, "embedder", None)
    return embedder if isinstance(embedder, GemmaEmbedder) and PER_LAYER_TABLE in embedder.matrix_names else None


def host_table_of(module: nnx.Module | None) -> HostTable | None:
    embedder = getattr(module, "embedder", None)
    return embedder.host_table if isinstance(embedder, GemmaEmbedder) else None


def _times_sqrt_size(x: Array) -> Array:
    # The references round the factor to the embeddings' dtype: 45.25 for 45.2548 in bfloat16.
    return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)
