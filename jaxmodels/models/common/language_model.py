"""The base class of the language models, with what generation, scoring and training need from them."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxmodels.errors import InputError
from jaxmodels.layers.attention.cache import LayerCache, LayerInputs, LayerState
from jaxmodels.layers.attention.delta_net import DeltaNet
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.backend import gradients_together
from jaxmodels.layers.execution import Remat, execution, rematerialized
from jaxmodels.layers.experts import ExpertLoad
from jaxmodels.layers.norms import RMSNorm, soft_cap
from jaxmodels.layers.places import take_places
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.embedder import Embedder
from jaxmodels.layers.projection.token_rows import token_rows_of
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.layers.token_blocks import count_blocks, map_blocks, with_dropout_at
from jaxmodels.models.common.batches import (
    MediaBatch,
    Sequences,
    check_batch,
    check_tokens,
    one_to_a_row,
    with_row_axis,
)
from jaxmodels.models.common.config import DecoderConfig, LanguageConfig
from jaxmodels.parallel.sharding import constrain, constrain_tokens, on_weights_mesh, pieces_per_row

# While all the MLPs together have no more activations than this, the matmuls' results take about a gigabyte, and the
# default remat keeps them.
_FEW_ACTIVATIONS = 1 << 25

Cache = tuple[LayerCache, ...]


class SoftTokens(NamedTuple):
    """Tower outputs that stand in for some tokens' embeddings."""

    values: Array | np.ndarray  # [B, T, D]
    mask: Array | np.ndarray  # [B, T], true where they do
    rope_offsets: Array | np.ndarray | None = None  # [B, T, 3], as `Prompt.rope_offsets` gives them
    max_frame_tokens: int | None = None
    """The most soft tokens that one frame has, if that is known when compiling."""


class DecoderOutput(NamedTuple):
    hidden: Array  # [B, T, D]
    cache: Cache
    """The KV cache with these tokens added."""


class Trunk(NamedTuple):
    """The forward pass through the layers that need every token. The later ones, the tail, can run on any subset."""

    x: Array
    """The input of the layer `depth`."""
    depth: int
    inputs: LayerInputs
    states: tuple[LayerState, ...]
    """One for each layer, as far as it is known."""

    @property
    def cache(self) -> Cache:
        return tuple(state.cache for state in self.states)

    @property
    def expert_loads(self) -> tuple[ExpertLoad, ...]:
        return tuple(state.expert_load for state in self.states if state.expert_load)


class Layer(Protocol):
    """What `LanguageModel` needs of a family's decoder layer."""

    @property
    def attn(self) -> Attention | DeltaNet: ...

    def attention_input(self, x: Array, /) -> Array: ...

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState, /) -> tuple[Array, LayerState]: ...


