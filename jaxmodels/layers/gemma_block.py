"""What the blocks of both Gemmas are made of. Axes: D hidden size, P per-layer size."""

from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import is_decoding_step
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.backend.compiler import for_platform
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.norms import RMSNorm, StreamNorm
from jaxmodels.layers.projection.einsum import Einsum


class GemmaBlock(nnx.Module):
    """Attention and a gated MLP, each between two norms. A subclass's `__call__` wires them up."""

    def __init__(
        self,
        attn: Attention,
        intermediate_size: int,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        hidden_size = attn.spec.hidden_size
        eps = attn.spec.norm_eps or 1e-6
        self.attn = attn
        self.mlp = FeedForward(hidden_size, intermediate_size, activation, clipped=attn.spec.clipped, rngs=rngs)
        self.pre_attention_norm = StreamNorm(hidden_size, eps)
        self.post_attention_norm = RMSNorm(hidden_size, eps)
        self.pre_ffw_norm = StreamNorm(hidden_size, eps)
        self.post_ffw_norm = RMSNorm(hidden_size, eps)

    def attention_input(self, x: Array) -> Array:
        return self.pre_attention_norm(x)

    def add_per_layer_input(self, size: int, *, rngs: nnx.Rngs) -> None:
        hidden_size = self.attn.spec.hidden_size
        self.per_layer_input_gate = Einsum("D,DP", (hidden_size, size), ("embed", None), rngs=rngs)
        self.per_layer_projection = Einsum("P,PD", (size, hidden_size), (None, "embed"), rngs=rngs)
        self.post_per_layer_input_norm = RMSNorm(hidden_size, self.post_ffw_norm.eps)

    def gated_per_layer_input(self, x: Array, per_layer_input: Array) -> Array:
        gated = jax.nn.gelu(self.per_layer_input_gate(x.astype(per_layer_input.dtype))) * per_layer_input
        if is_decoding_step(gated):
            # Fused into the matmul, the product would leave a kernel that only slices out the layer's input.
            gated = for_platform(gated, cuda=jax.lax.optimization_barrier, default=lambda gated: gated)
        return self.post_per_layer_input_norm(self.per_layer_projection(gated))