class LanguageModel(nnx.Module):
    """A decoder of `layer_0`, `layer_1`... and `final_norm`, with whatever towers the family has."""

    final_norm: RMSNorm
    config: LanguageConfig
    embedder: Embedder
    uses_rope_offsets = False
    """Whether it has M-RoPE, which gives a picture's tokens rows and columns, and moves the text after them."""
    bidirectional_ids: tuple[int, ...] = ()
    """An unbroken run of these tokens attends both ways, and so must be prefilled in one chunk."""
    logit_cap: float | None = None
    after_layers: tuple[str, ...] = ("head",)
    """The names of the modules that come after the last layer, and so run only on the targets."""

    def __call__(
        self, tokens: ArrayLike | Sequences, positions: ArrayLike | None = None, soft: SoftTokens | None = None
    ) -> Array:
        """Returns float32 logits [B, T, V] for tokens [B, T], or for a `Batch`, whose media go through the towers.

        Positions count from 0 by default. Give -1 for padding, and start again at 0 to pack another example.
        Under `vmap`, a row may come without the axis B.
        """
        return _logits(self, *self._checked(tokens, positions, soft), soft)

    def states_at(self, layer: int, tokens: ArrayLike | Sequences, positions: ArrayLike | None) -> Array:
        """Returns one of transformers' `hidden_states`, [B, T, D], for what `__call__` takes."""
        inputs = self._checked(tokens, positions, None)
        count = len(self.layers) + 1
        if not isinstance(layer, int | np.integer) or not -count <= layer < count:
            raise InputError(
                f"`layer` is {layer}. Give 0 for the embeddings, up to {count - 1} or -1 for the last layer. "
                "Under `jit`, it must be static."
            )
        return _states_after(int(layer) % count)(self, *inputs, None)

    @abc.abstractmethod
    def embed(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        """Returns the first layer's input, and what every layer knows of the tokens."""

    def finish(self, x: Array) -> Array:
        """Turns the last layer's output into the hidden states [B, T, D] that the head reads."""
        return self.final_norm(x)

    def hidden_states(
        self, tokens: Array, positions: Array, soft: SoftTokens | None, cache: Cache | None
    ) -> DecoderOutput:
        """Runs every token through the decoder, up to its final norm."""
        trunk = self.run_trunk(tokens, positions, soft, cache, all_layers=True)
        return DecoderOutput(self.finish(trunk.x), trunk.cache)

    @property
    def trunk_depth(self) -> int:
        """How many layers need every token. The next one may still need them all for its keys and values."""
        specs = self.decoder_config.attention
        last = max(index for index, spec in enumerate(specs) if spec.kv_source is None)
        return last if isinstance(specs[last], AttentionSpec) else last + 1

    def run_trunk(
        self, tokens: Array, positions: Array, soft: SoftTokens | None, cache: Cache | None, *, all_layers: bool = False
    ) -> Trunk:
        """Runs the layers that need every token, which makes all the keys and values, or else all the layers."""
        layers = self.layers
        depth = len(layers) if all_layers else self.trunk_depth
        x, inputs = self._first_input(tokens, positions, soft)
        layer_caches = cache or (None,) * len(layers)
        states = [LayerState(layer_caches[index], None) for index in range(len(layers))]
        x = self._run_layers(layers[:depth], 0, x, inputs, states, has_cache=cache is not None)
        if depth < len(layers) and layers[depth].attn.spec.kv_source is None:
            call = rematerialized(_make_keys_values) if cache is None else _make_keys_values
            states[depth] = call(layers[depth], x, inputs, states[depth])
        return Trunk(x, depth, inputs, tuple(states))

    def run_tail(self, trunk: Trunk, places: Array | None) -> Array:
        """Returns the hidden states [B, S, D] at these places [B, S] of the rows, or at all, and computes no others."""
        x = trunk.x
        inputs = trunk.inputs
        layers = self.layers[trunk.depth :]
        if places is not None:
            layers = [with_dropout_at(layer, places, inputs.positions.shape[1]) for layer in layers]
            x = take_places(x, places, _batch_axis(x))
            inputs = jax.tree.map(lambda array: take_places(array, places), inputs)._replace(places=places)
        has_cache = any(cache is not None for cache in trunk.cache)
        x = self._run_layers(layers, trunk.depth, x, inputs, list(trunk.states), has_cache=has_cache)
        return self.finish(x)

    def add_head(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.tied_head = config.tied_head
        if not config.tied_head:
            self.head = Einsum("D,VD", (config.vocab_size, config.hidden_size), ("vocab", None), rngs=rngs)
            self.head.default_lora_target = False

    def logits(self, hidden: Array) -> Array:
        if self.tied_head:
            logits = self.embedder.logits(hidden)
            new_tokens = token_rows_of(self.embedder, "input_embedding")
        else:
            logits = self.head(hidden).astype(jnp.float32)
            new_tokens = token_rows_of(self.head, "w")
        if new_tokens:
            logits = new_tokens.in_logits(logits, hidden)
        return soft_cap(logits, self.logit_cap)

    def encode(self, kind: str, *arrays: Array) -> Array:
        """Runs a tower on what the family's processor prepared, and returns soft tokens [B, placeholders, D]."""
        return getattr(self, f"encode_{kind}")(*arrays)

    def encode_text(self, tokens: Array, positions: Array) -> Array:
        """Runs the decoder as a tower, which is how `embed` reads a text."""
        return self.hidden_states(tokens, positions, None, None).hidden

    def unpack(self, batch: Sequences) -> tuple[Array, Array, SoftTokens | None]:
        """Runs the towers on a batch's media, and returns the tokens, positions and soft tokens of its sequences."""
        soft = None
        max_frame_tokens = 0
        for group, arrays in batch.media.items():
            kind = batch.media_kinds[group]
            with jax.named_scope(f"{kind}_tower"):
                all_frames = [constrain(array.reshape(-1, *array.shape[2:])) for array in arrays]
                encoded = self.encode(kind, *all_frames)
            if kind != "audio":
                max_frame_tokens = max(max_frame_tokens, encoded.shape[1])
            encoded = constrain(encoded.reshape(len(batch.tokens), -1, *encoded.shape[1:]))
            frames, tokens = jnp.unstack(batch.soft_token_indices[group], axis=-1)
            # Each position picks one soft token of one of its own row's frames.
            values = jax.vmap(lambda of_row, frame, token: of_row[frame, token])(encoded, frames, tokens)
            of_group = SoftTokens(constrain_tokens(one_to_a_row(batch, values)), one_to_a_row(batch, frames >= 0))
            if soft is None:
                soft = of_group
            else:
                soft = SoftTokens(with_soft_tokens(soft.values, of_group), soft.mask | of_group.mask)
        if soft is not None:
            rope_offsets = one_to_a_row(batch, batch.rope_offsets)
            soft = soft._replace(rope_offsets=rope_offsets, max_frame_tokens=max_frame_tokens)
        return one_to_a_row(batch, batch.tokens), one_to_a_row(batch, batch.positions), soft

    @property
    def decoder_config(self) -> DecoderConfig:
        assert self.config.decoder
        return self.config.decoder

    @property
    def dtype(self) -> jnp.dtype:
        return self.final_norm.scale.dtype

    @property
    def layers(self) -> list[Layer]:
        return [getattr(self, f"layer_{index}") for index in range(len(self.decoder_config.attention))]

    def set_layers(self, layers: Sequence[nnx.Module]) -> None:
        for index, layer in enumerate(layers):
            setattr(self, f"layer_{index}", layer)

    def empty_cache(self, batch: int, length: int) -> Cache:
        return tuple(layer.attn.empty_cache(batch, length, self.dtype) for layer in self.layers)

    def _checked(self, tokens: Any, positions: Any, soft: SoftTokens | None) -> tuple[Any, Any]:
        """Checks what a user has given, and returns a batch as it is, or else tokens and positions as arrays."""
        if isinstance(tokens, MediaBatch):
            raise InputError(
                f"These are {tokens.kind} inputs for a tower, which `jaxmodels.features` runs. For the decoder, put "
                "them into the messages of `model.preprocess(prompt=...)`."
            )
        if isinstance(tokens, Sequences):
            if positions is not None or soft is not None:
                raise InputError("A `Batch` has its own positions. Give it alone.")
            check_batch(self.config, tokens)
            return tokens, None
        # Inside a trace, JAX's conversion would hide the values.
        tokens, positions = (_as_array(x) for x in (tokens, positions))
        check_tokens(self.config, tokens, positions, False if soft is None else soft.mask)
        return tokens, positions

    def _run_to(self, depth: int, tokens: Any, positions: Array | None, soft: SoftTokens | None) -> Array:
        """Takes what `_checked` returns, and runs the first layers. After the last one comes the final norm."""
        if isinstance(tokens, Sequences):
            shape = tokens.tokens.shape
            tokens, positions, soft = self.unpack(with_row_axis(tokens))
        else:
            shape = tokens.shape
            if positions is None:
                positions = jnp.broadcast_to(jnp.arange(shape[-1]), shape)
            tokens, positions = (jnp.reshape(x, (-1, shape[-1])) for x in (tokens, positions))
        layers = self.layers
        if depth == len(layers):
            x = self.hidden_states(tokens, positions, soft, None).hidden
        else:
            x, inputs = self._first_input(tokens, positions, soft)
            x = self._run_layers(layers[:depth], 0, x, inputs, [LayerState(None, None)] * depth, has_cache=False)
            x = x[0] if _batch_axis(x) else x  # Of Gemma 3n's streams, the layers work on the first.
        return x.reshape(*shape, -1)

    def _first_input(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        with jax.named_scope("embedding"):
            x, inputs = self.embed(tokens, positions, soft)
        return x.astype(jnp.float32) if execution().float16_products else x, inputs

    def _run_layers(
        self,
        layers: Sequence[Layer],
        first: int,
        x: Array,
        inputs: LayerInputs,
        states: list[LayerState],
        *,
        has_cache: bool,
    ) -> Array:
        """Runs layers from the index `first`, and updates their `states`. A scan would make a CPU copy each weight."""
        # Only a pass without a cache is ever differentiated.
        if has_cache:
            call: Callable[..., tuple[Array, LayerState]] = _traced_once
        else:
            mlp_activations = inputs.positions.size * sum(self.decoder_config.intermediate_size)
            default: Remat = "matmuls" if mlp_activations <= _FEW_ACTIVATIONS else "full"
            call = rematerialized(_call_in_blocks, default=default, may_offload=True)
        per_layer: Sequence[Array | None] = [None] * len(layers)
        if inputs.per_layer_input is not None:
            per_layer = jnp.unstack(inputs.per_layer_input, axis=2)[first : first + len(layers)]
            if not has_cache:
                # Fused into the layers, each slice would give its layer kernels of its own to compile.
                per_layer = jax.lax.optimization_barrier(per_layer)
        for index, layer in enumerate(layers, first):
            kv_source = layer.attn.spec.kv_source
            shared = None if kv_source is None else states[kv_source].keys_values
            if not has_cache:
                # Nothing waits for the shared keys' gradient before their own layer does, and it holds the scores.
                layer, x, shared = gradients_together((layer, x, shared))
            state = states[index]
            if kv_source is not None:
                state = state._replace(keys_values=shared)
                states[kv_source] = states[kv_source]._replace(keys_values=shared)
            layer_inputs = inputs._replace(per_layer_input=per_layer[index - first])
            with jax.named_scope(f"layer_{index}"):
                x, states[index] = call(layer, x, layer_inputs, state)
        return x


class PlainDecoder(LanguageModel):
    """A decoder whose embeddings are not scaled, and whose logits are not capped."""

    def add_token_embeddings(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.embedder = Embedder()
        self.embedder.add_token_embeddings(config.vocab_size, config.hidden_size, rngs=rngs)
        self.add_head(config, rngs=rngs)

    def embed(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        x = with_soft_tokens(self.embedder.embed(tokens, self.dtype), soft)
        return x, LayerInputs(positions, rope_positions=positions)


@on_weights_mesh
def _logits(module: LanguageModel, *inputs: Any) -> Array:
    return module.logits(module._run_to(len(module.layers), *inputs))


@functools.cache
def _states_after(depth: int) -> Callable[..., Array]:
    """There is a function for each depth, since `on_weights_mesh` traces every argument."""

    @on_weights_mesh
    @jax.jit
    def hidden_states(module: LanguageModel, *inputs: Any) -> Array:
        return module._run_to(depth, *inputs)

    return hidden_states


def _as_array(x: Any) -> Any:
    if x is None or isinstance(x, Array):
        return x
    return jnp.asarray(x) if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)) else np.asarray(x)


def _batch_axis(x: Array) -> int:
    return x.ndim - 3  # Gemma 3n's streams come before it.


def _call(layer: Layer, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
    x, state = layer(constrain_tokens(x, _batch_axis(x)), inputs, state)
    return constrain_tokens(x, _batch_axis(x)), state


def _make_keys_values(layer: Layer, x: Array, inputs: LayerInputs, state: LayerState) -> LayerState:
    assert isinstance(layer.attn, Attention)  # `trunk_depth` includes a last DeltaNet in the trunk.
    attention_input = layer.attention_input(constrain_tokens(x, _batch_axis(x)))
    return layer.attn.with_keys_values(attention_input, inputs, state)


def _call_in_blocks(layer: Layer, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
    """Makes a long row's keys and values, after which the rest of the layer can take a block of tokens at a time."""
    if not isinstance(layer.attn, Attention) or count_blocks(*inputs.positions.shape) == 1:
        return _call(layer, x, inputs, state)
    if pieces_per_row(*inputs.positions.shape) > 1:  # Each block would gather the keys again.
        return _call(layer, x, inputs, state)
    length = inputs.positions.shape[1] if state.keys_values is None else state.keys_values.keys.shape[2]
    if not execution().is_long(length):
        return _call(layer, x, inputs, state)
    if state.keys_values is None:
        state = _make_keys_values(layer, x, inputs, state)

    def call_block(layer: Layer, x: Array, inputs: LayerInputs, places: Array) -> tuple[Array, ExpertLoad | None]:
        is_padding = places < 0
        if inputs.places is None:
            inputs = inputs._replace(places=jnp.where(is_padding, length - 1, places))
        # The load of the experts counts every token that has a position.
        inputs = inputs._replace(positions=jnp.where(is_padding, -1, inputs.positions))
        x, block_state = _call(layer, x, inputs, state)
        return x, block_state.expert_load

    x, expert_load = map_blocks(call_block, layer, x, inputs)
    return constrain_tokens(x, _batch_axis(x)), state._replace(expert_load=expert_load)


# Under jit, identical layers share one trace. Tracing takes most of a start whose programs are cached.
_traced_once = jax.jit(_call)


def with_soft_tokens(x: Array | np.ndarray, soft: SoftTokens | None) -> Array:
    if soft is None:
        return cast(Array, x)
    return jnp.where(soft.mask[..., None], soft.values.astype(x.dtype), x)
